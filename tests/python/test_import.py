"""Importing the package. This file must not import it at the top, since new processes load the file first."""

import importlib
import sys

import pytest
import torch

from support.process import in_new_process


def import_after_another_package(name):
    other = torch.library.Library("mie_ops", "DEF")
    other.define(f"{name}(Tensor x) -> Tensor")
    importlib.import_module("mie_ops")


@pytest.mark.parametrize("name", ["npu_lightning_indexer", "layernorm"])
def test_a_name_clash_is_an_import_error_and_not_an_abort(name):
    with pytest.raises(ImportError, match=f"another package has already defined mie_ops::{name}"):
        in_new_process(import_after_another_package, name)


def import_twice():
    importlib.import_module("mie_ops")
    for name in [name for name in sys.modules if name.split(".")[0] == "mie_ops"]:
        del sys.modules[name]
    importlib.import_module("gc").collect()
    mie_ops = importlib.reload(importlib.import_module("mie_ops"))
    out = mie_ops.layernorm(torch.tensor([1.0, 3.0], requires_grad=True), [2], eps=0.0)[0]
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()
    return out.tolist()


def test_importing_again_is_not_a_clash():
    assert in_new_process(import_twice) == [-1, 1]


def modules_imported():
    before = set(sys.modules)
    importlib.import_module("mie_ops")
    return set(sys.modules) - before


def test_importing_leaves_heavy_modules_alone():
    assert not in_new_process(modules_imported) & {"torch._dynamo", "sympy", "transformers", "diffusers", "torch_npu"}
