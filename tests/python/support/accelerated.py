"""`accelerate`, with a count of the calls that it serves."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import mie_ops
from support.private import accelerate, library, pytorch

Reach = accelerate.Reach


@contextmanager
def served(everything=False, amx=False, avx512_bf16=False, slow_blas=True):
    """The same calls are served on any CPU. With `everything`, so are those that PyTorch would run faster."""
    with (
        mock.patch.object(pytorch, "has_amx", return_value=amx),
        mock.patch.object(pytorch, "has_avx512_bf16", return_value=avx512_bf16),
        mock.patch.object(accelerate, "_has_slow_blas", return_value=slow_blas),
        mock.patch.object(library, "cpu_isa", return_value="avx2"),
        mie_ops.accelerate() as handle,
    ):
        if everything:
            accelerate.set_reach(~Reach.NOTHING)
        yield (calls := SimpleNamespace(handle=handle))
    calls.count, calls.backward, calls.layers, calls.products = (
        handle.calls[kind, "served"]
        for kind in ("attention", "attention backward", "MultiheadAttention", "weight product")
    )
