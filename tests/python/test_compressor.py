"""V4's compressor."""

import math
from itertools import pairwise

import pytest
import torch

from support.caches import compressor
from support.call import assert_same_bits, every_dtype, ints, noting, threads
from support.packing import randn


@every_dtype
@pytest.mark.parametrize("layout", ["TND", "BSND"])
@pytest.mark.parametrize(("cmp_ratio", "coff"), [(1, 1), (1, 2), (4, 2), (5, 1), (16, 2)])
@pytest.mark.parametrize("hidden", [0, 40])
def test_against_the_reference(dtype, layout, cmp_ratio, coff, hidden):
    lengths = [(19, 0), (1, 7), (0, 3), (2, 1), (13, 101)]
    compressor(lengths, dtype, cmp_ratio=cmp_ratio, coff=coff, layout=layout, hidden=hidden).check()


@pytest.mark.parametrize("hidden", [0, 1, 32, 511, 512, 513, 1100])
def test_every_tile_edge(hidden):
    for size, tokens in ((1, 1), (15, 4), (16, 5), (17, 63), (33, 64), (70, 65), (32, 137)):
        with noting((size, tokens)):
            compressor([(tokens, 3)], size=size, hidden=hidden).check()


@pytest.mark.parametrize(("cmp_ratio", "coff"), [(4, 2), (16, 1)])
@pytest.mark.parametrize("hidden", [0, 600])
def test_any_chunking_and_thread_count_give_the_same_bits(cmp_ratio, coff, hidden):
    call = compressor([(150, 0)], torch.float32, size=128, hidden=hidden, cmp_ratio=cmp_ratio, coff=coff, spare=0)
    with threads(1):
        whole, final = call.check()
    with threads(5):
        assert_same_bits(call.run(), (whole, final))
    rows, state = [], call.state_cache
    for start, end in pairwise([0, 1, 2, 5, 8, 9, 17, 23, 100, 101, 150]):
        chunk = call.but(x=call.x[start:end], cu_seqlens=ints(0, end - start), start_pos=ints(start), state_cache=state)
        out, state = chunk.run()
        rows.append(out[: end // cmp_ratio - start // cmp_ratio])
    assert_same_bits((torch.cat(rows), state), (whole[: 150 // cmp_ratio], final))


def test_entry_0_drops_a_write_and_refuses_a_read():
    # Positions 20 to 26 are read, which blocks 3 and 4 hold.
    call = compressor([(30, 27)])
    call.poke("state_block_table", (0, [0, 1, 2, 5, 6]), 0).check()
    call.poke("state_block_table", (0, 3), 0).refused("state_block_table[0][3] is 0", "positions 20..27")
    compressor([(2, 25)]).poke("state_block_table", 0, 0).check()


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_two_sequences_may_share_only_blocks_that_at_most_one_writes(layout):
    # The first writes its entries 1 and 2, the second has no new token, and the third writes its entry 2.
    call = compressor([(9, 8), (0, 8), (2, 12)], layout=layout, coff=1)
    table = call.state_block_table
    for entry in (1, 2):
        shared = call.poke("state_block_table", (2, 2), table[0, entry])
        shared.refused(f"state_block_table gives block {table[0, entry]} to both sequence 0 and sequence 2")
    call.poke("state_block_table", 1, table[0]).poke("state_block_table", (2, 0), table[0, 0]).check()
    call.poke("state_block_table", (slice(None), 2), 0).check()


def test_defaults_and_nothing_to_do():
    compressor([(9, 0)] * 2, layout="BSND", spare=0, seqused=None, start_pos=None).check()
    compressor(seqused=ints(3, 0, 9, 5)).check()
    for lengths in ([], [(0, 5)]):
        for layout in ("TND", "BSND"):
            compressor(lengths, layout=layout, spare=0).check()


def test_a_gate_of_minus_infinity_weighs_nothing():
    assert compressor([(12, 0)]).poke("ape", 0, -math.inf).check()[0].isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(state_block_table=None), "state_block_table is missing"),
        (dict(state_block_table=ints([1], [2], [3], [4])), "holds only 6 positions, but sequence 0 reaches 38"),
        (dict(state_block_table=torch.full((4, 30), 99)), "state_block_table[0][3] is 99, but state_cache has"),
        (dict(start_pos=ints(0, -1, 0, 0)), "start_pos[1] is -1"),
        (dict(seqused=ints(20, 0, 0, 0)), "seqused[0] is 20"),
        (dict(cu_seqlens=None), "[B, S, H], as cu_seqlens is missing"),
        (dict(wgate=None), "wgate is missing, but must come with wkv"),
        (dict(wkv=None, wgate=None), "x has a last size of 40, but it must be 96"),
        (dict(wkv=randn(48, 40)), "wkv has dtype float32"),
        (dict(ape=randn(5, 48)), "ape has a row count of 5, but it must be 4 for cmp_ratio"),
        (dict(ape=randn(4, 46)), "state_cache has a last size of 96, but it must be 92"),
        (dict(cache_mode=2), "cache_mode is 2"),
    ],
)
def test_a_refused_call_changes_nothing(changes, message):
    compressor().but(**changes).refused(message)
