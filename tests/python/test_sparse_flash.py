import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.call import DTYPES, Call, assert_same_bits, column, every_dtype, ints
from support.deepseek import LAYOUT_PAIRS, indexer, sparse_flash
from support.forms import PAGED

every_layout = pytest.mark.parametrize("layouts", LAYOUT_PAIRS, ids="/".join)


def on_scalars(values, lists, **rest):
    """Zero queries, so that every listed key weighs the same; gives out, maximum and sum."""
    call = Call(
        "npu_sparse_flash_attention", query=column([0] * len(lists), 4), key=column([1] * len(values), 4),
        value=column(values, 4), sparse_indices=torch.tensor(lists)[None, :, None], scale_value=1.0,
        return_softmax_lse=True,
    )  # fmt: skip
    return [output.flatten().tolist() for output in call.but(**rest).check()]


def test_a_list_ends_at_the_first_minus_one_and_repeats_count_twice():
    assert on_scalars([4, 16, 100], [[0, 1, 1, 1, -1, 2, 77]], skip_holes=False) == [[13], [0], [4]]


def test_a_listed_row_that_is_not_yet_visible_is_skipped():
    assert on_scalars([4, 8], [[1, 0], [1, 0]])[0] == [4, 6]
    assert on_scalars([4, 8], [[1, 0], [1, 0]], sparse_mode=0)[0] == [6, 6]
    assert on_scalars([4, 8, 12, 16], [[0]] * 4, sparse_block_size=3)[0] == pytest.approx([4, 6, 8, 8])


def test_statistics_of_rows_with_no_key():
    """The first query comes before any key, the second lists none, and the last is padding."""
    lists, lengths = [[0], [-1], [1], [0]], {"actual_seq_lengths_query": ints(3)}
    assert on_scalars([4, 8], lists, **lengths) == [[0, 0, 8, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    _, maximum, total = on_scalars([4, 8], lists, sinks=torch.tensor([-200.0]), **lengths)
    assert (maximum, total) == ([0, -200, 0, 0], [0, 1, 1, 0])


@every_layout
@every_dtype
@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(("heads", "key_heads", "lists"), [(5, 1, 1), (6, 3, 3), (6, 2, 1)])
def test_layouts_modes_and_heads(layouts, dtype, mode, heads, key_heads, lists):
    options = {"layouts": layouts, "lists": lists, "sparse_mode": mode}
    sparse_flash(dtype=dtype, heads=heads, key_heads=key_heads, **options).check()
    sparse_flash(dtype=dtype, heads=heads, key_heads=key_heads, rope=7, with_sinks=True, block=2, **options).check()


@given(
    lengths=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 400)), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "layouts": st.sampled_from(LAYOUT_PAIRS),
            "page": st.integers(1, 70),
            "block": st.integers(1, 140),
            "rope": st.integers(0, 20),
            "value_size": st.integers(1, 70),
            "shared_value": st.booleans(),
            "with_sinks": st.booleans(),
            "top_k": st.none() | st.integers(0, 130),
            "sparse_mode": st.sampled_from([0, 3]),
        }
    ),
)
def test_random_options(lengths, dtype, options):
    sparse_flash(lengths, dtype, **options).check()


@pytest.mark.parametrize("value_size", [1, 15, 16, 17, 64, 65, 257])
@pytest.mark.parametrize("shared", [False, True])
def test_value_sizes(value_size, shared):
    sparse_flash(size=260, value_size=value_size, shared_value=shared, rope=3).check()


@every_dtype
def test_a_deepseek_v32_step(dtype):
    lengths = [(2, 2500)]
    picks = indexer(lengths, dtype, layouts=PAGED, page=128, top_k=2048, name="npu_lightning_indexer").run()[0]
    call = sparse_flash(lengths, dtype, 16, size=512, rope=64, shared_value=True, layouts=PAGED, page=128)
    call.but(sparse_indices=picks, attention_mode=2).check()


def test_a_value_that_overlaps_the_key_without_being_its_start():
    call = sparse_flash(size=24, key_heads=2)
    call.but(value=call.key[..., 8:]).check()
    call.but(key=call.key[..., :8], query=call.query[..., :8], value=call.key).check()
    call.but(value=call.key[:, :, :1].expand(-1, -1, 2, -1)).check()
    call.but(value=call.key[..., ::2]).check()


