"""An infinite sink or bias gives the limit of large finite ones."""

import math

import pytest
import torch

from support.call import assert_same_bits, every_dtype, threads
from support.deepseek import sparse_flash, sparse_window, window
from support.diffusion import laser
from support.forms import over
from support.hstu import hstu
from support.packing import randn

# No key, one chunk, and several segments.
LENGTHS = [(9, 4), (1, 70), (1, 2500)]


@over(
    {
        "sparse_flash": sparse_flash,
        "sparse_window": lambda *args: sparse_window(*args, cmp_ratio=1),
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


@pytest.mark.parametrize("name", ["atten_mask", "alibi_mask"])
def test_keys_with_an_infinite_bias_share_all_the_weight(name):
    call, bias = laser([(4, 3000)], torch.float32), torch.zeros(4, 3000)
    bias[0, 7] = bias[1, 2999] = bias[2, [0, 200, 2500]] = math.inf
    lse, out = call.but(**{name: bias}).check()
    torch.testing.assert_close(out[0, :, 2], call.value[0, :, [0, 200, 2500]].mean(1).expand(4, -1))
    assert (lse[..., :3] == math.inf).all() and lse[..., 3].isfinite().all()


@pytest.mark.parametrize("backward", [False, True])
@every_dtype
@pytest.mark.parametrize(("lowest", "alpha"), [("-inf", 0.2), ("min", 0.2), ("min", 4.0)])
def test_the_lowest_hstu_bias_hides_a_key(lowest, alpha, dtype, backward):
    call = hstu(dtype=dtype, bias=True, backward=backward, alpha=alpha, scale=3.0)
    hidden = randn(*call.rab.shape) > 0
    lowest = -math.inf if lowest == "-inf" else torch.finfo(dtype).min
    call.but(mask=~hidden).check(call.but(rab=call.rab.masked_fill(hidden, lowest)).run())
