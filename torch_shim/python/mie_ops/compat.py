"""Runs code written for `torch.ops.mindiesd`, `torch.ops.pypto` and generative-recommenders unchanged."""

import warnings

import torch
import torch.fx
from torch import Tensor

from mie_ops import _private
from mie_ops._deepseek import sliding_window_attention
from mie_ops._hstu import hstu_attention
from mie_ops._library import is_defined, overload

__all__ = ["deepseekv4_win_atten", "delta_hstu_mha", "get_mask", "hstu_mha", "install", "sliding_win_atten_graph"]

_ALIASES = {
    "mindiesd": (
        "la",
        "la_preprocess",
        "rainfusionattention",
        "sparse_block_estimate",
        "ada_block_sparse_attention",
        "block_sparse_attention",
        "adaln",
        "adaln_v2",
        "layernorm",
    ),
    "pypto": ("sliding_window_attention",),
}

# Registrations last as long as their library objects.
_installed: list[torch.library.Library] = []

deepseekv4_win_atten = sliding_window_attention
sliding_win_atten_graph = sliding_window_attention


def install() -> None:
    """Registers our operators under those packages' names. A name that is taken is left alone, with a warning."""
    if _installed:
        return
    taken = []
    for namespace, names in _ALIASES.items():
        library = torch.library.Library(namespace, "FRAGMENT")
        _installed.append(library)
        for name in names:
            if is_defined(namespace, name):
                taken.append(f"{namespace}::{name}")
                continue
            op = overload(name)
            # PyTorch prints a default of equal entries as one number, which it cannot parse back.
            schema = str(_private.schema(op)).replace("block_shape=128,", "block_shape=[128, 128],")
            library.define(schema.removeprefix("mie_ops::"))
            # The alias decomposes into our operator, and so shares its kernels, fake and autograd.
            library.impl(name, op, "CompositeImplicitAutograd")
    if taken:
        warnings.warn(f"another package has already defined {', '.join(taken)}; left as it is", stacklevel=2)


def get_mask(s_q: int, n_q: int, device: torch.device | str, block_size: int) -> Tensor:
    """The window package's look-up table, bool [s_q * n_q, 4 * block_size]. Our operator only checks it."""
    first = block_size + torch.arange(s_q, device=device).repeat_interleave(n_q)[:, None]
    columns = torch.arange(4 * block_size, device=device)
    return (first <= columns) & (columns < first + block_size)


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | float | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu_attention` as generative-recommenders calls it, with a scale of `1 / max_seq_len`.

    `attn_scale`, a scalar or [T], replaces that scale. The last three arguments are hints without effect.
    """
    if training and dropout_pr != 0:
        raise RuntimeError(f"hstu_mha: dropout_pr is {dropout_pr}, but must be 0 while training: there is no dropout")
    out = hstu_attention(
        q, k, v, seq_offsets, seq_offsets, max_seq_len, max_seq_len, alpha=alpha, causal=causal, num_target=num_targets,
        max_attn_len=max_attn_len, min_full_attn_seq_len=min_full_attn_seq_len, contextual_seq_len=contextual_seq_len,
    )  # fmt: skip
    return out if attn_scale is None else _rescaled(out, attn_scale, max_seq_len)


# This and the next branch on sizes, so torch.fx must record them whole.
@torch.fx.wrap
def _rescaled(out: Tensor, attn_scale: Tensor | float, max_seq_len: int) -> Tensor:
    factor = torch.as_tensor(attn_scale, dtype=torch.float32, device=out.device)
    if factor.shape not in ((), (1,), out.shape[:1]):
        raise RuntimeError(
            f"hstu_mha: attn_scale has shape {list(factor.shape)}, but must be a scalar or [{len(out)}], as q is"
        )
    # Scaling by 1 / max_seq_len first keeps float16 sums in range.
    return (out * (factor * max_seq_len).reshape(-1, 1, 1)).to(out.dtype)


@torch.fx.wrap
def _even_offsets(delta_q: Tensor, seq_offsets: Tensor) -> Tensor:
    tokens, batch = delta_q.shape[0], seq_offsets.numel() - 1
    each = tokens // max(batch, 1)
    if each * batch != tokens:
        raise RuntimeError(
            f"delta_hstu_mha: delta_q has {tokens} tokens, but must have equally many for each of the {batch} "
            "sequences of seq_offsets"
        )
    return torch.arange(batch + 1, dtype=seq_offsets.dtype, device=seq_offsets.device) * each


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu_mha` for cached keys: `delta_q` holds the last T / B tokens of each of the B sequences in k and v."""
    query_offsets = _even_offsets(delta_q, seq_offsets)
    return hstu_attention(
        delta_q, k, v, query_offsets, seq_offsets, max_seq_len, max_seq_len, alpha=alpha, causal=True,
        num_target=num_targets, max_attn_len=max_attn_len, contextual_seq_len=contextual_seq_len,
    )  # fmt: skip
