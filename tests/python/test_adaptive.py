"""`adaptive_attention` against float64 attention over the blocks that it kept."""

import doctest

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mie_ops import adaptive_attention
from support.blocks import block_masks, seen_tokens
from support.compiled import Compiled

CLOSE = dict(rtol=2e-5, atol=2e-5)


def draw(queries=900, keys=900, batch=2, heads=2, key_heads=2, size=16, value_size=16, key_batch=None):
    torch.manual_seed(0)
    key, value = (torch.randn(key_batch or batch, keys, key_heads, n).transpose(1, 2) for n in (size, value_size))
    return torch.randn(batch, heads, queries, 2 * size)[..., ::2], key, value


def exact(query, key, value, seen=None, scale=None):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * (scale or query.shape[3] ** -0.5)
    if seen is None:
        return scores.softmax(3) @ value
    return (scores.masked_fill(~seen, -1e300).softmax(3) * seen) @ value


def run(query, key, value, threshold=0.3, real=None, **options):
    """The output, and the keys that each query saw."""
    with block_masks() as masks:
        mask = None if real is None else real[:, None, None]
        out = adaptive_attention(query, key, value, threshold, attn_mask=mask, **options)
    real = torch.ones(len(query), key.shape[2], dtype=torch.bool) if real is None else real
    return out, seen_tokens(*masks, query.shape[2], real)


LENGTHS = st.sampled_from([0, 1, 7, 127, 128, 129, 300, 641])
SIZES = st.sampled_from([1, 8, 17, 40])


