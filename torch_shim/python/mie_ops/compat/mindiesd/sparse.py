"""mindiesd's sparse attention layer. B batch, S tokens, N heads, D head size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mie_ops._functions.dense import dense_attention
from mie_ops.compat.mindiesd.attention import by_caller, by_head, require_choice
from mie_ops.compat.mindiesd.wrappers import ada_block_sparse_attention, block_sparse_attention, sparse_block_estimate

_STRIDE = 8
_TILE = 8


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool | None = False,
    head_num: int = 1,
    input_layout: str = "BNSD",
    inner_precise: int = 0,
    sparse_type: str | None = None,
    txt_len: int = 0,
    block_size: int = 128,
    latent_shape_q: Sequence[int] | None = None,
    latent_shape_k: Sequence[int] | None = None,
    video_spans: Sequence[Any] | None = None,
    keep_sink: bool | None = True,
    keep_recent: bool | None = True,
    cdf_threshold: float = 1.0,
    sparsity: float = 0.0,
    precision: str = "bf16",
    **kwargs: Any,
) -> Tensor:
    """Block-sparse attention, laid out like q.

    Args:
        q, k, v: [B, N, S, D] or [B, S, N, D], as `input_layout` says. `head_num` must be N.
        scale: `D ** -0.5` by default.
        is_causal: query i sees the keys j <= i. Not with "rf_v2".
        sparse_type: None is dense. "ada_bsa" keeps the blocks of `sparse_block_estimate`, and "rf_v2" the tiles of a
            video whose mean keys best match the mean query.
        sparsity: the share of the blocks to drop.
        keep_sink, keep_recent, cdf_threshold: the estimate's options, for "ada_bsa".
        txt_len, latent_shape_q, latent_shape_k: for "rf_v2", the leading text tokens, and the frames, rows and columns
            of the video after them. Text and the first frame stay dense.
        attn_mask, video_spans: not supported.
        precision: has no effect, as it belongs to "rf_v3".
    """
    require_choice("sparse_attention", "sparse_type", sparse_type, (None, "ada_bsa", "rf_v2"))
    require_choice("sparse_attention", "input_layout", input_layout.upper(), ("BNSD", "BSND"))
    for name, given in ({"attn_mask": attn_mask, "video_spans": video_spans} | kwargs).items():
        if given is not None:
            raise RuntimeError(f"sparse_attention: {name} is not supported")
    head_first = input_layout.upper() == "BNSD"
    q, k, v = by_head("sparse_attention", head_first, q, k, v)
    if head_num != q.shape[1]:
        raise RuntimeError(f"sparse_attention: head_num is {head_num}, but q has {q.shape[1]} heads in {input_layout}")
    scale = q.shape[3] ** -0.5 if scale is None else scale

    if sparse_type is None:
        out = dense_attention(q, k, v, scale, is_causal=bool(is_causal))
    elif sparse_type == "ada_bsa":
        shared: dict[str, Any] = {"num_heads": head_num, "num_key_value_heads": k.shape[1]}
        shared |= {"sparse_size": block_size, "causal": bool(is_causal)}
        tables = sparse_block_estimate(
            q, k, stride=_STRIDE, scale_value=scale / _STRIDE, threshold=cdf_threshold, keep_sink=bool(keep_sink),
            keep_recent=bool(keep_recent), row_sparse=1 - sparsity, **shared,
        )  # fmt: skip
        out = ada_block_sparse_attention(q, k, v, *tables, scale_value=scale, **shared)
    else:
        if is_causal:
            raise RuntimeError("sparse_attention: is_causal is not supported with sparse_type 'rf_v2'")
        if not 0 <= sparsity <= 1 or block_size < 1:
            raise RuntimeError(
                f"sparse_attention: sparsity is {sparsity} and block_size {block_size}, but they must be from 0 to 1 "
                "and at least 1"
            )
        grid = _grid(latent_shape_q, latent_shape_k, txt_len, [x.shape[2] for x in (q, k, v)])
        order = torch.cat((txt_len + _tile_order(*grid), torch.arange(txt_len))).to(q.device)
        q, k, v = (x.index_select(2, order) for x in (q, k, v))
        mask = _best_blocks(q.detach(), k.detach(), scale, sparsity, block_size)
        text_start = (len(order) - txt_len) // block_size if txt_len else mask.shape[3]
        for dense in (slice(math.ceil(grid[1] * grid[2] / block_size)), slice(text_start, None)):
            mask[:, :, dense] = mask[..., dense] = True
        out = block_sparse_attention(
            q, k, v, mask, [block_size] * 2, num_key_value_heads=k.shape[1], scale_value=scale,
            inner_precise=inner_precise,
        )[0].index_select(2, order.argsort())  # fmt: skip
    return by_caller(out, head_first)


def _grid(of_queries: Sequence[int] | None, of_keys: Sequence[int] | None, text: int, tokens: list[int]) -> list[int]:
    grid = [] if of_queries is None else [int(size) for size in of_queries]
    if len(grid) != 3 or min(grid) < 1 or text < 0 or any(count != text + math.prod(grid) for count in tokens):
        raise RuntimeError(
            f"sparse_attention: latent_shape_q is {of_queries} and txt_len {text}, but 'rf_v2' needs frames, rows and "
            f"columns that, with the text, make the {tokens} tokens of q, k and v"
        )
    if of_keys is not None and [int(size) for size in of_keys] != grid:
        raise RuntimeError(f"sparse_attention: latent_shape_k is {of_keys}, but must equal latent_shape_q, {grid}")
    return grid


def _tile_order(frames: int, rows: int, columns: int) -> Tensor:
    """Each frame's whole tiles, and then what is left below and beside them. Such rests leave the first frame as is."""
    video = torch.arange(frames * rows * columns).view(frames, rows, columns)
    down, across = rows // _TILE, columns // _TILE
    height, width = down * _TILE, across * _TILE
    tiles = video[:, :height, :width].reshape(frames, down, _TILE, across, _TILE).transpose(2, 3)
    order = torch.cat([part.flatten(1) for part in (tiles, video[:, height:], video[:, :height, width:])], 1)
    if (height, width) != (rows, columns):
        order[0] = video[0].flatten()
    return order.flatten()


def _best_blocks(q: Tensor, k: Tensor, scale: float, sparsity: float, block_size: int) -> Tensor:
    """Bool [B, N, blocks, blocks]. Ties stay, and so does NaN, so that attention shows it."""
    q, k = (torch.stack([block.mean(2, dtype=torch.float32) for block in x.split(block_size, 2)], 2) for x in (q, k))
    scores = scale * q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    kept = max(math.ceil(scores.shape[3] * (1 - sparsity)), 1)
    return ~(scores < scores.topk(kept).values[..., -1:])
