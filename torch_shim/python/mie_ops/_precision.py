"""The choice between exact sums and a faster bf16 product."""

import contextlib

from mie_ops import _library

_NAMES = ("exact", "fast")


def set_precision(precision: str) -> contextlib.AbstractContextManager[object]:
    """Sets the precision of CPU calls, for the whole process. As a context manager, it restores the earlier one.

    Args:
        precision: "exact", the default, keeps sums in f32 and rounds once. "fast" also lets a CPU with a bf16 dot
            product round the attention weights of bf16 inputs to bf16, as PyTorch does.
    """
    if not isinstance(precision, str) or precision.lower() not in _NAMES:
        raise ValueError(f"set_precision: precision is {precision!r}, but must be 'exact' or 'fast'")
    restore = contextlib.ExitStack()
    restore.callback(_library.swap_precision, _library.swap_precision(_NAMES.index(precision.lower())))
    return restore
