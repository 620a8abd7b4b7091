"""The operators of MindIE-LLM's server."""

import importlib
import math
import sys

import pytest
import torch

import mie_ops
from support.call import assert_same_bits, every_dtype, ints, noting, threads
from support.compiled import Compiled
from support.mindie import as_int64, mla_process, top_k_top_p
from support.packing import randn
from support.process import in_new_process

every_mode = pytest.mark.parametrize("calibrated", [True, False], ids=["per-tensor", "per-token"])
both_operators = pytest.mark.parametrize("form", [mla_process, top_k_top_p])


@every_dtype
@every_mode
def test_projections_against_the_reference_in_either_order_of_weights(dtype, calibrated):
    tidy = mla_process(dtype=dtype, calibrated=calibrated).check()
    assert_same_bits(mla_process(dtype=dtype, calibrated=calibrated, nz=False).run(), tidy)


@pytest.mark.parametrize(
    "sizes",
    [
        dict(tokens=0),
        dict(tokens=1, hidden=1, rank=1, heads=1, size=1, nz=False),
        dict(tokens=7, hidden=289, rank=65, size=129, nz=False),
        dict(tokens=35, hidden=288, rank=32, size=128),
        pytest.param(dict(tokens=3, hidden=7168, rank=1536, heads=8, size=128), marks=pytest.mark.slow),
    ],
)
def test_projections_of_any_size(sizes):
    mla_process(**sizes).check()


@pytest.mark.parametrize("nz", [False, True])
def test_integer_sums_are_exact(nz):
    """The codes are the betas. The sums are far past 2^24, and the bias leaves only their last digits."""
    call = mla_process(2, torch.float32, hidden=8192, rank=32, nz=nz)
    codes, weight = -128 + torch.arange(8192) % 3, call.wdqkv.clamp(max=-120)
    sums = (weight[0].transpose(0, 1).flatten(1) if nz else weight).long() @ codes
    rest = torch.arange(len(sums)) % 7
    call = call.but(gamma0=0 * call.gamma0, beta0=codes.float(), wdqkv=weight, bias0=(rest - sums).int())
    call = call.but(quant_scale0=torch.ones(1), quant_offset0=0 * call.quant_offset0, descale0=torch.ones(len(sums)))
    ropes = call.but(cos=torch.ones(2, 64), sin=torch.zeros(2, 64), slotmapping=ints(0)).run()[3]
    assert sums.min() > 2**26 and ropes[0, 0, 0].tolist() == rest[512:576].tolist()


@every_mode
def test_a_token_has_the_same_bits_among_any_others_and_on_any_threads(calibrated):
    call = mla_process(39, hidden=512, calibrated=calibrated)
    with threads(1):
        whole = call.run()
    with threads(5):
        assert_same_bits(call.run(), whole)
        for count in (1, 2, 6):
            last = {name: call.tensors[name][-count:] for name in ("input", "cos", "sin", "slotmapping")}
            assert_same_bits(call.but(**last).run()[:2], [x[-count:] for x in whole[:2]])


def test_the_forms_in_which_the_server_passes_its_arguments():
    call = mla_process()
    repeated = {name: x.repeat(96 if name.endswith("0") else 64) for name, x in call.tensors.items() if "quant" in name}
    unread = {
        "ctkv_scale": torch.ones(1, dtype=torch.int8),
        "q_nope_scale": torch.ones(1),
        "cache_mode_opt": "krope_ctkv",
    }
    tables = {"cos": call.cos[:, None, None], "sin": call.sin[None, :, None]}
    served = call.but(**repeated, **unread, **tables, descale0=as_int64(call.descale0) + 2**46)
    assert_same_bits(served.run(), call.run())
    served.poke("quant_scale1", 9, 1.0).refused("quant_scale1[9] is 1, but must equal the first")


def test_the_per_token_mode_reads_no_calibration_and_keeps_zeros():
    call, given = mla_process(calibrated=False), mla_process()
    assert_same_bits(call.but(quant_scale0=given.quant_scale0, bias1=given.bias0).run(), call.run())
    zeros = call.but(input=0 * call.input, beta0=0 * call.beta0, beta1=0 * call.beta1)
    assert not any(x.any() for x in zeros.check()[:2])


