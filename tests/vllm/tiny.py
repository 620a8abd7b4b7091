"""Tiny random models, as transformers saves them or in the released formats, with transformers' own answers."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

import checkpoints

NEW_TOKENS = 12
VOCABULARY = 256
# Rounding in f32 moves a score by about 1e-6, so it can decide a close contest for the last pick or expert.
LEAST_MARGIN = 1e-5
# With 32 indexer heads no score is exactly 0, so there are no ties for the two sides to break differently.
COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=64, moe_intermediate_size=64, num_attention_heads=4,
    num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=48, qk_rope_head_dim=16, qk_nope_head_dim=24, v_head_dim=40,
    index_n_heads=32, index_head_dim=32, index_topk=24, n_routed_experts=8, num_experts_per_tok=2, rms_norm_eps=1e-6,
    max_position_embeddings=512, initializer_range=0.1, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
YARN = dict(
    rope_type="yarn", rope_theta=10000.0, factor=4.0, original_max_position_embeddings=128, beta_fast=32.0,
    beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0,
)  # fmt: skip
SHORT_YARN = dict(factor=4, original_max_position_embeddings=128)
FAMILIES = {
    "DeepseekV32": dict(num_hidden_layers=2, first_k_dense_replace=1, n_group=4, topk_group=2, rope_parameters=YARN),
    "GlmMoeDsa": dict(
        num_hidden_layers=4,
        mlp_layer_types=["dense", "dense", "sparse", "sparse"],
        indexer_types=["full", "shared", "full", "shared"],
    ),
}
# The row sizes of released models, which vLLM's FP8 caches need.
RELEASED_ROWS = dict(kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128)
# GLM's own epsilon is 1e-5, which vLLM gives to all its norms, while transformers keeps 1e-6 for the two latent ones.
# That moves the indexer's scores by 1e-5, enough to change a pick. Short tables of angles only save time.
RELEASED = dict(rms_norm_eps=1e-6, max_position_embeddings=512, eos_token_id=None, pad_token_id=None)
RELEASED_FAMILIES = {
    "v32": dict(num_hidden_layers=2, rope_scaling=checkpoints.configs.V32["rope_scaling"] | SHORT_YARN),
    "glm": dict(num_hidden_layers=2),
    "v4": dict(
        num_hidden_layers=3,
        num_hash_layers=2,
        compress_ratios=[0, 128, 4, 0],
        index_topk=16,
        rope_scaling=checkpoints.configs.V4["rope_scaling"] | SHORT_YARN,
    ),
}


def _prompts():
    """Shorter and longer than the picks, a page and a chunk. The last two share 140 tokens."""
    generator = torch.Generator().manual_seed(0)
    *alone, prefix = (torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in (1, 5, 30, 127, 200, 140))
    return [*alone, [*prefix, 7, 8, 9], [*prefix, 11]]


PROMPTS = _prompts()


@dataclass
class Checkpoint:
    folder: Path
    model: torch.nn.Module
    greedy: list[list[int]]  # what follows each prompt

    def in_bf16(self):
        return type(self.model).from_pretrained(self.model.name_or_path or self.folder, dtype=torch.bfloat16)

    @torch.no_grad()
    def log_probabilities(self, prompt, answer, model=None):
        """[answer's tokens, vocabulary], each given the answer so far."""
        logits = (model or self.model)(torch.tensor([prompt + answer[:-1]])).logits
        return logits[0, len(prompt) - 1 :].float().log_softmax(1)


class Margin(TorchFunctionMode):
    """Finds the least gap, over all calls of `topk`, between the last score taken and the best one left."""

    least = torch.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and (count := result.values.shape[-1]) < args[0].shape[-1]:
            taken, left = args[0].topk(count + 1).values[..., -2:].unbind(-1)
            is_masked = left <= torch.finfo(left.dtype).min
            self.least = min(self.least, (taken - left).masked_fill(is_masked, torch.inf).min().item())
        return result


def save(kind, folder, **sizes):
    """Saves the first random model whose picks and experts, on these prompts, do not depend on rounding.

    A kind is one of `FAMILIES`, or one of the released formats. The answers then come from its float twin.
    """
    for seed in itertools.count():
        model = (_saved_by_transformers if kind in FAMILIES else _twin_of_released)(kind, folder, seed, sizes)
        answers = []
        with Margin() as margin:
            while margin.least > LEAST_MARGIN:
                if len(answers) == len(PROMPTS):
                    return Checkpoint(folder, model, answers)
                answer = model.generate(torch.tensor([PROMPTS[-1 - len(answers)]]), max_new_tokens=NEW_TOKENS)
                answers.insert(0, answer[0, -NEW_TOKENS:].tolist())


def _twin_of_released(kind, folder, seed, sizes):
    sizes = RELEASED | RELEASED_FAMILIES[kind.split("-")[0]] | sizes
    checkpoints.save(kind, folder, folder / "twin", seed, **sizes)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=torch.float32)


def _saved_by_transformers(family, folder, seed, sizes):
    config = getattr(transformers, f"{family}Config")(**COMMON | FAMILIES[family] | sizes)
    model = _random_model(family, config, seed)
    model.save_pretrained(folder)
    _add_drafting_layer(folder, config)
    return model


@torch.no_grad()
def _random_model(family, config, seed):
    torch.manual_seed(seed)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, tensor in model.state_dict().items():
        if "norm" in name or "bias" in name:
            tensor.add_(0.1 * torch.randn_like(tensor))
        # bf16 then loads the very same weights.
        tensor.copy_(tensor.bfloat16())
    return model


def _add_drafting_layer(folder, config):
    """Released checkpoints end in a multi-token prediction layer, which transformers does not have."""
    weights, width = load_file(folder / "model.safetensors"), config.hidden_size
    source = max(int(name.split(".")[2]) for name in weights if ".indexer." in name)
    prefix = f"model.layers.{source}."
    layer = {name.removeprefix(prefix): x.clone() for name, x in weights.items() if name.startswith(prefix)}
    layer |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {
        "eh_proj.weight": 0.1 * torch.randn(width, 2 * width),
        "embed_tokens.weight": weights["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": weights["lm_head.weight"].clone(),
    }
    weights |= {f"model.layers.{config.num_hidden_layers}.{name}": x for name, x in layer.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config.num_nextn_predict_layers = 1
    config.save_pretrained(folder)
