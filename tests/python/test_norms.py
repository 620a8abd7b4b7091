"""`adaln`, `adaln_v2` and `layernorm`."""

import itertools

import pytest
import torch

from support.call import Call, assert_same_bits, every_dtype
from support.diffusion import adaln, layernorm
from support.packing import randn

NORMS = ["adaln", "adaln_v2", "layernorm"]
every_norm = pytest.mark.parametrize("name", NORMS)


def plain(name, x, **rest):
    """Only normalises the rows of `x`, `[B, S, H]`."""
    if name == "layernorm":
        return Call(name, input=x, normalized_shape=[x.shape[-1]], **rest)
    zeros = x.new_zeros(len(x), x.shape[-1])
    return Call(name, x=x, scale=zeros, shift=zeros, **rest)


@every_norm
def test_a_large_mean_with_a_small_spread(name):
    out = plain(name, torch.tensor([[[40000.0, 40001, 40002, 40003]]])).check()[0]
    assert out.flatten().tolist() == pytest.approx([-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-6)


@every_norm
@pytest.mark.parametrize("width", [3, 1157, 5120])
@pytest.mark.parametrize("mean", [1e3, -4e4, 1e7])
def test_large_means(name, width, mean):
    plain(name, randn(1, 5, width) + mean).check()


@every_norm
@pytest.mark.parametrize("at", [0, 1, 700, -1])
def test_an_outlier_anywhere_in_the_row(name, at):
    x = randn(1, 5, 5120)
    x[..., at] = 3e4
    plain(name, x).check()


@every_norm
@every_dtype
@pytest.mark.parametrize("value", [1234.0, 0.1, -60000.0])
def test_a_constant_row_is_exactly_zero(name, dtype, value):
    assert (plain(name, torch.full((1, 2, 1157), value, dtype=dtype)).check()[0] == 0).all()


@every_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_variance_that_overflows_f32(name, dtype):
    out = plain(name, torch.tensor([[[1e30, -1e30, 1e30, -1e30]]], dtype=dtype)).check()[0]
    assert out.flatten().tolist() == pytest.approx([1, -1, 1, -1], abs=1e-6)
    plain(name, torch.tensor([[[3e38, -3e38, 3e38], [3e38] * 3, [1, 2, 3]]], dtype=dtype)).check()
    plain(name, (randn(1, 3, 1157) * 1e25).to(dtype), weight=randn(1157), bias=randn(1157, seed=1)).check()


@every_norm
@pytest.mark.parametrize(("spread", "epsilon"), [(1e-3, 1e-6), (1.0, 0.0), (1.0, 10.0), (1e-30, 1e-5), (1e-30, 0.0)])
def test_epsilon(name, spread, epsilon):
    plain(name, randn(1, 3, 50) * spread, **{"eps" if name == "layernorm" else "epsilon": epsilon}).check()


@every_norm
@every_dtype
@pytest.mark.parametrize(
    "width", [1, 31, 32, 33, 511, 512, 513, 1023, 1024, 1025, 3072, 4097, 32767, 32768, 32769, 70001]
)
def test_widths(name, width, dtype):
    options = {"lengths": [(3, 0)] * 2, "dtype": dtype, "size": width}
    (layernorm(**options) if name == "layernorm" else adaln(name=name, **options)).check()


@every_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [24, 64, 512, 1025, 2048, 2110])
def test_rows_do_not_depend_on_their_neighbours(name, width, dtype):
    x = randn(1, 83, width)
    x[0, 17] += 300
    x[0, 18] = 7
    x[0, 31] *= 1e30
    x[0, 63] += 300
    x[0, 82] *= 1e-25
    x = x.to(dtype)
    together = plain(name, x).check()
    alone = [plain(name, row).run() for row in x.split(1, 1)]
    assert_same_bits(together, [torch.cat(rows, 1) for rows in zip(*alone, strict=True)])


@every_norm
@every_dtype
def test_weight_and_bias_are_each_optional_and_may_be_f32(name, dtype):
    call = layernorm(dtype=dtype) if name == "layernorm" else adaln(name=name, dtype=dtype)
    for kind in (dtype, torch.float32):
        for weight, bias in itertools.product([None, randn(24, dtype=kind)], [None, randn(24, dtype=kind, seed=1)]):
            call.but(weight=weight, bias=bias).check()


@every_dtype
@pytest.mark.parametrize("name", NORMS[:2])
def test_modulation_shapes_and_dtypes(name, dtype):
    call = adaln([(5, 0)] * 3, dtype, name=name)
    shapes = [(3, 24), (3, 1, 24), (3, 5, 24), (1, 24), (1, 1, 24), (1, 5, 24)]
    for scale, shift in itertools.product(shapes, shapes):
        for kind in (dtype, torch.float32):
            call.but(scale=randn(*scale, dtype=kind), shift=randn(*shift, dtype=kind, seed=1)).check()


