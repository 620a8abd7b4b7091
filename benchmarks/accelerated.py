"""Times layers with random weights with and without `accelerate`. `pretrained.py` does so for released models."""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import mie_ops
import models
import tables
from machine import describe
from results import save

Run = Callable[[], Any]
TURNS, SECONDS_A_TURN = 2, 0.4
# While another thread lives, `undo` leaves kernels that pass calls on, and those would slow the stock side.
tqdm.monitor_interval = 0

SAME_PRODUCTS = "In f32 most of the time goes to matrix products, on which PyTorch is already near the peak."
SAME_READS = "In f32 a token's time goes to reading the weights and to Python, and both sides pay that alike."
TOO_SMALL = "The work is too small to repay the trip through Python that every product with a bias makes."


@dataclass
class Job:
    title: str
    build: Callable[[torch.dtype], Run]
    # Without a bf16 unit, stock bf16 would take up to minutes, so it is left out.
    is_long: bool = False
    # It is printed if the stock side is faster.
    reason: str = ""


def best_seconds(job: Job) -> dict[tuple[torch.dtype, bool], float]:
    """By dtype and by whether it was accelerated. The sides take turns, so that a noisy spell hits them alike."""
    torch.manual_seed(0)
    runs = {dtype: job.build(dtype) for dtype in (torch.float32, torch.bfloat16)}
    best = {(dtype, is_on): float("inf") for dtype in runs for is_on in (False, True)}
    if job.is_long:
        del best[torch.bfloat16, False]
    for dtype, is_on in list(best) * TURNS:
        with mie_ops.accelerate() if is_on else nullcontext():
            deadline = time.perf_counter() + SECONDS_A_TURN
            while (start := time.perf_counter()) < deadline:
                runs[dtype]()
                best[dtype, is_on] = min(best[dtype, is_on], time.perf_counter() - start)
    return best


def report(jobs: Sequence[Job], path: Path | None) -> None:
    """Times the jobs, prints their table, and saves the results if given a path."""
    records = []
    for job in (progress := tqdm(jobs, unit="job", leave=False)):
        progress.set_description(job.title)
        sides: dict[str, dict[str, float]] = {"stock": {}, "ours": {}}
        for (dtype, is_on), seconds in best_seconds(job).items():
            sides["ours" if is_on else "stock"][str(dtype).removeprefix("torch.")] = seconds
        records.append({"title": job.title, **sides})
    save(path, records)
    print(tables.accelerated(records, {job.title: job.reason for job in jobs}))


def block(family: str, tokens: int, dtype: torch.dtype) -> Run:
    """One block of the real width, on the inputs that its model gives it."""
    subject, calls = models.FAMILIES[family].build(argparse.Namespace(heads=None, quick=False, dtype=dtype)), []
    hook = subject.layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with hook, mie_ops.accelerate():
        subject.model.eval()(**subject.inputs(tokens))
    return partial(subject.layer, *calls[0][0], **calls[0][1])


def attention_step(is_causal: bool, dtype: torch.dtype) -> Run:
    qkv = [torch.randn(1, 2048, 8, 64, dtype=dtype).transpose(1, 2).requires_grad_() for _ in range(3)]

    def step() -> None:
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=is_causal)
            torch.autograd.grad(out, qkv, out.detach())

    return step


def encoder_layer(width: int, tokens: int, dtype: torch.dtype) -> Run:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, dtype=dtype).eval()
    return partial(layer, torch.randn(1, tokens, width, dtype=dtype))


def tiny_layer(dtype: torch.dtype) -> Run:
    return partial(nn.Linear(32, 32, dtype=dtype), torch.randn(4, 32, dtype=dtype))


JOBS = [
    Job("Flux block, 1536 tokens", partial(block, "flux", 1536), is_long=True, reason=SAME_PRODUCTS),
    Job("Wan 1.3B block, 3120 tokens", partial(block, "wan", 3120), is_long=True, reason=SAME_PRODUCTS),
    Job(
        "Attention and its gradients, 8 heads of 64, 2048 tokens", partial(attention_step, False), reason=SAME_PRODUCTS
    ),
    Job("Attention and its gradients, causal", partial(attention_step, True), reason=SAME_PRODUCTS),
    Job("TransformerEncoderLayer, 256 wide, 1024 tokens", partial(encoder_layer, 256, 1024), reason=SAME_PRODUCTS),
    Job("TransformerEncoderLayer, 768 wide, 128 tokens", partial(encoder_layer, 768, 128), reason=SAME_PRODUCTS),
    Job("TransformerEncoderLayer, 128 wide, 32 tokens", partial(encoder_layer, 128, 32), reason=TOO_SMALL),
    Job("Linear, 32 wide, 4 tokens", tiny_layer, reason=TOO_SMALL),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="of the rows; all by default")
    parser.add_argument("--json", type=Path, help="also save the results there")
    options = parser.parse_args()
    print(describe(), end="\n\n")
    with torch.no_grad():
        report([job for job in JOBS if job.title.startswith(tuple(options.prefixes) or "")], options.json)


if __name__ == "__main__":
    main()
