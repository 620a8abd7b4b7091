"""The three readers on quantised caches, as views and in every format. The rules that all operators share run over
their forms elsewhere."""

import math

import pytest
import torch

import mie_ops
from references.caches import E4M3, E8M0, views
from support.caches import empty_cache, packed, quantised_flash, quantised_indexer, sparse_mla
from support.call import Call, assert_same_bits, every_dtype, ints, noting, threads
from support.deepseek import LAYOUT_PAIRS, indexer, sparse_flash
from support.forms import PAGED
from support.packing import generator, randn

every_stored = pytest.mark.parametrize("stored", [torch.int8, E4M3], ids=["int8", "e4m3"])
every_scale = pytest.mark.parametrize(
    "scale_dtype", [torch.float32, torch.float16, torch.bfloat16, E8M0, torch.uint8], ids=str
)
few_and_many = pytest.mark.parametrize("heads", [1, 4, 8, 16, 40])


def packed_indexer(padding=0, **rest):
    call = quantised_indexer(size=128, layouts=PAGED, **rest)
    cache = packed("index_fp8", indexer(size=128, layouts=PAGED).key, padding=padding)
    key, scale, _ = views(cache, "index_fp8")
    return call.but(key=cache, key_dequant_scale=None, key_format="index_fp8"), call.but(
        key=key, key_dequant_scale=scale
    )


def packed_flash(name="mla_fp8", stored=torch.uint8, padding=0, layouts=PAGED, **rest):
    call = sparse_flash(size=512, rope=64, layouts=layouts, **rest)
    cache = packed(name, torch.cat([call.key, call.key_rope], -1), stored, padding)
    key, scale, rope = views(cache, name, call.query.dtype)
    apart = call.but(key=key, value=key, key_rope=rope, key_dequant_scale=scale, value_dequant_scale=scale)
    return call.but(key=cache, value=cache, key_rope=None, kv_format=name), apart


def packed_mla(name="v4_fp8", padding=0, **rest):
    call = apart = sparse_mla(size=512, **rest)
    for side in ("ori", "cmp"):
        cache = packed(name, call.arguments[f"{side}_kv"], padding=padding)
        call = call.but(**{f"{side}_kv": cache}, kv_format=name)
        apart = apart.but(**dict(zip((f"{side}_kv", f"{side}_scale", f"{side}_rope"), views(cache, name), strict=True)))
    return call, apart


@every_stored
@pytest.mark.parametrize("quantised_query", [False, True])
@pytest.mark.parametrize("heads", [1, 8, 9, 16, 17, 64, 65])
def test_indexer_at_every_tile_edge(stored, quantised_query, heads):
    for size in (1, 3, 4, 31, 32, 33, 128, 130):
        with noting(f"head size {size}"):
            quantised_indexer(
                [(2, 97), (3, 5)], stored=stored, quantised_query=quantised_query, heads=heads, size=size
            ).check()


@every_scale
@pytest.mark.parametrize("layouts", LAYOUT_PAIRS, ids="-".join)
def test_scales_of_every_dtype_in_every_layout(scale_dtype, layouts):
    quantised_indexer(scale_dtype=scale_dtype, layouts=layouts, key_heads=2, cmp_ratio=3).check()
    quantised_flash(scale_dtype=scale_dtype, layouts=layouts, key_heads=2, tiles=3).check()


@pytest.mark.parametrize("size", [128, 4096])
@pytest.mark.parametrize("heads", [2, 64])
def test_int8_products_are_exact_at_the_extremes(size, heads):
    extremes = torch.tensor([-128, 127, -127, 0, 1], dtype=torch.int8)
    key, query = (
        extremes[torch.randint(3, (1, n, h, size), generator=generator(n))] for n, h in ((50, 1), (heads, heads))
    )
    key[0, :5, 0], query[0, 0, :2] = extremes[:, None], extremes[:2, None]
    # Token t weighs head t alone.
    weights, scale = torch.eye(heads)[None], torch.ones(1, 50, 1)
    indices, values = Call(
        "lightning_indexer",
        query=query,
        key=key,
        weights=weights,
        key_dequant_scale=scale,
        sparse_mode=0,
        sparse_count=50,
    ).run()
    exact = (query[0].diagonal().T.double() @ key[0, :, 0].double().T).relu().float()
    best, order = exact.sort(descending=True, stable=True)
    assert torch.equal(values[0, :, 0], best) and torch.equal(indices[0, :, 0], order.int())


@pytest.mark.parametrize("scale", [1.0, 0.3, 2.0**-140, 2.0**119, 2.0**125])
@pytest.mark.parametrize("heads", [1, 40])
def test_every_code_decodes_to_its_value(scale, heads):
    for stored in (E4M3, torch.int8):
        codes = torch.arange(256, dtype=torch.uint8).view(stored).view(1, 1, 1, 256)
        zeros = torch.zeros(1, 1, heads, 4)
        call = Call("npu_sparse_flash_attention", query=zeros, key=zeros[:, :, :1], value=codes, scale_value=1.0)
        out = call.but(sparse_indices=ints([[[0]]]), value_dequant_scale=torch.full((1, 1, 1, 2), scale)).run()[0]
        torch.testing.assert_close(out, (codes.float() * scale).expand_as(out), rtol=0, atol=0, equal_nan=True)


