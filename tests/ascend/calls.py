"""Calls of every operator, at the smallest sizes that the vendors' kernels accept."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.utils._pytree import tree_map_only

from mie_ops._ops import RECORDS
from mie_ops._torch import library

BF16, F16, F32, I32, I64 = torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64
I8, E4M3 = torch.int8, torch.float8_e4m3fn


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: dict
    nan_filled: tuple = ()
    """The positions of outputs that Ascend fills with NaN, because the vendor never writes them."""
    refused_on: frozenset = field(default_factory=frozenset)
    """The set-ups whose kernels cannot do this: "a2", "950", "mindie" and "mindspeed"."""

    def __call__(self, **changes):
        """The outputs, and then the written arguments."""
        result = getattr(torch.ops.mie_ops, self.operator)(**self.arguments | changes)
        outputs = result if isinstance(result, tuple) else () if result is None else (result,)
        written = [self.arguments[name] for name in self.written() if name in self.arguments]
        # Some operators also return what they write.
        return *(x for x in outputs if all(x is not other for other in written)), *written

    def written(self):
        return library.written(library.overload(self.operator))

    def changed(self, /, **changes):
        return replace(self, arguments=self.arguments | changes)

    def expecting(self, nan_filled=(), refused_on=""):
        return replace(self, nan_filled=nan_filled, refused_on=frozenset(refused_on.split()))

    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    def to(self, device):
        """Keeps strides, offsets and the sharing of one tensor between arguments."""
        moved = {}

        def move(tensor):
            if id(tensor) not in moved:
                whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
                moved[id(tensor)] = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return moved[id(tensor)]

        return replace(self, arguments=tree_map_only(torch.Tensor, move, self.arguments))


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def small_integers(*shape, dtype=BF16):
    """Sums of their products are exact in f32, so every backend selects the same keys."""
    return torch.randint(-2, 3, shape).to(dtype)


def ints(*values, dtype=I32):
    return torch.tensor(values, dtype=dtype)


def page_table(batch, pages):
    return torch.randperm(batch * pages, dtype=I32).view(batch, pages)


def picks(rows, keys, count):
    """Distinct keys in random order, and then -1 if there are too few."""
    indices = torch.rand(*rows, 1, keys).argsort(-1)[..., :count].to(I32)
    return torch.nn.functional.pad(indices, (0, count - indices.shape[-1]), value=-1)


def indexer(operator, query_rows, key_rows, dtype=BF16, heads=64, **arguments):
    query, weights = (
        small_integers(*query_rows, heads, 128, dtype=dtype),
        small_integers(*query_rows, heads, dtype=dtype),
    )
    key = small_integers(*key_rows, 1, 128, dtype=dtype)
    return Call(operator, {"query": query, "key": key, "weights": weights} | arguments)


def padded_indexer(**arguments):
    return indexer("lightning_indexer", (2, 3), (2, 40), **{"sparse_count": 16} | arguments)


def packed_indexer(**arguments):
    lengths = {"actual_seq_lengths_query": ints(2, 2, 5), "actual_seq_lengths_key": ints(30, 34, 40)}
    layouts = {"layout_query": "TND", "layout_key": "TND"}
    return indexer("lightning_indexer", (6,), (40,), sparse_count=16, **lengths | layouts | arguments)


def serving_indexer(operator="npu_lightning_indexer", **arguments):
    """The last query row is padding, as under graph capture."""
    lengths = {"actual_seq_lengths_query": ints(2, 4), "actual_seq_lengths_key": ints(45, 20)}
    paging = {"block_table": page_table(2, 3), "layout_query": "TND", "layout_key": "PA_BSND"}
    return indexer(operator, (5,), (6, 16), **lengths | paging | arguments)


def decode_indexer():
    call = indexer("npu_lightning_indexer", (1, 1), (32, 256), block_table=page_table(1, 32))
    lengths = {"actual_seq_lengths_query": ints(1), "actual_seq_lengths_key": ints(8192)}
    return call.changed(weights=call.arguments["weights"][..., None], **lengths)


def indexer_gradient(layout="BSND", cmp_ratio=1):
    if layout == "BSND":
        forward = indexer("lightning_indexer", (1, 3), (1, 2100), cmp_ratio=cmp_ratio)
    else:
        lengths = {"actual_seq_lengths_query": ints(3, 5), "actual_seq_lengths_key": ints(2, 2100)}
        forward = indexer("lightning_indexer", (6,), (2104,), cmp_ratio=cmp_ratio, **lengths)
    indices, values = forward(layout_query=layout, layout_key=layout, cmp_residual=ints(0) if cmp_ratio > 1 else None)
    upstream = {"dy": normal(*values.shape), "sparse_indices": indices, "layout": layout}
    return Call("lightning_indexer_grad", forward.arguments | upstream)


def sparse_flash(query_rows, key_rows, keys, **arguments):
    key = normal(*key_rows, 1, 512)
    tensors = {"query": normal(*query_rows, 4, 512), "key": key, "value": key}
    tensors |= {"query_rope": normal(*query_rows, 4, 64), "key_rope": normal(*key_rows, 1, 64)}
    rest = {"sparse_indices": picks(query_rows, keys, 8), "scale_value": 1 / 24, "attention_mode": 2}
    return Call("npu_sparse_flash_attention", tensors | rest | arguments)


def padded_sparse_flash(keys=24, **arguments):
    lengths = {"actual_seq_lengths_query": ints(3, 2), "actual_seq_lengths_kv": ints(32, 25)}
    return sparse_flash((2, 3), (2, 32), keys, **lengths | arguments)


def serving_sparse_flash(**arguments):
    lengths = {"actual_seq_lengths_query": ints(2, 4), "actual_seq_lengths_kv": ints(45, 20)}
    paging = {"block_table": page_table(2, 3), "layout_query": "TND", "layout_kv": "PA_BSND"}
    return sparse_flash((5,), (6, 16), 19, **lengths | paging | arguments)


def scattered(call, name):
    """The same lists in twice as many slots, with the holes anywhere."""
    lists = call.arguments[name]
    lists = torch.cat([lists, torch.full_like(lists, -1)], -1)
    return call.changed(**{name: lists[..., torch.randperm(lists.shape[-1])]})


def quantised_sparse_flash():
    parts = stored(I8, 6, 16, 1, 512), normal(6, 16, 1, 64), scales(6, 16, 1, 4)
    key = torch.cat([part.view(I8) for part in parts], -1)
    return serving_sparse_flash(key=key, value=key, key_rope=None, kv_format="npu_mla")


def quantised_indexer():
    call = serving_indexer("lightning_indexer", dtype=F16, sparse_count=24, return_value=False)
    factors = {"query_dequant_scale": (5, 64), "key_dequant_scale": (6, 16, 1)}
    factors = {name: torch.randint(1, 3, shape).to(F16) for name, shape in factors.items()}
    return call.changed(query=call.arguments["query"].to(I8), key=call.arguments["key"].to(I8), **factors)


def window(operator="sliding_window_attention", index=I32, **arguments):
    """The second sequence has more queries than keys, and the last query row is padding."""
    tensors = {"q": normal(7, 4, 512), "ori_kv": normal(4, 128, 1, 512), "sinks": normal(4, dtype=F32)}
    paging = {"ori_block_table": page_table(2, 2), "seqused_kv": ints(203, 2), "cu_seqlens_q": ints(0, 3, 6)}
    paging = {name: tensor.to(index) for name, tensor in paging.items()}
    return Call(operator, tensors | paging | {"win_size": 128} | arguments)


def sparse_window(**arguments):
    compressed = {"cmp_block_table": page_table(2, 4), "cmp_kv": normal(8, 16, 1, 512), "cmp_ratio": 128}
    return window("sparse_window_attention", **compressed | arguments)


def hstu(dtype=BF16, **arguments):
    """The second history is empty, and the last rows belong to none."""
    tensors = {"q": (19, 4, 32), "k": (24, 2, 32), "v": (24, 2, 16)}
    tensors = {name: normal(*shape, dtype=dtype) for name, shape in tensors.items()}
    offsets = {"seq_offset_q": ints(0, 7, 7, 18), "seq_offset_k": ints(0, 9, 9, 22)}
    return Call(
        "hstu_attention", tensors | offsets | {"max_seqlen_q": 12, "max_seqlen_k": 14, "alpha": 0.5} | arguments
    )


def hstu_with_targets():
    counts = {"num_context": ints(2, 0, 1), "num_target": ints(4, 0, 6), "target_group_size": 3}
    return hstu(causal=True, rab=normal(3, 4, 12, 14), **counts)


def hstu_with_mask():
    return hstu(F32, mask=(torch.rand(3, 4, 12, 14) < 0.7).float(), rab=normal(3, 4, 12, 14, dtype=F32), scale=0.25)


def hstu_backward(forward):
    grad = normal(19, 4, 16, dtype=forward.arguments["q"].dtype)
    return Call("hstu_attention_backward", {"grad": grad} | forward.arguments)


def qkv(query_shape, key_shape, dtype=BF16):
    shapes = {"query": query_shape, "key": key_shape, "value": key_shape}
    return {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}


def laser():
    return Call("la", qkv((1, 2, 256, 128), (1, 1, 512, 128), F16) | {"scale_value": 0.09, "pre_tokens": 37})


def laser_preprocess():
    return Call("la_preprocess", qkv((2, 5, 3, 128), (2, 40, 3, 128)) | {"align_len": 32})


def rain(layout="TND", dtype=BF16):
    """Three query blocks of two heads. The tables are transposed views, and one list is empty."""
    lists = ints([[0, 2, -1], [1, -1, -1], [0, -1, -1]], [[0, 1, 2], [-1, -1, -1], [0, -1, -1]], dtype=I64)
    tables = {"select_idx": lists.transpose(0, 1), "select_num_idx": (lists >= 0).sum(-1).T, "blockshape": [16, 128]}
    shapes = ((29, 2, 64), (400, 1, 64)) if layout == "TND" else ((2, 2, 24, 64), (2, 1, 300, 64))
    lengths = {"actual_seq_qlen": [20, 9], "actual_seq_kvlen": [300, 100]}
    rest = {"q_input_layout": layout, "kv_input_layout": layout, "scale": 0.125}
    return Call("rainfusionattention", qkv(*shapes, dtype) | tables | lengths | rest)


def even_rain(layout):
    """Two sequences without padding. Some lists are empty."""
    lists = ints([[0, 2, -1], [-1, -1, -1]], [[1, -1, -1], [0, 1, 2]], [[-1, -1, -1], [2, -1, -1]], [[0, 1, -1]] * 2)
    shapes = ((48, 2, 64), (600, 1, 64)) if layout == "TND" else ((2, 2, 24, 64), (2, 1, 300, 64))
    tables = {"select_idx": lists, "select_num_idx": (lists >= 0).sum(-1)}
    return rain(layout).changed(**qkv(*shapes), **tables, actual_seq_qlen=[24] * 2, actual_seq_kvlen=[300] * 2)


def estimate(layout="BNSD", **arguments):
    """Key blocks differ widely in weight, so that rounding decides nothing."""
    query, key = 1 + normal(1, 2, 1400, 128) / 8, normal(1, 1, 1400, 128) / 8
    key += (torch.randperm(11) / 16).repeat_interleave(128)[:1400, None]
    if layout == "BSND":
        query, key = query.transpose(1, 2).contiguous(), key.transpose(1, 2).contiguous()
    rest = {"input_layout": layout, "num_heads": 2, "scale_value": 128**-0.5 / 8, "threshold": 0.7, "causal": False}
    return Call("sparse_block_estimate", {"query": query, "key": key} | rest | arguments)


def ada(layout="BNSD", dtype=BF16, **arguments):
    """One row of blocks has a count of 0."""
    mask = ints([[[1, 0, 0], [1, 1, 0]], [[1, 0, 0], [0, 1, 0]]], dtype=torch.int8)
    tables = {"sparse_mask": mask, "sparse_count_table": ints([[1, 2], [0, 1]])}
    shapes = ((1, 2, 150, 128), (1, 1, 150, 128)) if layout == "BNSD" else ((1, 150, 2, 128), (1, 150, 1, 128))
    rest = {"input_layout": layout, "num_heads": 2, "scale_value": 0.09}
    return Call("ada_block_sparse_attention", qkv(*shapes, dtype) | tables | rest | arguments)


def ada_with_wide_group():
    tables = {
        "sparse_mask": torch.ones(1, 96, 1, 1, dtype=torch.int8),
        "sparse_count_table": torch.ones(1, 96, 1).int(),
    }
    return ada(**qkv((1, 96, 3, 128), (1, 1, 3, 128)) | tables, num_heads=96)


def block_sparse(layout="BNSD", dtype=BF16, **arguments):
    mask = (torch.rand(2, 4, 2, 3) < 0.5).to(torch.int8)
    mask[..., 0] = 1
    shapes = ((29, 4, 64), (400, 2, 64)) if layout == "TND" else ((2, 4, 24, 64), (2, 2, 300, 64))
    rest = {"block_sparse_mask": mask, "block_shape": [16, 128], "num_key_value_heads": 2, "scale_value": 0.125}
    rest |= {"q_input_layout": layout, "kv_input_layout": layout}
    if layout == "TND":
        rest |= {"actual_seq_lengths": [20, 9], "actual_seq_lengths_kv": [300, 100]}
    return Call("block_sparse_attention", qkv(*shapes, dtype) | rest | arguments)


def block_sparse_with_empty_rows():
    call = block_sparse(actual_seq_lengths=[20, 9], actual_seq_lengths_kv=[300, 100], softmax_lse_flag=1)
    call.arguments["block_sparse_mask"][0, 1, 0] = 0
    return call.changed(block_sparse_mask=call.arguments["block_sparse_mask"].bool())


def even_block_sparse(layout):
    """Two sequences without padding. One row of the mask is empty."""
    call = block_sparse(layout, actual_seq_lengths=[24] * 2, actual_seq_lengths_kv=[300] * 2)
    call.arguments["block_sparse_mask"][1, 2, 1] = 0
    return call.changed(**qkv((48, 4, 64), (600, 2, 64))) if layout == "TND" else call


def block_sparse_fp8():
    scales = {"q_dequant_scale": (2, 4, 2, 1), "k_dequant_scale": (2, 2, 3, 1), "v_dequant_scale": (2, 2, 3, 1)}
    return block_sparse(dtype=torch.float8_e4m3fn, **{name: torch.rand(shape) + 0.5 for name, shape in scales.items()})


def adaln(operator="adaln", **arguments):
    """The modulation is a pair of strided views, as in diffusers."""
    scale, shift = normal(2, 96).chunk(2, dim=-1)
    return Call(operator, {"x": normal(2, 5, 48), "scale": scale, "shift": shift} | arguments)


def layernorm(dtype=BF16, **arguments):
    return Call("layernorm", {"input": normal(3, 4, 24, dtype=dtype), "normalized_shape": [4, 24]} | arguments)


def untidy_indexer():
    """int64 lengths and table, and a query that is a transposed slice."""
    call = serving_indexer(selected_count=24)
    wide = {name: tensor.long() for name, tensor in call.tensors().items() if tensor.dtype == I32}
    return call.changed(query=small_integers(64, 7, 128).transpose(0, 1)[2:], **wide)


def compressed_serving_indexer():
    arguments = {"sparse_count": 24, "cmp_ratio": 4, "cmp_residual": ints(1, 3), "return_value": False}
    return serving_indexer("lightning_indexer", **arguments)


def sparse_window_with_picks():
    indices = picks((7,), 50, 64)
    indices[3:] = -1
    return sparse_window(cmp_sparse_indices=indices, cmp_ratio=4, scale=0.03)


def stored(dtype, *shape):
    """Quantised values. uint8 holds every code of mxfp4."""
    return (torch.randint(256, shape) - (dtype != torch.uint8) * 128).to(dtype)


def scales(*shape):
    """bfloat16 holds them exactly."""
    return torch.randint(2, 9, shape) / 2048


def linear(**arguments):
    return Call("linear", {"x": normal(5, 96), "weight": normal(24, 96)} | arguments)


def experts(dtype=BF16, **arguments):
    tensors = {"x": (5, 64), "topk_weights": (5, 2), "gate_up": (4, 32, 64), "down": (4, 64, 16)}
    tensors = {name: normal(*shape, dtype=dtype) / 4 for name, shape in tensors.items()}
    return Call("experts", tensors | {"topk_ids": torch.rand(5, 4).argsort()[:, :2].int()} | arguments)


def quantised_experts(dtype):
    values = {"gate_up": stored(dtype, 4, 32, 64), "down": stored(dtype, 4, 64, 16)}
    return experts(**values, gate_up_scale=scales(4, 2, 1), down_scale=scales(4, 64, 1), down_bias=normal(4, 64))


def gpt_oss_experts():
    """transformers holds these weights as [E, K, N]."""
    weights = {"gate_up": normal(4, 64, 32).mT / 4, "down": normal(4, 16, 64).mT / 4}
    return experts(**weights, gate_up_bias=normal(4, 32), down_bias=normal(4, 64), activation="swigluoai", limit=1.0)


def skipping_experts():
    ids = torch.randint(-1, 4, (5, 2)).index_fill(0, torch.tensor(1), -1)
    return experts(F16, topk_ids=ids, topk_weights=torch.rand(5, 2).masked_fill(ids < 0, torch.nan))


def sample(operator):
    return Call(operator, RECORDS[operator].sample())


_BUILDERS = {
    "indexer_decode": decode_indexer,
    "indexer_serving": lambda: serving_indexer(selected_count=24),
    "indexer_untidy": untidy_indexer,
    "indexer_padded": lambda: padded_indexer(
        actual_seq_lengths_query=ints(3, 2), actual_seq_lengths_key=ints(40, 9)
    ).expecting(refused_on="mindie"),
    "indexer_packed": lambda: packed_indexer().expecting(refused_on="mindie"),
    "indexer_unmasked": lambda: padded_indexer(dtype=F16, sparse_mode=0, return_value=False),
    "indexer_int8": quantised_indexer,
    "indexer_16_heads": lambda: padded_indexer(heads=16).expecting(refused_on="mindie mindspeed"),
    "indexer_compressed": lambda: padded_indexer(cmp_ratio=4, sparse_count=64, cmp_residual=ints(0, 3)).expecting(
        refused_on="mindie"
    ),
    "indexer_compressed_prompt": lambda: indexer(
        "lightning_indexer", (2, 14), (2, 3), cmp_ratio=4, sparse_count=16
    ).expecting(refused_on="mindie"),
    "indexer_compressed_packed": lambda: packed_indexer(cmp_ratio=2, cmp_residual=ints(1, 0, 0)).expecting(
        refused_on="mindie mindspeed"
    ),
    "indexer_compressed_serving": lambda: compressed_serving_indexer().expecting(refused_on="mindie"),
    "indexer_gradient": indexer_gradient,
    "indexer_gradient_packed": lambda: indexer_gradient("TND"),
    "indexer_gradient_compressed": lambda: indexer_gradient(cmp_ratio=4).expecting(refused_on="a2 950 mindie"),
    "sparse_flash_serving": serving_sparse_flash,
    "sparse_flash_int8": quantised_sparse_flash,
    "sparse_flash_no_rope": lambda: serving_sparse_flash(query_rope=None, key_rope=None),
    "sparse_flash_statistics": lambda: padded_sparse_flash(return_softmax_lse=True, attention_mode=0),
    "sparse_flash_blocks": lambda: padded_sparse_flash(12, sparse_block_size=2, sparse_mode=0).expecting(
        refused_on="950"
    ),
    "sparse_flash_sinks": lambda: serving_sparse_flash(sinks=normal(4, dtype=F32)).expecting(refused_on="a2"),
    "window": lambda: window(mask=None),
    "window_of_40": lambda: window(mask=None, index=I64, win_size=40).expecting(refused_on="a2"),
    "sparse_window": sparse_window,
    "sparse_window_of_4": lambda: sparse_window(cmp_ratio=4).expecting(refused_on="a2"),
    "sparse_window_picks": sparse_window_with_picks,
    "sparse_window_holes": lambda: scattered(sparse_window_with_picks(), "cmp_sparse_indices"),
    "hstu": lambda: hstu(F16),
    "hstu_targets": hstu_with_targets,
    "hstu_mask": hstu_with_mask,
    "hstu_backward": lambda: hstu_backward(hstu(F16)),
    "hstu_backward_targets": lambda: hstu_backward(hstu_with_targets()),
    "hstu_backward_targets_alone": lambda: hstu_backward(hstu(causal=True, num_target=ints(4, 0, 6))),
    "hstu_backward_mask": lambda: hstu_backward(hstu_with_mask()),
    "la": lambda: laser().expecting(nan_filled=(0,), refused_on="950"),
    "la_preprocess": lambda: laser_preprocess().expecting(refused_on="950"),
    "rain_packed": lambda: rain().expecting(nan_filled=(1,), refused_on="950"),
    "rain_even": lambda: even_rain("BNSD").expecting(nan_filled=(1,), refused_on="950"),
    "rain_even_packed": lambda: even_rain("TND").expecting(nan_filled=(1,), refused_on="950"),
    "rain_padded": lambda: rain("BNSD", F16).expecting(nan_filled=(1,), refused_on="950"),
    "estimate": lambda: estimate().expecting(refused_on="950"),
    "estimate_causal": lambda: estimate(
        "BSND", causal=True, keep_sink=False, actual_seq_lengths=[1100], actual_seq_lengths_kv=[1100]
    ).expecting(refused_on="950"),
    "estimate_capped": lambda: estimate(threshold=1.0, row_sparse=0.4).expecting(refused_on="950"),
    "ada": lambda: ada().expecting(refused_on="950"),
    "ada_token_major": lambda: ada(
        "BSND", F16, causal=False, inner_precise=0, actual_seq_lengths=[140], actual_seq_lengths_kv=[145]
    ).expecting(refused_on="950"),
    "ada_wide_group": lambda: ada_with_wide_group().expecting(refused_on="950"),
    "block_sparse": lambda: block_sparse(inner_precise=4),
    "block_sparse_packed": lambda: block_sparse("TND", F16, softmax_lse_flag=1, inner_precise=1),
    "block_sparse_even": lambda: even_block_sparse("BNSD"),
    "block_sparse_even_packed": lambda: even_block_sparse("TND"),
    "block_sparse_dense": lambda: block_sparse(block_sparse_mask=None, softmax_lse_flag=1),
    "block_sparse_empty_rows": block_sparse_with_empty_rows,
    "block_sparse_fp8": lambda: block_sparse_fp8().expecting(refused_on="a2"),
    "sparse_mla": lambda: sample("sparse_flash_mla"),
    "cache_write": lambda: sample("norm_rope_cache"),
    "rms_norm": lambda: sample("npu_rms_norm"),
    "rotary": lambda: sample("npu_rotary_mul"),
    "compressor": lambda: sample("compressor").expecting(refused_on="a2"),
    "attention": lambda: sample("attention").expecting(refused_on="a2 950"),
    "attention_backward": lambda: sample("attention_backward").expecting(refused_on="a2 950"),
    "sparse_flash_grad": lambda: sample("npu_sparse_flash_attention_grad"),
    "sparse_mla_grad": lambda: sample("sparse_flash_mla_grad").expecting(refused_on="a2 950"),
    "block_sparse_backward": lambda: sample("npu_block_sparse_attention_backward"),
    "sparse_loss": lambda: sample("npu_sparse_lightning_indexer_grad_kl_loss"),
    "dense_loss": lambda: sample("npu_dense_lightning_indexer_grad_kl_loss"),
    "linear_int8": lambda: linear(weight=stored(I8, 24, 96), scale=scales(24, 1), bias=normal(24)),
    "linear_int8_groups": lambda: linear(weight=stored(I8, 24, 96), scale=scales(24, 3)),
    "linear_e4m3": lambda: linear(weight=stored(E4M3, 24, 96), scale=scales(1, 1)).expecting(refused_on="a2"),
    "linear_e4m3_blocks": lambda: linear(weight=stored(E4M3, 24, 96), scale=scales(1, 3)).expecting(
        refused_on="a2 950"
    ),
    "linear_mxfp4": lambda: linear(
        weight=stored(torch.uint8, 24, 48), scale=torch.randint(124, 129, (24, 3), dtype=torch.uint8)
    ).expecting(refused_on="a2"),
    "linear_absorbed": lambda: linear(x=normal(5, 3, 16), weight=normal(3, 40, 96)[:, :16], transposed=True),
    "linear": lambda: linear(bias=normal(24)),
    "experts_int8": lambda: quantised_experts(I8),
    "experts_e4m3": lambda: quantised_experts(E4M3).expecting(refused_on="a2"),
    "experts_skipping": skipping_experts,
    "experts_gpt_oss": gpt_oss_experts,
    "experts": experts,
    "experts_backward": lambda: sample("experts_backward").expecting(refused_on="a2 950"),
    "hyper_connection": lambda: sample("hyper_connection").expecting(refused_on="a2 950"),
    "mla_process": lambda: sample("npu_mla_process").expecting(refused_on="950"),
    "top_k_top_p": lambda: sample("apply_top_k_top_p_custom"),
    "adaln": lambda: adaln(weight=normal(48), bias=normal(48), epsilon=0.01),
    "adaln_v2": lambda: adaln("adaln_v2", weight=normal(48, dtype=F32), epsilon=None),
    "layernorm": lambda: layernorm(weight=normal(4, 24, dtype=F32), bias=normal(4, 24, dtype=F32), eps=0.01),
    "layernorm_f16": lambda: layernorm(F16, impl_mode=2),
}

NAMES = list(_BUILDERS)


def build(name, seed=0):
    """A call on CPU tensors."""
    torch.manual_seed(seed)
    return _BUILDERS[name]()


ON_A2 = [name for name in NAMES if "a2" not in build(name).refused_on]
# A written cache is never copied, so it cannot be untidy.
ONE_PER_OPERATOR = list({build(name).operator: name for name in ON_A2 if not build(name).written()}.values())


@contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_same(actual, expected, nan_filled=()):
    """Integers are equal. Floats are within one unit in the last place at the tensor's scale, or f32 summing error."""
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.is_contiguous()
        if position in nan_filled:
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype) and got.cpu().isnan().all()
            continue
        tolerance = 0
        if wanted.is_floating_point() and wanted.numel():
            scale = wanted.detach().nan_to_num(neginf=0).abs().max().item()
            tolerance = scale * max(torch.finfo(wanted.dtype).eps, 4e-6)
        torch.testing.assert_close(
            got.cpu(), wanted, rtol=0, atol=tolerance, msg=lambda m, p=position: f"output {p}: {m}"
        )
