"""What happens where there is no gradient. The gradients themselves are tested with their operators."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from references.hstu import histories
from support.call import assert_same_bits
from support.compiled import Compiled
from support.deepseek import indexer
from support.forms import MAIN_FORMS, PAGED, ROW_PASSES, over
from support.hstu import hstu
from support.packing import randn

DIFFERENTIABLE = ("lightning_indexer", "hstu_attention")
INTEGER_OUTPUTS = ("npu_lightning_indexer", "sparse_block_estimate")
# test_training.py has most of the others. The main forms of the two sparse attentions are paged.
EXCLUDED = (
    *DIFFERENTIABLE,
    *INTEGER_OUTPUTS,
    *ROW_PASSES[1:],
    "attention",
    "block_sparse_attention",
    "linear",
    "experts",
)
without_gradient = over(
    {name: form for name, form in MAIN_FORMS.items() if name not in EXCLUDED and "loss" not in name}
)


@without_gradient
def test_a_backward_pass_raises_from_any_output_to_any_input(form):
    call = form()
    for name, tensor in call.tensors.items():
        if tensor.is_floating_point():
            outputs = call.but(**{name: tensor.detach().requires_grad_()}).run()
            assert_same_bits(outputs, call.run())
            for output in outputs:
                with pytest.raises(RuntimeError, match=f"{call.name}: .*no gradient"):
                    output.sum().backward(retain_graph=True)


@pytest.mark.slow
@without_gradient
def test_the_forward_compiles_and_only_the_backward_raises(form):
    call = form()
    outputs = Compiled(call.op, dynamic=False)(call.tracked())
    assert_same_bits(outputs, call.run())
    with pytest.raises(RuntimeError, match=f"{call.name}: .*no gradient"):
        outputs[0].sum().backward()


@pytest.mark.parametrize("name", INTEGER_OUTPUTS)
def test_integer_outputs_do_not_require_grad(name):
    assert not any(output.requires_grad for output in MAIN_FORMS[name]().tracked().run())


def test_a_backward_pass_that_does_not_reach_the_operator_works():
    call = MAIN_FORMS["la_preprocess"]().tracked()
    factor = torch.ones((), requires_grad=True)
    out = call.run()[0]
    assert torch.autograd.grad((out.float() * factor).sum(), factor)[0] == out.float().sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "adaln"])
def test_nothing_is_recorded_when_gradients_are_off(name, mode):
    call = MAIN_FORMS[name]().tracked()
    with mode():
        assert not any(output.requires_grad for output in call.run())


@pytest.mark.parametrize(
    ("options", "reason"), [({"layouts": PAGED}, "paged"), ({"return_value": False}, "return_value")]
)
def test_indexer_calls_without_a_gradient(options, reason):
    _, values = indexer(**options).tracked().run()
    with pytest.raises(RuntimeError, match=f"lightning_indexer: .*{reason}"):
        values.sum().backward()


def test_paged_indices_may_steer_a_compiled_training_step():
    def loss(**arguments):
        indices, _ = torch.ops.mie_ops.lightning_indexer(**arguments)
        return (arguments["weights"].nan_to_num() * (indices[..., 0] >= 0)).sum()

    call = indexer(layouts=PAGED).tracked()
    gradients = [torch.autograd.grad(x, call.weights) for x in (Compiled(loss)(call), loss(**call.arguments))]
    assert_same_bits(*gradients)


@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.slow), "torch.func"])
@pytest.mark.parametrize("leading", [(4, 4), (1, 4), (4, 1), (1, 1)], ids=str)
@pytest.mark.parametrize(
    "rules", [{"scale": 0.0}, {"counts": True, "bias": True}, {"causal": True, "max_attn_len": 5}], ids=str
)
def test_a_floating_hstu_mask_gets_its_gradient(rules, leading, how):
    call = hstu(dtype=torch.float32, key_heads=2, mask=randn(*leading, 21, 103).relu(), **rules)
    grad, exact = randn(44, 4, 24), call.mask.double().requires_grad_()
    for history in histories(SimpleNamespace(**call.but(mask=exact).with_defaults())):
        history.out.backward(grad[history.span].double())

    if how == "torch.func":
        [ours] = torch.func.vjp(lambda mask: call.but(mask=mask).run()[0], call.mask)[1](grad)
    else:
        call.mask.requires_grad_()
        [ours] = torch.autograd.grad(Compiled(call.op)(call) if how == "compiled" else call.run(), call.mask, grad)
    torch.testing.assert_close(ours, exact.grad.float())


def test_a_second_derivative_through_the_mask_raises():
    call = hstu(mask=torch.ones(1, 1, 21, 103)).without_nan().tracked()
    [gradient] = torch.autograd.grad(call.run()[0].sum(), call.mask, create_graph=True)
    with pytest.raises(RuntimeError, match=r"hstu_mask_backward: .* has no gradient"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_raises(name):
    call = MAIN_FORMS[name]().tracked()
    query = next(iter(call.tensors.values()))
    out = call.run()[-1]
    (gradient,) = torch.autograd.grad(out, query, torch.ones_like(out), create_graph=True)
    with pytest.raises(RuntimeError, match="no gradient"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_input_changed_after_the_forward_is_noticed(name):
    call = MAIN_FORMS[name]().tracked()
    out = call.run()[-1]
    next(x for x in call.tensors.values() if not x.is_floating_point()).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "adaln"])
def test_forward_mode_raises(name):
    call = MAIN_FORMS[name]()
    argument, tensor = next(iter(call.tensors.items()))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"{name}: .*jvp"):
        call.but(**{argument: forward_ad.make_dual(tensor, torch.ones_like(tensor))}).run()


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "adaln"])
def test_forward_mode_raises_under_no_grad_and_in_torch_func(name):
    call = MAIN_FORMS[name]()
    argument, tensor = next(iter(call.tensors.items()))
    with torch.no_grad(), pytest.raises(NotImplementedError, match=f"{name}: .*jvp"):
        torch.func.jvp(lambda x: call.but(**{argument: x}).run()[-1], (tensor,), (tensor,))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_torch_func_gives_autograds_gradients(name):
    call = hstu(bias=True) if name == "hstu_attention" else indexer()
    inputs = {key: x for key, x in call.tensors.items() if x.is_floating_point()}

    def run(inputs):
        return call.but(**inputs).run()[-1].nan_to_num(neginf=0.0)

    tracked = {key: x.detach().requires_grad_() for key, x in inputs.items()}
    grad = torch.randn_like(run(inputs))
    expected = torch.autograd.grad(run(tracked), list(tracked.values()), grad)
    assert_same_bits(tuple(torch.func.vjp(run, inputs)[1](grad)[0].values()), expected)
    assert_same_bits(tuple(torch.func.grad(lambda x: (run(x) * grad).sum())(inputs).values()), expected)


def test_torch_func_records_every_level():
    call = hstu()

    def loss(q):
        return call.but(q=q).run()[0].float().sum()

    expected = torch.func.grad(loss)(call.q)
    assert_same_bits((torch.func.grad(lambda q: torch.func.grad_and_value(loss)(q)[1])(call.q),), (expected,))
    with pytest.raises(RuntimeError, match=r"hstu_attention_backward: .*no gradient"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).float().sum())(call.q)


def test_torch_func_raises_where_there_is_no_gradient():
    with pytest.raises(RuntimeError, match=r"la: .*no gradient"):
        torch.func.grad(lambda x: torch.ops.mie_ops.la(x, x, x)[1].sum())(torch.randn(1, 2, 3, 4))


@pytest.mark.parametrize("op", [torch.ops.mie_ops.layernorm, torch.ops.mie_ops.layernorm.default], ids=str)
def test_calls_that_record_nothing_skip_the_python_kernel(op):
    def runs_kernel(mode, requires_grad):
        called, x = [], torch.ones(2, 4, requires_grad=requires_grad)
        with mode():
            sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
            op(x, [4])
            sys.setprofile(None)
        return "kernel" in called

    assert runs_kernel(torch.enable_grad, True)
    assert not runs_kernel(torch.no_grad, True) and not runs_kernel(torch.enable_grad, False)


def test_a_refused_call_that_skipped_autograd_leaves_it_on():
    x = torch.ones(2, 4, requires_grad=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="layernorm"):
        torch.ops.mie_ops.layernorm(x, [5])
    assert (2 * x).requires_grad


def test_gradients_reach_inputs_that_a_mode_or_an_outer_transform_tracks():
    call = hstu()
    tracked = call.q.detach().requires_grad_()

    class Tracking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **{key: tracked if x is call.q else x for key, x in (kwargs or {}).items()})

    with Tracking():
        [out] = call.run()
    expected = torch.autograd.grad(out.sum(), tracked)

    def inner_gradient(q):
        return torch.func.grad(lambda factor: call.but(q=q * 1).run()[0].sum() * factor)(torch.ones((), dtype=q.dtype))

    assert_same_bits((torch.func.grad(inner_gradient)(call.q),), expected)


def test_activation_checkpointing():
    call = hstu(bias=True, counts=True).tracked()
    inputs, grad = [call.q, call.k, call.v, call.rab], hstu(backward=True).grad
    out = torch.utils.checkpoint.checkpoint(call.op, use_reentrant=False, **call.arguments)
    assert_same_bits(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(call.run()[0], inputs, grad))
