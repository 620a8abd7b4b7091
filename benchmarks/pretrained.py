"""Times released models with and without `accelerate`, and weighs sparse attention's error against its time on DINOv2.

It downloads three small checkpoints from the Hugging Face hub. The photograph of Grace Hopper comes with Matplotlib.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor

import mie_ops
from machine import describe
from mie_ops.integrations.diffusers._pictures import Picture
from mie_ops.integrations.diffusers._sparsity import Sparsity

PATCH, SIDE = 14, 64
DINO = "facebook/dinov2-small"
SPARSE: list[dict[str, Any]] = [
    {"sparsity": 0.5},
    {"sparsity": 0.8},
    {"threshold": 0.9},
    *({"threshold": share, "protect": True} for share in (0.95, 0.9, 0.8)),
    *({"threshold": share, "protect": True, "tile_order": True} for share in (0.95, 0.9, 0.8)),
]


def photograph() -> Tensor:
    size = PATCH * SIDE
    image = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((size, size))
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, size, size, 3) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def jobs(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], Any]]]:
    dino = transformers.AutoModel.from_pretrained(DINO, dtype=dtype)
    yield f"DINOv2-small, {PATCH * SIDE} pixels square", partial(dino, photograph().to(dtype))
    whisper = transformers.AutoModel.from_pretrained("openai/whisper-tiny", dtype=dtype)
    yield "Whisper-tiny's encoder, 30 s", partial(whisper.encoder, torch.randn(1, 80, 3000, dtype=dtype))
    smol = transformers.AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    prompt = torch.randint(1000, (1, 2048))
    yield "SmolLM2-135M, prompt of 2048", partial(smol, prompt, use_cache=False)
    for context in (32, 2048):
        cache = smol(prompt[:, :context]).cache

        def step(cache: Any = cache) -> None:
            smol(prompt[:, :1], cache=cache)
            cache.crop(-1)

        yield f"SmolLM2-135M, a token after {context}", step


def before_and_after(job: Callable[[], Any]) -> list[float]:
    """The best times. The two sides take turns, so that a noisy spell hits them alike."""
    best = [float("inf")] * 2
    for turn in range(8):
        with mie_ops.accelerate() if turn % 2 else nullcontext():
            deadline = time.perf_counter() + 0.7
            while (start := time.perf_counter()) < deadline:
                job()
                best[turn % 2] = min(best[turn % 2], time.perf_counter() - start)
    return best


def attention_share(job: Callable[[], Any]) -> float:
    stock, inside = torch.nn.functional.scaled_dot_product_attention, []

    def timed(*args: Any, **kwargs: Any) -> Tensor:
        start = time.perf_counter()
        result = stock(*args, **kwargs)
        inside.append(time.perf_counter() - start)
        return result

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", timed):
        start = time.perf_counter()
        job()
        return sum(inside) / (time.perf_counter() - start)


def whole_models() -> None:
    print("| Model | Dtype | Attention's share | Before, ms | After, ms | Speed-up |\n|---|---|--:|--:|--:|--:|")
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        for title, job in jobs(dtype):
            before, after = before_and_after(job)
            figures = f"{attention_share(job):.0%} | {before * 1e3:.0f} | {after * 1e3:.0f} | {before / after:.2f}x"
            print(f"| {title} | {name} | {figures} |", flush=True)


def sparse_attention() -> None:
    """The class token stands for the text. Times are the best of two."""
    model, pixels = transformers.AutoModel.from_pretrained(DINO), photograph()
    places = torch.cartesian_prod(torch.arange(1), torch.arange(SIDE), torch.arange(SIDE))
    exact = model(pixels).last_hidden_state[0]
    print("| Options | Blocks kept | Class token's cosine | Patches' error | Attention, ms | Model, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for options in ({}, *SPARSE):
        inside: list[float] = []
        sparsity, runs = Sparsity(**options), []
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
            model(pixels)
        counts = [call.args[4].float().mean() / call.args[4].shape[2] for call in calls.call_args_list]
        for _ in range(2):
            inside.clear()
            start, states = time.perf_counter(), model(pixels).last_hidden_state[0]
            runs.append((sum(inside), time.perf_counter() - start))
        cosine, error = torch.cosine_similarity(states[0], exact[0], 0), (states - exact)[1:].norm() / exact[1:].norm()
        figures = f"{sum(counts) / len(counts) if counts else 1:.0%} | {cosine:.3f} | {error:.1%}"
        print(
            f"| {str(sparsity) or 'dense'} | {figures} | {min(runs)[0] * 1e3:.0f} | {min(runs)[1] * 1e3:.0f} |",
            flush=True,
        )


def main() -> None:
    tables = {"models": whole_models, "sparse": sparse_attention}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    table = tables[parser.parse_args().table]
    print(describe(), end="\n\n")
    with torch.no_grad():
        table()


if __name__ == "__main__":
    main()
