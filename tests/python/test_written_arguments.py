"""Written tensors, text and optional flags, on `store_rows` of tests/rust/writer, which only the tests build."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils import cpp_extension

from mie_ops import _autograd, _fakes
from support.fields import assert_schema_fills_struct

ROOT = Path(__file__).parents[2]
WRITER = ROOT / "tests/rust/writer"
SLOTS = torch.tensor([4, -1, 0])


@pytest.fixture(scope="module")
def c_api():
    command = ["cargo", "build", "--locked", "--package", "mie-writer", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    [path] = (file for message in messages for file in message.get("filenames", []) if "libmie_writer.so" in file)
    library = ctypes.CDLL(path)
    library.mie_last_error.restype = ctypes.c_char_p
    return library


@pytest.fixture(scope="module")
def store(c_api, tmp_path_factory):
    shim, folders = tmp_path_factory.mktemp("writer") / "shim.so", [ROOT / "include", ROOT / "torch_shim/csrc"]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-o", shim]
    command += ["-DTORCH_TARGET_VERSION=0x020a000000000000", WRITER / "shim.cpp", c_api._name]
    command += [f"-I{folder}" for folder in (*folders, *cpp_extension.include_paths())]
    subprocess.run([*command, *(f"-L{folder}" for folder in cpp_extension.library_paths()), "-ltorch_cpu"], check=True)
    torch.ops.load_library(shim)
    library = torch.library.Library("mie_ops", "FRAGMENT")
    _fakes.register("store_rows", lambda _: None)
    _autograd.register(library, torch.ops.mie_ops.store_rows.default)
    yield torch.ops.mie_ops.store_rows


def stored(rows, cache):
    expected = cache.detach().clone()
    expected[[4, 0]] = rows.detach()[[0, 2]].to(cache.dtype)
    return expected


def test_the_schema_lists_the_fields(store, c_api):
    assert_schema_fills_struct(store.default._schema, (WRITER / "store_rows.h").read_text(), c_api)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:5, :4].view(5, 4),
        lambda x: x[1::2, 1::3],
        lambda x: x[2:6, 3:8].T,
        lambda x: x.view(-1)[7:27].view(5, 4),
    ],
    ids=["padded", "sliced", "transposed", "offset"],
)
def test_only_the_addressed_elements_change(store, view, dtype):
    rows, memory = torch.randn(3, 4), torch.randn(10, 12, dtype=dtype)
    expected = memory.clone()
    view(expected)[:] = stored(rows, view(memory))
    assert store(rows, view(memory), SLOTS) is None
    assert torch.equal(memory, expected)


def test_destinations_may_interleave(store):
    rows, memory = torch.randn(3, 4), torch.zeros(5, 8)
    store(rows, memory[:, ::2], SLOTS, mirror=memory[:, 1::2])
    assert torch.equal(memory, stored(rows, torch.zeros(5, 4)).repeat_interleave(2, 1))


def test_a_copy_on_write_twin_keeps_its_values(store):
    twin = torch.zeros(5, 4)
    store(torch.ones(3, 4), cache := twin._lazy_clone(), SLOTS)
    assert cache.any() and not twin.any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, lambda rows: rows),
        ({"negate": None, "order": "forward"}, lambda rows: rows),
        ({"negate": True}, lambda rows: -rows),
        ({"negate": False}, lambda rows: 2 * rows),
        ({"order": "reversed"}, lambda rows: rows.flip(1)),
    ],
)
def test_text_and_optional_flags_arrive(store, options, expected):
    rows, cache = torch.randn(3, 4), torch.zeros(5, 4)
    store(rows, cache, SLOTS, **options)
    assert torch.equal(cache, stored(expected(rows), torch.zeros(5, 4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: dict(cache=x[:1].expand(5, 4)), r"cache has strides \[0, 1\], but is written and must not overlap"),
        (lambda x: dict(cache=x.as_strided((5, 4), (3, 1))), r"cache has strides \[3, 1\]"),
        (lambda x: dict(mirror=x[5:, :1].expand(5, 4)), "mirror has strides"),
        (lambda x: dict(rows=x[4:7]), "cache overlaps rows, but is written and must have memory of its own"),
        (lambda x: dict(cache=x[::2], rows=x[1:7:2]), "cache overlaps rows"),
        (lambda x: dict(mirror=x[5:], rows=x[7:]), "mirror overlaps rows"),
        (lambda x: dict(mirror=x[:5]), "mirror overlaps cache"),
        (lambda x: dict(mirror=x[5:].to("meta")), "mirror is on device meta, but must be on cpu like rows"),
        (lambda x: dict(slots=torch.tensor([0, 1, 5])), r"slots\[2\] is 5, but cache has 5 rows"),
        (lambda x: dict(order="sideways"), "order is 'sideways', but must be forward or reversed"),
        (lambda x: dict(order="forward\0!"), r"order is 'forward\?!'"),
    ],
)
def test_a_refused_call_writes_nothing(store, change, message):
    memory = torch.zeros(10, 4)
    with pytest.raises(RuntimeError, match=f"store_rows: {message}"):
        store(**dict(rows=torch.ones(3, 4), cache=memory[:5], slots=SLOTS) | change(memory))
    assert not memory.any() and memory._version == 0


def test_c_callers_get_the_same_checks(c_api):
    class Tensor(ctypes.Structure):
        _fields_ = [(name, ctypes.c_uint64) for name in ("data", "device", "kind", "shape", "strides", "offset")]

    kept = []

    def address(x, first=0, strides=None):
        shape, strides = torch.tensor(x.shape), torch.tensor(strides or x.stride())
        kind = x.ndim | (2 if x.is_floating_point() else 0) << 32 | 8 * x.itemsize << 40 | 1 << 48
        described = Tensor(x.data_ptr(), 1, kind, shape.data_ptr(), strides.data_ptr(), first * x.itemsize)
        kept.append((x, shape, strides, described))
        return ctypes.addressof(described)

    rows, cache = torch.randn(3, 4), torch.zeros(5, 4)

    def call(size=56, order=b"forward", negate=-1):
        text = ctypes.cast(order, ctypes.c_void_p).value or 0
        backwards = address(cache, first=16, strides=(-4, 1))
        args = (ctypes.c_int64 * 7)(size, address(rows), backwards, address(SLOTS), 0, text, negate)
        status = c_api.mie_store_rows_outputs(args, None, ctypes.c_size_t(0))
        assert c_api.mie_store_rows(None, args, None, ctypes.c_size_t(0)) == status
        return status and c_api.mie_last_error().decode()

    assert call(negate=2) == "store_rows: negate is 2, but must be 0, 1 or MIE_UNSET"
    assert call(order=b"\xff") == 'store_rows: order is "\\xff", but must be UTF-8'
    assert call(order=None) == "store_rows: order is '', but must be forward or reversed"
    assert not cache.any()
    # A caller from before the last two fields gets their defaults.
    assert call(size=40, order=b"reversed", negate=1) == 0
    assert torch.equal(cache.flip(0), stored(rows, torch.zeros(5, 4)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["cache", "mirror"])
def test_a_stale_backward_raises(store, name, mode):
    weight, memory = torch.ones(4, requires_grad=True), {"cache": torch.ones(6, 4), "mirror": torch.ones(6, 4)}
    loss = (memory[name] * weight).sum()
    with mode():
        store(torch.zeros(3, 4), memory["cache"][1:], SLOTS, mirror=memory["mirror"][1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_written(store):
    with torch.inference_mode():
        rows, cache = torch.randn(3, 4), torch.zeros(5, 4)
        store(rows, cache, SLOTS)
    assert torch.equal(cache, stored(rows, torch.zeros(5, 4)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_through_a_write_is_an_error_and_not_zero(store, compiled):
    def loss(rows, memory):
        store(rows, memory[1:], SLOTS)
        return memory.sum() + rows.sum()

    rows, memory = torch.randn(3, 4, requires_grad=True), torch.zeros(6, 4)
    result = (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)(rows, memory)
    assert torch.equal(memory[1:], stored(rows, torch.zeros(5, 4)))
    with pytest.raises(RuntimeError, match=r"store_rows: .*no gradient"):
        result.backward()


def test_a_leaf_that_requires_grad_is_written_only_without_gradients(store):
    rows, cache = torch.ones(3, 4), torch.zeros(5, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        store(rows, cache, SLOTS)
    assert not cache.any()
    with torch.no_grad():
        store(rows, cache, SLOTS)
    assert cache.any()


def test_opcheck(store):
    options = dict(mirror=torch.zeros(5, 4), order="reversed", negate=True)
    torch.library.opcheck(store.default, (torch.randn(3, 4), torch.zeros(5, 4), SLOTS), options)


def test_a_compiled_write_is_in_place_and_one_graph_serves_all_sizes(store):
    def write_and_read(rows, cache, slots):
        store(rows, cache, slots)
        return cache[slots[0, None]] + 1

    compiled = torch.compile(write_and_read, fullgraph=True, dynamic=True)
    for at, size in enumerate((5000, 6000)):
        rows, memory = torch.randn(3, 4), torch.zeros(size, 6)
        cache, version = memory[:, :4], memory._version
        if at == 0:
            _, [code] = run_and_get_code(compiled, rows, cache, SLOTS)
            # The operator gets the graph's own input, and no buffer of the cache's size is made.
            assert code.count("empty_strided_cpu((") == 1 and "empty_strided_cpu((1, " in code
        with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile(profile_memory=True) as profile:
            assert torch.equal(compiled(rows, cache, SLOTS), rows[:1] + 1)
        assert max(event.cpu_memory_usage for event in profile.events()) < size
        assert torch.equal(cache, stored(rows, torch.zeros(size, 4))) and memory._version > version
