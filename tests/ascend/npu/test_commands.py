"""The two commands that a device's owner runs first."""

import subprocess
import sys

from mie_ops import _selftest
from mie_ops._library import OPERATORS


def run(*arguments):
    result = subprocess.run([sys.executable, "-m", "mie_ops", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def row(output, operator):
    (line,) = [line for line in output.splitlines() if line.startswith(f"{operator} ")]
    return line


def test_info_names_the_file_behind_each_operator():
    output = run("info")
    assert "NPU tensors: ready" in output
    assert all("yes: " in row(output, operator) for operator in OPERATORS)
    assert "lib64/libopapi.so" in row(output, "lightning_indexer")
    assert "aie_ascendc/op_api/lib/libcust_opapi.so" in row(output, "la")


def test_the_selftest_passes():
    assert f"{len(OPERATORS)} ok, 0 failed, 0 skipped" in run("selftest", "--device", "npu")


def test_the_selftest_reports_a_failing_kernel(standin, capsys):
    standin.fail("aclnnHstuJaggedForward", 561003)
    assert _selftest.run("npu") == 1
    output = capsys.readouterr().out
    assert "FAILED" in row(output, "hstu_attention")
    assert f"{len(OPERATORS) - 1} ok, 1 failed" in output
