"""One DeepSeek-V3.2 decode step of the lightning indexer over a paged cache, checked and timed against PyTorch."""

import argparse
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import mie_ops

HEADS, HEAD_SIZE, PAGE = 64, 128, 256


def best_milliseconds(call: Callable[[], Tensor]) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=50))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=8192, help="tokens in the cache (default: %(default)s)")
    parser.add_argument("--top", type=int, default=2048, help="keys to pick (default: %(default)s)")
    args = parser.parse_args()
    if not 1 <= args.top <= args.keys:
        parser.error("--top must be from 1 to --keys")

    torch.manual_seed(0)
    pages = -(-args.keys // PAGE)
    query = torch.randn(1, 1, HEADS, HEAD_SIZE).bfloat16()
    weights = torch.randn(1, 1, HEADS, 1).bfloat16()
    cache = torch.randn(pages, PAGE, 1, HEAD_SIZE).bfloat16()
    block_table = torch.randperm(pages, dtype=torch.int32)[None]
    key_lengths = torch.tensor([args.keys])

    def fused() -> Tensor:
        return mie_ops.lightning_indexer(
            query, cache, weights, args.top, key_lengths=key_lengths, block_table=block_table
        )

    def scores(dtype: torch.dtype) -> Tensor:
        keys = cache[block_table[0]].view(-1, HEAD_SIZE)[: args.keys].to(dtype)
        return weights.flatten().to(dtype) @ (query[0, 0].to(dtype) @ keys.T).relu()

    # Two keys whose scores differ only by rounding may swap places, so compare scores rather than indices.
    picks, exact = fused().flatten(), scores(torch.float64)
    error = (exact[picks] - exact.topk(args.top).values).abs().max() / exact.abs().max()
    if len(picks.unique()) != args.top or not error <= 1e-5:
        sys.exit(f"FAILED: the picks are not the {args.top} best keys in order (score error {error:.1e})")

    ours, theirs = best_milliseconds(fused), best_milliseconds(lambda: scores(torch.float32).topk(args.top).indices)
    print(f"Top {args.top} of {args.keys} keys, {HEADS} heads of {HEAD_SIZE}, bfloat16")
    print(f"Best keys: {picks[:6].tolist()}; all picks match float64 PyTorch")
    print(f"PyTorch  {theirs:7.3f} ms")
    print(f"mie_ops  {ours:7.3f} ms  ({theirs / ours:.1f}x, {mie_ops.cpu_isa()}, {torch.get_num_threads()} threads)")


if __name__ == "__main__":
    main()
