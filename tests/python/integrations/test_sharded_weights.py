"""The weight products on DTensors, over two ranks."""

from itertools import product

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from support.call import as_tuple, assert_same_bits, noting
from support.ranks import shard, two_ranks
from support.weights import FORMATS, WHOLE, experts, linear

pytestmark = pytest.mark.slow
F32 = {"lengths": [(5, 0)], "dtype": torch.float32}


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    yield from two_ranks(tmp_path_factory.mktemp("gloo"))


def sharded(call, mesh, **axes):
    return call.but(**{name: shard(call.tensors[name], mesh, Shard(axis)) for name, axis in axes.items()})


def check(call, spread, placement, is_quiet=True):
    """Sums over ranks are held to float64, and all else to the bits of one process."""
    with CommDebugMode() as traffic:
        outputs = as_tuple(spread.op(**spread.arguments))
    assert {output.placements for output in outputs} == {(placement,)}
    assert (traffic.get_total_counts() == 0) == is_quiet
    wholes = call.check([output.full_tensor() for output in outputs])
    if not placement.is_partial():
        assert_same_bits(wholes, call.run())


def check_linear(mesh, name, transposed):
    for block, batched in product([(1, 32), (64, 64), (1, WHOLE), (WHOLE, WHOLE)] if name else [None], [False, True]):
        call = linear(
            **F32, heads=3, size=128, width=256, name=name, block=block, batched=batched, transposed=transposed
        )
        by_weight = [Shard(1)] * batched + ([Partial(), Shard(2)] if transposed else [Shard(2), Partial()])
        with noting(f"blocks of {block}, batched: {batched}"):
            for axis, placement in enumerate([Shard(0), Shard(1), Partial()]):
                check(call, sharded(call, mesh, x=axis), placement)
            for axis, placement in enumerate(by_weight):
                check(call, sharded(call, mesh, weight=axis), placement)
                # The weight decides, and the others move.
                others = {key: 0 for key in call.tensors if key != "weight"}
                check(call, sharded(call, mesh, weight=axis, **others), placement, is_quiet=False)


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_linear_stays_sharded_by_tokens_matrices_outputs_and_terms(on_both_ranks, name, transposed):
    on_both_ranks(check_linear, name, transposed)


def check_awkward_shards(mesh):
    # A format, its block, the weight's shape in values, the sharded axis, and whether that stays so.
    for name, block, (rows, columns), axis, is_kept in (
        ("e4m3", (128, 128), (576, 64), 0, False),  # five blocks
        ("e4m3", (128, 128), (448, 64), 0, False),  # four, of which the last is short
        ("e4m3", (128, 128), (8, 192), 1, False),  # two, and likewise
        ("mxfp4-e2m1", (1, 32), (8, 96), 1, False),
        ("mxfp4", (1, 32), (8, 112), 1, False),
        ("int4", (1, WHOLE), (8, 24), 1, False),  # three words
        ("int4", (1, WHOLE), (8, 16), 1, True),
        ("int8", (1, WHOLE), (7, 9), 0, True),  # uneven shards
        ("int8", (1, WHOLE), (7, 9), 1, True),
    ):
        for transposed in (False, True):
            size, width = (rows, columns) if transposed else (columns, rows)
            call = linear(**F32, size=size, width=width, name=name, block=block, transposed=transposed)
            placement = Shard(2) if axis == transposed else Partial()
            with noting(f"{name} {rows} x {columns} along axis {axis}, transposed: {transposed}"):
                spread = sharded(call, mesh, weight=axis)
                check(call, spread, placement if is_kept else Replicate(), is_kept)


def check_experts(mesh):
    for name, backward in product([None, "e4m3", "mxfp4"], [False, True]):
        call = experts(**F32, name=name, backward=backward)
        check(call, sharded(call, mesh, x=0), Shard(0))
        check(call, sharded(call, mesh, gate_up=0, down=0), Partial())
        check(call, sharded(call, mesh, x=0, gate_up=0, down_bias=1), Partial(), is_quiet=False)
        check(call, sharded(call, mesh, gate_up=1), Replicate(), is_quiet=False)
        for bad in (4, -2):
            sharded(call.poke("topk_ids", (3, 1), bad), mesh, down=0).refused(f"topk_ids[3][1] is {bad}")
    call = experts(**F32, heads=3)
    check(call, sharded(call, mesh, gate_up=0), Replicate(), is_quiet=False)


def check_grids(mesh):
    call = linear(**F32, size=128, width=64, name="int4")
    for shape, axes in product([(1, 2), (2, 1)], [(0, 1), (1, 0), (1, 1)]):
        weight = shard(call.weight, init_device_mesh("cpu", shape), *map(Shard, axes))
        out = call.op(**call.but(weight=weight).arguments)
        assert out.placements == tuple(Partial() if axis else Shard(2) for axis in axes)
        call.check([out.full_tensor()])


def gradients(call, names):
    inputs = {name: call.tensors[name].detach().requires_grad_() for name in names}
    out = call.op(**call.but(**inputs).arguments)
    found = torch.autograd.grad(out.sin().sum(), list(inputs.values()))
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in found]


def check_gradients(mesh):
    calls = [(experts(**F32, name="e4m3"), ["x", "topk_weights"], [("x", 0), ("gate_up", 0)])]
    for name, batched, transposed in product([None, "mxfp4"], [False, True], [False, True]):
        call = linear(**F32, size=64, width=128, name=name, batched=batched, transposed=transposed)
        axes = [(key, axis) for key in ("x", "weight") for axis in range(call.tensors[key].ndim)]
        calls.append((call, ["x", "bias"] if name else ["x", "weight", "bias"], axes))
    calls.append((linear([(6, 0)], torch.float32), ["x", "weight", "bias"], [("x", 0)]))  # even shards
    for call, names, axes in calls:
        replicas = {name: shard(call.tensors[name], mesh, Replicate()) for name in names}
        for key, axis in axes:
            spread = call.but(**replicas | {key: shard(call.tensors[key], mesh, Shard(axis))})
            with noting(f"{call.name} with {key} of {call.tensors[key].shape} along axis {axis}"):
                assert_close(gradients(spread, names), gradients(call, names))

    for call, name in ((sharded(linear(), mesh, weight=0), "bias"), (sharded(experts(), mesh, down=0), "x")):
        with pytest.raises(RuntimeError, match=f"{name} is a plain tensor"):
            gradients(call, [name])


def check_compiled(mesh):
    for call, name in ((linear(**F32, size=64, name="mxfp4", transposed=True), "weight"), (experts(**F32), "down")):
        compiled = torch.compile(lambda op, arguments: op(**arguments), fullgraph=True, backend="aot_eager")
        call.check([compiled(call.op, sharded(call, mesh, **{name: 0}).arguments).full_tensor()])


@pytest.mark.parametrize("check", [check_awkward_shards, check_experts, check_grids, check_gradients, check_compiled])
def test_on_two_ranks(on_both_ranks, check):
    on_both_ranks(check)
