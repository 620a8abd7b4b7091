"""`accelerate`, with a record of the calls that it serves."""

from contextlib import contextmanager
from unittest import mock

import torch

import mie_ops


@contextmanager
def served(amx=False, everything=False):
    """The same calls are served on any CPU. With `everything`, so are those that PyTorch would run faster."""
    packet, policy = torch.ops.mie_ops.attention, mie_ops._accelerate._is_faster
    with (
        mock.patch("mie_ops._private.has_amx", return_value=amx),
        mock.patch("mie_ops._library.cpu_isa", return_value="avx2"),
        mock.patch("mie_ops._accelerate._is_faster", lambda *inputs: everything or policy(*inputs)),
        mock.patch.object(packet, "default", wraps=packet.default) as calls,
        mie_ops.accelerate(),
    ):
        yield calls
