"""Plain eager calls go past the dispatcher. Nothing but their speed may show it."""

import contextlib
import sys
import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support.packing import randn
from support.private import RECORDS, library

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier releases cannot hand a tensor over")
LAYERNORM = library.overload("layernorm")


@contextlib.contextmanager
def dispatched(op):
    """The calls of `op` that reach the dispatcher."""
    described, calls = op._op.described, []
    dispatch = described.dispatch
    described.dispatch = lambda *args, **kwargs: calls.append(args) or dispatch(*args, **kwargs)
    try:
        yield calls
    finally:
        described.dispatch = dispatch


def assert_same(ours, wanted):
    as_bytes = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.flatten().view(torch.uint8), (ours, wanted))
    assert type(ours) is type(wanted)
    torch.testing.assert_close(*as_bytes, rtol=0, atol=0)


@pytest.mark.parametrize("name", library.OPERATORS)
def test_every_operator_gives_what_the_dispatcher_gives(name):
    op, ours = library.overload(name), RECORDS[name].sample()
    theirs = {key: x.clone() if key in library.written(op) else x for key, x in ours.items()}
    with dispatched(op) as calls:
        results = op(**ours)
    assert not calls
    assert_same(results, op._op.described.dispatch(**theirs))
    for key in set(library.written(op)) & set(ours):
        assert_same(ours[key], theirs[key])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [[8], (8,), torch.Size([8])], ids=lambda shape: type(shape).__name__)
def test_usual_arguments_are_direct(shape, mode):
    x, weight = randn(3, 8), torch.nn.Parameter(randn(8), requires_grad=mode is not torch.enable_grad)
    with dispatched(LAYERNORM) as calls, mode():
        out = LAYERNORM(x, shape, weight, eps=1)[0]
    assert not calls and not out.requires_grad and out.is_inference() == (mode is torch.inference_mode)
    torch.testing.assert_close(out, torch.nn.functional.layer_norm(x, [8], weight.detach(), eps=1))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.as_subclass(Subclass),
        lambda x: x.requires_grad_(),
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: torch._efficientzerotensor(4, 8)[1:],
    ],
    ids=["subclass", "requires grad", "negated view", "zero tensor"],
)
def test_other_tensors_are_dispatched(change):
    x = change(torch.randn(3, 8))
    with dispatched(LAYERNORM) as calls:
        out = LAYERNORM(x, [8])[0]
    assert calls and type(out) is type(x) and out.requires_grad == x.requires_grad
    torch.testing.assert_close(out, torch.nn.functional.layer_norm(x + torch.zeros(3, 8), [8]))


class PassFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class PassOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "watcher", [PassFunctions, PassOperators, forward_ad.dual_level, lambda: torch.autocast("cpu")]
)
def test_a_watched_thread_dispatches(watcher):
    x = randn(3, 8)
    with dispatched(LAYERNORM) as calls, watcher():
        LAYERNORM(x, [8])
    assert calls


def test_a_profiler_sees_the_operator():
    x = randn(3, 8)
    with torch.autograd.profiler.profile() as profile:
        LAYERNORM(x, [8])
    assert "mie_ops::layernorm" in [event.name for event in profile.function_events]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_real_tensors_records_the_operator(pre_dispatch):
    graph = make_fx(lambda x: LAYERNORM(x, [8])[0], pre_dispatch=pre_dispatch)(randn(3, 8))
    assert LAYERNORM in [node.target for node in graph.graph.nodes]


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {}),
        (([8],), {"normalized_shape": [8]}),
        (([8],), {"epsilon": 1.0}),
        (([8], None, None, 1e-5, 0, 0), {}),
        (([1 << 70],), {}),
        (([8.0],), {}),
        (([8], 1.0), {}),
        (([8],), {"eps": None}),
        (([8],), {"eps": 10**400}),
        (([7],), {}),
    ],
)
def test_a_bad_call_gets_the_dispatchers_error(args, kwargs):
    errors = []
    for call in (LAYERNORM, LAYERNORM._op.described.dispatch):
        with pytest.raises(RuntimeError) as error:
            call(torch.ones(3, 8), *args, **kwargs)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_no_reference_is_gained_or_lost():
    x, shape, eps = randn(3, 8), [8], 0.25
    counts = [sys.getrefcount(value) for value in (x, shape, eps)]
    for _ in range(10):
        out = LAYERNORM(x, shape, eps=eps)[0]
        with pytest.raises(RuntimeError):
            LAYERNORM(x, shape, x, eps=eps)
    assert [sys.getrefcount(value) for value in (x, shape, eps)] == counts
    assert (x._use_count(), out._use_count()) == (1, 1)


def test_other_threads_run_meanwhile():
    q, go, seen = randn(1, 4, 2048, 64), threading.Event(), []
    thread, interval = threading.Thread(target=lambda: seen.append(go.wait())), sys.getswitchinterval()
    thread.start()
    # The other thread can then have the interpreter only while a call has let go of it.
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(torch.ops.mie_ops.attention(q, q, q) and seen for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
