import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mie_ops
from support.call import DTYPES, Call, assert_same_bits, every_dtype
from support.diffusion import estimate


def check(call):
    """Also makes sure that near ties left the reference something to say."""
    mask, counts = call.check()
    assert torch.equal(mask.sum(-1), counts)
    bounds = call.expected()[0]
    assert (bounds.high - bounds.low).sum() <= 0.02 * bounds.high.sum() + 4
    return mask


def with_weights(weights, **options):
    """The kept columns for one query whose block weights are in proportion to `weights`."""
    key = torch.tensor(weights, dtype=torch.float32).log().view(1, 1, -1, 1)
    call = Call("sparse_block_estimate", query=torch.ones(1, 1, 1, 1), key=key, stride=1, sparse_size=1, causal=False)
    return call.but(**options).check()[0].flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", [{"threshold": 0.5}, {"threshold": 0.0}, {"threshold": 1.0, "row_sparse": 0.01}])
def test_zero_inputs_tie_and_keep_blocks(causal, options):
    call = estimate([(128, 128)], spare=0, causal=causal, **options).map(torch.zeros_like)
    mask, counts = call.check()
    assert (counts >= 1).all() and torch.equal(mask.sum(-1), counts)
    everything = torch.ones(16, 16, dtype=torch.int8)
    assert (mask[..., :16] == (everything.tril() if causal else everything)).all()


def test_the_threshold_counts_weight_outside_the_forced_blocks():
    weights = [40, 1, 8, 2, 4, 100]
    assert with_weights(weights, threshold=0.5) == [0, 2, 5]
    assert with_weights(weights, threshold=0.6) == [0, 2, 4, 5]
    assert with_weights(weights, threshold=0.6, keep_sink=False) == [0, 5]
    assert with_weights(weights, threshold=0.5, keep_recent=False) == [0, 2, 5]


def test_the_cap_needs_ten_blocks_and_comes_before_the_forced_ones():
    assert with_weights(list(range(1, 10)), row_sparse=0.3) == list(range(9))
    assert with_weights(list(range(1, 11)), row_sparse=0.3) == [0, 6, 7, 8, 9]
    assert with_weights(list(range(1, 11)), row_sparse=0.01) == [0, 8, 9]
    # In f32, 10 * 0.7 is 7; with 0.7 rounded to f32 and the product in f64, it is just below.
    assert with_weights(list(range(1, 11)), row_sparse=0.7) == [0, 2, 3, 4, 5, 6, 7, 8, 9]


def test_ties_at_the_cut_stay():
    assert with_weights([1, 5, 1, 5, 5, 1], threshold=0.1) == [0, 1, 3, 4, 5]


def test_a_query_whose_scores_are_all_minus_infinity_weighs_nothing():
    """Attention gives such a query zeros, so its neighbour alone decides."""
    query = torch.tensor([1.0, -torch.inf]).view(1, 1, 2, 1)
    key = torch.tensor([1.0, 1, 9, 1, 1]).repeat_interleave(2).view(1, 1, -1, 1)
    mask, counts = mie_ops.sparse_block_estimate(query, key, stride=1, sparse_size=2, threshold=0.5, causal=False)
    assert mask.flatten().nonzero().flatten().tolist() == [0, 2, 4]
    assert counts.item() == 3


def test_the_block_at_the_cut_stays_however_heavy():
    """A weight of 500, from which f32 cannot subtract 1e-5."""
    key = torch.tensor([0.0, 5, 0, 0]).repeat_interleave(512).view(1, 1, -1, 1)
    mask, _ = mie_ops.sparse_block_estimate(torch.ones(1, 1, 512, 1), key, stride=1, sparse_size=512, threshold=0.5)
    assert mask.flatten()[:4].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("options", [{"threshold": 1.0}, {"threshold": 0.5}, {"row_sparse": 0.2}])
def test_a_block_with_nan_is_kept_so_that_attention_shows_it(options):
    mask, _ = estimate([(40, 160)], spare=0, **options).poke("key", (0, 0, 50), torch.nan).run()
    assert (mask[..., 50 // 8] == 1).all()


@every_dtype
@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
@pytest.mark.parametrize("causal", [False, True])
def test_layouts_and_grouped_heads(layout, causal, dtype):
    check(estimate(dtype=dtype, heads=6, key_heads=2, layout=layout, causal=causal))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1023, 1024, 1025, 2100])
