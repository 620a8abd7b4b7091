"""Input that is valid but likely a mistake keeps its meaning and warns. pyproject.toml makes any other warning fail."""

import warnings

import pytest
import torch

from support.call import assert_same_bits, ints
from support.compiled import Compiled
from support.deepseek import indexer, indexer_grad, sparse_flash, sparse_window, window
from support.diffusion import block_sparse, rain
from support.forms import PAGED, over
from support.hstu import hstu

DECODING = [(1, 9)] * 4
PACKED = {
    "npu_lightning_indexer": lambda lengths: indexer(lengths, spare=0, layouts=PAGED, name="npu_lightning_indexer"),
    "lightning_indexer": lambda lengths: indexer(lengths, spare=0, layouts=("TND", "TND")),
    "lightning_indexer_grad": lambda lengths: indexer_grad(lengths, spare=0, layout="TND"),
    "npu_sparse_flash_attention": lambda lengths: sparse_flash(lengths, spare=0, layouts=("TND", "TND")),
    "sliding_window_attention": lambda lengths: window(lengths, spare=0),
    "sparse_window_attention": lambda lengths: sparse_window(lengths, spare=0),
    "hstu_attention": lambda lengths: hstu(lengths, spare=0),
    "hstu_attention_backward": lambda lengths: hstu(lengths, spare=0, backward=True),
}


def totals_as_lengths(call):
    """For each argument that holds running totals: its name, and the call with lengths there."""
    layouts = [value for name, value in call.arguments.items() if "layout" in name] * 2
    for name, totals in call.tensors.items():
        if (
            "seq_offset" in name
            or "cu_seqlens" in name
            or ("actual_seq" in name and layouts["query" not in name] == "TND")
        ):
            yield name, call.but(**{name: totals.diff(prepend=ints(0))})


@over(PACKED)
def test_lengths_given_for_running_totals(form):
    mistakes = list(totals_as_lengths(form(DECODING)))
    assert mistakes
    for name, call in mistakes:
        if "sparse_indices" in call.tensors and "query" not in name:
            # The lists now reach past their keys, and the error carries the warning.
            call.refused("sparse_indices", f"{name} ends at 9", "cumulative sum")
            continue
        with pytest.warns(UserWarning, match=rf"^{call.name}: {name} ends at \d .*cumulative sum"):
            call.check()


@over(PACKED)
def test_lengths_that_cannot_be_totals_get_the_same_advice(form):
    for name, call in totals_as_lengths(form([(5, 9), (2, 8)])):
        call.refused(name, "decrease", "cumulative sum")


def test_totals_given_for_lengths_are_told_apart():
    call = block_sparse(layout="TND")
    call.but(actual_seq_lengths=[19, 20, 29, 42]).refused("actual_seq_lengths sums to 110", "not running totals")


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
@pytest.mark.parametrize(("build", "name"), [(block_sparse, "block_shape"), (rain, "blockshape")])
def test_a_mask_made_for_smaller_blocks(build, name, layout):
    call = build([(64, 64), (64, 64)], layout=layout, block=(16, 16), spare=0).but(**{name: [32, 32]})
    if build is rain:  # An entry past the last block would be an error.
        call = call.but(select_idx=call.select_idx * 0, select_num_idx=call.select_num_idx.clamp(max=1))
    with pytest.warns(UserWarning, match=rf"^{call.name}: .* {name} \[32, 32\]"):
        call.run()


def compressed_cache(unused_entry):
    """640 tokens at ratio 4 fill 10 pages of a table that has room for 40. The length is in tokens."""
    call = indexer([(1, 160)], layouts=("BSND", "PA_BSND"), cmp_ratio=4).without_nan()
    table = torch.nn.functional.pad(call.block_table[:, :10], (0, 30), value=unused_entry)
    return call.but(block_table=table, actual_seq_lengths_key=ints(640))


def test_tokens_given_for_compressed_rows():
    advice = "actual_seq_lengths_key counts stored rows"
    with pytest.warns(UserWarning, match=rf"actual_seq_lengths_key\[0\] is 640.*{advice}.*cmp_ratio, 4"):
        compressed_cache(0).check()
    compressed_cache(0).but(actual_seq_lengths_key=ints(160)).check()
    compressed_cache(-1).refused("block_table[0][10] is -1", advice)
    for build in (indexer, indexer_grad):
        build([(1, 160)], cmp_ratio=4).but(actual_seq_lengths_key=ints(640)).refused("is 640", advice)


def suspect():
    return PACKED["npu_sparse_flash_attention"](DECODING).but(actual_seq_lengths_query=ints(1, 1, 1, 1))


def test_each_suspect_argument_gets_one_line():
    call = suspect().poke("sparse_indices", (..., slice(2)), ints(-1, 0))
    with pytest.warns(UserWarning) as caught:
        call.run()
    [lines] = [str(warning.message).splitlines() for warning in caught]
    assert [line.split()[1] for line in lines] == ["actual_seq_lengths_query", "sparse_indices[0][0][1]"]


@pytest.mark.parametrize("mode", ["eager", "inference", "recording", "compiled"])
def test_every_such_call_warns_and_the_next_tidy_one_does_not(mode):
    call, tidy = (x.tracked() if mode == "recording" else x for x in (suspect(), PACKED[suspect().name](DECODING)))
    run = Compiled(call.op) if mode == "compiled" else type(call).run
    with torch.inference_mode(mode == "inference"):
        for _ in range(3):
            with pytest.warns(UserWarning, match="running totals") as caught:
                run(call)
            assert sum("running totals" in str(warning.message) for warning in caught) == 1
            run(tidy)


def test_filters_apply_and_nothing_goes_to_stderr(capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outputs = suspect().run()
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="running totals"):
            suspect().run()
    assert_same_bits(outputs[0][1:], torch.zeros_like(outputs[0][1:]))
    assert capfd.readouterr().err == ""
