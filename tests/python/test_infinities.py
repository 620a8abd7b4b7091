"""An infinite sink gives the limit of large finite ones, and an infinite score is an overflow, which shows."""

import math
from functools import partial

import pytest
import torch

from support.caches import sparse_mla
from support.call import assert_same_bits, every_dtype, threads
from support.deepseek import sparse_flash, sparse_window, window
from support.diffusion import ada, attention, block_sparse, laser, rain
from support.forms import over
from support.hstu import hstu
from support.packing import randn
from support.training import dense_kl_loss, sparse_kl_loss

# No key, one chunk, and several segments.
LENGTHS = [(9, 4), (1, 70), (1, 2500)]
SCORED = ("query", "q", "key", "ori_kv", "cmp_kv")


@over(
    {
        "sparse_flash": sparse_flash,
        "sparse_window": lambda *args: sparse_window(*args, cmp_ratio=1),
        "sparse_mla": sparse_mla,
        "window": window,
        "window-two-phases": lambda *args: window(*args, win_size=10_000),
    }
)
@every_dtype
@pytest.mark.parametrize("count", [1, 8])
def test_an_infinite_sink_takes_all_the_weight_or_none(form, dtype, count):
    call = form(LENGTHS, dtype, 64).but(sinks=torch.tensor([math.inf, 0.5, -math.inf, 3e38]).repeat(16).to(dtype))
    finite = call.but(sinks=call.sinks.nan_to_num(posinf=0))
    with threads(count):
        out = call.run()[0]
    call.expected()[0].check(out)
    assert not out[..., ::4, :].any()
    assert_same_bits(out[..., 1::4, :].contiguous(), finite.run()[0][..., 1::4, :].contiguous())


def test_the_statistics_of_an_infinite_sink():
    _, maximum, total = sparse_flash([(1, 2500)], spare=0, sinks=torch.full((4,), math.inf)).run()
    assert (maximum == math.inf).all() and (total == 1).all()


@pytest.mark.parametrize("build", [partial(sparse_flash, with_sinks=True), partial(sparse_mla, layouts=("BSND",) * 2)])
@every_dtype
def test_an_infinite_sink_has_a_gradient_of_0(build, dtype):
    call = build(dtype=dtype).without_nan().but(sinks=torch.tensor([math.inf, 0.5, -math.inf, -1])).tracked()
    out, inputs = call.run()[0], [x for x in call.tensors.values() if x.requires_grad]
    out.sum().backward()
    assert all(x.grad.isfinite().all() for x in inputs)
    assert (call.sinks.grad == 0).tolist() == [True, False, True, False] and not inputs[0].grad[:, :, 0].any()


@pytest.mark.parametrize(("build", "name"), [(laser, "atten_mask"), (laser, "alibi_mask"), (attention, "attn_mask")])
@pytest.mark.parametrize("queries", [4, 70])
def test_an_infinite_bias_gives_nan_in_its_own_row(build, name, queries):
    bias = torch.zeros(queries, 3000)
    bias[0, 7] = bias[1, 2999] = bias[2, [0, 200, 2500]] = math.inf
    for output in build([(queries, 3000)], torch.float32, **{name: bias}).check():
        assert output[:, :, :3].isnan().all() and output[:, :, 3:].isfinite().all()


@over(
    {
        "attention": attention,
        "la": laser,
        "rain": partial(rain, density=1),
        "block_sparse": partial(block_sparse, density=1),
        "ada": partial(ada, density=1),
        "sparse_flash": partial(sparse_flash, with_sinks=True),
        "window": window,
        "window-two-phases": partial(window, win_size=10_000),
        "sparse_window": partial(sparse_window, cmp_ratio=1),
        "sparse_mla": sparse_mla,
    }
)
@pytest.mark.parametrize(("lengths", "heads"), [((1, 2500), 2), ((1, 2500), 64), ((70, 70), 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scores_that_overflow_give_nan(form, lengths, heads, dtype):
    """All inputs are finite, so no product is NaN by itself."""
    call = form([lengths], dtype, heads).without_nan()
    call = call.but(**{name: x.abs() * 1e20 for name, x in call.tensors.items() if name in SCORED})
    for count in (1, 8):
        with threads(count):
            outputs = call.run()
        # Some lists are empty, but never the last token's.
        assert call.sequence(outputs, 0)[call.name == "la"][-1].isnan().all()


@pytest.mark.parametrize("build", [sparse_kl_loss, dense_kl_loss])
@pytest.mark.parametrize("name", ["query", "query_index"])
def test_an_overflow_shows_in_the_indexers_loss(build, name):
    call = build([(5, 40)], spare=0)
    *_, d_weights, loss = call.but(weights=call.weights.abs()).poke(name, (0, 4, 0, 0), math.inf).run()
    assert loss.isnan() and d_weights[0, 4].isnan().any() and d_weights[0, :4].isfinite().all()


@pytest.mark.parametrize("backward", [False, True])
@every_dtype
@pytest.mark.parametrize(("lowest", "alpha"), [("-inf", 0.2), ("min", 0.2), ("min", 4.0)])
def test_the_lowest_hstu_bias_hides_a_key(lowest, alpha, dtype, backward):
    call = hstu(dtype=dtype, bias=True, backward=backward, alpha=alpha, scale=3.0)
    hidden = randn(*call.rab.shape) > 0
    lowest = -math.inf if lowest == "-inf" else torch.finfo(dtype).min
    call.but(mask=~hidden).check(call.but(rab=call.rab.masked_fill(hidden, lowest)).run())
