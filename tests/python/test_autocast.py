import itertools

import pytest
import torch

from support.call import assert_same_bits, every_dtype, noting
from support.compiled import Compiled
from support.deepseek import sparse_flash, sparse_window
from support.diffusion import adaln, layernorm
from support.forms import FORMS, PAGED, ROW_PASSES, WEIGHT_PRODUCTS, every_form, over
from support.hstu import hstu
from support.packing import randn

DATA = {"query", "key", "value", "query_rope", "key_rope", "q", "k", "v", "grad", "ori_kv", "cmp_kv"}
CACHES = {"key", "value", "key_rope", "ori_kv", "cmp_kv"}
with_products = over(
    {name: form for name, form in FORMS.items() if name not in ROW_PASSES + WEIGHT_PRODUCTS and "fp8" not in name}
)


def under_autocast(call, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        return call.run()


def is_paged(call):
    return any("block_table" in name for name in call.tensors)


@every_form
@every_dtype
def test_a_valid_call_is_unchanged(form, dtype):
    call = form(dtype=dtype)
    assert_same_bits(under_autocast(call), call.run())


def test_a_valid_call_compiles_and_autocast_stays_on():
    call = sparse_flash()
    with torch.autocast("cpu"):
        assert_same_bits(Compiled(call.op)(call), call.run())
        call.but(sparse_mode=1).refused("sparse_mode")
        assert torch.is_autocast_enabled("cpu")


@with_products
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_inputs_left_in_f32_are_cast(form, dtype):
    call = form(dtype=dtype)
    for name in (DATA - CACHES if is_paged(call) else DATA) & set(call.tensors):
        if call.tensors[name].element_size() == 1:  # Quantised tensors are not autocast's doing.
            continue
        mixed = call.but(**{name: call.tensors[name].float()})
        mixed.refused("dtype")
        with noting(name):
            assert_same_bits(under_autocast(mixed, dtype), call.run())


@pytest.mark.parametrize("name", ["lightning_indexer", "lightning_indexer_grad", "hstu_attention"])
def test_16_bit_weights_beside_f32_data_bring_it_down(name):
    call = FORMS[name]()
    mixed = call.but(**{name: x.float() for name, x in call.tensors.items() if name in DATA})
    assert_same_bits(under_autocast(mixed), call.run())


def test_f32_weights_and_sinks_keep_their_precision():
    for call, name in ((FORMS["lightning_indexer"](), "weights"), (sparse_flash(with_sinks=True), "sinks")):
        call = call.but(**{name: randn(*call.tensors[name].shape)})
        assert_same_bits(under_autocast(call.but(query=call.query.float())), call.run())


@pytest.mark.parametrize("name", ["npu_lightning_indexer", "npu_sparse_flash_attention", "sparse_window_attention"])
@pytest.mark.parametrize("cache", [torch.float32, torch.float16], ids=str)
def test_queries_take_the_dtype_of_a_paged_cache(name, cache):
    call = FORMS[name](dtype=cache)
    narrow = {key: x.bfloat16() for key, x in call.tensors.items() if key in (DATA | {"weights"}) - CACHES}
    expected = call.but(**{key: x.to(cache) for key, x in narrow.items()}).run()
    assert_same_bits(under_autocast(call.but(**narrow)), expected)


def test_caches_that_disagree_and_other_dtypes_are_still_refused():
    window, flash = sparse_window(), sparse_flash(layouts=PAGED)
    with torch.autocast("cpu"):
        window.but(cmp_kv=window.cmp_kv.float()).refused("cmp_kv", "float32")
        flash.but(value=flash.value.float()).refused("value", "float32")
        flash.but(query=flash.query.double()).refused("query", "float64")


@pytest.mark.parametrize("build", [adaln, lambda **rest: adaln(name="adaln_v2", **rest), layernorm])
@every_dtype
def test_a_norm_keeps_its_dtype_and_takes_any_parameters(build, dtype):
    call = build(dtype=dtype)
    names = [name for name in ("scale", "shift", "weight", "bias") if name in call.tensors]
    for kinds in itertools.product([torch.bfloat16, torch.float16, torch.float32], repeat=2):
        mixed = call.but(**{name: call.tensors[name].to(kinds[at % 2]) for at, name in enumerate(names)})
        mixed.check(under_autocast(mixed))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_flow_through_the_casts(compiled):
    tidy = hstu(bias=True, causal=True).tracked()
    mixed = tidy.but(q=tidy.q.detach().float(), k=tidy.k.detach().float()).tracked()
    with torch.autocast("cpu"):
        [out] = Compiled(mixed.op)(mixed) if compiled else mixed.run()
    grad = randn(*out.shape, dtype=out.dtype)
    for result in (out, *tidy.run()):
        result.backward(grad)
    for name in ("q", "k", "v", "rab"):
        assert_same_bits(mixed.tensors[name].grad, tidy.tensors[name].grad.to(mixed.tensors[name].dtype))
