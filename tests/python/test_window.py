"""`sliding_window_attention` and `sparse_window_attention`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mie_ops
from support.call import DTYPES, Call, assert_same_bits, column, every_dtype, ints
from support.deepseek import sparse_window, window

both = pytest.mark.parametrize("build", [window, sparse_window])


def on_scalars(build, cache, queries, sink=0.0, **rest):
    """Zero queries on one page of one head of size 1, so that every visible key and the sink weigh the same."""
    call = build([(queries, len(cache))], torch.float32, heads=1, size=1, spare=0).but(
        q=column([0] * queries, 3), ori_kv=column(cache, 4), ori_block_table=ints(0)[None], sinks=torch.tensor([sink])
    )
    if build is sparse_window:
        call = call.but(cmp_sparse_indices=torch.full((queries, 1, 1), -1))
    return call.but(**rest).run()[0].flatten().tolist()


@both
def test_nan_outside_the_window(build):
    assert on_scalars(build, [math.nan, 2, 4], 1, win_size=2) == pytest.approx([2])


@both
@pytest.mark.parametrize(("sink", "last"), [(0.0, 3), (-math.inf, 6), (1e4, 0)])
def test_rows_with_no_visible_key(build, sink, last):
    assert on_scalars(build, [6], 3, sink) == [0, 0, last]


@both
def test_queries_padded_past_the_lengths(build):
    call = build([(5, 9), (0, 0)], spare=3)
    assert call.cu_seqlens_q.tolist() == [0, 5, 5] and len(call.q) == 8
    assert (call.check()[0][5:] == 0).all()


@both
@pytest.mark.parametrize("queries", [3, 4])
@pytest.mark.parametrize("keys", [128, 129, 130])
def test_queries_that_straddle_the_first_page(build, queries, keys):
    build([(queries, keys)], heads=64, size=32, page=128, win_size=128, spare=3).check()


@both
@every_dtype
def test_deepseek_v4_sizes(build, dtype):
    build([(2, 700), (5, 131)], dtype, heads=64, size=512, page=128, win_size=128, spare=3).check()


@both
@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 300, 2**40, 2**63 - 1])
def test_window_sizes(build, size):
    build([(40, 290), (1, 300), (70, 70)], win_size=size).check()


@both
@pytest.mark.parametrize("page", [1, 3, 63, 64, 65, 128, 1000])
def test_paging_does_not_change_the_bits(build, page):
    options = {"lengths": [(40, 290), (1, 300)], "dtype": torch.float32, "win_size": 150}
    assert_same_bits(build(page=page, **options).check(), build(**options).run())


@both
@every_dtype
def test_large_scores_and_sinks(build, dtype):
    call = build(dtype=dtype)
    call.but(q=call.q * 60, sinks=torch.tensor([-math.inf, -200, 150, 1e4])).check()
    call.but(q=-call.q.abs() * 200, ori_kv=call.ori_kv.abs(), sinks=torch.full((4,), -math.inf)).check()


@both
def test_pages_before_the_window_may_be_stale(build):
    call = build([(3, 200)], win_size=38)
    first_page = (197 - 37) // 16
    for stale in (-1, 10**6):
        assert_same_bits(call.poke("ori_block_table", (0, slice(first_page)), stale).run(), call.run())
    call.poke("ori_block_table", (0, first_page), -1).refused(f"ori_block_table[0][{first_page}] is -1", "ori_kv")


def test_only_the_sliding_form_rounds_its_probabilities():
    sliding = window([(8, 200)], heads=16, win_size=128)
    sparse = sparse_window([(8, 200)], heads=16, win_size=128, top_k=0)
    rounded, exact = sliding.check()[0], sparse.check()[0]
    for expected, other in [(sliding.expected()[0], exact), (sparse.expected()[0], rounded)]:
        with pytest.raises(AssertionError):
            expected.check(other)


@pytest.mark.parametrize("sizes", [(4, 64, 128), (4, 4, 128), (1, 1, 16), (9, 3, 2)], ids=str)
def test_the_mask_may_be_pyptos_table_and_no_other(sizes):
    call, table = window(), mie_ops.compat.get_mask(*sizes[:2], "cpu", sizes[2])
    for mask in (table, table.T.contiguous().T):
        assert_same_bits(call.but(mask=mask).run(), call.run())
    others = table & False, table | True, ~table, table.flip(1).roll(1, 1), table.float(), table[None], table[:, 1:]
    for mask in others:
        call.but(mask=mask).refused("mask has", "None or a table from get_mask")
    call.but(mask=table).poke("mask", (-1, 0), True).refused(f"mask has another window in row {len(table) - 1}")


@both
def test_the_window_may_be_a_ring_of_pages(build):
    call = build([(3, 200)]).without_nan()
    call.but(ori_block_table=torch.arange(13)[None] % 4).check()


def test_a_ratio_that_reaches_the_unused_entries_of_the_compressed_table():
    call = sparse_window([(1, 80)], picks=False)
    call = call.but(cmp_block_table=torch.nn.functional.pad(call.cmp_block_table[:, :4], (0, 12)))
    call.check()
    call.but(cmp_ratio=2).refused("seqused_kv[0] gives 40 rows", "cmp_block_table[0] has block 0")


@given(
    lengths=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 400)), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES),
    heads=st.integers(1, 20),
    window_size=st.integers(1, 200),
    pages=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    ratio=st.sampled_from([1, 2, 3, 4, 128]),
    top_k=st.none() | st.integers(0, 140),
    scale=st.none() | st.sampled_from([0.0, -0.3, 1.0]),
)
def test_random_options(lengths, dtype, heads, window_size, pages, ratio, top_k, scale):
    options = {"page": pages[0], "win_size": window_size}
    window(lengths, dtype, heads, **options).check()
    options |= {"cmp_page": pages[1], "cmp_ratio": ratio, "picks": top_k is not None, "top_k": top_k, "scale": scale}
    sparse_window(lengths, dtype, heads, **options).check()


def test_compressed_rows_join_the_softmax_once_visible():
    compressed = {"cmp_kv": column([12, 30], 4), "cmp_block_table": ints(0)[None], "cmp_ratio": 2, "win_size": 1}
    out = on_scalars(sparse_window, [0] * 4, 4, cmp_sparse_indices=None, **compressed)
    assert out == pytest.approx([0, 12 / 3, 12 / 3, 42 / 4])
    picks = ints(1, 1, -1, 0).expand(4, 1, 4)
    out = on_scalars(sparse_window, [0] * 4, 4, cmp_sparse_indices=picks, skip_holes=False, **compressed)
    assert out == [0, 0, 0, 60 / 4]


def test_the_indexer_feeds_it():
    call = sparse_window([(30, 90), (1, 203)], picks=False)
    picks = Call(
        "lightning_indexer", query=call.q, key=call.cmp_kv, weights=call.q[..., 0], layout_query="TND",
        layout_key="PA_BSND", actual_seq_lengths_query=call.cu_seqlens_q[1:], block_table=call.cmp_block_table,
        actual_seq_lengths_key=call.seqused_kv // 4, cmp_residual=call.seqused_kv % 4, cmp_ratio=4, sparse_count=64,
    ).check()[0]  # fmt: skip
    # Every visible row fits, so the picks change nothing but the order.
    call.check(call.but(cmp_sparse_indices=picks).run())


def test_compressed_pages_that_no_pick_reaches_may_be_stale():
    call = sparse_window([(1, 200)], spare=0).but(cmp_sparse_indices=ints(11, 13)[None, None])
    table = torch.full_like(call.cmp_block_table, -1)
    table[0, 2] = call.cmp_block_table[0, 2]
    assert_same_bits(call.but(cmp_block_table=table).run(), call.check())
    call.poke("cmp_block_table", (0, 2), 99).refused("cmp_block_table[0][2] is 99", "cmp_kv")
    call.but(cmp_sparse_indices=None).poke("cmp_block_table", (0, 9), -1).refused("cmp_block_table[0][9] is -1")


@both
@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"win_size": 0}, ["win_size is 0"]),
        ({"cu_seqlens_q": ints(1, 19, 20, 29, 42)}, ["cu_seqlens_q[0] is 1", "start at 0"]),
        ({"cu_seqlens_q": ints(0, 19, 18, 29, 42)}, ["cu_seqlens_q[2] is 18", "decrease"]),
        ({"cu_seqlens_q": ints(0, 19, 20, 29, 45)}, ["cu_seqlens_q[4] is 45", "44"]),
        ({"cu_seqlens_q": ints()}, ["cu_seqlens_q"]),
        ({"seqused_kv": ints(19, -70, 4, 101)}, ["seqused_kv[1] is -70"]),
        ({"seqused_kv": ints(19, 70, 4, 129)}, ["seqused_kv[3] is 129", "ori_block_table"]),
        ({"seqused_kv": ints(19, 70, 17, 101)}, ["ori_block_table[2][1] is -1"]),
        ({"sinks": torch.zeros(1)}, ["sinks", "[1]", "[4]"]),
        ({"ori_kv": torch.zeros(17, 16, 2, 24).bfloat16()}, ["ori_kv", "head count of 2"]),
        ({"ori_kv": torch.zeros(17, 0, 1, 24).bfloat16()}, ["ori_kv", "block size of 0"]),
    ],
)
def test_bad_arguments(build, changes, phrases):
    build().but(**changes).refused(*phrases)


@pytest.mark.parametrize("index", [-2, 17, 2**32])
def test_a_bad_compressed_index(index):
    call = sparse_window()
    call = call.but(cmp_sparse_indices=call.cmp_sparse_indices.long()).poke("cmp_sparse_indices", (19, 0, 3), index)
    call.refused(f"cmp_sparse_indices[19][0][3] is {index}", "17 rows")


def test_bad_compression():
    call = sparse_window()
    call.but(cmp_ratio=0).refused("cmp_ratio is 0")
    call.but(cmp_ratio=1).refused("cmp_block_table")
    call.but(cmp_sparse_indices=call.cmp_sparse_indices.expand(-1, 2, -1)).refused("cmp_sparse_indices")
