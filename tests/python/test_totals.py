"""Lengths given for running totals or offsets are refused, and the padded batches that resemble them are not."""

from functools import partial
from itertools import combinations_with_replacement, pairwise, product

import pytest
import torch

from support.caches import compressor, quantised_indexer, sparse_mla
from support.call import ints, noting
from support.deepseek import indexer, indexer_grad, sparse_flash, sparse_window, window
from support.forms import PAGED
from support.hstu import hstu
from support.training import dense_kl_loss, sparse_flash_grad, sparse_kl_loss, sparse_mla_grad

PACKED = ("TND", "TND")
INDEXER = ["actual_seq_lengths_query", "actual_seq_lengths_key"]
MLA, HSTU = ["cu_seqlens_q", "cu_seqlens_ori_kv", "cu_seqlens_cmp_kv"], ["seq_offset_q", "seq_offset_k"]
LOSS = ["actual_seq_qlen", "actual_seq_klen"]
# A form, and its arguments that hold totals: the queries' first.
FORMS = {
    "npu_lightning_indexer": (partial(indexer, layouts=PAGED, name="npu_lightning_indexer"), INDEXER[:1]),
    "lightning_indexer": (partial(indexer, layouts=PACKED), INDEXER),
    "lightning_indexer-fp8": (partial(quantised_indexer, layouts=PAGED), INDEXER[:1]),
    "lightning_indexer_grad": (partial(indexer_grad, layout="TND"), INDEXER),
    "sparse_flash": (partial(sparse_flash, layouts=PACKED), [INDEXER[0], "actual_seq_lengths_kv"]),
    "sparse_flash-paged": (partial(sparse_flash, layouts=PAGED), INDEXER[:1]),
    "sparse_flash_grad": (partial(sparse_flash_grad, layout="TND"), [LOSS[0], "actual_seq_kvlen"]),
    "window": (window, MLA[:1]),
    "sparse_window": (sparse_window, MLA[:1]),
    "sparse_mla": (partial(sparse_mla, layouts=PACKED), MLA),
    "sparse_mla-paged": (sparse_mla, MLA[:1]),
    "sparse_mla_grad": (partial(sparse_mla_grad, layout="TND"), MLA),
    "sparse_loss": (partial(sparse_kl_loss, layout="TND"), LOSS),
    "dense_loss": (partial(dense_kl_loss, layout="TND"), LOSS),
    "hstu": (hstu, HSTU),
    "hstu_backward": (partial(hstu, backward=True), HSTU),
}
every_form = pytest.mark.parametrize(("form", "names"), FORMS.values(), ids=FORMS)


def changed(call, names, change):
    """The losses take lists."""
    values = {name: change(torch.as_tensor(call.arguments[name])) for name in names}
    return call.but(**{name: x if name in call.tensors else x.tolist() for name, x in values.items()})


def as_lengths(call, *names):
    return changed(call, names, lambda totals: totals.diff(prepend=ints(0)))


@every_form
@pytest.mark.parametrize("lengths", [[(1, 9)] * 4, [(2, 9), (3, 13)]], ids=["decoding", "rising"])
def test_lengths_that_could_be_totals_are_told_both_readings(form, names, lengths):
    call = form(lengths, spare=0)
    for given in (*zip(names), names):
        with noting(given):
            as_lengths(call, *given).refused(given[0], "as running totals", "as lengths", "cumulative sum", "padding")


@every_form
def test_lengths_that_cannot_be_totals_get_the_same_advice(form, names):
    for name in names:
        as_lengths(form([(5, 13), (2, 8)], spare=0), name).refused(name, "decrease", "cumulative sum")


@every_form
def test_lengths_are_refused_beside_rows_of_padding_too(form, names):
    call = form([(1, 9), (1, 9), (2, 9)], spare=0)
    changed(call, names[:1], lambda totals: totals.clamp(max=1)).refused(names[0], "covers 1 of the 4 tokens")


@every_form
@pytest.mark.parametrize("real", [[(1, 9)], [(1, 9), (2, 20)]], ids=["one sequence", "two"])
def test_both_ways_in_which_engines_pad_a_batch(form, names, real):
    """Sequences without keys end at the last row, or repeat the last total. Either way the totals sum to the rows."""
    tokens = sum(queries for queries, _ in real)
    call = form([*real, (0, 0), (2 * tokens + len(real) - 1, 0)], spare=0)
    call.check()
    changed(call, names[:1], lambda totals: totals.clamp(max=tokens)).check()


def is_ambiguous(totals, keys, tokens):
    queries = [end - start for start, end in pairwise((0, *totals))]
    fits = totals[-1] < sum(totals) <= tokens
    is_odd = sum(totals) == tokens or any(count and not rows for rows, count in zip(queries, keys, strict=True))
    return fits and is_odd and all(count for length, count in zip(totals, keys, strict=True) if length)


@pytest.mark.parametrize("tokens", [3, 4, 6])
def test_exactly_the_ambiguous_batches_are_refused(tokens):
    call = indexer([(tokens - 2, 9), (1, 9), (1, 9)], layouts=PAGED, spare=0)
    for totals, keys in product(combinations_with_replacement(range(tokens + 1), 3), product([0, 9], repeat=3)):
        batch = call.but(actual_seq_lengths_query=ints(*totals), actual_seq_lengths_key=ints(*keys))
        with noting((totals, keys)):
            if is_ambiguous(totals, keys, tokens):
                batch.refused("both readings")
            else:
                assert (batch.run()[0][totals[-1] :] == -1).all()


def test_the_compressor_refuses_offsets_that_sum_to_its_tokens():
    call = compressor([(2, 0), (3, 5)], spare=0)
    as_lengths(call, "cu_seqlens").refused("cu_seqlens", "both readings")
    call.but(cu_seqlens=ints(0, 1, 3)).check()


def test_the_compressors_padded_rows_pass_beside_the_tokens_that_imply_them():
    call = sparse_mla([(4, 4), (3, 3)], layouts=PACKED, spare=0)
    assert call.cu_seqlens_cmp_kv.tolist() == [0, 1, 1]
    for rows in (2, 3):
        call.but(cmp_kv=call.cmp_kv.expand(rows, -1, -1)).check()
