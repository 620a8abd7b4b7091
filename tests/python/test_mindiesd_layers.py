"""mindiesd's public layers against float64."""

import importlib.util
import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mie_ops
from mie_ops.compat import mindiesd
from support.compiled import Compiled

CLOSE = dict(rtol=2e-5, atol=2e-5)
either_layout = pytest.mark.parametrize("head_first", [False, True])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def exact(q, k, v, seen=None, scale=None):
    """Heads come before tokens."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    seen = torch.tensor(True) if seen is None else seen
    return ((scores.masked_fill(~seen, -1e300).softmax(-1) * seen) @ v).float()


def in_layout(head_first, function, /, *tensors, **options):
    out = function(*(x if head_first else x.transpose(1, 2).contiguous() for x in tensors), **options)
    assert out.is_contiguous()
    return out if head_first else out.transpose(1, 2)


def sparse(head_first, *qkv, **options):
    layout = dict(input_layout="BNSD" if head_first else "BSND", head_num=qkv[0].shape[1])
    return in_layout(head_first, mindiesd.sparse_attention, *qkv, **layout, **options)


def test_imports_work_as_users_write_them():
    mie_ops.compat.install()
    import mindiesd.layers.flash_attn.sparse_flash_attn
    from mindiesd import RMSNorm, attention_forward
    from mindiesd.layers import _custom_ops, flash_attn
    from mindiesd.layers.flash_attn.attention_forward import attention_forward as deep

    ours = mie_ops.compat.mindiesd
    assert attention_forward is deep is flash_attn.attention_forward is ours.attention_forward
    assert RMSNorm is mindiesd.layers.norm.RMSNorm is ours.RMSNorm
    assert _custom_ops.laser_attention is mie_ops.laser_attention and importlib.util.find_spec("mindiesd")
    assert mindiesd.sparse_attention is ours.sparse_attention is not mie_ops.sparse_attention
    with pytest.raises(ImportError, match=r"CacheAgent.*mie_ops"):
        from mindiesd import CacheAgent  # noqa: F401


@either_layout
@pytest.mark.parametrize("dtype", [None, torch.bool, torch.uint8, torch.float16])
def test_attention_keeps_the_keys_whose_mask_is_not_zero(head_first, dtype):
    q, (k, v) = torch.randn(2, 4, 9, 16), torch.randn(2, 2, 2, 21, 16)
    seen = None if dtype is None else torch.rand((9, 21) if head_first else (2, 1, 9, 21)) < 0.6
    options = dict(attn_mask=None if dtype is None else seen.to(dtype), head_first=head_first)
    assert_close(in_layout(head_first, mindiesd.attention_forward, q, k, v, **options), exact(q, k, v, seen), **CLOSE)
    options |= dict(scale=0.1, opt_mode="manual", op_type="ascend_laser_attention", layout="BNSD")
    out = in_layout(head_first, mindiesd.attention_forward, q, k, v, **options)
    assert_close(out, exact(q, k, v, seen, 0.1), **CLOSE)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", [list, torch.tensor, lambda offsets: list(torch.tensor(offsets).int())])
def test_packed_attention_puts_the_last_query_at_the_last_key(causal, form):
    queries, keys = [5, 0, 3, 6, 2], [5, 4, 9, 2, 0]
    q, (k, v) = torch.randn(16, 4, 8), torch.randn(2, 20, 2, 8)
    offsets = (form([0, *itertools.accumulate(lengths)]) for lengths in (queries, keys))
    out = mindiesd.attention_forward_varlen(q, k, v, *offsets, softmax_scale=0.5, causal=causal)
    for ours, *qkv in zip(out.split(queries), q.split(queries), k.split(keys), v.split(keys), strict=True):
        seen = torch.arange(-len(qkv[1]), 0) <= torch.arange(-len(ours), 0)[:, None] if causal else None
        assert_close(ours.transpose(0, 1), exact(*(x.transpose(0, 1) for x in qkv), seen, 0.5), **CLOSE)


@either_layout
@pytest.mark.parametrize("is_causal", [False, True])
def test_dense_and_estimated_modes(head_first, is_causal):
    q, k, v = torch.randn(3, 1, 2, 700, 16)
    seen = torch.ones(700, 700, dtype=torch.bool).tril(0 if is_causal else 700)
    assert_close(sparse(head_first, q, k, v, is_causal=is_causal), exact(q, k, v, seen), **CLOSE)

    mask, _ = mie_ops.sparse_block_estimate(
        q, k, sparse_size=32, num_heads=2, num_key_value_heads=2, scale_value=0.25 / 8, threshold=0.5, causal=is_causal,
        keep_sink=False, row_sparse=0.25,
    )  # fmt: skip
    block_of = torch.arange(700) // 32
    kept = seen & mask.bool()[:, :, block_of][..., block_of]
    options = dict(sparse_type="ada_bsa", block_size=32, cdf_threshold=0.5, sparsity=0.75, keep_sink=False)
    assert_close(sparse(head_first, q, k, v, is_causal=is_causal, **options), exact(q, k, v, kept), **CLOSE)
    assert kept.float().mean() < 0.6 * seen.float().mean()


@either_layout
@pytest.mark.parametrize(("grid", "text"), [((4, 8, 16), 0), ((4, 10, 19), 70), ((9, 5, 9), 20)])
def test_the_tiled_mode(head_first, grid, text):
    _, rows, columns = grid
    is_ragged, tokens = rows % 8 or columns % 8, text + math.prod(grid)

    def rank(place):
        frame, row, column = place
        if frame == 0 and is_ragged:
            return place
        part = 1 if row >= rows // 8 * 8 else 2 if column >= columns // 8 * 8 else 0
        return (frame, part, row, column) if part else (frame, 0, row // 8, column // 8, row, column)

    places = list(itertools.product(*map(range, grid)))
    order = [text + at for at in sorted(range(len(places)), key=lambda at: rank(places[at]))] + list(range(text))
    block_of = torch.tensor(order).argsort() // 32
    members = nn.functional.one_hot(block_of).double()
    q, k, v = torch.randn(3, 2, 2, tokens, 16)
    q_means, k_means = ((members / members.sum(0)).T @ x.double() for x in (q, k))
    kept = (q_means @ k_means.mT).argsort(descending=True).argsort() < math.ceil(members.shape[1] / 4)
    is_dense = members[: text + rows * columns].any(0)
    seen = (kept | is_dense | is_dense[:, None])[:, :, block_of][..., block_of]
    options = dict(txt_len=text, latent_shape_q=grid, latent_shape_k=list(grid), sparsity=0.75, block_size=32)
    assert_close(sparse(head_first, q, k, v, sparse_type="rf_v2", **options), exact(q, k, v, seen), **CLOSE)
    assert seen.float().mean() < 0.7


@pytest.mark.parametrize("mode", ["rotated_half", "rotated_interleaved"])
@pytest.mark.parametrize(("axis", "is_flat"), [(1, True), (2, True), (0, False), (1, False), (2, False)])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)], ids=str)
def test_rotation(mode, axis, is_flat, dtypes):
    # With as many heads as tokens, only `head_first` tells them apart.
    x, angles = torch.randn(5, 5, 5, 8).to(dtypes[0]), torch.randn(5, 4, dtype=torch.float64)
    pairs = torch.arange(8).view(2, 4).T if mode == "rotated_half" else torch.arange(8).view(4, 2)
    shape, table = [5 if at == axis else 1 for at in range(3)], torch.empty(5, 8, dtype=torch.float64)
    table[:, pairs] = angles[..., None]
    table = table if is_flat else table.view(*shape, 8)
    out = mindiesd.rotary_position_embedding(x, table.cos().to(dtypes[1]), table.sin().to(dtypes[1]), mode, axis == 2)
    turned = torch.view_as_complex(x.double()[..., pairs].contiguous()) * (1j * angles.view(*shape, 4)).exp()
    assert_close(out[..., pairs], torch.view_as_real(turned).to(x.dtype))


def test_rms_norm():
    norm, x = mindiesd.RMSNorm(24, eps=0.1), torch.randn(2, 3, 24).bfloat16()
    norm.load_state_dict({"weight": torch.randn(24)})
    expected = x.double() * (x.double().square().mean(2, keepdim=True) + 0.1).rsqrt() * norm.weight
    assert_close(norm(x), expected.bfloat16())
    assert_close(out := norm(x, if_fused=False), expected.float())
    assert_close(*(torch.autograd.grad(each.sum(), norm.weight) for each in (out, expected)))


def layer_norm(x, **options):
    """A module with random parameters, and its float64 result."""
    norm = nn.LayerNorm(x.shape[-1], eps=0.1, **options).requires_grad_(False)
    for parameter in norm.parameters():
        parameter.normal_()
    weight, bias = (None if part is None else part.double() for part in (norm.weight, norm.bias))
    return norm, nn.functional.layer_norm(x.double(), x.shape[-1:], weight, bias, 0.1)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_layer_norms(fused, options):
    x = torch.randn(3, 3, 24)
    norm, normed = layer_norm(x, **options)
    assert_close(mindiesd.fast_layernorm(norm, x, 1, fused), normed.float(), **CLOSE)
    for shapes in itertools.product([(3, 24), (3, 1, 24), (3, 3, 24)], repeat=2):
        scale, shift = map(torch.randn, shapes)
        expected = normed * (1 + scale.view(3, -1, 24)) + shift.view(3, -1, 24)
        assert_close(mindiesd.layernorm_scale_shift(norm, x, scale, shift, fused), expected.float(), **CLOSE)


@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_layer_norms_take_mixed_dtypes(dtype, other):
    x, scale, shift = torch.randn(2, 3, 24, dtype=dtype), torch.randn(2, 1, 24, dtype=other), torch.randn(2, 1, 24)
    norm, normed = layer_norm(x, dtype=other)
    assert_close(mindiesd.fast_layernorm(norm, x), normed.to(dtype))
    assert_close(
        mindiesd.layernorm_scale_shift(norm, x, scale, shift), (normed * (1 + scale.double()) + shift).to(dtype)
    )


@pytest.mark.slow
def test_a_block_compiles_to_one_graph():
    norm, rms = nn.LayerNorm(16), mindiesd.RMSNorm(8)

    @torch.no_grad()
    def block(x, angles):
        x = mindiesd.layernorm_scale_shift(norm, mindiesd.fast_layernorm(norm, x), x[:, 0], x).unflatten(2, (2, 8))
        q = mindiesd.rotary_position_embedding(rms(x), angles.cos(), angles.sin())
        x = mindiesd.attention_forward(q, q, x, opt_mode="manual", op_type="fused_attn_score", layout="BNSD")
        return mindiesd.sparse_attention(x, x, x, head_num=2, input_layout="BSND", sparse_type="ada_bsa")

    compiled = Compiled(block)
    for tokens in (150, 301):
        inputs = dict(x=torch.randn(3, tokens, 16), angles=torch.randn(tokens, 8))
        assert torch.equal(compiled.run(inputs)[0], block(**inputs))
    assert compiled.graphs == 1


X = torch.ones(1, 1, 8, 8)
ARGUMENTS = {
    "attention_forward": dict(query=X, key=X, value=X),
    "attention_forward_varlen": dict(q=X[0], k=X[0], v=X[0], cu_seqlens_q=[0, 1], cu_seqlens_k=[0, 1]),
    "sparse_attention": dict(q=X, k=X, v=X),
    "rotary_position_embedding": dict(x=X, cos=X, sin=X),
    "layernorm_scale_shift": dict(layernorm=nn.LayerNorm(8), x=X[0], scale=X[0], shift=X[0]),
    "fast_layernorm": dict(norm=nn.LayerNorm(8), x=X),
}
TILED = dict(sparse_type="rf_v2", latent_shape_q=[2, 2, 2])


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        ("attention_forward", dict(is_causal=True), "is_causal is not supported"),
        ("attention_forward", dict(opt_mode="best"), "opt_mode is 'best'"),
        ("attention_forward", dict(opt_mode="manual", op_type="new"), "op_type is 'new'"),
        ("attention_forward", dict(attn_mask=torch.tensor([[0, -torch.inf]])), "attn_mask has negative entries"),
        ("attention_forward", dict(query=X[0]), "must have 4 axes"),
        *(
            ("attention_forward_varlen", {name: 1}, f"{name} is not supported")
            for name in ("dropout_p", "window_size", "softcap", "alibi_slopes", "return_attn_probs", "block_table")
        ),
        ("attention_forward_varlen", dict(cu_seqlens_q=[1]), r"cu_seqlens_q is \[1\]"),
        ("attention_forward_varlen", dict(cu_seqlens_k=[0, 2, 1]), r"cu_seqlens_k is \[0, 2, 1\]"),
        ("attention_forward_varlen", dict(cu_seqlens_k=[0, 0, 1]), "cu_seqlens_k has 2 sequences"),
        ("attention_forward_varlen", dict(q=X), "have shapes"),
        ("sparse_attention", dict(sparse_type="rf_v3"), "sparse_type is 'rf_v3'"),
        ("sparse_attention", dict(video_spans=[]), "video_spans is not supported"),
        ("sparse_attention", dict(attn_mask=X), "attn_mask is not supported"),
        ("sparse_attention", dict(causal=True), "causal is not supported"),
        ("sparse_attention", dict(input_layout="TND"), "input_layout is 'TND'"),
        ("sparse_attention", dict(input_layout="BSND"), "head_num is 1, but q has 8 heads"),
        ("sparse_attention", dict(TILED, is_causal=True), "is_causal is not supported"),
        ("sparse_attention", dict(TILED, sparsity=80), "sparsity is 80"),
        ("sparse_attention", dict(TILED, txt_len=1), "txt_len 1"),
        ("sparse_attention", dict(TILED, latent_shape_k=[1, 2, 4]), "latent_shape_k is"),
        ("rotary_position_embedding", dict(rotated_mode="half"), "rotated_mode is 'half'"),
        ("rotary_position_embedding", dict(cos=X[0], sin=X[0]), "both 2 or both 4"),
        ("layernorm_scale_shift", dict(layernorm=nn.LayerNorm([8, 8], elementwise_affine=False)), r"norm's \[8, 8\]"),
        ("fast_layernorm", dict(norm=nn.RMSNorm(8)), "the norm is a RMSNorm"),
    ],
)
def test_refusals(layer, changes, message):
    with pytest.raises((RuntimeError, TypeError), match=f"{layer}: .*{message}"):
        getattr(mindiesd, layer)(**ARGUMENTS[layer] | changes)
