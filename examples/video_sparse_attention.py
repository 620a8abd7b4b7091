"""Estimates which blocks of a video's attention matter, attends to those alone, and draws the block mask."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import mie_ops

HEAD_SIZE, BLOCK, STRIDE = 128, 128, 8
ROWS, COLUMNS = 24, 32  # patches in a frame

# How far each head looks, in frames, rows and columns.
REACH = {
    "within a frame": (0.8, 40.0, 40.0),
    "across time": (40.0, 3.0, 40.0),
    "nearby": (3.0, 8.0, 24.0),
    "wide": (6.0, 16.0, 40.0),
}

Result = TypeVar("Result")


def make_video(frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and v [1, heads, tokens, HEAD_SIZE] in which nearby patches resemble each other."""
    places = torch.cartesian_prod(*(torch.arange(float(size)) for size in (frames, ROWS, COLUMNS)))
    reach = torch.tensor(list(REACH.values()))

    def waves() -> Tensor:
        # The product of two patches' random waves falls off as a Gaussian of their distance.
        phase = (places / reach[:, None]) @ torch.randn(len(REACH), 3, HEAD_SIZE // 2)
        return torch.cat([phase.cos(), phase.sin()], -1)[None]

    likeness, content = 1.6 * waves(), waves()
    q, k, v = ((x + 0.3 * torch.randn_like(x)).bfloat16() for x in (likeness, likeness, content))
    return q, k, v


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """Gives the result, and the milliseconds of a second, warm run."""
    call()
    start = time.perf_counter()
    return call(), 1e3 * (time.perf_counter() - start)


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def masked_attention(q: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Tensor:
    """What the sparse operator must equal: PyTorch's attention under the same mask, a block of queries at a time."""
    k, v = k.float(), v.float()
    parts = [
        F.scaled_dot_product_attention(queries.float(), k, v, kept.repeat_interleave(BLOCK, -1))
        for queries, kept in zip(q.split(BLOCK, 2), blocks.split(1, 2), strict=True)
    ]
    return torch.cat(parts, 2)


def draw(blocks: Tensor, path: Path) -> None:
    figure = Figure(figsize=(3.2 * len(REACH), 3.6), layout="constrained")
    for head, (name, kept) in enumerate(zip(REACH, blocks[0], strict=True)):
        axes = figure.add_subplot(1, len(REACH), head + 1)
        axes.imshow(kept, cmap="Blues", vmin=0, vmax=1.2, interpolation="nearest")
        axes.set(title=f"{name}: {kept.float().mean():.0%} kept", xlabel="key block", ylabel="query block")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=12, help=f"of {ROWS * COLUMNS} tokens (default: %(default)s)")
    parser.add_argument("--threshold", type=float, default=0.95, help="weight to keep (default: %(default)s)")
    parser.add_argument("--max-error", type=float, default=0.05, help="against dense (default: %(default)s)")
    parser.add_argument("--picture", type=Path, default=Path("build/block_mask.png"), help="(default: %(default)s)")
    args = parser.parse_args()
    if args.frames < 1:
        parser.error("--frames must be at least 1")

    torch.manual_seed(0)
    q, k, v = make_video(args.frames)
    heads, tokens, scale = q.shape[1], q.shape[2], HEAD_SIZE**-0.5
    print(f"{args.frames} frames, {tokens} tokens, {heads} heads of {HEAD_SIZE}, bfloat16", flush=True)

    (mask, counts), estimate_ms = timed(
        lambda: mie_ops.sparse_block_estimate(
            q,
            k,
            stride=STRIDE,
            sparse_size=BLOCK,
            num_heads=heads,
            num_key_value_heads=heads,
            scale_value=scale / STRIDE,
            threshold=args.threshold,
        )
    )
    sparse, sparse_ms = timed(
        lambda: mie_ops.ada_block_sparse_attention(
            q, k, v, mask, counts, sparse_size=BLOCK, num_heads=heads, num_key_value_heads=heads, scale_value=scale
        )
    )
    dense, dense_ms = timed(lambda: F.scaled_dot_product_attention(q, k, v))

    blocks = mask[..., : tokens // BLOCK].bool()  # the mask's rows are padded to a multiple of 32
    draw(blocks, args.picture)
    error, total_ms = relative_error(sparse, dense), estimate_ms + sparse_ms
    print(f"dense PyTorch      {dense_ms:8.1f} ms")
    print(f"estimate + sparse  {total_ms:8.1f} ms  ({estimate_ms:.1f} + {sparse_ms:.1f}), {dense_ms / total_ms:.1f}x")
    print(f"{blocks.float().mean():.0%} of the blocks kept, {error:.2%} away from dense attention")
    print(f"The block mask is in {args.picture}")

    if not relative_error(sparse, masked_attention(q, k, v, blocks)) <= 2**-8:
        sys.exit("FAILED: the output differs from PyTorch's under the same mask by more than bfloat16 rounding")
    if not error <= args.max_error:
        sys.exit(f"FAILED: the error is above {args.max_error:.2%}; raise --threshold or --max-error")


if __name__ == "__main__":
    main()
