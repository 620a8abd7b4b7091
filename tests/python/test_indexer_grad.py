import pytest
import torch

import mie_ops
from support.call import Call, assert_same_bits, column, every_dtype, ints, threads
from support.deepseek import indexer, indexer_grad
from support.packing import randn

every_layout = pytest.mark.parametrize("layout", ["BSND", "TND"])


@every_layout
@every_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(5, 1), (6, 3), (4, 4)])
def test_against_autograd(layout, dtype, heads, key_heads):
    indexer_grad(dtype=dtype, heads=heads, key_heads=key_heads, layout=layout).check()


def test_the_derivative_of_relu_at_zero_is_zero():
    one = column([1], 4)
    picks = {"dy": torch.tensor([[[5.0, 7, 11]]]), "sparse_indices": ints(0, 1, 2).view(1, 1, 3)}
    outputs = Call("lightning_indexer_grad", query=one, key=column([0, 2, -1], 4), weights=3 * one, **picks).check()
    assert [output.flatten().tolist() for output in outputs] == [[42], [0, 21, 0], [14]]


@every_layout
def test_an_index_cannot_reach_the_next_sequence(layout):
    call = indexer_grad([(1, 4), (1, 4)], layout=layout, spare=0)
    for index in (4, 5):
        call.poke("sparse_indices", (0, ..., 2), index).refused("sparse_indices[0]", f"[2] is {index}", "4 keys")


def test_negative_indices_are_skipped_anywhere_and_repeats_count_twice():
    call = indexer_grad([(3, 10)], spare=0, top_k=6)
    indices = ints(-1, 3, -7, 3, 9, 3).expand(1, 3, 1, 6)
    call.but(sparse_indices=indices, dy=randn(1, 3, 1, 6).masked_fill(indices < 0, torch.nan).bfloat16()).check()


@every_layout
def test_the_key_head_axis_is_optional(layout):
    call = indexer_grad(layout=layout)
    assert_same_bits(call.but(dy=call.dy.squeeze(-2)).run(), call.run())
    assert_same_bits(call.but(dy=call.dy.squeeze(-2), sparse_indices=call.sparse_indices.squeeze(-2)).run(), call.run())


def test_the_gradient_of_the_weights_has_their_shape_and_dtype():
    call = indexer_grad()
    assert call.but(weights=call.weights.float()[..., None]).check()[2].shape == (4, 21, 4, 1)


def test_mode_and_ratio_make_no_difference():
    assert_same_bits(indexer_grad(sparse_mode=0, cmp_ratio=4).run(), indexer_grad().run())


def test_many_rounds_of_picks():
    """More picks than the kernel holds at once."""
    call = indexer_grad([(700, 600), (300, 90)], torch.float32, heads=16, size=8, top_k=512)
    with threads(3):
        outputs = call.check()
    with threads(1):
        assert_same_bits(call.run(), outputs)


@every_layout
@every_dtype
@pytest.mark.parametrize("ratio", [1, 4])
def test_the_scores_are_differentiable(layout, dtype, ratio):
    call = indexer(dtype=dtype, key_heads=2, layouts=(layout, layout), cmp_ratio=ratio)
    inputs = {name: call.tensors[name].clone().requires_grad_() for name in ("query", "key", "weights")}
    lengths = {name: call.tensors[name] for name in ("actual_seq_lengths_query", "actual_seq_lengths_key")}
    if layout == "TND":
        options = {"cmp_ratio": ratio, "cmp_residual": call.arguments.get("cmp_residual")}
        indices, values = mie_ops.npu_lightning_indexer(*inputs.values(), layout, *lengths.values(), 20, **options)
    else:
        indices, values = call.but(**inputs).run()
    call.check([indices, values])
    assert not indices.requires_grad

    dy = randn(*values.shape, dtype=dtype).masked_fill(indices < 0, torch.nan)
    gradients = torch.autograd.grad(values, list(inputs.values()), dy)
    Call("lightning_indexer_grad", **inputs, **lengths, dy=dy, sparse_indices=indices, layout=layout).check(gradients)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"layout": "PA_BSND"}, ["layout is PA_BSND"]),
        ({"sparse_mode": 2}, ["sparse_mode is 2"]),
        ({"pre_tokens": 0}, ["pre_tokens is 0"]),
        ({"next_tokens": 0}, ["next_tokens is 0"]),
        ({"cmp_ratio": 0}, ["cmp_ratio is 0"]),
        ({"dy": torch.zeros(4, 21, 4, 24).bfloat16()}, ["dy", "[4, 21, 4, 24]"]),
        ({"actual_seq_lengths_key": ints(19, 70, 4, 104)}, ["actual_seq_lengths_key[3] is 104"]),
    ],
)
def test_bad_arguments(changes, phrases):
    indexer_grad().but(**changes).refused(*phrases)
