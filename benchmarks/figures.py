"""Runs every benchmark, and writes the tables of docs/performance.md, its chart and the README's headline figures.

Each section runs in a process of its own and saves its results under build/figures, in a folder named after the machine
and the native code. A section that has finished there is not run again, unless you delete its file.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import machine
import mie_ops
import pages
from results import save
from workloads import ROWS, ggml

ROOT, PACKAGE = Path(__file__).resolve().parents[1], Path(mie_ops.__file__).parent
# The sections that are scripts of this environment. Each takes --json.
SCRIPTS = {
    "scaling": "scaling.py --seconds 0.2",
    "operators": "run.py --resume --seconds 0.3",
    "pretrained": "pretrained.py models",
    "accelerated": "accelerated.py",
    "sparsity": "pretrained.py sparse",
    "layers": "models.py",
}
SECTIONS = ["serving", *SCRIPTS, "cores"]


def native_code() -> dict[str, bytes]:
    """The installed libraries, by their names in a wheel."""
    return {str(path.relative_to(PACKAGE.parent)): path.read_bytes() for path in sorted(PACKAGE.rglob("*.so*"))}


def results_folder() -> Path:
    digest = hashlib.sha256(b"".join([machine.describe().encode(), *native_code().values()]))
    return ROOT / "build/figures" / digest.hexdigest()[:12]


def installed_wheel() -> Path:
    """vLLM's environment must get the same native code as this one has."""
    for path in ROOT.glob("dist/mie_ops-*.whl"):
        with zipfile.ZipFile(path) as wheel:
            if all(name in wheel.namelist() and wheel.read(name) == code for name, code in native_code().items()):
                return path
    raise FileNotFoundError(f"no wheel in dist has the libraries of {PACKAGE}; run `make build`")


def origin(section: str) -> dict[str, str]:
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("mie_ops", "transformers", "diffusers")]
    peer = f"ggml {ggml.version()}" if ggml.PACKAGE else "no ggml"
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    versions = ", ".join([*packages, f"Python {platform.python_version()}", *[peer] * (section == "operators")])
    return {"machine": machine.describe(), "commit": commit, "versions": versions}


def measure(section: str, path: Path) -> None:
    # Threads wait as they do by default, which the times of short calls depend on.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    if section == "cores":
        lines = []
        with subprocess.Popen(["make", "--silent", "bench-cores"], cwd=ROOT, stdout=subprocess.PIPE, text=True) as make:
            for line in make.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
        if make.returncode:
            raise subprocess.CalledProcessError(make.returncode, make.args)
        save(path, "".join(line for line in lines if line.startswith("|")))
        return
    if section == "serving":
        command = [str(ROOT / "tests/vllm/run.sh"), str(installed_wheel()), "python", "benchmarks/serving.py"]
    else:
        command = [sys.executable, *f"benchmarks/{SCRIPTS[section]}".split()]
    subprocess.run([*command, "--json", str(path)], cwd=ROOT, env=environment, check=True)


def reasons() -> dict[str, str]:
    """From the rows' definitions, so that a new reason needs no new measurement."""
    # These load transformers and diffusers, whose memory the sections need first.
    import accelerated
    import models
    import pretrained

    jobs = {job.title: job.reason for job in (*accelerated.JOBS, *pretrained.JOBS)}
    layers = {family.title: family.reason for family in models.FAMILIES.values()}
    return {row.name: row.reason for row in ROWS} | jobs | layers | pretrained.SPARSE_REASONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip", nargs="+", default=[], choices=SECTIONS, help="sections not to measure now")
    skipped, folder, here = parser.parse_args().skip, results_folder(), origin("operators")
    # A page that cannot be filled should fail before the measuring, not after it.
    pages.filled(ROOT, pages.blocks({}, {}, {}))
    print(f"{here['machine']}; {here['versions']}\nThe results go to {folder}", flush=True)

    results, origins, failed = {}, {}, []
    for number, section in enumerate(SECTIONS, 1):
        path, stamp = folder / f"{section}.json", folder / f"{section}.origin.json"
        if not (path.exists() and stamp.exists()):
            if section in skipped:
                continue
            print(f"\n[{number}/{len(SECTIONS)}] Measuring {section}", flush=True)
            stamp.unlink(missing_ok=True)
            start = time.perf_counter()
            try:
                measure(section, path)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"FAILED: {section}: {error}", file=sys.stderr)
                failed.append(section)
                continue
            save(stamp, origin(section))
            print(f"Measuring {section} took {time.perf_counter() - start:.0f} s", flush=True)
        results[section], origins[section] = json.loads(path.read_text()), json.loads(stamp.read_text())

    pages.write(ROOT, results, origins, reasons())
    print(f"\nWrote {' and '.join(pages.PAGES)} from {len(results)} of {len(SECTIONS)} sections")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}. The same command goes on from here.")


if __name__ == "__main__":
    main()
