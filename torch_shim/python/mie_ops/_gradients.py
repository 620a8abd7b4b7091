"""The operators that have a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops import _formulas

Tensors = tuple[Tensor, ...]
Results = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Gradient:
    # The arguments that get one, in the order that `backward` gives them.
    of: tuple[str, ...]
    # Takes the arguments by name, the saved outputs, the gradients of all outputs, and the arguments that need one.
    backward: Callable[[SimpleNamespace, Tensors, Tensors, list[str]], Results]
    # Every tensor argument is saved, and these outputs.
    saved_outputs: tuple[int, ...] = ()
    # Floating outputs that do not require grad.
    constant_outputs: tuple[int, ...] = ()
    # Why a call has no gradient after all, if it has none.
    obstacle: Callable[[SimpleNamespace], str | None] = lambda _: None
    # The flag that asks the forward for its statistics, and whether they are empty for a caller who did not set it.
    statistics_flag: str | None = None
    hides_statistics: bool = False
    # Whether `backward` does arithmetic on constant outputs, which a second derivative would miss.
    reads_constants: bool = False


def _stored_obstacle(table: Tensor | None, layout: str, **rows: Tensor | None) -> str | None:
    if table is not None:
        return f"{layout}, but there is no gradient through paged keys"
    for name, x in rows.items():
        if x is not None and x.element_size() == 1:
            return f"{name} has dtype {x.dtype}, but there is no gradient through quantised keys"
    return None


def _indexer_obstacle(a: SimpleNamespace) -> str | None:
    if obstacle := _stored_obstacle(a.block_table, "layout_key is PA_BSND", key=a.key):
        return obstacle
    if not a.return_value:
        return "return_value is false, so there is no gradient"
    if a.cmp_residual is not None and a.cmp_ratio > 1 and a.query.device.type == "npu":
        # The vendor's kernel counts each row's picks from the lengths alone, and would miss some.
        return "cmp_residual is given, but Ascend has no gradient that takes it"
    return None


def _attention_obstacle(a: SimpleNamespace) -> str | None:
    has_gradient = a.attn_mask is None or not a.attn_mask.requires_grad
    return None if has_gradient else "attn_mask requires grad, but there is no gradient for it; detach it"


def _mla_obstacle(a: SimpleNamespace) -> str | None:
    if obstacle := _stored_obstacle(a.ori_block_table, f"layout_kv is {a.layout_kv}", ori_kv=a.ori_kv, cmp_kv=a.cmp_kv):
        return obstacle
    if a.ori_rope is not None or a.cmp_rope is not None:
        return "ori_rope or cmp_rope is given, but there is no gradient through rows in parts; join them"
    return None


def _sparse_flash_backward(a: SimpleNamespace, saved: Tensors, grads: Tensors, wanted: list[str]) -> Results:
    value = None if a.value is a.key else a.value
    d_query, d_key, d_value, *d_ropes = torch.ops.mie_ops.npu_sparse_flash_attention_grad(
        a.query, a.key, value, a.sparse_indices, grads[0], *saved, a.scale_value, a.sparse_block_size, a.query_rope,
        a.key_rope, a.actual_seq_lengths_query, a.actual_seq_lengths_kv, a.layout_query, a.sparse_mode, a.pre_tokens,
        a.next_tokens, a.attention_mode, a.skip_holes,
    )  # fmt: skip
    d_sinks = _formulas.sinks(a.sinks, grads[0], *saved) if "sinks" in wanted else None
    return d_query, d_key, None if value is None else d_value, *d_ropes, d_sinks


def _mla_backward(a: SimpleNamespace, saved: Tensors, grads: Tensors, _: object) -> Results:
    return torch.ops.mie_ops.sparse_flash_mla_grad(
        a.q, grads[0], *saved, a.ori_kv, a.cmp_kv, a.ori_sparse_indices, a.cmp_sparse_indices, a.cu_seqlens_q,
        a.cu_seqlens_ori_kv, a.cu_seqlens_cmp_kv, a.seqused_q, a.seqused_ori_kv, a.seqused_cmp_kv, a.cmp_residual_kv,
        a.ori_topk_length, a.cmp_topk_length, a.sinks, None, a.softmax_scale, a.cmp_ratio, a.ori_mask_mode,
        a.cmp_mask_mode, a.ori_win_left, a.ori_win_right, a.layout_q, a.layout_kv, a.skip_holes,
    )[:4]  # fmt: skip


def _by_formula(formula: Callable[[SimpleNamespace, Tensor], _formulas.Terms], *of: str, outputs: int = 1) -> Gradient:
    def backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
        return _formulas.finish(a, formula(a, grads[0].float()), wanted)

    return Gradient(of, backward, constant_outputs=tuple(range(1, outputs)))


def _hstu_backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
    gradients = torch.ops.mie_ops.hstu_attention_backward(grads[0], **vars(a), need_drab="rab" in wanted)
    return *gradients, torch.ops.mie_ops_private.hstu_mask_backward(grads[0], **vars(a)) if "mask" in wanted else None


_KL_LOSS = Gradient(
    of=("query_index", "key_index", "weights"),
    backward=lambda _, saved, grads, __: tuple((x * grads[3]).to(x.dtype) for x in saved),
    saved_outputs=(0, 1, 2),
    constant_outputs=(0, 1, 2),
    reads_constants=True,
)

GRADIENTS = {
    "npu_sparse_flash_attention": Gradient(
        of=("query", "key", "value", "query_rope", "key_rope", "sinks"),
        backward=_sparse_flash_backward,
        saved_outputs=(0, 1, 2),
        constant_outputs=(1, 2),
        obstacle=lambda a: _stored_obstacle(a.block_table, "layout_kv is PA_BSND", key=a.key, value=a.value),
        statistics_flag="return_softmax_lse",
        hides_statistics=True,
        reads_constants=True,
    ),
    "sparse_flash_mla": Gradient(
        of=("q", "ori_kv", "cmp_kv", "sinks"),
        backward=_mla_backward,
        saved_outputs=(0, 1),
        constant_outputs=(1,),
        obstacle=_mla_obstacle,
        statistics_flag="return_softmax_lse",
        hides_statistics=True,
    ),
    "block_sparse_attention": Gradient(
        of=("query", "key", "value"),
        backward=lambda a, saved, grads, _: torch.ops.mie_ops.npu_block_sparse_attention_backward(
            grads[0], a.query, a.key, a.value, *saved, a.block_sparse_mask, a.block_shape, a.actual_seq_lengths,
            a.actual_seq_lengths_kv, a.q_input_layout, a.kv_input_layout, a.num_key_value_heads, a.scale_value,
        ),
        saved_outputs=(0, 1),
        constant_outputs=(1,),
        obstacle=lambda a: _stored_obstacle(None, "", key=a.key),
        statistics_flag="softmax_lse_flag",
    ),
    "npu_sparse_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "npu_dense_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "layernorm": _by_formula(_formulas.layernorm, "input", "weight", "bias", outputs=3),
    "adaln": _by_formula(_formulas.adaln, "x", "scale", "shift", "weight", "bias"),
    "adaln_v2": _by_formula(_formulas.adaln, "x", "scale", "shift", "weight", "bias", outputs=3),
    "npu_rms_norm": _by_formula(_formulas.rms_norm, "self", "gamma", outputs=2),
    "npu_rotary_mul": _by_formula(_formulas.rotary, "self", "r1", "r2"),
    "lightning_indexer": Gradient(
        of=("query", "key", "weights"),
        backward=lambda a, saved, grads, _: torch.ops.mie_ops.lightning_indexer_grad(
            a.query, a.key, grads[1], saved[0], a.weights, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
            a.layout_query, a.sparse_mode, a.pre_tokens, a.next_tokens, a.cmp_ratio,
        ),
        saved_outputs=(0,),
        obstacle=_indexer_obstacle,
    ),
    "attention": Gradient(
        of=("query", "key", "value"),
        backward=lambda a, saved, grads, _: torch.ops.mie_ops_private.attention_backward(
            grads[0], *saved, *vars(a).values()
        ),
        saved_outputs=(0, 1),
        constant_outputs=(1,),
        obstacle=_attention_obstacle,
    ),
    "hstu_attention": Gradient(of=("q", "k", "v", "rab", "mask"), backward=_hstu_backward),
    "second_derivative": Gradient(
        of=(),
        backward=lambda *_: (),
        obstacle=lambda a: f"a backward pass reached the gradient of {a.operator}, which has no gradient of its own",
    ),
}  # fmt: skip
