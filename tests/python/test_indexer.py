import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mie_ops
from references.expected import Exactly
from support.caches import quantised_indexer
from support.call import Call, assert_same_bits, column, every_dtype, ints, threads
from support.deepseek import LAYOUT_PAIRS, indexer, indexer_grad
from support.forms import PAGED
from support.packing import generator, randn

every_layout = pytest.mark.parametrize("layouts", LAYOUT_PAIRS, ids="/".join)


def on_scalars(keys, count, *, queries=1, q=1.0, w=1.0, dtype=torch.float32, **rest):
    """One head of size 1; gives `[queries, count]` lists."""
    query, weights = column([q] * queries, 4, dtype), column([w] * queries, 4, dtype)
    call = Call("lightning_indexer", query=query, key=column(keys, 4, dtype), weights=weights, sparse_count=count)
    return [output[0, :, 0].tolist() for output in call.but(**rest).run()]


def test_fewer_keys_than_top_k():
    assert on_scalars([1, 3, 2], 8) == [[[1, 2, 0] + [-1] * 5], [[3, 2, 1] + [-math.inf] * 5]]


@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_relu_ties_go_to_the_lower_index(count):
    with threads(count):
        assert on_scalars([-1] * 5000, 2048)[0] == [list(range(2048))]
        wide = indexer([(1, 9000)], heads=64, size=32, top_k=2048, spare=0)
        indices, _ = wide.but(query=wide.query.abs(), key=-wide.key.abs()).run()
        assert indices.flatten().tolist() == list(range(2048))


def test_negative_zero_ties_with_zero():
    assert on_scalars([1, -1, 2, -1], 3, w=-1)[0] == [[1, 3, 0]]


def test_a_very_negative_score_beats_the_filler():
    indices, values = on_scalars([300, 400, 500], 4, q=300, w=-1, dtype=torch.float16)
    assert (indices, values) == ([[0, 1, 2, -1]], [[-math.inf] * 4])
    assert on_scalars([math.inf, 1, math.inf], 4, w=-1)[0] == [[1, 0, 2, -1]]


def test_nan_ranks_above_infinity_whatever_its_sign():
    assert on_scalars([math.inf, -math.nan, 1, math.nan], 4)[0] == [[1, 3, 0, 2]]
    assert on_scalars([1, -math.nan, -1, math.nan], 4, w=-1)[0] == [[1, 3, 2, 0]]


def test_a_compressed_key_is_seen_once_all_its_tokens_are():
    assert on_scalars([1, 5], 2, queries=8, cmp_ratio=4)[0] == [[-1, -1]] * 3 + [[0, -1]] * 4 + [[1, 0]]
    with_residual = on_scalars([1, 5], 2, queries=10, cmp_ratio=4, cmp_residual=ints(2))[0]
    assert with_residual == [[-1, -1]] * 3 + [[0, -1]] * 4 + [[1, 0]] * 3


def test_relu_comes_before_the_sum_over_heads():
    query, key = torch.tensor([1.0, -1]).view(1, 1, 2, 1), column([1, -3], 4)
    outputs = torch.ops.mie_ops.lightning_indexer(query, key, torch.ones(1, 1, 2), sparse_count=2)
    assert [output.flatten().tolist() for output in outputs] == [[1, 0], [3, 1]]


def test_selection_precedes_rounding():
    query, key = torch.ones(1, 1, 1, 2), torch.tensor([[256, 0.25], [256, 0.5]]).view(1, 2, 1, 2)
    outputs = torch.ops.mie_ops.lightning_indexer(query.bfloat16(), key.bfloat16(), query[..., 0], sparse_count=2)
    assert [output.flatten().tolist() for output in outputs] == [[1, 0], [256, 256]]


def test_a_deepseek_decoding_step():
    query, key, weights = (
        randn(*shape, dtype=torch.bfloat16) for shape in [(1, 1, 64, 128), (32, 256, 1, 128), (1, 1, 64, 1)]
    )
    table = torch.randperm(32, generator=generator()).int()[None]
    lengths = {"actual_seq_lengths_query": ints(1), "actual_seq_lengths_key": ints(8192)}
    (indices,) = Call(
        "npu_lightning_indexer", query=query, key=key, weights=weights, block_table=table, **lengths
    ).check()
    assert indices.shape == (1, 1, 1, 2048)


