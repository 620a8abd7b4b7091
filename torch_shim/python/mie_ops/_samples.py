"""A small call of every operator that lies within the limits of the vendors' kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Arguments = dict[str, Any]


class Sample(NamedTuple):
    build: Callable[[], Arguments]
    zero_filled: tuple[int, ...] = ()
    """The outputs that Ascend fills with zeros, because the vendor's kernel never writes them."""


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def _ints(*values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)


def _pages(batch: int, pages: int) -> torch.Tensor:
    return torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)


def _picks(tokens: int, keys: int, count: int) -> torch.Tensor:
    return torch.rand(tokens, 1, keys).argsort(-1)[..., :count].int()


def _indexer(queries: tuple[int, ...], keys: tuple[int, ...]) -> Arguments:
    """Small integers make the scores exact, so that rounding decides no selection."""
    shapes = {"query": (*queries, 64, 128), "key": (*keys, 1, 128), "weights": (*queries, 64)}
    return {name: torch.randint(-2, 3, shape).bfloat16() for name, shape in shapes.items()}


def _paged_indexer() -> Arguments:
    lengths = {"actual_seq_lengths_query": _ints(1, 3), "actual_seq_lengths_key": _ints(2500, 700)}
    return _indexer((3,), (40, 128)) | lengths | {"block_table": _pages(2, 20), "layout_query": "TND"}


def _padded_indexer() -> Arguments:
    return _indexer((1, 4), (1, 2304))


def _indexer_grad() -> Arguments:
    forward = _padded_indexer()
    indices, values = torch.ops.mie_ops.lightning_indexer(**forward)
    return forward | {"dy": torch.randn_like(values), "sparse_indices": indices}


def _sparse_flash() -> Arguments:
    key = _normal(8, 128, 1, 512)
    tensors = {"query": _normal(3, 16, 512), "key": key, "value": key, "sparse_indices": _picks(3, 290, 128)}
    rope = {"query_rope": _normal(3, 16, 64), "key_rope": _normal(8, 128, 1, 64)}
    lengths = {"actual_seq_lengths_query": _ints(1, 3), "actual_seq_lengths_kv": _ints(500, 300)}
    paging = {"block_table": _pages(2, 4), "layout_query": "TND", "layout_kv": "PA_BSND"}
    return tensors | rope | lengths | paging | {"scale_value": 1 / 24, "attention_mode": 2}


def _window() -> Arguments:
    tensors = {"q": _normal(3, 64, 512), "ori_kv": _normal(10, 128, 1, 512), "sinks": torch.randn(64)}
    paging = {"ori_block_table": _pages(2, 5), "seqused_kv": _ints(603, 90), "cu_seqlens_q": _ints(0, 2, 3)}
    return tensors | paging | {"win_size": 128}


def _sparse_window() -> Arguments:
    compressed = {"cmp_block_table": _pages(2, 2), "cmp_kv": _normal(4, 128, 1, 512), "cmp_ratio": 4}
    return _window() | compressed | {"cmp_sparse_indices": _picks(3, 22, 16)}