@every_mode
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_token_that_is_not_finite_gives_nan_and_spoils_no_other(calibrated, value):
    call = mla_process(3, calibrated=calibrated, slotmapping=ints(0, 1, 2))
    expected = call.run()
    expected[0][1] = expected[1][1] = expected[2][0, 1] = expected[3][0, 1] = math.nan
    assert_same_bits(call.poke("input", (1, 7), value).run(), expected)


def in_nz_pages(dtype):
    return torch.zeros(2, 512 * dtype.itemsize // 32, 128, 32 // dtype.itemsize, dtype=dtype)


NZ_ROPES = torch.zeros(2, 4, 128, 16, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(slotmapping=ints(0, 1, 12)), "slotmapping[2] is 12, but must be -1 or below the 12 slots of kv_cache"),
        (dict(slotmapping=ints(*range(6))), "slotmapping has shape [6], but must have [5]"),
        (dict(bias0=ints(1, 2)), "bias0 has shape [2], but must have [640]"),
        (dict(quant_offset1=None), "quant_offset1 is missing, but quant_mode_opt per_tensor_quant_asymm needs it"),
        (dict(quant_scale0=torch.ones(2)), "quant_scale0 has shape [2], but must have [1], or [96]"),
        (dict(wdqkv=torch.ones(96, 640, dtype=torch.int8)), "must have [640, 96], or [1, 3, 640, 32] in NZ order"),
        (
            dict(descale1=randn(216, dtype=torch.bfloat16)),
            "descale1 has dtype bfloat16, but must have float32 or int64",
        ),
        (dict(cos=randn(5, 32)), "cos has shape [5, 32], but must have [5, 64]"),
        (dict(wuk=randn(3, 8, 256)), "wuk has a last size of 256, but it must be 512"),
        (dict(input=randn(5, 2**16 + 1)), "input has a hidden size of 65537"),
        (dict(kv_cache=randn(3, 4, 1, 512)), "kv_cache has dtype float32, but must match the bfloat16 of input"),
        (dict(quant_mode_opt="none"), "quant_mode_opt is 'none', but must be per_tensor_quant_asymm or"),
        (dict(cache_mode_opt="nzcache"), "kv_cache has shape [3, 4, 1, 512], but must have [3, 32, 1, 16]"),
        (
            dict(cache_mode_opt="nzcache", kv_cache=in_nz_pages(torch.bfloat16), kv_cache_rope=NZ_ROPES),
            "cache_mode_opt is nzcache, but the CPU needs krope_ctkv",
        ),
        (
            dict(cache_mode_opt="int8_nzcache", kv_cache=in_nz_pages(torch.int8), kv_cache_rope=NZ_ROPES),
            "ctkv_scale is missing",
        ),
    ],
)
def test_refused_projections_write_nothing(changes, message):
    mla_process().but(**changes).refused(message)


@every_dtype
@pytest.mark.parametrize("missing", [{}, {"p": None}, {"k": None}], ids=["both", "k", "p"])
def test_the_filter_against_the_reference(dtype, missing):
    for size, spread in ((0, 1), (1, 1), (15, 1), (16, 0), (17, 40), (300, 1e-3), (3000, 2)):
        with noting(size):
            top_k_top_p(12, size, dtype, spread, **missing).check()


def test_a_whole_vocabulary_in_ascending_order_and_with_many_ties():
    call = top_k_top_p(3, 129280)
    call.check()
    call.but(logits=call.logits.sort().values).check()


def kept(values, p=None, k=None):
    logits = torch.tensor([values])
    p, k = (None if limit is None else torch.tensor([limit]) for limit in (p, k))
    (out,) = top_k_top_p(logits=logits, p=p, k=k, out=torch.empty_like(logits)).check()
    return (out[0] != -math.inf).nonzero().flatten().tolist()


