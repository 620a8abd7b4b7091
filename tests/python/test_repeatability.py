"""The same bits on every run, at any thread count and among any batch mates, with every output written."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.call import as_tuple, assert_same_bits, dirty_memory, noting, threads
from support.forms import FORMS, MAIN_FORMS, ROW_PASSES, every_form, every_operator

# In f32, where a different order of additions shows. Each is worth many threads.
WORKLOADS = {
    "prefill": {"lengths": [(150, 420), (3, 9), (270, 270)], "heads": 4, "size": 64},
    "decode": {"lengths": [(1, 2300)], "heads": 32, "size": 64},
    "few queries": {"lengths": [(3, 1300), (1, 5), (2, 1100)], "heads": 6, "size": 80},
    "few heads": {"lengths": [(1, 2300), (2, 1500)], "heads": 8, "size": 128},
    "many keys": {"lengths": [(12, 14000)], "heads": 1, "size": 32},
}
ROW_WORKLOAD = {"lengths": [(1111, 700)] * 2, "heads": 9, "size": 129}


def workloads():
    for name, form in FORMS.items():
        if name in ROW_PASSES:
            yield pytest.param(form, ROW_WORKLOAD, id=name)
            continue
        # A causal estimate has as many queries as keys, so it does not decode.
        for label in ["prefill"] if name == "estimate-causal" else WORKLOADS:
            yield pytest.param(form, WORKLOADS[label], id=f"{name}-{label}")


@pytest.mark.parametrize(("form", "sizes"), list(workloads()))
def test_any_thread_count(form, sizes):
    call = form(dtype=torch.float32, **sizes)
    with threads(1):
        alone = call.check()
    for count in (2, 3, 16):
        with threads(count), noting(f"{count} threads"):
            assert_same_bits(call.run(), alone)


@every_form
@pytest.mark.parametrize("last", [(1, 2300), (5, 300), (70, 130)], ids=str)
def test_any_batch_mates(form, last):
    alone = form(lengths=[last], dtype=torch.float32)
    for mates in ([(2, 3)], [(0, 0), (100, 190), (7, 600)], [(1, 40)] * 20):
        batched = form(lengths=[*mates, last], dtype=torch.float32)
        with noting(f"after {mates}"):
            assert_same_bits(batched.sequence(batched.run(), len(mates)), alone.sequence(alone.run(), 0))


@every_form
def test_outputs_are_wholly_written(form):
    with dirty_memory(0x55):
        if not (torch.empty(300, dtype=torch.uint8) == 0x55).all():
            pytest.skip("this allocator cannot be made to fill new memory")
    call = form(lengths=[(0, 4), (19, 3), (5, 0), (40, 70), (7, 9)])
    with dirty_memory(0x55):
        outputs = as_tuple(call.op(**call.arguments))
    assert_same_bits(outputs, call.check())


@every_form
def test_nothing_is_left_over_from_an_earlier_call(form):
    call = form()
    first = call.run()
    larger = form(lengths=[(70, 300)] * 2, heads=7, size=33)
    larger.map(lambda x: torch.full(x.shape, torch.nan).to(x.dtype), torch.is_floating_point).run()
    assert_same_bits(call.run(), first)


@every_operator
@pytest.mark.parametrize("count", [1, 3])
def test_flushing_denormals_changes_no_bit(form, count):
    call = form(lengths=[(150, 420)], dtype=torch.float32, size=64)
    denormal = ("value", "v", "weights", "ori_kv", "weight", "bias", "shift")
    call = call.but(**{name: x * 1e-39 for name, x in call.tensors.items() if name in denormal})
    usual = call.run()
    torch.set_flush_denormal(True)
    try:
        with threads(count):
            flushed = call.run()
        assert torch.tensor(1e-39) * 1 == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(flushed, usual)


def test_concurrent_calls():
    calls = [form(lengths=[(60, 200)] * 2) for form in MAIN_FORMS.values()] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call.op(**call.arguments), calls))
    for call, result in zip(calls, results, strict=True):
        with noting(call.name):
            assert_same_bits(result, call.run())