def _sparse_mla() -> Arguments:
    call = _sparse_window()
    lengths, window = call.pop("seqused_kv"), {"ori_win_left": call.pop("win_size") - 1, "ori_win_right": 0}
    call |= {"seqused_ori_kv": lengths, "seqused_cmp_kv": lengths // 4, "cmp_residual_kv": lengths % 4}
    masks = {"ori_mask_mode": 4, "cmp_mask_mode": 3}
    return call | window | masks | {"softmax_scale": 1 / 24, "layout_q": "TND", "layout_kv": "PA_BBND"}


def _angles(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = (torch.rand(*shape, 32) * 6).tile(2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def _cache_write() -> Arguments:
    caches = {"cache": _normal(3, 16, 1, 512), "cache_rope": _normal(3, 16, 1, 64), "slot_mapping": _ints(40, -1, 7)}
    tables = dict(zip(("cos", "sin"), _angles(3), strict=True))
    return {"x": _normal(3, 1, 576), "gamma": _normal(512), "rotary_mode": "interleave-half"} | caches | tables


def _rotary() -> Arguments:
    return dict(zip(("self", "r1", "r2"), (_normal(2, 5, 4, 64), *_angles(1, 5, 1)), strict=True))


def _compressor() -> Arguments:
    weights = {"wkv": _normal(256, 1024) / 32, "wgate": _normal(256, 1024) / 32, "ape": torch.randn(4, 256)}
    state = {"state_cache": torch.randn(7, 8, 512), "state_block_table": 1 + _pages(2, 3), "start_pos": _ints(0, 11)}
    return {"x": _normal(2, 9, 1024), "cmp_ratio": 4, "coff": 2} | weights | state


def _qkv(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    return {name: _normal(*shape, dtype=dtype) for name in ("query", "key", "value")}


def _rain() -> Arguments:
    lists = _ints([[0, 1], [1, -1]], [[0, -1], [0, 1]], dtype=torch.int64)
    tables = {"select_idx": lists, "select_num_idx": (lists >= 0).sum(-1), "blockshape": [128, 128]}
    lengths = {"actual_seq_qlen": [250], "actual_seq_kvlen": [250]}
    return _qkv(250, 2, 128) | tables | lengths | {"head_num": 2, "scale": 128**-0.5}


def _estimate() -> Arguments:
    """The key blocks differ widely in weight, so that rounding decides no block."""
    key = torch.randn(1, 1, 2048, 128) / 8 + (torch.randperm(16) / 16).repeat_interleave(128)[:, None]
    tensors = {"query": 1 + _normal(1, 1, 2048, 128) / 8, "key": key.bfloat16()}
    return tensors | {"scale_value": 128**-0.5 / 8, "threshold": 0.85, "causal": False}


def _block_mask() -> torch.Tensor:
    return _ints([[[1, 0], [1, 1]], [[1, 1], [0, 1]]], dtype=torch.int8)


def _ada() -> Arguments:
    tables = {"sparse_mask": _block_mask(), "sparse_count_table": _block_mask().sum(-1).int()}
    heads = {"num_heads": 2, "num_key_value_heads": 2}
    return _qkv(1, 2, 256, 128) | tables | heads | {"scale_value": 128**-0.5, "causal": False}


def _block_sparse() -> Arguments:
    rest = {"num_key_value_heads": 2, "scale_value": 128**-0.5, "softmax_lse_flag": 1}
    return _qkv(1, 2, 256, 128) | {"block_sparse_mask": _block_mask()} | rest


def _laser() -> Arguments:
    return _qkv(1, 1, 1024, 128, dtype=torch.float16) | {"scale_value": 128**-0.5, "head_num": 1, "pre_tokens": 40}


def _adaln() -> Arguments:
    return {"x": 1 + _normal(2, 33, 512), "scale": _normal(2, 512), "shift": _normal(2, 512)}


def _layernorm() -> Arguments:
    return {"input": 1 + _normal(2, 33, 512), "normalized_shape": [512], "weight": _normal(512), "bias": _normal(512)}


def _hstu() -> Arguments:
    tensors = {name: _normal(100, 4, 64) for name in "qkv"} | {"rab": _normal(2, 4, 64, 64)}
    offsets = {"seq_offset_q": _ints(0, 64, 100), "seq_offset_k": _ints(0, 64, 100)}
    return tensors | offsets | {"max_seqlen_q": 64, "max_seqlen_k": 64, "alpha": 0.125, "causal": True}


def _attended() -> tuple[Arguments, torch.Tensor]:
    """A sparse flash call with its statistics, and its output."""
    call = {"query": _normal(1, 2, 32, 512), "key": _normal(1, 1030, 1, 512), "scale_value": 1 / 24}
    call |= {"query_rope": _normal(1, 2, 32, 64), "key_rope": _normal(1, 1030, 1, 64)}
    call |= {"sparse_indices": _picks(2, 1029, 1024)[None]}
    out, maxima, sums = torch.ops.mie_ops.npu_sparse_flash_attention(**call, value=call["key"], return_softmax_lse=True)
    return call | {"softmax_max": maxima, "softmax_sum": sums}, out


def _sparse_flash_grad() -> Arguments:
    call, out = _attended()
    return call | {"value": None, "d_out": torch.randn_like(out), "out": out, "sparse_block_size": 1}


def _sparse_mla_grad() -> Arguments:
    call = {"q": _normal(1, 3, 64, 512), "ori_kv": _normal(1, 200, 1, 512), "cmp_kv": _normal(1, 50, 1, 512)}
    rest = {"sinks": torch.randn(64), "cmp_sparse_indices": _picks(3, 48, 16)[None], "softmax_scale": 1 / 24}
    masks = {"cmp_ratio": 4, "ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": 127, "ori_win_right": 0}
    out, lse = torch.ops.mie_ops.sparse_flash_mla(**call, **rest, **masks, return_softmax_lse=True)
    return call | rest | masks | {"dout": torch.randn_like(out), "attn_out": out, "softmax_lse": lse}


def _block_sparse_backward() -> Arguments:
    call = _block_sparse()
    out, lse = torch.ops.mie_ops.block_sparse_attention(**call)
    del call["softmax_lse_flag"]
    call |= dict.fromkeys(("block_shape", "actual_seq_lengths", "actual_seq_lengths_kv"))
    call |= dict.fromkeys(("q_input_layout", "kv_input_layout"), "BNSD")
    return call | {"d_out": torch.randn_like(out), "attention_out": out, "softmax_lse": lse}


def _attention_backward() -> Arguments:
    call = _qkv(1, 2, 300, 64) | {"is_causal": True}
    out, statistics = torch.ops.mie_ops.attention(**call, unrounded=True)
    return call | {"d_out": torch.randn_like(call["query"]), "out": out, "statistics": statistics}


def _trained_indexer(queries: int, keys: int) -> Arguments:
    """Small integers keep rounding from opening or closing a ReLU."""
    query, key, _ = _indexer((1, queries), (1, keys)).values()
    return {"query_index": query[:, :, :8].contiguous(), "key_index": key, "weights": _normal(1, queries, 8) / 32}


def _dense_kl_loss() -> Arguments:
    query, key = _normal(1, 8, 32, 128), _normal(1, 24, 32, 128)
    scores = torch.einsum("bqnd,bknd->bnqk", query.float(), key.float()) / 12 + torch.full((8, 24), -torch.inf).triu(17)
    maxima = scores.amax(-1, keepdim=True)
    statistics = {"softmax_max": maxima, "softmax_sum": (scores - maxima).exp().sum(-1, keepdim=True)}
    rest = {"softmax_max_index": None, "softmax_sum_index": None, "scale_value": 1 / 12}
    return {"query": query, "key": key} | _trained_indexer(8, 24) | statistics | rest


SAMPLES: dict[str, Sample] = {
    "npu_lightning_indexer": Sample(_paged_indexer),
    "lightning_indexer": Sample(_padded_indexer),
    "lightning_indexer_grad": Sample(_indexer_grad),
    "sliding_window_attention": Sample(lambda: _window() | {"mask": None}),
    "sparse_window_attention": Sample(_sparse_window),
    "npu_sparse_flash_attention": Sample(_sparse_flash),
    "sparse_flash_mla": Sample(_sparse_mla),
    "norm_rope_cache": Sample(_cache_write),
    "npu_rms_norm": Sample(lambda: {"self": _normal(2, 33, 512), "gamma": _normal(512)}),
    "npu_rotary_mul": Sample(_rotary),
    "compressor": Sample(_compressor),
    "attention": Sample(lambda: _qkv(1, 2, 300, 64) | {"is_causal": True}),
    "la": Sample(_laser, zero_filled=(0,)),
    "la_preprocess": Sample(lambda: _qkv(1, 300, 2, 128)),
    "rainfusionattention": Sample(_rain, zero_filled=(1,)),
    "sparse_block_estimate": Sample(_estimate),
    "ada_block_sparse_attention": Sample(_ada),
    "block_sparse_attention": Sample(_block_sparse),
    "adaln": Sample(_adaln),
    "adaln_v2": Sample(_adaln),
    "layernorm": Sample(_layernorm),
    "hstu_attention": Sample(_hstu),
    "hstu_attention_backward": Sample(lambda: _hstu() | {"grad": _normal(100, 4, 64)}),
    "npu_sparse_flash_attention_grad": Sample(_sparse_flash_grad),
    "sparse_flash_mla_grad": Sample(_sparse_mla_grad),
    "npu_block_sparse_attention_backward": Sample(_block_sparse_backward),
    "npu_sparse_lightning_indexer_grad_kl_loss": Sample(lambda: _attended()[0] | _trained_indexer(2, 1030)),
    "npu_dense_lightning_indexer_grad_kl_loss": Sample(_dense_kl_loss),
    "attention_backward": Sample(_attention_backward),
}
