import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mie_ops
from support.call import DTYPES, assert_same_bits, every_dtype, ints, threads
from support.hstu import hstu
from support.packing import randn

SILU_OF_ONE = 0.731059
both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
BROADCASTS = [(4, 4), (1, 4), (4, 1), (1, 1)]


def on_ones(tokens, **options):
    """One head of size 1 where every input is 1."""
    call = hstu([(tokens, tokens)], torch.float32, heads=1, size=1, spare=0, **{"alpha": 1.0, "scale": 1.0} | options)
    return [output.flatten().tolist() for output in call.map(torch.ones_like, torch.is_floating_point).check()]


@pytest.mark.parametrize(("longest", "expected"), [(4, 0.182765), (8, 0.091382)])
def test_the_default_scale_follows_the_maximum_length(longest, expected):
    assert on_ones(1, scale=0.0, max_seqlen_q=longest)[0] == pytest.approx([expected], abs=1e-6)
    assert on_ones(1, scale=0.0, max_seqlen_q=longest, backward=True)[2] == pytest.approx([expected], abs=1e-6)


@pytest.mark.parametrize(
    ("tokens", "options", "seen"),
    [
        (4, {"num_target": ints(2)}, [1, 2, 3, 3]),
        (7, {"num_target": ints(5), "target_group_size": 2}, [1, 2, 3, 4, 3, 4, 3]),
        (6, {"num_context": ints(2), "num_target": ints(1)}, [5, 5, 3, 4, 5, 6]),
        (3, {"num_context": ints(1)}, [3, 2, 3]),
    ],
)
def test_how_many_keys_the_rules_show(tokens, options, seen):
    assert on_ones(tokens, causal=True, **options)[0] == pytest.approx([SILU_OF_ONE * n for n in seen], abs=1e-5)


def test_alpha_scales_the_bias_too():
    outputs = on_ones(1, bias=True, alpha=0.5) + on_ones(1, bias=True, alpha=0.5, backward=True)
    expected = [SILU_OF_ONE, 0.463835, 0.463835, SILU_OF_ONE, 0.463835]
    assert [value for (value,) in outputs] == pytest.approx(expected, abs=1e-6)


@both_passes
@every_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2)])
@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"counts": True}], ids=["none", "causal", "counts"])
def test_rules_and_grouped_heads(rules, heads, key_heads, dtype, backward):
    options = {"dtype": dtype, "heads": heads, "key_heads": key_heads, "backward": backward, **rules}
    hstu(scale=0.0, **options).check()
    hstu(bias=True, masked=True, value_size=33, **options).check()


@both_passes
@given(
    data=st.data(), dtype=st.sampled_from(DTYPES), group=st.sampled_from([1, 2, 3, 32, 100, 2**40]), bias=st.booleans()
)
def test_random_counts(data, dtype, group, bias, backward):
    lengths = data.draw(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200)), min_size=1, max_size=2))
    targets = [data.draw(st.integers(0, queries)) for queries, _ in lengths]
    context = [data.draw(st.integers(0, queries - n)) for (queries, _), n in zip(lengths, targets, strict=True)]
    counts = {"num_context": ints(*context), "num_target": ints(*targets), "target_group_size": group}
    hstu(lengths, dtype, heads=2, size=8, bias=bias, backward=backward, causal=True, **counts).check()


@both_passes
@pytest.mark.parametrize(("context", "targets"), [(6, 256), (0, 600), (600, 0), (130, 129)])
def test_counts_that_hide_whole_tiles(context, targets, backward):
    counts = {"num_context": ints(context), "num_target": ints(targets), "target_group_size": 70}
    hstu([(600, 650)], heads=1, size=8, bias=True, backward=backward, causal=True, **counts).check()


@both_passes
@pytest.mark.parametrize("value_size", [1, 15, 16, 17, 63, 64, 65, 257, 4096])
def test_value_sizes(value_size, backward):
    hstu([(7, 21)], heads=2, value_size=value_size, backward=backward).check()


