"""`attention`, its masks and its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mie_ops
from support.call import Call, assert_same_bits, every_dtype, noting, threads
from support.compiled import Compiled
from support.diffusion import attention
from support.packing import randn
from support.training import attention_backward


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
@pytest.mark.parametrize(
    "lengths",
    [(1, 1), (1, 600), (3, 257), (17, 5), (128, 128), (129, 127), pytest.param((513, 530), marks=pytest.mark.slow)],
    ids=str,
)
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


@every_dtype
@pytest.mark.parametrize("lengths", [(1, 5000), (70, 300)], ids=str)
def test_unrounded_gives_f32_and_the_two_terms_of_lse(lengths, dtype):
    for name in ("left padding", "nothing"):
        call = attention([lengths] * 2, dtype, attn_mask=masks(*lengths)[name])
        assert_same_bits(call.but(unrounded=True).check()[0].to(dtype), call.run()[0])


@pytest.mark.parametrize("rest", [(0.0,), (0.0, True), (0, True), (0.0, False), (0.1, True)], ids=str)
def test_a_call_in_pytorchs_order_is_refused(rest):
    with pytest.raises(TypeError, match="no dropout_p before them, so pass them by keyword"):
        mie_ops.attention(*attention().tensors.values(), None, *rest)


def test_pytorchs_keywords():
    call = attention(key_heads=2, is_causal=True, scale=1)
    for grouped in (False, True):
        assert_same_bits(mie_ops.attention(**call.arguments, dropout_p=0.0, enable_gqa=grouped), call.check()[0])
    with pytest.raises(RuntimeError, match=r"attention: dropout_p is 0\.1"):
        mie_ops.attention(**call.arguments, dropout_p=0.1)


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


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("lengths", "dtype"), [((3, 330), torch.float16), ((130, 260), torch.bfloat16)], ids=str)
def test_the_backward_pass_under_every_kind_of_mask(lengths, dtype, is_causal):
    options = dict(dtype=dtype, key_heads=2, is_causal=is_causal, through_lse=True)
    for name, mask in masks(*lengths).items():
        with noting(name):
            call = attention_backward([lengths] * 2, attn_mask=mask, **options)
            results, whole = call.check(), mask.expand(2, 4, *lengths).contiguous()
            for same in (whole, whole.mT.contiguous().mT, additive(mask, dtype)):
                with threads(3):
                    assert_same_bits(call.but(attn_mask=same).run(), results)
    bias = randn(4, *lengths).masked_fill(randn(*lengths) > 1, -math.inf)
    attention_backward([lengths] * 2, attn_mask=bias, scale=-0.3, **options).check()


@pytest.mark.parametrize("poison", [math.nan, math.inf], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["bool", "additive", "causal"])
def test_what_a_mask_hides_stays_out_of_the_gradients(kind, dtype, poison):
    visible = torch.ones(140, 330, dtype=torch.bool).tril()
    if kind != "causal":
        visible = (randn(140, 330) > -1) & masks(140, 330)["holes"] & masks(140, 330)["rows"]
    hiding = {"bool": visible, "additive": additive(visible, dtype)}.get(kind)
    call = attention([(140, 330)] * 2, dtype, key_heads=2, attn_mask=hiding, is_causal=kind == "causal")
    clean = gradients(mie_ops.attention, call)

    unseen, blind = (slice(None), slice(None), ~visible.any(0)), (slice(None), slice(None), ~visible.any(1))
    padded = call.poke("key", unseen, poison).poke("value", unseen, poison).poke("query", blind, poison)
    assert_same_bits(gradients(mie_ops.attention, padded), clean)

    for name in ("key", "value"):
        dq = gradients(mie_ops.attention, call.poke(name, (..., 30, 0), poison))[0]
        assert torch.equal(dq[:, :, ~visible[:, 30]], clean[0][:, :, ~visible[:, 30]])
        # An infinite key may score -inf, and so hide itself.
        assert math.isinf(poison) or dq[:, :, visible[:, 30]].isnan().all()
    _, *spoilt = gradients(mie_ops.attention, call.poke("query", (..., 70, 0), poison))
    for ours, expected in zip(spoilt, clean[1:], strict=True):
        assert torch.equal(ours[:, :, ~visible[70]], expected[:, :, ~visible[70]])


@every_dtype
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min, torch.finfo(torch.float32).min])
def test_the_gradient_of_a_row_that_a_large_number_masks(lowest, dtype):
    """The number swallows the row's scores, so it weighs all keys alike."""
    mask = torch.zeros(9, 300).index_fill(0, torch.tensor([0, 5]), lowest)
    call = attention([(9, 300)] * 2, dtype, key_heads=2, attn_mask=mask)

    def swallowing(query, key, value, attn_mask):
        key, value = (x.double().repeat_interleave(2, 1) for x in (key, value))
        scores = query.double() @ key.mT / 24**0.5
        return (scores - scores.detach() * (attn_mask != 0)).softmax(-1) @ value

    assert_close(gradients(mie_ops.attention, call), gradients(swallowing, call))


def test_gradients_in_bf16_compiled_and_without_keys():
    call = attention([(70, 90)] * 2, is_causal=True)
    ours = gradients(mie_ops.attention, call)
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, gradients(exact, call), strict=True))
    compiled = Compiled(mie_ops.attention)
    assert_same_bits(gradients(lambda **arguments: compiled.run(arguments)[0], call), ours)
    assert not gradients(mie_ops.attention, attention([(3, 0)]))[0].any()


def test_what_has_no_gradient_says_so():
    call = attention().tracked()
    (first,) = torch.autograd.grad(call.run()[0].sum(), call.query, create_graph=True)
    with pytest.raises(RuntimeError, match=r"attention_backward: .*no gradient"):
        first.sum().backward()
    with pytest.raises(RuntimeError, match="attention: attn_mask requires grad"):
        call.but(attn_mask=torch.zeros(1, requires_grad=True)).run()[0].sum().backward()
