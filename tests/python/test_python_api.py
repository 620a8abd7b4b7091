"""The functions in `mie_ops`: their signatures, and that each argument reaches its place."""

import inspect
from importlib import metadata, resources

import pytest
import torch

import mie_ops
from references import REFERENCES
from support.caches import cache_write, compressor
from support.call import assert_same_bits
from support.compiled import Compiled
from support.deepseek import indexer
from support.diffusion import block_sparse, laser
from support.forms import FAMILIES, MAIN_FORMS, named
from support.hstu import hstu

MAX = 2**63 - 1
REQUIRED = inspect.Parameter.empty

# A function's operator, the arguments that it renames, and the defaults that differ from the schema's.
WRAPPERS = {
    "sliding_window_attention": ("sliding_window_attention", {}, {}),
    "sparse_window_attention": ("sparse_window_attention", {}, {}),
    "npu_sparse_flash_attention": ("npu_sparse_flash_attention", {}, {}),
    "hstu_attention": ("hstu_attention", {}, {}),
    "hstu_attention_backward": ("hstu_attention_backward", {}, {}),
    "attention": ("attention", {}, {}),
    "laser_attention": ("la", {"is_highPrecision": "is_high_precision"}, {}),
    "laser_attention_preprocess": ("la_preprocess", {}, {"align_len": REQUIRED}),
    "rain_fusion_attention": ("rainfusionattention", {}, {}),
    "sparse_block_estimate": ("sparse_block_estimate", {}, {"causal": False}),
    "ada_block_sparse_attention": ("ada_block_sparse_attention", {}, {"causal": False, "next_tokens": 214748647}),
    "block_sparse_attention": ("block_sparse_attention", {}, {"inner_precise": 4, "block_shape": None}),
    "sparse_flash_mla": ("sparse_flash_mla", {}, {}),
    "norm_rope_cache": ("norm_rope_cache", {}, {}),
    "npu_rms_norm": ("npu_rms_norm", {"self": "input"}, {}),
    "npu_rotary_mul": ("npu_rotary_mul", {"self": "input"}, {}),
    "compressor": ("compressor", {}, {}),
    "adaln": ("adaln", {}, {}),
    "adaln_v2": ("adaln_v2", {}, {}),
    "layernorm": ("layernorm", {"input": "x"}, {}),
    "npu_sparse_flash_attention_grad": ("npu_sparse_flash_attention_grad", {}, {}),
    "sparse_flash_mla_grad": ("sparse_flash_mla_grad", {}, {}),
    "npu_block_sparse_attention_backward": ("npu_block_sparse_attention_backward", {}, {}),
    "npu_sparse_lightning_indexer_grad_kl_loss": ("npu_sparse_lightning_indexer_grad_kl_loss", {}, {}),
    "npu_dense_lightning_indexer_grad_kl_loss": ("npu_dense_lightning_indexer_grad_kl_loss", {}, {}),
    "linear": ("linear", {}, {}),
    "experts": ("experts", {}, {}),
    "experts_backward": ("experts_backward", {}, {}),
    "hyper_connection": ("hyper_connection", {}, {}),
}
every_wrapper = pytest.mark.parametrize("name", WRAPPERS)


def arguments_of(operator):
    """Those that its function takes."""
    return [x for x in getattr(torch.ops.mie_ops, operator).default._schema.arguments if x.name != "unrounded"]


def signature(function):
    return [(p.name, p.default, p.kind == p.KEYWORD_ONLY) for p in inspect.signature(function).parameters.values()]


def test_every_registered_operator_has_a_form_and_a_reference():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name.removeprefix("mie_ops::") for name in names if name.startswith("mie_ops::")}
    writers = "norm_rope_cache", "compressor", "npu_mla_process", "apply_top_k_top_p_custom"
    assert registered == {*MAIN_FORMS, *writers} == set(REFERENCES)
    assert [form().name for form in MAIN_FORMS.values()] == list(MAIN_FORMS)


