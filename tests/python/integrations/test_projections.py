"""Whatever stands in for `kv_b_proj` gives the plain model's results, and an affine one never expands the cache."""

import copy

import peft
import pytest
import torch
from test_derived_models import build_derived
from test_trained_models import assert_same_gradients, gradients, language_loss
from test_transformers_models import CLOSE, batch, before_and_after, build
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mie_ops import linear
from mie_ops.integrations.transformers import apply


def small(family="DeepseekV32", **changes):
    layers = {"indexer_types": ["full"]} if family == "GlmMoeDsa" else {}
    return build(family, num_hidden_layers=1, **layers, **changes)


def attentions(model):
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def lora_config(**options):
    return peft.LoraConfig(r=4, init_lora_weights=False, **{"target_modules": ["kv_b_proj"]} | options)


def lora(then=lambda model: None, **options):
    def change(model):
        model = peft.get_peft_model(model, lora_config(**options)).eval()
        then(model)
        return model

    return change


def each(change):
    def changed(model):
        for attention in attentions(model):
            change(attention.kv_b_proj)
        return model

    return changed


def subclass(**methods):
    return each(lambda layer: setattr(layer, "__class__", type("Custom", (nn.Linear,), methods)))


def hooked(hook):
    return each(lambda layer: layer.register_forward_hook(lambda _, inputs, output: hook(output)))


def pre_hooked(hook):
    return each(lambda layer: layer.register_forward_pre_hook(lambda _, inputs: hook(inputs[0])))


def second_adapter(model):
    model.add_adapter("second", lora_config(lora_alpha=3))
    model.base_model.set_adapter(["default", "second"])
    model.eval()


def merged_then_disabled(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


def with_weight_changed_for_the_call(self, x):
    self.weight.data.neg_()
    output = F.linear(x, self.weight)
    self.weight.data.neg_()
    return output


def with_weight_loaded_for_the_call(self, x):
    stored, self.weight.data = self.weight.data, -self.weight.data
    output = F.linear(x, self.weight)
    self.weight.data = stored
    return output


def through_a_view(output):
    output[..., ::2].zero_()


def quantised(model):
    for attention in attentions(model):
        attention.kv_b_proj = torch.ao.quantization.quantize_dynamic(nn.Sequential(attention.kv_b_proj))[0]
    return model


AFFINE = {
    "bias": each(lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(layer.out_features)))),
    "subclass": subclass(),
    "own forward": subclass(forward=lambda self, x: 2 * nn.Linear.forward(self, x).to(x.dtype) + self.weight[:, 0]),
    "dequantising forward": subclass(forward=lambda self, x: F.linear(x, (self.weight * 8).round() / 8)),
    "forward on mie_ops": subclass(forward=lambda self, x: linear(x, self.weight, bias=self.weight[:, 0])),
    "offloading forward": subclass(forward=with_weight_loaded_for_the_call),
    "parametrised": each(nn.utils.parametrizations.weight_norm),
    "idle hook": hooked(lambda output: None),
    "hook that reads the shape": hooked(lambda output: None if output.shape[-1] == output.size(3) else 1 / 0),
    "scaling hook": hooked(lambda output: output.mul_(0.5)),
    "idle pre-hook": pre_hooked(lambda x: None),
    "lora": lora(),
    "lora with a bias": lora(lora_bias=True),
    "lora with idle dropout": lora(lora_dropout=0.5),
    "two loras": lora(second_adapter),
    "merged lora": lora(lambda model: model.merge_adapter()),
    "disabled lora": lora(lambda model: model.base_model.disable_adapter_layers()),
    "merged and disabled lora": lora(merged_then_disabled),
    "hooked lora": lora(hooked(lambda output: None), lora_bias=True, lora_dropout=0.5),
}
OTHERS = {
    "dora": lora(use_dora=True),
    "ia3": lambda model: peft.get_peft_model(
        model, peft.IA3Config(target_modules=["kv_b_proj"], feedforward_modules=[], init_ia3_weights=False)
    ).eval(),
    "tanh hook": hooked(torch.tanh),
    "hook by position": hooked(lambda output: output * torch.linspace(1, 2, output.shape[2])[:, None]),
    "hook that writes a view": hooked(through_a_view),
    "rounding hook": hooked(lambda output: output.to(torch.float8_e5m2).float()),
    "relu pre-hook": pre_hooked(torch.relu),
    "forward that writes its weight": subclass(forward=with_weight_changed_for_the_call),
    "int8": quantised,
}
KINDS = AFFINE | OTHERS


def prefill_and_step(model, ids, mask, **options):
    first = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], **options)
    second = model(input_ids=ids[:, -1:], attention_mask=mask, cache=first.cache, **options)
    return torch.cat((first[0], second[0]), 1)[mask == 1]


@pytest.mark.filterwarnings("ignore:.*(quantiz|bias|Careful)")
@pytest.mark.parametrize("kind", KINDS)
def test_results(kind):
    model, (ids, mask) = KINDS[kind](small()), batch(20, "left").values()
    with torch.no_grad():
        expected = prefill_and_step(KINDS[kind](small()), ids, mask)
        apply(model)
        assert_close(prefill_and_step(model, ids, mask), expected, **CLOSE)


