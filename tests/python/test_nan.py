"""NaN reaches the outputs that read it, and no others.

Every builder already puts NaN in padding rows and unused cache rows, and junk in unused table and list entries. These
tests put it in rows that some queries read and others must not.
"""

import math

import pytest
import torch

from support.call import assert_same_bits, every_dtype, noting
from support.deepseek import indexer, indexer_grad, sparse_flash, sparse_window, window
from support.diffusion import ada, adaln, block_sparse, laser, layernorm, rain
from support.forms import PAGED, every_form
from support.hstu import hstu

poisons = pytest.mark.parametrize("poison", [math.nan, math.inf], ids=str)
TOKENS = 150
PREFILL = [(TOKENS, TOKENS)]
# In the middle of a tile, and at the edges of chunks.
ROWS = [0, 9, 64, 127, TOKENS - 1]


def assert_only_reaches(readers, poisoned, clean, poison=math.nan):
    """`readers` marks the leading axes of the outputs that read the poison."""
    assert_same_bits(poisoned[~readers], clean[~readers])
    if math.isnan(poison):
        assert poisoned[readers].isnan().flatten(1).any(1).all()


def page_slot(table, page, row):
    return int(table[0, row // page]), row % page


@every_form
@poisons
def test_one_sequence_does_not_infect_the_others(form, poison):
    """Poisoned in whole, by way of the elements in which two batches differ."""
    lengths = [(9, 21), (14, 300), (11, 17)]
    call, other = form(lengths=lengths), form(lengths=[lengths[0], Reseeded(lengths[1]), lengths[2]])
    changes = {}
    for name, tensor in call.tensors.items():
        if tensor.is_floating_point():
            differs = tensor.float().nan_to_num() != other.tensors[name].float().nan_to_num()
            changes[name] = tensor.float().masked_fill(differs, poison).to(tensor.dtype)
    clean, poisoned = call.run(), call.but(**changes).run()
    for item in (0, 2):
        assert_same_bits(call.sequence(poisoned, item), call.sequence(clean, item))
    with pytest.raises(AssertionError):
        assert_same_bits(call.sequence(poisoned, 1), call.sequence(clean, 1))


class Reseeded(tuple):
    """The same lengths, with other data."""

    def __repr__(self):
        return "another " + super().__repr__()


@every_form
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 3e38], ids=str)
def test_any_input_may_be_all_poison(form, poison):
    call = form(dtype=torch.float32)
    for name, tensor in call.tensors.items():
        if tensor.is_floating_point():
            outputs = call.but(**{name: torch.full(tensor.shape, poison).to(tensor.dtype)}).run()
            results = [output for output in outputs if output.is_floating_point()]
            if math.isnan(poison) and results:
                assert any(result.isnan().any() for result in results), name
            if call.name == "sparse_block_estimate":
                assert torch.equal(outputs[0].sum(-1), outputs[1]), name


@poisons
@every_dtype
@pytest.mark.parametrize("heads", [1, 4, 64])
@pytest.mark.parametrize("build", [window, sparse_window])
def test_outside_the_window(build, heads, dtype, poison):
    call, position = build(PREFILL, dtype, heads, spare=0), torch.arange(TOKENS)
    for row in ROWS:
        poisoned = call.poke("ori_kv", page_slot(call.ori_block_table, 16, row), poison)
        readers = (position >= row) & (position < row + call.win_size)
        assert_only_reaches(readers, poisoned.run()[0], call.run()[0], poison)


@poisons
@pytest.mark.parametrize("picks", [False, True])
def test_compressed_rows_not_yet_visible_or_not_picked(picks, poison):
    call = sparse_window(PREFILL, spare=0, picks=picks)
    for row in (0, 9, 36):
        readers = (torch.arange(TOKENS) + 1) // 4 > row
        if picks:
            readers &= (call.cmp_sparse_indices[:, 0] == row).any(-1)
        poisoned = call.poke("cmp_kv", page_slot(call.cmp_block_table, 5, row), poison)
        assert_only_reaches(readers, poisoned.run()[0], call.run()[0], poison)