@every_wrapper
def test_signatures(name):
    operator, renamed, defaults = WRAPPERS[name]
    expected = [
        (
            renamed.get(argument.name, argument.name),
            defaults.get(argument.name, argument.default_value if argument.has_default_value() else REQUIRED),
            argument.kwarg_only,
        )
        for argument in arguments_of(operator)
    ]
    if name == "attention":
        expected += [("dropout_p", 0.0, True), ("enable_gqa", True, True)]
    assert signature(getattr(mie_ops, name)) == expected


def test_the_signature_of_the_indexer():
    expected = dict.fromkeys(["query", "key", "weights"], REQUIRED)
    expected |= {"layout": "BSND", "cu_seq_lens_q": None, "cu_seq_lens_k": None, "sparse_count": 2048}
    expected |= {"sparse_mode": 3, "pre_tokens": MAX, "next_tokens": MAX, "cmp_ratio": 1, "cmp_residual": None}
    assert signature(mie_ops.npu_lightning_indexer) == [(*item, False) for item in expected.items()]


@every_wrapper
def test_each_argument_reaches_its_place(name, monkeypatch):
    operator, renamed, _ = WRAPPERS[name]
    names = [argument.name for argument in arguments_of(operator)]
    received = {}

    def record(*args, **kwargs):
        received.update(zip(names, args, strict=False), **kwargs)
        return (None,) * 4

    monkeypatch.setattr(torch.ops.mie_ops, operator, record)
    getattr(mie_ops, name)(**{renamed.get(argument, argument): argument for argument in names})
    assert received == {argument: argument for argument in names}


@named(WRAPPERS, FAMILIES)
def test_a_wrapper_compiles_and_gives_what_its_operator_does(name):
    call = (MAIN_FORMS | {"norm_rope_cache": cache_write, "compressor": compressor})[WRAPPERS[name][0]]()
    call = call.but(next_tokens=214748647) if name == "ada_block_sparse_attention" else call
    expected, (args, kwargs) = call.run(), call.positional()
    args = args[: len(arguments_of(call.name))]
    kwargs.pop("unrounded", None)
    torch.compiler.reset()
    compiled = torch.compile(getattr(mie_ops, name), fullgraph=True, backend="eager")
    assert_same_bits(call.results(compiled(*args, **kwargs)), expected[: 1 if name == "attention" else None])


def test_the_indexer_passes_on_its_options():
    call = indexer(layouts=("TND", "TND"), sparse_mode=0)
    arguments = call.query, call.key, call.weights, "TND", call.actual_seq_lengths_query, call.actual_seq_lengths_key
    assert_same_bits(mie_ops.npu_lightning_indexer(*arguments, 20, 0), call.run())
    for band in ("pre_tokens", "next_tokens"):
        with pytest.raises(RuntimeError, match=f"{band} is 7"):
            mie_ops.npu_lightning_indexer(*arguments, **{band: 7})


@pytest.mark.parametrize("scale", [torch.tensor(0.25), torch.tensor([0.25], dtype=torch.bfloat16)], ids=["0-d", "1-d"])
def test_the_scale_of_laser_attention_may_be_a_tensor(scale):
    call = laser(scale_value=0.25)
    assert_same_bits(mie_ops.laser_attention(**call.but(scale_value=scale).arguments), call.run())


def test_no_block_shape_means_128_by_128():
    call = block_sparse([(300, 300)], block=(128, 128))
    assert_same_bits(mie_ops.block_sparse_attention(**call.but(block_shape=None).arguments), call.run())


def test_the_bias_gradient_is_none_without_a_bias():
    call = hstu(backward=True)
    *gradients, drab = Compiled(mie_ops.hstu_attention_backward)(call)
    assert drab is None and mie_ops.hstu_attention_backward(**call.arguments)[3] is None
    assert_same_bits(gradients, call.run()[:3])


def test_the_package_is_typed_documented_and_versioned():
    assert (resources.files("mie_ops") / "py.typed").is_file()
    assert mie_ops.__version__ == metadata.version("mie_ops")
    for name in [*WRAPPERS, "npu_lightning_indexer"]:
        function = getattr(mie_ops, name)
        assert name in mie_ops.__all__ and function.__doc__
        assert set(function.__annotations__) == {*inspect.signature(function).parameters, "return"}