@every_layout
@every_dtype
@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(("heads", "key_heads"), [(5, 1), (6, 3), (4, 4)])
def test_layouts_modes_and_heads(layouts, dtype, mode, heads, key_heads):
    options = {"dtype": dtype, "heads": heads, "key_heads": key_heads, "layouts": layouts, "sparse_mode": mode}
    indices, _ = indexer(**options).check()
    assert_same_bits(indexer(name="npu_lightning_indexer", **options).run(), indices)


@every_layout
@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("ratio", [1, 2, 4, 7, 128])
def test_compression(layouts, mode, ratio):
    call = indexer([(40, 9), (1, 70), (150, 1), (13, 0)], layouts=layouts, cmp_ratio=ratio, sparse_mode=mode)
    call.but(cmp_residual=ints(0, 0, 0, 0) if mode else None).check()
    call.but(cmp_residual=ints(ratio - 1, 0, ratio // 2, ratio - 1)).check()


@every_layout
@pytest.mark.parametrize("ratio", [2, 4, 7])
@pytest.mark.parametrize("build", [indexer, quantised_indexer])
def test_whole_prompts_lone_queries_and_whole_groups_need_no_residual(build, layouts, ratio):
    lengths = [(29, 29 // ratio), (1, 30), (ratio - 1, 0), (2 * ratio, 9), (0, 5)]
    call = build(lengths, layouts=layouts, cmp_ratio=ratio)
    known = call.but(cmp_residual=ints(29 % ratio, ratio - 1, ratio - 1, 0, 0))
    assert_same_bits(call.but(cmp_residual=None).check(), known.run())


@every_layout
@pytest.mark.parametrize("keys", [1, 3, 40])
def test_any_other_sequence_needs_its_residual(layouts, keys):
    """The compressor gives 3 rows for 10 tokens, and the last is not complete."""
    call = indexer([(8, 2), (10, keys)], layouts=layouts, cmp_ratio=4).but(cmp_residual=None)
    call.refused("cmp_residual is missing", f"10 queries and {keys} keys", "tokens % cmp_ratio")


def test_no_query_of_a_prompt_sees_a_later_token():
    inputs = indexer([(10, 2)], spare=0).positional()[0][:3]
    for residual, seen in ((None, "0001111222"), (ints(2), "0001111222"), (ints(3), "0011112222")):
        indices, _ = mie_ops.npu_lightning_indexer(*inputs, cmp_ratio=4, cmp_residual=residual)
        assert "".join(map(str, (indices >= 0).sum(-1).flatten().tolist())) == seen


@pytest.mark.parametrize("layout", ["BSND", "bsnd"])
@pytest.mark.parametrize("name", ["cu_seq_lens_q", "cu_seq_lens_k"])
def test_the_function_takes_totals_only_for_packed_sequences(name, layout):
    with pytest.raises(RuntimeError, match=f"{name}.*layout TND.*actual_seq_lengths"):
        mie_ops.npu_lightning_indexer(*indexer().positional()[0][:3], layout, **{name: ints(1, 2, 3, 4)})


@pytest.mark.parametrize("build", [indexer, quantised_indexer])
@pytest.mark.parametrize("tokens", [192, 640])
def test_tokens_given_for_compressed_rows(build, tokens):
    """160 rows fill 10 pages, and zeros pad the table. 192 reach two of those."""
    advice = "actual_seq_lengths_key counts stored rows"
    call = build([(1, 160)], layouts=("BSND", "PA_BSND"), cmp_ratio=4)
    call = call.but(block_table=torch.nn.functional.pad(call.block_table[:, :10], (0, 30)))
    call.check()
    mistaken = call.but(actual_seq_lengths_key=ints(tokens))
    mistaken.refused(f"actual_seq_lengths_key[0] gives {tokens} rows", "block 0", advice)
    mistaken.poke("block_table", (0, slice(10, None)), -1).refused("block_table[0][10] is -1", advice)
    for unpaged in (build, indexer_grad):
        unpaged([(1, 160)], cmp_ratio=4).but(actual_seq_lengths_key=ints(tokens)).refused(f"is {tokens}", advice)


@pytest.mark.parametrize("name", ["lightning_indexer", "npu_lightning_indexer"])
def test_totals_given_for_paged_keys_and_the_tables_that_engines_pass(name):
    call = indexer([(1, 40), (1, 40)], layouts=PAGED, name=name).without_nan()
    call = call.but(block_table=ints([1, 2, 3, 0, 0], [4, 5, 6, 0, 0]))
    call.but(actual_seq_lengths_key=ints(40, 80)).refused("actual_seq_lengths_key[1] gives 80 rows", "unused entries")
    shared_prefix, warm_up = ints([1, 2, 3, 0, 0], [1, 2, 6, 0, 0]), torch.zeros(2, 5, dtype=torch.int32)
    for table in (shared_prefix, warm_up):
        call.but(block_table=table).check()


@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 700)), min_size=1, max_size=3),
    top_k=st.integers(1, 300),
    layouts=st.sampled_from(LAYOUT_PAIRS),
    page=st.integers(1, 130),
    ratio=st.integers(1, 5),
    mode=st.sampled_from([0, 3]),
)
def test_exact_order_with_many_ties(lengths, top_k, layouts, page, ratio, mode):
    call = indexer(lengths, size=3, top_k=top_k, layouts=layouts, page=page, cmp_ratio=ratio, sparse_mode=mode)
    # Small integers make every score exact.
    call = call.map(torch.round, torch.is_floating_point)
    Exactly(call.expected()[0].indices).check(call.check()[0])