def test_indexer_scales_stay_outside_the_relu():
    call = quantised_indexer()
    call.but(key_dequant_scale=-call.key_dequant_scale).check()
    call.but(query_dequant_scale=-call.query_dequant_scale).check()
    call.but(query_dequant_scale=None, weights=call.weights.half()).check()


@every_stored
@every_dtype
@few_and_many
def test_flash_on_views(stored, dtype, heads):
    for size, tiles, rope in ((24, 1, 0), (64, 2, 8), (96, 2, 32), (128, 4, 64), (33, 11, 1)):
        with noting((size, tiles, rope)):
            sizes = dict(dtype=dtype, heads=heads, size=size, rope=rope, stored=stored, tiles=tiles, layouts=PAGED)
            quantised_flash(**sizes).check()
            quantised_flash(**sizes, shared_value=False, value_size=10, block=3).check()


@few_and_many
def test_flash_with_one_side_quantised_or_other_scales_for_the_values(heads):
    plain, call = sparse_flash(heads=heads, size=64), quantised_flash(heads=heads, size=64, tiles=2)
    call.but(value=plain.value, value_dequant_scale=None).check()
    call.but(key=plain.key, key_dequant_scale=None).check()
    call.but(value_dequant_scale=call.key_dequant_scale * 2).check()
    call.but(value=call.key[..., :32]).check()


@few_and_many
@pytest.mark.parametrize("padding", [0, 36])
def test_every_format_gives_the_bits_of_its_views(heads, padding):
    sizes = dict(heads=heads, padding=padding)
    pairs = [packed_indexer(**sizes), packed_flash(**sizes), packed_flash("npu_mla", torch.int8, **sizes)]
    pairs += [packed_flash("npu_mla", E4M3, dtype=torch.float16, **sizes)]
    for call, apart in pairs + [packed_mla(name, **sizes) for name in ("v4_fp8", "npu_v4", "v41_fp8")]:
        with noting(call.name):
            assert_same_bits(call.check(), apart.run())
            with threads(1):
                assert_same_bits(call.run(), apart.run())


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_formats_by_row_need_no_pages(layout):
    packed_flash(layouts=(layout, layout))[0].check()
    packed_mla("npu_v4", layouts=(layout, layout))[0].but(kv_format="NPU_V4").check()


@few_and_many
@pytest.mark.parametrize("width", [528, 656])
def test_mla_rows_without_rope(heads, width):
    call, apart = packed_flash(heads=heads)
    cache = call.poke("key", (..., slice(528, None)), 0xFF).key[..., :width].contiguous()
    expected = apart.but(query_rope=None, key_rope=None).run()
    assert_same_bits(call.but(key=cache, value=cache, query_rope=None).check(), expected)
    assert_same_bits(call.but(key=cache, value=cache, query_rope=call.query[..., :0]).run(), expected)


@pytest.mark.parametrize(("name", "stored"), [("mla_fp8", torch.uint8), ("npu_mla", torch.int8)])
def test_beside_a_format_the_value_must_be_the_key(name, stored):
    call = packed_flash(name, stored)[0]
    for value in (None, call.key[..., :512], call.key.view(E4M3)):
        assert_same_bits(mie_ops.npu_sparse_flash_attention(**call.but(value=value).arguments), call.run())
    for value in (call.key.clone(), call.key[1:], call.key[::2], call.key[..., 4:], torch.zeros(3)):
        call.but(value=value).refused("value is another tensor than key", f"kv_format {name}")


def test_torch_npus_functions():
    call = quantised_indexer(stored=torch.int8, layouts=PAGED)
    picks = mie_ops.npu_quant_lightning_indexer(**call.arguments, query_quant_mode=0, key_quant_mode=0)
    assert_same_bits(picks, call.run()[0])
    with pytest.raises(RuntimeError, match="npu_quant_lightning_indexer: key_quant_mode is 1, but must be 0"):
        mie_ops.npu_quant_lightning_indexer(**call.arguments, query_quant_mode=0, key_quant_mode=1)

    call, apart = packed_flash("npu_mla", torch.int8, with_sinks=True)
    arguments = call.arguments | {
        "query": torch.cat([call.query, call.query_rope], -1),
        "key_quant_mode": 2,
        "value_quant_mode": 2,
    }
    for name in ("query_rope", "key_rope", "kv_format", "return_softmax_lse"):
        del arguments[name]
    assert_same_bits(mie_ops.npu_kv_quant_sparse_flash_attention(**arguments), call.run()[0])
    for name, value in dict(tile_size=64, value_quant_mode=0, key_dequant_scale=randn(1), query=call.query).items():
        with pytest.raises(RuntimeError, match=f"npu_kv_quant_sparse_flash_attention: .*{name} is "):
            mie_ops.npu_kv_quant_sparse_flash_attention(**arguments | {name: value})
    with pytest.raises(RuntimeError, match="value is another tensor than key"):
        mie_ops.npu_kv_quant_sparse_flash_attention(**arguments | {"value": call.key.clone()})
    without_value = apart.but(value=None, value_dequant_scale=None).arguments
    assert_same_bits(mie_ops.npu_sparse_flash_attention(**without_value), call.run())


