"""The operators that have a gradient."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mie_ops import _formulas

Tensors = tuple[Tensor, ...]
Results = tuple[Tensor | None, ...]
# Runs the operator with some arguments changed.
Run = Callable[..., Any]


class Recorded(NamedTuple):
    result: Tensor | Tensors
    # Beside every tensor argument.
    saved: Tensors = ()
    # Floating results that do not require grad.
    constants: Tensors = ()


@dataclass(frozen=True)
class Gradient:
    # The arguments that get one, in the order that `backward` gives them.
    of: tuple[str, ...]
    # Takes the arguments by name, what was saved, the results' gradients, and the arguments that need one. A result
    # that nothing used has None, but never all of them.
    backward: Callable[[SimpleNamespace, Tensors, Any, list[str]], Results]
    # Runs a call that is recorded.
    forward: Callable[[SimpleNamespace, Run], Recorded] = lambda _, run: Recorded(run())
    # Why a call has no gradient after all, if it has none.
    obstacle: Callable[[SimpleNamespace], str | None] = lambda _: None
    # Arguments whose history a backward pass does not even visit.
    detached: tuple[str, ...] = ()
    # Whether `backward` does arithmetic on constants, which a second derivative would miss.
    reads_constants: bool = False


def _is_on_cpu(x: Tensor) -> bool:
    """A meta tensor stands for one."""
    return x.device.type != "npu"


def _quantised_obstacle(**rows: Tensor | None) -> str | None:
    for name, x in rows.items():
        if x is not None and x.element_size() == 1:
            return f"{name} has dtype {x.dtype}, but there is no gradient through quantised keys"
    return None


def _stored_obstacle(table: Tensor | None, layout: str, **rows: Tensor | None) -> str | None:
    return _quantised_obstacle(**rows) if table is None else f"{layout}, but there is no gradient through paged keys"


def _indexer_obstacle(a: SimpleNamespace) -> str | None:
    if obstacle := _stored_obstacle(a.block_table, "layout_key is PA_BSND", key=a.key):
        return obstacle
    if not a.return_value:
        return "return_value is false, so there is no gradient"
    if a.cmp_ratio > 1 and not _is_on_cpu(a.query):
        # The vendor's kernel counts each row's picks from the lengths alone, and would miss some.
        if a.cmp_residual is not None:
            return "cmp_residual is given, but Ascend has no gradient that takes it"
        if a.sparse_mode == 3 and (tokens := a.query.shape[-3]) > 1 and tokens % a.cmp_ratio:
            return f"query has {tokens} tokens, but Ascend's gradient needs a multiple of cmp_ratio"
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


def _upstream(
    d_out: Tensor | None, d_lse: Tensor | None, out: Tensor, by_row: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[Tensor, Tensor | None]:
    """The two gradients as a backward operator takes them. `by_row` brings the second to the first's axes."""
    d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
    if d_lse is None or _is_on_cpu(out):
        return d_out, d_lse
    # Ascend has no gradient through the statistics. Raising would fail compiled graphs that merely return them.
    return d_out.masked_fill(by_row(d_lse) != 0, torch.nan), None


def _through_sums(d_sums: Tensor | None, sums: Tensor) -> Tensor | None:
    """The gradient of `max + log(sum)`, with the maximum held constant."""
    return None if d_sums is None else (d_sums * sums).masked_fill(sums == 0, 0)


def _with_statistics(constant: bool) -> Callable[[SimpleNamespace, Run], Recorded]:
    """For the operators that have `return_softmax_lse`. `constant` says whether the first statistic is."""

    def forward(a: SimpleNamespace, run: Run) -> Recorded:
        out, *statistics = saved = run(return_softmax_lse=True)
        if a.return_softmax_lse:
            return Recorded(saved, saved, (statistics[0],) if constant else ())
        empty = tuple(x.new_empty(0) for x in statistics)
        return Recorded((out, *empty), saved, empty)

    return forward


