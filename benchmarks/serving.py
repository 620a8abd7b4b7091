"""Times vLLM on one mixture-of-experts layer of DeepSeek-V3.2 and one of V4-Flash. Run `make bench-vllm`.

The layers have their real widths and their released formats, random weights, and as many experts as memory allows. Two
cores would need hours to prefill the contexts, so the model is skipped while the scheduler takes the prompts in, and
the caches get random rows. The measured steps are whole.

"Stock" is the V3.2 layer in bf16 with vLLM's own products, around our attention, since vLLM has none for a CPU.
"""

import argparse
import functools
import importlib.metadata
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm
from vllm import LLM, SamplingParams
from vllm.forward_context import get_forward_context
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import checkpoints
import machine
import tables
from mie_ops._ops import RECORDS
from mie_ops.integrations.vllm._backend import store
from results import save

VOCABULARY, REAL_VOCABULARY = 1024, 129280
ONE_LAYER = dict(num_hidden_layers=1, num_nextn_predict_layers=0, vocab_size=VOCABULARY, index_n_heads=64)
V32 = ONE_LAYER | dict(
    hidden_size=7168, moe_intermediate_size=2048, num_attention_heads=128, num_key_value_heads=128, q_lora_rank=1536,
    num_experts_per_tok=8, n_group=8, topk_group=4, index_topk=2048, first_k_dense_replace=0,
)  # fmt: skip
V4 = ONE_LAYER | dict(
    hidden_size=4096, moe_intermediate_size=2048, num_attention_heads=64, q_lora_rank=1024, o_groups=8,
    o_lora_rank=1024, num_experts_per_tok=6, index_topk=512, num_hash_layers=0, compress_ratios=[4],
)  # fmt: skip
# The values in a row of each cache of bytes.
ROW_VALUES = {132: 128, 584: 512, 656: 576}
# It is printed if the stock layer is faster.
REASON = "The stock layer keeps bf16 weights, which are twice as large but need no decoding."


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    sizes: dict[str, Any]
    depth: int
    expert_bytes: float
    # A token's multiply-adds in the indexer and the attention, by its context.
    attention: Callable[[int], int]
    experts: int = 256

    def fitted(self, copies: float = 1.0) -> "Layer":
        """vLLM's own experts are packed into a copy at load."""
        room = 0.8 * machine.kernel_figure("/proc/meminfo", "MemAvailable") - 4e9
        counts = [count for count in (32, 64, 128, 256) if count * copies * self.expert_bytes < room]
        return replace(self, experts=max(counts, default=16))


def latent_attention(context: int) -> int:
    return 64 * 128 * context + 128 * (576 + 512) * min(context, 2048)


def window_attention(context: int) -> int:
    return 64 * 128 * context // 4 + 64 * 2 * 512 * (128 + min(context // 4, 512))


V32_FP8 = Layer("V3.2, FP8", "v32-fp8", V32, 61, 3 * 7168 * 2048, latent_attention)
V32_STOCK = replace(V32_FP8, name="V3.2, bf16, stock", kind="v32-bf16", expert_bytes=2 * V32_FP8.expert_bytes)
V4_FLASH = Layer("V4-Flash, FP8 and MXFP4", "v4-flash", V4, 43, 3 * 4096 * 2048 * 17 / 32, window_attention)


@dataclass
class Step:
    """Medians, in seconds."""

    name: str
    tokens: int
    whole: float
    layer: float
    kernels: float
    limit: float
    # The time to read the real model's head.
    head: float


class Meter:
    """Adds up the time in some functions, and finds what the layer reads and computes."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.picks = torch.empty(0)
        self.tokens = self.dense_bytes = self.dense_values = 0

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return call

    def watch(self, layer: Any) -> None:
        forward, spent = self.timed("layer", layer.forward), self.seconds

        def watched(*args: Any, **kwargs: Any) -> Any:
            spent["operators"] = 0
            result = forward(*args, **kwargs)
            spent["kernels"], self.tokens = spent["operators"], len(result[0])
            return result

        layer.forward = watched
        for name in RECORDS.keys() & dir(torch.ops.mie_ops):
            operator = getattr(torch.ops.mie_ops, name)
            operator.default = self.timed("operators", operator.default)
        routed = next(module for name, module in layer.named_modules() if name.endswith("routed_experts"))
        experts = routed.forward

        def note_picks(x: torch.Tensor, picks: torch.Tensor, *rest: Any) -> Any:
            self.picks = picks
            return experts(x, picks, *rest)

        routed.forward = note_picks

    def fill(self, model: Any, _: Any) -> None:
        """vLLM's dummy weights are near zero, which would make every pick a tie, and are slow to draw."""
        for name, parameter in model.named_parameters():
            values, count = parameter.data.view(-1), min(parameter.numel(), (1 << 20) + 64)
            if "weight_scale" in name:
                pattern = torch.full((count,), 120 if values.dtype == torch.uint8 else 0.02)
            elif values.dtype == torch.int8:
                pattern = torch.randint(-128, 128, (count,))
            else:
                deviation = 1 if values.dtype.itemsize == 1 or "embed" in name else 0.02
                pattern = deviation * torch.randn(count) + (parameter.ndim == 1)
            pattern = pattern.to(values.dtype)
            for part in values.split(count):
                part.copy_(pattern[: len(part)])
            if ".layers." in name and "routed_experts" not in name:
                self.dense_bytes += parameter.nbytes
                self.dense_values += parameter.numel()


