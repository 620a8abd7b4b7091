"""`set_precision`, on `portable16`, which has bf16 products on every machine."""

from itertools import permutations

import pytest
import torch

import mie_ops
from references.expected import Near
from support.call import assert_same_bits, noting, threads
from support.diffusion import laser
from support.forms import FORMS
from support.process import in_new_process

SIZES = {"lengths": [(70, 300)], "heads": 40, "size": 32}
# The other block-sparse forms have blocks of 8 queries, and so few rows stay exact.
ROUNDING = {
    "la", "la-masked", "rain-padded", "ada_block_sparse_attention", "ada-causal", "npu_sparse_flash_attention",
    "sparse_flash-blocks", "sparse_window_attention", "sparse_window-all", "sparse_flash_mla", "attention",
    "attention-masked",
}  # fmt: skip


def with_pairs(function, *arguments):
    return in_new_process(function, *arguments, MIE_OPS_MAX_ISA="portable16")


def differ(first, second):
    return not all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


def forms_that_change(dtype):
    changed = set()
    for name, form in FORMS.items():
        call = form(dtype=dtype, **SIZES)
        with mie_ops.set_precision("fast"), noting(name):
            with threads(1):
                fast = call.run()
            with threads(3):
                assert_same_bits(call.run(), fast)
        changed |= {name} if differ(fast, call.run()) else set()
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_fast_is_repeatable_and_changes_only_softmax_attention_in_bf16(dtype):
    assert with_pairs(forms_that_change, dtype) == (ROUNDING if dtype == torch.bfloat16 else set())


def check_each_weight_is_rounded_once():
    for keys in (1, 2, 127, 128, 129, 301):
        call = laser([(50, keys)], size=32, masked=keys % 2 == 1)
        statistics, exact = call.expected()
        magnitude = call.but(value=call.value.abs()).expected()[1].value
        with mie_ops.set_precision("fast"), noting(f"{keys} keys"):
            outputs = call.run()
            statistics.check(outputs[0])
            Near(exact.value, exact.slack + 2**-8 * magnitude, torch.float32).check(outputs[1])


@pytest.mark.slow
def test_each_weight_is_rounded_once():
    with_pairs(check_each_weight_is_rounded_once)


def check_a_hidden_nan_stays_hidden():
    call = laser([(50, 200)], size=32, atten_mask=(torch.arange(200) == 130).expand(50, -1))
    with mie_ops.set_precision("fast"):
        out = call.poke("value", (0, 0, 130), torch.nan).run()[1]
    torch.testing.assert_close(out, call.run()[1], rtol=0, atol=2**-8 * call.value.abs().max().item())


@pytest.mark.slow
def test_a_hidden_nan_stays_hidden():
    with_pairs(check_a_hidden_nan_stays_hidden)


def check_the_setting_lasts_or_is_restored():
    call = laser([(50, 200)], size=32)
    exact = call.run()
    mie_ops.set_precision("FAST")
    fast = call.run()
    assert differ(fast, exact)
    with mie_ops.set_precision("exact"):
        assert_same_bits(call.run(), exact)
    assert_same_bits(call.run(), fast)

    # The blocks of several threads end in any order.
    for lasting, names in (("exact", ["fast", "exact", "fast"]), ("fast", ["exact", "exact", "fast"])):
        mie_ops.set_precision(lasting)
        for order in permutations(range(3)):
            live = {at: mie_ops.set_precision(name).__enter__() for at, name in enumerate(names)}
            for at in order:
                live.pop(at).__exit__(None, None, None)
                assert mie_ops.get_precision() == (names[max(live)] if live else lasting)
                assert_same_bits(call.run(), fast if mie_ops.get_precision() == "fast" else exact)


@pytest.mark.slow
def test_the_setting_lasts_or_is_restored():
    with_pairs(check_the_setting_lasts_or_is_restored)


@pytest.mark.parametrize("precision", ["high", "", None, 1])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(ValueError, match=f"precision is {precision!r}, but must be 'exact' or 'fast'"):
        mie_ops.set_precision(precision)
