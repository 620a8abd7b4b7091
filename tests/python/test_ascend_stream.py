"""examples/ascend_stream, built against the installed package and run on the CANN stand-in."""

import os
import subprocess
from pathlib import Path

import pytest

import mie_ops

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*command, **variables):
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


def output_of(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def test_a_cpp_program_launches_on_its_own_stream(tmp_path):
    home = output_of("cargo", "run", "--quiet", "--locked", "--package", "cann_standin")
    cann = {"ASCEND_HOME_PATH": home, "LD_LIBRARY_PATH": f"{home}/lib64", "MIE_OPS_ASCEND_INDEXER": "stock"}
    options = [f"-DCMAKE_PREFIX_PATH={mie_ops.cmake_prefix_path}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    output_of("cmake", "-S", "examples/ascend_stream", "-B", tmp_path, *options, **cann)
    output_of("cmake", "--build", tmp_path)

    output = output_of(tmp_path / "ascend_stream", **cann)
    assert f"aclnnLightningIndexer in {home}/lib64/libopapi.so" in output
    assert "Ascend agrees with the CPU" in output

    refused = run(tmp_path / "ascend_stream", CANN_STANDIN_CHIP="Ascend910A", **cann)
    assert refused.returncode == 1 and "the chip is an Ascend 910" in refused.stderr
