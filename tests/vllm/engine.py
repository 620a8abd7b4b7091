"""Generates with vLLM's offline interface, in a process of its own.

Importing vLLM costs more than running a tiny model, so one process imports it and each engine is a fork of that.
"""

import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tiny import NEW_TOKENS, PROMPTS, VOCABULARY

# A step holds 64 tokens and 4 sequences, so that prompts go through in chunks, beside other sequences' decoding.
OPTIONS = dict(
    skip_tokenizer_init=True, dtype="float32", max_model_len=256, max_num_batched_tokens=64, max_num_seqs=4,
    kv_cache_memory_bytes=8 << 20, max_logprobs=VOCABULARY, disable_log_stats=False,
)  # fmt: skip
# The runner of vLLM's x86 build, with Triton's interpreter in place of triton-cpu. Only it has speculative decoding.
TRITON_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
SLOW_IMPORTS = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.deepseek_mtp",
)


def generate(folder, environment=None, **options):
    """Each prompt's `tokens` and their `log_probabilities`, and vLLM's counters."""
    parent = _parent(has_triton="speculative_config" in options)
    return parent.submit(_fork, environment or {}, OPTIONS | options | {"model": str(folder)}).result()


@functools.cache
def _parent(has_triton):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_vllm, (has_triton,))


def _import_vllm(has_triton):
    os.environ.update(TRITON_RUNNER if has_triton else {}, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    gc.disable()
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    # The ranks of a tensor-parallel engine are forks too, although vLLM's CPU platform asks for new interpreters.
    importlib.import_module("vllm.envs").environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


def _fork(environment, options):
    with tempfile.NamedTemporaryFile("r") as result:

        def run():
            os.environ.update(environment)
            Path(result.name).write_text(json.dumps(_generate(options)))

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(timeout=900)
        process.kill()
        assert process.exitcode == 0, "the engine failed or hung; see its output"
        return json.load(result)


def _generate(options):
    from vllm import LLM, SamplingParams

    profile = torch.profiler.profile(profile_memory=True) if options.pop("profile", False) else None
    llm = LLM(**options)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False, logprobs=VOCABULARY)
    with profile or contextlib.nullcontext():
        requests = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    answers = [request.outputs[0] for request in requests]
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {
        "row_bytes": sorted({layer.kv_cache[0, 0].nbytes for layer in layers if hasattr(layer, "kv_cache")}),
        "largest_allocation": profile and max(event.nbytes() for event in profile.profiler.kineto_results.events()),
        "tokens": [list(answer.token_ids) for answer in answers],
        "log_probabilities": [
            [[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs] for answer in answers
        ],
    } | {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
