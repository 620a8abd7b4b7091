"""The options of sparse diffusion, held to the model's own attention under the masks that they make."""

import copy
from types import SimpleNamespace

import diffusers
import peft
import pytest
import torch
from test_diffusers_models import CLOSE, Calls, flux, run, wan
from torch.testing import assert_close

from mie_ops.integrations import undo
from mie_ops.integrations.diffusers import apply
from support.blocks import block_masks
from support.compiled import Compiled


def video():
    return wan(batch=1, grid=(5, 16, 24), layers=1)


def picture():
    model, inputs = flux(batch=1, tokens=40 * 40, layers=1)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(40.0), torch.arange(40.0))
    return model, inputs | dict(
        img_ids=places, encoder_hidden_states=torch.randn(1, 300, 12), txt_ids=torch.zeros(300, 3)
    )


def tiles(frames, rows, columns, text=0):
    """Each token's place in tile order."""
    places = [(f, r, c) for f in range(frames) for r in range(rows) for c in range(columns)]
    order = sorted(
        range(len(places)), key=lambda at: ((places[at][0] + 1) // 2, places[at][1] // 8, places[at][2] // 8)
    )
    return torch.tensor([*range(text), *(text + at for at in order)]).argsort()


def sparse_run(model, inputs, **options):
    """The output, and each attention's mask of blocks."""
    with apply(model, **options), block_masks() as masks:
        return run(model, inputs), masks


@pytest.mark.parametrize("tile_order", [False, True])
@pytest.mark.parametrize(
    ("make", "protected", "places"), [(video, 384, tiles(5, 16, 24)), (picture, 300, tiles(1, 40, 40, 300))]
)
def test_a_threshold_protects_the_first_frame_and_the_text(make, protected, places, tile_order):
    model, inputs = make()
    sparse, masks = sparse_run(model, inputs, threshold=0.4, tile_order=tile_order)
    block_of = (places if tile_order else torch.arange(len(places))) // 128
    modules = [x for name, x in model.named_modules() if name.endswith((".attn1", ".attn"))]
    for module, mask in zip(modules, masks, strict=True):
        tokens = mask[:, :, block_of][..., block_of]
        assert tokens[:, :, :protected].all() and tokens[..., :protected].all() and tokens.float().mean() < 0.85

        def under_mask(_, args, kwargs, tokens=tokens):
            return ((args[0], None, tokens, args[3]), kwargs) if args else (args, kwargs | {"attention_mask": tokens})

        module.register_forward_pre_hook(under_mask, with_kwargs=True)
    assert_close(sparse, run(model, inputs), **CLOSE)


@pytest.mark.parametrize(
    ("options", "is_protected"),
    [
        (dict(sparsity=0.8), True),
        (dict(sparsity=0.8, protect=False), False),
        (dict(threshold=0.3, protect=False), False),
    ],
)
def test_when_protection_is_on(options, is_protected):
    assert sparse_run(*picture(), **options)[1][0][..., :3].all() == is_protected


def steps_that_are_sparse(models, inputs, timesteps):
    sparse = []
    for model, timestep in zip(models, timesteps, strict=True):
        with Calls() as calls:
            run(model, inputs | {"timestep": torch.tensor([timestep] * 2)})
        sparse.append(int("sparse_block_estimate" in calls.counts))
    return sparse


@pytest.mark.parametrize("make", [wan, flux])
def test_dense_steps_count_timesteps_and_start_again(make):
    model, inputs = make(layers=1)
    apply(model, threshold=0.9, dense_steps=2)
    timesteps = [0.9, 0.9, 0.7, 0.7, 0.5, 0.5, 0.1, 0.9, 0.6, 0.3]
    for each in (copy.deepcopy(model), model):
        assert steps_that_are_sparse([each] * 10, inputs, timesteps) == [0, 0, 0, 0, 1, 1, 1, 0, 0, 1]


def test_a_pipelines_transformers_are_patched_and_count_steps_together():
    (first, inputs), second = wan(layers=1), wan(layers=1)[0]
    parts = dict.fromkeys(["tokenizer", "text_encoder", "vae"]) | dict(scheduler=diffusers.UniPCMultistepScheduler())
    pipeline = diffusers.WanPipeline(**parts, transformer=first, transformer_2=second)
    for restore in (lambda patch: patch.undo(), lambda _: undo(pipeline)):
        patch = apply(pipeline, threshold=0.9, dense_steps=1)
        assert {"transformer.blocks.0.attn1", "transformer_2.blocks.0.attn1"} < set(patch.replaced)
        assert steps_that_are_sparse([first, second], inputs, [900, 500]) == [0, 1]
        restore(patch)
        assert steps_that_are_sparse([first, second], inputs, [400, 300]) == [0, 0] and not first._forward_pre_hooks


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False)),
        pytest.param(lambda model: torch.compile(model, backend="eager"), marks=pytest.mark.slow),
    ],
    ids=["peft", "compiled"],
)
def test_wrappers(wrap):
    model, inputs = video()
    wrapper = wrap(model)
    dense, (expected, _) = run(wrapper, inputs), sparse_run(model, inputs, threshold=0.4)
    with apply(SimpleNamespace(transformer=wrapper), threshold=0.4):
        assert_close(run(wrapper, inputs), expected, **CLOSE)
    assert_close(run(wrapper, inputs), dense, **CLOSE)
    assert not torch.allclose(dense, expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("make", [video, picture])
def test_protection_and_tiles_compile_whole(make):
    model, inputs = make()
    apply(model, threshold=0.4, tile_order=True)
    assert_close(Compiled(lambda **inputs: run(model, inputs), False).run(inputs)[0], run(model, inputs), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [{"threshold": 0}, {"threshold": 90}, {"dense_steps": -1}, {"dense_steps": 0.2}, {"protect": "no"}],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        apply(wan()[0], **options)
