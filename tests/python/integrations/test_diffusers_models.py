"""Tiny random models give the same outputs before and after `apply`, which makes diffusers our reference."""

import copy
import inspect
from collections import Counter

import pytest
import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mie_ops.integrations import UnsupportedError, undo
from mie_ops.integrations.diffusers import apply
from support.blocks import block_masks
from support.compiled import Compiled
from support.lifetime import assert_freed_at_once

CLOSE = dict(rtol=2e-5, atol=2e-5)


def randomise_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def wan(batch=2, grid=(3, 5, 7), image=False, per_token=False, layers=2, **changes):
    torch.manual_seed(0)
    config = dict(num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=16, freq_dim=16)
    config |= dict(ffn_dim=32, num_layers=layers, patch_size=(1, 1, 1), rope_max_seq_len=64, **changes)
    inputs = dict(
        hidden_states=torch.randn(batch, 4, *grid),
        timestep=torch.randint(1000, (batch, torch.Size(grid).numel()) if per_token else (batch,)),
        encoder_hidden_states=torch.randn(batch, 512 if image else 9, 16),
    )
    if image:
        config |= dict(image_dim=12, added_kv_proj_dim=48)
        inputs["encoder_hidden_states_image"] = torch.randn(batch, 5, 12)
    return randomise_norms(WanTransformer3DModel(**config)), inputs


def flux(batch=2, tokens=50, mask=None, layers=2):
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4, num_layers=layers, num_single_layers=layers, attention_head_dim=16, num_attention_heads=3,
        joint_attention_dim=12, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    inputs = dict(
        hidden_states=torch.randn(batch, tokens, 4),
        encoder_hidden_states=torch.randn(batch, 7, 12),
        pooled_projections=torch.randn(batch, 8),
        timestep=torch.rand(batch),
        img_ids=torch.randint(9, (tokens, 3)).float(),
        txt_ids=torch.zeros(7, 3),
    )
    if mask is not None:
        inputs["joint_attention_kwargs"] = {"attention_mask": mask(batch, tokens + 7)}
    return randomise_norms(model), inputs


CASES = {
    "wan": wan,
    "wan-image-to-video": lambda: wan(image=True),
    "wan-timestep-per-token": lambda: wan(per_token=True),
    "wan-no-cross-norm": lambda: wan(batch=1, cross_attn_norm=False),
    "flux": flux,
    "flux-key-mask": lambda: flux(mask=lambda batch, tokens: torch.rand(batch, tokens) > 0.3),
    "flux-additive-mask": lambda: flux(mask=lambda _, tokens: torch.randn(tokens, tokens)),
}
both = pytest.mark.parametrize("make", [wan, flux])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mie_ops" or "scaled_dot_product" in op._opname or "layer_norm" in op._opname:
            self.counts[op._opname] += 1
        return op(*args, **kwargs or {})


@torch.no_grad()
def run(model, inputs):
    return model(**inputs).sample


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_outputs_match(case, fused):
    model, inputs = CASES[case]()
    expected = run(model, inputs)
    apply(model)
    if fused:
        model.fuse_qkv_projections()
    assert_close(run(model, inputs), expected, **CLOSE)


@both
def test_rows_of_tiny_variance_show_the_models_epsilon(make):
    model, inputs = make()
    for parameter in (model.patch_embedding if make is wan else model.x_embedder).parameters():
        parameter.data *= 1e-3
    expected = run(model, inputs)
    apply(model)
    assert_close(run(model, inputs), expected, **CLOSE)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_16_bit_models_are_as_accurate_as_before(make, dtype):
    model, inputs = make()
    exact = run(model, inputs)
    if dtype != "autocast":
        model.to(dtype)
        inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        theirs = run(model, inputs)
        apply(model)
        ours = run(model, inputs)
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("make", "sparsity", "expected"),
    [
        (wan, 0, dict(attention=4, adaln=4, layernorm=3)),
        (
            wan,
            0.5,
            dict(sparse_block_estimate=2, ada_block_sparse_attention=2, attention=2, adaln=4, layernorm=3),
        ),
        (flux, 0, dict(attention=4, adaln=11)),
        (flux, 0.5, dict(sparse_block_estimate=4, ada_block_sparse_attention=4, adaln=11)),
    ],
)
def test_every_attention_and_norm_runs_on_our_operators(make, sparsity, expected):
    model, inputs = make()
    dense = run(model, inputs)
    apply(model, sparsity)
    with Calls() as calls:
        # A sequence this short keeps every block.
        assert_close(run(model, inputs), dense, **CLOSE)
    assert calls.counts == expected


def test_sparse_attention_is_the_models_own_under_the_estimated_mask():
    model, inputs = wan(batch=1, grid=(5, 16, 31))
    dense = run(model, inputs)
    with apply(model, sparsity=0.75, protect=False), block_masks() as masks:
        sparse = run(model, inputs)

    block_of = torch.arange(5 * 16 * 31) // 128
    for block, mask in zip(model.blocks, masks, strict=True):
        counts = mask.sum(3)
        # A quarter of 20 blocks, the first and the last, and now and then a tie.
        assert counts.min() >= 7 and counts.float().mean() < 7.5
        tokens = mask[:, :, block_of][..., block_of]
        block.attn1.register_forward_pre_hook(lambda _, args, tokens=tokens: (args[0], None, tokens, args[3]))
    assert_close(sparse, run(model, inputs), **CLOSE)
    assert not torch.allclose(sparse, dense, **CLOSE)


