"""vLLM gives transformers' tokens, and its log-probabilities for the whole vocabulary."""

import copy
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import engine
from tiny import FAMILIES, NEW_TOKENS, PROMPTS, RELEASED_ROWS

# vLLM's default pins each rank to a NUMA node, less one core.
UNPINNED = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def expected_after(checkpoint, answers, model=None):
    return torch.stack([checkpoint.log_probabilities(*pair, model) for pair in zip(PROMPTS, answers, strict=True)])


def generate_and_check(checkpoint, environment=None, **options):
    result = engine.generate(checkpoint.folder, environment, **options)
    assert result["tokens"] == checkpoint.greedy
    expected = expected_after(checkpoint, checkpoint.greedy)
    torch.testing.assert_close(torch.tensor(result["log_probabilities"]), expected, rtol=0, atol=1e-4)
    return result


def test_chunked_prefill_and_prefix_caching_on_caches_that_are_never_copied(checkpoint):
    # The smallest of the six caches is then 25 MiB.
    result = generate_and_check(checkpoint("GlmMoeDsa"), kv_cache_memory_bytes=256 << 20, profile=True)
    assert result["prefix_cache_hits"] >= 128
    assert 0 < result["largest_allocation"] < 1 << 20


def test_preemption_in_small_pages_that_interleave_the_layers(checkpoint):
    options = dict(block_size=8, num_gpu_blocks_override=28, max_model_len=212, max_num_batched_tokens=212)
    result = generate_and_check(checkpoint("DeepseekV32"), {"VLLM_KV_CACHE_LAYOUT": "BLNHC"}, **options)
    assert result["num_preemptions"]


def test_compiled(checkpoint, tmp_path):
    environment = {
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "0",
        "VLLM_CACHE_ROOT": str(tmp_path),
        "TORCHDYNAMO_DISABLE": "0",
    }
    generate_and_check(checkpoint("GlmMoeDsa"), environment)
    assert any(tmp_path.glob("torch_compile_cache/**/model"))


def test_tensor_parallelism(checkpoint):
    generate_and_check(checkpoint("GlmMoeDsa"), UNPINNED, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("GlmMoeDsa", dict(method="ngram", prompt_lookup_min=1, prompt_lookup_max=3)),
        ("DeepseekV32", dict(method="mtp")),
    ],
    ids=["ngram", "mtp"],
)
def test_speculative_decoding(checkpoint, family, drafts):
    options = dict(speculative_config=drafts | dict(num_speculative_tokens=2), enforce_eager=True)
    result = generate_and_check(checkpoint(family), **options)
    assert result["spec_decode_num_accepted_tokens"] < result["spec_decode_num_draft_tokens"]
    # A random drafting layer is almost never right.
    assert result["spec_decode_num_accepted_tokens"] or drafts["method"] == "mtp"


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_accurate_as_in_transformers(checkpoint, family):
    """Rounding flips near ties among picks, experts and tokens on both sides, so each is measured against f32."""
    checkpoint = checkpoint(family)
    result = engine.generate(checkpoint.folder, dtype="bfloat16")
    exact = expected_after(checkpoint, result["tokens"])
    theirs = expected_after(checkpoint, result["tokens"], copy.deepcopy(checkpoint.model).bfloat16())
    ours = torch.tensor(result["log_probabilities"])
    assert (ours - exact).abs().median() < 1.25 * (theirs - exact).abs().median()


def through_fp8(rows, min_amax):
    tiles = rows.unflatten(-1, (-1, 128))
    scales = (tiles.abs().amax(-1, keepdim=True).clamp_min(min_amax) / 448).log2().ceil().exp2()
    return ((tiles / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.parametrize(
    ("family", "options", "row_bytes"),
    [
        ("DeepseekV32", dict(kv_cache_dtype="fp8"), [132, 656]),
        ("GlmMoeDsa", {}, [132, 2304]),
    ],
    ids=["both", "indexer"],
)
def test_fp8_caches_give_the_answers_of_transformers_on_rounded_rows(checkpoint, family, options, row_bytes):
    checkpoint = checkpoint(family, **RELEASED_ROWS)
    result = engine.generate(checkpoint.folder, kv_cache_memory_bytes=256 << 20, profile=True, **options)
    assert result["row_bytes"] == row_bytes and result["largest_allocation"] < 2 << 20

    def update_indexer(cache, keys, *place, update=transformers.DynamicCache.update_indexer):
        return update(cache, through_fp8(keys, 1e-4), *place)

    def update_latents(cache, latents, rope, *place, update=transformers.DynamicCache.update, **rest):
        rows = (through_fp8(latents, 0.0448), rope.bfloat16().float()) if options else (latents, rope)
        return update(cache, *rows, *place, **rest)

    with mock.patch.multiple(transformers.DynamicCache, update_indexer=update_indexer, update=update_latents):
        rounded = expected_after(checkpoint, result["tokens"])
    # A last bit can tip a rounding, and then a pick, so a few steps differ by more.
    ours, plain = torch.tensor(result["log_probabilities"]), expected_after(checkpoint, result["tokens"])
    assert (ours - rounded).abs().median() < 1e-4 and (ours - rounded).abs().mean() < 0.1 * (ours - plain).abs().mean()


def test_the_indexer_can_keep_the_models_dtype(checkpoint):
    options = dict(attention_config=dict(indexer_kv_dtype="float32"))
    assert generate_and_check(checkpoint("GlmMoeDsa", **RELEASED_ROWS), **options)["row_bytes"] == [512, 2304]


@pytest.fixture
def server(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--skip-tokenizer-init --dtype float32 --max-num-batched-tokens 64 --kv-cache-memory-bytes 8388608"
    command = ["vllm", "serve", checkpoint("DeepseekV32").folder, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen([*command, *options.split()], env=os.environ | UNPINNED, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, "vllm serve did not start"
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_concurrent_requests_to_vllm_serve(checkpoint, server):
    def complete(prompt):
        body = dict(prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, return_token_ids=True)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{server}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(complete, 2 * PROMPTS)) == 2 * checkpoint("DeepseekV32").greedy
