"""Times released models with and without `accelerate`, and weighs sparse attention's error against its time on DINOv2.

It downloads four small checkpoints from the Hugging Face hub. The photograph of Grace Hopper comes with Matplotlib.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import mie_ops
import tables
from accelerated import SAME_PRODUCTS, SAME_READS, Job, Run, report
from machine import describe
from mie_ops.integrations.diffusers._pictures import Picture
from mie_ops.integrations.diffusers._sparsity import Sparsity
from results import save

PATCH, SIDE = 14, 64
DINO, SMOL, GPT2 = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SPARSE: list[dict[str, Any]] = [
    {"sparsity": 0.5},
    {"sparsity": 0.8},
    {"threshold": 0.9},
    *({"threshold": share, "protect": True} for share in (0.95, 0.9, 0.8)),
    {"threshold": 0.9, "protect": True, "tile_order": True},
]
# It is printed if dense attention is faster.
SPARSE_REASONS = {
    str(Sparsity(**options)): "At this length, choosing the blocks costs more than the dropped blocks save."
    for options in SPARSE
}


def photograph() -> Tensor:
    size = PATCH * SIDE
    image = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((size, size))
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, size, size, 3) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def image(dtype: torch.dtype) -> Run:
    return partial(transformers.AutoModel.from_pretrained(DINO, dtype=dtype), photograph().to(dtype))


def speech(dtype: torch.dtype) -> Run:
    whisper = transformers.AutoModel.from_pretrained("openai/whisper-tiny", dtype=dtype)
    return partial(whisper.encoder, torch.randn(1, 80, 3000, dtype=dtype))


def prompt(name: str, tokens: int, dtype: torch.dtype) -> Run:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return partial(model, torch.randint(1000, (1, tokens)), use_cache=False, logits_to_keep=1)


def token(name: str, lengths: list[int], dtype: torch.dtype) -> Run:
    """Sequences are padded on the left, and all cache the same rows."""
    model, longest = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), max(lengths)
    with mie_ops.accelerate():
        cache = model(torch.randint(1000, (1, longest)), logits_to_keep=1).cache
    cache.batch_repeat_interleave(len(lengths))
    ids, mask = torch.randint(1000, (len(lengths), 1)), torch.arange(longest, -1, -1) <= torch.tensor(lengths)[:, None]

    def step() -> None:
        model(ids, attention_mask=mask, cache=cache)
        cache.crop(-1)

    return step


MISALIGNED = "GPT-2's file leaves its f32 weights misaligned, so they stay with PyTorch and only noise shows."
CONVOLUTIONS = "Whisper begins with convolutions, which stay with PyTorch and are slow in bf16 without a bf16 unit."
# The first two are the README's headline.
JOBS = [
    Job("SmolLM2-135M, a prompt of 300", partial(prompt, SMOL, 300), reason=SAME_PRODUCTS),
    Job("SmolLM2-135M, a token after 300", partial(token, SMOL, [300]), reason=SAME_READS),
    Job(
        "SmolLM2-135M, a token each for 4 padded to 600", partial(token, SMOL, [600, 500, 400, 300]), reason=SAME_READS
    ),
    Job("GPT-2, a prompt of 300", partial(prompt, GPT2, 300), is_long=True, reason=MISALIGNED),
    Job("GPT-2, a token after 300", partial(token, GPT2, [300]), reason=MISALIGNED),
    Job(f"DINOv2-small, {PATCH * SIDE} pixels square", image, is_long=True, reason=SAME_PRODUCTS),
    Job("Whisper-tiny's encoder, 30 s", speech, is_long=True, reason=CONVOLUTIONS),
]


def sparse_attention(path: Path | None) -> None:
    """The class token stands for the text."""
    model, pixels = transformers.AutoModel.from_pretrained(DINO), photograph()
    places = torch.cartesian_prod(torch.arange(1), torch.arange(SIDE), torch.arange(SIDE))
    exact = model(pixels).last_hidden_state[0]
    trials = []
    for options in tqdm([{}, *SPARSE], unit="trial", leave=False):
        inside: list[float] = []
        sparsity = Sparsity(**options)
        sparsity.begin_step(None, Picture(places))

        def attend(_: Any, *qkv: Tensor, sparsity: Sparsity = sparsity, inside: list[float] = inside, **__: Any) -> Any:
            start = time.perf_counter()
            out = sparsity.attend(qkv[0], qkv[1], qkv[2]).transpose(1, 2)
            inside.append(time.perf_counter() - start)
            return out, None

        transformers.AttentionInterface.register("measured", attend)
        model.set_attn_implementation("measured")
        operator = torch.ops.mie_ops.ada_block_sparse_attention
        with mock.patch.object(torch.ops.mie_ops, "ada_block_sparse_attention", wraps=operator) as calls:
            start, states = time.perf_counter(), model(pixels).last_hidden_state[0]
            times = {"attention": sum(inside), "model": time.perf_counter() - start}
        counts = [call.args[4].float().mean() / call.args[4].shape[2] for call in calls.call_args_list]
        cosine, error = torch.cosine_similarity(states[0], exact[0], 0), (states - exact)[1:].norm() / exact[1:].norm()
        kept = float(sum(counts) / len(counts)) if counts else 1.0
        quality = {"kept": kept, "cosine": cosine.item(), "error": error.item()}
        trials.append({"title": str(sparsity) or "dense", **quality, **times})
    save(path, trials)
    print(tables.sparsity(trials, SPARSE_REASONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("models", "sparse"))
    parser.add_argument("prefixes", nargs="*", help="of the models' rows; all by default")
    parser.add_argument("--json", type=Path, help="also save the results there")
    options = parser.parse_args()
    print(describe(), end="\n\n")
    with torch.no_grad():
        if options.table == "sparse":
            sparse_attention(options.json)
        else:
            report([job for job in JOBS if job.title.startswith(tuple(options.prefixes) or "")], options.json)


if __name__ == "__main__":
    main()
