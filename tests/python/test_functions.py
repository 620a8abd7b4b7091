"""The plain functions against float64, in every layout."""

import doctest
import itertools

import pytest
import torch
from torch.testing import assert_close

import mie_ops

NAMES = ["lightning_indexer", "sparse_attention", "window_attention", "indexer_loss", "rms_norm", "rope", "write_cache"]
QUERIES, KEYS, PAGE = [5, 0, 2], [19, 3, 9], 4
LAYOUTS = [("padded", "padded"), ("packed", "packed"), ("padded", "paged"), ("packed", "paged")]
every_layout = pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
either_mask = pytest.mark.parametrize("causal", [True, False])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def draw(lengths, *shape):
    return [torch.randn(length, *shape) for length in lengths]


def lay_out(parts, layout, side="key"):
    """One tensor of all sequences, and the arguments that describe it."""
    lengths = torch.tensor([len(part) for part in parts])
    if layout == "packed":
        return torch.cat(parts), {f"{side}_offsets": torch.tensor([0, *lengths.cumsum(0)])}
    padded = torch.stack([torch.cat([part, part.new_zeros(20 - len(part), *part.shape[1:])]) for part in parts])
    if layout == "padded":
        return padded, {f"{side}_lengths": lengths}
    pages = padded.unflatten(1, (-1, PAGE)).flatten(0, 1).flip(0)
    return pages, {"key_lengths": lengths, "block_table": torch.arange(len(pages)).flip(0).view(len(parts), -1)}


def apart(result, layout):
    return result.split(QUERIES) if layout == "packed" else [x[:n] for x, n in zip(result, QUERIES, strict=True)]


def ends(queries, keys, causal):
    """How many keys each query sees."""
    return keys - queries + 1 + torch.arange(queries)[:, None] if causal else torch.full((queries, 1), keys)


def listed(indices, keys):
    return (indices[:, 0, :, None] == torch.arange(keys)).any(1)


def lists(keys, count):
    """Distinct entries, with a hole in front."""
    drawn = [torch.rand(queries, 1, n).argsort(-1)[..., :count] for queries, n in zip(QUERIES, keys, strict=True)]
    return [torch.nn.functional.pad(x, (1, count - x.shape[-1]), value=-1) for x in drawn]


def logits(query, key, seen):
    return (query.double() @ key[:, 0].double().T * query.shape[-1] ** -0.5).masked_fill(~seen[:, None], -torch.inf)


def index_scores(query, key, weights):
    return ((query.double() @ key[:, 0].double().T).relu() * weights[..., None]).sum(1)


def assert_attends(results, layout, queries, rows, seen, sinks):
    for out, lse, query, key, mask in zip(*(apart(x, layout) for x in results), queries, rows, seen, strict=True):
        scores = torch.cat([logits(query, key, mask), sinks.double().expand(len(query), -1)[..., None]], -1)
        assert_close(out, (scores.softmax(-1)[..., :-1] @ key[:, 0].double()).float())
        assert_close(lse, scores.logsumexp(-1).float())


