"""Prefills and then decodes a small DeepSeek-V3.2-style and a V4-style attention layer over a paged cache.

Each step runs the indexer and then attends to its picks, for several requests at once. Afterwards every token's output
is checked against dense PyTorch attention over the whole request.
"""

import argparse
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mie_ops

WIDTH, HEADS, HEAD_SIZE, ROPE_SIZE = 256, 16, 64, 16
INDEX_HEADS, INDEX_SIZE, TOP_K = 8, 32, 24
PAGE, WINDOW, RATIO = 16, 32, 4


@dataclass
class Step:
    """The tokens of one forward pass, packed request after request."""

    request: Tensor  # [T]
    position: Tensor  # [T], within the request
    offsets: Tensor  # [B + 1], where each request's tokens start
    lengths: Tensor  # [B] cached tokens, these included

    @classmethod
    def between(cls, before: Tensor, after: Tensor) -> "Step":
        offsets = F.pad((after - before).cumsum(0), (1, 0))
        request = torch.repeat_interleave(after - before)
        return cls(request, torch.arange(len(request)) - offsets[request] + before[request], offsets, after)


class PagedCache:
    """Rows in pages of random order. Unwritten rows hold NaN, so that reading one would show in the output."""

    def __init__(self, requests: int, capacity: int, **sizes: int) -> None:
        pages = requests * -(-capacity // PAGE)
        self.table = torch.randperm(pages).view(requests, -1)
        self.pages = {name: torch.full((pages, PAGE, 1, size), torch.nan) for name, size in sizes.items()}

    def slots(self, request: Tensor, position: Tensor) -> Tensor:
        return self.table[request, position // PAGE] * PAGE + position % PAGE

    def write(self, request: Tensor, position: Tensor, **rows: Tensor) -> None:
        for name, values in rows.items():
            mie_ops.write_cache(values[:, None], self.pages[name], self.slots(request, position))


def rotate(x: Tensor, position: Tensor) -> Tensor:
    """Rotary embedding of [T, heads, ROPE_SIZE]."""
    angle = position[:, None, None] * 1e4 ** -torch.linspace(0, 1, ROPE_SIZE // 2).tile(2)
    return mie_ops.rope(x, angle.cos(), angle.sin())


class Indexer(nn.Module):
    """Picks TOP_K cached rows for each token. A row stands for `ratio` tokens."""

    def __init__(self, ratio: int) -> None:
        super().__init__()
        self.ratio = ratio
        self.query = nn.Linear(WIDTH, INDEX_HEADS * INDEX_SIZE)
        self.weights = nn.Linear(WIDTH, INDEX_HEADS)

    def forward(self, x: Tensor, step: Step, cache: PagedCache) -> Tensor:
        return mie_ops.lightning_indexer(
            self.query(x).view(-1, INDEX_HEADS, INDEX_SIZE),
            cache.pages["index"],
            self.weights(x),
            TOP_K,
            ratio=self.ratio,
            residual=step.lengths % self.ratio,
            query_offsets=step.offsets,
            key_lengths=step.lengths // self.ratio,
            block_table=cache.table,
        )

    def dense_mask(self, x: Tensor, keys: Tensor, picks: Tensor) -> Tensor:
        """Checks one request's picks by their scores, since near ties may go either way, and gives them as a mask."""
        per_head = (self.query(x).view(-1, INDEX_HEADS, INDEX_SIZE) @ keys.T).relu()
        scores = torch.einsum("th,thk->tk", self.weights(x), per_head)
        visible = torch.arange(len(keys)) < torch.arange(1, len(x) + 1)[:, None] // self.ratio
        mask = (picks[:, 0, :, None] == torch.arange(len(keys))).any(1)
        best, picked = (scores.where(among, -torch.inf).sort(descending=True).values for among in (visible, mask))
        best[:, TOP_K:] = -torch.inf
        if (mask & ~visible).any() or not torch.allclose(picked, best, atol=1e-4):
            sys.exit("FAILED: the indexer did not pick the best visible keys")
        return mask


class V32Layer(nn.Module):
    """Absorbed latent attention over the picked tokens: one cached row is both key and value, beside a rotary key."""

    scale = (HEAD_SIZE + ROPE_SIZE) ** -0.5

    def __init__(self, requests: int, capacity: int) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, HEADS * (HEAD_SIZE + ROPE_SIZE))
        self.key = nn.Linear(WIDTH, HEAD_SIZE + ROPE_SIZE + INDEX_SIZE)
        self.out = nn.Linear(HEADS * HEAD_SIZE, WIDTH)
        self.indexer = Indexer(ratio=1)
        self.cache = PagedCache(requests, capacity, latent=HEAD_SIZE, rope=ROPE_SIZE, index=INDEX_SIZE)

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, q_rope = self.query(x).view(len(x), HEADS, -1).split([HEAD_SIZE, ROPE_SIZE], -1)
        latent, k_rope, index_key = self.key(x).split([HEAD_SIZE, ROPE_SIZE, INDEX_SIZE], -1)
        return q, rotate(q_rope, position), latent, rotate(k_rope[:, None], position)[:, 0], index_key

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        q, q_rope, latent, k_rope, index_key = self.project(x, step.position)
        self.cache.write(step.request, step.position, latent=latent, rope=k_rope, index=index_key)
        picks = self.indexer(x, step, self.cache)
        heads = mie_ops.sparse_attention(
            q,
            self.cache.pages["latent"],
            self.cache.pages["latent"],
            picks,
            query_rope=q_rope,
            key_rope=self.cache.pages["rope"],
            query_offsets=step.offsets,
            key_lengths=step.lengths,
            block_table=self.cache.table,
        )
        return self.out(heads.flatten(1)), picks

    def dense(self, x: Tensor, picks: Tensor) -> Tensor:
        q, q_rope, latent, k_rope, index_key = self.project(x, torch.arange(len(x)))
        mask = self.indexer.dense_mask(x, index_key, picks)
        scores = ((q @ latent.T + q_rope @ k_rope.T) * self.scale).where(mask[:, None], -torch.inf)
        return self.out((scores.softmax(-1) @ latent).flatten(1))


class V4Layer(nn.Module):
    """One softmax over a sliding window, a sink, and the picked rows of a cache compressed RATIO to 1."""

    def __init__(self, requests: int, capacity: int) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, HEADS * HEAD_SIZE)
        self.key = nn.Linear(WIDTH, HEAD_SIZE)
        self.compressor = nn.Linear(RATIO * HEAD_SIZE, HEAD_SIZE + INDEX_SIZE)
        self.out = nn.Linear(HEADS * HEAD_SIZE, WIDTH)
        self.sinks = nn.Parameter(torch.randn(HEADS))
        self.indexer = Indexer(ratio=RATIO)
        self.cache = PagedCache(requests, capacity, kv=HEAD_SIZE)
        self.compressed = PagedCache(requests, -(-capacity // RATIO), kv=HEAD_SIZE, index=INDEX_SIZE)

    def compress(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Gives a compressed row and its index key for every RATIO rows."""
        return self.compressor(kv.reshape(-1, RATIO * HEAD_SIZE)).split([HEAD_SIZE, INDEX_SIZE], -1)

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        self.cache.write(step.request, step.position, kv=self.key(x))

        # A token that completes a group of RATIO adds a compressed row.
        completes = step.position % RATIO == RATIO - 1
        request, last = step.request[completes], step.position[completes]
        groups = self.cache.slots(request[:, None], last[:, None] + torch.arange(1 - RATIO, 1))
        rows, index_key = self.compress(self.cache.pages["kv"].view(-1, HEAD_SIZE)[groups])
        self.compressed.write(request, last // RATIO, kv=rows, index=index_key)

        picks = self.indexer(x, step, self.compressed)
        heads = mie_ops.window_attention(
            self.query(x).view(-1, HEADS, HEAD_SIZE),
            self.cache.pages["kv"],
            WINDOW,
            sinks=self.sinks,
            compressed=self.compressed.pages["kv"],
            ratio=RATIO,
            indices=picks,
            query_offsets=step.offsets,
            key_lengths=step.lengths,
            block_table=self.cache.table,
            compressed_table=self.compressed.table,
        )
        return self.out(heads.flatten(1)), picks

    def dense(self, x: Tensor, picks: Tensor) -> Tensor:
        tokens, kv = len(x), self.key(x)
        rows, index_key = self.compress(kv[: tokens - tokens % RATIO])
        window = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - WINDOW)
        keys, mask = torch.cat([kv, rows]), torch.cat([window, self.indexer.dense_mask(x, index_key, picks)], 1)
        scores = (self.query(x).view(-1, HEADS, HEAD_SIZE) @ keys.T * HEAD_SIZE**-0.5).where(mask[:, None], -torch.inf)
        weights = torch.cat([scores, self.sinks[:, None].expand(tokens, -1, 1)], -1).softmax(-1)[..., :-1]
        return self.out((weights @ keys).flatten(1))


def serve(layer: V32Layer | V4Layer, prompts: Tensor, new_tokens: int) -> float:
    """Prefills the prompts, decodes token by token, and gives the largest difference from dense attention."""
    x = torch.randn(len(prompts), int(prompts.max()) + new_tokens, WIDTH)
    out, picks = torch.empty_like(x), torch.empty(*x.shape[:2], 1, TOP_K, dtype=torch.int32)

    prefill = Step.between(torch.zeros_like(prompts), prompts)
    decode = [Step.between(prompts + done, prompts + done + 1) for done in range(new_tokens)]
    for step in [prefill, *decode]:
        tokens = step.request, step.position
        out[tokens], picks[tokens] = layer(x[tokens], step)

    errors = [
        (out[request, :length] - layer.dense(x[request, :length], picks[request, :length])).abs().max()
        for request, length in enumerate((prompts + new_tokens).tolist())
    ]
    return float(torch.stack(errors).max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[500, 131, 6], help="the length of each prompt")
    parser.add_argument("--new-tokens", type=int, default=32, help="tokens to decode (default: %(default)s)")
    args = parser.parse_args()
    if min(args.prompts) < 1 or args.new_tokens < 0:
        parser.error("prompts need at least one token, and --new-tokens must not be negative")

    torch.manual_seed(0)
    sizes = len(args.prompts), max(args.prompts) + args.new_tokens
    layers: dict[str, V32Layer | V4Layer] = {"V3.2": V32Layer(*sizes), "V4": V4Layer(*sizes)}
    print(f"Prefilling prompts of {args.prompts} tokens, then decoding {args.new_tokens} tokens of each")
    for name, layer in layers.items():
        error = serve(layer, torch.tensor(args.prompts), args.new_tokens)
        if not error <= 1e-5:
            sys.exit(f"FAILED: the {name} layer is {error:.1e} away from dense PyTorch")
        print(f"{name:4} layer matches dense PyTorch to {error:.1e}")


if __name__ == "__main__":
    main()