@both_passes
@pytest.mark.parametrize("leading", BROADCASTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bias_and_mask_broadcast(leading, dtype, backward):
    dense = randn(*leading, 21, 103, dtype=dtype)
    hstu(key_heads=2, backward=backward, rab=dense).check()
    hstu(key_heads=2, backward=backward, bias=True, mask=dense, causal=True).check()


@pytest.mark.parametrize("leading", BROADCASTS, ids=str)
def test_a_summed_bias_gradient_is_the_same_at_any_thread_count(leading):
    lengths = [(200, 200), (130, 190), (7, 3), (180, 200)]
    call = hstu(lengths, torch.float32, key_heads=2, size=32, spare=0, backward=True, rab=randn(*leading, 200, 200))
    with threads(1):
        alone = call.check()
    for count in (2, 3, 16):
        with threads(count):
            assert_same_bits(call.run(), alone)


@pytest.mark.parametrize("causal", [False, True])
def test_a_bias_gradient_summed_over_heads_has_one_value_whichever_pass_gives_it(causal):
    # One thread runs each history's heads in turn. Sixteen deal them out, and compute most sums again.
    lengths = [(50, 50), (128, 128), (129, 129), (0, 5), (5, 0), (1, 1), (20, 110), (100, 384), (100, 385)]
    options = {"key_heads": 2, "size": 64, "spare": 0, "backward": True, "causal": causal}
    call = hstu(lengths, torch.float32, rab=randn(len(lengths), 1, 129, 385), **options)
    with threads(1):
        alone = call.check()
    with threads(16):
        assert_same_bits(call.run(), alone)


def test_the_bias_gradient_can_be_left_out():
    call = hstu(bias=True, backward=True)
    *gradients, drab = call.but(need_drab=False).check()
    assert drab.shape == (0,)
    assert_same_bits(gradients, call.run()[:3])


def test_a_shared_bias_has_a_zero_gradient_over_an_empty_batch():
    assert (hstu([], backward=True, rab=randn(1, 4, 2, 2)).check()[3] == 0).all()


@both_passes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_a_float_mask_of_zeros_and_ones_equals_a_bool_one(dtype, backward):
    call = hstu(masked=True, backward=backward)
    assert_same_bits(call.but(mask=call.mask.to(dtype)).run(), call.run())


@both_passes
@pytest.mark.parametrize(("alpha", "scale"), [(0.0, 1.0), (-0.5, -2.0), (40.0, 1e-3), (1e4, 1e-9)])
def test_any_alpha_and_scale(alpha, scale, backward):
    hstu(dtype=torch.float32, bias=True, alpha=alpha, scale=scale, backward=backward).check()


@both_passes
def test_one_long_history_among_short_ones(backward):
    hstu([(3, 3)] * 20 + [(1100, 1100)] + [(1, 2)] * 20, heads=1, size=8, causal=True, backward=backward).check()


@every_dtype
@pytest.mark.parametrize("wanted", [("q", "k", "v", "rab"), ("q",), ("v",), ("rab",)], ids="+".join)
def test_autograd(wanted, dtype):
    options = {"dtype": dtype, "key_heads": 2, "bias": True, "masked": True, "counts": True, "scale": 0.0}
    forward, backward = hstu(**options), hstu(backward=True, **options)
    inputs = [forward.tensors[name].requires_grad_() for name in wanted]
    gradients = torch.autograd.grad(mie_ops.hstu_attention(**forward.arguments), inputs, backward.grad)
    expected = dict(zip(("q", "k", "v", "rab"), backward.expected(), strict=True))
    for name, gradient in zip(wanted, gradients, strict=True):
        expected[name].check(gradient)


def test_autograd_through_a_sum_of_self_attention():
    """The incoming gradient is then an expanded scalar, and one tensor gets all three gradients."""
    call = hstu([(9, 9), (30, 30)], torch.float32, key_heads=4, spare=0, backward=True)
    x = call.q.clone().requires_grad_()
    mie_ops.hstu_attention(
        x, x, x, call.seq_offset_q, call.seq_offset_q, 30, 30, None, None, call.alpha, 0.3
    ).sum().backward()
    dq, dk, dv, _ = call.but(k=call.q, v=call.q, grad=torch.ones_like(call.q)).check()
    torch.testing.assert_close(x.grad, dq + dk + dv)


@both_passes
@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"seq_offset_q": ints(1, 19, 20, 29, 42)}, ["seq_offset_q[0] is 1", "start at 0"]),
        ({"seq_offset_k": ints(-1, 19, 89, 93, 194)}, ["seq_offset_k[0] is -1", "start at 0"]),
        ({"seq_offset_q": ints(0, 19, 18, 29, 42)}, ["seq_offset_q[2] is 18", "decrease"]),
        ({"seq_offset_k": ints(0, 19, 89, 99, 197)}, ["seq_offset_k[4] is 197", "196"]),
        ({"seq_offset_k": ints(0, 19, 89, 93)}, ["seq_offset_k", "[4]", "[5]"]),
        ({"seq_offset_q": ints()}, ["seq_offset_q"]),
        ({"max_seqlen_q": 18}, ["seq_offset_q", "19", "max_seqlen_q is 18"]),
        ({"max_seqlen_k": 100}, ["seq_offset_k", "101", "max_seqlen_k is 100"]),
        ({"max_seqlen_k": 2**31}, ["max_seqlen_k is 2147483648"]),
        ({"num_context": ints(0, 0, 0, 0)}, ["num_context", "causal"]),
        ({"num_target": ints(0, 0, 0, 0)}, ["num_target", "causal"]),
        ({"causal": True, "num_target": ints(0, -1, 0, 0)}, ["num_target[1] is -1"]),
        ({"causal": True, "num_target": ints(0, 71, 0, 0)}, ["num_target[1] is 71", "70 keys", "1 queries"]),
        ({"causal": True, "num_context": ints(0, 1, 0, 0), "num_target": ints(0, 2, 0, 0)}, ["1 + 2", "1 queries"]),
        ({"max_attn_len": 3}, ["max_attn_len is 3", "causal"]),
        ({"causal": True, "contextual_seq_len": 2, "num_context": ints(0, 0, 0, 0)}, ["seq_len is 2", "num_context"]),
        ({"causal": True, "min_full_attn_seq_len": 2, "target_group_size": 3}, ["seq_len is 2", "group_size is 3"]),
        ({"causal": True, "num_context": ints(0, 0, 5, 0), "num_target": ints(0, 0, 5, 0)}, ["5 + 5", "9 queries"]),
        ({"causal": True, **dict.fromkeys(["num_context", "num_target"], torch.full((4,), 2**63 - 1))}, ["19 queries"]),
        ({"target_group_size": 0}, ["target_group_size is 0"]),
        ({"rab": torch.zeros(4, 2, 21, 103)}, ["rab", "[4, 2, 21, 103]"]),
        ({"rab": torch.zeros(4, 4, 1, 103)}, ["rab", "[4, 4, 1, 103]"]),
        ({"mask": torch.zeros(21, 103)}, ["mask", "[21, 103]"]),
        ({"mask": torch.zeros(1, 1, 21, 103, dtype=torch.uint8)}, ["mask", "uint8"]),
        ({"v": torch.zeros(196, 2, 24).bfloat16()}, ["v has shape [196, 2, 24]"]),
    ],
)
def test_bad_arguments(changes, phrases, backward):
    hstu(backward=backward).but(**changes).refused(*phrases)
