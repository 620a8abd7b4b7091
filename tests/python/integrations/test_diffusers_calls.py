"""Models that `apply` serves at their attention call, held to their own attention under the masks that it makes."""

import copy
import threading
from typing import NamedTuple
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from test_diffusers_models import CLOSE, Calls, run
from torch.testing import assert_close

from mie_ops.integrations import UnsupportedError, undo
from mie_ops.integrations.diffusers import apply
from mie_ops.integrations.diffusers._families import FAMILIES
from support.blocks import block_masks, seen_tokens
from support.compiled import Compiled
from support.lifetime import assert_freed_at_once

# The text spans three blocks, so the first and last, which are always kept, cannot hide its loss.
TEXT, PICTURE, FRAME = 260, 768, 192
PADDED = torch.arange(TEXT) < torch.tensor([[TEXT], [150]])
HEADS = dict(num_attention_heads=2, attention_head_dim=16, num_layers=1)
CHANNELS = dict(HEADS, in_channels=4, out_channels=4)
HUNYUAN = dict(CHANNELS, num_refiner_layers=1, text_embed_dim=16)


class Case(NamedTuple):
    config: dict
    latent: tuple
    # Further inputs. A tuple is the shape of a random one.
    inputs: dict
    first_frame: int = 0
    sparse_calls: int = 1


CASES = {
    "CogVideoXTransformer3DModel": Case(
        dict(
            CHANNELS, time_embed_dim=8, text_embed_dim=16, sample_height=24, sample_width=32, sample_frames=13,
            max_text_seq_length=TEXT,
        ),
        (4, 4, 24, 32), {}, FRAME,
    ),
    "Flux2Transformer2DModel": Case(
        dict(
            CHANNELS, num_single_layers=1, joint_attention_dim=16, timestep_guidance_channels=16,
            axes_dims_rope=(4, 4, 4, 4),
        ),
        (PICTURE, 4),
        dict(
            img_ids=torch.cartesian_prod(*map(torch.arange, (1, 24, 32, 1))), txt_ids=torch.zeros(TEXT, 4),
            guidance=torch.ones(2),
        ),
        sparse_calls=2,
    ),
    "HunyuanImageTransformer2DModel": Case(
        dict(HUNYUAN, num_single_layers=1, rope_axes_dim=(8, 8)),
        (4, 24, 32), dict(encoder_attention_mask=PADDED), sparse_calls=2,
    ),
    "HunyuanVideoTransformer3DModel": Case(
        dict(HUNYUAN, num_single_layers=1, guidance_embeds=False, pooled_projection_dim=8, rope_axes_dim=(4, 6, 6)),
        (4, 4, 24, 32), dict(encoder_attention_mask=PADDED, pooled_projections=(2, 8)), FRAME, 2,
    ),
    "HunyuanVideo15Transformer3DModel": Case(
        dict(HUNYUAN, text_embed_2_dim=8, image_embed_dim=8, rope_axes_dim=(4, 6, 6)),
        (4, 4, 12, 16),
        dict(
            encoder_attention_mask=PADDED, encoder_hidden_states_2=(2, 3, 8), encoder_attention_mask_2=torch.ones(2, 3),
            image_embeds=(2, 2, 8),
        ),
        FRAME,
    ),
    "LTXVideoTransformer3DModel": Case(
        dict(CHANNELS, cross_attention_dim=32, caption_channels=16),
        (PICTURE, 4), dict(encoder_attention_mask=PADDED, num_frames=4, height=12, width=16), FRAME,
    ),
    "PixArtTransformer2DModel": Case(
        dict(CHANNELS, cross_attention_dim=32, caption_channels=16, sample_size=48, use_additional_conditions=False),
        (4, 48, 64), dict(encoder_attention_mask=PADDED),
    ),
    "QwenImageTransformer2DModel": Case(
        dict(HEADS, in_channels=16, out_channels=4, joint_attention_dim=16, axes_dims_rope=(4, 6, 6), num_layers=2),
        (PICTURE, 16), dict(encoder_hidden_states_mask=PADDED, img_shapes=[[(1, 16, 32), (1, 16, 16)]] * 2),
        sparse_calls=2,
    ),
    "SD3Transformer2DModel": Case(
        dict(
            CHANNELS, joint_attention_dim=16, caption_projection_dim=32, pooled_projection_dim=8, num_layers=2,
            dual_attention_layers=(0,),
        ),
        (4, 48, 64), dict(pooled_projections=(2, 8)), sparse_calls=3,
    ),
    "WanVACETransformer3DModel": Case(
        dict(CHANNELS, text_dim=16, freq_dim=16, ffn_dim=32, vace_layers=[0], vace_in_channels=6, rope_max_seq_len=32),
        (4, 4, 24, 32), dict(control_hidden_states=(2, 6, 4, 24, 32)), FRAME, 2,
    ),
}  # fmt: skip
COG, HUNYUAN_VIDEO, QWEN = (
    "CogVideoXTransformer3DModel",
    "HunyuanVideoTransformer3DModel",
    "QwenImageTransformer2DModel",
)
every_family = pytest.mark.parametrize("name", FAMILIES)


