"""Index lists in which keys follow a -1."""

from functools import partial

import pytest
import torch

from support.caches import quantised_flash, sparse_mla
from support.call import assert_same_bits, threads
from support.deepseek import sparse_flash, sparse_window
from support.forms import PAGED, over
from support.packing import generator
from support.training import sparse_flash_grad, sparse_kl_loss, sparse_mla_grad

LENGTHS = [(19, 19), (1, 1500), (13, 101)]
with_lists = over(
    {
        "sparse_flash": partial(sparse_flash, LENGTHS, layouts=PAGED, key_heads=2, with_sinks=True),
        "sparse_flash-blocks": partial(sparse_flash, LENGTHS, block=3),
        "sparse_flash-fp8": partial(quantised_flash, LENGTHS),
        "sparse_window": partial(sparse_window, LENGTHS, cmp_ratio=1),
        "sparse_mla": partial(sparse_mla, LENGTHS),
        "sparse_mla-window": partial(sparse_mla, LENGTHS, lists=("ori",)),
        "sparse_flash_grad": partial(sparse_flash_grad, LENGTHS, layout="TND"),
        "sparse_mla_grad": partial(sparse_mla_grad, LENGTHS),
        "sparse_kl_loss": partial(sparse_kl_loss, LENGTHS),
    }
)


def lists_of(call):
    [found] = [(name, x) for name, x in call.tensors.items() if name.endswith("sparse_indices")]
    return found


def with_holes(call, longest):
    """The same entries in the same order, after a hole and each after up to `longest` more."""
    name, lists = lists_of(call)
    slots = (torch.randint(longest + 1, lists.shape[-1:], generator=generator(longest)) + 1).cumsum(0)
    spread = lists.new_full((*lists.shape[:-1], slots[-1] + longest + 1), -1)
    spread[..., slots] = lists
    return call.but(**{name: spread})


@with_lists
@pytest.mark.parametrize(("longest", "dtype"), [(0, torch.bfloat16), (2, torch.float32), (70, torch.float16)], ids=str)
def test_a_list_gives_the_bits_of_one_without_its_holes(form, dtype, longest):
    tidy = form(dtype=dtype)
    call = with_holes(tidy, longest)
    outputs = call.check()
    # The last results of `sparse_flash_mla_grad` have an entry for each slot.
    assert_same_bits(outputs[:4], tidy.run()[:4])
    with threads(7):
        assert_same_bits(call.but(skip_holes=True).run(), outputs)


@pytest.mark.parametrize(
    "change", [torch.Tensor.int, torch.Tensor.long, lambda x: x.repeat_interleave(2, -1)[..., ::2]]
)
def test_one_key_after_a_hole_of_any_length(change):
    call = sparse_flash([(100, 9)], spare=0, sparse_mode=0)
    out = call.but(sparse_indices=change((torch.eye(100, dtype=torch.int32) * 6 - 1)[None, :, None])).run()[0]
    assert torch.equal(out, call.value[:, 5:6].expand_as(out))


@with_lists
def test_false_ends_a_list_at_its_first_hole(form):
    assert_same_bits(form(skip_holes=False).check(), form().run())
    name, lists = lists_of(call := with_holes(form(), 0))
    assert_same_bits(call.but(skip_holes=False).run(), call.but(**{name: torch.full_like(lists, -1)}).run())


@with_lists
@pytest.mark.parametrize("entry", [-2, -(2**31), 1500, 2**31 - 1])
def test_another_sentinel_is_refused_with_both_ways_out(form, entry):
    name, lists = lists_of(call := form())
    tidy = call.but(**{name: torch.nn.functional.pad(lists, (0, 2), value=-1)})
    call = tidy.poke(name, (..., -1), entry)
    call.refused(name, f"is {entry}", "indices.masked_fill((indices < 0) | (indices >= ", "skip_holes")
    assert_same_bits(call.but(skip_holes=False).run(), tidy.run())
