"""Launches go to the right device and stream, behind the torch operations that were issued before them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import calls
import torch

from mie_ops._torch.library import c_api

ROUNDS = 20
WIDTH = 8


def stale_rounds(standin, row_mean):
    """Fills a tensor while torch_npu's queue is slowed down, and counts how often the next launch saw the old value."""
    x = torch.zeros(1, WIDTH, device="npu")
    standin.delay("aclnnInplaceFillScalar", 5000)
    stale = 0
    for value in range(1, ROUNDS + 1):
        x.fill_(value)
        stale += row_mean(x).cpu().item() != value
    return stale


def test_a_launch_follows_queued_torch_operations(standin):
    assert stale_rounds(standin, lambda x: torch.ops.mie_ops.layernorm(x, [WIDTH])[1]) == 0


def test_a_launch_follows_queued_torch_operations_on_a_side_stream(standin):
    side = torch.npu.Stream()
    with torch.npu.stream(side):
        assert stale_rounds(standin, lambda x: torch.ops.mie_ops.layernorm(x, [WIDTH])[1]) == 0
    assert {launch["stream"] for launch in standin.launches()} == {side.npu_stream}


def test_a_call_returns_while_earlier_operations_are_still_queued(standin):
    x = torch.zeros(1, WIDTH, device="npu")
    standin.reset()
    with standin.holding("aclnnInplaceFillScalar"):
        mean = torch.ops.mie_ops.layernorm(x.fill_(3), [WIDTH])[1]
        assert standin.journal()["launches"] == []
    assert mean.cpu().item() == 3


def test_memory_outlasts_a_queued_launch_whose_tensors_are_dropped(standin):
    call, gate = calls.build("indexer_untidy"), torch.zeros(1, device="npu")
    on_device = call.to("npu")
    standin.reset()
    with standin.holding("aclnnInplaceFillScalar"):
        gate.fill_(1)
        outputs = on_device()
        freed = {tensor.untyped_storage().data_ptr() for tensor in on_device.tensors().values()}
        del on_device
        reused = [torch.empty(128, device="npu").fill_(7) for _ in range(1024)]
        assert freed & {tensor.data_ptr() for tensor in reused}
        assert standin.journal()["launches"] == []
    del reused
    torch.npu.empty_cache()
    calls.assert_same(outputs, call())


def test_both_calls_have_the_streams_core_limit(in_child):
    in_child("""
        on_device, streams = calls.build("layernorm").to("npu"), {cores: torch.npu.Stream() for cores in (8, 12)}
        for cores, stream in streams.items():
            torch.npu.set_stream_limit(stream, cube_num=cores)
        for cores, stream in streams.items():
            with torch.npu.stream(stream):
                on_device()
            assert standin.launches()[-1]["cores"] == [cores, cores]
        """)


def test_a_torch_npu_without_the_queues_functions_is_refused(in_child):
    script = """
        with pytest.raises(RuntimeError, match="layernorm: this torch_npu does not export its task queue"):
            calls.build("layernorm").to("npu")()
        """
    in_child(script, renamed={"RunAclCall": "missing"})


def words(*values):
    """A struct of include/mie_ops.h, as 64-bit little-endian words. A nested array stands for a pointer to it."""
    struct = (ctypes.c_uint64 * len(values))(*[v if isinstance(v, int) else ctypes.addressof(v) for v in values])
    struct.pointees = values
    return struct


def tensor_words(tensor):
    ascend, float32 = 12, 2 | 32 << 8 | 1 << 16
    return [tensor.data_ptr(), ascend, tensor.ndim | float32 << 32, words(*tensor.shape), 0, 0]


def test_the_control_a_remembered_stream_overtakes_the_queue(standin):
    """The same operator through the C ABI, on a stream handle fetched once instead of before each launch."""
    y, mean, rstd, workspace = (torch.empty(1, size, device="npu") for size in (WIDTH, 1, 1, 4096))
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(lambda *_: workspace.data_ptr())
    stream = torch.npu.current_stream().npu_stream
    context = words(56, 0, 0, 0, stream, ctypes.cast(allocate, ctypes.c_void_p).value, 0)
    outputs = words(*tensor_words(y), *tensor_words(mean), *tensor_words(rstd))

    def row_mean(x):
        arguments = words(32, words(*tensor_words(x)), words(WIDTH), 1)
        assert c_api.mie_layernorm(context, arguments, outputs, ctypes.c_size_t(3)) == 0, c_api.mie_last_error()
        return mean

    assert row_mean(torch.full((1, WIDTH), 7.0).npu()).cpu().item() == 7
    assert stale_rounds(standin, row_mean) > 0


def test_the_launch_goes_to_the_tensors_device_and_restores_the_current_one(standin):
    call = calls.build("indexer_untidy")
    outputs = call.to("npu:1")()
    assert torch.npu.current_device() == 0
    assert outputs[0].device == torch.device("npu:1")
    calls.assert_same(outputs, call())
    assert {launch["device"] for launch in standin.launches()} == {1}


def test_threads_that_never_chose_a_device_can_launch():
    call = calls.build("sparse_window")
    on_device = call.to("npu")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: on_device(), range(8)))
    for outputs in results:
        calls.assert_same(outputs, call())


def test_temporaries_go_back_to_torchs_allocator():
    on_device = calls.build("indexer_untidy").to("npu")
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    outputs = on_device()
    assert torch.npu.max_memory_allocated() > torch.npu.memory_allocated()
    del outputs
    assert torch.npu.memory_allocated() == before
