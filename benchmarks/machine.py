"""What the benchmarks run on, and the most that it can compute and read."""

import ctypes
import functools
import os
import platform
import re
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import mie_ops


def cpu_name() -> str:
    """From `lscpu`, which unlike /proc/cpuinfo also names Arm cores."""
    try:
        listing = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    except (OSError, subprocess.CalledProcessError):
        return platform.machine()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in listing.splitlines())}
    name = fields.get("Model name", platform.machine())
    # Virtual machines often hide the product's name, but not its generation.
    return f"{name} (family {fields['CPU family']}, model {fields.get('Model')})" if "CPU family" in fields else name


def describe() -> str:
    return f"{cpu_name()}, {mie_ops.cpu_isa()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


@functools.cache
def probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.c")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def read_rate() -> float:
    """Bytes a second from memory, for all PyTorch's threads together. It drifts, so measure it beside each timing."""
    stream, threads, rates = probes().stream, torch.get_num_threads(), []
    stream.argtypes, parts = (
        [ctypes.c_void_p, ctypes.c_long, ctypes.c_long],
        torch.ones(threads, (160 << 20) // threads),
    )
    with ThreadPoolExecutor(threads) as pool:
        for streams in (4, 6, 8) * 3:
            start = time.perf_counter()
            list(pool.map(stream, map(torch.Tensor.data_ptr, parts), [parts[0].nbytes] * threads, [streams] * threads))
            rates.append(parts.nbytes / (time.perf_counter() - start))
    return max(rates)


def peak_flops(loop: str = "spin") -> float:
    """The multiply-add rate of all PyTorch's threads together, measured by a loop of `peak.c`."""
    spin = probes()[loop]
    spin.argtypes, spin.restype = [ctypes.c_long], ctypes.c_double
    threads, rates = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            flops = sum(pool.map(spin, [20_000_000] * threads))
            rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def bf16_peak_flops() -> float | None:
    """The rate of the bf16 dot product, if the library uses it."""
    return peak_flops("spin_bf16") if mie_ops.cpu_isa() == "avx512bf16" else None


def kernel_figure(file: str, name: str) -> int:
    """A figure of /proc/self/status or /proc/meminfo, in bytes."""
    return int(re.findall(rf"^{name}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)[0]) * 1024


def reset_peak_memory() -> int:
    """Gives freed memory back, and makes the peak resident size (VmHWM) the present one, which it returns."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return kernel_figure("/proc/self/status", "VmRSS")