@pytest.mark.parametrize("top_k", [1, 2, 95, 96, 97, 511, 512, 513, 2048, 4999, 5000, 5001])
@pytest.mark.parametrize("order", ["random", "ascending", "descending"])
def test_top_k_whatever_the_order_of_scores(top_k, order):
    keys = {"random": torch.randperm(5000, generator=generator()), "ascending": torch.arange(5000)}
    keys = keys.get(order, torch.arange(4999, -1, -1))
    best = keys.argsort(descending=True)[:top_k].tolist()
    assert on_scalars(keys.tolist(), top_k)[0] == [best + [-1] * (top_k - len(best))]


@pytest.mark.parametrize("page", [1, 5, 16, 95, 96, 97, 256, 1024])
def test_paging_does_not_change_the_bits(page):
    options = {"lengths": [(3, 300), (20, 97)], "dtype": torch.float32}
    assert_same_bits(
        indexer(layouts=PAGED, page=page, **options).run(), indexer(layouts=("TND", "TND"), **options).run()
    )


@every_dtype
@pytest.mark.parametrize("ratio", [1, 4])
@pytest.mark.parametrize("heads", [1, 5, 64])
def test_a_prefilled_row_equals_the_decoded_one(heads, ratio, dtype):
    tokens = 210
    prefill = indexer([(tokens, tokens // ratio)], dtype, heads, layouts=PAGED, spare=0, cmp_ratio=ratio)
    prefill = prefill.but(cmp_residual=ints(tokens % ratio))
    seen = torch.arange(1, tokens + 1)
    decode = prefill.but(
        actual_seq_lengths_query=seen,
        actual_seq_lengths_key=seen // ratio,
        cmp_residual=seen % ratio,
        block_table=prefill.block_table.expand(tokens, -1),
    )
    assert_same_bits(decode.run(), prefill.check())


def test_lengths_default_to_the_tensors():
    call = indexer([(5, 30)] * 2, spare=0)
    assert_same_bits(call.but(actual_seq_lengths_query=None, actual_seq_lengths_key=None).run(), call.run())


@every_layout
def test_weights_may_be_f32_or_end_in_an_axis_of_one(layouts):
    call = indexer(layouts=layouts)
    for weights in (call.weights.float(), call.weights[..., None], call.weights.float()[..., None]):
        assert_same_bits(call.but(weights=weights).run(), call.run())
    call.but(weights=call.weights.float() * 1.001).check()


def test_values_are_empty_unless_asked_for():
    indices, values = indexer(return_value=False).check()
    assert values.shape == (0,)
    assert_same_bits(indices, indexer().run()[0])


def test_the_largest_top_k():
    call = indexer([(1, 9)], spare=0, top_k=2**20)
    indices, _ = call.run()
    assert_same_bits(indices[..., :9], call.but(sparse_count=9).check()[0])
    assert (indices[..., 9:] == -1).all()


def test_too_many_keys():
    call = indexer([(1, 1)], spare=0)
    call.but(key=call.key.expand(1, 2**31, 1, 24)).refused("key", str(2**31), str(2**31 - 1))
    paged = indexer([(1, 1)], layouts=PAGED)
    table = ints(0).expand(1, 2**30)
    paged.but(block_table=table, actual_seq_lengths_key=torch.tensor([2**31])).refused(str(2**31), str(2**31 - 1))


@pytest.mark.parametrize("entry", [-1, 32, 40, 2**32])
def test_a_bad_table_entry(entry):
    call = indexer([(1, 16 * 20), (1, 16 * 10)], layouts=PAGED)
    call = call.but(block_table=call.block_table.long()).poke("block_table", (1, 3), entry)
    call.refused(f"lightning_indexer: block_table[1][3] is {entry}, but key has 32 blocks")


@pytest.mark.parametrize(
    ("layouts", "changes", "phrases"),
    [
        (0, {"sparse_mode": 1}, ["sparse_mode is 1", "0 or 3"]),
        (0, {"sparse_count": 0}, ["sparse_count is 0"]),
        (0, {"sparse_count": 2**20 + 1}, ["sparse_count is 1048577", "1048576"]),
        (0, {"pre_tokens": 5}, ["pre_tokens is 5"]),
        (0, {"next_tokens": 0}, ["next_tokens is 0"]),
        (0, {"cmp_ratio": 0}, ["cmp_ratio is 0"]),
        (0, {"cmp_residual": ints(0, 1, 0, 0)}, ["cmp_residual[1] is 1", "cmp_ratio"]),
        (0, {"cmp_ratio": 4, "cmp_residual": ints(0, 1, 4, 0)}, ["cmp_residual[2] is 4"]),
        (0, {"cmp_ratio": 4, "cmp_residual": ints(-1, 0, 0, 0)}, ["cmp_residual[0] is -1"]),
        (0, {"cmp_residual": ints(0)}, ["cmp_residual", "[1]", "[4]"]),
        (0, {"layout_key": "TND"}, ["layout_key is TND"]),
        (0, {"layout_query": "PA_BSND"}, ["layout_query is PA_BSND"]),
        (0, {"layout_query": "BNSD"}, ["layout_query is BNSD"]),
        (0, {"block_table": torch.zeros(4, 9, dtype=torch.int32)}, ["block_table", "BSND"]),
        (0, {"actual_seq_lengths_query": ints(1, 22, 1, 1)}, ["actual_seq_lengths_query[1] is 22", "21"]),
        (0, {"actual_seq_lengths_key": ints(1, 1, -1, 1)}, ["actual_seq_lengths_key[2] is -1"]),
        (
            0,
            {"actual_seq_lengths_key": torch.tensor([1, 1, 1, 2**32 + 1])},
            ["actual_seq_lengths_key[3] is 4294967297"],
        ),
        (0, {"key": torch.zeros(4, 103, 3, 24).bfloat16()}, ["4 heads", "3"]),
        (0, {"key": torch.zeros(4, 103, 1, 8).bfloat16()}, ["key", "head size 8", "24"]),
        (1, {"layout_key": "BSND"}, ["layout_key is BSND"]),
        (1, {"actual_seq_lengths_query": None}, ["actual_seq_lengths_query is missing", "TND"]),
        (1, {"actual_seq_lengths_key": None}, ["actual_seq_lengths_key is missing", "TND"]),
        (1, {"actual_seq_lengths_query": ints(19, 1, 9, 13)}, ["actual_seq_lengths_query[1] is 1", "decrease"]),
        (1, {"actual_seq_lengths_query": ints(-1, 1, 9, 13)}, ["actual_seq_lengths_query[0] is -1"]),
        (1, {"actual_seq_lengths_key": ints(1, 2, 3, 197)}, ["actual_seq_lengths_key[3] is 197", "196"]),
        (1, {"actual_seq_lengths_key": ints(0, 1, 2, 3, 4)}, ["actual_seq_lengths_key", "[5]", "[4]"]),
        (3, {"block_table": None}, ["block_table is missing"]),
        (3, {"actual_seq_lengths_key": None}, ["actual_seq_lengths_key is missing", "PA_BSND"]),
        (3, {"actual_seq_lengths_key": ints(1, 1, 1, 129)}, ["actual_seq_lengths_key[3] is 129", "block_table"]),
    ],
)
def test_bad_arguments(layouts, changes, phrases):
    indexer(layouts=LAYOUT_PAIRS[layouts]).but(**changes).refused(*phrases)


def test_the_short_form_names_its_own_count():
    indexer(name="npu_lightning_indexer", top_k=0).refused("selected_count is 0")