def test_attention_mode_2_still_reads_the_value():
    assert_same_bits(sparse_flash(attention_mode=2).run(), sparse_flash().run())


def test_statistics_are_empty_unless_asked_for():
    out, maximum, total = sparse_flash(return_softmax_lse=False).check()
    assert maximum.shape == total.shape == (0,)
    assert_same_bits(out, sparse_flash().run()[0])


def test_lengths_default_to_the_tensors():
    call = sparse_flash([(5, 30)] * 2, spare=0)
    assert_same_bits(call.but(actual_seq_lengths_query=None, actual_seq_lengths_kv=None).run(), call.run())


@pytest.mark.parametrize("scale", [0.0, -1.0, 30.0])
def test_any_scale_and_sinks(scale):
    call = sparse_flash([(3, 2500), (9, 9)], torch.float32, scale_value=scale)
    call.check()
    call.but(sinks=torch.tensor([-1e4, -3, 150, 1e4])).check()
    call.but(sinks=torch.full((4,), -math.inf), return_softmax_lse=False).check()


def test_pages_that_no_pick_reaches_may_be_stale():
    call = sparse_flash([(1, 200)], layouts=PAGED, spare=0).but(sparse_indices=ints(33, 47)[None, None])
    table = torch.full_like(call.block_table, -1)
    table[0, 2] = call.block_table[0, 2]
    assert_same_bits(call.but(block_table=table).run(), call.check())
    call.poke("block_table", (0, 2), 15).refused("block_table[0][2] is 15, but key has 15 blocks")


@pytest.mark.parametrize(("block", "index"), [(1, 70), (1, -2), (1, 2**32), (4, 18), (4, 2**62)])
def test_a_bad_index(block, index):
    call = sparse_flash(block=block)
    call = call.but(sparse_indices=call.sparse_indices.long()).poke("sparse_indices", (1, 0, 0, 3), index)
    call.refused(f"sparse_indices[1][0][0][3] is {index}")


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"sparse_mode": 4}, ["sparse_mode is 4"]),
        ({"attention_mode": 1}, ["attention_mode is 1"]),
        ({"sparse_block_size": 0}, ["sparse_block_size is 0"]),
        ({"pre_tokens": 128}, ["pre_tokens is 128"]),
        ({"next_tokens": 0}, ["next_tokens is 0"]),
        ({"layout_kv": "BSND"}, ["layout_kv is BSND"]),
        ({"block_table": None}, ["block_table is missing"]),
        ({"query_rope": None}, ["query_rope is missing"]),
        ({"key_rope": None}, ["key_rope is missing"]),
        ({"query_rope": torch.zeros(44, 4, 9).bfloat16()}, ["key_rope", "8", "9"]),
        ({"sinks": torch.zeros(5)}, ["sinks", "[5]", "[4]"]),
        ({"sparse_indices": torch.zeros(44, 2, 3).int()}, ["sparse_indices", "[44, 2, 3]"]),
        ({"sparse_indices": ints(-1).expand(44, 1, 2**20 + 1)}, ["sparse_indices", "1048576"]),
        ({"actual_seq_lengths_kv": None}, ["actual_seq_lengths_kv is missing"]),
        ({"actual_seq_lengths_kv": ints(19, 70, 4, 129)}, ["actual_seq_lengths_kv[3] is 129"]),
        ({"actual_seq_lengths_query": ints(19, 1, 9, 13)}, ["actual_seq_lengths_query[1] is 1"]),
    ],
)
def test_bad_arguments(changes, phrases):
    sparse_flash(layouts=PAGED, rope=8).but(**changes).refused(*phrases)


@pytest.mark.parametrize("layouts", LAYOUT_PAIRS, ids=str)
def test_rope_of_no_width_is_no_rope(layouts):
    call = sparse_flash(layouts=layouts)
    empty = call.but(query_rope=call.query[..., :0], key_rope=torch.empty(*call.key.shape[:-1], 0).bfloat16())
    assert_same_bits(empty.run(), call.run())
    empty.but(key_rope=call.key).refused("key_rope has a head size of 24", "query_rope")
