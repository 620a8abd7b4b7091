"""Start-up: which options the plugin serves, and what vLLM must be told about a checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.vllm._replace import replaced

_FP8_CACHES = ["fp8", "fp8_e4m3", "fp8_ds_mla"]


def has_fp8_indexer(config: Any) -> bool:
    """vLLM's FP8 cache is for keys of 128 channels, as all released models have."""
    return (
        config.attention_config.indexer_kv_dtype in ("auto", "fp8")
        and config.model_config.hf_config.index_head_dim == 128
    )


def check_and_update(config: Any, platform_check: Callable[[Any], None]) -> None:
    """Runs the platform's check of a configuration, after our own steps."""
    model = config.model_config
    _refuse_other_options(config)
    if config.cache_config.cache_dtype in _FP8_CACHES:
        config.cache_config.cache_dtype = "fp8_ds_mla"
    _complete(model.hf_config, model.architecture)
    if config.speculative_config is not None and config.speculative_config.method == "mtp":
        _complete(config.speculative_config.draft_model_config.hf_config, model.architecture)
    # For its own latent attention, the platform fixes the block size and turns off chunked prefill and prefix caching.
    # Ours has none of those limits.
    with replaced(model.model_arch_config, is_deepseek_mla=False):
        platform_check(config)


def _refuse_other_options(config: Any) -> None:
    model, cache, attention = config.model_config, config.cache_config, config.attention_config
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    dtype = str(model.dtype).removeprefix("torch.")
    indexer_dtypes = ["auto", "bf16" if model.dtype == torch.bfloat16 else dtype] + ["fp8"] * has_fp8_indexer(config)
    sizes = model.hf_config.kv_lora_rank, model.hf_config.qk_rope_head_dim
    # Each option's value, and the values that are served.
    options: dict[str, tuple[Any, list[Any]]] = {
        "dtype": (dtype, ["bfloat16", "float32"]),
        "quantization": (model.quantization, [None]),
        "kv_cache_dtype": (cache.cache_dtype, ["auto", "bfloat16"] + _FP8_CACHES * (sizes == (512, 64))),
        "kv_offloading_size": (cache.kv_offloading_size, [None]),
        "kv_transfer_config": (transfer and transfer.kv_connector, [None]),
        "enable_lora": (config.lora_config is not None, [False]),
        "pipeline_parallel_size": (parallel.pipeline_parallel_size, [1]),
        "data_parallel_size": (parallel.data_parallel_size, [1]),
        "decode_context_parallel_size": (parallel.decode_context_parallel_size, [1]),
        "prefill_context_parallel_size": (parallel.prefill_context_parallel_size, [1]),
        "enable_expert_parallel": (parallel.enable_expert_parallel, [False]),
        "attention_backend": (attention.backend and attention.backend.name, [None]),
        "attention_config.backend_per_kind": (attention.backend_per_kind, [{}]),
        "attention_config.hisparse_config": (attention.hisparse_config, [None]),
        "attention_config.indexer_kv_dtype": (attention.indexer_kv_dtype, indexer_dtypes),
        "attention_config.indexer_logits_dtype": (attention.indexer_logits_dtype, ["auto", "float32"]),
        "attention_config.use_non_causal": (attention.use_non_causal, [False]),
        "is_causal in the model's config": (getattr(model.hf_config, "is_causal", True), [True]),
        "VLLM_BATCH_INVARIANT": (envs.VLLM_BATCH_INVARIANT, [False]),
        "VLLM_MLA_DISABLE": (envs.VLLM_MLA_DISABLE, [False]),
    }
    for name, (value, served) in options.items():
        if value not in served:
            flag = f" (--{name.replace('_', '-')})" if name.isidentifier() and name.islower() else ""
            raise UnsupportedError(
                f"mie_ops: {name}{flag} is {value}, but must be {' or '.join(map(str, served))} "
                f"for {model.architecture} on a CPU"
            )


def _complete(config: Any, architecture: str) -> None:
    """Restates in vLLM's keys what a checkpoint saved by transformers leaves implied, or says in other keys.

    Without them vLLM would rotate GLM's indexer the other way and route by softmax, with no error.
    """
    implied: dict[str, Any] = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if architecture == "GlmMoeDsaForCausalLM":
        implied["indexer_rope_interleave"] = True
    if kinds := getattr(config, "indexer_types", None):
        implied["index_topk_pattern"] = "".join("S" if kind == "shared" else "F" for kind in kinds)
    for key, value in implied.items():
        if getattr(config, key, None) is None:
            setattr(config, key, value)
    if (pattern := getattr(config, "index_topk_pattern", None)) and pattern[0] == "S":
        raise UnsupportedError(
            f"mie_ops: index_topk_pattern, or indexer_types, is {pattern}, but the first layer has no picks to reuse"
        )
    if kinds := getattr(config, "mlp_layer_types", None):
        if kinds != sorted(kinds):
            raise UnsupportedError(f"mie_ops: mlp_layer_types is {kinds}, but vLLM needs the dense layers first")
        config.first_k_dense_replace = kinds.count("dense")
