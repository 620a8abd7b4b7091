"""`attention`, its masks and its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mie_ops
from support.call import Call, assert_same_bits
from support.compiled import Compiled
from support.diffusion import attention
from support.packing import randn


def masks(queries, keys):
    """Bool ones of each kind that takes a path of its own."""
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    return {
        "right padding": column < torch.tensor([keys, keys // 3])[:, None, None, None],
        "left padding": column >= torch.tensor([1, keys * 2 // 3])[:, None, None, None],
        "holes": (column % 7 != 3) & ((column < 40) | (column > 300)),
        "band": (row - column).abs() < 70,
        "checkered": (row // 64 + column // 128) % 2 == 0,
        "random": randn(4, queries, keys) > 0,
        "rows": (row % 3 != 0),
        "nothing": torch.tensor(False),
    }


def additive(mask, dtype):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, -math.inf)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 600), (3, 257), (17, 5), (128, 128), (129, 127), (513, 530)], ids=str)
def test_every_kind_of_mask(lengths, key_heads, is_causal):
    call = attention([lengths] * 2, key_heads=key_heads, size=32, is_causal=is_causal)
    call.check()
    for mask in masks(*lengths).values():
        results = call.but(attn_mask=mask).check()
        whole = mask.expand(2, 4, *lengths).contiguous()
        for same in (whole, whole.mT.contiguous().mT, additive(mask, torch.bfloat16), additive(whole, torch.float32)):
            assert_same_bits(call.but(attn_mask=same).run(), results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("lengths", [(1, 5000), (2, 300), (70, 300)], ids=str)
def test_biases_with_and_without_hidden_keys(lengths, dtype):
    call, bias = attention([lengths] * 2, dtype, size=64), randn(4, *lengths, dtype=dtype)
    call.but(attn_mask=bias).check()
    for mask in masks(*lengths).values():
        call.but(attn_mask=torch.where(mask, bias, -math.inf)).check()


@pytest.mark.parametrize("lengths", [(1, 400), (4, 400), (200, 400)], ids=str)
@pytest.mark.parametrize("name", ["attention", "la"])
def test_nan_reaches_only_the_rows_that_see_it(name, lengths):
    call = attention([lengths] * 2, size=64)
    call = call if name == "attention" else Call("la", **call.arguments, head_num=4)
    for mask in masks(*lengths).values():
        given = {"attn_mask" if name == "attention" else "atten_mask": additive(mask, torch.float32)}
        at = (..., [0, 45, 399], slice(None))
        clean = call.but(**given).run()[name == "la"]
        poisoned = call.poke("key", at, math.nan).poke("value", at, math.nan).but(**given).run()[name == "la"]
        sees = mask.expand(2, 4, *lengths)[..., at[1]].any(-1)
        assert poisoned[sees].isnan().all() and torch.equal(poisoned[~sees], clean[~sees])


def test_one_set_of_keys_serves_the_batch():
    call = attention([(9, 40)] * 3, value_size=7)
    call.but(key=call.key[:1], value=call.value[:1]).check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(attn_mask=torch.ones(9, 40, dtype=torch.uint8)), "attn_mask has dtype uint8"),
        (dict(attn_mask=torch.ones(3, 40)), r"attn_mask has shape \[3, 40\], but must broadcast to \[3, 4, 9, 40\]"),
        (dict(scale=math.inf), "scale is inf"),
        (dict.fromkeys(["key", "value"], randn(2, 1, 40, 24, dtype=torch.bfloat16)), "key has a batch size of 2"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(RuntimeError, match=f"attention: {message}"):
        attention([(9, 40)] * 3).but(**changes).run()


def exact(query, key, value, attn_mask=None, is_causal=False, scale=None):
    shape = (*query.shape[:3], key.shape[2])
    mask = torch.zeros(()) if attn_mask is None else attn_mask
    mask = (additive(mask, torch.float64) if mask.dtype == torch.bool else mask.double()).expand(shape)
    mask = mask + additive(torch.ones(shape[2:], dtype=torch.bool).tril() | (not is_causal), torch.float64)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            query.double(), key.double(), value.double(), mask, scale=scale, enable_gqa=True
        )


def gradients(function, call):
    inputs = [call.arguments[name].detach().requires_grad_() for name in ("query", "key", "value")]
    out = function(**call.but(query=inputs[0], key=inputs[1], value=inputs[2]).arguments)
    return torch.autograd.grad(out, inputs, randn(*out.shape, dtype=torch.bfloat16).to(out.dtype))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("value_size", "key_heads"), [(24, 4), (10, 2), (40, 1)])
def test_gradients(value_size, key_heads, is_causal):
    call = attention([(70, 90)] * 2, torch.float32, key_heads=key_heads, value_size=value_size, is_causal=is_causal)
    shared = call.but(key=call.key[:1].mT.contiguous().mT, value=call.value[:1], scale=0.3)
    for mask in (None, randn(70, 90, dtype=torch.float16), *masks(70, 90).values()):
        for form in (call.but(attn_mask=mask), shared.but(attn_mask=mask)):
            assert_close(gradients(mie_ops.attention, form), gradients(exact, form), rtol=1e-4, atol=1e-4)


def test_gradients_in_bf16_compiled_and_without_keys():
    call = attention([(70, 90)] * 2, is_causal=True)
    ours = gradients(mie_ops.attention, call)
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, gradients(exact, call), strict=True))
    compiled = Compiled(mie_ops.attention)
    assert_same_bits(gradients(lambda **arguments: compiled.run(arguments)[0], call), ours)
    assert not gradients(mie_ops.attention, attention([(3, 0)]))[0].any()


def test_what_has_no_gradient_says_so():
    call = attention().tracked()
    out, lse = call.run()
    assert not lse.requires_grad
    (first,) = torch.autograd.grad(out.sum(), call.query, create_graph=True)
    with pytest.raises(RuntimeError, match=r"attention_backward: .*no gradient"):
        first.sum().backward()
    with pytest.raises(RuntimeError, match="attention: attn_mask requires grad"):
        call.but(attn_mask=torch.zeros(1, requires_grad=True)).run()[0].sum().backward()