@pytest.mark.parametrize("name", NAMES)
def test_docstring_example(name):
    [example] = doctest.DocTestFinder().find(getattr(mie_ops, name), globs=vars(mie_ops) | {"torch": torch})
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@every_layout
@either_mask
@pytest.mark.parametrize("ratio", [1, 3])
def test_lightning_indexer(layouts, causal, ratio):
    tokens = torch.tensor(KEYS)
    queries, weights, keys = draw(QUERIES, 4, 16), draw(QUERIES, 4), draw((tokens // ratio).tolist(), 1, 16)
    (query, batch), (key, stored) = lay_out(queries, layouts[0], "query"), lay_out(keys, layouts[1])
    call = dict(top_k=2, causal=causal, ratio=ratio, residual=tokens % ratio, **batch, **stored)
    indices, scores = mie_ops.lightning_indexer(query, key, lay_out(weights, layouts[0])[0], **call, return_scores=True)

    assert torch.equal(mie_ops.lightning_indexer(query, key, lay_out(weights, layouts[0])[0], **call), indices)
    for at in (0, 2):
        seen = torch.arange(len(keys[at])) < ends(QUERIES[at], KEYS[at], causal) // ratio
        best = index_scores(queries[at], keys[at], weights[at]).masked_fill(~seen, -torch.inf).topk(2).values
        assert_close(apart(scores, layouts[0])[at][:, 0], best.float())


@every_layout
@either_mask
def test_sparse_attention(layouts, causal):
    queries, keys, picks, sinks = draw(QUERIES, 4, 24), draw(KEYS, 1, 24), lists(KEYS, 6), torch.randn(4)
    (query, batch), (key, stored) = lay_out(queries, layouts[0], "query"), lay_out(keys, layouts[1])
    call = dict(indices=lay_out(picks, layouts[0])[0], causal=causal, sinks=sinks, **batch, **stored)
    results = mie_ops.sparse_attention(query, key, None, **call, return_lse=True)

    seen = [listed(x, n) & (torch.arange(n) < ends(len(x), n, causal)) for x, n in zip(picks, KEYS, strict=True)]
    assert_attends(results, layouts[0], queries, keys, seen, sinks)
    ropes = dict(query_rope=query[..., 16:], key_rope=key[..., 16:])
    assert_close(mie_ops.sparse_attention(query[..., :16], key[..., :16], key, **call, **ropes), results[0])


@every_layout
@pytest.mark.parametrize(("causal", "window"), [(True, 3), (True, None), (False, None)])
@pytest.mark.parametrize("has_lists", [False, True])
def test_window_attention(layouts, causal, window, has_lists):
    counts, sinks = [n // 4 for n in KEYS], torch.randn(4)
    queries, keys, rows, picks = draw(QUERIES, 4, 16), draw(KEYS, 1, 16), draw(counts, 1, 16), lists(counts, 2)
    (query, batch), (key, stored) = lay_out(queries, layouts[0], "query"), lay_out(keys, layouts[1])
    compressed, pages = lay_out(rows, layouts[1])
    results = mie_ops.window_attention(
        query, key, window, causal=causal, sinks=sinks, compressed=compressed, ratio=4, **batch, **stored,
        indices=lay_out(picks, layouts[0])[0] if has_lists else None, compressed_table=pages.get("block_table"),
        return_lse=True,
    )  # fmt: skip

    def seen(indices, n):
        end = ends(len(indices), n, causal)
        older = (torch.arange(n // 4) < end // 4) & (listed(indices, n // 4) | (not has_lists))
        return torch.cat([(torch.arange(n) < end) & (torch.arange(n) >= end - (window or n)), older], 1)

    every_row = [torch.cat(both) for both in zip(keys, rows, strict=True)]
    assert_attends(results, layouts[0], queries, every_row, list(map(seen, picks, KEYS)), sinks)


def test_window_attention_leaves_out_the_compressors_last_row():
    query, key, rows = torch.randn(1, 10, 2, 16), torch.randn(1, 10, 1, 16), torch.randn(1, 3, 1, 16)
    outs = [
        mie_ops.window_attention(query, key, None, causal=False, compressed=x, ratio=4) for x in (rows, rows[:, :2])
    ]
    assert torch.equal(*outs)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@either_mask
@pytest.mark.parametrize(("is_sparse", "has_lse"), list(itertools.product([True, False], repeat=2)))
def test_indexer_loss(layout, causal, is_sparse, has_lse):
    parts = [draw(QUERIES, 4, 16), draw(KEYS, 1, 16), draw(QUERIES, 2, 8), draw(KEYS, 1, 8), draw(QUERIES, 2)]
    picks, leaf, expected, lses = lists(KEYS, 7), parts[4][0].requires_grad_(), 0, []
    for query, key, *indexer, indices in zip(*parts, picks, strict=True):
        seen = (torch.arange(len(key)) < ends(len(query), len(key), causal)) & (
            listed(indices, len(key)) | (not is_sparse)
        )
        target = logits(query, key, seen).softmax(-1).mean(1)
        logs = index_scores(*indexer).masked_fill(~seen, -1e300).log_softmax(-1)
        expected += (torch.xlogy(target, target) - target * logs).sum()
        lses.append(logits(query, key, seen).logsumexp(-1).float())
    batch = lay_out(parts[0], layout, "query")[1] | lay_out(parts[1], layout)[1]
    *inputs, indices, lse = (lay_out(x, layout)[0] for x in (*parts, picks, lses))
    loss = mie_ops.indexer_loss(
        *inputs, indices if is_sparse else None, causal=causal, lse=lse if has_lse else None, **batch
    )

    assert_close(loss, expected.float())
    assert_close(*(torch.autograd.grad(x, leaf)[0] for x in (loss, expected)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_write_cache_is_its_stages(mode):
    x, weight, angles, cache = torch.randn(3, 2, 16), torch.randn(16), torch.randn(3, 16), torch.zeros(2, 4, 2, 16)
    chosen = {} if mode == "half" else {"mode": mode}
    mie_ops.write_cache(x, cache, torch.tensor([6, 0, 3]), weight=weight, cos=angles.cos(), sin=angles.sin(), **chosen)

    normalised = mie_ops.rms_norm(x, weight)
    assert_close(normalised, torch.nn.functional.rms_norm(x.double(), [16], weight.double(), 1e-6).float())
    assert_close(mie_ops.rms_norm(x) * weight, normalised)
    rows = mie_ops.rope(normalised, angles.cos()[:, None], angles.sin()[:, None], **chosen)
    assert torch.equal(cache.flatten(0, 1)[[6, 0, 3]], rows)


def test_write_cache_rounds_the_scales_that_must_be():
    x, cache = torch.randn(1, 1, 512), torch.zeros(1, 1, 1, 528, dtype=torch.uint8)
    mie_ops.write_cache(x, cache, torch.tensor([0]), cache_format="v41_fp8")
    out = mie_ops.window_attention(x[None], cache, 1, cache_format="v41_fp8")
    assert (out - x).norm() < 0.05 * x.norm()


OFFSETS = torch.tensor([0, 2, 4])


@pytest.mark.parametrize(
    ("shape", "batch", "words"),
    [
        ((4, 16), {}, "query has shape"),
        ((4, 1, 16), {"key_offsets": OFFSETS}, "needs query_offsets"),
        ((4, 1, 16), {"query_offsets": OFFSETS, "key_lengths": OFFSETS[1:]}, "needs key_offsets"),
        ((4, 1, 16), {"query_offsets": OFFSETS[1:], "key_offsets": OFFSETS[1:]}, "offsets from 0"),
        ((2, 2, 1, 16), {"query_offsets": OFFSETS}, "no query_offsets"),
        ((2, 2, 1, 16), {"block_table": OFFSETS[:2, None]}, "needs key_lengths"),
    ],
)
def test_a_batch_that_is_described_wrongly_is_refused(shape, batch, words):
    x = torch.ones(shape)
    with pytest.raises(RuntimeError, match=f"lightning_indexer: .*{words}"):
        mie_ops.lightning_indexer(x, x, x[..., 0], **batch)


@pytest.mark.parametrize("call", [dict(window=0), dict(window=2, causal=False), dict(window=2, ratio=4)])
def test_an_argument_that_would_have_no_effect_is_refused(call):
    x = torch.ones(1, 4, 1, 16)
    with pytest.raises(RuntimeError, match=r"window_attention: (window|ratio) is"):
        mie_ops.window_attention(x, x, **call)


def test_one_graph_serves_every_length():
    def step(x, cache, offsets, lengths, table):
        batch = dict(query_offsets=offsets, key_lengths=lengths, block_table=table)
        query = mie_ops.rope(mie_ops.rms_norm(x), x.cos(), x.sin())
        mie_ops.write_cache(query[:, :1], cache, torch.arange(len(x)))
        picks = mie_ops.lightning_indexer(query, cache, x[..., 0], 3, **batch)
        older = dict(compressed=cache, ratio=2, compressed_table=table)
        window = mie_ops.window_attention(query, cache, 4, **older, **batch)
        return window + mie_ops.sparse_attention(query, cache, None, picks, **batch)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [(5, "default"), (7, "fail_on_recompile")]:
        table = torch.arange(6).view(2, 3)
        inputs = [
            torch.randn(tokens, 4, 16),
            torch.randn(6, 8, 1, 16),
            torch.tensor([0, 2, tokens]),
            torch.tensor([9, 20]),
        ]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs, table), step(*inputs, table))
    with pytest.raises(RuntimeError, match="running totals"):
        compiled(*inputs[:2], torch.tensor([1, 2, 7]), inputs[3], table)
