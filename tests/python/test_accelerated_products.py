"""`accelerate`: PyTorch's products keep their results, strides, gradients and errors."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mie_ops
from support.accelerated import served
from support.process import in_new_process

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = {
    "by row": lambda x: x,
    "by column": lambda x: x.T.contiguous().T,
    "sliced": lambda x: F.pad(x, (3, 2))[:, 3:-2],
    "strided": lambda x: torch.stack([x, x], 2)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
}


def normal(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def assert_rounded_once(result, exact):
    assert_close(result.double(), exact, rtol=torch.finfo(result.dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(1, 70, 33), (67, 1, 9), (5, 300, 1), (65, 257, 31)], ids=str)
def test_factors_may_lie_any_way(dtype, sizes):
    x, weight = normal(sizes[:2], sizes[1:], dtype=dtype)
    for left, right in ((a(x), b(weight)) for a in LAYOUTS.values() for b in LAYOUTS.values()):
        with served(everything=True) as calls:
            result = left @ right
        assert calls.products == 1 and result.dtype == dtype and result.stride() == (left @ right).stride()
        assert_rounded_once(result, left.double() @ right.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (40,), (1, 40), (7, 1), (7, 40)], ids=str)
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, 1), (1, -0.3), (0, 2), (True, 1.0)])
def test_addmm_rounds_once(dtype, shape, beta, alpha):
    addend, x, weight = tensors = normal(shape, (7, 50), (50, 40), dtype=dtype)
    exact = beta * addend.double() + alpha * x.double() @ weight.double()
    places = [torch.empty(7, 40, dtype=dtype), torch.empty(7, 50, dtype=dtype)[:, :40], x.new_empty(40, 7).T]
    whole = addend.expand(7, 40).contiguous().clone()
    with served(everything=True) as calls:
        results = [torch.addmm(*tensors, beta=beta, alpha=alpha)]
        assert all(torch.addmm(*tensors, beta=beta, alpha=alpha, out=place) is place for place in places)
        assert whole.addmm_(x, weight, beta=beta, alpha=alpha) is whole
    assert calls.products == 5 and [place.stride() for place in places] == [(40, 1), (50, 1), (1, 7)]
    for result in (*results, *places, whole):
        assert_rounded_once(result, exact)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("scalars", [{}, dict(beta=0), dict(alpha=0), dict(alpha=torch.inf)], ids=str)
@pytest.mark.parametrize("layout", ["by row", "by column"])
def test_nan_and_infinity_show_where_pytorch_shows_them(dtype, special, scalars, layout):
    addend, x, weight = (x.abs() + 1 for x in normal((40,), (7, 50), (50, 40), dtype=dtype))
    addend[3] = x[2, 49] = weight[49, 39] = special
    tensors = addend, x, LAYOUTS[layout](weight)
    expected = torch.addmm(*tensors, **scalars)
    with served(everything=True):
        assert_close(torch.addmm(*tensors, **scalars), expected, equal_nan=True, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("dtype", "rows", "count"), [(torch.bfloat16, 8, 1), (torch.bfloat16, 1, 0), (torch.float32, 8, 0)]
)
def test_a_weight_mapped_from_a_file_may_be_misaligned(dtype, rows, count):
    def shifted(tensor):
        content = bytearray(1) + bytes(tensor.flatten().view(torch.uint8).tolist())
        return torch.frombuffer(content, dtype=dtype, offset=1).view(tensor.shape)

    x, weight, bias = normal((rows, 50), (40, 50), (40,), dtype=dtype)
    with served(everything=True) as calls:
        result = F.linear(x, shifted(weight), shifted(bias))
    assert calls.products == count
    assert_close(result, F.linear(x, weight, bias))


def test_a_lazily_negated_factor_keeps_its_sign():
    x, weight = normal((7, 50), (50, 40), dtype=torch.float32)
    negated = torch.complex(x, x).conj().imag
    with served(everything=True):
        assert_close(negated @ weight, -x @ weight)


def one_step(forward, dtype):
    x, *parameters = leaves = [
        t.requires_grad_() for t in normal((2, 48, 96), (128, 96), (128,), (128, 96), dtype=dtype)
    ]
    out = forward(x, *parameters)
    return out, *torch.autograd.grad(out, leaves, normal(out.shape)[0].to(out.dtype))


def block(x, up, bias, down):
    """The second weight lies as GPT-2's do. Inductor makes the residual an addend."""
    return x + (F.linear(x, up, bias).tanh() / 8) @ down


def under_autocast(*tensors):
    with torch.autocast("cpu"):
        return block(*tensors)


