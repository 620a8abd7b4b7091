"""Groups of few rows per key, and groups that span heads or tokens, on both sides of each change of kernel."""

import pytest
import torch

from support.call import assert_same_bits, every_dtype, noting, threads
from support.deepseek import indexer, sparse_flash, sparse_window, window
from support.diffusion import attention, laser
from support.hstu import hstu
from support.packing import randn

ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33]


def strided(x):
    """The same values, with none of them side by side."""
    return torch.stack([x, x], dim=-1)[..., 0]


@every_dtype
@pytest.mark.parametrize(("size", "rope"), [(64, 0), (96, 8), (128, 64), (512, 64), (520, 2)])
@pytest.mark.parametrize("shared_value", [False, True])
def test_sparse_flash(size, rope, shared_value, dtype):
    for heads in ROWS:
        with noting(f"{heads} heads"):
            options = {"rope": rope, "shared_value": shared_value, "with_sinks": heads % 2 == 0}
            sparse_flash([(1, 300), (2, 17)], dtype, heads, size=size, layouts=("TND", "PA_BSND"), **options).check()


@every_dtype
@pytest.mark.parametrize("form", [window, sparse_window, indexer], ids=lambda form: form.__name__)
@pytest.mark.parametrize("size", [128, 512])
def test_head_counts(form, size, dtype):
    for heads in ROWS:
        with noting(f"{heads} heads"):
            form([(1, 200), (3, 40)], dtype, heads, size=size).check()


@pytest.mark.parametrize("keys", [1023, 1024, 1025, 2100])
def test_a_window_longer_than_its_kept_scores(keys):
    window([(2, keys + 1)], heads=8, size=128, win_size=keys).check()


@every_dtype
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("queries", [1, 2, 5, 40])
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), (8, 2), (7, 1), (16, 1), (33, 1)])
def test_grouped_heads_share_their_keys(heads, key_heads, queries, masked, dtype):
    laser([(queries, 270)] * 2, dtype, heads, key_heads, 128, masked).check()


@every_dtype
@pytest.mark.parametrize("queries", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), (9, 1)])
def test_hstu(heads, key_heads, queries, dtype):
    hstu([(queries, 270), (1, 1), (queries, 15)], dtype, heads, key_heads, 64, bias=True, counts=True).check()


@every_dtype
@pytest.mark.parametrize("form", [sparse_flash, window, indexer, laser, hstu], ids=lambda form: form.__name__)
def test_rows_that_must_be_copied_give_the_same_bits(form, dtype):
    call = form([(1, 300)], dtype, heads=4, size=128)
    assert_same_bits(call.map(strided, torch.is_floating_point).run(), call.check())


@pytest.mark.parametrize("heads", [1, 4, 8])
def test_key_counts_around_tiles_chunks_and_segments(heads):
    for keys in [1, 2, 3, 4, 5, 47, 48, 49, 239, 240, 241, 255, 256, 257, 433]:
        with noting(f"{keys} keys"):
            laser([(1, keys)], torch.bfloat16, heads, 1, 512).check()
            laser([(1, keys)], torch.float32, heads, 1, 64).check()


@pytest.mark.parametrize("form", [laser, attention], ids=lambda form: form.__name__)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("queries", "heads", "key_heads"), [(1, 3, 3), (1, 6, 2), (17, 3, 3), (9, 6, 3)])
def test_a_large_batch_lists_its_heads_together(form, masked, queries, heads, key_heads):
    """It does so from 32 sequences for each thread."""
    call = form([(queries, 19)] * 33, torch.bfloat16, heads, key_heads, 40, masked=masked)
    with threads(1):
        outputs = call.check()
    with threads(2):
        assert_same_bits(call.run(), outputs)


def prompt(tokens, cached, heads, dtype):
    """Each token lists every key up to its own, in any order."""
    call = sparse_flash([(tokens, cached + tokens)], dtype, heads, size=64, spare=0, rope=16, with_sinks=True)
    keys = torch.arange(cached + tokens)
    is_later = keys > cached + torch.arange(tokens)[:, None]
    order = randn(*is_later.shape).masked_fill(is_later, torch.inf).argsort()
    return call.but(sparse_indices=order.masked_fill(is_later, -1)[None, :, None].int())


@every_dtype
@pytest.mark.parametrize("heads", [1, 3, 8, 32, 64, 65])
@pytest.mark.parametrize(("tokens", "cached"), [(7, 0), (9, 100), (70, 0), (130, 200)])
def test_a_prompt_whose_tokens_share_their_keys(tokens, cached, heads, dtype):
    call = prompt(tokens, cached, heads, dtype)
    with threads(1):
        outputs = call.check()
    with threads(5):
        assert_same_bits(call.run(), outputs)


@pytest.mark.parametrize("pick", [0, 3, -1], ids=["a repeat", "another repeat", "a hole"])
def test_one_token_of_a_prompt_may_list_other_keys(pick):
    prompt(40, 0, 8, torch.float32).poke("sparse_indices", (0, 21, 0, 5), pick).check()


@pytest.mark.parametrize("name", ["key", "value"])
def test_a_nan_does_not_reach_the_tokens_before_it(name):
    call = prompt(40, 0, 8, torch.float32)
    out = call.poke(name, (0, 20), torch.nan).run()[0]
    assert_same_bits(out[:, :20], call.check()[0][:, :20].contiguous())
    assert out[:, 20:].isnan().all()
