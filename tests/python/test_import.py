"""Importing the package. This file must not import it at the top, since new processes load the file first."""

import importlib
import re
import sys
from pathlib import Path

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
    out.sum().backward()
    tokens = torch.randn(1, 1, 4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient"):
        mie_ops.laser_attention(tokens, tokens, tokens, head_num=1)[1].sum().backward()
    return out.tolist()


def test_importing_again_is_not_a_clash():
    assert in_new_process(import_twice) == [-1, 1]


def modules_imported():
    before = set(sys.modules)
    importlib.import_module("mie_ops")
    return set(sys.modules) - before


def test_importing_leaves_heavy_modules_alone():
    heavy = {"torch._dynamo", "torch.distributed.tensor", "sympy", "transformers", "diffusers", "torch_npu", "vllm"}
    assert not in_new_process(modules_imported) & heavy


def finders_added():
    before = list(sys.meta_path)
    importlib.import_module("mie_ops")
    return len(sys.meta_path) - len(before)


def test_importing_installs_no_import_hook():
    assert in_new_process(finders_added) == 0


def train_without(module, name):
    module = importlib.import_module(module)
    lost = getattr(module, name)
    delattr(module, name)
    mie_ops = importlib.import_module("mie_ops")
    if name in ("_current_level", "_are_functorch_transforms_active"):  # PyTorch's own autograd needs these
        setattr(module, name, lost)
    q, offsets = torch.ones(1, 1, 1, requires_grad=True), torch.tensor([0, 1])
    with torch.no_grad():
        out = mie_ops.hstu_attention(q, q, q, offsets, offsets, 1, 1)
    mie_ops.hstu_attention(q, q.detach(), q.detach(), offsets, offsets, 1, 1).backward()
    return out.item(), q.grad.item()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch._C", "_AutoDispatchBelowAutograd"),
        ("torch._C", "_after_ADInplaceOrView_keyset"),
        ("torch._C", "_any_requires_grad"),
        ("torch._C", "_are_functorch_transforms_active"),
        ("torch._functorch.utils", "enable_single_level_autograd_function"),
        ("torch._subclasses.fake_tensor", "unset_fake_temporarily"),
        ("torch.autograd.forward_ad", "_current_level"),
    ],
)
def test_calls_and_gradients_outlive_a_private_name(module, name):
    # SiLU and its slope at 1.
    assert in_new_process(train_without, module, name) == pytest.approx((0.7310586, 0.9276705))


def test_private_names_of_pytorch_stay_in_one_file():
    package = Path(__file__).parents[2] / "torch_shim/python/mie_ops"
    private = re.compile(r"\b(torch(\.\w+)*|forward_ad)\._(?!_)|\._(schema|op|opname|handle|forward_hooks)\b")
    assert [file.name for file in package.rglob("*.py") if private.search(file.read_text())] == ["_private.py"]
