"""The backward passes of softmax attention and the indexer's loss, and autograd through the forwards."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from references.caches import E4M3
from references.expected import Near
from support.caches import quantised_flash, rms_norm, rotary, sparse_mla
from support.call import assert_same_bits, every_dtype, ints, noting, threads
from support.compiled import Compiled
from support.deepseek import sparse_flash
from support.diffusion import adaln, attention, block_sparse, layernorm
from support.forms import PAGED, named, over
from support.packing import randn
from support.process import in_new_process
from support.training import (
    attention_backward,
    block_sparse_backward,
    dense_kl_loss,
    sparse_flash_grad,
    sparse_kl_loss,
    sparse_mla_grad,
)

PADDED, PACKED = ("BSND", "BSND"), ("TND", "TND")
NO_COMPRESSED_SIDE = dict.fromkeys(["cmp_kv", "cmp_sparse_indices", "seqused_cmp_kv"])

VARIANTS = {
    "flash, own lists": partial(sparse_flash_grad, heads=6, key_heads=2, rope=5, value_size=40),
    "flash, one list": partial(sparse_flash_grad, heads=6, key_heads=3, lists=1, with_sinks=True),
    "flash, lse": partial(sparse_flash_grad, heads=6, key_heads=2, with_sinks=True, through_lse=True),
    "flash, values in keys": partial(sparse_flash_grad, shared_value=True, value_size=10, rope=16),
    "flash, the key twice": partial(sparse_flash_grad, shared_value=True, layout="TND"),
    "flash, two panels": partial(sparse_flash_grad, heads=70, merged=True, size=32, rope=4),
    "mla, packed": partial(sparse_mla_grad, layout="TND", spare=0, lists=("ori", "cmp")),
    "mla, every row": partial(sparse_mla_grad, lists=(), sinks=None, cmp_mask_mode=0, cmp_ratio=1),
    "mla, window alone": partial(sparse_mla_grad, **NO_COMPRESSED_SIDE),
    "mla, short lists": partial(sparse_mla_grad, top_k=3, cmp_topk_length=torch.arange(84).view(4, 21, 1) % 4),
    "blocks, grouped": partial(block_sparse_backward, heads=6, key_heads=2, layout="TND"),
    "blocks, lse": partial(block_sparse_backward, key_heads=2, density=0.3, through_lse=True),
    "blocks, large": partial(block_sparse_backward, lengths=[(420, 500)], block=(200, 150), heads=2),
    "blocks, single tokens": partial(block_sparse_backward, block=(1, 1), density=0.2),
    "dense, grouped": partial(attention_backward, [(140, 150)] * 2, heads=6, key_heads=2, is_causal=True, size=32),
    "loss, sinks": partial(sparse_kl_loss, with_sinks=True, layout="TND", sparse_mode=0),
    "loss, key heads": partial(sparse_kl_loss, heads=6, key_heads=2, index_heads=70, index_size=10),
    "dense loss, statistics": partial(dense_kl_loss, statistics=True, rope=6, heads=6, key_heads=2, layout="TND"),
    "dense loss, unmasked": partial(dense_kl_loss, lengths=[(70, 200)], sparse_mode=0, index_heads=17),
}


@over(VARIANTS)
@every_dtype
def test_variants(form, dtype):
    form(dtype=dtype).check()


def check_variants_on_pairs():
    for name, form in VARIANTS.items():
        with noting(name):
            call = form()
            call.check()
            call.but(**{key: call.tensors[key].float() for key in ("d_out", "dout") if key in call.tensors}).check()


@pytest.mark.slow
def test_bf16_products():
    in_new_process(check_variants_on_pairs, MIE_OPS_MAX_ISA="portable16")


@pytest.mark.parametrize("form", [sparse_flash_grad, sparse_kl_loss])
def test_a_repeated_index_counts_twice_and_holes_may_be_skipped(form):
    lists = ints(3, 3, -1, 0, 3, 7).expand(1, 7, 1, -1)
    for skip_holes in (None, False):
        form([(5, 20)], sparse_indices=lists, skip_holes=skip_holes).check()


def test_a_share_of_the_keys_gets_its_share_of_the_gradient():
    call = sparse_flash_grad([(5, 40)], dtype=torch.float32, sparse_mode=0, spare=0)
    whole, lists = call.run(), call.sparse_indices.where(call.sparse_indices < 40, -1)
    parts = [call.but(sparse_indices=lists.where(lists % 2 == half, -1), skip_holes=True).check() for half in (0, 1)]
    assert_close([first + second for first, second in zip(*parts, strict=True)], list(whole))


def test_rows_without_keys_are_not_read():
    call = sparse_flash_grad([(9, 4)])
    spoiled = call.poke("d_out", (0, slice(5)), torch.nan).poke("out", (0, slice(5)), torch.nan)
    assert_same_bits(spoiled.poke("softmax_sum", (0, 0, slice(5)), torch.nan).run(), call.run())
    call = block_sparse_backward([(16, 30)], heads=1, block_sparse_mask=ints([[[0, 0], [1, 0], [1, 1]]]).bool())
    spoiled = call.poke("d_out", (0, 0, slice(8)), torch.nan).poke("key", (0, 0, slice(24, None)), torch.nan)
    assert_same_bits(spoiled.run(), call.run())


@pytest.mark.parametrize("form", [sparse_flash_grad, block_sparse_backward, sparse_kl_loss, dense_kl_loss])
def test_a_nan_reaches_its_own_sequence_alone(form):
    call = form([(9, 30), (7, 20)], **{"density": 1} if form is block_sparse_backward else {"sparse_mode": 0})
    clean, spoiled = call.run(), call.poke("query", 0, torch.nan).run()
    assert all(x.isnan().any() for x in call.sequence(spoiled, 0)[:2])
    assert_same_bits(call.sequence(spoiled, 1), call.sequence(clean, 1))
    assert "loss" not in call.name or spoiled[3].isnan()


def test_the_gradient_needs_the_scale_unless_both_defaults_agree():
    sparse_mla_grad().but(softmax_scale=None).refused("softmax_scale is missing", "defaults to 1", "24 ** -0.5")
    call = sparse_mla_grad(cmp_ratio=1, size=1)
    assert_same_bits(call.but(softmax_scale=None, cmp_ratio=None).run(), call.check())


def test_none_for_a_scalar_is_its_default():
    for call in (sparse_flash_grad(), sparse_kl_loss(), dense_kl_loss()):
        assert_same_bits(call.but(layout=None, sparse_mode=None, pre_tokens=None, next_tokens=None).run(), call.run())


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        partial(sparse_flash_grad, [(150, 3000)], heads=64, size=16, top_k=2048, merged=True),
        partial(block_sparse_backward, [(1500, 1500)], heads=1, size=16, block=(200, 100)),
        partial(attention_backward, [(1500, 1500)], heads=1, size=16, masked=True),
        partial(dense_kl_loss, [(700, 3000)], heads=1, size=8, index_heads=1),
    ],
    ids=["lists", "blocks", "dense", "dense loss"],
)
def test_several_rounds_and_waves_give_the_same_bits(call):
    call = call(dtype=torch.float32)
    with threads(1):
        alone = call.check()
    with threads(5):
        assert_same_bits(call.run(), alone)


@pytest.mark.parametrize(
    ("call", "changes", "phrases"),
    [
        (sparse_flash_grad, lambda c: {"key": c.key.to(E4M3)}, ["key", "no gradient through quantised"]),
        (sparse_flash_grad, lambda c: {"softmax_sum": c.softmax_sum[:0]}, ["softmax_sum", "the forward's"]),
        (sparse_flash_grad, lambda _: {"layout": "PA_BSND"}, ["layout", "PA_BSND"]),
        (sparse_flash_grad, lambda c: {"sparse_indices": c.sparse_indices * 0 + 500}, ["sparse_indices", "500"]),
        (sparse_flash_grad, lambda c: {"d_lse": c.softmax_sum[:, :, 1:]}, ["d_lse", "the forward's"]),
        (sparse_flash_grad, lambda _: {"sinks": torch.zeros(5)}, ["sinks", "[5]"]),
        (attention_backward, lambda c: {"statistics": c.statistics[..., 0]}, ["statistics", "unrounded"]),
        (sparse_mla_grad, lambda _: {"layout_kv": "PA_BBND"}, ["layout_kv", "no gradient through paged"]),
        (sparse_kl_loss, lambda c: {"key_index": c.key_index.repeat(1, 1, 3, 1)}, ["key_index", "head count"]),
        (sparse_kl_loss, lambda _: {"actual_seq_klen": [1, 2, 3, 999]}, ["actual_seq_klen[3] is 999"]),
        (dense_kl_loss, lambda _: {"softmax_max": torch.zeros(4, 4, 21, 1)}, ["softmax_max", "softmax_sum"]),
    ],
)
def test_refusals(call, changes, phrases):
    call = call()
    call.but(**changes(call)).refused(*phrases)


FORWARDS = {
    "flash": partial(sparse_flash, rope=8, with_sinks=True, heads=6, key_heads=2, return_softmax_lse=False),
    "flash, a view of the key": partial(sparse_flash, layouts=PACKED, shared_value=True, value_size=9, with_sinks=True),
    "mla": partial(sparse_mla, layouts=PADDED, return_softmax_lse=False, softmax_scale=1.0, size=8),
    "blocks": partial(block_sparse, heads=4, key_heads=2),
    "blocks, dense": partial(block_sparse, layout="TND", block_sparse_mask=None, softmax_lse_flag=1),
    "attention": partial(attention, key_heads=2, masked=True, value_size=10),
    "layernorm": layernorm,
    "layernorm, two axes": partial(layernorm, normalized_shape=[13, 24], weight=None, bias=None),
    "adaln": adaln,
    "adaln, per token": partial(adaln, name="adaln_v2", per_token=True, epsilon=None),
    "adaln, one row": partial(adaln, scale=randn(24), shift=randn(1, 1, 24), weight=None, bias=None),
    "rms norm": rms_norm,
    **{f"rotary, {mode}": partial(rotary, rotary_mode=mode) for mode in ("half", "Interleave", "interleave-half")},
}


def gradients(out, call):
    inputs = {name: x for name, x in call.tensors.items() if x.requires_grad}
    grad = randn(*out.shape, dtype=torch.bfloat16).to(out.dtype)
    return dict(zip(inputs, torch.autograd.grad(out, list(inputs.values()), grad, materialize_grads=True), strict=True))


def exact_gradients(call, result=lambda outputs: outputs[0]):
    """Autograd through the forward's float64 reference."""
    wide = call.map(torch.Tensor.double, torch.is_floating_point).tracked()
    return gradients(result([x.value for x in wide.expected()]), wide)


