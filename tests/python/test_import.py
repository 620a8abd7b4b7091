"""Importing the package. This file must not import it at the top, since new processes load the file first."""

import contextlib
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.process import in_new_process

pytestmark = pytest.mark.slow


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


def use_dtensors():
    mie_ops = importlib.import_module("mie_ops")
    assert mie_ops.integrations.transformers.apply and mie_ops.integrations.diffusers.apply
    assert mie_ops.distributed.indexer_prefill
    assert not {"transformers", "diffusers", "torch.distributed.tensor"} & set(sys.modules)
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    x = distribute_tensor(torch.randn(4, 8), torch.distributed.init_device_mesh("cpu", (1,)), [Shard(0)])
    assert mie_ops.layernorm(x, [8])[0].placements == (Shard(0),)
    torch.distributed.destroy_process_group()


def test_the_subpackages_leave_them_alone_too_yet_dtensor_gets_its_rules():
    in_new_process(use_dtensors, GLOO_SOCKET_IFNAME="lo")


def silu(mie_ops, x):
    one, offsets = torch.ones(1, 1, 1), torch.tensor([0, 1])
    return mie_ops.hstu_attention(x, one, one, offsets, offsets, 1, 1).sum()


def train(mie_ops):
    x = torch.ones(1, 1, 1, requires_grad=True)
    with torch.no_grad():
        out = silu(mie_ops, x)
    silu(mie_ops, x).backward()
    assert (out.item(), x.grad.item()) == pytest.approx((0.7310586, 0.9276705))


def transform(mie_ops):
    assert torch.func.grad(lambda x: silu(mie_ops, x))(torch.ones(1, 1, 1)).item() == pytest.approx(0.9276705)


def write(mie_ops):
    with torch.autocast("cpu"):  # so that the call reaches the dispatcher
        mie_ops.norm_rope_cache(torch.ones(1, 1, 2), cache := torch.zeros(1, 1, 2))
    assert cache.all() and cache._version == 1


def word_a_traced_error(mie_ops):
    with FakeTensorMode(), pytest.raises(RuntimeError, match="sparse_size is 0"):
        mie_ops.sparse_block_estimate(x := torch.empty(1, 1, 16, 4), x, sparse_size=0)


def accelerate(mie_ops):
    x = torch.ones(1, 4, 256, 64)
    with mie_ops.accelerate():
        torch.testing.assert_close(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


def use_without(module, name, feature, is_lost):
    module = importlib.import_module(module)
    lost = getattr(module, name)
    delattr(module, name)
    mie_ops = importlib.import_module("mie_ops")
    if name in ("_current_level", "_are_functorch_transforms_active"):  # PyTorch's own autograd needs these
        setattr(module, name, lost)
    with pytest.raises((AttributeError, ImportError), match=name) if is_lost else contextlib.nullcontext():
        feature(mie_ops)
    train(mie_ops)


@pytest.mark.parametrize(
    ("module", "name", "feature", "is_lost"),
    [
        ("torch._C", "_after_ADInplaceOrView_keyset", write, True),
        ("torch._C", "_any_requires_grad", train, False),
        ("torch._C", "_is_any_autocast_enabled", train, False),
        ("torch._C", "_are_functorch_transforms_active", transform, False),
        ("torch._C", "_dispatch_tls_set_dispatch_key_excluded", train, False),
        ("torch._functorch.utils", "enable_single_level_autograd_function", transform, True),
        ("torch._subclasses.fake_tensor", "unset_fake_temporarily", word_a_traced_error, True),
        ("torch.autograd.forward_ad", "_current_level", train, False),
        ("torch.cpu", "_is_amx_tile_supported", accelerate, False),
        ("torch.cpu", "_is_avx512_bf16_supported", accelerate, False),
    ],
)
def test_a_private_name_takes_at_most_its_own_feature_with_it(module, name, feature, is_lost):
    in_new_process(use_without, module, name, feature, is_lost)


def test_private_names_of_pytorch_stay_in_one_file():
    package = Path(__file__).parents[2] / "torch_shim/python/mie_ops"
    private = re.compile(r"\b(torch(\.\w+)*|forward_ad)\._(?!_)|\._(schema|op|opname|handle|forward_hooks)\b")
    assert [file.name for file in package.rglob("*.py") if private.search(file.read_text())] == ["private.py"]
