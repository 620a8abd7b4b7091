"""`accelerate`: PyTorch's attention keeps its results, strides, gradients and errors."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mie_ops
from support.accelerated import served
from support.packing import randn
from support.process import in_new_process

stock = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def qkv(queries=200, keys=400, key_heads=4, dtype=torch.float32):
    """Tokens lie outside heads, as a projection leaves them."""
    torch.manual_seed(0)
    shapes = (queries, 4), (keys, key_heads), (keys, key_heads)
    return [torch.randn(2, *shape, 64).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, torch.randn(out.shape, generator=torch.manual_seed(1)).to(out.dtype))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(is_causal=True, scale=0.2),
        dict(attn_mask=torch.arange(400) < torch.tensor([300, 0])[:, None, None, None]),
        dict(attn_mask=randn(200, 400)),
    ],
    ids=["plain", "causal", "an empty sequence", "bias"],
)
@pytest.mark.parametrize("key_heads", [4, 2])
def test_training_gives_pytorchs_results(options, key_heads):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)

    expected = with_gradients(attend, qkv(key_heads=key_heads))
    with served(everything=True) as calls:
        assert_close(with_gradients(attend, qkv(key_heads=key_heads)), expected, check_stride=True)
    assert calls.count == calls.backward == 1


@pytest.mark.parametrize("our_pass", ["forward", "backward", "both"])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_either_pass_in_bf16_is_as_close_to_f64_as_pytorchs(our_pass, hidden):
    def errors(first, second):
        with first():
            out = F.scaled_dot_product_attention(*inputs, mask)
        with second():
            results = out, *torch.autograd.grad(out.sum(), inputs)
        return torch.stack([(result - right).norm() for result, right in zip(results, exact, strict=True)])

    inputs, mask = qkv(128, 128, dtype=torch.bfloat16), torch.where(torch.arange(128) < 100, 0, hidden).bfloat16()[None]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    exact = (out := F.scaled_dot_product_attention(*wide, mask.double())), *torch.autograd.grad(out.sum(), wide)
    passes = (nullcontext if our_pass == other else served for other in ("backward", "forward"))
    assert (errors(*passes) <= 1.02 * errors(nullcontext, nullcontext)).all()


def test_a_padded_batch_decodes_on_ours():
    """With a mask, transformers makes the heads that share a key head into queries."""
    query, key, value = (x.detach() for x in qkv(3, 400, dtype=torch.bfloat16))
    mask = torch.arange(400) >= torch.tensor([0, 150])[:, None, None, None]
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), mask)
    with served() as calls:
        assert_close(F.scaled_dot_product_attention(query, key, value, mask), exact.bfloat16())
    assert calls.count == 1


@pytest.mark.parametrize("arrange", [torch.clone, torch.Tensor.contiguous, lambda x: x[:1].expand_as(x)])
@pytest.mark.parametrize("sizes", [(200, 400, 4), (1, 20000, 1)])
def test_both_results_have_pytorchs_strides(arrange, sizes):
    inputs = [arrange(x.detach()) for x in qkv(*sizes)]
    expected = stock(*inputs)
    with served() as calls:
        assert_close(stock(*inputs), expected, check_stride=True)
    assert calls.count == 1


@pytest.mark.slow
def test_autocast_and_inductor():
    def attend(*inputs):
        with torch.autocast("cpu"):
            return F.scaled_dot_product_attention(*inputs, is_causal=True).relu()

    expected = with_gradients(attend, qkv())
    with served() as calls:
        results = [with_gradients(form, qkv()) for form in (attend, torch.compile(attend, fullgraph=True))]
    for ours, theirs in zip(results[0] + results[1], 2 * expected, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.05 * theirs.norm()
    assert calls.count == calls.backward == 2


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (qkv(dtype=torch.float64), {}),
        (qkv(4, 4), {}),
        (qkv(1, 20000), {}),
        (qkv(), dict(dropout_p=0.5)),
        (qkv(), dict(scale=float("inf"))),
    ],
    ids=["float64", "tiny", "f32 decoding without groups", "dropout", "refused"],
)
def test_other_calls_go_to_pytorch(inputs, options):
    def attend():
        torch.manual_seed(0)
        return F.scaled_dot_product_attention(*inputs, **options)

    expected = attend()
    with served() as calls:
        assert_close(attend(), expected, rtol=0, atol=0, equal_nan=True)
    assert calls.count == 0


def test_a_call_that_stays_with_pytorch_runs_no_python():
    inputs, mask, called = qkv(4, 4), torch.randn(4, 4), []
    expected = F.scaled_dot_product_attention(*inputs, mask, scale=0.3)
    with served():
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
        out = F.scaled_dot_product_attention(*inputs, mask, scale=0.3)
        sys.setprofile(None)
    assert called == [] and torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("unit", ["amx", "avx512_bf16"])
def test_a_bf16_unit_keeps_the_16_bit_calls(dtype, unit):
    with served(**{unit: True}) as calls:
        F.scaled_dot_product_attention(*qkv(dtype=dtype))
    assert calls.count == (dtype == torch.float32)


@pytest.mark.filterwarnings("error")
def test_it_lasts_until_every_handle_is_undone():
    inputs = qkv()
    theirs, ours = F.scaled_dot_product_attention(*inputs), mie_ops.attention(*inputs)
    assert not torch.equal(theirs, ours)
    with served():
        later = mie_ops.accelerate()
    gc.collect()
    assert torch.equal(F.scaled_dot_product_attention(*inputs), ours)
    later.undo()
    later.undo()
    assert torch.equal(F.scaled_dot_product_attention(*inputs), theirs)


@pytest.mark.parametrize("at", range(3), ids=["query", "key", "mask"])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_an_overflow_shows_in_the_rows_where_pytorch_shows_it(at, key_heads):
    query, key, value = (x.detach() for x in qkv(key_heads=key_heads))
    mask = torch.zeros(2, 4, 200, 400)
    (query, key, mask)[at][1, 1, 150, 5] = torch.inf
    expected = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    with served(everything=True) as calls:
        assert_close(F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True), expected, equal_nan=True)
    assert calls.count == 1 and expected.isnan().any()


@pytest.mark.parametrize("context", [served, nullcontext])
def test_pytorch_refuses_in_its_own_words(context):
    query, key, value = (x.detach() for x in qkv())
    with context():
        with pytest.raises(RuntimeError, match="do not support dropout"):
            stock(query, key, value, 0.5)
        with pytest.raises(RuntimeError, match="same head size"):
            stock(query, key[..., :8], value)


def attend_while_it_comes_and_goes():
    torch.set_num_threads(1)
    x = randn(1, 4, 256, 64)
    expected = F.scaled_dot_product_attention(x, x, x)

    def attend():
        for _ in range(40):
            with mie_ops.accelerate():
                pass
            assert_close(F.scaled_dot_product_attention(x, x, x), expected)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(attend) for _ in range(4)]
        while not all(future.done() for future in futures):
            with mie_ops.accelerate():
                wait(futures, 1e-4)
    assert [future.exception() for future in futures] == [None] * 4
    assert torch.equal(F.scaled_dot_product_attention(x, x, x), expected)


@pytest.mark.slow
def test_it_may_come_and_go_while_other_threads_are_in_attention():
    in_new_process(attend_while_it_comes_and_goes)
