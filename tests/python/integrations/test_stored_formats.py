"""Reading a `quantization_config`, and splitting a stored `kv_b_proj` by head."""

import pytest
import torch

import mie_ops
from checkpoints import formats
from mie_ops.integrations import UnsupportedError, _stored


def int4_with(**weights):
    config = formats.int4_config(["lm_head"])
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


def nvfp4():
    config = int4_with(type="float", strategy="tensor_group", group_size=16)
    config["config_groups"]["group_0"]["format"] = "nvfp4-pack-quantized"
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (int4_with(symmetric=False), "zero points"),
        (int4_with(actorder="group"), "activation order"),
        (int4_with(actorder=True), "activation order"),
        (int4_with(group_size=96), r"group_size is a block of \[1, 96\].*power of two"),
        (int4_with(group_size=16), "at least 32 columns"),
        (int4_with(num_bits=8), "int8 in 'pack-quantized'"),
        (nvfp4(), "nvfp4"),
        (int4_with() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (int4_with() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (int4_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (formats.FP8_CONFIG | {"weight_block_size": [96, 128]}, "weight_block_size.*power of two"),
        (formats.FP8_CONFIG | {"fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "AWQ"}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_a_format_is_refused_by_name(config, cause):
    with pytest.raises(UnsupportedError, match=cause):
        _stored.read(config)


def test_a_name_wins_over_a_pattern_and_that_over_a_class():
    config = formats.int8_config(["re:.*gate$", "lm_head"])
    packed = formats.int4_config([], 32)["config_groups"]["group_0"]
    wider = formats.int4_config([], 64)["config_groups"]["group_0"]
    config["config_groups"] |= {"b": packed | {"targets": ["re:.*experts"]}, "c": wider | {"targets": ["a.experts.1"]}}
    stored = _stored.read(config)
    assert stored.format_of("a.gate") is None and stored.format_of("lm_head") is None
    assert stored.format_of("a.embed", ["Embedding"]) is None
    assert stored.format_of("a.gate_proj").scale_shape(6, 96) == (6, 1)
    assert stored.format_of("a.experts.0").scale_shape(6, 96) == (6, 3)
    assert stored.format_of("a.experts.1").scale_shape(6, 96) == (6, 2)
    assert stored.format_of("a.experts.1").weight_shape(6, 96) == (6, 12)


def test_fp8_skips_whole_names_and_may_have_fp4_experts():
    skipped = {"modules_to_not_convert": ["layers.1.mlp.gate", "model.layers.*.indexer", "lm_head"]}
    stored = _stored.read(formats.FP8_CONFIG | skipped, "fp4")
    for name in ("model.layers.1.mlp.gate", "model.layers.7.indexer.wk", "lm_head"):
        assert stored.format_of(name) is None
    for name in ("model.layers.1.mlp.gate_proj", "model.layers.11.mlp.gate", "model.layers.1.mlp.shared_experts.w1"):
        assert stored.format_of(name).scale_shape(576, 256) == (5, 2)
    assert stored.format_of("model.layers.1.mlp.experts.3.w1").name == "mxfp4"


@pytest.mark.parametrize("sizes", [(128, 128), (192, 256), (24, 40)])
@pytest.mark.parametrize("quantise", [formats.fp8, formats.mxfp4, formats.int4, formats.int8, formats.bf16])
def test_heads_are_views_of_the_stored_weight(quantise, sizes):
    torch.manual_seed(0)
    heads, rows = 3, 3 * sum(sizes)
    parts, value = quantise(torch.randn(rows, 256) * torch.rand(rows, 1).cumsum(0))
    weight, scale = [*parts.values(), None][:2]
    stacks = _stored.split_heads(weight, scale, heads, sizes[0])
    for (own, own_scale), expected in zip(stacks, value.view(heads, -1, 256).split(sizes, 1), strict=True):
        assert own.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
        identity = torch.eye(256)[:, None].expand(-1, heads, -1)
        torch.testing.assert_close(mie_ops.linear(identity, own, own_scale).permute(1, 2, 0), expected)