def test_scales_are_checked():
    call = quantised_flash()
    scale = call.key_dequant_scale
    call.but(key_dequant_scale=None).refused("key has dtype float8_e4m3fn, but key_dequant_scale is missing")
    call.but(value_dequant_scale=None).refused("value_dequant_scale is missing")
    call.but(key_dequant_scale=scale.expand(*scale.shape[:-1], 5)).refused("has 5 tiles", "divisor", "24")
    call.but(key_dequant_scale=scale[..., :0]).refused("has 0 tiles")
    call.but(key_dequant_scale=scale[:, 1:]).refused("key_dequant_scale has shape")
    sparse_flash(key_dequant_scale=scale).refused("key_dequant_scale is given, but key has dtype bfloat16")
    call = quantised_indexer()
    call.but(key_dequant_scale=torch.stack([call.key_dequant_scale] * 2, -1)).refused("tile count of 2")
    call.but(query=call.query.view(torch.int8)).refused("query has dtype int8", "key holds float8_e4m3fn")
    call.but(query=call.query.float()).refused("query_dequant_scale is given, but query has dtype float32")
    call.but(key=call.key.bfloat16(), key_dequant_scale=None).refused("query has dtype float8_e4m3fn")
    indexer(name="npu_lightning_indexer").but(key=call.key).refused("lightning_indexer takes quantised keys")


def test_formats_are_checked_and_never_guessed():
    call, apart = packed_flash()
    cache = call.key
    call.but(kv_format="").refused("key has dtype uint8", "name its kv_format")
    call.but(kv_format="", key=cache.view(E4M3)).refused("key_dequant_scale is missing", "name its kv_format")
    call.but(kv_format="v4_fp8").refused("kv_format is 'v4_fp8', but must be mla_fp8 or npu_mla")
    call.but(kv_format="npu_mla").refused("key has dtype uint8, but must have int8 or float8_e4m3fn")
    call.but(kv_format="npu_mla", key=cache.view(E4M3), query=call.query.float()).refused("query has dtype float32")
    call.but(key=cache[..., :652]).refused("row size of 652", "must be 656", "kv_format is mla_fp8")
    call.but(key=cache.view(torch.bfloat16)).refused("key has dtype bfloat16")
    call.but(key=cache.expand(-1, -1, 2, -1)).refused("head count of 2")
    packed_flash("npu_mla", E4M3)[0].but(query_rope=None).refused("query_rope is missing, but kv_format npu_mla needs")
    call.but(key=cache[..., :528], value=cache[..., :528]).refused("query_rope has a head size of 64")
    call.but(query_rope=call.query_rope[..., :32]).refused("query_rope has a head size of 32")
    for name in ("key_rope", "key_dequant_scale", "value_dequant_scale"):
        call.but(**{name: apart.arguments[name]}).refused(f"{name} is given")
    shifted = torch.zeros(cache.numel() + 2, dtype=torch.uint8)[2:].view(cache.shape)
    call.but(key=shifted, value=shifted).refused("must be aligned to 4 bytes")
    call.but(key=empty_cache("mla_fp8", *cache.shape[:2], padding=6)).refused("needs multiples of 4")
    call.but(key=cache.repeat_interleave(2, -1)[..., ::2]).refused("each row must be contiguous")

    call = packed_indexer()[0]
    call.but(key=call.key.repeat_interleave(2, 1)[:, ::2]).refused("each page must be contiguous")
    unpaged = dict(key=call.key[0], layout_key="TND", block_table=None)
    call.but(**unpaged).refused("key is not paged", "key_format is index_fp8")
    packed_mla()[0].but(q=randn(44, 4, 576)).refused("rows of 512 channels", "576")


def test_a_backward_pass_through_quantised_keys_says_so():
    call = quantised_indexer(quantised_query=False)
    values = call.but(query=call.query.requires_grad_()).run()[1]
    with pytest.raises(RuntimeError, match=r"lightning_indexer: .* no gradient through quantised keys"):
        values.sum().backward()


def test_autocast_brings_the_queries_together_and_leaves_the_cache():
    call = packed_flash()[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(call.but(query=call.query.float()).run(), call.run())


def test_a_nan_code_or_scale_reaches_only_the_queries_that_see_it():
    call = quantised_flash([(3, 3)], spare=0, sparse_indices=torch.arange(3).expand(1, 3, 1, 3))
    for spoilt in (call.poke("key", (0, 2, 0, 5), math.nan), call.poke("key_dequant_scale", (0, 2), math.nan)):
        assert spoilt.run()[0][0].isnan().all((1, 2)).tolist() == [False, False, True]