@pytest.mark.slow
@both
def test_compiles_to_one_graph_for_every_batch_size(make):
    model, _ = make(layers=1)
    plain, compiled = copy.deepcopy(model), Compiled(lambda **inputs: run(model, inputs))
    apply(model, 0.5 if make is wan else 0)  # Wan's cross-attention stays dense
    for batch in (2, 3, 5):
        inputs = make(batch, layers=1)[1]
        assert_close(compiled.run(inputs)[0], run(plain, inputs), **CLOSE)
    assert compiled.graphs == 1


@both
def test_deleting_a_patched_model_frees_its_weights(make):
    inputs = make()[1]
    assert_freed_at_once(lambda: make()[0], apply, lambda model: model(**inputs))


def test_a_patched_forward_keeps_its_signature_and_a_removed_block_is_forgotten():
    model, inputs = wan()
    names = list(inspect.signature(model.blocks[0].forward).parameters)
    patch = apply(model)
    assert list(inspect.signature(model.blocks[0].forward).parameters) == names
    del model.blocks[1]
    twin = copy.deepcopy(model)
    patch.undo()
    assert_close(run(twin, inputs), run(model, inputs), **CLOSE)


@both
def test_undo_restores_everything_and_the_state_dict_never_changes(make):
    model, inputs = make()
    expected, state, processors = run(model, inputs), model.state_dict(), model.attn_processors
    patch = apply(model)
    assert "sparsity" not in str(patch)
    assert apply(model, 0.5) is patch and "sparsity 0.5" in str(patch)
    assert {name.removesuffix(".processor") for name in processors} < set(patch.replaced)
    assert [(k, v.data_ptr()) for k, v in model.state_dict().items()] == [(k, v.data_ptr()) for k, v in state.items()]
    twin = copy.deepcopy(model)
    patch.undo()
    undo(twin)
    assert model.attn_processors == processors
    assert torch.equal(run(model, inputs), expected) and torch.equal(run(twin, inputs), expected)


@both
@pytest.mark.parametrize("change", ["hook", "pre-hook", "norm's forward", "block's forward"])
def test_hooks_and_subclasses_take_effect(make, change):
    model, inputs = make(layers=1)
    plain = run(model, inputs)
    for module in model.modules():
        kind, is_norm = type(module), isinstance(module, torch.nn.LayerNorm)
        if is_norm and change == "hook":
            module.register_forward_hook(lambda _, __, output: output.tanh())
        elif is_norm and change == "pre-hook":
            module.register_forward_pre_hook(lambda _, args: args[0].relu())
        elif is_norm and change == "norm's forward":
            module.__class__ = type("Custom", (kind,), {"forward": lambda self, x, kind=kind: -kind.forward(self, x)})
        elif kind.__name__.endswith("TransformerBlock") and change == "block's forward":

            def forward(self, *args, kind=kind, **kwargs):
                output = kind.forward(self, *args, **kwargs)
                return output.tanh() if make is wan else tuple(x.tanh() for x in output)

            module.__class__ = type("Custom", (kind,), {"forward": forward})
    expected = run(model, inputs)
    apply(model)
    assert_close(run(model, inputs), expected, **CLOSE)
    assert not torch.allclose(expected, plain, **CLOSE)


def test_caching_hooks_go_on_after_apply_and_come_off_before_undo():
    model, inputs = flux()
    expected = run(model, inputs)
    patch = apply(model)
    model.enable_cache(FirstBlockCacheConfig())
    with model.cache_context("step"):
        assert_close(run(model, inputs), expected, **CLOSE)
    with pytest.raises(UnsupportedError, match="remove them before undo"):
        patch.undo()
    model.disable_cache()
    patch.undo()
    assert torch.equal(run(model, inputs), expected)
    model.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(UnsupportedError, match="after apply"):
        apply(model)


def test_other_models_processors_versions_and_sparsities_are_refused(monkeypatch):
    model, inputs = flux()
    with pytest.raises(UnsupportedError, match=r"Linear is not supported.*WanTransformer3DModel"):
        apply(torch.nn.Linear(1, 1))
    for sparsity in (-0.1, 1, float("nan")):
        with pytest.raises(ValueError, match="sparsity is"):
            apply(model, sparsity)
    attention = model.transformer_blocks[1].attn
    stock = attention.get_processor()
    attention.set_processor(FluxIPAdapterAttnProcessor(48, 12))
    with pytest.raises(UnsupportedError, match="FluxIPAdapterAttnProcessor is not supported"):
        apply(model)
    attention.set_processor(stock)
    monkeypatch.setattr("diffusers.__version__", "0.4.3")
    with pytest.raises(UnsupportedError, match=r"diffusers 0\.4\.3 is not supported.*0\.37 to 0\.43"):
        apply(model)
    with Calls() as calls:
        run(model, inputs)
    assert "adaln" not in calls.counts


@pytest.mark.slow
@both
@pytest.mark.parametrize("options", [{}, dict(sparsity=0.5, tile_order=True)], ids=["dense", "sparse"])
def test_repeated_blocks_need_no_more_graphs_than_unpatched(make, options):
    def graphs(model):
        # Each block has weights of its own, which a shared graph must read.
        expected, made = run(model, inputs), []
        torch.compiler.reset()
        model.compile_repeated_blocks(backend=lambda graph, _: made.append(graph) or graph, fullgraph=True)
        assert_close((run(model, inputs), run(model, inputs)), (expected, expected), **CLOSE)
        return len(made)

    model, inputs = make(layers=4)
    apply(model, **options)
    assert 0 < graphs(model) <= graphs(make(layers=4)[0]) < 4