@poisons
@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("argument", ["key", "value", "key_rope"])
def test_rows_not_yet_visible_or_not_picked(argument, block, poison):
    call = sparse_flash(PREFILL, layouts=PAGED, spare=0, rope=8, block=block)
    for row in ROWS:
        readers = (torch.arange(TOKENS) >= row) & (call.sparse_indices[:, 0] == row // block).any(-1)
        poisoned = call.poke(argument, page_slot(call.block_table, 16, row), poison)
        assert_only_reaches(readers, poisoned.run()[0], call.run()[0], poison)


def test_the_indexer_ranks_nan_first_once_it_is_visible():
    call = indexer(PREFILL, spare=0)
    for row in ROWS:
        indices, values = call.poke("key", (0, row), math.nan).run()
        assert_same_bits([indices[0, :row], values[0, :row]], [x[0, :row] for x in call.run()])
        assert (indices[0, row:, 0, 0] == row).all()
        assert values[0, row:, 0, 0].isnan().all()
        assert not values[..., 1:].isnan().any()


@poisons
def test_the_indexer_gradient_reads_only_picked_keys(poison):
    call = indexer_grad(PREFILL, spare=0, top_k=20)
    clean = call.run()
    for row in ROWS:
        readers = (call.sparse_indices[:, :, 0] == row).any(-1)
        dq, dk, dw = call.poke("key", (0, row), poison).run()
        assert_same_bits([dq[~readers], dw[~readers]], [clean[0][~readers], clean[2][~readers]])
        others = torch.arange(TOKENS) != row
        assert_same_bits(dk[0, others], clean[1][0, others])


@poisons
@pytest.mark.parametrize("argument", ["key", "value"])
@pytest.mark.parametrize("block", [12, 64, 128])
@pytest.mark.parametrize("build", [rain, block_sparse, ada])
def test_unselected_blocks(build, block, argument, poison):
    options = {"lengths": PREFILL, "layout": "BNSD", "spare": 0}
    call = build(block=block if build is ada else (block, block), **options)
    mask = block_sparse(block=(block, block), **options).block_sparse_mask.bool()
    for row in ROWS:
        readers = mask[:, :, torch.arange(TOKENS) // block, row // block]
        assert_only_reaches(readers, call.poke(argument, (0, 0, row), poison).run()[0], call.run()[0], poison)


@poisons
@pytest.mark.parametrize("argument", ["key", "value"])
def test_later_keys_in_causal_block_attention(argument, poison):
    call = ada(PREFILL, spare=0, block=128, density=1, causal=True)
    for row in ROWS:
        readers = (torch.arange(TOKENS) >= row).expand(1, 4, TOKENS)
        assert_only_reaches(readers, call.poke(argument, (0, 0, row), poison).run()[0], call.run()[0], poison)


@poisons
@pytest.mark.parametrize("argument", ["key", "value"])
def test_padding_keys_of_la(argument, poison):
    call = laser(PREFILL, pre_tokens=23)
    assert_same_bits(call.poke(argument, (..., slice(-23, None), slice(None)), poison).run(), call.run())


@poisons
@pytest.mark.parametrize("argument", ["key", "value"])
def test_keys_that_the_mask_of_la_removes(argument, poison):
    call = laser(PREFILL, masked=True).but(drop_mask=None, keep_prob=1.0)
    for row in ROWS:
        readers = ~call.atten_mask[:, row].expand(1, 4, TOKENS)
        assert_only_reaches(readers, call.poke(argument, (0, 0, row), poison).run()[1], call.run()[1], poison)


def test_bias_that_the_mask_of_la_removes():
    call = laser(PREFILL, masked=True)
    assert_same_bits(call.but(alibi_mask=call.alibi_mask.masked_fill(call.atten_mask, math.nan)).run(), call.run())


def hstu_visibility(call):
    """`[queries, keys]`, read off the operator with one-hot values. Other tests check it against the rules."""
    ones, one_hot = torch.ones(TOKENS, 1, 1), torch.eye(TOKENS)[:, None]
    probe = hstu(PREFILL, spare=0, counts=True).but(q=ones, k=ones, v=one_hot)
    assert probe.num_target == call.num_target
    return probe.check()[0][:, 0] != 0


@poisons
@pytest.mark.parametrize("argument", ["k", "v"])
def test_keys_that_the_hstu_rules_hide(argument, poison):
    forward, backward = (hstu(PREFILL, spare=0, counts=True, backward=flag) for flag in (False, True))
    visible = hstu_visibility(forward)
    for row in ROWS:
        for call in (forward, backward):
            with noting(f"{call.name}, row {row}"):
                assert_only_reaches(visible[:, row], call.poke(argument, row, poison).run()[0], call.run()[0], poison)


@poisons
@pytest.mark.parametrize("argument", ["q", "grad"])
def test_hstu_key_gradients_ignore_queries_that_do_not_see_them(argument, poison):
    call = hstu(PREFILL, spare=0, counts=True, backward=True)
    visible = hstu_visibility(call)
    for row in ROWS:
        for poisoned, clean in zip(call.poke(argument, row, poison).run()[1:3], call.run()[1:3], strict=True):
            assert_only_reaches(visible[row], poisoned, clean, poison)


@pytest.mark.parametrize("backward", [False, True])
def test_bias_that_the_hstu_rules_hide(backward):
    call = hstu(PREFILL, spare=0, bias=True, counts=True, backward=backward)
    assert_same_bits(call.but(rab=call.rab.masked_fill(~hstu_visibility(call), math.nan)).run(), call.run())


@poisons
@every_dtype
@pytest.mark.parametrize(("build", "argument"), [(adaln, "x"), (layernorm, "input")])
def test_a_norm_keeps_poison_to_its_row(build, argument, dtype, poison):
    call = build(PREFILL, dtype)
    poisoned = call.poke(argument, (0, 9, 5), poison).run()[0]
    assert_only_reaches(torch.arange(TOKENS)[None] == 9, poisoned, call.run()[0])
    assert poisoned[0, 9].isnan().all()