@over(FORWARDS)
def test_autograd(form):
    call = form(dtype=torch.float32).without_nan().tracked()
    outputs = call.run()
    with torch.no_grad():
        # Autograd makes the `lse` of `attention` from its two terms, with PyTorch's logarithm.
        count = 1 if call.name == "attention" else None
        assert_same_bits(call.check(outputs)[:count], call.run()[:count])
    assert not any(x.requires_grad for x in outputs[1:] if x.numel() == 0 or "attention" not in call.name)
    assert_close(gradients(outputs[0], call), exact_gradients(call), rtol=2e-5, atol=2e-5, check_dtype=False)


@over(FORWARDS, quick=["rms norm"])
def test_autograd_when_compiled(form):
    call = form(dtype=torch.float32).without_nan().tracked()
    assert_close(gradients(Compiled(call.op)(call)[0], call), gradients(call.run()[0], call), rtol=0, atol=0)


@named(["flash", "mla", "blocks", "attention", "adaln"], quick=["flash"])
def test_one_training_graph_serves_every_length(name):
    compiled = Compiled(FORWARDS[name]().op)
    for lengths in ([(19, 45), (29, 70), (21, 50)], [(41, 130), (18, 37), (50, 141)]):
        call = FORWARDS[name](lengths).without_nan().tracked()
        assert_close(gradients(compiled(call)[0], call), gradients(call.run()[0], call), rtol=0, atol=0)
    assert compiled.graphs == 1


