"""Trains a small HSTU block on jagged user histories, and compares a step's time and memory with padded PyTorch."""

import argparse
import multiprocessing
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import mie_ops

GENRES, ITEMS_PER_GENRE = 16, 16
ITEMS = GENRES * ITEMS_PER_GENRE
HEADS, HEAD_SIZE = 4, 32
WIDTH = HEADS * HEAD_SIZE


@dataclass
class Histories:
    """The histories of a batch of users, one after another."""

    items: Tensor  # [T]
    next_items: Tensor  # [T], the labels
    offsets: Tensor  # [B + 1]
    longest: int

    @classmethod
    def generate(cls, users: int, longest: int) -> "Histories":
        """Most histories are short. A user takes most items from a favourite genre, which only the history reveals."""
        lengths = (longest ** torch.rand(users)).ceil().long()
        lengths[0] = longest
        favourite = torch.randint(GENRES, (users,)).repeat_interleave(lengths + 1)
        genre = favourite.where(torch.rand(len(favourite)) < 0.7, torch.randint_like(favourite, GENRES))
        histories = (genre * ITEMS_PER_GENRE + torch.randint_like(genre, ITEMS_PER_GENRE)).split((lengths + 1).tolist())
        items, next_items = torch.cat([h[:-1] for h in histories]), torch.cat([h[1:] for h in histories])
        return cls(items, next_items, F.pad(lengths.cumsum(0), (1, 0)), longest)


Attention = Callable[[Tensor, Tensor, Tensor, Histories], Tensor]


def jagged_attention(q: Tensor, k: Tensor, v: Tensor, batch: Histories) -> Tensor:
    return mie_ops.hstu_attention(
        q, k, v, batch.offsets, batch.offsets, batch.longest, batch.longest, alpha=HEAD_SIZE**-0.5, causal=True
    )


def padded_attention(q: Tensor, k: Tensor, v: Tensor, batch: Histories) -> Tensor:
    """The same in plain PyTorch, with every history padded to the longest."""
    real = torch.arange(batch.longest) < batch.offsets.diff()[:, None]
    q, k, v = (x.new_zeros(*real.shape, HEADS, HEAD_SIZE).index_put((real,), x).transpose(1, 2) for x in (q, k, v))
    weights = F.silu(q * HEAD_SIZE**-0.5 @ k.mT).tril()
    return (weights @ v).transpose(1, 2)[real] / batch.longest


class Recommender(nn.Module):
    """An item embedding, one HSTU block, and a classifier for the next item."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ITEMS, WIDTH)
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU())
        self.norm = nn.LayerNorm(WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.classifier = nn.Linear(WIDTH, ITEMS)

    def forward(self, batch: Histories, attention: Attention) -> Tensor:
        x = self.embedding(batch.items)
        gate, q, k, v = self.project(x).view(-1, 4, HEADS, HEAD_SIZE).unbind(1)
        x = x + self.out(self.norm(attention(q, k, v, batch).flatten(1)) * gate.flatten(1))
        return F.cross_entropy(self.classifier(x), batch.next_items)


def gradients(model: Recommender, batch: Histories, attention: Attention) -> Tensor:
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(model(batch, attention), [*model.parameters()])])


def train(model: Recommender, steps: int, users: int, longest: int) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-3), []
    for _ in (progress := trange(steps, desc="training")):
        loss = model(Histories.generate(users, longest), jagged_attention)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def memory_mib(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def measure_step(attention: Attention, users: int, longest: int) -> tuple[float, float]:
    """Gives the milliseconds and extra peak MiB of a forward and backward pass. Needs a process of its own."""
    torch.manual_seed(0)
    model, batch = Recommender(), Histories.generate(users, longest)
    gradients(model, Histories.generate(2, 8), attention)  # loads the code, which should not count
    before = memory_mib("VmRSS")
    seconds = min(timeit.repeat(lambda: gradients(model, batch, attention), number=1, repeat=3))
    return 1e3 * seconds, memory_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="training steps (default: %(default)s)")
    parser.add_argument("--users", type=int, default=32, help="histories in a batch (default: %(default)s)")
    parser.add_argument("--longest", type=int, default=512, help="items in the longest history (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 10 or args.users < 1 or args.longest < 1:
        parser.error("--steps must be at least 10, and --users and --longest at least 1")

    torch.manual_seed(0)
    model, batch = Recommender(), Histories.generate(args.users, args.longest)
    ours, theirs = gradients(model, batch, jagged_attention), gradients(model, batch, padded_attention)
    error = (ours - theirs).norm() / theirs.norm()
    if not error <= 1e-4:
        sys.exit(f"FAILED: the gradients are {error:.1e} away from padded PyTorch's")
    print(f"Gradients match padded PyTorch to {error:.1e}", flush=True)

    losses = train(model, args.steps, args.users, args.longest)
    first, last = statistics.mean(losses[:5]), statistics.mean(losses[-5:])
    if not last < 0.95 * first:
        sys.exit(f"FAILED: the loss only went from {first:.3f} to {last:.3f}")
    print(f"The loss fell from {first:.3f} to {last:.3f}")

    print(f"One step on {args.users} histories of up to {args.longest} items:")
    for name, attention in {"padded PyTorch": padded_attention, "mie_ops": jagged_attention}.items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            milliseconds, mib = process.apply(measure_step, (attention, args.users, args.longest))
        print(f"  {name:15} {milliseconds:8.1f} ms {mib:7.0f} MiB")


if __name__ == "__main__":
    main()
