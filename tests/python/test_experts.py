"""`experts` and its backward operator. The rules that all operators share are tested on their float forms."""

import math
from itertools import cycle

import pytest
import torch

import mie_ops
from references.caches import E4M3
from support.call import DTYPES, assert_same_bits, every_dtype, ints, noting
from support.packing import randn
from support.weights import FORMATS, WHOLE, experts, stored

FEW = {"lengths": [(7, 0)], "heads": 3}
STORED = ("gate_up", "down", "gate_up_scale", "down_scale", "gate_up_bias", "down_bias")
either_pass = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
either_activation = pytest.mark.parametrize("activation", ["silu", "swigluoai"])


@either_pass
@either_activation
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, activation, backward):
    """Each half of gate_up ends in a short block, so a grid over both would be another one."""
    blocks = [(1, 32), (32, 32), (128, 128), (1, WHOLE), (WHOLE, WHOLE)]
    for block, scale_dtype, dtype in zip(blocks, cycle(FORMATS[name][3]), cycle(DTYPES), strict=False):
        with noting(f"{scale_dtype} in blocks of {block} on {dtype}"):
            form = {"name": name, "block": block, "scale_dtype": scale_dtype, "activation": activation}
            experts(**FEW, dtype=dtype, size=72, width=136, backward=backward, **form).check()


@either_pass
@either_activation
@every_dtype
def test_without_biases_or_a_limit(dtype, activation, backward):
    experts(
        dtype=dtype, activation=activation, backward=backward, gate_up_bias=None, down_bias=None, limit=None
    ).check()


@either_pass
@pytest.mark.parametrize("shape", [(), (4, 1, 1), (4, 2, 1)], ids=str)
def test_per_tensor_scales(shape, backward):
    experts(name="e4m3", backward=backward, gate_up_scale=randn(*shape).exp() / 300).check()


@either_pass
def test_the_arguments_may_differ_in_format_and_dtype(backward):
    down, down_scale = stored((4, 24, 40), "int4")
    call = experts(name="e4m3", backward=backward, down=down, down_scale=down_scale, down_bias=randn(4, 24))
    for dtype in (torch.float16, torch.float32, torch.float64):
        call.but(topk_weights=call.topk_weights.to(dtype), topk_ids=call.topk_ids.long()).check()


@either_pass
def test_empty_axes(backward):
    for sizes in ({"size": 0}, {"width": 0}, {"heads": 0}):
        with noting(sizes):
            experts(backward=backward, **sizes).check()
    call = experts(backward=backward)
    assert not call.but(topk_ids=call.topk_ids[:, :0], topk_weights=call.topk_weights[:, :0]).check()[0].any()


@either_pass
def test_an_expert_without_tokens_is_not_read(backward):
    call = experts(name="e4m3", backward=backward)
    call = poisoned = call.but(topk_ids=call.topk_ids.masked_fill(call.topk_ids == 2, -1))
    for name in STORED:
        poisoned = poisoned.poke(name, 2, math.nan)
    assert_same_bits(poisoned.run(), call.check())


def test_a_weight_of_0_is_computed_and_the_clamps_pass_nan_on():
    call = experts([(2, 0)], topk_ids=ints([1], [-1]), topk_weights=torch.zeros(2, 1))
    for row in (0, 40):
        [out] = call.poke("gate_up_bias", (1, row), math.nan).run()
        assert out[0].isnan().all() and not out[1].any()


def test_terms_are_added_by_expert_and_not_by_slot():
    call = experts([(30, 0)], torch.float32, topk_ids=randn(30, 4).argsort(), topk_weights=randn(30, 4, seed=1))
    assert_same_bits(
        call.but(topk_ids=call.topk_ids.flip(1), topk_weights=call.topk_weights.flip(1)).run(), call.check()
    )


@either_pass
@pytest.mark.parametrize(("name", "block"), [("e4m3", (128, 128)), ("mxfp4", (1, 32))], ids=str)
def test_a_tokens_bits_are_the_same_alone_and_in_several_slabs(name, block, backward):
    call = experts([(1100, 0), (1, 0)], torch.float32, 3, 136, 40, name, block, backward=backward)
    alone = experts([(1, 0)], torch.float32, 3, 136, 40, name, block, backward=backward)
    assert (alone.topk_ids >= 0).any()
    assert_same_bits(call.sequence(call.check(), 1), alone.run())


def test_fast_precision_changes_the_forward_pass_alone():
    forward, backward = (experts([(2, 0)], torch.float32, 4, 256, 256, "mxfp4", backward=x) for x in (False, True))
    with mie_ops.set_precision("fast"):
        [fast], gradients = forward.run(), backward.run()
    [exact] = forward.check()
    # Two products, each within 1e-2.
    assert 1e-4 < (fast - exact).norm() / exact.norm() < 2e-2
    assert_same_bits(gradients, backward.run())


@either_pass
@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"topk_ids": ints([0, 1, 2], [3, 4, 0])}, ["topk_ids[1][1] is 4, but gate_up has 4 experts"]),
        ({"topk_ids": ints([0, 1, -2], [3, 0, 0])}, ["topk_ids[0][2] is -2", "only -1"]),
        ({"topk_ids": torch.full((2, 3), 2**32)}, ["topk_ids[0][0] is 4294967296"]),
        ({"topk_ids": ints([0], [0]).expand(2, 2**16 + 1)}, ["topk_ids", "65537"]),
        ({"topk_weights": torch.ones(2, 2)}, ["topk_weights has shape [2, 2]", "topk_ids"]),
        ({"activation": "gelu"}, ["activation is 'gelu'", "silu or swigluoai"]),
        ({"limit": 0.0}, ["limit is 0", "positive"]),
        ({"limit": -7.0}, ["limit is -7", "positive"]),
        ({"gate_up": torch.empty(4, 79, 24, dtype=E4M3)}, ["gate_up has 79 rows", "even"]),
        ({"gate_up_scale": torch.ones(4, 5, 1)}, ["gate_up_scale has 5 rows", "even"]),
        ({"gate_up_scale": torch.ones(4, 8, 1)}, ["gate_up_scale has 8 rows", "each half of gate_up"]),
        ({"gate_up_scale": torch.ones(3, 2, 1)}, ["gate_up_scale has shape [3, 2, 1]", "gate_up"]),
        ({"down_scale": None}, ["down_scale is missing"]),
        ({"down": torch.empty(4, 24, 40, dtype=torch.int32)}, ["down", "320 columns", "read as int4"]),
        ({"down_bias": torch.ones(24)}, ["down_bias has shape [24]", "[4, 24]"]),
    ],
)
def test_bad_input(changes, phrases, backward):
    experts([(2, 0)], name="e4m3", backward=backward).but(**changes).refused(*phrases)