WITH_LSE = {
    "flash": partial(FORWARDS["flash"], return_softmax_lse=True),
    "flash, packed": partial(sparse_flash, layouts=PACKED, block=3, shared_value=True),
    "mla": partial(sparse_mla, layouts=PADDED, lists=("ori", "cmp")),
    "mla, packed": partial(sparse_mla, layouts=PACKED, lists=(), sinks=None),
    "blocks": FORWARDS["blocks"],
    "blocks, dense": FORWARDS["blocks, dense"],
    "attention": FORWARDS["attention"],
    "attention, unrounded": partial(attention, masked=True, unrounded=True),
}


def finite_lse(outputs):
    """Rows without keys count as 0."""
    statistics = outputs[1].unbind(-1) if outputs[1].shape[-1] == 2 and len(outputs) == 2 else outputs[1:]
    lse = statistics[0] + (statistics[1].log() if len(statistics) == 2 else 0)
    return lse.where(lse.isfinite(), 0)


def with_z_loss(outputs):
    return torch.cat([outputs[0].flatten(), finite_lse(outputs).square().flatten() / 8])


@over(WITH_LSE)
@pytest.mark.parametrize("result", [finite_lse, with_z_loss])
def test_gradients_pass_through_lse(form, result):
    call = form(dtype=torch.float32).without_nan().tracked()
    ours = gradients(result(call.run()), call)
    assert_close(ours, exact_gradients(call, result), rtol=2e-5, atol=2e-5, check_dtype=False)
    values, pull = torch.func.vjp(lambda x: result(call.but(**x).run()), {name: call.tensors[name] for name in ours})
    assert_close(pull(randn(*values.shape, dtype=torch.bfloat16).float())[0], ours, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flash", "mla", "blocks", "attention"])
def test_gradients_pass_through_lse_when_compiled(name):
    call = WITH_LSE[name]().without_nan().tracked()
    outputs = Compiled(call.op, dynamic=False)(call), call.run()
    assert_close(*(gradients(with_z_loss(each), call) for each in outputs), rtol=0, atol=0)


def test_parts_merged_by_lse_have_the_gradients_of_the_whole():
    """Some parts are empty, and one has the sinks."""
    call = sparse_flash([(9, 30)], torch.float32, spare=0, with_sinks=True, sparse_mode=0).tracked()
    lists = [call.sparse_indices.where(call.sparse_indices % 3 == part, -1) for part in range(3)]
    parts = [call.but(sparse_indices=x, sinks=None if at else call.sinks).run() for at, x in enumerate(lists)]
    outs, maxima, sums = map(torch.stack, zip(*parts, strict=True))
    merged = ((maxima + sums.log()).softmax(0)[:, :, 0, ..., None] * outs).sum(0)
    assert_close(gradients(merged, call), exact_gradients(call), rtol=2e-5, atol=2e-5, check_dtype=False)


@over(WITH_LSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_channel_that_all_keys_share_costs_the_gradients_nothing(form, dtype):
    call = form(dtype=dtype).without_nan()
    for name in {"key", "ori_kv", "cmp_kv"} & set(call.tensors):
        call = call.poke(name, (..., 3), call.tensors[name][..., 3] + 40)
    call = call.tracked()
    for (name, ours), exact in zip(gradients(call.run()[0], call).items(), exact_gradients(call).values(), strict=True):
        assert (ours - exact).norm() <= torch.finfo(dtype).eps / 2 * exact.norm(), name


def test_a_key_that_is_the_value_gets_a_gradient_rounded_once():
    call = sparse_flash().without_nan().tracked()
    out, *statistics = call.but(value=call.key).run()
    grad, lengths = randn(*out.shape, dtype=out.dtype), (call.actual_seq_lengths_query, call.actual_seq_lengths_kv)
    inputs = call.query, call.key, None, call.sparse_indices, grad, out, *statistics, call.scale_value, 1, None, None
    expected = torch.ops.mie_ops.npu_sparse_flash_attention_grad(*inputs, *lengths)[1]
    assert_same_bits(torch.autograd.grad(out, call.key, grad), expected)


def test_padding_that_holds_nan_reaches_no_sink():
    call = sparse_flash(with_sinks=True, dtype=torch.float32).tracked()
    out = call.run()[0]
    grad = randn(*out.shape).masked_fill(call.query.isnan(), torch.nan)
    assert torch.autograd.grad(out, call.sinks, grad)[0].isfinite().all()


@pytest.mark.parametrize("form", [layernorm, adaln, rms_norm])
def test_a_large_mean_costs_a_norms_gradients_nothing(form):
    call = form()
    name = next(iter(call.tensors))
    call = call.but(**{name: call.tensors[name] + 50}).tracked()
    for ours, exact in zip(gradients(call.run()[0], call).values(), exact_gradients(call).values(), strict=True):
        assert_close(ours.double(), exact, rtol=2**-8, atol=1e-5)


def norm_of(form, rows, epsilon):
    call = form([(len(rows), 0)], rows.dtype, heads=1)
    name, x = next(iter(call.tensors.items()))
    return call.but(**{name: rows.view(x.shape), "eps" if form is layernorm else "epsilon": epsilon}).tracked()


@pytest.mark.parametrize("form", [layernorm, adaln, rms_norm])
@pytest.mark.parametrize(("size", "epsilon"), [(1e20, 1e-5), (8e37, 1e-5), (1e-30, 1e-5), (1e-30, 0.0), (1e-40, 0.0)])
def test_a_norms_gradients_hold_at_any_magnitude(form, size, epsilon):
    call = norm_of(form, randn(3, 24) * size, epsilon)
    for ours, exact in zip(gradients(call.run()[0], call).values(), exact_gradients(call).values(), strict=True):
        if exact.float().isfinite().all():
            assert (ours - exact).norm() <= 1e-5 * exact.norm() + 1e-43


@pytest.mark.parametrize(("form", "value"), [(layernorm, 0), (layernorm, 7), (adaln, 7), (rms_norm, 0)])
def test_a_flat_row_without_an_epsilon_adds_no_gradient(form, value):
    call = norm_of(form, torch.full((2, 24), float(value)), 0.0)
    dx, *others = gradients(call.run()[0], call).items()
    assert not dx[1].any() and all(x.isfinite().all() for _, x in others)
    assert not any(x.any() for name, x in others if name in ("weight", "gamma"))


def test_a_norm_has_a_second_derivative():
    x, weight = randn(3, 8).requires_grad_(), randn(8).requires_grad_()

    def second(out):
        [first] = torch.autograd.grad(out.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (x, weight))

    assert_close(
        second(torch.ops.mie_ops.layernorm(x, [8], weight)[0]),
        second(F.layer_norm(x, [8], weight)),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("form", [sparse_kl_loss, dense_kl_loss])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_loss_trains_the_indexer_alone(form, is_compiled):
    call = form(dtype=torch.float32).tracked()
    *expected, loss = Compiled(call.op)(call) if is_compiled else call.run()
    assert not any(x.requires_grad for x in expected)
    (loss / 4).backward()
    assert_same_bits([x.grad for x in (call.query_index, call.key_index, call.weights)], [x / 4 for x in expected])
    assert call.query.grad is None or not call.query.grad.any()


@pytest.mark.parametrize("form", [partial(sparse_kl_loss, with_sinks=True), partial(dense_kl_loss, statistics=True)])
@pytest.mark.parametrize("lift", [0, 3, 100, 600])
def test_the_teacher_is_normalised_however_much_weight_lies_elsewhere(form, lift):
    call = form(dtype=torch.float32).without_nan()
    call = call.but(softmax_max=call.softmax_max + lift + randn(*call.softmax_max.shape))
    outputs = call.check()
    if "sinks" in call.tensors:
        assert_same_bits(call.but(sinks=None).run(), outputs)
    step = 1e-6 * outputs[2].double()
    more, less = (call.but(weights=call.weights + x).expected()[3].value for x in (step, -step))
    assert (more - less).item() == pytest.approx(2e6 * step.square().sum().item(), rel=1e-4)


@pytest.mark.parametrize("form", [sparse_kl_loss, dense_kl_loss])
@every_dtype
def test_the_loss_of_a_peaked_indexer_is_not_clipped(form, dtype):
    call = form(dtype=dtype)
    call.but(weights=call.weights * 100).check()
    # The teacher weighs two keys alike, and the indexer scores them 0 and 200.
    call = form([(1, 2)], dtype=dtype, spare=0, index_heads=1, index_size=1)
    indexer = {"query_index": [1], "key_index": [0, 200], "weights": [1]}
    call = call.but(**{name: torch.tensor(x, dtype=dtype).view_as(call.tensors[name]) for name, x in indexer.items()})
    call = call.map(torch.zeros_like, lambda x: x is call.query or x is call.softmax_max)
    assert call.check()[3].item() == pytest.approx(100 - math.log(2))


@pytest.mark.parametrize("form", [sparse_kl_loss, dense_kl_loss])
@pytest.mark.parametrize(("key", "query", "factor"), [(1e-4, 1e4, 2**-12), (1e-3, 1e-3, 2**16)], ids=["mean", "scaled"])
def test_a_factor_of_the_loss_comes_before_its_gradients_are_rounded(form, key, query, factor):
    """The gradients of the sum itself lie above or below the range of f16."""
    call = form([(200, 8)], dtype=torch.float16, spare=0, sparse_mode=0)
    call = call.but(key_index=call.key_index * key, query_index=call.query_index * query, weights=call.weights * 10)
    inputs = {name: call.tensors[name].requires_grad_() for name in ("query_index", "key_index", "weights")}

    def loss(inputs):
        return call.but(**inputs).run()[3][0] * factor

    ours = torch.autograd.grad(loss(inputs), list(inputs.values()))
    expected = [Near(x.value * factor, x.slack * factor, torch.float16) for x in call.expected()[:3]]
    for exact, gradient in zip(expected, ours, strict=True):
        exact.check(gradient)
    with pytest.raises(AssertionError):
        for exact, rounded in zip(expected, call.run(), strict=False):
            exact.check((rounded.float() * factor).half())
    assert_same_bits(torch.func.grad(loss)(inputs).values(), ours)
    call.but(unrounded=True).check()


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (partial(sparse_flash, layouts=PAGED), "paged"),
        (quantised_flash, "quantised"),
        (sparse_mla, "paged"),
        (partial(sparse_mla, layouts=PADDED, stored=E4M3), "quantised"),
        (partial(block_sparse, fp8=True), "quantised"),
    ],
)
def test_paged_and_quantised_calls_have_no_gradient(form, reason):
    call = form().tracked()
    with pytest.raises(RuntimeError, match=f"{call.name}: .*no gradient through {reason}"):
        call.run()[0].sum().backward()


@pytest.mark.parametrize(
    "form", [FORWARDS["flash"], FORWARDS["mla"], block_sparse, attention, sparse_kl_loss, dense_kl_loss]
)
def test_every_second_derivative_raises(form):
    call = form(dtype=torch.float32).without_nan().tracked()
    out = next(x for x in call.run() if x.requires_grad)
    inputs = [x for x in call.tensors.values() if x.requires_grad]
    firsts = [x for x in torch.autograd.grad(out.sum(), inputs, create_graph=True, allow_unused=True) if x is not None]
    assert len(firsts) >= 3
    for first in firsts:
        with pytest.raises(RuntimeError, match=f"{call.name}.*no gradient"):
            first.sum().backward(retain_graph=True)