def build(name, **changes):
    torch.manual_seed(0)
    case = CASES[name]
    inputs = dict(hidden_states=(2, *case.latent), encoder_hidden_states=(2, TEXT, 16), **case.inputs)
    inputs = {key: torch.randn(x) if isinstance(x, tuple) else x for key, x in inputs.items()}
    return getattr(diffusers, name)(**case.config | changes).eval(), inputs | {"timestep": torch.tensor([0.3, 0.7])}


def stock_run(model, inputs, change):
    """Runs the unpatched model, with `change(query, mask)` as the mask of each attention over the picture."""
    stock = torch.nn.functional.scaled_dot_product_attention

    def attend(query, key, value, attn_mask=None, **options):
        return stock(query, key, value, change(query, attn_mask) if key.shape[2] >= PICTURE else attn_mask, **options)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attend):
        return run(model, inputs)


def picture_tokens(model, inputs):
    """Found without the patch: the first attention's queries that change with the latents."""
    queries = [], []
    for found, sign in zip(queries, (1, -1), strict=True):
        changed = inputs | {"hidden_states": sign * inputs["hidden_states"]}
        stock_run(model, changed, lambda query, mask, found=found: found.append(query) or mask)
    [positions] = (queries[0][0] != queries[1][0]).any(3)[0, 0].nonzero().T
    assert len(positions) == PICTURE
    return positions


@every_family
def test_a_threshold_of_1_is_exact(name):
    model, inputs = build(name)
    expected = run(model, inputs)
    with apply(model, threshold=1) as patch, Calls() as calls:
        assert_close(run(model, inputs), expected, **CLOSE)
    assert calls.counts["attention"] >= CASES[name].sparse_calls and "sparse_block_estimate" not in calls.counts
    assert not patch.replaced and torch.equal(run(model, inputs), expected)