def test_ties_and_the_ends_of_each_range():
    assert kept([2.0, 1.0, 3.0, 2.0], k=2) == [0, 2, 3]
    assert kept([0.0, -0.0, 0.0, -0.0], p=0.5) == kept([0.0, -0.0, 0.0, -0.0], p=0.5, k=1) == [2, 3]
    assert kept([3.0, 1.0, 3.0, 2.0], p=0.0) == kept([3.0, 1.0, 3.0, 2.0], p=-1.0, k=3) == [2]
    assert kept([0.0, -1e4, 1.0], p=1.0) == kept([0.0, -1e4, 1.0], k=-1) == kept([0.0, -1e4, 1.0], k=2**32 + 1)
    assert kept([0.0, -1e4, 1.0], p=1.0) == [0, 1, 2]


def test_values_that_are_not_finite():
    assert kept([-math.inf] * 3, p=0.5) == kept([-math.inf] * 3, p=0.5, k=1) == []
    assert kept([-math.inf, 1.0, -math.inf, 5.0], p=0.9, k=3) == [3]
    for wild in (math.nan, math.inf):
        assert kept([1.0, wild, 3.0, 2.0], p=0.1) == [0, 1, 2, 3]
        assert kept([1.0, wild, 3.0, 2.0], p=0.1, k=2) == [1, 2]


def test_a_refused_filter_writes_nothing():
    call = top_k_top_p()
    call.but(p=None, k=None).refused("p and k are both missing")
    call.but(p=call.k, k=call.p).refused("p has dtype int32")
    call.but(k=call.k[:1]).refused("k has shape [1], but must have [6]")
    call.but(out=call.out.float()).refused("out has dtype float32")
    call.but(out=call.logits).refused("out overlaps logits")


def test_what_is_written_is_returned_by_keyword_and_by_position():
    for call, places in ((mla_process(), (1, 3)), (top_k_top_p(), (0,))):
        expected, (args, kwargs), op = call.run(), call.positional(), getattr(torch.ops.mie_ops, call.name)
        for result in (op(*args, **kwargs), op(**call.arguments)):
            assert_same_bits(call.results(result), expected)
            results = result if isinstance(result, tuple) else (result,)
            assert [id(results[at]) for at in places] == [id(x) for x in call.written.values()]


@both_operators
def test_one_graph_serves_every_batch(form):
    compiled = Compiled(form().op)
    for rows in (9, 22):
        call = form(rows)
        expected = call.run()
        assert_same_bits(call.results(compiled(call)), expected)
    assert compiled.graphs == 1


@both_operators
@pytest.mark.slow
def test_opcheck(form):
    call = form()
    torch.library.opcheck(call.op, *call.positional())


@pytest.mark.slow
def test_inductor_keeps_writes_whose_results_are_dropped():
    def step(projections, sampler):
        torch.ops.mie_ops.npu_mla_process(**projections)
        torch.ops.mie_ops.apply_top_k_top_p_custom(*sampler)

    first, second = mla_process(), top_k_top_p()
    expected = *first.run()[2:], *second.run()
    torch.compile(step, fullgraph=True)(first.arguments, second.positional()[0])
    assert_same_bits((first.kv_cache, first.kv_cache_rope, second.out), expected)


@both_operators
def test_a_backward_pass_raises(form):
    call = form()
    name, first = next(iter(call.tensors.items()))
    result = call.op(**call.but(**{name: first.requires_grad_()}).arguments)
    with pytest.raises(RuntimeError, match=f"{call.name}: .*no gradient"):
        result[0].sum().backward()


def test_the_servers_modules_are_this_package():
    mie_ops.compat.install()
    assert all(importlib.import_module(f"mie_ops_ascend{chip}") is mie_ops for chip in ("910b", "910_93"))


def install_beside_the_real_module(folder):
    sys.path.append(str(folder))
    with pytest.warns(UserWarning, match="mie_ops_ascend910b;"):
        mie_ops.compat.install()
    assert importlib.import_module("mie_ops_ascend910b").IS_THEIRS
    assert "mie_ops_ascend910_93" not in sys.modules


@pytest.mark.slow
def test_an_installed_module_is_left_alone(tmp_path):
    (tmp_path / "mie_ops_ascend910b.py").write_text("IS_THEIRS = True")
    in_new_process(install_beside_the_real_module, tmp_path)
