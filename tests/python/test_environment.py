"""MIE_OPS_MAX_ISA and MIE_OPS_VERBOSE, which a process reads once."""

import os
import re
from pathlib import Path

import pytest
import torch

import mie_ops
from support.call import Call
from support.deepseek import indexer
from support.fields import C_NAMES
from support.forms import MAIN_FORMS
from support.process import in_new_process

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("isa", ["portable", "portable16"])
def test_a_cap_below_the_cpu_is_followed(isa):
    assert in_new_process(mie_ops.cpu_isa, MIE_OPS_MAX_ISA=isa) == isa


def test_a_cap_above_the_cpu_gives_its_best():
    flags = Path("/proc/cpuinfo").read_text().split()
    best_first = {"avx512_bf16": "avx512bf16", "avx512vl": "avx512", "avx2": "avx2", "asimd": "neon"}
    best = next((isa for flag, isa in best_first.items() if flag in flags), "portable")
    assert in_new_process(mie_ops.cpu_isa, MIE_OPS_MAX_ISA="avx512bf16") == best


def test_the_bf16_tile_is_the_default_on_amd_alone():
    cap = "avx512bf16" if "AuthenticAMD" in Path("/proc/cpuinfo").read_text() else "avx512"
    assert in_new_process(mie_ops.cpu_isa, MIE_OPS_MAX_ISA=cap) == in_new_process(mie_ops.cpu_isa)


@pytest.fixture
def folder(tmp_path):
    """Holds every operator's arguments, as making those of a backward pass runs its forward."""
    torch.save({name: form().arguments for name, form in MAIN_FORMS.items()}, tmp_path / "calls")
    return tmp_path


def stored_calls(folder):
    return [Call(name, **arguments) for name, arguments in torch.load(folder / "calls").items()]


def refuse_every_operator(folder):
    for call in stored_calls(folder):
        call.refused("MIE_OPS_MAX_ISA is 'sse9'", "portable", "avx2")


def test_an_unknown_instruction_set_is_an_error(folder):
    in_new_process(refuse_every_operator, folder, MIE_OPS_MAX_ISA="sse9")


def run_every_operator(folder):
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    for call in stored_calls(folder):
        call.run()
    indexer().map(lambda x: x.to(torch.device("meta"))).run()


def test_verbose_prints_a_line_for_each_kernel_run(folder):
    in_new_process(run_every_operator, folder, MIE_OPS_VERBOSE="1", MIE_OPS_MAX_ISA="portable")
    assert (folder / "stdout").read_text() == ""
    for line, (name, form) in zip((folder / "stderr").read_text().splitlines(), MAIN_FORMS.items(), strict=True):
        assert re.fullmatch(rf"mie_ops: {name} .* kernel=[\w-]+/portable time=\d+\.\d+ms", line)
        for argument, tensor in form().tensors.items():
            assert (
                f" {C_NAMES.get(argument, argument)}={str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                in line
            )


@pytest.mark.parametrize("environment", [{}, {"MIE_OPS_VERBOSE": "0"}], ids=["unset", "0"])
def test_otherwise_nothing_is_printed(folder, environment):
    in_new_process(run_every_operator, folder, **environment)
    assert (folder / "stdout").read_text() == (folder / "stderr").read_text() == ""
