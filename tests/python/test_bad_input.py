"""Mistakes that any tensor or string argument can have. Each operator's own file has the rest."""

import pytest
import torch

from support.call import noting
from support.forms import MAIN_FORMS, ROW_PASSES, WEIGHT_PRODUCTS, every_form, over

with_heads = over({name: form for name, form in MAIN_FORMS.items() if name not in ROW_PASSES[1:] + WEIGHT_PRODUCTS})


def arguments_of_type(operator, kind):
    arguments = getattr(torch.ops.mie_ops, operator).default._schema.arguments
    return [argument.name for argument in arguments if str(argument.type) in (kind, f"Optional[{kind}]")]


def having(kind):
    return {name: form for name, form in MAIN_FORMS.items() if arguments_of_type(name, kind)}


def each_tensor_refused(call, spoil, *phrases, but=()):
    for name, tensor in call.tensors.items():
        if name not in but:
            with noting(name):
                call.but(**{name: spoil(tensor)}).refused(name, *phrases)


@every_form
@pytest.mark.parametrize("dtype", ["complex64", "int16"])
def test_a_dtype_that_no_operator_takes(form, dtype):
    each_tensor_refused(form(), lambda x: torch.zeros(x.shape, dtype=getattr(torch, dtype)), dtype)


@every_form
def test_float64(form):
    # HSTU's mask and the router's weights may be of any floating type.
    each_tensor_refused(form(), torch.Tensor.double, "float64", but=("mask", "topk_weights"))


@every_form
def test_integers_for_floats_and_floats_for_integers(form):
    def other_kind(x):
        return torch.zeros(x.shape, dtype=torch.float32 if x.dtype in (torch.int32, torch.int64) else torch.int32)

    each_tensor_refused(form(), other_kind, "32")


@every_form
def test_mixed_float_dtypes(form):
    call = form()
    is_quantised = (
        any(x.dtype == torch.float8_e4m3fn for x in call.tensors.values()) and "query_rope" not in call.tensors
    )
    takes_any = is_quantised or call.name in ("la_preprocess", "npu_rms_norm", "npu_rotary_mul", *WEIGHT_PRODUCTS)
    for name, tensor in call.tensors.items():
        if tensor.dtype == torch.bfloat16 and name != "alibi_mask" and not takes_any:
            with noting(name):
                call.but(**{name: tensor.half()}).refused("dtype", " float16")


@every_form
def test_a_wrong_rank(form):
    call = form()
    for name, tensor in call.tensors.items():
        with noting(name):
            # Norms take any leading axes, adaln blames its modulation for them, and masks and tables broadcast.
            if name not in ("input", "self", "x"):
                call.but(**{name: tensor.expand(2, 2, 2, *tensor.shape)}).refused(name)
            if name not in ("attn_mask", "atten_mask", "alibi_mask", "r1", "r2"):
                call.but(**{name: tensor.flatten()[0]}).refused(name, "[]")


@every_form
def test_too_many_dimensions(form):
    each_tensor_refused(form(), lambda x: x[(None,) * (9 - x.dim())], "9 dimensions")


@every_form
def test_mixed_devices(form):
    each_tensor_refused(form(), lambda x: x.to("meta"), "meta", "cpu")


@every_form
def test_a_tensor_cut_short_is_refused_or_not_read_past_its_end(form):
    """Some cuts leave a valid call, such as a narrower table whose last column was unused."""
    call = form(lengths=[(19, 19), (9, 70)], dtype=torch.float32).without_nan()
    for name, tensor in call.tensors.items():
        for axis in (axis for axis, size in enumerate(tensor.shape) if size > 0):
            cut = call.but(**{name: tensor.narrow(axis, 0, tensor.shape[axis] - 1).clone()})
            with noting(f"{name} along axis {axis}"):
                try:
                    outputs = cut.run()
                except RuntimeError as error:
                    assert str(error).startswith(f"{call.name}: ") and "internal" not in str(error)
                else:
                    cut.check(outputs)


@over(having("str"))
@pytest.mark.parametrize("spelling", ["SBH", "", " BSND", "TND\0"])
def test_an_unknown_layout(form, spelling):
    call = form()
    for name in arguments_of_type(call.name, "str"):
        if spelling or not name.endswith("_format"):
            call.but(**{name: spelling}).refused(name, spelling.rstrip("\0"))


@over(having("float"))
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e39], ids=str)
def test_a_scalar_that_is_not_finite(form, value):
    call = form()
    for name in arguments_of_type(call.name, "float"):
        call.but(**{name: value}).refused(name)


@over(having("int"))
@pytest.mark.parametrize("value", [-1, -(2**62)])
def test_a_negative_integer(form, value):
    call = form()
    for name in arguments_of_type(call.name, "int"):
        if (name, value) != ("ori_win_left", -1):
            call.but(**{name: value}).refused(name, str(value))


@with_heads
def test_the_largest_head_size(form):
    call = form(lengths=[(3, 9)], heads=2, size=4096)
    call.check()
    wider = call.map(lambda x: torch.cat([x, x[..., :1]], -1), lambda x: x.shape[-1] == 4096)
    # A backward pass cannot be built at that size, since its forward has to run.
    is_backward = any(name.startswith(("softmax_", "statistics")) for name in call.tensors)
    (wider if is_backward else form(lengths=[(3, 9)], heads=2, size=4097)).refused("head size", "4097", "4096")
