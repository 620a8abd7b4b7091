"""Inputs as people have them: any strides, offset and index type give the same bits as the tidy form."""

import inspect
import math
import mmap
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.call import assert_same_bits, every_dtype, noting
from support.forms import every_form, every_operator
from support.packing import JUNK


def filler(x, shape):
    """Memory that would show if it were read."""
    if x.is_floating_point():
        return torch.full(shape, math.nan).to(x.dtype)
    return torch.full(shape, JUNK if x.element_size() >= 4 else 1, dtype=x.dtype)


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def swapped_outer_axes(x):
    return x.transpose(-3, -2).contiguous().transpose(-3, -2) if x.dim() >= 3 else x


def every_other(x):
    return filler(x, [2 * size + 1 for size in x.shape])[(slice(1, None, 2),) * x.dim()].copy_(x)


def padded_rows(x):
    return filler(x, (*x.shape[:-1], x.shape[-1] + 3))[..., 1:-2].copy_(x)


def odd_offset(x):
    return filler(x, (x.numel() + 1,))[1:].view(x.shape).copy_(x)


def wild_unit_strides(x):
    """The stride of an axis of one element means nothing."""
    strides = [1 << 40 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, strides)


ARRANGEMENTS = [reversed_axes, swapped_outer_axes, every_other, padded_rows, odd_offset, wild_unit_strides]


@every_form
@every_dtype
def test_strides_and_offsets(form, dtype):
    call = form(dtype=dtype)
    tidy = call.map(lambda x: x.clone(memory_format=torch.contiguous_format)).check()
    for arrange in ARRANGEMENTS:
        with noting(arrange.__name__):
            outputs = call.map(arrange).run()
            assert all(output.is_contiguous() for output in outputs)
            assert_same_bits(outputs, tidy)


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "f32"])
def test_one_strided_input_among_tidy_ones(form, dtype):
    call = form(dtype=dtype)
    tidy = call.run()
    for name, tensor in call.tensors.items():
        for arrange in (reversed_axes, padded_rows):
            with noting(f"{name} with {arrange.__name__}"):
                assert_same_bits(call.but(**{name: arrange(tensor)}).run(), tidy)


@every_form
def test_expanded_inputs(form):
    call = form(dtype=torch.float32).without_nan()
    for name, tensor in call.tensors.items():
        for axis in range(tensor.dim() if tensor.is_floating_point() else 0):
            expanded = tensor.narrow(axis, 0, 1).expand(tensor.shape)
            with noting(f"{name} along axis {axis}"):
                assert_same_bits(call.but(**{name: expanded}).run(), call.but(**{name: expanded.contiguous()}).run())


@every_form
def test_either_index_type(form):
    call = form()
    tidy = call.run()
    other = {torch.int32: torch.int64, torch.int64: torch.int32}
    assert_same_bits(call.map(lambda x: x.to(other[x.dtype]), lambda x: x.dtype in other).run(), tidy)
    for name, tensor in call.tensors.items():
        if tensor.dtype in other:
            with noting(name):
                assert_same_bits(call.but(**{name: tensor.to(other[tensor.dtype])}).run(), tidy)


def far_apart(x, axis):
    """A copy whose last slice along `axis` lies more than 2^32 elements in. The memory between is never touched."""
    if axis >= x.dim() or x.shape[axis] < 2:
        return x
    strides = list(x.contiguous().stride())
    strides[axis] = 2**32 // (x.shape[axis] - 1) + x.numel()
    elements = strides[axis] * (x.shape[axis] - 1) + x.numel()
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        memory = mmap.mmap(-1, elements * x.element_size(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError:
        pytest.skip("this system does not overcommit memory")
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)


@every_form
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's overcommit")
def test_offsets_beyond_32_bits(form):
    call = form(lengths=[(19, 19), (5, 40)])
    for axis in range(4):
        with noting(f"axis {axis}"):
            assert_same_bits(call.map(lambda x, axis=axis: far_apart(x, axis)).run(), call.run())


@every_form
@pytest.mark.parametrize(
    "lengths",
    [[], [(0, 0)], [(0, 9)], [(9, 0)], [(0, 0), (5, 30), (0, 7), (3, 0), (8, 8), (0, 0)], [(0, 5), (3, 0), (6, 9)]],
    ids=["no sequence", "no token", "no query", "no key", "empty at the ends", "empty first"],
)
def test_empty_batches_and_sequences(form, lengths):
    form(lengths=lengths).check()
    if "spare" in inspect.signature(form).parameters:
        form(lengths=lengths, spare=0).check()


@every_form
@every_dtype
def test_inputs_are_unchanged(form, dtype):
    call = form(dtype=dtype)
    storages = [bytes(tensor.contiguous().view(torch.uint8).numpy()) for tensor in call.tensors.values()]
    call.run()
    assert [bytes(tensor.contiguous().view(torch.uint8).numpy()) for tensor in call.tensors.values()] == storages


@every_operator
def test_a_lazily_negated_input_is_resolved(form):
    call = form(dtype=torch.float32)
    name, tensor = next(iter(call.tensors.items()))
    negated = torch.complex(tensor, -tensor).conj().imag
    assert negated.is_neg()
    assert_same_bits(call.but(**{name: negated}).run(), call.run())


@every_form
@pytest.mark.parametrize("case", [str.lower, str.title])
def test_layouts_in_any_letter_case(form, case):
    call = form()
    other = call.but(**{name: case(value) for name, value in call.with_defaults().items() if isinstance(value, str)})
    assert_same_bits(other.run(), call.run())
    with FakeTensorMode() as mode:
        shapes = [x.shape for x in other.map(mode.from_tensor).run()]
    assert shapes == [x.shape for x in call.run()]
