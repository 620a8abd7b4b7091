"""`accelerate`, with a count of the calls that it serves."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import mie_ops
from support.private import accelerate, library, pytorch

Reach, set_reach = accelerate.Reach, accelerate.set_reach


@contextmanager
def served(amx=False, everything=False):
    """The same calls are served on any CPU. With `everything`, so are those that PyTorch would run faster."""
    calls, before = SimpleNamespace(), set_reach(Reach.NOTHING)
    with (
        mock.patch.object(pytorch, "has_amx", return_value=amx),
        mock.patch.object(library, "cpu_isa", return_value="avx2"),
        mie_ops.accelerate(),
    ):
        if everything:
            set_reach(Reach.SLOWER_CALLS_TOO)
        yield calls
        calls.count = set_reach(Reach.EVERY_FLOAT) - before
