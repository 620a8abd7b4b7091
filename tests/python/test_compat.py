import sys
import warnings
from types import ModuleType

import pytest
import torch

from mie_ops import compat
from support.call import assert_same_bits
from support.compiled import Compiled
from support.deepseek import window
from support.diffusion import adaln, layernorm, rain
from support.forms import MAIN_FORMS
from support.process import in_new_process

MINDIESD = ["la", "la_preprocess", "rainfusionattention", "sparse_block_estimate", "ada_block_sparse_attention"]
MINDIESD += ["block_sparse_attention", "adaln", "adaln_v2", "layernorm"]
ALIASES = [*(("mindiesd", name) for name in MINDIESD), ("pypto", "sliding_window_attention")]


@pytest.mark.parametrize(("namespace", "name"), ALIASES)
def test_an_alias_is_the_same_operator_eager_and_compiled(namespace, name):
    compat.install()
    call, alias = MAIN_FORMS[name](), getattr(getattr(torch.ops, namespace), name)
    assert str(alias.default._schema).partition("::")[2] == str(call.op._schema).partition("::")[2]
    assert_same_bits(alias(**call.arguments), call.run())
    assert_same_bits(Compiled(alias, dynamic=False)(call), call.run())


def test_an_alias_compiles_to_one_graph_across_lengths():
    compat.install()
    compiled = Compiled(torch.ops.mindiesd.rainfusionattention)
    for lengths in ([(19, 45), (29, 70)], [(41, 130), (18, 37)]):
        assert_same_bits(compiled(rain(lengths)), rain(lengths).run())
    assert compiled.graphs == 1


def test_an_alias_has_the_operators_gradient_or_refusal_and_works_in_inference_mode():
    compat.install()
    call, tracked = adaln(), adaln().tracked()
    outputs = (op(**tracked.arguments) for op in (torch.ops.mindiesd.adaln, call.op))
    assert_same_bits(*(torch.autograd.grad(out.square().sum(), tracked.x) for out in outputs))
    with pytest.raises(RuntimeError, match=r"rainfusionattention: .*no gradient"):
        torch.ops.mindiesd.rainfusionattention(**rain().tracked().arguments)[0].sum().backward()
    with torch.inference_mode():
        assert_same_bits(torch.ops.mindiesd.adaln(**call.arguments), call.run())


def test_installing_again_is_silent():
    compat.install()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.install()
    assert_same_bits(torch.ops.mindiesd.adaln(**adaln().arguments), adaln().run())


def install_beside_another_package():
    assert not hasattr(torch.ops.mindiesd, "la"), "importing must not install"
    other = torch.library.Library("mindiesd", "DEF")
    other.define("adaln(Tensor x) -> Tensor")
    other.impl("adaln", lambda x: x + 1, "CPU")
    theirs = sys.modules["mindiesd"] = ModuleType("mindiesd")
    with pytest.warns(UserWarning, match="the module mindiesd, mindiesd::adaln;"):
        compat.install()
    assert sys.modules["mindiesd"] is theirs and "mindiesd.layers" not in sys.modules
    assert torch.ops.mindiesd.adaln(torch.zeros(())) == 1
    assert_same_bits(torch.ops.mindiesd.layernorm(**layernorm().arguments), layernorm().run())


@pytest.mark.slow
def test_a_name_that_is_taken_is_left_alone():
    in_new_process(install_beside_another_package)


def test_get_mask():
    expected = [[128 + tile <= column < 256 + tile for column in range(512)] for tile in range(4) for _ in range(64)]
    assert_same_bits(compat.get_mask(4, 64, "cpu", 128), torch.tensor(expected))
    assert compat.get_mask(s_q=4, n_q=64, device="meta", block_size=128).is_meta


@pytest.mark.parametrize(
    "function", [compat.deepseekv4_win_atten, compat.sliding_win_atten_graph], ids=["eager", "graph"]
)
def test_the_window_functions(function):
    call = window(mask=compat.get_mask(4, 64, "cpu", 128))
    call.check([function(*call.positional()[0])])
