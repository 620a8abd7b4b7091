"""Patched models give the plain model's gradients, and their indexers' loss is the one of DeepSeek's recipe."""

import copy
import sys

import peft
import pytest
import test_diffusers_models as diffusion
import torch
from test_transformers_models import HAS_V4, PATCHED, Recorder, batch, build
from torch.testing import assert_close

from mie_ops.integrations import UnsupportedError, diffusers, transformers


def gradients(model, loss):
    model.zero_grad()
    loss().backward()
    return {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


def distance(ours, theirs):
    assert ours.keys() == theirs.keys() and ours
    return torch.cat([(ours[name] - x).flatten() for name, x in theirs.items()]).norm()


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys() and ours
    largest = max(x.abs().max() for x in theirs.values())
    for name, expected in theirs.items():
        assert (ours[name] - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-6 * largest, name


def language_loss(model, inputs):
    real = inputs["attention_mask"] == 1
    return lambda: model(**inputs).logits[real].float().log_softmax(-1)[:, 5].mean()


def with_lora(model, targets):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("padding", ["none", "left", "right", "inside"])
@pytest.mark.parametrize("family", PATCHED)
def test_language_models(family, padding):
    model = build(family).train()
    loss = language_loss(model, batch(37, padding))
    expected = gradients(model, loss)
    transformers.apply(model)
    assert_same_gradients(gradients(model, loss), expected)


def test_a_long_prompt_whose_first_queries_pick_every_key():
    model = build("GlmMoeDsa", index_topk=260).train()
    loss = language_loss(model, batch(290, "none"))
    expected = gradients(model, loss)
    with transformers.apply(model), Recorder() as recorder:
        assert_same_gradients(gradients(model, loss), expected)
    assert {"attention", "npu_sparse_flash_attention_grad"} <= recorder.ours


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", PATCHED)
def test_language_models_with_lora_and_checkpoints(family, reentrant):
    model = with_lora(build(family), ["q_a_proj", "kv_b_proj", "kv_proj"]).train()
    loss = language_loss(model, batch(21, "left") | {"use_cache": False})
    expected = gradients(model, loss)
    transformers.apply(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(model, loss), expected)


def assert_autocast_is_as_accurate(model, loss, apply):
    mixed = torch.autocast("cpu")(loss)
    exact, theirs = gradients(model, loss), gradients(model, mixed)
    apply(model)
    assert distance(gradients(model, mixed), exact) < 1.5 * distance(theirs, exact)


@pytest.mark.parametrize("family", PATCHED)
def test_language_models_under_autocast(family):
    # Every key and expert is picked, so that rounding cannot flip a choice.
    model = build(family, index_topk=64, num_experts_per_tok=4, initializer_range=0.1).train()
    assert_autocast_is_as_accurate(model, language_loss(model, batch(29, "left")), transformers.apply)


def plain_indexer_loss(model, inputs, is_dense):
    """From the plain model's attention weights, and the scores that its indexers select from."""
    model, seen, losses = copy.deepcopy(model), [], []
    model.set_attn_implementation("eager")
    module, is_v4 = sys.modules[type(model).__module__], "V4" in type(model).__name__
    selector = "select_compression_indices" if is_v4 else "select_indexer_tokens"
    select, indexers = getattr(module, selector), [x for x in model.modules() if type(x).__name__.endswith("Indexer")]
    for indexer in indexers:
        forward = type(indexer).forward if is_v4 else type(indexer).forward.__wrapped__

        def tracked(*args, forward=forward, indexer=indexer, **kwargs):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            return forward(indexer, *args, **kwargs)

        indexer.forward, indexer.index_topk = tracked, 1000 if is_dense else indexer.index_topk
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, selector, lambda scores, *a, **k: seen.append(scores.clone()) or select(scores, *a, **k))
        result = model(**inputs, output_attentions=True, use_cache=False)
    real = inputs["attention_mask"] == 1
    for indexer, scores in zip(indexers, seen, strict=True):
        weights = result.attentions[indexer.layer_idx].detach().mean(1)
        for own, rows, is_real in zip(weights, scores, real, strict=True):
            # The indexer's keys leave out the padding. V4's compressed ones follow those of the window.
            p = own[is_real][:, len(is_real) :] if is_v4 else own[is_real][:, is_real]
            p = p / p.sum(1, keepdim=True).clamp_min(1e-30)
            log_y = rows[is_real][:, : p.shape[1]].masked_fill(p == 0, -1e9).log_softmax(1)
            losses.append((p * (p.clamp_min(1e-8).log() - log_y.clamp_min(-18.420681))).sum())
    loss = sum(losses) / (len(indexers) * real.sum())
    return result.logits[real], loss, gradients(model, lambda: loss)


@pytest.mark.skipif(not HAS_V4, reason="the reference follows transformers 5.26")
@pytest.mark.parametrize("checkpoints", [None, "plain", "reentrant"])
@pytest.mark.parametrize(
    ("stage", "padding"), [("dense", "none"), ("dense", "inside"), ("sparse", "left"), ("Sparse", "inside")]
)
@pytest.mark.parametrize("family", PATCHED)
def test_the_indexer_loss(family, stage, padding, checkpoints, monkeypatch):
    monkeypatch.setattr("mie_ops.integrations.transformers._window._TOKENS_AT_ONCE", 16)
    model, inputs = build(family, initializer_range=0.1).train(), batch(37, padding)
    logits, loss, expected = plain_indexer_loss(model, inputs, stage == "dense")
    patch = transformers.apply(model, indexer_loss=stage)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    ours = model(**inputs, use_cache=not checkpoints).logits[inputs["attention_mask"] == 1]
    assert_close((ours, patch.indexer_loss()), (logits, loss), rtol=1e-4, atol=1e-5)
    both = gradients(model, lambda: patch.indexer_loss() + ours.mean())
    assert_same_gradients({name: x for name, x in both.items() if "indexer" in name}, expected)
    model(**inputs, use_cache=False)
    assert gradients(model, patch.indexer_loss).keys() == expected.keys()


@pytest.mark.parametrize("stage", ["dense", "sparse"])
def test_packed_sequences_have_the_loss_of_padded_ones(stage):
    model, ids = build("GlmMoeDsa"), torch.randint(1, 97, (2, 17))
    patch, mask = transformers.apply(model, indexer_loss=stage), torch.arange(17) < torch.tensor([[11], [17]])
    model(ids, mask.long())
    padded, positions = patch.indexer_loss(), torch.arange(17).expand(2, -1)[mask][None]
    model(ids[mask][None], position_ids=positions, cu_seq_lens_q=torch.tensor([0, 11, 28]).int(), use_cache=False)
    assert_close(patch.indexer_loss(), padded)


@pytest.mark.parametrize("family", PATCHED)
def test_the_loss_is_that_of_the_last_forward_pass(family):
    model, ids = build(family), torch.randint(1, 97, (1, 20))
    with pytest.raises(UnsupportedError, match="indexer_loss is 'both'"):
        transformers.apply(model, indexer_loss="both")
    with pytest.raises(UnsupportedError, match="apply it with indexer_loss"):
        transformers.apply(model).indexer_loss()
    patch = transformers.apply(model, indexer_loss="sparse")
    with torch.autocast("cpu"):
        model(ids)
    first, twin = patch.indexer_loss(), copy.deepcopy(model)
    with torch.no_grad():
        twin(ids[:, :9])
        assert patch.indexer_loss() == first and first.requires_grad
        model(ids[:, :15])
    assert patch.indexer_loss() != first and not patch.indexer_loss().requires_grad
    model.generate(ids, max_new_tokens=2)
    with pytest.raises(UnsupportedError, match="continued a cache"):
        patch.indexer_loss()


def picture_loss(model, inputs):
    return lambda: model(**inputs).sample.float().square().mean()


@pytest.mark.parametrize("case", diffusion.CASES)
def test_diffusion_models(case):
    model, inputs = diffusion.CASES[case]()
    loss = picture_loss(model.train(), inputs)
    expected = gradients(model, loss)
    diffusers.apply(model)
    assert_same_gradients(gradients(model, loss), expected)


@diffusion.both
def test_diffusion_models_with_lora_checkpoints_and_autocast(make):
    model, inputs = make()
    model.enable_gradient_checkpointing()
    model = with_lora(model, ["to_q", "to_k", "to_v"]).train()
    loss = picture_loss(model, inputs)
    expected = gradients(model, loss)
    with diffusers.apply(model):
        assert_same_gradients(gradients(model, loss), expected)
    assert_autocast_is_as_accurate(model, loss, diffusers.apply)


def test_a_sparse_model_trains_on_the_blocks_that_it_runs(monkeypatch):
    model, inputs = diffusion.wan(batch=1, grid=(3, 20, 23), layers=1)
    loss, masks, operator = picture_loss(model, inputs), [], torch.ops.mie_ops.block_sparse_attention
    with diffusers.apply(model, sparsity=0.5, protect=False):
        with torch.no_grad():
            inferred = loss()
        assert_close(loss(), inferred)
        monkeypatch.setattr(
            torch.ops.mie_ops, "block_sparse_attention", lambda *a, **k: masks.append(a[3]) or operator(*a, **k)
        )
        ours = gradients(model, loss)
    mask = masks[0].bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :1380, :1380]
    assert mask.float().mean() < 0.7
    model.blocks[0].attn1.register_forward_pre_hook(lambda _, args: (*args[:2], mask, *args[3:]))
    assert_same_gradients(ours, gradients(model, loss))