def test_the_default_sizes_across_causal_chunks(tokens, causal):
    check(estimate([(tokens, tokens)], heads=2, size=32, block=128, stride=8, causal=causal, threshold=0.6))


@pytest.mark.parametrize(("block", "stride"), [(1, 1), (6, 2), (15, 3), (16, 16), (100, 2), (130, 1), (300, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_block_sizes_and_strides(block, stride, causal):
    tokens = min(block * 60, 920) + 1
    check(estimate([(tokens, tokens)], heads=2, size=8, block=block, stride=stride, causal=causal))


@given(
    lengths=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 300)), min_size=1, max_size=2),
    dtype=st.sampled_from(DTYPES),
    stride=st.integers(1, 9),
    per_block=st.integers(1, 7),
    options=st.fixed_dictionaries(
        {
            "threshold": st.sampled_from([0.0, 0.3, 0.9, 1.0, 2.0]),
            "row_sparse": st.sampled_from([0.01, 0.2, 0.5, 1.0, 3.0]),
            "causal": st.booleans(),
            "keep_sink": st.booleans(),
            "keep_recent": st.booleans(),
        }
    ),
)
def test_random_options(lengths, dtype, stride, per_block, options):
    mask, counts = estimate(lengths, dtype, heads=2, stride=stride, block=stride * per_block, **options).check()
    assert torch.equal(mask.sum(-1), counts)


@pytest.mark.parametrize("keep_sink", [False, True])
@pytest.mark.parametrize("keep_recent", [False, True])
@pytest.mark.parametrize(("threshold", "row_sparse"), [(0.5, 1.0), (1.0, 0.3), (0.8, 0.4)])
def test_causal_options(keep_sink, keep_recent, threshold, row_sparse):
    options = {"keep_sink": keep_sink, "keep_recent": keep_recent, "threshold": threshold, "row_sparse": row_sparse}
    check(estimate([(203, 203)], causal=True, **options))


def test_fewer_keys_than_the_stride_keeps_the_block():
    assert (check(estimate([(20, 3)], spare=0))[..., 0] == 1).all()


def test_large_scores():
    estimate([(100, 300)], scale_value=50.0).check()


def test_lengths_may_be_absent_or_one_for_all():
    call = estimate([(40, 90)] * 3, spare=0)
    for queries, keys in [(None, None), ([], []), ([40], [90])]:
        assert_same_bits(call.but(actual_seq_lengths=queries, actual_seq_lengths_kv=keys).run(), call.run())
    check(call.but(actual_seq_lengths=[21], actual_seq_lengths_kv=[50]))


@pytest.mark.parametrize("causal", [False, True])
def test_attending_to_everything_that_it_keeps_by_default_is_dense_attention(causal):
    call = estimate([(300, 300)], torch.float32, spare=0, key_heads=4)
    query, key, heads = call.query, call.key, {"num_heads": 4, "num_key_value_heads": 4, "causal": causal}
    blocks = mie_ops.sparse_block_estimate(query, key, **heads)
    out = mie_ops.ada_block_sparse_attention(query, key, key, *blocks, **heads)
    future = torch.ones(300, 300, dtype=torch.bool).triu(1) if causal else None
    Call("la", query=query, key=key, value=key, atten_mask=future, head_num=4).expected()[1].check(out)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"input_layout": "TND"}, ["input_layout is TND"]),
        ({"stride": 0}, ["stride is 0"]),
        ({"stride": 3}, ["sparse_size is 8", "stride", "3"]),
        ({"sparse_size": 0}, ["sparse_size is 0"]),
        ({"row_sparse": 0.0}, ["row_sparse is 0"]),
        ({"threshold": -0.5}, ["threshold is -0.5"]),
        ({"causal": True}, ["sequence 1", "1 queries and 70 keys", "causal"]),
        ({"num_heads": 2}, ["num_heads is 2"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads is 4"]),
        ({"actual_seq_lengths_kv": [1, 2, 3]}, ["actual_seq_lengths_kv has 3 entries"]),
        ({"actual_seq_lengths_kv": [104]}, ["actual_seq_lengths_kv[0] is 104"]),
    ],
)
def test_bad_arguments(changes, phrases):
    estimate().but(**changes).refused(*phrases)
