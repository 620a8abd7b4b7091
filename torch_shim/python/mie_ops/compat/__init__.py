"""Other packages' spellings of our operators, so that code written for them runs unchanged.

Each module is named for its package. `mie_ops` exports the functions of most of them itself.
"""

import warnings

import torch

from mie_ops._torch import private
from mie_ops._torch.library import is_defined, overload
from mie_ops.compat.mindie_llm import provide_modules
from mie_ops.compat.mindiesd import package
from mie_ops.compat.pypto import get_mask, sliding_window_attention
from mie_ops.compat.recommenders import delta_hstu_mha, hstu_mha, route_hstu

__all__ = [
    "deepseekv4_win_atten",
    "delta_hstu_mha",
    "get_mask",
    "hstu_mha",
    "install",
    "route_hstu",
    "sliding_win_atten_graph",
]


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


deepseekv4_win_atten = sliding_win_atten_graph = sliding_window_attention


def install() -> None:
    """Registers our operators under those packages' names, and provides mindiesd's and MindIE-LLM's modules.

    A name that is taken is left alone, with a warning.
    """
    if _installed:
        return
    taken = [] if package.provide() else ["the module mindiesd"]
    taken += provide_modules()
    for namespace, names in _ALIASES.items():
        library = torch.library.Library(namespace, "FRAGMENT")
        _installed.append(library)
        for name in names:
            if is_defined(namespace, name):
                taken.append(f"{namespace}::{name}")
                continue
            op = overload(name)
            # PyTorch prints a default of equal entries as one number, which it cannot parse back.
            schema = str(private.schema(op)).replace("block_shape=128,", "block_shape=[128, 128],")
            library.define(schema.removeprefix("mie_ops::"))
            # The alias decomposes into our operator, and so shares its kernels, fake and autograd.
            library.impl(name, op, "CompositeImplicitAutograd")
    if taken:
        warnings.warn(f"another package has already defined {', '.join(taken)}; left as it is", stacklevel=2)
