"""`norm_rope_cache`, and its first two stages as operators of their own."""

import math

import pytest
import torch

from references.caches import E4M3, E8M0, ROW_BYTES
from support.caches import cache_write, rms_norm, rotary
from support.call import assert_same_bits, every_dtype, noting, threads
from support.packing import generator, randn

MODES = ["half", "interleave", "interleave-half"]
every_stored = pytest.mark.parametrize("stored", [torch.int8, E4M3], ids=["int8", "e4m3"])


@pytest.mark.parametrize("name", ROW_BYTES)
@pytest.mark.parametrize("padding", [0, 12])
def test_every_format_has_the_references_bytes_and_no_others_change(name, padding):
    for stored in (torch.int8, E4M3):
        call = cache_write(name=name, stored=stored, padding=padding, turning=64, norm=128, min_amax=1e-4)
        call.check()
        call.but(round_scale=True, rotary_mode="interleave-half", cache_format=name.upper()).check()
    if name not in ("index_fp8", "v4_fp8"):
        cache_write(name=name, stored=E4M3, page=0, dtype=torch.float16).check()


@every_dtype
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rope_first", [False, True])
def test_the_fused_stages_give_the_bits_of_separate_ones(dtype, mode, rope_first):
    for size, norm, turning, heads in (
        (2, 1, 2, 1),
        (33, 31, 30, 3),
        (64, 64, 64, 17),
        (576, 512, 64, 1),
        (4096, 1000, 34, 2),
    ):
        with noting(size):
            sizes = dict(size=size, norm=norm, turning=turning, heads=heads, apart=size // 3)
            cache_write(dtype=dtype, rotary_mode=mode, rope_first=rope_first, **sizes).check()


@every_dtype
@pytest.mark.parametrize("size", [1, 2, 8, 16, 32, 128, 1024])
def test_hadamard(dtype, size):
    cache_write(dtype=dtype, size=size, turning=0, hadamard=True, stored=torch.int8, page=0).check()


@every_stored
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float16, torch.bfloat16, E8M0, torch.uint8], ids=str)
def test_tiles_of_any_size_with_scales_of_any_dtype(stored, scale_dtype):
    for size, tiles in ((1, 1), (15, 3), (34, 2), (64, 2), (448, 7), (48, 48)):
        with noting((size, tiles)):
            call = cache_write(
                size=size + 4, apart=4, turning=4, stored=stored, tiles=tiles, scale_dtype=scale_dtype, heads=2
            )
            call.check()
            if tiles == 1:
                call.but(cache_scale=call.cache_scale[..., 0]).check()


@every_stored
@pytest.mark.parametrize("round_scale", [False, True])
def test_every_rounding_boundary_and_special_tile(stored, round_scale):
    top = 127.0 if stored == torch.int8 else 448.0
    levels = torch.arange(127, dtype=torch.uint8).view(stored).float()
    ties = (levels[1:] + levels[:-1]) / 2
    near = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), torch.tensor([top] * 7)])
    sizes = torch.tensor([1, -1, 3.3, -1e-3, 1e30, 7e35, 2.0**-119, 2.0**-127, 2.0**-140, 0, 1, 1, 1])
    x = (sizes[:, None] * near)[:, None]
    x[-3:, 0, 5] = torch.tensor([math.nan, math.inf, -math.inf])
    call = cache_write(
        len(x), torch.float32, size=512, stored=stored, norm=0, turning=0, page=0, x=x, round_scale=round_scale
    )
    values, scale = call.check()
    assert not values[-4:].any() and scale[-4] == 0 and scale[-3:].isnan().all()
    call.but(min_amax=0.0448).check()


@every_stored
@pytest.mark.parametrize("round_scale", [False, True])
def test_a_scale_outside_the_normal_range_of_f16(stored, round_scale):
    sizes = torch.tensor([1e-12, 1e-7, 1e-6, 1e-5, 1e-3, 1, 1e6, 1e8, 1e30])
    x = sizes[:, None, None] * randn(len(sizes), 1, 64).clamp(-2, 2)
    options = dict(size=64, stored=stored, scale_dtype=torch.float16, norm=0, turning=0, page=0)
    values, scale = cache_write(len(x), torch.float32, x=x, **options).but(round_scale=round_scale).check()
    error = (values.view(stored).double() * scale - x).abs()
    assert (error <= (scale.double() / 2).maximum(x.abs() / 16) + x.abs() / 1024)[:-2].all()
    assert scale[-2:].isnan().all() and not values[-2:].any()


@pytest.mark.parametrize("slots", [0, 1, 20])
@pytest.mark.parametrize("options", [{}, dict(name="v4_fp8"), dict(stored=torch.int8, apart=8, heads=2)], ids=str)
def test_rows_without_a_slot_are_padding(options, slots):
    call = cache_write(**options)
    short = call.but(slot_mapping=call.slot_mapping[:slots])
    assert_same_bits(short.check(), call.poke("slot_mapping", slice(slots, None), -1).run())
    call.but(slot_mapping=call.slot_mapping.repeat(2)).refused("slot_mapping has shape [42]")


@pytest.mark.parametrize("width", [528, 656])
@pytest.mark.parametrize("page", [0, 5])
def test_mla_rows_without_rope(width, page):
    call = cache_write(name="mla_fp8", page=page, turning=0, norm=512)
    narrow = call.but(x=call.x[..., :512], cache=call.cache[..., :width].contiguous())
    assert_same_bits(narrow.check()[0][..., :528].contiguous(), call.run()[0][..., :528].contiguous())
    call.but(cache=call.cache[..., :528].contiguous()).refused("rows of 512 channels")