def start(layer: Layer, meter: Meter, options: argparse.Namespace) -> Any:
    batch, is_stock = max(options.batches), layer.kind == V32_STOCK.kind
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RIG_KERNELS=str(int(is_stock)))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(DummyModelLoader, "load_weights", meter.fill),
        mock.patch("mie_ops_vllm.has_amx_kernels", return_value=is_stock),
    ):
        checkpoints.save_config(layer.kind, Path(folder), **layer.sizes, n_routed_experts=layer.experts)
        return LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=options.context + 1024,
            max_num_seqs=batch, max_num_batched_tokens=batch * options.chunk, enable_prefix_caching=False,
            long_prefill_token_threshold=options.chunk,
            kv_cache_memory_bytes=(256 << 20) + 2048 * batch * options.context,
        )  # fmt: skip


def skipped_forward(hidden: torch.Tensor, noise: torch.Tensor, positions: torch.Tensor, **_: Any) -> torch.Tensor:
    step = get_forward_context()
    for name, batch in step.attn_metadata.items():
        cache, slots = step.no_compile_layers[name].kv_cache, batch.slot_mapping
        size = ROW_VALUES[cache.shape[2]] if cache.dtype == torch.uint8 else cache.shape[2]
        store(cache, slots, noise[torch.randint(len(noise), slots.shape), :size])
    return hidden[: len(positions)]


def measure(layer: Layer, options: argparse.Namespace) -> list[Step]:
    meter = Meter()
    llm = start(layer, meter, options)
    engine, [model] = llm.llm_engine, llm.apply_model(lambda model: model)
    width, context, chunk = layer.sizes["hidden_size"], options.context, options.chunk
    hidden = torch.randn(max(options.batches) * chunk, width).bfloat16()
    skipped = functools.partial(skipped_forward, hidden, torch.randn(4096, 2048))
    meter.watch(model.model.layers[0])
    peak, rows = machine.peak_flops(), []
    kinds = [(f"decode, batch {batch}", batch, batch, options.steps) for batch in options.batches]
    for name, batch, tokens, steps in [*kinds, (f"prefill of {chunk}", 1, chunk, 3)]:
        # vLLM would give a lone request the whole budget of a step.
        engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = batch * chunk
        requests = [f"{name} {at}" for at in range(batch)]
        for request in requests:
            sampling = SamplingParams(max_tokens=steps + 2, ignore_eos=True, detokenize=False)
            engine.add_request(request, {"prompt_token_ids": torch.randint(VOCABULARY, (context,)).tolist()}, sampling)
        with mock.patch.object(model, "forward", skipped):
            for _ in range(context // chunk - (steps if tokens > batch else 0)):
                engine.step()
        rate, timings = machine.read_rate(), []
        multiply_adds = meter.dense_values + layer.attention(context)
        multiply_adds += layer.sizes["num_experts_per_tok"] * 3 * width * layer.sizes["moe_intermediate_size"]
        for _ in range(steps):
            meter.seconds.clear()
            meter.timed("step", engine.step)()
            assert meter.tokens == tokens, f"{name}: a step had {meter.tokens} tokens"
            read = meter.dense_bytes + len(meter.picks.unique()) * layer.expert_bytes
            limit = max(read / rate, 2 * tokens * multiply_adds / peak)
            timings.append([*(meter.seconds[part] for part in ("step", "layer", "kernels")), limit])
        whole, in_layer, kernels, limit = map(statistics.median, zip(*timings, strict=True))
        rows.append(Step(name, tokens, whole, in_layer, kernels, limit, 2 * REAL_VOCABULARY * width / rate))
        engine.abort_request(requests)
        while engine.has_unfinished_requests():
            engine.step()
    return rows


def records(results: list[tuple[Layer, list[Step]]]) -> list[dict[str, Any]]:
    """One for each step. The last layer is the stock one, and "stock" is its time where the two are comparable."""
    (stock, stock_steps), rows = results[-1], []
    for layer, steps in results:
        is_comparable = layer is not stock and (layer.sizes, layer.experts) == (stock.sizes, stock.experts)
        about = {"model": layer.name, "experts": layer.experts, "depth": layer.depth, "is_ours": layer is not stock}
        for step, peer in zip(steps, stock_steps, strict=True):
            rows.append({**about, **asdict(step), "stock": peer.whole if is_comparable else None})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=4096, help="a multiple of the chunk")
    parser.add_argument("--chunk", type=int, default=128, help="the tokens in a step of prefill")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=20, help="decoding steps, of which the median counts")
    parser.add_argument("--json", type=Path, help="also save the results there")
    options = parser.parse_args()

    stock, largest = V32_STOCK.fitted(copies=2), V32_FP8.fitted()
    layers = [V4_FLASH.fitted(), largest]
    layers += [replace(V32_FP8, experts=stock.experts)] * (stock.experts < largest.experts) + [stock]
    results = []
    for layer in tqdm(layers, "Layers"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            results.append((layer, process.submit(measure, layer, options).result()))
    versions = f"vLLM {importlib.metadata.version('vllm')} and PyTorch {torch.__version__}"
    figures = {"versions": versions, "context": options.context, "reason": REASON, "steps": records(results)}
    save(options.json, figures)
    print("", machine.describe(), tables.serving(figures), sep="\n\n")


if __name__ == "__main__":
    main()
