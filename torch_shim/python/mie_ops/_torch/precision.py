"""The choice between exact sums and faster products of rounded factors."""

import threading
import weakref

from mie_ops._torch import library

_NAMES = ("exact", "fast")


class PrecisionBlock:
    """What `set_precision` returns. Its setting ends with its `with` block, if it has one."""

    def __enter__(self) -> "PrecisionBlock":
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _install([(block, name) for block, name in _settings if block() is not self])


# Those that have not ended, the newest last. The blocks of several threads may end in any order.
_settings: list[tuple[weakref.ref[PrecisionBlock], str]] = []
_lock = threading.Lock()


def _install(settings: list[tuple[weakref.ref[PrecisionBlock], str]]) -> None:
    # A setting whose block was dropped never ends, so no older one can matter again.
    lasting = [at for at, (block, _) in enumerate(settings) if block() is None]
    _settings[:] = settings[max(lasting, default=0) :]
    library.set_precision(_NAMES.index(get_precision()))


def get_precision() -> str:
    """The precision of CPU calls: "exact" or "fast"."""
    return next((name for _, name in _settings[-1:]), _NAMES[0])


def set_precision(precision: str) -> PrecisionBlock:
    """Sets the precision of CPU calls, for the whole process. The newest setting that has not ended holds.

    Args:
        precision: "exact", the default, keeps sums in f32 and rounds once. "fast" also lets a CPU with a bf16 dot
            product round the attention weights of bf16 inputs to bf16, as PyTorch does. On any CPU, it lets `linear`
            and `experts` round up to 8 rows of x to int8 for a 4-bit weight.
    """
    if not isinstance(precision, str) or precision.lower() not in _NAMES:
        raise ValueError(f"set_precision: precision is {precision!r}, but must be 'exact' or 'fast'")
    block = PrecisionBlock()
    with _lock:
        _install([*_settings, (weakref.ref(block), precision.lower())])
    return block
