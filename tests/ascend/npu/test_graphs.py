"""Captured launches replay on new inputs."""

import calls
import pytest
import torch


def overwrite(on_device, call):
    for name, tensor in on_device.tensors().items():
        tensor.copy_(call.arguments[name])


@pytest.mark.parametrize("name", calls.ON_A2)
def test_replay_sees_changed_inputs(name, standin):
    on_device, changed = calls.build(name).to("npu"), calls.build(name, seed=1)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        outputs = on_device()
    overwrite(on_device, changed)
    standin.reset()
    graph.replay()
    assert standin.launches() == []
    calls.assert_same(outputs, changed(), changed.nan_filled)


def test_replay_sees_changed_lengths():
    call = calls.build("sparse_window")
    on_device = call.to("npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        outputs = on_device()
    for lengths, offsets in [((256, 131), (0, 1, 7)), ((17, 0), (0, 2, 2))]:
        step = call.changed(seqused_kv=calls.ints(*lengths), cu_seqlens_q=calls.ints(*offsets))
        overwrite(on_device, step)
        graph.replay()
        calls.assert_same(outputs, step())


@pytest.mark.parametrize("name", calls.ONE_PER_OPERATOR)
def test_npugraph_ex_replays(name, standin):
    torch._dynamo.reset()
    first, second = calls.build(name), calls.build(name, seed=1)
    operator = getattr(torch.ops.mie_ops, first.operator)

    @torch.compile(backend="npugraph_ex", fullgraph=True, dynamic=False)
    def compiled(arguments):
        result = operator(**arguments)
        return result if isinstance(result, tuple) else (result,)

    calls.assert_same(compiled(first.to("npu").arguments), first(), first.nan_filled)
    arguments = second.to("npu").arguments
    standin.reset()
    calls.assert_same(compiled(arguments), second(), second.nan_filled)
    assert "aclmdlRIExecuteAsync" in standin.journal()["calls"]