def _sparse_flash_backward(a: SimpleNamespace, saved: Tensors, grads: Results, wanted: list[str]) -> Results:
    value, d_lse = None if a.value is a.key else a.value, _through_sums(grads[2], saved[2])
    d_out, d_lse = _upstream(grads[0], d_lse, saved[0], lambda x: x.transpose(-3, -2).flatten(-2)[..., None])
    d_query, d_key, d_value, *d_ropes = torch.ops.mie_ops.npu_sparse_flash_attention_grad(
        a.query, a.key, value, a.sparse_indices, d_out, *saved, a.scale_value, a.sparse_block_size, a.query_rope,
        a.key_rope, a.actual_seq_lengths_query, a.actual_seq_lengths_kv, a.layout_query, a.sparse_mode, a.pre_tokens,
        a.next_tokens, a.attention_mode, a.skip_holes, d_lse, a.sinks,
    )  # fmt: skip
    d_sinks = _formulas.sinks(a.sinks, d_out, saved[0], saved[1], saved[2], d_lse) if "sinks" in wanted else None
    return d_query, d_key, None if value is None else d_value, *d_ropes, d_sinks


def _mla_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = _upstream(grads[0], grads[1], saved[0], lambda x: x.squeeze(-3)[..., None])
    return torch.ops.mie_ops.sparse_flash_mla_grad(
        a.q, d_out, *saved, a.ori_kv, a.cmp_kv, a.ori_sparse_indices, a.cmp_sparse_indices, a.cu_seqlens_q,
        a.cu_seqlens_ori_kv, a.cu_seqlens_cmp_kv, a.seqused_q, a.seqused_ori_kv, a.seqused_cmp_kv, a.cmp_residual_kv,
        a.ori_topk_length, a.cmp_topk_length, a.sinks, None, a.softmax_scale, a.cmp_ratio, a.ori_mask_mode,
        a.cmp_mask_mode, a.ori_win_left, a.ori_win_right, a.layout_q, a.layout_kv, a.skip_holes, d_lse,
    )[:4]  # fmt: skip


def _block_sparse_forward(a: SimpleNamespace, run: Run) -> Recorded:
    """Whatever the keys have in common would multiply the error of a rounded `out`."""
    out, lse = saved = run(softmax_lse_flag=1, unrounded=a.unrounded or _is_on_cpu(a.query))
    return Recorded((out if a.unrounded else out.to(a.query.dtype), lse), saved)


def _block_sparse_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = _upstream(grads[0], grads[1], saved[0])
    return torch.ops.mie_ops.npu_block_sparse_attention_backward(
        d_out, a.query, a.key, a.value, *saved, a.block_sparse_mask, a.block_shape, a.actual_seq_lengths,
        a.actual_seq_lengths_kv, a.q_input_layout, a.kv_input_layout, a.num_key_value_heads, a.scale_value, d_lse,
    )  # fmt: skip


def _attention_forward(a: SimpleNamespace, run: Run) -> Recorded:
    out, terms = saved = run(unrounded=True)
    return Recorded(saved if a.unrounded else (out.to(a.query.dtype), terms[..., 0] + terms[..., 1].log()), saved)


def _attention_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = _upstream(grads[0], grads[1], saved[0])
    if a.unrounded and d_lse is not None:
        d_lse = _through_sums(d_lse[..., 1], saved[1][..., 1])
    inputs = a.query, a.key, a.value
    gradients = torch.ops.mie_ops.attention_backward(d_out, *saved, *inputs, a.attn_mask, a.is_causal, a.scale, d_lse)
    return tuple(gradient.sum_to_size(x.shape) for gradient, x in zip(gradients, inputs, strict=True))


def _indexer_forward(_: SimpleNamespace, run: Run) -> Recorded:
    result = run()
    return Recorded(result, result[:1])


