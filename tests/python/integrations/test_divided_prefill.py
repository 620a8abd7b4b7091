"""An indexer prefill divided between two gloo ranks gives the picks of one call."""

import pytest
import torch
import torch.distributed as dist
from test_two_ranks import EXACT, indexer, ints, ops, paged_indexer
from torch.testing import assert_close

from mie_ops.distributed import indexer_prefill, split_causal_rows
from support.ranks import two_ranks


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    yield from two_ranks(tmp_path_factory.mktemp("gloo"))


def check_prefill(mesh):
    def packed(**keys):
        queries = dict(query=torch.randn(25, 4, 8), weights=torch.randn(25, 4), layout_query="TND")
        return paged_indexer() | queries | dict(actual_seq_lengths_query=ints(13, 13, 23)) | keys

    unpaged = dict(
        key=torch.randn(40, 2, 8), block_table=None, layout_key="TND", actual_seq_lengths_key=ints(9, 15, 40)
    )
    calls = (
        dict(query=torch.randn(1, 200, 4, 8), key=torch.randn(1, 200, 1, 8), weights=torch.randn(1, 200, 4, 1)),
        dict(query=torch.randn(1, 1, 4, 8), key=torch.randn(1, 9, 1, 8), weights=torch.randn(1, 1, 4)),
        dict(query=torch.randn(2, 30, 4, 8), key=torch.randn(2, 7, 1, 8), weights=torch.randn(2, 30, 4), cmp_ratio=4),
        indexer(actual_seq_lengths_query=ints(9, 2, 7)),
        paged_indexer(cmp_ratio=4, cmp_residual=ints(3, 0, 1)),
        packed(),
        packed(layout_query="tnd", layout_key="pa_bsnd"),
        packed(**unpaged),
        packed(**unpaged, cmp_ratio=2, cmp_residual=ints(1, 0, 1)),
        packed(cmp_ratio=4, actual_seq_lengths_query=ints(14, 15, 23), actual_seq_lengths_key=ints(3, 11, 9)),
        # With its padding, the second rank's share has totals that could be lengths.
        packed(actual_seq_lengths_query=ints(2, 11, 13)),
    )
    for arguments in calls:
        expected = ops.lightning_indexer(**arguments, sparse_count=6)[0]
        assert_close(indexer_prefill(**arguments, sparse_count=6), expected, **EXACT)

    for mistake, advice in (
        (packed(actual_seq_lengths_query=ints(5, 10, 10)), "cumulative sum"),
        (
            packed(**unpaged) | dict(actual_seq_lengths_key=ints(9, 15, 16), actual_seq_lengths_query=ints(9, 13, 23)),
            "cumulative sum",
        ),
        (packed(cmp_ratio=4), "cmp_residual is missing"),
        (packed(block_table=ints([1, 2, 0, 0], [3, 4, 5, 0], [6, 0, 0, 0])), "unused entries"),
    ):
        with pytest.raises(RuntimeError, match=advice):
            indexer_prefill(**mistake)

    alone = dist.new_group([1])
    if dist.get_rank() == 1:
        assert_close(indexer_prefill(**arguments, sparse_count=6, group=alone), expected, **EXACT)
    for name in ("actual_seq_lengths_query", "actual_seq_lengths_key"):
        with pytest.raises(RuntimeError, match=name):
            indexer_prefill(**indexer(**{name: ints(21, 1, 1)}))


def check_prefill_balance(mesh):
    query, key = torch.randn(1, 1000, 2, 8), torch.randn(1, 1000, 1, 8)
    with torch.profiler.profile(record_shapes=True) as profile:
        indexer_prefill(query, key, torch.randn(1, 1000, 2), sparse_count=4)
    rows = [event.input_shapes[0][1] for event in profile.events() if event.name == "mie_ops::lightning_indexer"]
    assert rows[-1] == (707, 293)[dist.get_rank()]


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_prefill, check_prefill_balance])
def test_on_two_ranks(on_both_ranks, check):
    on_both_ranks(check)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64])
@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (3, 3), (4096, 4096), (1000, 9000), (900, 300)])
def test_causal_rows_are_covered_once_and_balanced_to_within_a_row(queries, keys, ranks):
    shares = split_causal_rows(queries, keys, ranks)
    assert len(shares) == ranks and [row for rows in shares for row in rows] == list(range(queries))
    work = [sum(max(keys - queries + row + 1, 0) + 1 for row in rows) for rows in shares]
    assert max(work) <= sum(work) / ranks + keys + 1
