"""Puts our attention and weight products behind PyTorch's own on the CPU.

The table in the shim's `choice.cpp` chooses a kernel for each call, within what this file allows on the CPU at hand.
"""

import enum
import itertools
import threading
from collections import Counter
from pathlib import Path

import torch

from mie_ops._torch import library, overrides, private

# In the order of the shim's `Work` and `Outcome`.
_KINDS = ("attention", "attention backward", "MultiheadAttention", "weight product")
_OUTCOMES = ("served", "size", "dtype", "arguments")
_REASONS = {
    "size": "no gain was measured at their size",
    "dtype": "their dtype stays with PyTorch on this CPU",
    "arguments": "we do not take their arguments",
}


class Reach(enum.IntFlag):
    """What may be served."""

    NOTHING = 0
    F32 = 1
    F32_ON_SLOW_BLAS = 2
    SIXTEEN_BITS = 4
    SLOWER_CALLS_TOO = 8


class Acceleration:
    """What `accelerate` returns. PyTorch serves every call again once every such handle is undone.

    Printing it shows the calls that were served and declined while it lasted.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self._start = reach, _counts()
        self._end: Counter[tuple[str, str]] | None = None

    @property
    def calls(self) -> Counter[tuple[str, str]]:
        """The process's calls by kind and outcome, which is "served" or why not: "size", "dtype" or "arguments"."""
        return (_counts() if self._end is None else self._end) - self._start

    def undo(self) -> None:
        """Calling it again does nothing."""
        with _lock:
            if self in _handles:
                self._end = _counts()
                _handles.remove(self)
                if not _handles:
                    set_reach(Reach.NOTHING)
                    overrides.withdraw()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        calls, lines = self.calls, [f"mie_ops.accelerate(), {'active' if self._end is None else 'undone'}"]
        for kind in _KINDS:
            served, declined = calls[kind, "served"], sum(calls[kind, key] for key in _REASONS)
            if served or declined:
                lines.append(f"  {kind}: {served} served, {declined} declined")
                lines += [f"    {calls[kind, key]} as {reason}" for key, reason in _REASONS.items() if calls[kind, key]]
        if Reach.SIXTEEN_BITS not in self._reach:
            lines.append("  Weight products stay with PyTorch on this CPU, and are not counted.")
        return "\n".join(lines)


_handles: set[Acceleration] = set()
_lock = threading.Lock()


def accelerate() -> Acceleration:
    """Runs PyTorch's attention and weight products on mie_ops, for every model on this process's CPU.

    That covers `scaled_dot_product_attention`, `nn.MultiheadAttention`, `linear`, `mm` and `addmm`, and their
    gradients. Calls that PyTorch should serve faster, or alone, still go to it.

    Returns:
        A handle with `undo()`, which is also a context manager. Print it to see which calls were served.
    """
    with _lock:
        handle = Acceleration(reach := _reach())
        if reach and not _handles:
            overrides.install(products=Reach.SIXTEEN_BITS in reach)
            set_reach(reach)
        _handles.add(handle)
    return handle


def set_reach(reach: Reach) -> None:
    torch.ops.mie_ops_private.set_reach(reach)


def _reach() -> Reach:
    """Other instruction sets have not been timed beside PyTorch, and neither has a CPU with a bf16 unit."""
    if not library.cpu_isa().startswith("avx"):
        return Reach.NOTHING
    if private.has_amx() or private.has_avx512_bf16():
        return Reach.F32
    return Reach.F32 | Reach.SIXTEEN_BITS | (Reach.F32_ON_SLOW_BLAS if _has_slow_blas() else Reach.NOTHING)


def _has_slow_blas() -> bool:
    """Some gains in f32 were measured only against MKL on AMD's cores, which it is not tuned for."""
    with Path("/proc/cpuinfo").open() as description:
        return bool(torch.backends.mkl.is_available()) and "AuthenticAMD" in description.read(256)


def _counts() -> Counter[tuple[str, str]]:
    return Counter(dict(zip(itertools.product(_KINDS, _OUTCOMES), torch.ops.mie_ops_private.outcomes(), strict=True)))
