"""Runs code written for `torch.ops.mindiesd` and `torch.ops.pypto` unchanged."""

import warnings

import torch
from torch import Tensor

from mie_ops import _private
from mie_ops._deepseek import sliding_window_attention
from mie_ops._library import is_defined, overload

__all__ = ["deepseekv4_win_atten", "get_mask", "install", "sliding_win_atten_graph"]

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
    """The window package's look-up table, bool [s_q * n_q, 4 * block_size]. Our operator does not read it."""
    first = block_size + torch.arange(s_q, device=device).repeat_interleave(n_q)[:, None]
    columns = torch.arange(4 * block_size, device=device)
    return (first <= columns) & (columns < first + block_size)
