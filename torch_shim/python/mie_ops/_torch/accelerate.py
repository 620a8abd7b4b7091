"""Puts `attention` behind PyTorch's own on the CPU. The shim's `accelerate.cpp` chooses a kernel for each call."""

import enum
import threading
import warnings

import torch

from mie_ops._torch import library, private


class Reach(enum.IntEnum):
    """Which calls are served."""

    NOTHING = 0
    FLOAT32 = 1
    EVERY_FLOAT = 2
    SLOWER_CALLS_TOO = 3


class Acceleration:
    """What `accelerate` returns. PyTorch serves every call again once every such handle is undone."""

    def undo(self) -> None:
        """Calling it again does nothing."""
        with _lock:
            _handles.discard(self)
            if not _handles:
                set_reach(Reach.NOTHING)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


_handles: set[Acceleration] = set()
_lock = threading.Lock()


def accelerate() -> Acceleration:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on mie_ops, for every model on this process's CPU.

    Calls that PyTorch should serve faster, or alone, still go to it.

    Returns:
        A handle with `undo()`, which is also a context manager.
    """
    with _lock:
        # Our other instruction sets have not been timed beside PyTorch, and we have no path for AMX.
        if not _handles and library.cpu_isa().startswith("avx"):
            set_reach(Reach.FLOAT32 if private.has_amx() else Reach.EVERY_FLOAT)
        _handles.add(handle := Acceleration())
    return handle


def set_reach(reach: Reach) -> int:
    """Gives the number of calls served so far."""
    return int(torch.ops.mie_ops_private.accelerate(reach))


def register() -> None:
    """Installs the shim's kernel, which passes every call on to PyTorch's until `accelerate` is called."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        set_reach(Reach.NOTHING)
