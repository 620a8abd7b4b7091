"""Start-up: which options the plugin serves, and what vLLM must be told about a checkpoint."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import vllm
from vllm import envs, triton_utils
from vllm.platforms import current_platform

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.vllm._replace import replaced
from mie_ops_vllm import V4, has_amx_kernels

_TESTED = ("0.36",)
_FP8_CACHES = ["fp8", "fp8_e4m3", "fp8_ds_mla"]


def has_fp8_indexer(config: Any) -> bool:
    """vLLM's FP8 cache is for keys of 128 channels, as all released models have."""
    return (
        config.attention_config.indexer_kv_dtype in ("auto", "fp8")
        and config.model_config.hf_config.index_head_dim == 128
    )


def check_and_update(config: Any, platform_check: Callable[[Any], None]) -> None:
    """Runs the platform's check of a configuration, after our own steps."""
    model, cache = config.model_config, config.cache_config
    _check_version()
    _refuse_other_options(config)
    # DeepSeek-V4 was trained with FP8 rows, so those are its default, unless f32 asks for no rounding at all.
    is_released_v4 = (model.architecture, model.dtype, cache.cache_dtype) == (V4, torch.bfloat16, "auto")
    if cache.cache_dtype in _FP8_CACHES or is_released_v4:
        cache.cache_dtype = "fp8_ds_mla"
    if model.architecture == V4:
        config.kernel_config.enable_jit_warmup = False  # It would compile Triton kernels that ours replace.
    else:
        _complete(model.hf_config, model.architecture)
    if config.speculative_config is not None and config.speculative_config.method == "mtp":
        _complete(config.speculative_config.draft_model_config.hf_config, model.architecture)
    if not _has_triton():
        choose_runner_without_triton()
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "mie_ops.integrations.vllm._worker.Worker"
    # For its own latent attention, the platform fixes the block size and turns off chunked prefill and prefix caching.
    # Ours has none of those limits. It also insists on Triton, which that runner does not need.
    with replaced(type(model), use_mla=False), replaced(triton_utils, HAS_TRITON=True):
        platform_check(config)


def choose_runner_without_triton() -> None:
    type(current_platform).uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _has_triton() -> bool:
    """vLLM's own answer is also yes for a Triton that has only a GPU's backend."""
    if not triton_utils.HAS_TRITON:
        return False
    from triton.backends import backends

    return "cpu" in backends or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _check_version() -> None:
    """Another release is served if it has all that we reach into."""
    if ".".join(vllm.__version__.split(".")[:2]) in _TESTED:
        return
    try:
        from mie_ops.integrations.vllm._models import missing_hooks

        problem = " and ".join(f"{name} is missing" for name in missing_hooks())
    except (ImportError, AttributeError) as error:
        problem = str(error)
    tested = " or ".join(_TESTED)
    if problem:
        raise UnsupportedError(f"mie_ops: vLLM {vllm.__version__} cannot serve this model, as {problem}; use {tested}")
    logging.getLogger("mie_ops.integrations.vllm").warning(
        "mie_ops was tested with vLLM %s, but this is %s", tested, vllm.__version__
    )


def _refuse_other_options(config: Any) -> None:
    model, cache, attention = config.model_config, config.cache_config, config.attention_config
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    dtype = str(model.dtype).removeprefix("torch.")
    indexer_dtypes = ["auto", "bf16" if model.dtype == torch.bfloat16 else dtype] + ["fp8"] * has_fp8_indexer(config)
    is_v4, drafts = model.architecture == V4, config.speculative_config
    sizes = model.hf_config.head_dim if is_v4 else model.hf_config.kv_lora_rank, model.hf_config.qk_rope_head_dim
    quantization = None if has_amx_kernels() or model.quantization == "mie_ops" else model.quantization
    # Each option's value, and the values that are served.
    options: dict[str, tuple[Any, list[Any]]] = {
        "dtype": (dtype, ["bfloat16", "float32"]),
        "quantization": (quantization, [None]),
        "quantization_config": (None if has_amx_kernels() else model.quantization_config, [None]),
        "kv_cache_dtype": (cache.cache_dtype, ["auto", "bfloat16"] + _FP8_CACHES * (sizes == (512, 64))),
        "kv_offloading_size": (cache.kv_offloading_size, [None]),
        "kv_transfer_config": (transfer and transfer.kv_connector, [None]),
        "enable_lora": (config.lora_config is not None, [False]),
        "speculative_config": (drafts.method if drafts and is_v4 else None, [None]),
        "data_parallel_size": (parallel.data_parallel_size, [1]),
        "decode_context_parallel_size": (parallel.decode_context_parallel_size, [1]),
        "prefill_context_parallel_size": (parallel.prefill_context_parallel_size, [1]),
        "enable_eplb": (parallel.enable_eplb, [False]),
        "attention_backend": (attention.backend and attention.backend.name, [None]),
        "attention_config.backend_per_kind": (attention.backend_per_kind, [{}]),
        "attention_config.hisparse_config": (attention.hisparse_config, [None]),
        "attention_config.indexer_kv_dtype": (attention.indexer_kv_dtype, indexer_dtypes),
        "attention_config.indexer_logits_dtype": (attention.indexer_logits_dtype, ["auto", "float32"]),
        "attention_config.use_non_causal": (attention.use_non_causal, [False]),
        "is_causal in the model's config": (getattr(model.hf_config, "is_causal", True), [True]),
        "llama_4_scaling in the model's config": (getattr(model.hf_config, "llama_4_scaling", None), [None]),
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
