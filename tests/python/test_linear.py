"""`linear` in every format. The rules that all operators share are tested on its float forms."""

import doctest
import math
from itertools import cycle, product

import pytest
import torch

import mie_ops
from references.caches import E4M3
from references.expected import Near
from references.weights import dequantise
from support.call import DTYPES, Call, assert_same_bits, noting, threads
from support.packing import randn
from support.weights import E8M0, FORMATS, WHOLE, linear, stored

FEW = {"lengths": [(5, 0)], "heads": 2}
BLOCKS = [(1, 32), (1, 64), (1, 128), (32, 32), (128, 128), (1, WHOLE), (64, WHOLE), (WHOLE, 32), (WHOLE, WHOLE)]
every_format = pytest.mark.parametrize("name", FORMATS)
either_way = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])


@pytest.mark.parametrize("name", ["linear", "experts"])
def test_the_docstrings_example(name):
    [example] = doctest.DocTestFinder().find(getattr(mie_ops, name), globs=vars(mie_ops) | {"torch": torch})
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.parametrize(
    ("weight", "scale", "values"),
    [
        (torch.tensor([0x21, 0xF8], dtype=torch.uint8), torch.tensor(128, dtype=torch.uint8), [1, 2, 0, -12]),
        (torch.tensor([0x21, -8], dtype=torch.int8), torch.tensor(2.0).to(E8M0), [1, 2, 0, -12]),
        (torch.tensor([0x21, -128], dtype=torch.int8), torch.tensor(2.0), [66, -256]),
        (torch.tensor([0x789ABF10], dtype=torch.int32), torch.tensor(1.0), [-8, -7, 7, 3, 2, 1, 0, -1]),
        (torch.tensor([0x7E, 0x81], dtype=torch.uint8).view(E4M3), torch.tensor(0.5), [224, -(2**-10)]),
    ],
    ids=["mxfp4", "mxfp4-int8", "int8", "int4", "e4m3"],
)
def test_known_bytes(weight, scale, values):
    assert mie_ops.linear(torch.eye(len(values)), weight[None], scale).flatten().tolist() == values
    assert dequantise(weight[None], scale).flatten().tolist() == values


@every_format
@either_way
def test_every_scale_dtype_and_block(name, transposed):
    """Both axes end in a short block."""
    variants = zip(product(FORMATS[name][3], BLOCKS), cycle([*DTYPES, torch.float32]), strict=False)
    for at, ((scale_dtype, block), dtype) in enumerate(variants):
        with noting(f"{scale_dtype} in blocks of {block} on {dtype}"):
            form = {"name": name, "block": block, "scale_dtype": scale_dtype, "batched": at % 2 == 1}
            linear(**FEW, dtype=dtype, size=168, width=136, transposed=transposed, **form).check()


@either_way
def test_floats_may_differ_in_dtype_and_autocast_changes_nothing(transposed):
    for dtype, name, bias in product(DTYPES, repeat=3):
        call = linear(**FEW, dtype=dtype, name=name, transposed=transposed, bias=randn(40, dtype=bias))
        expected = call.check()
        with torch.autocast("cpu"):
            assert_same_bits(call.run(), expected)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1, 1)], ids=str)
def test_one_scale_may_have_any_rank(shape):
    linear(name="e4m3", batched=True, scale=torch.full(shape, 0.01)).check()


@either_way
@pytest.mark.parametrize("name", [None, "e4m3"])
def test_any_axis_may_be_empty_and_x_may_be_one_row(name, transposed):
    for sizes in ({"size": 0}, {"width": 0}, {"heads": 0}, {"heads": 0, "batched": True}, {"lengths": []}):
        with noting(sizes):
            linear(name=name, transposed=transposed, **sizes).check()
    call = linear(name=name, transposed=transposed)
    call.but(x=call.x[0, 0]).check()


@either_way
@pytest.mark.parametrize(
    ("name", "block"),
    [
        (torch.bfloat16, None),
        ("e4m3", (128, 128)),
        ("e4m3", (32, 32)),
        ("int8", (1, WHOLE)),
        ("int4", (1, 32)),
        ("mxfp4", (1, 32)),
    ],
    ids=str,
)
def test_a_rows_bits_depend_on_that_row_and_the_weight_alone(name, block, transposed):
    call = linear([(70, 0)], torch.float32, 1, size=1192, width=136, name=name, block=block, transposed=transposed)
    with threads(1):
        [whole] = call.check()
    with threads(3):
        for rows in (slice(69, 70), slice(3, 5), slice(1, 4), slice(9, 18), slice(None)):
            with noting(rows):
                assert_same_bits(call.but(x=call.x[rows]).run(), whole[rows])
    for arrange in (
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    ):
        assert_same_bits(call.map(arrange).run(), whole)


@either_way
@pytest.mark.parametrize("block", [(1, 32), (128, 128), (1, WHOLE)], ids=str)
def test_a_nan_code_or_scale_reaches_the_outputs_that_read_it(block, transposed):
    call = linear(**FEW, size=168, width=136, name="e4m3", block=block, scale_dtype=torch.uint8, transposed=transposed)
    for poisoned in (call.poke("weight", (130, 70), math.nan), call.poke("scale", (1, 0), 255)):
        [out] = poisoned.check()
        assert out.isnan().any() and (transposed or not out.isnan().all())


