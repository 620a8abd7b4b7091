"""vLLM gives transformers' tokens, and its log-probabilities for the whole vocabulary."""

import itertools
from unittest import mock

import pytest
import torch
import transformers

import engine
from engine import UNPINNED, expected_after, generate_and_check
from tiny import FAMILIES, RELEASED_ROWS

PYTORCH_PRODUCTS = {"aten::linear", "aten::matmul", "aten::mm", "aten::addmm", "aten::einsum"}


@pytest.mark.parametrize("kind", ["v32-fp8", "v32-int8", "glm-fp8", "glm-int4", "v4-flash"])
def test_released_formats_give_their_twins_answers_on_our_products_alone(checkpoint, kind):
    result = generate_and_check(checkpoint(kind), profile=True)
    assert result["prefix_cache_hits"] >= 128 or kind == "v4-flash"
    assert {"mie_ops::linear", "mie_ops::experts"} <= result["operators"]
    # V4 mixes its streams by a `bmm`, which has no weights.
    assert not result["operators"] & (PYTORCH_PRODUCTS if kind == "v4-flash" else {*PYTORCH_PRODUCTS, "aten::bmm"})


def test_with_amx_vllm_keeps_the_products(checkpoint):
    """Its kernels for AVX2 stand in for those."""
    result = generate_and_check(
        checkpoint("GlmMoeDsa"), engine.STOCK_KERNELS, engine.generate_as_with_amx, profile=True
    )
    assert {"_C::cpu_fused_moe", "aten::linear", "mie_ops::lightning_indexer"} <= result["operators"]
    assert not {"mie_ops::linear", "mie_ops::experts"} & result["operators"]


def test_chunked_prefill_and_prefix_caching_on_caches_that_are_never_copied(checkpoint):
    # The smallest of the six caches is then 25 MiB.
    result = generate_and_check(checkpoint("GlmMoeDsa"), kv_cache_memory_bytes=256 << 20, profile=True)
    assert result["prefix_cache_hits"] >= 128
    assert 0 < result["largest_allocation"] < 1 << 20


def test_preemption_in_small_pages_that_interleave_the_layers(checkpoint):
    options = dict(block_size=8, num_gpu_blocks_override=28, max_model_len=212, max_num_batched_tokens=212)
    result = generate_and_check(checkpoint("DeepseekV32"), {"VLLM_KV_CACHE_LAYOUT": "BLNHC"}, **options)
    assert result["num_preemptions"]


def _generate_with_preemptions(options):
    """V4's caches grow too slowly for a few new tokens to exhaust them, so all requests are preempted twice."""
    from vllm.v1.engine.llm_engine import LLMEngine

    steps = itertools.count()

    def step(self, step=LLMEngine.step):
        if next(steps) in (8, 24):
            self.reset_prefix_cache(reset_running_requests=True)
        return step(self)

    with mock.patch.object(LLMEngine, "step", step):
        return engine.generate_here(options)


@pytest.mark.parametrize("kind", ["glm-fp8", "v4-flash"])
def test_preemption_of_released_formats(checkpoint, kind):
    assert generate_and_check(checkpoint(kind), task=_generate_with_preemptions)["num_preemptions"] >= 4


def _answer_alone_and_from_a_prefix(options):
    from vllm import LLM, SamplingParams

    llm, longer = LLM(**options), [token * 7 % 251 for token in range(300)]
    prompts = [{"prompt_token_ids": longer}, {"prompt_token_ids": longer[:260]}]
    sampling = SamplingParams(temperature=0, max_tokens=8, detokenize=False, logprobs=0)
    runs = [llm.generate(prompts, sampling, use_tqdm=False)[1], llm.generate(prompts[1], sampling, use_tqdm=False)[0]]
    llm.reset_prefix_cache()
    runs += llm.generate(prompts[1], sampling, use_tqdm=False)
    return [(run.num_cached_tokens, run.outputs[0].token_ids, run.outputs[0].cumulative_logprob) for run in runs]


def test_v4_resumes_from_a_prefix_that_is_cached_or_written_in_the_same_step(checkpoint):
    """Its pages hold 256 tokens, and so are longer than the other tests' prompts."""
    options = dict(max_model_len=512, max_num_batched_tokens=512)
    *resumed, alone = engine.run(_answer_alone_and_from_a_prefix, checkpoint("v4-flash").folder, **options)
    assert alone[0] == 0 and resumed == 2 * [(256, alone[1], pytest.approx(alone[2], abs=1e-4))]


