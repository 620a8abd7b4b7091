"""When the plugin acts, and what it refuses. No engine is started."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
import vllm
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms.interface import Platform, PlatformEnum

from mie_ops.integrations.vllm import register
from mie_ops.integrations.vllm._backend import store
from tiny import COMMON


def configure(folder, **options):
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.fixture
def acts(monkeypatch):
    """Whether `register` changes anything on a platform of the given kind."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def acts(kind=PlatformEnum.CPU):
        platform = type("Chosen", (Platform,), {"_enum": kind})
        with mock.patch("vllm.platforms._current_platform", platform()), mock.patch("vllm.ModelRegistry") as registry:
            register()
        assert registry.register_model.called == ("check_and_update_config" in vars(platform))
        return registry.register_model.called

    return acts


@pytest.mark.parametrize("kind", PlatformEnum)
def test_acts_on_the_cpu_alone(acts, kind):
    assert acts(kind) == (kind == PlatformEnum.CPU)


@pytest.mark.parametrize(("value", "is_on"), [("0", False), ("False", False), ("1", True), ("", True)])
def test_the_switch(acts, value, is_on):
    os.environ["MIE_OPS_VLLM"] = value
    assert acts() == is_on


@pytest.mark.parametrize("version", ["0.34.0", "0.36.0+cpu", "0.350.0", "dev"])
def test_steps_aside_from_another_version_and_says_so_once(acts, version, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", version)
    assert not acts(PlatformEnum.CUDA) and not caplog.records
    assert not acts() and not acts()
    assert [f"this is {version};" in record.getMessage() for record in caplog.records] == [True]


def test_is_found_when_vllm_skips_platform_plugins():
    script = """if True:
        import sys, mie_ops.integrations
        assert "vllm" not in sys.modules
        import vllm.plugins
        vllm.plugins.load_general_plugins()
        assert type(vllm.platforms.current_platform).__name__ == "CpuPlatform"
        assert vllm.ModelRegistry.models["GlmMoeDsaForCausalLM"].module_name.startswith("mie_ops.")
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"}, check=True)


def test_another_latent_model_keeps_vllms_rules_and_classes(checkpoint, tmp_path):
    ours = configure(checkpoint("DeepseekV32").folder, block_size=64)
    assert ours.cache_config.enable_prefix_caching and ours.cache_config.block_size == 64 and ours.model_config.use_mla

    sizes = {name: size for name, size in COMMON.items() if not name.startswith("index_")}
    transformers.DeepseekV3Config(**sizes, architectures=["DeepseekV3ForCausalLM"]).save_pretrained(tmp_path)
    with mock.patch("torch.cpu._is_amx_tile_supported", return_value=False):
        other = configure(tmp_path, block_size=64, kv_cache_dtype="fp8")
    assert not other.cache_config.enable_prefix_caching and other.cache_config.block_size == 16
    assert not hasattr(other.model_config.hf_config, "scoring_func")
    assert vllm.ModelRegistry.models["DeepseekV3ForCausalLM"].module_name.startswith("vllm.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kv_cache_dtype="fp8"), r"kv_cache_dtype \(--kv-cache-dtype\) is fp8, but must be auto or bfloat16"),
        (dict(dtype="float16"), "dtype .* is float16"),
        (dict(quantization="fp8"), "quantization .* is fp8"),
        (dict(kv_offloading_size=1), "kv_offloading_size"),
        (dict(kv_transfer_config=KVTransferConfig("ExampleConnector", kv_role="kv_both")), "is ExampleConnector"),
        (dict(enable_lora=True), "enable_lora"),
        (dict(pipeline_parallel_size=2), "pipeline_parallel_size .* is 2"),
        (dict(data_parallel_size=2), "data_parallel_size"),
        (dict(tensor_parallel_size=2, decode_context_parallel_size=2), "decode_context_parallel_size"),
        (dict(prefill_context_parallel_size=2), "prefill_context_parallel_size"),
        (dict(tensor_parallel_size=2, enable_expert_parallel=True), "enable_expert_parallel"),
        (dict(attention_backend="CPU_MLA"), "attention_backend .* is CPU_MLA"),
        (dict(attention_config=dict(indexer_kv_dtype="fp8")), "indexer_kv_dtype is fp8"),
        (dict(attention_config=dict(indexer_logits_dtype="bfloat16")), "indexer_logits_dtype is bfloat16"),
        (dict(attention_config=dict(use_non_causal=True)), "use_non_causal"),
        (dict(hf_overrides=dict(is_causal=False)), "is_causal"),
        (dict(hf_overrides=dict(mlp_layer_types=["dense", "sparse"] * 2)), "mlp_layer_types"),
        (dict(hf_overrides=dict(index_topk_pattern="SFSF")), "is SFSF, but the first layer"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_other_options_are_refused_by_name(checkpoint, options, message):
    with pytest.raises(ValueError, match=f"mie_ops: .*{message}"):
        configure(checkpoint("GlmMoeDsa").folder, **options)


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "VLLM_MLA_DISABLE"])
def test_other_modes_are_refused_by_name(checkpoint, variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=f"mie_ops: {variable}"):
        configure(checkpoint("GlmMoeDsa").folder)


def test_a_checkpoints_own_keys_stand(checkpoint):
    keys = dict(indexer_rope_interleave=False, index_topk_pattern="FSSS", scoring_func="softmax")
    config = configure(checkpoint("GlmMoeDsa").folder, hf_overrides=keys).model_config.hf_config
    assert {key: getattr(config, key) for key in keys} == keys


def test_padding_is_not_stored_and_other_rows_stay():
    layers, rows = torch.zeros(3, 2, 4, 5), torch.randn(4, 5)
    expected = layers.clone()
    expected[2, 1, 1], expected[0, 1, 0] = rows[0], rows[2]
    store(layers[:, 1], torch.tensor([9, -1, 0, -1]), rows)
    assert torch.equal(layers, expected)
