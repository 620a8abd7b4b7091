"""Index lists in which keys follow a -1."""

import pytest
import torch

from support.call import assert_same_bits, every_dtype, threads
from support.deepseek import sparse_flash, sparse_window
from support.forms import PAGED, over
from support.packing import JUNK, generator

LENGTHS = [(19, 19), (1, 1500), (13, 101)]
with_lists = over(
    {
        "sparse_flash": lambda **rest: sparse_flash(LENGTHS, layouts=PAGED, key_heads=2, with_sinks=True, **rest),
        "sparse_flash-blocks": lambda **rest: sparse_flash(LENGTHS, block=3, **rest),
        "sparse_window": lambda **rest: sparse_window(LENGTHS, cmp_ratio=1, **rest),
    }
)


def lists_of(call):
    [name] = [name for name in call.tensors if name.endswith("sparse_indices")]
    return name, call.tensors[name].masked_fill(call.tensors[name] == JUNK, -1)


def with_holes(call, longest):
    """The same entries in the same order, each after up to `longest` holes."""
    name, lists = lists_of(call)
    slots = (torch.randint(longest + 1, lists.shape[-1:], generator=generator(longest)) + 1).cumsum(0)
    spread = lists.new_full((*lists.shape[:-1], slots[-1] + longest + 1), -1)
    spread[..., slots] = lists
    return call.but(**{name: spread})


@with_lists
@every_dtype
@pytest.mark.parametrize("longest", [0, 2, 70])
def test_skipping_holes_gives_the_bits_of_a_list_without_them(form, dtype, longest):
    tidy = form(dtype=dtype)
    call = with_holes(tidy, longest).but(skip_holes=True)
    assert_same_bits(call.check(), tidy.run())
    with threads(7):
        assert_same_bits(call.run(), tidy.run())


@pytest.mark.parametrize(
    "change", [torch.Tensor.int, torch.Tensor.long, lambda x: x.repeat_interleave(2, -1)[..., ::2]]
)
def test_one_key_after_a_hole_of_any_length(change):
    call = sparse_flash([(100, 9)], spare=0, sparse_mode=0)
    lists = change((torch.eye(100, dtype=torch.int32) * 6 - 1)[None, :, None])
    out = call.but(sparse_indices=lists, skip_holes=True).run()[0]
    assert torch.equal(out, call.value[:, 5:6].expand_as(out))
    for row in range(1, 100):
        with pytest.warns(UserWarning, match=rf"\[0\]\[0\]\[0\]\[{row}\] is 5"):
            call.but(sparse_indices=lists[:, row : row + 1].expand_as(lists)).run()


@with_lists
def test_unset_ends_the_list_like_false_but_warns(form):
    call = with_holes(form(), 0)
    with pytest.warns(UserWarning, match=rf"^{call.name}: {lists_of(call)[0]}\[.*\[1\] is \d+, .*skip_holes"):
        unset = call.run()
    assert_same_bits(call.but(skip_holes=False).check(), unset)


@with_lists
@pytest.mark.parametrize("entry", [-2, 1500])
def test_what_follows_a_hole_is_checked_only_if_it_is_read(form, entry):
    name, lists = lists_of(call := form())
    call = call.but(**{name: torch.nn.functional.pad(lists, (0, 2), value=-1)}).poke(name, (..., -1), entry)
    call.check()
    call.but(skip_holes=True).refused(name, f"is {entry}")
