"""V4's hyper-connection. The rules that all operators share are tested over `support.forms`."""

import pytest
import torch

import mie_ops
from support.call import assert_same_bits, every_dtype, noting, threads
from support.packing import randn
from support.weights import hyper_connection

head_or_not = pytest.mark.parametrize("is_head", [False, True], ids=["sublayer", "head"])


@every_dtype
@head_or_not
def test_every_stream_count_and_dtype_of_weight(dtype, is_head):
    for count, stored in zip((1, 2, 3, 4, 7, 16), [torch.float32, torch.bfloat16, torch.float16] * 2, strict=True):
        with noting(count):
            call = hyper_connection(dtype=dtype, count=count, is_head=is_head)
            call.but(weight=call.weight.to(stored), bias=call.bias.to(stored)).check()


@pytest.mark.parametrize("options", [{"iterations": 1}, {"iterations": 2, "epsilon": 0.1}, {"norm_epsilon": 2.0}])
def test_the_options(options):
    hyper_connection(**options).check()


@pytest.mark.parametrize("size", [1023, 1025, 4096])
def test_a_token_has_the_same_bits_among_any_others_and_on_any_threads(size):
    call = hyper_connection([(137, 0)], torch.float32, size=size)
    with threads(1):
        whole = call.check()
    for count, tokens in ((2, 1), (7, 3), (7, 9), (2, 137)):
        with threads(count):
            assert_same_bits(call.but(streams=call.streams[-tokens:]).run(), [x[-tokens:] for x in whole])


@pytest.mark.parametrize(("gain", "norm_epsilon"), [(0.0, 1e-6), (1e25, 1e-6), (1e-25, 0.0)])
def test_streams_whose_squares_leave_float32(gain, norm_epsilon):
    call = hyper_connection(dtype=torch.float32, norm_epsilon=norm_epsilon)
    call.but(streams=call.streams * gain).check()


@pytest.mark.slow
@head_or_not
@torch.no_grad()
def test_it_is_what_transformers_computes(is_head):
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = model.DeepseekV4Config(hidden_size=4096, hc_eps=1e-3, rms_norm_eps=0.1, hc_sinkhorn_iters=3)
    module = (model.DeepseekV4HyperHead if is_head else model.DeepseekV4HyperConnection)(config)
    call = hyper_connection(dtype=torch.float32, size=4096, is_head=is_head)
    for parameter, value in zip(module.parameters(), (call.weight, call.bias, call.scale), strict=True):
        parameter.copy_(value)
    x, post, comb = mie_ops.hyper_connection(**call.arguments, iterations=3, epsilon=1e-3, norm_epsilon=0.1)
    torch.testing.assert_close(x[None] if is_head else (post[None], comb[None], x[None]), module(call.streams[None]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(streams=randn(5, 96)), "streams has shape [5, 96], but must have 3 dimensions, [T, n, H]"),
        (dict(streams=randn(5, 17, 24)), "streams has a stream count of 17, but it must be from 1 to 16"),
        (dict(weight=randn(96, 24)), "weight has 96 rows, but must have 24, or 4 as the model's head"),
        (dict(weight=randn(24, 95)), "weight has a last size of 95, but it must be 96"),
        (dict(weight=randn(4, 96)), "scale has shape [3], but must have [1]"),
        (dict(bias=randn(4)), "bias has shape [4], but must have [24]"),
        (dict(iterations=0), "iterations is 0, but must be from 1 to 1024"),
        (dict(epsilon=-1.0), "epsilon is -1"),
    ],
)
def test_refusals(changes, message):
    hyper_connection().but(**changes).refused(message)