def test_a_square_modulation_is_per_item_and_not_per_token():
    adaln([(3, 0)] * 3).but(scale=randn(3, 24).bfloat16()).check()


def test_modulation_from_chunks_as_in_diffusers():
    scale, shift = randn(4, 13, 6 * 24).chunk(6, dim=-1)[1:3]
    call = adaln(scale=scale, shift=shift)
    assert_same_bits(call.check(), call.map(torch.Tensor.contiguous).run())


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (2, 1, 2, 1, 2, 3)])
def test_adaln_ranks(leading):
    x = randn(*leading, 5, 24)
    for lead in (leading, [1] * len(leading), [*leading[:1], *[1] * len(leading[1:])]):
        Call("adaln", x=x, scale=randn(*lead, 24), shift=randn(*lead, 1, 24)).check()
        Call("adaln", x=x, scale=randn(*lead, 5, 24), shift=randn(*leading, 24)).check()


def test_a_huge_batch_of_single_tokens():
    Call("adaln", x=randn(20000, 1, 8), scale=randn(20000, 8), shift=randn(20000, 8, seed=1)).check()


def test_no_epsilon_means_the_default():
    for name in NORMS[:2]:
        call = plain(name, randn(2, 3, 24) / 300)
        assert_same_bits(call.but(epsilon=None).run(), call.but(epsilon=1e-5).check())


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_layernorm_over_several_axes(axes):
    x = randn(3, 4, 5, 7)
    shape = list(x.shape[-axes:])
    call = Call("layernorm", input=x, normalized_shape=shape, weight=randn(*shape), bias=randn(*shape, seed=1))
    for arrange in (
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ):
        assert_same_bits(call.map(arrange).run(), call.check())


def test_layernorm_of_nothing():
    assert [x.shape for x in plain("layernorm", torch.zeros(2, 0, 8)).check()] == [(2, 0, 8), (0,), (0,)]
    _, mean, rstd = plain("layernorm", torch.zeros(2, 3, 0)).check()
    assert mean.shape == (2, 3, 1) and (mean == 0).all() and rstd.isnan().all()


def test_impl_mode_has_no_effect():
    for mode in (1, 2):
        assert_same_bits(layernorm(dtype=torch.float16, impl_mode=mode).run(), layernorm(dtype=torch.float16).run())


@pytest.mark.parametrize(
    ("build", "changes", "phrases"),
    [
        (adaln, {"x": randn(24).bfloat16()}, ["x has shape [24]"]),
        (adaln, {"scale": randn(3, 24).bfloat16()}, ["scale", "[3, 24]"]),
        (adaln, {"scale": randn(4, 1).bfloat16()}, ["scale", "[4, 1]"]),
        (adaln, {"shift": randn(4, 2, 24).bfloat16()}, ["shift", "[4, 2, 24]"]),
        (adaln, {"shift": randn(4, 24)}, ["shift", "float32", "scale"]),
        (adaln, {"weight": randn(24)}, ["bias", "float32", "weight"]),
        (adaln, {"bias": randn(1, 24).bfloat16()}, ["bias", "[1, 24]"]),
        (adaln, {"epsilon": -1.0}, ["epsilon is -1"]),
        (layernorm, {"normalized_shape": []}, ["normalized_shape is []"]),
        (layernorm, {"normalized_shape": [12]}, ["normalized_shape is [12]"]),
        (layernorm, {"normalized_shape": [1, 4, 13, 24]}, ["normalized_shape is [1, 4, 13, 24]"]),
        (layernorm, {"normalized_shape": [13, 24]}, ["weight", "[24]", "[13, 24]"]),
        (layernorm, {"eps": -1.0}, ["eps is -1"]),
        (layernorm, {"impl_mode": 3}, ["impl_mode is 3"]),
        (layernorm, {"impl_mode": 2}, ["impl_mode 2", "float16"]),
    ],
)
def test_bad_arguments(build, changes, phrases):
    build().but(**changes).refused(*phrases)


def test_adaln_v2_insists_on_rank_three():
    adaln(name="adaln_v2", x=randn(4, 24).bfloat16()).refused("x has shape [4, 24]", "3 dimensions")


@pytest.mark.parametrize("name", ["adaln", "adaln_v2"])
def test_one_modulation_for_all_rows(name):
    call = adaln(name=name)
    shared = call.but(scale=call.scale[:1], shift=call.shift[:1])
    assert_same_bits(shared.but(scale=call.scale[0, 0], shift=call.shift[0, 0]).check(), shared.run())


def test_a_modulation_with_too_few_axes_must_have_one_row():
    call = adaln().but(x=torch.randn(4, 4, 4, 24).bfloat16(), shift=torch.zeros(24).bfloat16())
    call.but(scale=call.scale[0]).check()
    call.but(scale=call.scale[:, 0]).refused("scale has shape [4, 24]", "[H]")
