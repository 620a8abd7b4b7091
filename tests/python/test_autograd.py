"""What happens where there is no gradient. The gradients themselves are tested with their operators."""

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from support.call import assert_same_bits
from support.compiled import Compiled
from support.deepseek import indexer
from support.forms import MAIN_FORMS, PAGED, over
from support.hstu import hstu

DIFFERENTIABLE = ("lightning_indexer", "hstu_attention")
INTEGER_OUTPUTS = ("npu_lightning_indexer", "sparse_block_estimate")
without_gradient = over(
    {name: form for name, form in MAIN_FORMS.items() if name not in DIFFERENTIABLE + INTEGER_OUTPUTS}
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
    call = MAIN_FORMS["layernorm"]().tracked()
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


def test_the_hstu_mask_is_a_constant():
    call = hstu(masked=True)
    call = call.but(mask=call.mask.float()).tracked()
    call.run()[0].sum().backward()
    assert call.mask.grad is None and call.q.grad is not None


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


def test_activation_checkpointing():
    call = hstu(bias=True, counts=True).tracked()
    inputs, grad = [call.q, call.k, call.v, call.rab], hstu(backward=True).grad
    out = torch.utils.checkpoint.checkpoint(call.op, use_reentrant=False, **call.arguments)
    assert_same_bits(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(call.run()[0], inputs, grad))
