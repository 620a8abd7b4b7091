"""Times one layer of each model family before and after `apply`, and prints a Markdown table. Linux only.

Layers have random weights and their real width, and run one sequence. A mixture of experts has only as much width as a
token uses. The DeepSeek families prefill, where the unpatched layer's memory is quadratic in the length, and V3.2 also
decodes one token. Wan 1.3B denoises a 480p video of 17 frames, and Flux a 1024 x 1024 image.

"Attention" is the self-attention module with its indexer, norms and rotations, but not the projections into and out of
it, which `apply` does not touch. Its share is of the unpatched layer. Memory is the peak resident size above that at
the start. Both sides run in one process, and each gives freed memory back to the system first.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import nn
from tqdm import tqdm

import tables
from machine import describe, kernel_figure, reset_peak_memory
from mie_ops import integrations
from results import save


@dataclass
class Subject:
    """A model of one layer, with small embeddings and few experts around it."""

    model: nn.Module
    layer: nn.Module
    attention: nn.Module
    inputs: Callable[[int], dict[str, Any]]
    patches: dict[str, Callable[[], integrations.Patch]]
    tokens: int


def language_model(family: str, heads: int, tokens: int, options: argparse.Namespace, **settings: Any) -> Subject:
    config_class = getattr(transformers, f"{family}Config")
    settings |= {"num_hidden_layers": 1, "vocab_size": 256, "num_attention_heads": heads}
    if options.quick:
        settings |= {"hidden_size": 256, "q_lora_rank": 64, "index_topk": 32, "moe_intermediate_size": 64}
    model = transformers.AutoModel.from_config(config_class(**settings), dtype=options.dtype)
    return Subject(
        model,
        model.layers[0],
        model.layers[0].self_attn,
        lambda tokens: {"input_ids": torch.randint(256, (1, tokens))},
        {"": partial(integrations.transformers.apply, model)},
        options.tokens or (256 if options.quick else tokens),
    )


def latent_attention(family: str, heads: int, tokens: int, options: argparse.Namespace) -> Subject:
    heads = options.heads or heads
    return language_model(family, heads, tokens, options, num_key_value_heads=heads, intermediate_size=9 * 2048)


def decoding(options: argparse.Namespace) -> Subject:
    """The cache holds random rows."""
    subject = latent_attention("DeepseekV32", 128, 1, options)
    config: Any = subject.model.config

    def inputs(tokens: int) -> dict[str, Any]:
        cache, sizes = transformers.DynamicCache(config=config), (config.kv_lora_rank, config.qk_rope_head_dim)
        cache.update(*(torch.randn(1, 1, tokens, size, dtype=options.dtype) for size in sizes), 0)
        keys = torch.randn(1, tokens, config.index_head_dim, dtype=options.dtype)
        cache.update_compressed_states(keys, 0, torch.arange(tokens + 1)[None], tokens)
        return {"input_ids": torch.randint(256, (1, 1)), "cache": cache}

    subject.inputs, subject.tokens = inputs, 512 if options.quick else 16384
    return subject


def deepseek_v4(options: argparse.Namespace) -> Subject:
    """A layer with an indexer."""
    layers = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 6, "o_groups": 1 if options.quick else 8}
    return language_model("DeepseekV4", options.heads or 64, 1024, options, **layers, **experts)


def wan(options: argparse.Namespace) -> Subject:
    heads = options.heads or 12
    model = diffusers.WanTransformer3DModel(num_attention_heads=heads, ffn_dim=heads * 8960 // 12, num_layers=1)
    model.to(options.dtype)

    def inputs(tokens: int) -> dict[str, Any]:
        # A frame of 480p has 30 x 52 tokens.
        frames, rows = max(tokens // 1560, 1), min(tokens // 52, 30)
        return {
            "hidden_states": torch.randn(1, 16, frames, 2 * rows, 104, dtype=options.dtype),
            "encoder_hidden_states": torch.randn(1, 512, 4096, dtype=options.dtype),
            "timestep": torch.tensor([500]),
        }

    patches: dict[str, Callable[[], integrations.Patch]] = {
        f", sparsity {sparsity:g}": partial(integrations.diffusers.apply, model, sparsity, protect=False)
        for sparsity in (0.0, 0.8)
    }
    block = model.blocks[0]
    return Subject(model, block, block.attn1, inputs, patches, 1560 if options.quick else 7800)


def flux(options: argparse.Namespace) -> Subject:
    heads = options.heads or 24
    model = diffusers.FluxTransformer2DModel(num_attention_heads=heads, num_layers=1, num_single_layers=0)
    model.to(options.dtype)

    def inputs(tokens: int) -> dict[str, Any]:
        return {
            "hidden_states": torch.randn(1, tokens - 512, 64, dtype=options.dtype),
            "encoder_hidden_states": torch.randn(1, 512, 4096, dtype=options.dtype),
            "pooled_projections": torch.randn(1, 768, dtype=options.dtype),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.randint(64, (tokens - 512, 3)).float(),
            "txt_ids": torch.zeros(512, 3),
        }

    block, patch = model.transformer_blocks[0], partial(integrations.diffusers.apply, model)
    return Subject(model, block, block.attn, inputs, {"": patch}, 768 if options.quick else 4608)


class Family(NamedTuple):
    title: str
    build: Callable[[argparse.Namespace], Subject]
    # It is printed if the stock layer is faster.
    reason: str = ""


ALL_KEYS = "A prompt this short picks most or all of its keys, so sparse attention has little to skip."
SMALL_SHARE = "Attention is a small part of this layer, and the rest is the same on both sides."
FAMILIES = {
    "deepseek-v32": Family("DeepSeek-V3.2", partial(latent_attention, "DeepseekV32", 128, 2560), ALL_KEYS),
    "decoding": Family("DeepSeek-V3.2, one token after", decoding),
    "glm": Family("GLM-MoE-DSA", partial(latent_attention, "GlmMoeDsa", 64, 1024), ALL_KEYS),
    "deepseek-v4": Family("DeepSeek-V4", deepseek_v4, ALL_KEYS),
    "wan": Family("Wan 1.3B", wan, SMALL_SHARE),
    "flux": Family("Flux", flux, SMALL_SHARE),
}


@dataclass
class Cost:
    seconds: float = 0.0
    start_bytes: int = 0
    peak_bytes: int = 0


class Meter:
    """Hooks that measure a layer, and the attention inside it, in one run."""

    def __init__(self) -> None:
        self.layer, self.alone = Cost(), Cost()
        self._open: list[Cost] = []

    def enter(self, cost: Cost, *_: Any) -> None:
        self._collect_peak()
        cost.start_bytes = reset_peak_memory()
        self._open.append(cost)
        cost.seconds -= time.perf_counter()

    def leave(self, *_: Any) -> None:
        self._open[-1].seconds += time.perf_counter()
        self._collect_peak()
        self._open.pop()

    def pause(self, *_: Any) -> None:
        self.alone.seconds += time.perf_counter()

    def resume(self, *_: Any) -> None:
        self.alone.seconds -= time.perf_counter()

    def _collect_peak(self) -> None:
        peak = kernel_figure("/proc/self/status", "VmHWM")
        for cost in self._open:
            cost.peak_bytes = max(cost.peak_bytes, peak - cost.start_bytes)


def projections(attention: nn.Module) -> Iterator[nn.Module]:
    """All but `kv_b_proj`, which expands the cache and so is part of the attention that `apply` replaces."""
    return (m for name, m in attention.named_modules() if isinstance(m, nn.Linear) and name != "kv_b_proj")


@torch.no_grad()
def measure(subject: Subject, tokens: int) -> Meter:
    torch.manual_seed(0)
    meter, inputs = Meter(), subject.inputs(tokens)
    gc.collect()
    with ExitStack() as hooks:
        for module, cost in ((subject.layer, meter.layer), (subject.attention, meter.alone)):
            hooks.enter_context(module.register_forward_pre_hook(partial(meter.enter, cost)))
            hooks.enter_context(module.register_forward_hook(meter.leave))
        for module in projections(subject.attention):
            hooks.enter_context(module.register_forward_pre_hook(meter.pause))
            hooks.enter_context(module.register_forward_hook(meter.resume))
        subject.model(**inputs)
    return meter


def records(title: str, subject: Subject, options: argparse.Namespace, progress: Any) -> Iterator[dict[str, Any]]:
    def warm_up() -> None:
        """Short, so that scratch memory that our operators keep between calls still counts."""
        measure(subject, 64 if hasattr(subject.model, "layers") else 520)

    def best(step: str) -> dict[str, float]:
        progress.set_description(f"{title}, {tokens} tokens, {step}")
        warm_up()
        meter = min((measure(subject, tokens) for _ in range(options.repeats)), key=lambda meter: meter.layer.seconds)
        return {"seconds": meter.layer.seconds, "attention": meter.alone.seconds, "bytes": meter.layer.peak_bytes}

    subject.model.eval()
    tokens = subject.tokens
    before = best("before")
    for variant, patch in subject.patches.items():
        with patch():
            after = best(f"after{variant}")
        yield {"title": title, "variant": variant, "tokens": tokens, "before": before, "after": after}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="family", help=f"any of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--tokens", type=int, help="of the DeepSeek families' prompts; V3.2 needs 13 GiB for 3072")
    parser.add_argument("--heads", type=int, help="attention heads; the indexer keeps all of its own")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="float32 by default, in which PyTorch is fastest on a CPU without 16-bit matrix instructions",
    )
    parser.add_argument("--repeats", type=int, default=1, help="report the fastest of this many runs")
    parser.add_argument("--quick", action="store_true", help="tiny sizes that only show that the benchmark works")
    parser.add_argument("--json", type=Path, help="also save the results there")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"unknown families {sorted(unknown)}; choose from {', '.join(FAMILIES)}")
    options.dtype = getattr(torch, options.dtype)
    options.heads = options.heads or (2 if options.quick else None)
    return options


def main() -> None:
    options = parse_options()
    results: list[dict[str, Any]] = []
    with tqdm(options.families or list(FAMILIES), unit="family", leave=False) as progress:
        for family in progress:
            title, build, _ = FAMILIES[family]
            progress.set_description(f"{title}, building")
            torch.manual_seed(0)
            results += records(title, build(options), options, progress)
    save(options.json, results)
    reasons = {family.title: family.reason for family in FAMILIES.values()}
    print(f"{describe()}, {options.dtype}", tables.layers(results, reasons), sep="\n\n")


if __name__ == "__main__":
    main()
