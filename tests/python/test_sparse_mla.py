"""What `sparse_flash_mla` has beyond `sparse_window_attention`."""

import math

import pytest
import torch

from references.caches import E4M3
from support.caches import sparse_mla
from support.call import Call, assert_same_bits, ints
from support.deepseek import LAYOUT_PAIRS, sparse_window
from support.packing import JUNK, generator
from support.training import sparse_mla_grad

NO_WINDOW = dict(ori_win_left=-1, ori_win_right=-1)


def without_compressed(call):
    return call.but(**{name: None for name in call.tensors if "cmp" in name})


@pytest.mark.parametrize("layouts", LAYOUT_PAIRS, ids="-".join)
@pytest.mark.parametrize("lists", [(), ("cmp",), ("ori", "cmp")], ids=str)
@pytest.mark.parametrize("heads", [3, 40])
def test_every_mask(layouts, lists, heads):
    call = sparse_mla(layouts=layouts, lists=lists, heads=heads)
    for masks in ({}, dict(ori_win_left=0), dict(ori_win_left=-1), dict(ori_mask_mode=3, **NO_WINDOW)):
        call.but(**masks).check()
    call.but(ori_mask_mode=0, cmp_mask_mode=0, sinks=None, **NO_WINDOW).check()
    without_compressed(call).check()
    call.but(cmp_residual_kv=ints(3, 0, 1, 2)).check()