@pytest.mark.parametrize("kind", AFFINE)
@torch.no_grad()
def test_an_affine_projection_expands_nothing(kind):
    model, ids = AFFINE[kind](small(qk_nope_head_dim=44, kv_lora_rank=48)), torch.randint(1, 97, (1, 100))
    apply(model)
    cache = model(input_ids=ids).cache
    with torch.profiler.profile(record_shapes=True) as profile:
        model(input_ids=ids[:, :1], cache=cache)
    products = [event.input_shapes for event in profile.events() if event.name == "aten::linear"]
    # Neither the 101 latents nor an identity matrix of 48 rows.
    assert max(torch.Size(shapes[0][:-1]).numel() for shapes in products) < 48


@pytest.mark.parametrize("kind", ["lora with a bias", "tanh hook"])
@pytest.mark.parametrize("family", ["GlmMoeDsa", "HYV4", "MistralLarge4Text", "Glm5NextText"])
def test_other_families_with_sinks_or_without_rope(family, kind):
    model = KINDS[kind](small(family) if family == "GlmMoeDsa" else build_derived(family))
    ids, mask = batch(20, "left").values()
    assert_close(*before_and_after(model, lambda: prefill_and_step(model, ids, mask)), **CLOSE)


@pytest.mark.parametrize("kind", ["lora with a bias", "tanh hook"])
@pytest.mark.parametrize(("top_k", "tokens"), [(256, 280), (2, 40)], ids=["dense start", "few picks"])
def test_long_prompts(kind, top_k, tokens, monkeypatch):
    monkeypatch.setattr("mie_ops.integrations.transformers._latent._ROWS_AT_ONCE", 600)
    model, ids = KINDS[kind](small(index_topk=top_k)), torch.randint(1, 97, (1, tokens))
    assert_close(*before_and_after(model, lambda: model(input_ids=ids).logits), **CLOSE)


def test_adapters_that_differ_by_row():
    model, (ids, mask) = lora(task_type="CAUSAL_LM")(small()), batch(20, "left").values()
    model.add_adapter("second", lora_config())
    names = ["default", "second", "__base__"]
    assert_close(
        *before_and_after(model.eval(), lambda: prefill_and_step(model, ids, mask, adapter_names=names)), **CLOSE
    )


def test_an_adapter_that_starts_at_some_token():
    # On kv_b_proj it fails in the plain model.
    targets = ["q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b", "wk", "weights_proj"]
    options = dict(task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2], target_modules=targets)
    model, ids = lora(**options)(small()), torch.randint(3, 97, (2, 20))
    ids[0, 5:7] = ids[1, 12:14] = torch.tensor([1, 2])
    assert_close(*before_and_after(model, lambda: model(input_ids=ids).logits), **CLOSE)


@torch.no_grad()
def test_a_hook_runs_once_and_keeps_what_it_would_see_unpatched():
    model, ids, seen = small(), torch.randint(1, 97, (2, 20)), []
    layer = attentions(model)[0].kv_b_proj
    layer.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    model(ids)
    apply(model)
    model(ids)
    layer.weight.zero_()
    theirs, ours = seen
    assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])


def test_a_hook_on_every_module_takes_effect():
    model, ids = small(), torch.randint(1, 97, (2, 20))
    layer = attentions(model)[0].kv_b_proj
    with nn.modules.module.register_module_forward_hook(lambda module, _, x: x.tanh() if module is layer else None):
        assert_close(*before_and_after(model, lambda: model(ids).logits), **CLOSE)


TRAINED = {name: KINDS[name] for name in ("lora with a bias", "two loras", "dora", "tanh hook")} | {
    "lora with dropout": lora(lora_dropout=0.5),
    "backward hook": each(lambda layer: layer.register_full_backward_hook(lambda _, into, __: (into[0] * 3,))),
}


@pytest.mark.parametrize("top_k", [2, 7], ids=["lists", "mask"])
@pytest.mark.parametrize("kind", TRAINED)
def test_gradients(kind, top_k):
    model = TRAINED[kind](small(index_topk=top_k)).train()
    loss = language_loss(model, batch(37, "left"))
    torch.manual_seed(1)
    expected = gradients(model, loss)
    apply(model)
    torch.manual_seed(1)
    assert_same_gradients(gradients(model, loss), expected)


@pytest.mark.parametrize("stage", ["dense", "sparse"])
def test_the_indexer_loss_is_the_same_on_an_expanded_cache(stage):
    model, inputs = KINDS["bias"](small()).train(), batch(21, "left")
    patch = apply(model, indexer_loss=stage)

    def loss():
        return language_loss(model, inputs)() + patch.indexer_loss()

    expected = gradients(model, loss)
    hooked(lambda output: output.clone())(model)
    assert_same_gradients(gradients(model, loss), expected)


@pytest.mark.parametrize("kind", ["lora with a bias", "hooked lora", "tanh hook"])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_16_bit_models_are_as_accurate_as_before(kind, autocast):
    (ids, mask), make = batch(20, "left").values(), KINDS[kind]
    model = make(small(index_topk=64, initializer_range=0.1))
    exact = prefill_and_step(model, ids, mask)
    for name, parameter in model.named_parameters():
        if not autocast and "lora" not in name:
            parameter.data = parameter.data.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = before_and_after(model, lambda: prefill_and_step(model, ids, mask))
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora with a bias", "tanh hook"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_compiles_whole(kind, mode):
    model, ids = KINDS[kind](small()), torch.randint(1, 97, (1, 20))
    plain = copy.deepcopy(model)
    apply(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with mode():
        assert_close(compiled(input_ids=ids, use_cache=False).logits, plain(input_ids=ids).logits, **CLOSE)
