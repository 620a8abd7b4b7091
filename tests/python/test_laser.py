"""`la` and `la_preprocess`."""

import math

import pytest
import torch

import mie_ops
from support.call import Call, assert_same_bits, every_dtype
from support.diffusion import laser, laser_preprocess
from support.packing import generator, randn

LENGTHS = [(70, 141)] * 2
SCORES = (2, 4, 70, 141)
BROADCASTS = [SCORES, (2, 1, 70, 141), (1, 4, 1, 141), (2, 1, 1, 141), (70, 141), (141,), (70, 1), ()]


def test_query_and_key_lengths_may_differ():
    value = torch.arange(7.0).view(1, 1, 7, 1)
    lse, out = Call("la", query=torch.zeros(1, 1, 300, 1), key=value, value=value, head_num=1).check()
    assert out.flatten().tolist() == pytest.approx([3] * 300)
    assert lse.flatten().tolist() == pytest.approx([math.log(7)] * 300)


@every_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2), (5, 1)])
def test_grouped_heads(heads, key_heads, dtype):
    laser(LENGTHS, dtype, heads, key_heads).check()
    laser([(1, 300)], dtype, heads, key_heads, masked=True).check()


@pytest.mark.parametrize("padding", [0, 1, 13, 64, 140])
def test_pre_tokens_counts_padding_keys(padding):
    call = laser(LENGTHS, pre_tokens=padding)
    keys = 141 - padding
    cut = laser(LENGTHS, key=call.key[:, :, :keys], value=call.value[:, :, :keys])
    assert_same_bits(call.check(), cut.run())
    laser(LENGTHS, masked=True, pre_tokens=padding).check()


def test_the_callers_recipe_of_padding_and_slicing():
    tensors = laser_preprocess([(300, 300)], torch.float16, key_heads=4, align_len=256)
    padded = tensors.check()
    _, out = mie_ops.laser_attention(*padded, scale_value=0.2, head_num=4, pre_tokens=512 - 300)
    plain = {name: tensor.transpose(1, 2) for name, tensor in tensors.tensors.items()}
    Call("la", **plain, scale_value=0.2, head_num=4).expected()[1].check(out[:, :, :300].contiguous())


@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_masks_broadcast(shape, dtype):
    noise = randn(*shape)
    mask = noise.to(dtype) if dtype.is_floating_point else ((noise > 0.3) * 128).to(dtype)
    laser(LENGTHS, atten_mask=mask).check()
    if dtype.is_floating_point:
        laser(LENGTHS, alibi_mask=mask, atten_mask=randn(70, 141, seed=1)).check()


@pytest.mark.parametrize("removal", [True, -math.inf], ids=str)
def test_rows_and_chunks_that_a_mask_empties(removal):
    mask = torch.zeros(70, 400, dtype=torch.tensor(removal).dtype)
    mask[3], mask[4, :300], mask[5, 1:] = removal, removal, removal
    lse, out = laser([(70, 400)], atten_mask=mask).check()
    assert (out[:, :, 3] == 0).all() and (lse[:, :, 3] == -math.inf).all()


