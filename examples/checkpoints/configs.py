"""The keys of each family's released `config.json`. A head has its real sizes; widths and counts are tiny."""

from typing import Any

Config = dict[str, Any]

_COMMON: Config = dict(
    attention_bias=False, attention_dropout=0.0, hidden_act="silu", initializer_range=0.02, tie_word_embeddings=False,
    use_cache=True, norm_topk_prob=True, topk_method="noaux_tc", n_shared_experts=1, num_nextn_predict_layers=1,
    qk_rope_head_dim=64, index_head_dim=128, index_n_heads=32, index_topk=32, vocab_size=256, hidden_size=256,
    moe_intermediate_size=256, n_routed_experts=8, num_experts_per_tok=2, q_lora_rank=128, num_attention_heads=4,
    max_position_embeddings=4096, eos_token_id=1,
)  # fmt: skip
_LATENT: Config = _COMMON | dict(
    ep_size=1, first_k_dense_replace=1, intermediate_size=512, kv_lora_rank=512, moe_layer_freq=1, num_hidden_layers=3,
    num_key_value_heads=4, routed_scaling_factor=2.5, scoring_func="sigmoid",
)  # fmt: skip
_YARN: Config = dict(beta_fast=32, beta_slow=1, type="yarn")

V32: Config = _LATENT | dict(
    architectures=["DeepseekV32ForCausalLM"], model_type="deepseek_v32", bos_token_id=0, n_group=4, topk_group=2,
    qk_nope_head_dim=128, v_head_dim=128, rms_norm_eps=1e-6, rope_theta=10000, torch_dtype="bfloat16",
    rope_scaling=_YARN | dict(factor=40, mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=4096),
    max_position_embeddings=163840, transformers_version="4.44.2",
)  # fmt: skip
GLM: Config = _LATENT | dict(
    architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa", dtype="bfloat16", head_dim=64, n_group=1,
    topk_group=1, indexer_rope_interleave=True, rope_interleave=True, qk_head_dim=256, qk_nope_head_dim=192,
    v_head_dim=256, rms_norm_eps=1e-5, rope_parameters=dict(rope_theta=1000000, rope_type="default"), pad_token_id=1,
    pretraining_tp=1, transformers_version="5.4.0",
)  # fmt: skip
V4: Config = _COMMON | dict(
    architectures=["DeepseekV4ForCausalLM"], model_type="deepseek_v4", bos_token_id=0, expert_dtype="fp4", hc_eps=1e-6,
    hc_mult=4, hc_sinkhorn_iters=20, head_dim=512, num_hidden_layers=4, num_hash_layers=1, num_key_value_heads=1,
    o_groups=2, o_lora_rank=128, rms_norm_eps=1e-6, rope_theta=10000, routed_scaling_factor=1.5, sliding_window=128,
    rope_scaling=_YARN | dict(factor=16, original_max_position_embeddings=65536), max_position_embeddings=1048576,
    scoring_func="sqrtsoftplus", swiglu_limit=10.0, torch_dtype="bfloat16", transformers_version="4.57.1",
    compress_rope_theta=160000, compress_ratios=[0, 4, 128, 4, 0],
)  # fmt: skip


def kept_by_glm(config: Config) -> list[str]:
    """What GLM's FP8 files list as unquantised. They call `weights_proj` `indexers_proj`, which names no module."""
    attention = ("q_a_layernorm", "kv_a_layernorm", "indexer.k_norm", "indexer.k_norm.bias", "indexers_proj")
    parts = ["input_layernorm", "post_attention_layernorm", "mlp.gate", "mlp.gate.e_score_correction_bias"]
    parts += [f"self_attn.{part}" for part in attention]
    depth = config["num_hidden_layers"]
    kept = [f"model.layers.{index}.{part}" for index in range(depth + 1) for part in parts]
    kept += [f"model.layers.{depth}.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    return ["lm_head", "model.embed_tokens", "model.norm", *kept]