def test_any_float_destination():
    for stored in (torch.float32, torch.float16):
        call = cache_write(stored=stored, apart=8, page=0)
        call.but(gamma=call.gamma.half(), cos=call.cos.bfloat16()).check()


@every_dtype
def test_extreme_rows_are_normalised(dtype):
    big, small = (6e4, 1e-7) if dtype == torch.float16 else (1e30, 1e-30)
    for size in (24, 600):
        x = (randn(4, 1, size).clamp(-1, 1) * torch.tensor([big, small, -0.0, 1])[:, None, None]).to(dtype)
        cache_write(4, dtype, size=size, turning=0, page=0, x=x).check()
        cache_write(2, dtype, size=size, turning=0, page=0, x=x[:2], epsilon=0.0).check()
        out = rms_norm(size=size).but(self=x).check()[0]
        assert torch.equal(out[2].signbit(), (x[2] * randn(size)).signbit())


def test_the_last_token_of_a_slot_wins_at_any_thread_count():
    call = cache_write(
        3000, name="mla_fp8", page=64, slot_mapping=torch.randint(-1, 700, (3000,), generator=generator(0))
    )
    with threads(1):
        alone = call.check()
    for count in (2, 7):
        with threads(count):
            assert_same_bits(call.run(), alone)


def test_no_tokens_and_no_slots():
    cache_write(0).check()
    call = cache_write()
    call.but(cache=call.cache[:0], slot_mapping=torch.full((21,), -1)).check()


def test_rms_norm_over_several_axes_and_wide_rows():
    rms_norm(gamma=randn(13, 4, 24, dtype=torch.float16)).check()
    rms_norm([(2, 2)], heads=1, size=70_001).check()
    assert rms_norm(size=0).run()[1].isnan().all()
    rms_norm(gamma=randn(4, 23)).refused("gamma has shape [4, 23]", "trailing sizes")


@pytest.mark.parametrize("mode", MODES)
def test_rotary_tables_broadcast_along_any_axis(mode):
    for shape in ((24,), (4, 1, 1, 24), (4, 24), (4, 13, 4, 24), (13, 1, 1)):
        rotary(r1=randn(*shape), rotary_mode=mode).check()
    rotary(rotary_mode=mode).but(self=randn(24), r1=randn(24), r2=randn(1)).check()


def test_rotary_refusals():
    rotary().but(self=randn(4, 13, 4, 23)).refused("last size of 23", "even")
    rotary(r2=randn(5, 24)).refused("r2 has shape [5, 24], but must broadcast")
    rotary(rotate=randn(24, 24)).refused("rotate is given")
    rotary(rotary_mode="quarter").refused("rotary_mode is 'quarter', but must be half, interleave or interleave-half")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: cache_write().poke("slot_mapping", 20, 35),
            "slot_mapping[20] is 35, but must be -1 or below the 35 slots",
        ),
        (lambda: cache_write().poke("slot_mapping", 20, -2), "slot_mapping[20] is -2"),
        (lambda: cache_write(slot_mapping=None), "slot_mapping is missing"),
        (lambda: cache_write(cache_format="fp8"), "cache_format is 'fp8', but must be index_fp8, mla_fp8"),
        (lambda: cache_write(name="mla_fp8", cache_format=""), "name its cache_format"),
        (lambda: cache_write(name="mla_fp8", cache_format="v4_fp8"), "row size of 656, but it must be 584"),
        (lambda: cache_write(name="mla_fp8", x=randn(21, 1, 640)), "rows of 576 channels"),
        (
            lambda: cache_write(name="v4_fp8", round_scale=False),
            "round_scale is false, but must be true, as cache_format v4_fp8",
        ),
        (lambda: cache_write(name="v4_fp8", page=0), "cache is not paged"),
        (lambda: cache_write(name="mla_fp8", cache_scale=randn(7, 5, 1, 4)), "cache_scale is given"),
        (lambda: cache_write(stored=E4M3, cache_scale=None), "cache_scale is missing"),
        (lambda: cache_write(stored=E4M3, tiles=5), "cache_scale has 5 tiles"),
        (lambda: cache_write(cache_scale=randn(7, 5, 1, 1)), "only int8 and float8_e4m3fn take a scale"),
        (lambda: cache_write(round_scale=True), "round_scale is true, but cache has dtype bfloat16"),
        (lambda: cache_write(min_amax=0.5), "min_amax is 0.5, but must be 0"),
        (lambda: cache_write(stored=E4M3, min_amax=-1.0), "min_amax is -1, but must not be negative"),
        (lambda: cache_write(apart=8, cache_rope=None), "rows of 40 channels"),
        (lambda: cache_write(x=randn(21, 2, 48)), "cache has a head count of 1, but it must be 2"),
        (lambda: cache_write(hadamard=True), "head size of 48, but it must be a power of two"),
        (lambda: cache_write(sin=None), "sin is missing, but must come with cos"),
        (lambda: cache_write(turning=50), "cos has a last size of 50"),
        (lambda: cache_write(turning=7), "must be even"),
        (lambda: cache_write(norm=49), "gamma has a length of 49"),
        (lambda: cache_write(epsilon=math.nan), "epsilon is NaN"),
        (lambda: cache_write(size=4098), "must be from 1 to 4096"),
    ],
)
def test_a_refused_write_changes_nothing(call, message):
    call().refused(message)