# Inductor takes long, so V4 is traced and then run by PyTorch's own kernels.
@pytest.mark.parametrize(("kind", "skips_inductor"), [("GlmMoeDsa", "0"), ("v4-flash", "1")])
def test_compiled(checkpoint, tmp_path, kind, skips_inductor):
    environment = {
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "0",
        "VLLM_CPU_CI_ENV": skips_inductor,
        "VLLM_CACHE_ROOT": str(tmp_path),
        "TORCHDYNAMO_DISABLE": "0",
    }
    assert (
        "mie_ops_private::vllm_attend" in generate_and_check(checkpoint(kind), environment, profile=True)["operators"]
    )


TENSORS, PIPELINE = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2)
EXPERTS = TENSORS | dict(enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("v32-fp8", TENSORS),
        ("glm-int4", TENSORS),
        ("v4-flash", TENSORS),
        ("v4-flash", EXPERTS),
        ("GlmMoeDsa", PIPELINE),
        ("v4-flash", PIPELINE),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[-1],
)
def test_two_ranks(checkpoint, kind, options):
    """A pipeline's second rank starts with a layer that reuses picks in GLM, and one that routes by token in V4."""
    first_layer_alone = {"VLLM_PP_LAYER_PARTITION": f"1,{checkpoint(kind).model.config.num_hidden_layers - 1}"}
    generate_and_check(checkpoint(kind), UNPINNED | (first_layer_alone if options is PIPELINE else {}), **options)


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


@pytest.mark.parametrize("family", [*FAMILIES, "v4-flash"])
def test_bf16_is_as_accurate_as_in_transformers(checkpoint, family):
    """Rounding flips near ties among picks, experts and tokens on both sides, so each is measured against f32."""
    checkpoint = checkpoint(family)
    unrounded = dict(kv_cache_dtype="bfloat16", attention_config=dict(indexer_kv_dtype="bf16"))
    result = engine.generate(checkpoint.folder, dtype="bfloat16", **unrounded)
    exact = expected_after(checkpoint, result["tokens"])
    theirs = expected_after(checkpoint, result["tokens"], checkpoint.in_bf16())
    ours = torch.tensor(result["log_probabilities"])
    assert (ours - exact).abs().median() < 1.25 * (theirs - exact).abs().median()


def through_fp8(rows, min_amax, tile=128):
    tiles = rows.unflatten(-1, (-1, tile))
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

    def update_indexer(cache, keys, *place, update=transformers.DynamicCache.update_compressed_states):
        return update(cache, through_fp8(keys, 1e-4), *place)

    def update_latents(cache, latents, rope, *place, update=transformers.DynamicCache.update, **rest):
        rows = (through_fp8(latents, 0.0448), rope.bfloat16().float()) if options else (latents, rope)
        return update(cache, *rows, *place, **rest)

    with mock.patch.multiple(transformers.DynamicCache, update_compressed_states=update_indexer, update=update_latents):
        rounded = expected_after(checkpoint, result["tokens"])
    # A last bit can tip a rounding, and then a pick, so a few steps differ by more.
    ours, plain = torch.tensor(result["log_probabilities"]), expected_after(checkpoint, result["tokens"])
    assert (ours - rounded).abs().median() < 1e-4 and (ours - rounded).abs().mean() < 0.1 * (ours - plain).abs().mean()


def test_v4s_fp8_caches_give_the_answers_of_its_twin_on_rounded_rows(checkpoint):
    checkpoint = checkpoint("v4-flash")
    result = engine.generate(checkpoint.folder, kv_cache_dtype="fp8")
    assert {132, 584} < set(result["row_bytes"])

    def as_cached(rows):
        if rows.shape[-1] == 128:
            return through_fp8(rows, 1e-4)
        return torch.cat((through_fp8(rows[..., :448], 1e-4, 64), rows[..., 448:].bfloat16().float()), -1)

    def update_window(cache, rows, _, *place, update=transformers.DynamicCache.update, **rest):
        return update(cache, as_cached(rows), as_cached(rows), *place, **rest)

    def update_compressed(cache, rows, *place, update=transformers.DynamicCache.update_compressed_states, **rest):
        return update(cache, as_cached(rows), *place, **rest)

    with mock.patch.multiple(
        transformers.DynamicCache, update=update_window, update_compressed_states=update_compressed
    ):
        rounded = expected_after(checkpoint, result["tokens"])
    assert rounded.argmax(2).tolist() == result["tokens"]
    # In a long prompt a last bit always tips some roundings, which tip more in the next layer. The first is short.
    ours, plain = torch.tensor(result["log_probabilities"]), expected_after(checkpoint, result["tokens"])
    assert (ours - rounded)[0].abs().max() < 1e-4 and (ours - rounded).abs().mean() < 0.1 * (ours - plain).abs().mean()


def test_the_indexer_can_keep_the_models_dtype(checkpoint):
    assert generate_and_check(checkpoint("v32-fp8"))["row_bytes"] == [512, 2304]