def assert_as_close_as_stock(ours, stock, exact):
    for mine, theirs, right in zip(ours, stock, exact, strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert (mine - right).norm() <= 1.01 * (theirs - right).norm()


@pytest.mark.parametrize(("forward", "dtype"), [(block, torch.bfloat16), (under_autocast, torch.float32)])
@pytest.mark.parametrize("compiler", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_training_is_as_close_to_f64_as_pytorchs(forward, dtype, compiler):
    forward = torch.compile(forward, fullgraph=True) if compiler else forward
    exact = one_step(lambda *tensors: block(*(x.double() for x in tensors)), dtype)
    with served() as calls:
        ours = one_step(forward, dtype)
    assert calls.products == 6
    assert_as_close_as_stock(ours, one_step(forward, dtype), exact)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@torch.no_grad()
def test_weights_that_inductor_froze(dtype):
    layer, (x,) = torch.nn.Linear(1024, 1024, dtype=dtype).eval(), normal((4, 1024), dtype=dtype)
    expected = layer(x)
    with served(), torch._inductor.config.patch(freezing=True):
        assert_close(torch.compile(layer)(x), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_dynamo_leaves_our_kernels_alone_in_a_frame_that_it_skips():
    graphs, (x, weight) = [], normal((8, 64), (64, 64))
    eager = torch.compiler.disable(lambda: torch.addmm(x, x, weight), recursive=False)
    with served() as calls, torch._dynamo.config.patch(suppress_errors=False):
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda: eager(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert calls.products == 1 and graphs == [] and "call_boxed" not in str(torch._dynamo.utils.counters)


def other_calls():
    addend, x, weight = normal((40,), (7, 50), (50, 40), dtype=torch.float32)
    return {
        "small f32": lambda: torch.addmm(addend, x, weight, beta=0.3),
        "many rows of f32": lambda: x.repeat(100, 20) @ weight.repeat(20, 20),
        "f64": lambda: torch.addmm(addend.double(), x.double(), weight.double(), alpha=0.1),
        "integers": lambda: torch.addmm(addend.long(), x.long(), weight.long(), beta=2**60 + 1),
        "integer mm": lambda: x.long() @ weight.long(),
        "conjugate mm": lambda: (x * 1j + 1).conj() @ (weight * 1j),
        "empty mm": lambda: x[:0] @ weight,
        "complex": lambda: torch.addmm(addend * 1j, (x * 1j).conj(), weight * 1j, beta=1j, alpha=2 + 1j),
        "empty sum": lambda: torch.addmm(addend.bfloat16(), x[:, :0].bfloat16(), weight[:0].bfloat16()),
        "resized": lambda: torch.mm(x.bfloat16(), weight.bfloat16(), out=torch.empty(0).bfloat16()),
        "sparse": lambda: x.to_sparse() @ weight,
    }


@pytest.mark.parametrize("name", other_calls())
def test_other_calls_go_to_pytorch(name):
    expected = other_calls()[name]()
    with served() as calls:
        assert_close(other_calls()[name](), expected, rtol=0, atol=0, check_stride=True)
    assert calls.products == 0


def wrong_calls():
    addend, x, weight = normal((40,), (7, 50), (50, 40))
    return {
        "rank": lambda: torch.mm(x[0], weight),
        "shape": lambda: F.linear(x, weight, addend),
        "dtypes": lambda: x @ weight.float(),
        "bool": lambda: torch.addmm(addend.bool(), x.bool(), weight.bool()),
        "addend's dtype": lambda: torch.addmm(addend.float(), x, weight),
        "addend's shape": lambda: torch.addmm(addend[1:], x, weight, beta=0),
        "broadcast in place": lambda: addend.addmm_(x, weight),
        "out's dtype": lambda: torch.mm(x, weight, out=torch.empty(7, 40)),
        "beta": lambda: torch.addmm(addend, x, weight, beta=1e300),
    }


@pytest.mark.parametrize("name", wrong_calls())
def test_pytorch_refuses_in_its_own_words(name, capfd):
    with pytest.raises(RuntimeError) as expected:
        wrong_calls()[name]()
    with served(everything=True), pytest.raises(RuntimeError) as raised:
        wrong_calls()[name]()
    assert (raised.type, str(raised.value), capfd.readouterr().err) == (expected.type, str(expected.value), "")


@pytest.mark.parametrize(
    ("cpu", "dtypes"),
    [({}, DTYPES), (dict(slow_blas=False), DTYPES[:2]), (dict(amx=True), []), (dict(avx512_bf16=True), [])],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_cpu_decides_which_dtypes_are_served(cpu, dtypes, dtype):
    with served(**cpu) as calls:
        F.linear(*normal((4, 1024), (1024, 1024), dtype=dtype))
    assert calls.products == (dtype in dtypes)


def test_the_handle_shows_its_own_calls_by_kind_and_reason():
    x, query = normal((64, 64), (1, 1, 4, 8))
    with served() as calls:
        for factor in (x, x, x, x[:2, :2], x[:2, :2], x.double(), x[:0, :0]):
            factor @ factor
        F.scaled_dot_product_attention(query, query, query)
        assert str(calls.handle).startswith("mie_ops.accelerate(), active")
    with served():
        x @ x
    assert str(calls.handle).splitlines() == [
        "mie_ops.accelerate(), undone",
        "  attention: 0 served, 1 declined",
        "    1 as no gain was measured at their size",
        "  weight product: 3 served, 4 declined",
        "    2 as no gain was measured at their size",
        "    1 as their dtype stays with PyTorch on this CPU",
        "    1 as we do not take their arguments",
    ]


def runs_python():
    x, called = torch.ones(2, 2), []
    sys.setprofile(lambda frame, event, _: called.append(frame) if event == "call" else None)
    F.linear(x, x), F.linear(x, x, x[0])
    sys.setprofile(None)
    return bool(called)


def multiply_while_it_comes_and_goes():
    torch.set_num_threads(1)
    assert threading.active_count() == 1 and not runs_python()
    with served():
        assert runs_python()
    assert not runs_python()
    x = torch.ones(64, 64).bfloat16()

    def multiply():
        return all((F.linear(x[:rows], x, x[0]) == 65).all() for rows in (1, 64) * 300)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(multiply) for _ in range(4)]
        while not all(future.done() for future in futures):
            with mie_ops.accelerate():
                wait(futures, 1e-4)
    assert all(future.result() for future in futures)


@pytest.mark.slow
def test_it_leaves_nothing_behind_and_may_come_and_go_under_other_threads():
    in_new_process(multiply_while_it_comes_and_goes)
