"""Random tensors under the names, shapes and dtypes that each family's released files have."""

import torch
from torch import Tensor

from checkpoints import formats
from checkpoints.configs import Config
from checkpoints.formats import Format, bf16

BF16, F32 = torch.bfloat16, torch.float32


class Writer:
    """Collects the tensors as they are stored, and if asked their f32 twins."""

    def __init__(self, quantise: Format, has_twin: bool) -> None:
        self.quantise, self.has_twin = quantise, has_twin
        self.stored: dict[str, Tensor] = {}
        self.twin: dict[str, Tensor] = {}

    def plain(self, name: str, values: Tensor, dtype: torch.dtype) -> None:
        self.stored[name] = values.to(dtype, copy=True)
        if self.has_twin:
            self.twin[name] = self.stored[name].to(F32 if dtype.is_floating_point else dtype, copy=True)

    def norm(self, name: str, size: int, dtype: torch.dtype = BF16) -> None:
        self.plain(f"{name}.weight", (1 + 0.1 * torch.randn(size)).to(BF16), dtype)

    def linear(self, name: str, rows: int, columns: int, quantise: Format | None = None, gain: float = 1.0) -> None:
        # Blocks differ in size by up to four times, so that a misplaced scale shows.
        sizes = gain * columns**-0.5 * 2 ** (2 * torch.rand(-(-rows // 128), -(-columns // 32)) - 1)
        weight = torch.randn(rows, columns) * formats.spread(sizes, (rows, columns), (128, 32))
        parts, value = (quantise or self.quantise)(weight)
        self.stored |= {f"{name}.{key}": part for key, part in parts.items()}
        if self.has_twin:
            self.twin[f"{name}.weight"] = value


def latent_model(config: Config, out: Writer, indexer: Format) -> None:
    """DeepSeek-V3.2 and GLM. The layers past `num_hidden_layers` draft tokens."""
    is_deepseek = config["model_type"] == "deepseek_v32"
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    depth, experts, norms = config["num_hidden_layers"], config["n_routed_experts"], F32 if is_deepseek else BF16
    nope, value = config["qk_nope_head_dim"], config["v_head_dim"]

    def mlp(name: str, width: int) -> None:
        out.linear(f"{name}.gate_proj", width, hidden)
        out.linear(f"{name}.up_proj", width, hidden)
        out.linear(f"{name}.down_proj", hidden, width)

    out.plain("model.embed_tokens.weight", torch.randn(config["vocab_size"], hidden), BF16)
    out.linear("lm_head", config["vocab_size"], hidden, bf16, 2.0)
    out.norm("model.norm", hidden, norms)
    for index in range(depth + config["num_nextn_predict_layers"]):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        out.norm(f"{layer}.input_layernorm", hidden, norms)
        out.norm(f"{layer}.post_attention_layernorm", hidden, norms)
        out.norm(f"{attention}.q_a_layernorm", rank, norms)
        out.norm(f"{attention}.kv_a_layernorm", 512, norms)
        out.linear(f"{attention}.q_a_proj", rank, hidden)
        out.linear(f"{attention}.q_b_proj", heads * (nope + 64), rank)
        out.linear(f"{attention}.kv_a_proj_with_mqa", 576, hidden)
        out.linear(f"{attention}.kv_b_proj", heads * (nope + value), 512)
        out.linear(f"{attention}.o_proj", hidden, heads * value)
        out.linear(f"{attention}.indexer.wq_b", config["index_n_heads"] * 128, rank, indexer)
        out.linear(f"{attention}.indexer.wk", 128, hidden, indexer)
        out.linear(f"{attention}.indexer.weights_proj", config["index_n_heads"], hidden, bf16)
        out.norm(f"{attention}.indexer.k_norm", 128, norms)
        out.plain(f"{attention}.indexer.k_norm.bias", (0.1 * torch.randn(128)).to(BF16), norms)
        if index < config["first_k_dense_replace"]:
            mlp(f"{layer}.mlp", config["intermediate_size"])
        else:
            out.linear(f"{layer}.mlp.gate", experts, hidden, bf16)
            out.plain(f"{layer}.mlp.gate.e_score_correction_bias", 0.1 * torch.randn(experts), F32)
            for name in ["shared_experts", *(f"experts.{expert}" for expert in range(experts))]:
                mlp(f"{layer}.mlp.{name}", config["moe_intermediate_size"])
        if index >= depth:
            out.linear(f"{layer}.eh_proj", hidden, 2 * hidden, bf16)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                out.norm(f"{layer}.{name}", hidden, norms)
            if is_deepseek:  # GLM ships no copies of these two
                out.plain(f"{layer}.embed_tokens.weight", out.stored["model.embed_tokens.weight"], BF16)
                out.plain(f"{layer}.shared_head.head.weight", out.stored["lm_head.weight"], BF16)


def v4_model(config: Config, out: Writer) -> None:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    depth, experts, width = config["num_hidden_layers"], config["n_routed_experts"], config["moe_intermediate_size"]
    streams, groups, vocabulary = config["hc_mult"], config["o_groups"], config["vocab_size"]
    routed = formats.mxfp4 if config["expert_dtype"] == "fp4" else out.quantise

    def mixer(name: str, rows: int, scales: int) -> None:
        out.plain(f"{name}_fn", torch.randn(rows, streams * hidden) * (streams * hidden) ** -0.5, F32)
        out.plain(f"{name}_base", 0.3 * torch.randn(rows), F32)
        out.plain(f"{name}_scale", 0.5 + torch.rand(scales), F32)

    def compressor(name: str, ratio: int, size: int) -> None:
        wide = size * (2 if ratio == 4 else 1)
        out.plain(f"{name}.ape", 0.3 * torch.randn(ratio, wide), F32)
        out.norm(f"{name}.norm", size)
        out.linear(f"{name}.wkv", wide, hidden, bf16)
        out.linear(f"{name}.wgate", wide, hidden, bf16)

    def mlp(name: str, quantise: Format) -> None:
        # Large enough that `swiglu_limit` clamps some channels.
        out.linear(f"{name}.w1", width, hidden, quantise, 5.0)
        out.linear(f"{name}.w3", width, hidden, quantise, 5.0)
        out.linear(f"{name}.w2", hidden, width, quantise, 0.04)

    out.plain("embed.weight", torch.randn(vocabulary, hidden), BF16)
    out.linear("head", vocabulary, hidden, bf16, 2.0)
    out.norm("norm", hidden)
    mixer("hc_head", streams, 1)
    for index in range(depth + config["num_nextn_predict_layers"]):
        layer, ratio = f"layers.{index}" if index < depth else f"mtp.{index - depth}", config["compress_ratios"][index]
        for part in ("attn", "ffn"):
            out.norm(f"{layer}.{part}_norm", hidden)
            mixer(f"{layer}.hc_{part}", streams * (streams + 2), 3)
        out.plain(f"{layer}.attn.attn_sink", torch.randn(heads), F32)
        out.norm(f"{layer}.attn.q_norm", rank)
        out.norm(f"{layer}.attn.kv_norm", 512)
        out.linear(f"{layer}.attn.wq_a", rank, hidden)
        out.linear(f"{layer}.attn.wq_b", heads * 512, rank)
        out.linear(f"{layer}.attn.wkv", 512, hidden)
        out.linear(f"{layer}.attn.wo_a", groups * config["o_lora_rank"], heads * 512 // groups, gain=3.0)
        out.linear(f"{layer}.attn.wo_b", hidden, groups * config["o_lora_rank"])
        if ratio:
            compressor(f"{layer}.attn.compressor", ratio, 512)
        if ratio == 4:
            compressor(f"{layer}.attn.indexer.compressor", ratio, 128)
            out.linear(f"{layer}.attn.indexer.wq_b", config["index_n_heads"] * 128, rank)
            out.linear(f"{layer}.attn.indexer.weights_proj", config["index_n_heads"], hidden, bf16)
        out.linear(f"{layer}.ffn.gate", experts, hidden, bf16)
        if index < config["num_hash_layers"]:
            table = torch.rand(vocabulary, experts).argsort(1)[:, : config["num_experts_per_tok"]]
            out.plain(f"{layer}.ffn.gate.tid2eid", table.contiguous(), torch.int64)
        else:
            out.plain(f"{layer}.ffn.gate.bias", 0.1 * torch.randn(experts), F32)
        mlp(f"{layer}.ffn.shared_experts", out.quantise)
        for expert in range(experts):
            mlp(f"{layer}.ffn.experts.{expert}", routed)
        if index >= depth:
            mixer(f"{layer}.hc_head", streams, 1)
            for name in ("enorm", "hnorm", "norm"):
                out.norm(f"{layer}.{name}", hidden)
            out.linear(f"{layer}.e_proj", hidden, hidden)
            out.linear(f"{layer}.h_proj", hidden, hidden)
