"""The memory that `load` takes, for a new process that has not yet imported transformers."""

import ctypes
import sys
from pathlib import Path

import torch

from mie_ops.integrations.transformers import load
from mie_ops.integrations.transformers._loading.weight import operands
from test_memory import status


def footprints(pairs):
    # They can then not be imported, and loading must not need them.
    sys.modules.update(dict.fromkeys(["accelerate", "compressed_tensors", "kernels", "peft"]))
    return [_footprint(*pair) for pair in pairs]


def _footprint(small, large):
    """The resident memory's peak and lasting growth, with the pages of mapped files, and the largest stack's bytes."""
    # The libraries' own code comes first, and what it frees must not hide any growth.
    _used(small)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    model = _used(large)
    stack = max(operands(weight)[0].nbytes for weight in model.parameters() if weight.ndim == 3)
    return status("VmHWM") - before, status("VmRSS") - before, stack


@torch.no_grad()
def _used(folder):
    model = load(folder, device_map="auto")
    model(torch.tensor([[5]]))
    # A mapped page counts once it is read.
    for weight in model.parameters():
        operands(weight)[0].view(torch.uint8).max()
    return model