@every_family
@pytest.mark.parametrize("tile_order", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_below_it_blocks_are_dropped_but_never_the_text_or_first_frame(name, tile_order):
    model, inputs = build(name)
    case, located = CASES[name], picture_tokens(model, inputs)
    with apply(model, threshold=0.2, tile_order=tile_order), block_masks() as masks:
        sparse = run(model, inputs)
    assert len(masks) == case.sparse_calls
    grids = [(4, 12, 16)] if case.first_frame else [(1, 16, 32), (1, 16, 16)] if name == QWEN else [(1, 24, 32)]
    tiles = [
        (image, (frame + 1) // 2, row // 8, column // 8)
        for image, grid in enumerate(grids)
        for frame, row, column in torch.cartesian_prod(*map(torch.arange, grid)).tolist()
    ]
    tiled = torch.tensor(sorted(range(PICTURE), key=tiles.__getitem__))

    def kept(query, mask):
        tokens = query.shape[2]
        picture, order = located if tokens > PICTURE else torch.arange(PICTURE), torch.arange(tokens)
        order[picture] = picture[tiled] if tile_order else picture
        real = torch.ones(2, tokens, dtype=torch.bool) if mask is None else mask[:, 0, 0]
        back = order.argsort()
        seen = seen_tokens(masks.pop(0), tokens, real[:, order])[:, :, back][..., back]
        dropped = real[:, None, None] & ~seen
        is_protected = ~torch.isin(torch.arange(tokens), picture[case.first_frame :])
        assert not dropped[:, :, is_protected].any() and not dropped[..., is_protected].any()
        assert dropped.float().mean() > 0.03
        return seen

    assert_close(sparse, stock_run(model, inputs, kept), **CLOSE)
    assert not masks and not torch.allclose(sparse, run(model, inputs), **CLOSE)


@pytest.mark.parametrize(
    ("name", "changes"),
    [(COG, {}), ("PixArtTransformer2DModel", {}), ("SD3Transformer2DModel", {"dual_attention_layers": ()})],
)
def test_fusing_the_projections_brings_other_processors(name, changes):
    model, inputs = build(name, **changes)
    apply(model, threshold=0.2)
    expected = run(model, inputs)
    model.fuse_qkv_projections()
    assert_close(run(model, inputs), expected, **CLOSE)


def test_cross_attention_is_dense_and_a_text_refiner_is_left_alone():
    replaced = apply(build("WanVACETransformer3DModel")[0], threshold=0.9).replaced
    assert [name for name in replaced if replaced[name] == "attention"] == ["blocks.0.attn2", "vace_blocks.0.attn2"]
    replaced = apply(build(HUNYUAN_VIDEO)[0], threshold=0.9).replaced
    assert set(replaced) == {"transformer_blocks.0.attn", "single_transformer_blocks.0.attn"}


def test_other_models_and_threads_are_untouched_and_a_copy_is_independent():
    (model, inputs), other = build(COG), build(COG)[0]
    dense, during = run(other, inputs), []
    apply(model, threshold=0.2)
    sparse, twin = run(model, inputs), copy.deepcopy(model)

    def run_the_other(*_):
        thread = threading.Thread(target=lambda: during.append(run(other, inputs)))
        thread.start()
        thread.join()

    with model.transformer_blocks[0].attn1.to_q.register_forward_hook(run_the_other):
        run(model, inputs)
    assert torch.equal(*during, dense) and torch.equal(run(other, inputs), dense)
    undo(model)
    assert torch.equal(run(model, inputs), dense) and not model._forward_pre_hooks
    assert torch.equal(run(twin, inputs), sparse) and not torch.equal(sparse, dense)


def test_deleting_a_patched_model_frees_its_weights():
    inputs = build(COG)[1]
    assert_freed_at_once(lambda: build(COG)[0], lambda x: apply(x, threshold=0.2), lambda model: model(**inputs))


def test_dense_steps_with_positional_arguments():
    model, inputs = build(COG)
    apply(model, threshold=0.2, dense_steps=1)
    for timestep, expected in [(900, 0), (500, 1), (900, 0)]:
        with torch.no_grad(), block_masks() as masks:
            model(inputs["hidden_states"], inputs["encoder_hidden_states"], torch.tensor([timestep] * 2))
        assert len(masks) == expected


def test_checkpointed_training_under_autocast():
    model, inputs = build(HUNYUAN_VIDEO)
    apply(model, threshold=0.2)

    def gradient():
        with torch.autocast("cpu"):
            loss = model(**inputs).sample.float().square().sum()
        return torch.autograd.grad(loss, model.transformer_blocks[0].attn.to_k.weight)[0]

    expected = gradient()
    model.enable_gradient_checkpointing()
    assert torch.equal(gradient(), expected) and expected.norm() > 0


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_repeated_blocks_compile_with_padding(fullgraph):
    (model, inputs), graphs = build(QWEN, num_layers=3), []
    apply(model, threshold=0.2)
    expected = run(model, inputs)
    torch.compiler.reset()
    model.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph)
    assert_close(run(model, inputs), expected, **CLOSE)
    assert len(graphs) == 1 or not fullgraph


@pytest.mark.slow
def test_a_whole_model_compiles():
    model, inputs = build(COG)
    apply(model, threshold=0.2)
    assert_close(Compiled(lambda **inputs: run(model, inputs), False).run(inputs)[0], run(model, inputs), **CLOSE)


def test_a_model_or_processor_whose_text_cannot_be_located_is_refused():
    unknown = diffusers.CogView4Transformer2DModel(**CHANNELS, text_embed_dim=8, time_embed_dim=8, condition_dim=4)
    with pytest.raises(UnsupportedError, match="CogView4Transformer2DModel is not supported, as its text tokens"):
        apply(unknown, threshold=0.9)
    model, inputs = build(COG)
    attention = model.transformer_blocks[0].attn1
    with apply(model, threshold=0.9):
        attention.set_processor(type("Custom", (type(attention.processor),), {})())
        with pytest.raises(UnsupportedError, match="processor Custom is not supported"):
            run(model, inputs)
    with pytest.raises(UnsupportedError, match="processor Custom is not supported"):
        apply(model, threshold=0.9)
    expected = run(model, inputs)
    with apply(model):
        assert_close(run(model, inputs), expected, **CLOSE)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.text != "apart"])
def test_text_on_the_other_side_is_refused(name, monkeypatch):
    model, inputs = build(name)
    other = "first" if FAMILIES[name].text == "last" else "last"
    monkeypatch.setitem(FAMILIES, name, FAMILIES[name]._replace(text=other))
    with apply(model, threshold=0.9), pytest.raises(UnsupportedError, match=f"did not put the text {other}"):
        run(model, inputs)


def test_a_call_whose_text_cannot_be_located_is_refused():
    model, inputs = build(QWEN)
    apply(model, threshold=0.9)
    with pytest.raises(UnsupportedError, match="picture of 0 tokens"):
        run(model.forward, inputs)
    run(model, inputs)
    with pytest.raises(UnsupportedError, match="got 30 queries and 30 keys"):
        model.transformer_blocks[0].attn(torch.ones(2, 20, 32), torch.ones(2, 10, 32))
    model, inputs = build("LTXVideoTransformer3DModel")
    with apply(model, threshold=0.9), pytest.raises(UnsupportedError, match="without num_frames"):
        run(model, inputs | {"num_frames": None})


def test_a_backend_that_makes_no_such_call_is_refused():
    model, inputs = build("WanVACETransformer3DModel")
    apply(model, threshold=0.9)
    flex = mock.patch("torch.nn.attention.flex_attention.flex_attention", lambda query, **_: query)
    with attention_backend("flex"), flex, pytest.raises(UnsupportedError, match='backend "native"'):
        run(model, inputs)
