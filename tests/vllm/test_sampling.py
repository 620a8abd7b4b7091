"""The plugin's stand-ins for the C++ kernels of vLLM's runner give those kernels' results."""

import torch

import engine
from mie_ops.integrations.vllm._bookkeeping import gumbel_sample_cpu
from tiny import PROMPTS

REQUESTS = [
    dict(prompt_logprobs=2),
    dict(repetition_penalty=3.0, frequency_penalty=2.0, presence_penalty=1.0),
    dict(logit_bias={5: 4.0, 9: 4.5}),
    dict(allowed_token_ids=[3, 77, 200]),
    dict(logit_bias={7: 50.0}, stop_token_ids=[7], min_tokens=5),
    dict(temperature=1.0, top_k=1, top_p=0.9),
    dict(temperature=0.7, top_p=1e-6),
]


def _answers(options):
    from vllm import LLM, SamplingParams

    llm, common = LLM(**options), dict(temperature=0, max_tokens=16, detokenize=False)
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[::-1]]
    steered = llm.generate(prompts, [SamplingParams(**common | request) for request in REQUESTS], use_tqdm=False)
    seeded = [SamplingParams(**common | dict(temperature=1.0, seed=seed)) for seed in (-5, 1, -5)]
    drawn = llm.generate(3 * prompts[:1], seeded, use_tqdm=False)
    prompt_logprobs = [
        {token: entry.logprob for token, entry in step.items()} for step in steered[0].prompt_logprobs[1:]
    ]
    return [list(request.outputs[0].token_ids) for request in steered + drawn], prompt_logprobs


def test_requests_are_steered_as_by_vllms_own_kernels(checkpoint):
    folder = checkpoint("DeepseekV32").folder
    (ours, our_logprobs), (theirs, their_logprobs) = (
        engine.run(_answers, folder, e) for e in ({}, engine.STOCK_KERNELS)
    )
    assert ours[:-3] == theirs[:-3] and our_logprobs == their_logprobs
    assert set(ours[3]) <= {3, 77, 200} and ours[4].index(7) == 5 == len(ours[4]) - 1
    # The noise is not vLLM's, but a seed repeats it.
    assert ours[-3] == ours[-1] != ours[-2]


def test_draws_follow_the_softmax():
    draws, logits, heat = 8000, torch.tensor([1.0, -torch.inf, 0.0, 2.0, -1.0]), 1.5
    rows, settings = torch.zeros(draws, dtype=torch.int64), (torch.tensor([heat]), torch.tensor([3]))
    tokens = gumbel_sample_cpu(logits.expand(draws, -1), rows, *settings, torch.arange(draws), True, False, False)
    expected = draws * (logits / heat).softmax(0)
    assert ((tokens.bincount(minlength=5) - expected).abs() <= 4 * expected.sqrt()).all()
