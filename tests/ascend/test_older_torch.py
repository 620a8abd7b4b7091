"""One wheel, built against the newest PyTorch, works on an older one, in a process that has no CANN."""

import subprocess
import sys

import calls
import pytest
import torch

import mie_ops
from mie_ops._torch import accelerate


@pytest.mark.parametrize("name", [name for name in calls.NAMES if name != "sparse_flash_int8"])
def test_the_kernel_and_its_fake_agree(name):
    """opcheck clones each argument, and a packed cache refuses a `value` that is not `key`."""
    call = calls.build(name)
    operator = getattr(torch.ops.mie_ops, call.operator).default
    torch.library.opcheck(operator, (), call.arguments, test_utils="test_faketensor")


def attend_and_project(x):
    out = torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True)
    rows = x.detach()[0, 0, 0].bfloat16()
    return out, torch.autograd.grad(out.sum(), x), torch.nn.functional.linear(rows, rows, rows[:, 0])


def test_accelerate_serves_large_calls_and_passes_on_small_ones(monkeypatch):
    monkeypatch.setattr(accelerate, "_reach", lambda: accelerate.Reach.F32 | accelerate.Reach.SIXTEEN_BITS)
    inputs = [torch.randn(3, 1, 4, tokens, 64, requires_grad=True) for tokens in (4, 512)]
    expected = [attend_and_project(x) for x in inputs]
    with mie_ops.accelerate() as handle:
        results = [attend_and_project(x) for x in inputs]
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
    for kind in ("attention", "attention backward", "weight product"):
        assert handle.calls[kind, "served"] == handle.calls[kind, "size"] == 1
    torch.testing.assert_close(results, expected, check_stride=True)


def indexer_values(query, key, weights):
    return torch.ops.mie_ops.lightning_indexer(query, key, weights, sparse_count=8, sparse_mode=0)[1]


def plain_indexer_values(query, key, weights):
    per_head = torch.einsum("bihd,bjd->bihj", query, key[:, :, 0]).relu()
    return (per_head * weights[..., None]).sum(2, keepdim=True).topk(8).values


def test_one_compiled_graph_trains_at_every_length():
    torch.manual_seed(0)
    compiled = torch.compile(indexer_values, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in [(5, 40), (7, 90)]:
            shapes = [(2, queries, 3, 16), (2, keys, 1, 16), (2, queries, 3)]
            inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
            values, expected = compiled(*inputs), plain_indexer_values(*inputs)
            torch.testing.assert_close(values, expected)
            gradients = torch.autograd.grad(values.sum(), inputs)
            torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), inputs))


def test_torch_func_grad():
    inputs = [torch.rand(shape) for shape in [(2, 5, 3, 16), (2, 40, 1, 16), (2, 5, 3)]]
    ours, plain = (
        torch.func.grad(lambda *x, f=f: f(*x).sum())(*inputs) for f in (indexer_values, plain_indexer_values)
    )
    torch.testing.assert_close(ours, plain)


@torch.no_grad()
def test_torchscript_knows_the_operators():
    def normalised(x):
        return torch.ops.mie_ops.layernorm(x, [4])[0]

    x = torch.randn(2, 4)
    assert torch.equal(torch.jit.script(normalised)(x), normalised(x))


def test_bad_input_is_a_runtime_error():
    with pytest.raises(RuntimeError, match=r"block_table\[0\]\[0\] is 40"):
        calls.build("indexer_serving")(block_table=torch.full((2, 3), 40))


def test_importing_loads_nothing_of_ascend():
    loaded = "[name for name in sys.modules if name.startswith(('torch_npu', 'torchair'))]"
    subprocess.run([sys.executable, "-c", f"import sys, mie_ops; assert not {loaded}"], check=True)