@given(LENGTHS, LENGTHS, st.sampled_from([(1, 1), (4, 2), (3, 1)]), SIZES, SIZES, st.booleans(), st.booleans())
def test_any_shape(queries, keys, heads, size, value_size, is_shared, is_padded):
    qkv = draw(queries, keys, 2, *heads, size, value_size, 1 if is_shared else 2)
    real = torch.rand(2, keys) < torch.tensor([[0.9], [0.4]]) if is_padded else None
    out, seen = run(*qkv, real=real, protect=slice(keys // 2, keys // 2 + 1))
    assert out.is_contiguous()
    assert_close(out, exact(*qkv, seen).float(), **CLOSE)
    mask = None if real is None else real[:, None, None]
    assert_close(adaptive_attention(*qkv, 1, attn_mask=mask), exact(*qkv, mask).float(), **CLOSE)


def test_the_default_drops_what_does_not_matter():
    torch.manual_seed(0)
    x, value = (2 * torch.randn(1, 2, 8, 64)).repeat_interleave(128, 2), torch.randn(1, 2, 1024, 64)
    with block_masks() as masks:
        assert_close(adaptive_attention(x, x, value), exact(x, x, value).float(), atol=1e-3, rtol=0)
    assert masks[0][:, :, 1:-1].sum(3).eq(3).all()


def test_a_scale_and_a_sparsity():
    qkv = draw(130, 2560, batch=1)
    out, seen = run(*qkv, 1, scale=0.4, sparsity=0.8)
    assert_close(out, exact(*qkv, seen, 0.4).float(), **CLOSE)
    assert 0.29 < seen.float().mean() < 0.33  # 4 blocks of 20, the first and the last


@pytest.mark.parametrize(
    "dtypes",
    [[torch.bfloat16] * 3, [torch.float16] * 3, [torch.float64] * 3, [torch.float32, torch.float32, torch.bfloat16]],
    ids=str,
)
def test_dtypes(dtypes):
    qkv = [x.to(dtype) for x, dtype in zip(draw(), dtypes, strict=True)]
    out, seen = run(*qkv)
    close = dict(rtol=max(torch.finfo(dtypes[0]).eps, 2e-5), atol=max(torch.finfo(dtypes[0]).eps / 8, 2e-5))
    assert_close(out, exact(*qkv, seen).to(dtypes[0]), **close)
    assert_close(adaptive_attention(*qkv, 1), exact(*qkv).to(dtypes[0]), **close)


FLAGS = (torch.arange(900) >= 383) & (torch.arange(900) < 385)


@pytest.mark.parametrize(
    "protect", [slice(383, 385), [384, -517], range(383, 385), torch.tensor([383, 384]).int(), FLAGS, FLAGS.tolist()]
)
def test_protected_tokens_see_and_are_seen_by_all(protect):
    qkv = draw()
    (out, seen), (_, plain) = run(*qkv, protect=protect), run(*qkv, protect=[])
    blocks = torch.isin(torch.arange(900) // 128, torch.tensor([2, 3]))
    assert torch.equal(seen, plain | blocks | blocks[:, None]) and not plain[..., FLAGS].all() and not seen.all()
    assert_close(out, exact(*qkv, seen).float(), **CLOSE)


def test_each_sequence_has_its_own_padding_and_protection():
    query, key, value = draw(batch=3)
    at = torch.arange(900)
    real, protect = torch.stack([at >= 200, at < 700, at < 0]), torch.stack([at == 520, at == 300, at == 1])
    holes = ~real[:, None, :, None]
    out, seen = run(query, *(x.masked_fill(holes, torch.nan) for x in (key, value)), real=real, protect=protect)
    assert_close(out, exact(query, key, value, seen).float(), **CLOSE)
    for item, token in enumerate((520, 300)):
        assert seen[item, :, :, token].all() and seen[item, :, token].eq(real[item]).all()
        assert not seen[item][..., real[item]].all()


def test_across_two_sequences_only_keys_are_protected():
    _, seen = run(*draw(600, 900), protect=[300])
    assert seen[..., 300].all() and not seen[:, :, 300].all()


def test_any_other_mask_drops_nothing():
    qkv = draw(500, 500)
    seen = torch.rand(500, 500) < 0.5
    for mask in (seen, torch.where(seen, 0, -torch.inf)):
        assert_close(adaptive_attention(*qkv, 0.1, attn_mask=mask), exact(*qkv, seen).float(), **CLOSE)


def test_gradients():
    qkv = draw(700, 700, heads=4, value_size=8)
    real = torch.arange(700) >= torch.tensor([[0], [50]])
    seen = run(*qkv, real=real, protect=[300])[1]
    qkv = [x.requires_grad_() for x in qkv]
    outputs = adaptive_attention(*qkv, 0.3, attn_mask=real[:, None, None], protect=[300]), exact(*qkv, seen)
    assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in outputs), **CLOSE)


@pytest.mark.slow
def test_one_graph_serves_every_length_and_padding():
    compiled = Compiled(lambda qkv, mask, protect: adaptive_attention(*qkv, 0.3, attn_mask=mask, protect=protect))
    for tokens in (700, 901):
        qkv, mask = [x.contiguous() for x in draw(tokens, tokens, heads=4)], torch.rand(2, 1, 1, tokens) < 0.9
        protect = torch.arange(tokens) == 300
        expected = adaptive_attention(*qkv, 0.3, attn_mask=mask, protect=protect)
        assert torch.equal(compiled.run(dict(qkv=qkv, mask=mask, protect=protect))[0], expected)
    assert compiled.graphs == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(threshold=90), "threshold is 90"),
        (dict(threshold=float("nan")), "threshold is nan"),
        (dict(threshold=torch.ones(9, 9)), "pass attn_mask by keyword"),
        (dict(sparsity=1), "sparsity is 1"),
        (dict(protect=4), r"protect is torch.int64 \[\]"),
        (dict(protect=[9]), "protect runs from 9 to 9, but there are 9 keys"),
        (dict(protect=torch.ones(9, dtype=torch.int64)), "flags must be bool"),
        (dict(protect=torch.ones(8, dtype=torch.bool)), r"protect is torch.bool \[8\]"),
        (dict(attn_mask=torch.ones(8, dtype=torch.bool)), r"attn_mask has shape \[8\]"),
        (dict(query=torch.ones(2, 9, 16)), r"query is torch.float32 \[2, 9, 16\]"),
        (dict(key=torch.ones(2, 2, 9, 16).int()), "key is torch.int32"),
        (dict(key=torch.ones(2, 2, 9, 8)), "key must have the head size of query"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((RuntimeError, TypeError), match=f"adaptive_attention: .*{message}"):
        adaptive_attention(**dict(zip(("query", "key", "value"), draw(9, 9), strict=True)) | changes)


def test_the_docstrings_example():
    names = {"torch": torch, "adaptive_attention": adaptive_attention}
    [example] = doctest.DocTestFinder().find(adaptive_attention, globs=names)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)
