"""The forms of `npu_mla_process` that only Ascend takes: weights that torch_npu marks as NZ, and caches in NZ."""

import ctypes

import calls
import pytest
import torch
import torch_npu


@pytest.fixture
def call():
    return calls.build("mla_process")


def marked_as_nz(shape, stored):
    """A tensor of `shape` in format 29, whose bytes are those of `stored`."""
    torch.npu.config.allow_internal_format = True
    try:
        tensor = torch_npu.empty_with_format(shape, dtype=stored.dtype, device="npu", acl_format=29)
    finally:
        torch.npu.config.allow_internal_format = False
    addresses, size = map(ctypes.c_void_p, (tensor.data_ptr(), stored.data_ptr())), ctypes.c_size_t(stored.nbytes)
    assert ctypes.CDLL("libascendcl.so").aclrtMemcpy(next(addresses), size, next(addresses), size, 1) == 0
    return tensor


def test_a_weight_in_nz_may_be_a_matrix_or_have_the_servers_shape(call):
    wdqkv, wuq = call.arguments["wdqkv"], call.arguments["wuq"]
    marked = {"wdqkv": marked_as_nz((2112, 2048), wdqkv), "wuq": marked_as_nz(wuq.shape, wuq)}
    calls.assert_same(call.to("npu")(**marked), call())


def test_any_other_tensor_in_nz_is_refused(call):
    wuk = call.arguments["wuk"]
    with pytest.raises(RuntimeError, match="has the private format 29"):
        call.to("npu")(wuk=marked_as_nz(wuk.shape, wuk))


def in_nz(cache):
    return cache[:, :, 0].unflatten(2, (-1, 32 // cache.element_size())).transpose(1, 2).contiguous()


def test_caches_in_nz(call):
    caches = {name: in_nz(call.arguments[name]) for name in call.written()}
    q_nope, q_rope, *after = call()
    actual = call.changed(**caches, cache_mode_opt="nzcache").to("npu")()
    calls.assert_same(actual, (q_nope, q_rope, *map(in_nz, after)))


def test_an_int8_cache_divides_by_its_scale_and_the_queries_multiply(call):
    scales = {"ctkv_scale": torch.tensor([1 / 8]).bfloat16(), "q_nope_scale": torch.arange(1, 17).bfloat16() / 4}
    caches = {"kv_cache": torch.zeros(2, 16, 128, 32, dtype=torch.int8)}
    caches["kv_cache_rope"] = in_nz(call.arguments["kv_cache_rope"])
    q_nope, _, latents, _ = call.changed(kv_cache=torch.zeros(2, 128, 1, 512).bfloat16())()
    actual = call.changed(**caches, **scales, cache_mode_opt="int8_nzcache").to("npu")()
    expected = q_nope.float() * scales["q_nope_scale"][:, None], latents.float() * 8
    query_codes, latent_codes = (x.round().clamp(-128, 127).to(torch.int8) for x in expected)
    # The CPU's results have been rounded to bf16, which can move a code by one.
    torch.testing.assert_close((actual[0].cpu(), actual[2].cpu()), (query_codes, in_nz(latent_codes)), rtol=0, atol=1)