def _by_formula(formula: Callable[[SimpleNamespace, Tensor], _formulas.Terms], *of: str) -> Gradient:
    def forward(_: SimpleNamespace, run: Run) -> Recorded:
        result = run()
        return Recorded(result, constants=result[1:] if isinstance(result, tuple) else ())

    def backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
        return _formulas.finish(a, formula(a, grads[0].float()), wanted)

    return Gradient(of, backward, forward)


def _hstu_backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
    gradients = torch.ops.mie_ops.hstu_attention_backward(grads[0], **vars(a), need_drab="rab" in wanted)
    return *gradients, torch.ops.mie_ops_private.hstu_mask_backward(grads[0], **vars(a)) if "mask" in wanted else None


def _rounded_like_indexer(a: SimpleNamespace, gradients: Iterable[Tensor]) -> Tensors:
    return tuple(x.to(like.dtype) for x, like in zip(gradients, (a.query_index, a.key_index, a.weights), strict=True))


def _kl_forward(a: SimpleNamespace, run: Run) -> Recorded:
    """The gradients of a sum over tokens may lie outside f16 until the loss's own factor has been applied."""
    *gradients, loss = run(unrounded=a.unrounded or _is_on_cpu(a.query))
    shown = tuple(gradients) if a.unrounded else _rounded_like_indexer(a, gradients)
    return Recorded((*shown, loss), tuple(gradients), shown)


_KL_LOSS = Gradient(
    of=("query_index", "key_index", "weights"),
    forward=_kl_forward,
    backward=lambda a, saved, grads, _: _rounded_like_indexer(a, (x * grads[3] for x in saved)),
    detached=("softmax_max", "softmax_sum"),
    reads_constants=True,
)

GRADIENTS = {
    "npu_sparse_flash_attention": Gradient(
        of=("query", "key", "value", "query_rope", "key_rope", "sinks"),
        forward=_with_statistics(constant=True),
        backward=_sparse_flash_backward,
        obstacle=lambda a: _stored_obstacle(a.block_table, "layout_kv is PA_BSND", key=a.key, value=a.value),
        reads_constants=True,
    ),
    "sparse_flash_mla": Gradient(
        ("q", "ori_kv", "cmp_kv", "sinks"), _mla_backward, _with_statistics(constant=False), _mla_obstacle
    ),
    "block_sparse_attention": Gradient(
        ("query", "key", "value"), _block_sparse_backward, _block_sparse_forward, lambda a: _quantised_obstacle(key=a.key)
    ),
    "npu_sparse_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "npu_dense_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "layernorm": _by_formula(_formulas.layernorm, "input", "weight", "bias"),
    "adaln": _by_formula(_formulas.adaln, "x", "scale", "shift", "weight", "bias"),
    "adaln_v2": _by_formula(_formulas.adaln, "x", "scale", "shift", "weight", "bias"),
    "npu_rms_norm": _by_formula(_formulas.rms_norm, "self", "gamma"),
    "npu_rotary_mul": _by_formula(_formulas.rotary, "self", "r1", "r2"),
    "lightning_indexer": Gradient(
        of=("query", "key", "weights"),
        forward=_indexer_forward,
        backward=lambda a, saved, grads, _: torch.ops.mie_ops.lightning_indexer_grad(
            a.query, a.key, grads[1], saved[0], a.weights, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
            a.layout_query, a.sparse_mode, a.pre_tokens, a.next_tokens, a.cmp_ratio,
        ),
        obstacle=_indexer_obstacle,
    ),
    "attention": Gradient(("query", "key", "value"), _attention_backward, _attention_forward, _attention_obstacle),
    "hstu_attention": Gradient(of=("q", "k", "v", "rab", "mask"), backward=_hstu_backward),
    "second_derivative": Gradient(
        of=(),
        backward=lambda *_: (),
        obstacle=lambda a: f"a backward pass reached the gradient of {a.operator}, which has no gradient of its own",
    ),
}  # fmt: skip
