"""The two commands that a device's owner runs first."""

import subprocess
import sys

from mie_ops._torch import library

# The stand-in is an A2, which has no compressor, and the others are for the CPU.
SKIPPED = ("compressor", "attention", "attention_backward", "sparse_flash_mla_grad", "experts_backward")
SKIPPED += ("hyper_connection",)
OPERATORS = [name for name in library.OPERATORS if name not in SKIPPED]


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


def test_the_selftest_passes_and_says_what_it_ran_on():
    output = run("selftest", "--device", "npu")
    assert f"{len(OPERATORS)} ok, 0 failed, {len(SKIPPED)} skipped" in output
    assert (row(output, "chip:"), row(output, "TASK_QUEUE_ENABLE:")[-1]) == ("chip: Ascend910B3 (Ascend A2)", "0")
    assert "runtime 0.0.standin" in row(output, "CANN:")
    assert row(output, "small operator: aclnnCast").endswith("lib64/libopapi.so")
    assert all(row(output, operator).endswith("opapi.so") for operator in OPERATORS)


def test_the_selftest_reports_a_failing_kernel_with_its_file_and_goes_on(in_child):
    output = in_child("""
        import sys
        from mie_ops import __main__
        standin.fail("aclnnSparseFlashAttention", 561003)
        sys.argv = ["mie_ops", "selftest"]
        assert __main__.main() == 1
        """)
    for fact in ("FAILED", "EZ561003", "lib64/libopapi.so"):
        assert fact in row(output, "npu_sparse_flash_attention")
    assert f"{len(OPERATORS) - 1} ok, 1 failed" in output
