"""HSTU as generative-recommenders calls it: windows, context tokens, and targets that are cached."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mie_ops import compat
from support.call import DTYPES, assert_same_bits, ints, threads
from support.compiled import Compiled
from support.hstu import hstu
from support.packing import randn

both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"max_attn_len": 2}, "1000000 1100000 1110000 0111000 0011100 0001110 0000111"),
        ({"max_attn_len": 2, "num_target": ints(3)}, "1000000 1100000 1110000 0111000 0011100 0011010 0011001"),
        ({"max_attn_len": 1, "min_full_attn_seq_len": 2}, "1000000 1100000 0110000 0011000 0001100 1111110 1111111"),
        ({"contextual_seq_len": 2, "num_target": ints(2)}, "1111100 1111100 1110000 1111000 1111100 1111110 1111101"),
        ({"contextual_seq_len": 3, "max_attn_len": 1}, "1111111 1111111 1111111 1111000 0001100 0000110 0000011"),
        ({"contextual_seq_len": 6}, "1111111 1111111"),
        ({"contextual_seq_len": 9}, "0000010 0000001"),
        ({"num_target": ints(4)}, "1110010 1110001"),
        ({"num_target": ints(4), "target_group_size": 3}, "1111110 1110001"),
    ],
    ids=str,
)
def test_which_of_seven_keys_the_last_queries_see(options, rows):
    rows = rows.split()
    call = hstu([(len(rows), 7)], torch.float32, heads=1, size=1, spare=0, causal=True, **options)
    [out] = call.map(torch.ones_like, torch.is_floating_point).but(v=torch.eye(7)[:, None]).check()
    assert ["".join(str(int(weight > 0)) for weight in row) for row in out[:, 0]] == rows


@both_passes
@given(data=st.data(), dtype=st.sampled_from(DTYPES), bias=st.booleans(), masked=st.booleans())
def test_random_rules(data, dtype, bias, masked, backward):
    lengths = data.draw(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=2))
    sizes = st.integers(0, 5) | st.integers(0, 310) | st.just(2**40)
    rules = {name: data.draw(sizes) for name in ("max_attn_len", "min_full_attn_seq_len", "contextual_seq_len")}
    rules["num_target"] = ints(*(data.draw(st.integers(0, keys)) for _, keys in lengths))
    hstu(lengths, dtype, 2, size=8, spare=0, bias=bias, masked=masked, backward=backward, causal=True, **rules).check()


@both_passes
@pytest.mark.parametrize("window", [1, 15, 16, 17, 63, 64, 65, 95, 96, 97, 127, 128, 129, 500])
def test_windows_at_the_tile_edges_and_any_thread_count(window, backward):
    rules = {"max_attn_len": window, "min_full_attn_seq_len": window % 3 * 20, "contextual_seq_len": window % 4}
    call = hstu([(900, 930)], heads=2, backward=backward, causal=True, num_target=ints(40), **rules)
    if backward:
        call = call.but(rab=randn(1, 1, call.max_seqlen_q, call.max_seqlen_k))
    with threads(1):
        alone = call.check()
    with threads(5):
        assert_same_bits(call.run(), alone)


@both_passes
def test_nan_behind_the_window_stays_out(backward):
    call = hstu([(50, 300)], spare=0, backward=backward, causal=True, max_attn_len=30)
    call.check(call.poke("k", slice(220), math.nan).poke("v", slice(220), math.nan).run())
    spoilt, clean = (x.run()[0] for x in (call.poke("v", 230, math.nan), call))
    assert spoilt[:11].isnan().all() and torch.equal(spoilt[11:], clean[11:])


LENGTHS = [(40, 40), (9, 9), (150, 150)]
RULES = {"max_attn_len": 20, "contextual_seq_len": 3}


def mha(call, **options):
    return compat.hstu_mha(call.max_seqlen_q, call.alpha, call.q, call.k, call.v, call.seq_offset_q, **options)


def self_attention(lengths=LENGTHS, **options):
    return hstu(lengths, torch.float32, key_heads=4, spare=0, **{"scale": 0.0, "causal": True} | options)


def test_hstu_mha():
    rules = RULES | {"min_full_attn_seq_len": 5}
    call = self_attention(num_target=ints(7, 0, 30), **rules)
    hints = {"sort_by_length": True, "kernel": "triton", "enable_tma": True, "dropout_pr": 0.1, "training": False}
    call.check([mha(call, num_targets=call.num_target, **rules, **hints)])
    self_attention(causal=False).check([mha(call, causal=False)])


@pytest.mark.parametrize("scale", [0.25, 0.0, torch.tensor(0.25), randn(199)], ids=["number", "0", "scalar", "[T]"])
def test_attn_scale_replaces_the_scale(scale):
    call = self_attention(scale=1.0)
    torch.testing.assert_close(mha(call, attn_scale=scale), call.check()[0] * torch.as_tensor(scale).view(-1, 1, 1))


def test_cached_inference_gives_the_last_rows_of_the_whole():
    call = self_attention(num_target=ints(7, 2, 30), **RULES)
    last = (call.seq_offset_q[1:, None] + torch.arange(-4, 0)).flatten()
    out = compat.delta_hstu_mha(
        150, call.alpha, call.q[last], call.k, call.v, call.seq_offset_k, call.num_target, **RULES
    )
    call.expected()[0].map(lambda x: x[last]).check(out)


def test_what_the_two_functions_refuse():
    call = self_attention()
    with pytest.raises(RuntimeError, match=r"hstu_mha: dropout_pr is 0\.1"):
        mha(call, dropout_pr=0.1)
    with pytest.raises(RuntimeError, match=r"hstu_mha: attn_scale has shape \[3\].*\[199\]"):
        mha(call, attn_scale=torch.ones(3))
    with pytest.raises(RuntimeError, match=r"delta_hstu_mha: delta_q has 7 tokens.* 3 sequences of seq_offsets"):
        compat.delta_hstu_mha(150, 1.0, call.q[:7], call.k, call.v, call.seq_offset_k)


def test_the_two_functions_compile_to_one_graph():
    def both(q, k, v, seq_offset_q, max_seqlen_q, **_):
        window, delta = max_seqlen_q // 4, q[: 2 * (len(seq_offset_q) - 1)]
        return (
            compat.hstu_mha(max_seqlen_q, 0.2, q, k, v, seq_offset_q, attn_scale=q[:, 0, 0], max_attn_len=window),
            compat.delta_hstu_mha(max_seqlen_q, 0.2, delta, k, v, seq_offset_q, max_attn_len=window),
        )

    compiled = Compiled(both)
    for lengths in (LENGTHS, LENGTHS[:2], [*LENGTHS, (77, 77), (200, 200)]):
        call = self_attention(lengths)
        assert_same_bits(compiled(call), both(**call.arguments))
    assert compiled.graphs == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, offsets: compat.hstu_mha(150, 0.2, q, k, v, offsets, **RULES),
        lambda q, k, v, offsets: compat.hstu_mha(150, 0.2, q, k, v, offsets, attn_scale=0.5),
        lambda q, k, v, offsets: compat.hstu_mha(q.size(0), 0.2, q, k, v, offsets, attn_scale=q[:, 0, 0]),
        lambda q, k, v, offsets: compat.delta_hstu_mha(150, 0.2, q[:6], k, v, offsets, offsets[1:] % 3, **RULES),
    ],
    ids=["plain", "a number for the scale", "a tensor for the scale", "delta"],
)
def test_the_two_functions_trace_under_torch_fx(function):
    traced = torch.fx.symbolic_trace(function)
    for call in (self_attention(), self_attention(LENGTHS[:2])):
        inputs = call.q, call.k, call.v, call.seq_offset_q
        assert_same_bits(traced(*inputs), function(*inputs))