@pytest.mark.parametrize("lowest", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_very_negative_mask_acts_as_a_removal(lowest):
    removed = randn(70, 400) > 0
    removed[4, :300] = True
    call = laser([(70, 400)], atten_mask=removed)
    call.check(call.but(atten_mask=removed * lowest).run())


@pytest.mark.parametrize("keep_prob", [1.0, 0.5, 0.01])
def test_dropout_scales_the_output_but_not_the_statistics(keep_prob):
    bits = torch.randint(256, (math.prod(SCORES) // 8 + 5,), dtype=torch.uint8, generator=generator())
    lse, _ = laser(LENGTHS, drop_mask=bits, keep_prob=keep_prob).check()
    assert_same_bits(lse, laser(LENGTHS).run()[0])


def test_dropout_bits_go_from_the_least_significant():
    zeros, drop_mask = torch.zeros(1, 1, 4, 1), torch.tensor([0b1000_0001, 0b0000_0110], dtype=torch.uint8)
    value = torch.tensor([1.0, 10, 100, 1000]).view(1, 1, 4, 1)
    _, out = torch.ops.mie_ops.la(zeros, zeros, value, drop_mask=drop_mask, head_num=1, keep_prob=0.25)
    assert out.flatten().tolist() == [1, 1000, 110, 0]


@every_dtype
@pytest.mark.parametrize("scale", [0.0, -1.0, 40.0])
def test_any_scale(scale, dtype):
    laser([(20, 2500)], dtype, scale_value=scale).check()


def test_scores_beyond_the_range_of_f16():
    call = laser(LENGTHS, torch.float16)
    call.but(query=call.query * 300, key=call.key * 300, scale_value=0.2 / 300**2).check()


@pytest.mark.parametrize("keys", [8191, 8192, 8193, 75600])
def test_long_rows_keep_their_accuracy(keys):
    call = laser([(2, keys)], heads=1, size=8, scale_value=0.01)
    call.but(value=call.value.abs() + 1).check()


def test_switches_without_effect():
    assert_same_bits(laser(next_tokens=100, is_highPrecision=False).run(), laser().run())


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"head_num": 2}, ["head_num is 2", "4 heads"]),
        ({"input_layout": "BSND"}, ["input_layout is BSND", "BNSD"]),
        ({"pre_tokens": 141}, ["pre_tokens", "141"]),
        ({"next_tokens": 0}, ["next_tokens is 0", "at least 140", "no band mask"]),
        ({"next_tokens": 139}, ["next_tokens is 139"]),
        ({"keep_prob": 0.5}, ["keep_prob is 0.5", "drop_mask"]),
        ({"keep_prob": 0.0, "drop_mask": torch.zeros(9870, dtype=torch.uint8)}, ["keep_prob is 0"]),
        ({"keep_prob": 1.5}, ["keep_prob is 1.5"]),
        ({"drop_mask": torch.zeros(9869, dtype=torch.uint8)}, ["drop_mask", "9869", "9870"]),
        ({"atten_mask": torch.zeros(141, 70)}, ["atten_mask", "[141, 70]"]),
        ({"alibi_mask": torch.zeros(3, 70, 141)}, ["alibi_mask", "[3, 70, 141]"]),
        ({"alibi_mask": torch.zeros(70, 141, dtype=torch.bool)}, ["alibi_mask", "bool"]),
        ({"value": torch.zeros(2, 1, 141, 8).bfloat16()}, ["value", "[2, 1, 141, 8]"]),
    ],
)
def test_bad_arguments(changes, phrases):
    laser(LENGTHS).but(**changes).refused(*phrases)


@every_dtype
@pytest.mark.parametrize("align", [1, 7, 19, 256])
def test_preprocess_gives_each_tensor_its_own_length_and_heads(align, dtype):
    laser_preprocess([(19, 300)] * 2, dtype, align_len=align).but(value=randn(2, 256, 3, 24, dtype=dtype)).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_preprocess_converts_every_16_bit_value_as_pytorch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 128, 4, 128)
    Call("la_preprocess", query=every, key=every.flip(3), value=every.transpose(1, 3)).check()


def test_preprocess_rounds_halves_to_even():
    halves = torch.arange(0x7C00).short().view(torch.float16).float()
    ties = (halves + torch.cat([halves[1:], torch.tensor([65536.0])])).view(1, -1, 1, 128) / 2
    Call("la_preprocess", query=ties, key=ties.nextafter(ties * 2), value=-ties.nextafter(ties / 2)).check()


def test_bad_preprocess_arguments():
    call = laser_preprocess(LENGTHS)
    call.but(align_len=0).refused("align_len is 0")
    call.but(key=call.key[:1]).refused("key", "batch size of 1")
    call.but(value=call.value[..., :8]).refused("value", "head size of 8")
    call.but(query=call.query[0]).refused("query", "4 dimensions")
