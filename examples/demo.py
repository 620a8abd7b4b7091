"""Generates from a tiny DeepSeek-V3.2 checkpoint in the released FP8 format, and times the main operators.

The checkpoint is random and is written on the spot, so nothing is downloaded and the tokens mean nothing.
"""

import argparse
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, logging

import checkpoints
import mie_ops
from mie_ops.integrations.transformers import load

# The prompt is longer than the checkpoint's 32 picks, so its attention is sparse.
PROMPT_TOKENS, NEW_TOKENS, TOLERANCE = 40, 12, 1e-4
# Our call, and PyTorch's.
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def generate() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fp8, floats = Path(folder, "fp8"), Path(folder, "twin")
        checkpoints.save("v32-fp8", fp8, twin=floats)
        model = load(fp8, dtype=torch.float32)
        logging.set_verbosity_error()  # transformers would list the layer that drafts tokens, which it leaves out
        twin = AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)
        sizes = [each.get_memory_footprint() / 2**20 for each in (model, twin)]
        print(f"Loaded {type(model).__name__} as stored, in {sizes[0]:.1f} MiB; its float twin takes {sizes[1]:.1f}.")

        # With this seed no pick and no expert wins by so little that rounding could change it.
        prompt = torch.randint(2, 256, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        answer = model.generate(prompt, max_new_tokens=NEW_TOKENS, **options)
        print(f"After a prompt of {PROMPT_TOKENS} tokens it generates {answer.sequences[0, PROMPT_TOKENS:].tolist()}.")
        # The twin reads our tokens, so a near tie between two tokens cannot send it down another path.
        expected = twin(answer.sequences[:, :-1]).logits[0, PROMPT_TOKENS - 1 :]

    error = (torch.cat(answer.logits) - expected).abs().max() / expected.abs().max()
    if not error <= TOLERANCE:
        sys.exit(f"FAILED: the logits differ from the float twin's by {error:.1e} of the largest")
    print(f"The float twin agrees on stock transformers: the logits differ by at most {error:.1e} of the largest.")


def fp8_weight(rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """A weight, its scale for each block of 128 x 128, and its values in f32."""
    band, scale = torch.randn(128, columns).to(torch.float8_e4m3fn), torch.rand(rows // 128, columns // 128) / 64
    values = band.float() * scale.repeat_interleave(128, 1)[:, None]
    return band.repeat(rows // 128, 1), scale, values.flatten(0, 1)


def linear() -> Pair:
    x, (weight, scale, values) = torch.randn(1, 16384), fp8_weight(7168, 16384)
    return lambda: mie_ops.linear(x, weight, scale), lambda: F.linear(x, values)


def experts() -> Pair:
    x, ids, shares = torch.randn(1, 7168), torch.arange(8)[None], torch.rand(1, 8)
    gate_up, gate_up_scale, gate_up_values = (part.repeat(8, 1, 1) for part in fp8_weight(4096, 7168))
    down, down_scale, down_values = (part.repeat(8, 1, 1) for part in fp8_weight(7168, 2048))

    def expert(index: int) -> Tensor:
        gate, up = F.linear(x, gate_up_values[index]).chunk(2, 1)
        return F.linear(F.silu(gate) * up, down_values[index])

    return (
        lambda: mie_ops.experts(x, ids, shares, gate_up, down, gate_up_scale, down_scale),
        lambda: shares @ torch.cat([expert(index) for index in range(8)]),
    )


def indexer() -> Pair:
    """Both give the best scores, since keys that nearly tie may swap places."""
    query, keys = torch.randn(1, 1, 64, 128).bfloat16(), torch.randn(1, 32768, 1, 128).bfloat16()
    weights = torch.rand(1, 1, 64).bfloat16()
    return (
        lambda: mie_ops.lightning_indexer(query, keys, weights, 2048, return_scores=True)[1],
        lambda: (weights[0].float() @ (query[0, 0].float() @ keys[0, :, 0].float().T).relu_()).topk(2048).values,
    )


def sparse_attention() -> Pair:
    query, latents = torch.randn(1, 1, 128, 512).bfloat16(), torch.randn(1, 32768, 1, 512).bfloat16()
    picks = torch.randperm(32768)[:2048].int()

    def gathered() -> Tensor:
        rows = latents[0, :, 0].index_select(0, picks).float()
        return (query[0, 0].float() @ rows.T * 512**-0.5).softmax(-1) @ rows

    return lambda: mie_ops.sparse_attention(query, latents, latents, picks.view(1, 1, 1, -1)), gathered


def attention() -> Pair:
    query, key, value = torch.randn(3, 1, 16, 2048, 128)
    return (
        lambda: mie_ops.attention(query, key, value, is_causal=True),
        lambda: F.scaled_dot_product_attention(query, key, value, is_causal=True),
    )


def rms_norm() -> Pair:
    x, weight = torch.randn(1024, 7168).bfloat16(), torch.randn(7168).bfloat16()
    return lambda: mie_ops.rms_norm(x, weight), lambda: F.rms_norm(x, [7168], weight, 1e-6)


OPERATORS = {
    linear: "1 token, FP8 weight of 7168 x 16384",
    experts: "1 token, 8 FP8 experts of 7168 x 2048",
    indexer: "1 token, the best 2048 of 32768 keys",
    sparse_attention: "1 token, 128 heads on 2048 picks",
    attention: "2048 tokens, 16 heads of 128, causal",
    rms_norm: "1024 tokens of 7168",
}


def compare(is_timed: bool) -> None:
    if is_timed:
        print(f"\nOn {torch.get_num_threads()} threads with {mie_ops.cpu_isa()}. PyTorch is eager, on f32 weights.\n")
        print(f"{'Operator':18}{'Size':39}{'mie_ops, ms':>12}{'PyTorch, ms':>13}{'Speed-up':>10}")
    for build, size in OPERATORS.items():
        calls = build()
        result, expected = (call().float().flatten() for call in calls)
        if not (result - expected).norm() <= 0.01 * expected.norm():
            sys.exit(f"FAILED: {build.__name__} differs from PyTorch")
        if not is_timed:
            print(f"{build.__name__} matches PyTorch")
            continue
        turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(7)]
        ours, theirs = (1e3 * min(times) for times in zip(*turns, strict=True))
        print(f"{build.__name__:18}{size:39}{ours:12.2f}{theirs:13.2f}{theirs / ours:9.1f}x", flush=True)
    if is_timed:
        print("\nEvery result matches PyTorch's. `make bench` also tries compiled PyTorch and ggml, which come closer.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-timings", action="store_true", help="only check the operators' results")
    is_timed = not parser.parse_args().no_timings
    torch.manual_seed(0)
    with torch.no_grad():
        generate()
        compare(is_timed)


if __name__ == "__main__":
    main()