@pytest.mark.parametrize(("nope", "value"), [(128, 128), (192, 256)], ids=["V3.2", "GLM-5"])
def test_mla_absorbs_views_of_kv_b_proj(nope, value):
    """GLM-5's heads straddle blocks, so its rows of scales are repeated to give blocks of 64."""
    heads, block = 4, math.gcd(nope, value)
    weight, scale = stored((heads * (nope + value), 512), "e4m3", (128, 128))
    floats = dequantise(weight, scale).view(heads, -1, 512).split([nope, value], 1)
    weights = weight.view(heads, -1, 512).split([nope, value], 1)
    scales = scale.repeat_interleave(128 // block, 0).view(heads, -1, 4).split([nope // block, value // block], 1)
    for side, (size, transposed) in enumerate([(nope, True), (512, False)]):
        call = Call("linear", x=randn(3, heads, size), weight=floats[side], transposed=transposed)
        call.check(call.but(weight=weights[side], scale=scales[side]).run())


@pytest.mark.parametrize("name", ["mxfp4", "int4"])
@pytest.mark.parametrize("block", [(1, 32), (1, 128), (1, WHOLE)], ids=str)
@pytest.mark.parametrize("rows", [1, 8])
def test_fast_precision_rounds_x_to_int8_in_groups_of_8(name, block, rows):
    call = linear([(rows, 0)], torch.float32, 1, size=424, name=name, block=block)
    [exact], step = call.expected(), call.x.unflatten(-1, (-1, 8)).abs().amax(-1).repeat_interleave(8, -1) / 127
    with mie_ops.set_precision("fast"):
        [fast] = call.run()
        with threads(3):
            assert_same_bits(call.run(), fast)
    rounding = step.double() / 2 @ dequantise(call.weight, call.scale).abs().T
    Near(exact.value, exact.slack + rounding, torch.float32).check(fast)
    assert 1e-4 < (fast - exact.value).norm() / exact.value.norm() < 1e-2


@pytest.mark.parametrize(
    "change",
    [
        {"lengths": [(9, 0)]},
        {"transposed": True},
        {"block": (1, 64)},
        {"name": "int8"},
        {"name": "e4m3"},
        {"name": None},
    ],
    ids=str,
)
def test_fast_precision_changes_no_other_call(change):
    call = linear(**{"lengths": [(2, 0)], "name": "mxfp4"} | change, dtype=torch.float32, heads=1, size=256, width=256)
    with mie_ops.set_precision("fast"):
        fast = call.run()
    assert_same_bits(fast, call.run())


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "changes", "phrases"),
    [
        ("e4m3", {"scale": None}, ["scale is missing", "float8_e4m3fn"]),
        (None, {"scale": empty(40, 1)}, ["scale is given", "bfloat16"]),
        ("mxfp4", {"scale": empty(40, 4)}, ["scale has dtype float32", "weight has dtype uint8"]),
        ("int4", {"scale": empty(40, 4, dtype=E8M0)}, ["scale has dtype float8_e8m0fnu", "weight has dtype int32"]),
        ("int8", {"scale": empty(40, 4, dtype=torch.int8)}, ["scale has dtype int8"]),
        ("e4m3", {"weight": empty(40, 128, dtype=torch.float8_e5m2)}, ["weight"]),
        ("e4m3", {"scale": empty(40)}, ["scale has shape [40]", "one element"]),
        ("e4m3", {"scale": empty(4, 4)}, ["scale has 4 rows", "power of two", "40 rows"]),
        ("e4m3", {"scale": empty(40, 3)}, ["scale has 3 columns", "power of two", "128 columns"]),
        ("e4m3", {"scale": empty(40, 8)}, ["scale has 8 columns", "blocks of 16", "at least 32"]),
        ("int8", {"scale": empty(40, 4, dtype=E8M0)}, ["last size of 128", "256 columns", "read as mxfp4"]),
        ("int4", {"x": empty(3, 16)}, ["last size of 16", "128 columns", "read as int4"]),
        ("int4", {"transposed": True}, ["x has", "128", "40", "transposed"]),
        ("int4", {"bias": empty(128)}, ["bias has shape [128]", "[40]"]),
        (None, {"weight": empty(3, 40, 128)}, ["x has", "weight", "3"]),
        (None, {"weight": empty(1, 1).expand(2**20 + 1, 128)}, ["weight", "1048577"]),
        (None, {"weight": empty(1, 1).expand(40, 2**20 + 1)}, ["weight", "1048577"]),
        (None, {"weight": empty(1, 1, 1).expand(2**16 + 1, 40, 128)}, ["weight", "65537"]),
    ],
)
def test_bad_input(name, changes, phrases):
    linear(name=name, size=128).but(**changes).refused(*phrases)


def test_too_many_rows():
    linear(x=empty(1, 24).expand(2**31, 24)).map(lambda x: x.to("meta")).refused("x has 2147483648 rows")
