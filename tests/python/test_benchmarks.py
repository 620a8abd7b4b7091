"""The benchmark's plumbing. Nothing here is timed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mie_ops._torch.library import OPERATORS

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_operator_has_a_row():
    listed = python("-c", "from workloads import ROWS; print(*(row.operator for row in ROWS))", folder=BENCHMARKS)
    assert set(listed.split()) == set(OPERATORS)


def test_check_runs_the_chosen_rows_and_writes_nothing(tmp_path):
    output = python(BENCHMARKS / "run.py", "--check", "indexer-8k", "hstu", folder=tmp_path)
    assert re.findall(r"(\S+) agrees", output) == ["indexer-8k", "hstu-forward", "hstu-backward", "hstu-short"]
    assert list(tmp_path.iterdir()) == []


def test_each_product_counts_against_the_peak_of_its_own_unit():
    code = "from results import Report; print(*(Report('', 2, [], peak).least_time(16, 0.25) for peak in (None, 4)))"
    assert python("-c", code, folder=BENCHMARKS).split() == ["8.0", "7.0"]


def test_saved_results_are_redrawn(tmp_path):
    row = {"name": "laser", "operator": "la", "shape": "small", "ours": 0.002, "limit": 0.0015, "limit_kind": "FMA"}
    report = {"machine": "Some CPU", "peak_flops": 1e11, "results": [row | {"peers": {"slow": 0.009, "fast": 0.005}}]}
    (tmp_path / "saved.json").write_text(json.dumps(report))

    table = python(BENCHMARKS / "run.py", "--redraw", "--json", "saved.json", "--chart", "out.svg", folder=tmp_path)
    cells = [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]
    assert cells == ["laser", "small", "2.00", "fast", "5.00", "2.5x", "75% of FMA"]
    assert table.startswith("Some CPU; f32 FMA peak 100 GFLOP/s")
    assert {"Dense attention", "2.5x"} <= set(re.findall(r">([^<>]+)</text>", (tmp_path / "out.svg").read_text()))


def test_a_resumed_run_keeps_its_rows_and_refuses_another_machines(tmp_path):
    here = python("-c", "import machine; print(machine.describe())", folder=BENCHMARKS).strip()
    row = {"name": "estimate", "operator": "la", "shape": "kept", "ours": 1, "limit": 1, "limit_kind": "FMA"}
    report = {"machine": here, "peak_flops": 1e11, "results": [row | {"peers": {"eager": 2}}]}
    command = BENCHMARKS / "run.py", "--resume", "--json", "saved.json", "estimate"
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert "| kept " in python(*command, folder=tmp_path)

    (tmp_path / "saved.json").write_text(json.dumps(report | {"machine": "Another CPU"}))
    with pytest.raises(AssertionError, match="comes from Another CPU"):
        python(*command, folder=tmp_path)
