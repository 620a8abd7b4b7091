"""Compares every operator on a device with the CPU, and prints a table to send us."""

import math
import re
import sys
from collections import Counter

import torch

from mie_ops._cli import info
from mie_ops._ops import RECORDS
from mie_ops._ops.parts.samples import Arguments
from mie_ops._torch import library

TOLERANCE = 2**-6
"""Of an output's largest value. The vendors' kernels keep 16-bit intermediates, and are held to this themselves."""

# The library's wording for a call that is outside what the chosen indexer package offers.
_NOT_OFFERED = "but the mindie indexer"


def _call(name: str, arguments: Arguments) -> list[torch.Tensor]:
    """The outputs, and then the written arguments."""
    op = library.overload(name)
    result = op(**arguments)
    outputs = result if isinstance(result, tuple) else () if result is None else (result,)
    return [x.cpu() for x in (*outputs, *(arguments[key] for key in library.written(op) if key in arguments))]


def _converted(arguments: Arguments, device: str, widen: bool = False) -> Arguments:
    """A tensor that serves as two arguments still does afterwards."""
    tensors = {id(value): value for value in arguments.values() if isinstance(value, torch.Tensor)}
    moved = {
        key: (t.float() if widen and t.is_floating_point() else t).to(device, copy=True) for key, t in tensors.items()
    }
    return {name: moved.get(id(value), value) for name, value in arguments.items()}


def difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error as a share of the largest expected value. Integers must be equal, and so must infinities."""
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.double(), expected.double()
    errors = torch.where(actual == expected, 0, (actual - expected).abs().nan_to_num(math.inf, math.inf))
    if not errors.any():
        return 0.0
    return (errors.max() / expected.nan_to_num(0, 0, 0).abs().max()).item()


def _selection_difference(arguments: Arguments, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """No vendor promises an order among equal scores, so the indexer's picks are compared by their scores."""
    capacity = arguments["key"].shape[:-2].numel()
    every_key = {"sparse_count": capacity, "layout_key": "PA_BSND" if "block_table" in arguments else "BSND"}
    ranked, scores = _call("lightning_indexer", _converted(arguments, "cpu", widen=True) | every_key)
    if actual.shape != expected.shape or actual.min() < -1 or actual.max() >= capacity:
        return math.inf
    # Column 0 stands for the filler -1. A key that the query may not see keeps NaN.
    by_key = torch.full((*ranked.shape[:-1], capacity + 1), math.nan).scatter(-1, ranked.long() + 1, scores)
    by_key[..., 0] = -math.inf
    ordered = actual.sort().values
    if ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
        return math.inf
    return difference(by_key.gather(-1, actual.long() + 1), by_key.gather(-1, expected.long() + 1))


def compare(name: str, device: str) -> float:
    """The largest difference over the operator's outputs. The CPU itself is compared with its float32 path."""
    torch.manual_seed(0)
    record, on_cpu = RECORDS[name], device == "cpu"
    arguments = record.sample()
    expected = _call(name, _converted(arguments, "cpu", widen=on_cpu))
    actual = _call(name, _converted(arguments, device))
    for position in () if on_cpu else record.nan_filled:
        actual[position] = actual[position].isnan()
        expected[position] = torch.ones_like(expected[position], dtype=torch.bool)
    differences = [difference(got, wanted) for got, wanted in zip(actual, expected, strict=True)]
    if name.endswith("lightning_indexer"):
        differences[0] = _selection_difference(arguments, actual[0], expected[0])
    return max(differences)


def _check(name: str, device: str) -> tuple[str, str, str]:
    """The verdict, the difference and a remark."""
    available, remark = (True, library.cpu_isa()) if device == "cpu" else info.operator_support(name)
    if not available:
        return "skipped", "", remark
    try:
        error = compare(name, device)
    except RuntimeError as failure:
        message = " ".join(str(failure).split()).removeprefix(f"{name}: ")
        return "skipped" if _NOT_OFFERED in message else "FAILED", "", f"{message} [{remark}]"
    return "ok" if error <= TOLERANCE else "FAILED", f"{error:.1e}", remark


def _obstacle(device: str) -> str | None:
    if device == "cpu":
        return None
    if not re.fullmatch(r"npu(:\d+)?", device):
        return "the device must be npu, npu:N or cpu"
    if obstacle := info.start_npu():
        return obstacle
    count = torch.get_device_module("npu").device_count()
    if int(device.partition(":")[2] or 0) >= count:
        return f"there are {count} NPUs"
    available, reason = info.backend_support()
    return None if available else reason


def run(device: str) -> int:
    """Gives the exit status: 0 if all that ran agrees, 1 if something does not, and 2 if nothing could run."""
    if obstacle := _obstacle(device):
        print(f"selftest cannot run on {device}: {obstacle}", file=sys.stderr)
        return 2
    print(info.versions(), end="\n\n")
    if device != "cpu":
        print(info.backend_support().detail, info.settings(), sep="\n", end="\n\n")
    reference = "its own float32 path" if device == "cpu" else "the CPU"
    print(f"{device} against {reference}; the limit is {TOLERANCE:.1e} of each output's largest value\n")

    line = f"{{:{max(map(len, library.OPERATORS))}}}  {{:7}}  {{:10}}  {{}}".format
    print(line("operator", "result", "difference", "kernel or reason"))
    verdicts: Counter[str] = Counter()
    for name in library.OPERATORS:
        verdict, *rest = _check(name, device)
        verdicts[verdict] += 1
        # Row by row, so that a kernel which takes the process down is the one after the last row.
        print(line(name, verdict, *rest), flush=True)
    print(f"\n{verdicts['ok']} ok, {verdicts['FAILED']} failed, {verdicts['skipped']} skipped")
    return 1 if verdicts["FAILED"] else 0 if verdicts["ok"] else 2
