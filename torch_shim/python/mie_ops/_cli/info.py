"""What is installed, and which operators can run on Ascend."""

import ctypes
import importlib.metadata
import os
import platform
from typing import NamedTuple

import torch

from mie_ops._torch import library

_CPU, _ASCEND = 1, 12
_SETTINGS = ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH", "TASK_QUEUE_ENABLE")


class Support(NamedTuple):
    available: bool
    detail: str
    """How it would run, or why it cannot."""


def _ask(function: str, subject: str, *arguments: object) -> Support:
    detail = ctypes.c_char_p()
    if getattr(library.c_api, function)(*arguments, ctypes.byref(detail)) == 0:
        return Support(True, (detail.value or b"").decode())
    return Support(False, library.c_api.mie_last_error().decode().removeprefix(f"{subject}: "))


def backend_support(device_type: int = _ASCEND) -> Support:
    return _ask("mie_backend_support", "mie_backend_support", device_type)


def operator_support(name: str) -> Support:
    return _ask("mie_operator_support", name, name.encode(), _ASCEND)


def start_npu() -> str | None:
    """Initialises torch_npu, and with it ACL, which then knows the chip. Gives the reason if that fails."""
    try:
        import torch_npu

        if not torch_npu.npu.is_available():
            return "torch_npu finds no NPU"
        torch_npu.npu.init()
    except Exception as error:  # Without CANN, torch_npu fails in many ways.
        return f"torch_npu cannot be used: {error}"
    return None


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def versions() -> str:
    cpu = backend_support(_CPU)
    return table(
        [
            ("mie_ops", f"{library.version()} (C ABI {library.c_api.mie_abi_version()})"),
            ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
            ("PyTorch", torch.__version__),
            ("torch_npu", _version("torch_npu")),
            ("CPU", f"{cpu.detail}, {torch.get_num_threads()} threads" if cpu.available else cpu.detail),
        ]
    )


def settings() -> str:
    return "\n".join(f"{name}: {os.environ.get(name, 'not set')}" for name in _SETTINGS)


def report() -> str:
    obstacle = start_npu()
    ascend = backend_support()
    lines = [*ascend.detail.splitlines(), *settings().splitlines(), f"NPU tensors: {obstacle or 'ready'}"]
    on_cpu = "yes" if backend_support(_CPU).available else "no"
    rows: list[tuple[str, ...]] = [("operator", "CPU", "Ascend")]
    for name in library.OPERATORS:
        available, detail = operator_support(name) if ascend.available else (False, "CANN is not usable")
        rows.append((name, on_cpu, f"{'yes' if available else 'no'}: {detail}"))
    return "\n\n".join([versions(), "\n  ".join(["Ascend", *lines]), table(rows)])