def test_it_is_the_kernel_of_sparse_window_attention():
    old = sparse_window()
    shared = {name: x for name, x in old.arguments.items() if name not in ("seqused_kv", "win_size")}
    lengths = dict(seqused_ori_kv=old.seqused_kv, seqused_cmp_kv=old.seqused_kv // 4)
    masks = dict(ori_mask_mode=4, cmp_mask_mode=3, ori_win_left=old.win_size - 1, ori_win_right=0)
    new = Call(
        "sparse_flash_mla", **shared, **lengths, **masks, softmax_scale=24**-0.5, layout_q="TND", layout_kv="PA_BBND"
    )
    out, lse = new.but(metadata=torch.zeros(1024, dtype=torch.int32)).run()
    assert_same_bits(out, old.run())
    assert lse.shape == (0,)


def test_lengths_shorten_packed_sequences():
    call = sparse_mla(layouts=("TND", "TND"), lists=())
    lengths = dict(seqused_q=ints(5, 0, 9, 1), seqused_ori_kv=ints(19, 3, 2, 50), seqused_cmp_kv=ints(1, 0, 1, 25))
    out, lse = call.but(**lengths).check()
    assert not out[5:20].any() and (lse[0, 5:20] == -math.inf).all()
    call.but(seqused_q=ints(5, 2, 9, 1)).refused("seqused_q[1] is 2, but must be from 0 to 1", "cu_seqlens_q")


def test_a_row_without_keys_has_the_sink_as_its_lse():
    call = sparse_mla([(3, 1)], spare=0)
    out, lse = call.check()
    assert not out[:2].any() and torch.equal(lse[0, 0], call.sinks)
    assert (call.but(sinks=None).check()[1][0, :2] == -math.inf).all()


def test_list_lengths_end_a_list():
    call = sparse_mla(lists=("ori", "cmp"))
    for side in ("ori", "cmp"):
        indices = call.arguments[f"{side}_sparse_indices"]
        counts = torch.randint(indices.shape[-1] + 1, indices.shape[:-1], generator=generator(side))
        beyond = torch.arange(indices.shape[-1]) >= counts[..., None]
        cut = call.but(**{f"{side}_topk_length": counts, f"{side}_sparse_indices": indices.masked_fill(beyond, JUNK)})
        assert_same_bits(cut.run(), call.but(**{f"{side}_sparse_indices": indices.masked_fill(beyond, -1)}).check())
        cut.poke(f"{side}_topk_length", 7, 999).refused(f"{side}_topk_length[7][0] is 999", "top-k")


@pytest.mark.parametrize("heads", [4, 40])
def test_each_cache_has_its_own_kind_of_rows(heads):
    plain, split = sparse_mla(heads=heads, size=128), sparse_mla(heads=heads, size=128, stored=E4M3)
    split.but(cmp_kv=plain.cmp_kv, cmp_scale=None, cmp_rope=None).check()
    plain.but(ori_kv=plain.ori_kv[..., :50], ori_rope=plain.ori_kv[..., 50:]).check()


def test_partial_results_merge_by_their_lse():
    call = sparse_mla(dtype=torch.float32, lists=(), spare=0)
    far = dict(ori_kv=call.cmp_kv, ori_block_table=call.cmp_block_table, seqused_ori_kv=call.seqused_cmp_kv)
    parts = [without_compressed(call), without_compressed(call).but(**far, ori_mask_mode=0, sinks=None, **NO_WINDOW)]
    outs, lses = (torch.stack(part) for part in zip(*(part.run() for part in parts), strict=True))
    merged = (lses[:, 0].softmax(0)[..., None] * outs).sum(0)
    torch.testing.assert_close(merged, call.but(cmp_mask_mode=0, cmp_ratio=1).run()[0])


@pytest.mark.parametrize("build", [sparse_mla, sparse_mla_grad])
@pytest.mark.parametrize("masks", [{}, dict(ori_mask_mode=3, **NO_WINDOW)], ids=["window", "causal"])
def test_compressed_rows_may_not_show_what_the_original_mask_hides(build, masks):
    for lists in ((), ("ori",)):
        build(lists=lists, **masks).but(cmp_mask_mode=0).refused("cmp_mask_mode is 0, but must be 3", "later tokens")
    build(lists=("cmp",), cmp_mask_mode=0, **masks).check()
    build(lists=(), cmp_mask_mode=0, cmp_ratio=1, **masks).check()


@pytest.mark.parametrize("lists", [(), ("cmp",)], ids=str)
@pytest.mark.parametrize("residual", [None, ints(0)], ids=["no residual", "residual"])
def test_tokens_given_for_compressed_rows(lists, residual):
    call = sparse_mla([(1, 80)], lists=lists, cmp_residual_kv=residual).without_nan()
    call = call.but(cmp_block_table=torch.nn.functional.pad(call.cmp_block_table[:, :4], (0, 12)))
    call.check()
    call.but(seqused_cmp_kv=ints(80)).refused("seqused_cmp_kv[0] gives 80 rows", "divide a count of tokens")
    call.but(seqused_cmp_kv=ints(80), cmp_block_table=call.cmp_block_table * 0).check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(ori_kv=None), "ori_kv is missing"),
        (dict(cmp_kv=None), "cmp_kv is missing, but must come with cmp_block_table"),
        (dict(cu_seqlens_q=None), "cu_seqlens_q is missing, but layout TND needs it"),
        (dict(seqused_cmp_kv=None), "seqused_cmp_kv is missing"),
        (dict(ori_block_table=None), "ori_block_table is missing"),
        (dict(cu_seqlens_ori_kv=ints(0, 1, 2, 3, 4)), "cu_seqlens_ori_kv is given, but layout_kv is PA_BSND"),
        (dict(ori_win_right=1), "ori_win_right is 1, but must be 0"),
        (dict(ori_win_left=-2), "ori_win_left is -2"),
        (dict(ori_mask_mode=3), "ori_win_left is 36, but must be -1"),
        (dict(cmp_mask_mode=4), "cmp_mask_mode is 4, but must be 0 or 3"),
        (dict(topk_value_mode=2), "topk_value_mode is 2"),
        (dict(cmp_residual_kv=ints(0, 4, 0, 0)), "cmp_residual_kv[1] is 4"),
        (dict(seqused_cmp_kv=ints(19, 70, 4, 101)), "divide a count of tokens by cmp_ratio"),
        (dict(ori_topk_length=ints([1])), "ori_topk_length is given, but its side has no sparse indices"),
        (dict(layout_kv="BSND"), "layout_kv is BSND, but must be TND or PA_BSND"),
    ],
)
def test_refusals(changes, message):
    sparse_mla(**changes).refused(message)
