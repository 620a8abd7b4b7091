"""Writing caches. B batch, S tokens, T packed tokens, N heads, D head size."""

import torch
from torch import Tensor


def write_cache(
    x: Tensor,
    cache: Tensor,
    slots: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    mode: str = "half",
    rope_first: bool = False,
    hadamard: bool = False,
    cache_format: str = "",
    cache_scale: Tensor | None = None,
    cache_rope: Tensor | None = None,
    round_scale: bool | None = None,
    min_amax: float = 0.0,
) -> None:
    """Takes each row through `rms_norm`, `rope`, a Hadamard transform and quantisation, as far as asked, and stores it.

    >>> cache = torch.zeros(4, 16, 1, 64)  # 4 blocks of 16 rows
    >>> write_cache(torch.ones(2, 1, 64), cache, torch.tensor([17, 18]))
    >>> cache[1, :4, 0, 0]
    tensor([0., 1., 1., 0.])

    Args:
        x: [T, N, D].
        cache: [blocks, block size, N, D], or [T, N, D] without slots. It holds floats, int8, e4m3 or a format's bytes.
        slots: [T] rows of the cache, counted over all blocks. A token with -1 or no entry is skipped.
        weight, eps: as in `rms_norm`. A shorter weight normalises only the first channels.
        cos, sin, mode: as in `rope`, with tables [T, R] that turn the last R channels, or with `rope_first` the first.
        hadamard: applies the orthonormal transform to the whole row.
        cache_format: "index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4" or "v41_fp8".
        cache_scale: receives the scales of an int8 or e4m3 cache, and is like it with a last axis of tiles.
        cache_rope: receives the last channels, if they are kept apart.
        round_scale: raises each scale to a power of two. By default, only scales that are stored in e8m0 are.
        min_amax: the least that a tile's largest magnitude counts as.
    """
    if round_scale is None:
        is_e8m0 = cache_scale is not None and cache_scale.element_size() == 1
        round_scale = is_e8m0 or cache_format.lower() in ("v4_fp8", "v41_fp8")
    torch.ops.mie_ops.norm_rope_cache(
        x, cache, slots, cache_scale, cache_rope, cache_format, weight, eps, cos, sin, mode, rope_first, hadamard,
        round_scale, min_amax,
    )  # fmt: skip


def norm_rope_cache(
    x: Tensor,
    cache: Tensor,
    slot_mapping: Tensor | None = None,
    cache_scale: Tensor | None = None,
    cache_rope: Tensor | None = None,
    cache_format: str = "",
    gamma: Tensor | None = None,
    epsilon: float = 1e-6,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rotary_mode: str = "interleave",
    rope_first: bool = False,
    hadamard: bool = False,
    round_scale: bool = False,
    min_amax: float = 0.0,
) -> None:
    """Takes each row through RMS norm, RoPE, a Hadamard transform and quantisation, as far as asked, and stores it.

    Args:
        x: [T, N, D]. Each stage rounds to its dtype.
        cache: [blocks, block size, N, Dq], or [T, N, Dq] without slots: floats, int8 or e4m3. With a format, bytes.
        slot_mapping: [T] or shorter. A token with -1 or no entry is skipped, and the last token of a slot wins.
        cache_scale: like a quantised cache, with a last axis of tiles.
        cache_rope: like cache, for the last D - Dq channels.
        cache_format: "index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4" or "v41_fp8".
        gamma: [Dn]; normalises the first Dn channels.
        cos, sin: [T, Dr], with each angle twice; they turn the last Dr channels, or with `rope_first` the first.
        rotary_mode: as in `npu_rotary_mul`.
        round_scale: raises each scale to a power of two.
        min_amax: the least that a tile's largest magnitude counts as.
    """
    torch.ops.mie_ops.norm_rope_cache(
        x, cache, slot_mapping, cache_scale, cache_rope, cache_format, gamma, epsilon, cos, sin, rotary_mode,
        rope_first, hadamard, round_scale, min_amax,
    )  # fmt: skip


def compressor(
    x: Tensor,
    wkv: Tensor | None,
    wgate: Tensor | None,
    state_cache: Tensor,
    ape: Tensor,
    cmp_ratio: int,
    *,
    state_block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    start_pos: Tensor | None = None,
    coff: int = 1,
    cache_mode: int = 1,
) -> Tensor:
    """Pools every `cmp_ratio` tokens into a row, with a softmax for each channel. New tokens are saved to the state.

    Args:
        x: [B, S, H], or [T, H] with `cu_seqlens` [B + 1].
        wkv, wgate: [coff * D, H]. With both None, x holds their products, kv first.
        state_cache: f32 [blocks, block size, 2 * coff * D].
        ape: f32 [cmp_ratio, coff * D], added to the gate.
        state_block_table: [B, blocks per sequence], by position; required. Entry 0 means no block.
        seqused, start_pos: [B] new tokens, and the position of the first.
        coff: 2 if a row also pools the tokens of the row before.

    Returns:
        The completed rows and then zeros: [B, ceil(S / cmp_ratio), D], or [min(T, T // cmp_ratio + B), D].
    """
    return torch.ops.mie_ops.compressor(
        x, wkv, wgate, state_cache, ape, cmp_ratio, state_block_table=state_block_table, cu_seqlens=cu_seqlens,
        seqused=seqused, start_pos=start_pos, coff=coff, cache_mode=cache_mode,
    )  # fmt: skip
