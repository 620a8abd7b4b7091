"""Keeps a compiled write to a view, such as one layer of a cache, where it belongs.

PyTorch's compiler makes such a view again from its base and its storage offset, and gets two cases wrong for any
custom operator. Inductor takes a symbolic offset for 0, and a slice's start ignores the offset of the base.
"""

from typing import Any

import torch.compiler.config
from torch import Tensor

from mie_ops._torch import library, private


def _obstacle(view: Tensor) -> str | None:
    if (base := private.traced_base(view)) is None:
        return None
    if not private.specialise(view.storage_offset()):
        return "whose start depends on a tensor's contents"
    is_slice = view.stride() == base.stride() and view.shape != base.shape
    return "that slices a tensor which is a view itself" if is_slice and base.storage_offset() != 0 else None


def tag_compiled_graphs() -> None:
    """A graph from the compiler's disk cache skips the check, so it must be one that was compiled with it."""
    tag = "+mie_ops.written_views"
    torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.removesuffix(tag) + tag


def register(name: str) -> None:
    op = library.overload(name)

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = library.bind(op, args, kwargs)
        for key in library.written(op):
            if arguments[key] is not None and (obstacle := _obstacle(arguments[key])):
                raise RuntimeError(
                    f"{name}: {key} is a view {obstacle}, but torch.compile would write it in the wrong place; "
                    "make the view outside the compiled function, and pass it in"
                )

    private.before_functionalising(op, check)
