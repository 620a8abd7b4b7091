"""Runs vLLM's offline interface, or its server, in a process of its own.

Importing vLLM costs more than running a tiny model, so one process imports it and each engine is a fork of that.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from tiny import NEW_TOKENS, PROMPTS, VOCABULARY

# A step holds 64 tokens and 4 sequences, so that prompts go through in chunks, beside other sequences' decoding.
OPTIONS = dict(
    skip_tokenizer_init=True, dtype="float32", max_model_len=256, max_num_batched_tokens=64, max_num_seqs=4,
    kv_cache_memory_bytes=64 << 20, max_logprobs=VOCABULARY, disable_log_stats=False,
)  # fmt: skip
# vLLM's default pins each rank to a NUMA node, less one core.
UNPINNED = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# Loads the kernels that rig/ builds from vLLM's sources.
STOCK_KERNELS = {"RIG_KERNELS": "1"}
# The runner of vLLM's x86 build, with Triton's interpreter in place of triton-cpu. Only it has speculative decoding.
TRITON_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} | STOCK_KERNELS
SLOW_IMPORTS = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.deepseek_mtp",
    "vllm.models.deepseek_v4.cpu.model",
)


def generate(folder, environment=None, **options):
    """Each prompt's `tokens` and their `log_probabilities`, and vLLM's counters."""
    return run(generate_here, folder, environment, **options)


def run(task, folder, environment=None, **options):
    """What `task(options)` gives in a process that has imported vLLM."""
    parent = _parent(has_triton="speculative_config" in options)
    result = parent.submit(_fork, task, environment or {}, OPTIONS | options | {"model": str(folder)}).result()
    if isinstance(result, Exception):
        raise result
    return result


@contextlib.contextmanager
def command(*arguments):
    """Runs `vllm` with these arguments meanwhile, and gives a function that tells whether it still does."""
    parent = _parent(has_triton=False)
    group = parent.submit(_start, [str(argument) for argument in arguments]).result()
    try:
        yield lambda: parent.submit(_is_running, group).result()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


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
    # An engine's ranks are forks too, although vLLM's CPU platform asks for new interpreters.
    importlib.import_module("vllm.envs").environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


def _fork(task, environment, options):
    with tempfile.NamedTemporaryFile("rb") as result:

        def run():
            os.environ.update(environment)
            try:
                answer = task(options)
            except ValueError as refusal:
                answer = ValueError(str(refusal))
            Path(result.name).write_bytes(pickle.dumps(answer))

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(timeout=900)
        process.kill()
        assert process.exitcode == 0, "the engine failed or hung; see its output"
        return pickle.load(result)


def _start(arguments):
    importlib.import_module("vllm.entrypoints.cli.serve")

    def run():
        os.setsid()
        os.environ.update(UNPINNED, VLLM_ENABLE_V1_MULTIPROCESSING="1")
        with mock.patch.object(sys, "argv", ["vllm", *arguments]):
            importlib.import_module("vllm.entrypoints.cli.main").main()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process.pid


def _is_running(pid):
    return pid in [child.pid for child in multiprocessing.active_children()]


def generate_here(options):
    from vllm import LLM, SamplingParams

    profile = torch.profiler.profile(profile_memory=True) if options.pop("profile", False) else None
    llm = LLM(**options)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False, logprobs=VOCABULARY)
    with profile or contextlib.nullcontext():
        requests = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    answers = [request.outputs[0] for request in requests]
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    caches = [layer.kv_cache for layer in layers if len(getattr(layer, "kv_cache", ()))]
    events = profile.profiler.kineto_results.events() if profile else []
    return {
        "row_bytes": sorted({cache[0, 0].nbytes for cache in caches}),
        "largest_allocation": max((event.nbytes() for event in events), default=None),
        "operators": {event.name() for event in events},
        "tokens": [list(answer.token_ids) for answer in answers],
        "log_probabilities": [
            [[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs] for answer in answers
        ],
    } | {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}


def expected_after(checkpoint, answers, model=None):
    return torch.stack([checkpoint.log_probabilities(*pair, model) for pair in zip(PROMPTS, answers, strict=True)])


def generate_and_check(checkpoint, environment=None, task=generate_here, **options):
    """With no cache rounded, vLLM must give transformers' tokens and its log-probabilities."""
    options.setdefault("attention_config", dict(indexer_kv_dtype="float32"))
    result = run(task, checkpoint.folder, environment, **options)
    assert result["tokens"] == checkpoint.greedy
    expected = expected_after(checkpoint, checkpoint.greedy)
    torch.testing.assert_close(torch.tensor(result["log_probabilities"]), expected, rtol=0, atol=1e-4)
    return result


def generate_as_with_amx(options):
    with mock.patch("mie_ops_vllm.has_amx_kernels", return_value=True):
        return generate_here(options)
