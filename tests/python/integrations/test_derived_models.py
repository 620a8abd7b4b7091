"""The models that derive from DeepSeek-V3.2, and wrappers around a model, before and after `apply`."""

import copy

import peft
import pytest
import torch
import transformers
from test_transformers_models import CLOSE, LATENT, Recorder, batch, before_and_after, build
from torch.testing import assert_close

from mie_ops.integrations import UnsupportedError, undo
from mie_ops.integrations.transformers import apply

SHARING = dict(indexer_types=["full", "shared", "full"])
FAMILIES = {
    "AXK2": {},
    "Dots3NoteText": dict(
        layer_types=["indexed_attention", "sliding_attention", "indexed_attention"], sliding_window=5,
        shared_experts_intermediate_size=16,
    ),
    "HYV4": dict(SHARING, hc_mult=2),
    "HYV4VLText": dict(
        SHARING, hc_mult=2, rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    ),
    "MistralLarge4Text": dict(SHARING, no_rope_layers=[1, 1, 0], kv_source_layers=[0, 0, 2]),
    "Glm5NextText": dict(
        layer_types=["indexed_attention", "linear_attention", "indexed_attention"], qk_rope_head_dim=0, index_kpool=4,
        index_topk=8, linear_head_dim=8, linear_num_heads=2, hc_mult=2, hc_sinkhorn_iters=2,
    ),
}  # fmt: skip


def build_derived(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**LATENT | FAMILIES[family])
    model = getattr(transformers, f"{family}Model")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "compress_ape", "compress_gate", "k_norm.bias")):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.fixture(params=FAMILIES)
def model(request):
    return build_derived(request.param)


@pytest.mark.parametrize("padding", ["none", "left", "inside"])
@pytest.mark.parametrize("is_static", [False, True])
def test_prefill_and_decoding(model, padding, is_static):
    ids, mask = (torch.nn.functional.pad(x, (0, 3), value=1) for x in batch(28, padding).values())

    def run():
        cache = (
            transformers.StaticCache(model.config, 40) if is_static else transformers.DynamicCache(config=model.config)
        )
        steps = [(0, 2), (2, 28), (28, 29), (29, 30), (30, 31)]
        states = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).last_hidden_state for a, b in steps]
        return torch.cat(states, 1)[mask == 1]

    assert_close(*before_and_after(model, run), **CLOSE)


@torch.no_grad()
def test_it_runs_on_our_operators_until_undone(model):
    ids = torch.randint(1, 97, (1, 40))
    expected, patch = model(ids).last_hidden_state, apply(model)
    twin = copy.deepcopy(model)
    patch.undo()
    with Recorder() as recorder:
        assert torch.equal(model(ids).last_hidden_state, expected) and not recorder.ours
        assert_close(twin(ids).last_hidden_state, expected, **CLOSE)
    assert recorder.ours == {"lightning_indexer", "npu_sparse_flash_attention"}


@pytest.mark.parametrize("model", ["AXK2", "HYV4"], indirect=True)
@torch.no_grad()
def test_a_long_prompt_makes_nothing_square(model):
    apply(model)
    with Recorder() as recorder:
        model(torch.randint(1, 97, (1, 2100)))
    assert recorder.largest < 2100 * 2100 // 4


def with_lora(model):
    config = peft.LoraConfig(target_modules=["q_b_proj", "kv_b_proj", "wk"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    "wrap",
    [with_lora, pytest.param(lambda model: torch.compile(model, backend="eager"), marks=pytest.mark.slow)],
    ids=["peft", "compiled"],
)
@torch.no_grad()
def test_wrappers(wrap):
    model, ids = build("DeepseekV32", num_hidden_layers=1), torch.randint(1, 97, (1, 20))
    wrapper = wrap(model)
    expected = wrapper(ids, use_cache=False).logits
    assert apply(wrapper) is apply(model)
    with torch.profiler.profile() as profile:
        assert_close(wrapper(ids, use_cache=False).logits, expected, **CLOSE)
    assert "mie_ops::lightning_indexer" in {event.name for event in profile.events()}
    undo(wrapper)
    assert model.config._attn_implementation == "sdpa"


@torch.no_grad()
def test_the_implementations_name_alone_is_refused(model):
    apply(model).undo()
    model.set_attn_implementation("mie_ops")
    with pytest.raises(UnsupportedError, match=r"transformers\.apply"):
        model(torch.randint(1, 97, (1, 9)))


@torch.no_grad()
def test_decoding_never_widens_a_whole_weight_nor_misses_a_change_to_it():
    model = build("DeepseekV32", num_hidden_layers=1, num_attention_heads=64, num_key_value_heads=64, kv_lora_rank=1024)
    ids, weight = torch.randint(1, 97, (8, 1)), model.bfloat16().model.layers[0].self_attn.kv_b_proj.weight
    plain = copy.deepcopy(model)
    apply(model)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes
    for changed in (model, plain):
        changed.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
    assert (model(ids).logits - plain(ids).logits).norm() < 0.03 * plain(ids).logits.norm()
