"""Times vLLM on two layers of DeepSeek-V3.2 at their real width, and prints a Markdown table. Run `make bench-vllm`.

Weights are random and the vocabulary is small. Two cores would need hours to prefill these contexts, so the caches hold
random rows, and the model is skipped while the scheduler takes the prompts in. The measured steps are whole.

Glue is the plugin's layer and metadata builder, with the rotations, less their calls to vLLM's layers. Memory is the
peak resident size above that of the idle engine, whose weights and caches are all resident.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.layernorm import LayerNorm, RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from machine import describe, kernel_figure, reset_peak_memory
from mie_ops.integrations.vllm import _backend, _layer

CHUNK = 256
PARTS = ("kernels", "products", "glue", "rest")


class Clock:
    """Charges each moment to the innermost timed function."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._open = [""]

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._open.append(part)
            start = time.perf_counter()
            result = function(*args, **kwargs)
            elapsed = time.perf_counter() - start
            self.seconds[self._open.pop()] += elapsed
            self.seconds[self._open[-1]] -= elapsed
            return result

        return call


def instrumented() -> Clock:
    clock = Clock()
    targets: list[tuple[str, Any, str]] = [
        ("kernels", torch.ops.mie_ops.lightning_indexer, "default"),
        ("kernels", torch.ops.mie_ops.norm_rope_cache, "default"),
        ("kernels", torch.ops.mie_ops.npu_rotary_mul, "default"),
        ("kernels", torch.ops.mie_ops.npu_sparse_flash_attention, "default"),
        ("products", UnquantizedLinearMethod, "apply"),
        ("products", torch, "bmm"),
        ("glue", _layer.SparseAttention, "forward"),
        ("glue", _backend.BatchBuilder, "build"),
        ("glue", _backend.SparseImpl, "forward_mqa"),
        ("rest", MLAAttention, "forward_impl"),
        ("rest", RMSNorm, "forward"),
        ("rest", LayerNorm, "forward"),
    ]
    for part, owner, name in targets:
        setattr(owner, name, clock.timed(part, getattr(owner, name)))
    return clock


def caches(llm: Any) -> list[torch.Tensor]:
    return [layer.kv_cache for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()]


def start(options: argparse.Namespace) -> Any:
    dtype, context, batch = options.dtype, max(options.contexts), max(options.batches)
    config = transformers.DeepseekV32Config(
        num_hidden_layers=2,
        intermediate_size=options.mlp_size,
        vocab_size=1024,
        architectures=["DeepseekV32ForCausalLM"],
    )
    length = context + 1024
    row_bytes = (config.kv_lora_rank + config.qk_rope_head_dim + config.index_head_dim) * getattr(torch, dtype).itemsize
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        llm = LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, dtype=dtype, max_model_len=length,
            max_num_seqs=batch, max_num_batched_tokens=batch * CHUNK, long_prefill_token_threshold=CHUNK,
            enforce_eager=True, enable_prefix_caching=False, kv_cache_memory_bytes=2 * (batch + 1) * length * row_bytes,
            kv_cache_dtype=options.kv_cache_dtype, attention_config=dict(indexer_kv_dtype=options.indexer_kv_dtype),
        )  # fmt: skip
    for cache in caches(llm):
        size = (
            config.index_head_dim
            if cache.shape[2] < config.kv_lora_rank
            else config.kv_lora_rank + config.qk_rope_head_dim
        )
        for slots in torch.arange(cache.shape[0] * cache.shape[1]).split(8192):
            _backend.store(cache, slots, torch.randn(len(slots), size))
    # vLLM's dummy weights are near zero, which would make every pick a tie.
    for weight in llm.apply_model(lambda model: model)[0].parameters():
        weight.data.normal_(1 if weight.ndim == 1 else 0, 0.02)
    return llm


def measure(llm: Any, clock: Clock, context: int, batch: int, steps: int, is_prefill: bool) -> str:
    """One row: `steps` of decoding after `context` tokens, or the context's last chunks."""
    engine, [model] = llm.llm_engine, llm.apply_model(lambda model: model)
    scheduler = engine.engine_core.engine_core.scheduler
    sampling = SamplingParams(temperature=0, max_tokens=steps + 2, ignore_eos=True, detokenize=False)
    names = [f"{context}-{batch}-{is_prefill}-{at}" for at in range(batch)]
    for name in names:
        engine.add_request(name, {"prompt_token_ids": torch.randint(1024, (context,)).tolist()}, sampling)
    scheduler.max_num_scheduled_tokens = batch * CHUNK
    hidden = torch.randn(batch * CHUNK, model.config.hidden_size, dtype=engine.model_config.dtype)
    with mock.patch.object(model, "forward", lambda positions, **_: hidden[: len(positions)]):
        for _ in range(context // CHUNK - (steps if is_prefill else 0)):
            engine.step()
    assert is_prefill or [request.num_output_tokens for request in scheduler.running] == [1] * batch

    idle, timings = reset_peak_memory(), []
    for _ in range(steps):
        clock.seconds.clear()
        clock.timed("rest", engine.step)()
        timings.append([clock.seconds[part] for part in PARTS])
    peak = kernel_figure("/proc/self/status", "VmHWM") - idle
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()

    parts = [statistics.median(column) for column in zip(*timings, strict=True)]
    step, tokens = sum(parts), batch * (CHUNK if is_prefill else 1)
    kind = f"prefill of {CHUNK}" if is_prefill else f"decode, batch {batch}"
    cells = [kind, context, f"{tokens / step:.1f}", f"{step * 1e3:.0f}", *(f"{part / step:.1%}" for part in parts)]
    return "| " + " | ".join(map(str, [*cells, f"{peak / 2**20:.0f}"])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--indexer-kv-dtype", choices=["fp8", "bf16", "float32"], default="fp8")
    parser.add_argument("--mlp-size", type=int, default=18432, help="a small one leaves the attention alone")
    parser.add_argument("--contexts", type=int, nargs="+", default=[4096, 65536], help=f"multiples of {CHUNK}")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=20, help="decoding steps, of which the median counts")
    options = parser.parse_args()

    # The engine must run in this process to be timed.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    clock, llm = instrumented(), start(options)
    rows = [measure(llm, clock, n, batch, options.steps, False) for batch in options.batches for n in options.contexts]
    rows += [measure(llm, clock, n, 1, 3, True) for n in options.contexts]
    cached = sum(cache[0, 0].nbytes for cache in caches(llm)) // 2
    print(f"\n{describe()}, {options.dtype}, {cached} cached bytes per token and layer\n")
    print("| Step | Context | Tokens/s | ms | Our kernels | Matrix products | Glue | Rest of vLLM | Memory, MiB |")
    print("| --- |" + " --: |" * 8, *rows, sep="\n")


if __name__ == "__main__":
    main()
