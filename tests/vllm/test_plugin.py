"""When the plugin acts, and what it refuses. No engine is started."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
import vllm
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms.interface import Platform, PlatformEnum

from checkpoints.formats import FP8_CONFIG, int4_config
from mie_ops.integrations.vllm import _config, register
from mie_ops.integrations.vllm._backend import store
from mie_ops_vllm import choose_platform
from tiny import COMMON


def configure(folder, **options):
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


def another_model(folder, **keys):
    sizes = {name: size for name, size in COMMON.items() if not name.startswith("index_")}
    transformers.DeepseekV3Config(**sizes | keys, architectures=["DeepseekV3ForCausalLM"]).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def as_with_triton(monkeypatch):
    """vLLM's platform refuses other models without it."""
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)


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


def test_the_cpu_is_chosen_only_where_nothing_else_is(monkeypatch):
    assert choose_platform() == "vllm.platforms.cpu.CpuPlatform"
    with mock.patch.dict(vllm.platforms.builtin_platform_plugins, cuda=lambda: "vllm.platforms.cuda.CudaPlatform"):
        assert choose_platform() is None
    with mock.patch("mie_ops_vllm.entry_points", return_value=[SimpleNamespace(name="ascend")]):
        assert choose_platform() is None
    monkeypatch.setenv("MIE_OPS_VLLM", "0")
    assert choose_platform() is None


def test_another_release_is_judged_by_its_hooks_and_only_for_our_models(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.37.0+cpu")
    _config._check_version.cache_clear()
    configure(another_model(tmp_path))
    assert "0.37.0" not in caplog.text
    with (
        monkeypatch.context() as changed,
        pytest.raises(ValueError, match=r"mie_ops: vLLM 0.37.* as .*FusedMoEFactory"),
    ):
        changed.delattr("vllm.model_executor.models.deepseek_v2.FusedMoEFactory")
        configure(checkpoint("DeepseekV32").folder)
    for _ in range(2):
        configure(checkpoint("DeepseekV32").folder)
    assert caplog.text.count("but this is 0.37.0+cpu") == 1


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

    with mock.patch("torch.cpu._is_amx_tile_supported", return_value=False):
        folder = another_model(tmp_path, quantization_config=FP8_CONFIG)
        other = configure(folder, block_size=64, kv_cache_dtype="fp8", dtype="bfloat16")
    assert type(other.quant_config).__name__ == "Fp8Config"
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
        (dict(data_parallel_size=2), "data_parallel_size"),
        (dict(tensor_parallel_size=2, decode_context_parallel_size=2), "decode_context_parallel_size"),
        (dict(prefill_context_parallel_size=2), "prefill_context_parallel_size"),
        (dict(hf_overrides=dict(llama_4_scaling=dict(beta=0.1))), "llama_4_scaling"),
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


def test_zero_points_are_refused_by_name(checkpoint):
    described = int4_config([])
    described["config_groups"]["group_0"]["weights"]["symmetric"] = False
    with pytest.raises(ValueError, match="symmetric is false"):
        configure(checkpoint("GlmMoeDsa").folder, hf_overrides=dict(quantization_config=described))


def test_v4_as_released_has_fp8_caches_chunks_and_cached_prefixes(checkpoint):
    config = configure(checkpoint("v4-flash").folder, quantization="fp8")
    assert config.cache_config.cache_dtype == "fp8_ds_mla" and config.model_config.quantization == "mie_ops"
    assert config.cache_config.enable_prefix_caching and config.scheduler_config.enable_chunked_prefill
    drafts = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=2)
    with pytest.raises(ValueError, match=r"mie_ops: speculative_config .* is ngram"):
        configure(checkpoint("v4-flash").folder, speculative_config=drafts)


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
