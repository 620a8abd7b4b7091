"""Generates with vLLM's offline interface, in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tiny import NEW_TOKENS, PROMPTS, VOCABULARY

# A step holds 64 tokens and 4 sequences, so that prompts go through in chunks, beside other sequences' decoding.
OPTIONS = dict(
    skip_tokenizer_init=True, dtype="float32", max_model_len=256, max_num_batched_tokens=64, max_num_seqs=4,
    kv_cache_memory_bytes=8 << 20, max_logprobs=VOCABULARY, disable_log_stats=False,
)  # fmt: skip


def generate(folder, environment=None, **options):
    """Each prompt's `tokens` and their `log_probabilities`, and vLLM's counters."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, __file__, result.name, json.dumps(OPTIONS | options | {"model": str(folder)})]
        environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environment or {})
        subprocess.run(command, env=environment, check=True, timeout=900)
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
        "largest_allocation": profile and max(event.self_cpu_memory_usage for event in profile.events()),
        "tokens": [list(answer.token_ids) for answer in answers],
        "log_probabilities": [
            [[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs] for answer in answers
        ],
    } | {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_generate(json.loads(sys.argv[2]))))
