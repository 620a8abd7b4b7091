"""ggml as a peer, from the libraries that `pip install llama-cpp-python` compiles for this CPU."""

import ctypes
import functools
import importlib.util
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PACKAGE = importlib.util.find_spec("llama_cpp")
TYPES = {"f32": 0, "q8_0": 8, "i32": 26, "bf16": 30, "mxfp4": 39}
SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


class Settings(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@functools.cache
def _library() -> ctypes.CDLL:
    assert PACKAGE and PACKAGE.origin
    library = ctypes.CDLL(str(Path(PACKAGE.origin).with_name("lib") / "libggml-cpu.so"))
    library.ggml_log_set(SILENCE, None)
    return library


def call(name: str, *arguments: Any) -> Any:
    """Every integer and pointer, in or out, is passed as 64 bits."""
    function = _library()[f"ggml_{name}"]
    function.restype = ctypes.c_int64
    return function(*(ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments))


def version() -> str:
    return ctypes.string_at(call("version")).decode()


def _repacking() -> int:
    """The kind of buffer in which llama.cpp rearranges weights as it loads them."""
    cpu = call("backend_cpu_reg")
    address = call("backend_reg_get_proc_address", cpu, b"ggml_backend_dev_get_extra_bufts")
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)(address)(
        call("backend_reg_dev_get", cpu, 0)
    )
    listed = itertools.takewhile(bool, (kinds[at] for at in itertools.count()))
    return next(kind for kind in listed if b"REPACK" in ctypes.string_at(call("backend_buft_name", kind)))


class Peer:
    """Owns ggml's tensors. `form` is the name of a type, and a + after it lets ggml repack the weights."""

    def __init__(self, form: str) -> None:
        self.type, self.repacks = form.rstrip("+"), form.endswith("+")
        self.backend = self._own(call("backend_cpu_init"), "backend_free")
        call("backend_cpu_set_n_threads", self.backend, torch.get_num_threads())

    def _own(self, handle: int, free: str) -> int:
        weakref.finalize(self, call, free, handle)
        return handle

    def _context(self) -> int:
        return self._own(call("init", Settings(1 << 18, None, True)), "free")

    def weights(self, matrix: Tensor, count: int = 1) -> int:
        """`count` copies of an f32 matrix, quantised by ggml."""
        (rows, columns), context = matrix.shape, self._context()
        stored = torch.empty(rows * call("row_size", TYPES[self.type], columns), dtype=torch.uint8)
        call("quantize_chunk", TYPES[self.type], matrix.data_ptr(), stored.data_ptr(), 0, rows, columns, 0)
        tensor, stored = call("new_tensor_3d", context, TYPES[self.type], columns, rows, count), stored.repeat(count)
        kind = _repacking() if self.repacks else call("backend_cpu_buffer_type")
        self._own(call("backend_alloc_ctx_tensors_from_buft", context, kind), "backend_buffer_free")
        call("backend_tensor_set", tensor, stored.data_ptr(), 0, len(stored))
        return tensor

    def graph(self, build: Callable[..., int], inputs: list[Tensor], shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """`build` takes a context and ggml's copies of the inputs, and gives a result of `shape`."""
        context, out = self._context(), torch.empty(shape)
        copies = [
            call(
                "new_tensor_4d", context, TYPES["f32" if x.is_floating_point() else "i32"], *[*x.shape[::-1], 1, 1][:4]
            )
            for x in inputs
        ]
        result, graph = build(context, *copies), call("new_graph", context)
        call("build_forward_expand", graph, result)
        self._own(call("backend_alloc_ctx_tensors", context, self.backend), "backend_buffer_free")
        for copy, x in zip(copies, inputs, strict=True):
            call("backend_tensor_set", copy, x.data_ptr(), 0, x.nbytes)

        def run() -> Tensor:
            call("backend_graph_compute", self.backend, graph)
            call("backend_tensor_get", result, out.data_ptr(), 0, out.nbytes)
            return out

        return run


def linear(form: str, x: Tensor, matrix: Tensor, copies: int) -> Callable[[], Tensor]:
    """The copies of the weight take turns."""
    peer = Peer(form)

    def product(weight: int) -> Callable[[], Tensor]:
        return peer.graph(lambda context, x: call("mul_mat", context, weight, x), [x.float()], (len(x), len(matrix)))

    turns = itertools.cycle([product(peer.weights(matrix)) for _ in range(copies)])
    return lambda: next(turns)()


def experts(
    form: str, x: Tensor, ids: list[Tensor], weights: Tensor, matrices: list[Tensor], count: int
) -> Callable[[], Tensor]:
    """`count` equal experts, for which the lists of ids take turns."""
    peer = Peer(form)
    gate_up, down = (peer.weights(matrix, count) for matrix in matrices)

    def build(context: int, x: int, ids: int) -> int:
        hidden = call("swiglu", context, call("mul_mat_id", context, gate_up, x, ids))
        return call("mul_mat_id", context, down, hidden, ids)

    shape = (*weights.shape, x.shape[1])
    turns = itertools.cycle([peer.graph(build, [x.float()[:, None], own.int()], shape) for own in ids])
    return lambda: (weights[:, None] @ next(turns)())[:, 0]
