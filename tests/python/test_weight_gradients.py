"""The weight products under autograd, and in graphs."""

from itertools import product

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from references.weights import dequantise
from support.call import Call, assert_same_bits, every_dtype, noting
from support.compiled import Compiled
from support.forms import named
from support.packing import randn
from support.weights import FORMATS, experts, linear

either_way = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
either_rank = pytest.mark.parametrize("batched", [False, True], ids=["one", "batched"])


def tracking(call, *names):
    return call.but(**{name: call.tensors[name].detach().requires_grad_() for name in names})


def gradients(out, call, **options):
    inputs = [x for x in call.tensors.values() if x.requires_grad]
    return torch.autograd.grad(out, inputs, randn(*out.shape, dtype=out.dtype), **options)


def in_float64(call):
    matrix = dequantise(call.weight, call.scale)
    return torch.einsum("...k,...kn->...n", call.x.double(), matrix if call.transposed else matrix.mT) + call.bias


@either_way
@either_rank
@every_dtype
def test_the_gradients_of_linear(dtype, batched, transposed):
    for sizes in ({}, {"lengths": []}, {"size": 0}, {"width": 0}, {"heads": 0}):
        call = linear(dtype=dtype, batched=batched, transposed=transposed, **sizes)
        for x in (call.x, call.x[None], *([call.x[0] if batched else call.x[0, 0]] if not sizes else [])):
            tracked = call.but(x=x).tracked()
            with noting(f"x of {x.shape} and weight of {call.weight.shape}"):
                ours, exact = (gradients(out, tracked) for out in (*tracked.run(), in_float64(tracked).to(dtype)))
                assert_close(ours, exact)


def test_autocast_changes_no_gradient():
    call = linear(dtype=torch.float32, name=torch.float16).tracked()
    with torch.autocast("cpu"):
        ours = gradients(*call.run(), call)
    assert all(map(torch.equal, ours, gradients(*call.run(), call)))


@either_way
@pytest.mark.parametrize("name", FORMATS)
def test_a_frozen_quantised_weight_passes_gradients_on(name, transposed):
    call = tracking(linear(dtype=torch.float32, name=name, batched=True, transposed=transposed), "x", "bias")
    assert_close(gradients(*call.run(), call), gradients(in_float64(call).float(), call))


@either_way
@either_rank
@pytest.mark.parametrize("name", [None, "int4"])
def test_the_second_derivative_of_linear(name, batched, transposed):
    call = linear([(3, 0)], torch.float32, name=name, batched=batched, transposed=transposed)
    call = tracking(call, "x", "bias") if name else call.tracked()

    def second(out):
        first = gradients(out.sin(), call, create_graph=True)
        return gradients(sum(x.square().mean() for x in first), call)

    assert_close(second(*call.run()), second(in_float64(call).float()))


@pytest.mark.parametrize("name", [None, "mxfp4"])
def test_the_gradients_of_experts_are_its_backward_operators(name):
    call = tracking(experts(name=name, activation="swigluoai"), "x", "topk_weights")
    expected = Call("experts_backward", grad=randn(*call.x.shape, dtype=call.x.dtype), **call.arguments)
    with torch.no_grad():
        expected = expected.check()
    ours = gradients(*call.run(), call, create_graph=True)
    assert_same_bits(ours, expected)
    with pytest.raises(RuntimeError, match=r"experts_backward: .*no gradient"):
        ours[0].sum().backward()


@pytest.mark.parametrize(
    ("build", "name", "argument"),
    [
        *product([linear], ["e4m3"], ["weight", "scale"]),
        *product([experts], ["e4m3"], ["gate_up", "gate_up_scale", "down_scale"]),
        *product([experts], [None], ["gate_up", "down", "gate_up_bias", "down_bias"]),
    ],
)
def test_what_has_no_gradient_must_be_frozen(build, name, argument):
    call = build(name=name)
    [out] = tracking(call, "x", argument).run()
    assert_same_bits(out, call.run())
    with pytest.raises(RuntimeError, match=f"{call.name}: {argument} requires grad, .* freeze it"):
        out.sum().backward()


@pytest.mark.parametrize("name", FORMATS)
def test_fake_meta_and_real_outputs_agree(name):
    calls = [linear(name=name, batched=a, transposed=b) for a, b in product([False, True], repeat=2)]
    for call in (*calls, calls[0].but(x=calls[0].x[0, 0]), experts(name=name), experts(name=name, backward=True)):
        with FakeTensorMode() as mode:
            fake = call.map(mode.from_tensor).run()
        meta = call.map(lambda x: torch.empty_like(x, device="meta")).run()
        real, *others = ([(x.shape, x.dtype) for x in outputs] for outputs in (call.run(), fake, meta))
        assert others == [real, real]


@named(FORMATS, quick=["mxfp4-e2m1"])
def test_one_graph_serves_every_size_of_a_transposed_weight(name):
    compiled = Compiled(lambda **arguments: torch.ops.mie_ops.linear(**arguments).flatten(1))
    for tokens, size, width in ((5, 24, 72), (9, 50, 136)):
        call = linear([(tokens, 0)], size=size, width=width, name=name, transposed=True)
        assert_same_bits(compiled(call), call.run()[0].flatten(1))
    assert compiled.graphs == 1


TRAINED = {
    "linear": lambda **sizes: linear(**sizes, batched=True).tracked(),
    # opcheck cannot compare tensors of e8m0.
    "linear-mxfp4": lambda **sizes: tracking(linear(**sizes, name="mxfp4", scale_dtype=torch.uint8), "x"),
    "experts-e4m3": lambda **sizes: tracking(experts(**sizes, name="e4m3"), "x", "topk_weights"),
}


@named(TRAINED, quick=["linear-mxfp4"])
def test_training_compiles_to_one_graph(name):
    compiled = Compiled(TRAINED[name]().op)
    for tokens in (5, 9):
        call = TRAINED[name](lengths=[(tokens, 0)])
        assert_close(gradients(*compiled(call), call), gradients(*call.run(), call), rtol=0, atol=0)
    assert compiled.graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "linear-mxfp4"])
def test_opcheck_with_gradients(name):
    call = TRAINED[name]()
    assert set(torch.library.opcheck(call.op, *call.positional()).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_a_compiled_forward_pass_runs_on_weights_that_are_not_frozen():
    call = linear(name="e4m3")
    [out] = Compiled(call.op, dynamic=False)(call.tracked())
    assert_same_bits(out, call.run())
    with pytest.raises(RuntimeError, match="freeze it"):
        out.sum().backward()
