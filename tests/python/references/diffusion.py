"""Dense and block-sparse attention, and the preprocessing for the dense form."""

import math

import torch

from references.expected import Exactly, Near
from references.layouts import cdiv, diffusion_spans, tokens_first
from references.softmax import Softmax


def masks_of(a):
    """What `attention` adds to its scores, and which it keeps: `[B, N, S, Sk]`."""
    shape = (*a.query.shape[:3], a.key.shape[2])
    bias, keep = torch.zeros(shape, dtype=torch.float64), torch.ones(shape, dtype=torch.bool)
    if a.attn_mask is not None and a.attn_mask.is_floating_point():
        bias += a.attn_mask
    elif a.attn_mask is not None:
        keep &= a.attn_mask
    return bias, (keep.tril() if a.is_causal else keep) & (bias != -math.inf)


def attention(a):
    (bias, keep), rows = masks_of(a), a.query.shape[:3]
    out = Near.filled((*rows, a.value.shape[3]), torch.float32 if a.unrounded else a.query.dtype)
    lse = Near.filled((*rows, 1 + a.unrounded), torch.float32)
    for item in range(rows[0]):
        query, key, value = (x[item % len(x)].transpose(0, 1) for x in (a.query, a.key, a.value))
        softmax = Softmax(
            query, key, query.shape[2] ** -0.5 if a.scale is None else a.scale, keep[item], bias=bias[item]
        )
        out[item] = (x.transpose(0, 1) for x in softmax.output(value))
        lse[item] = (x.transpose(0, 1) for x in (softmax.terms() if a.unrounded else softmax.log_sum_exp()))
    return out, lse if a.unrounded else lse.map(lambda x: x[..., 0])


def la(a):
    batch, heads, queries, _ = a.query.shape
    shape = (batch, heads, queries, a.key.shape[2])
    keys = shape[3] - (0 if a.pre_tokens == 2147483647 else a.pre_tokens)
    bias, keep = torch.zeros(shape, dtype=torch.float64), torch.ones(shape, dtype=torch.bool)
    for mask in (a.alibi_mask, a.atten_mask):
        if mask is not None and mask.is_floating_point():
            bias += mask
        elif mask is not None:
            keep &= mask == 0
    out, lse = Near.filled(a.query.shape, torch.float32), Near.filled((*shape[:3], 1), torch.float32)
    for item in range(batch):
        query, key, value = (x[item].transpose(0, 1) for x in (a.query, a.key[:, :, :keys], a.value[:, :, :keys]))
        softmax = Softmax(query, key, a.scale_value, keep[item, ..., :keys], bias=bias[item, ..., :keys])
        if a.drop_mask is not None:
            bits = (a.drop_mask[:, None] >> torch.arange(8) & 1).flatten()[: math.prod(shape)].view(shape)
            softmax.scale_weights(bits[item, ..., :keys].double() / a.keep_prob)
        out[item] = (x.transpose(0, 1) for x in softmax.output(value))
        lse[item] = (x.transpose(0, 1) for x in softmax.log_sum_exp())
    return lse.map(lambda x: x[..., 0]), out


def la_preprocess(a):
    def padded(x):
        return torch.nn.functional.pad(x.transpose(1, 2).half(), (0, 0, 0, -x.shape[1] % a.align_len))

    return tuple(Exactly(padded(x)) for x in (a.query, a.key, a.value))


def block_attention(tensors, dtype, layout, lengths, block, scale, kept_blocks, causal=False):
    """Takes and gives tensors in `layout`, which is TND, BNSD or BSND.

    `kept_blocks(item, query blocks, key blocks)` gives a bool `[heads, query blocks, key blocks]`.
    """
    out, lse = Near.filled(tensors[0].shape, dtype), Near.filled((*tensors[0].shape[:-1], 1), torch.float32, -math.inf)
    out_view, lse_view = (x.map(lambda x: tokens_first(x, layout)) for x in (out, lse))
    query, key, value = (tokens_first(x, layout) for x in tensors)
    spans = zip(diffusion_spans(query, layout, lengths[0]), diffusion_spans(key, layout, lengths[1]), strict=True)
    for item, (span, key_span) in enumerate(spans):
        i, j = torch.arange(len(query[span]))[:, None], torch.arange(len(key[key_span]))
        keep = kept_blocks(item, cdiv(len(i), block[0]), cdiv(len(j), block[1]))[:, i // block[0], j // block[1]]
        softmax = Softmax(query[span], key[key_span], scale, keep & (j <= i) if causal else keep)
        out_view[span], lse_view[span] = softmax.output(value[key_span]), softmax.log_sum_exp()
    return out, lse


def rainfusionattention(a):
    next_row = 0

    def kept_blocks(_, rows, columns):
        nonlocal next_row
        lists, counts = (x[next_row : next_row + rows].transpose(0, 1) for x in (a.select_idx, a.select_num_idx))
        next_row += rows
        counted = torch.arange(lists.shape[-1]) < counts[..., None]
        return (lists.masked_fill(~counted, -1)[..., None] == torch.arange(columns)).any(2)

    tensors, lengths = (a.query, a.key, a.value), (a.actual_seq_qlen, a.actual_seq_kvlen)
    out, lse = block_attention(tensors, a.query.dtype, a.q_input_layout, lengths, a.blockshape, a.scale, kept_blocks)
    lse.dtype = a.query.dtype
    return out, lse.map(lambda x: x.expand(a.query.shape) if a.q_input_layout == "TND" else x[..., 0])


def ada_block_sparse_attention(a):
    def kept_blocks(item, rows, columns):
        mask = a.sparse_mask[item, :, :rows, :columns] != 0
        return mask & (mask.cumsum(-1) <= a.sparse_count_table[item, :, :rows, None])

    tensors, layout = (a.query, a.key, a.value), a.input_layout
    if layout == "BSH":
        heads = (a.num_heads, a.num_key_value_heads, a.num_key_value_heads)
        tensors, layout = [tokens_first(x, "BSH", count) for x, count in zip(tensors, heads, strict=True)], "BSND"
    lengths, block = (a.actual_seq_lengths, a.actual_seq_lengths_kv), [a.sparse_size] * 2
    out, _ = block_attention(tensors, a.query.dtype, layout, lengths, block, a.scale_value, kept_blocks, a.causal)
    return (out.map(lambda x: x.reshape(a.query.shape)),)


def dequantised(tensor, scales, layout, lengths, block):
    tensor = tensor.double()
    view = tokens_first(tensor, layout)
    for item, span in enumerate(diffusion_spans(view, layout, lengths)):
        view[span] *= scales[item].transpose(0, 1)[torch.arange(len(view[span])) // block]
    return tensor


def block_sparse_attention(a):
    def kept_blocks(item, rows, columns):
        if a.block_sparse_mask is None:
            return torch.ones(1, rows, columns, dtype=torch.bool)
        return a.block_sparse_mask[item, :, :rows, :columns] != 0

    tensors, dtype, layout = (a.query, a.key, a.value), a.query.dtype, a.q_input_layout
    lengths = (a.actual_seq_lengths, a.actual_seq_lengths_kv)
    if dtype == torch.float8_e4m3fn:
        sides = zip(tensors, (a.q_dequant_scale, a.k_dequant_scale, a.v_dequant_scale), (0, 1, 1), strict=True)
        tensors = [dequantised(x, scales, layout, lengths[side], a.block_shape[side]) for x, scales, side in sides]
        dtype = torch.bfloat16
    dtype = torch.float32 if a.unrounded else dtype
    return block_attention(tensors, dtype, layout, lengths, a.block_shape, a.scale_value, kept_blocks)
