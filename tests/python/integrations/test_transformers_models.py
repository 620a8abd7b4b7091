"""Tiny random models give the same outputs before and after `apply`, which makes transformers our reference."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mie_ops.integrations import UnsupportedError, undo
from mie_ops.integrations._patching.versions import installed
from mie_ops.integrations.transformers import apply
from support.compiled import Compiled
from support.lifetime import assert_freed_at_once

# With 32 indexer heads no score is exactly 0, so there are no ties for the two sides to break differently.
COMMON = dict(
    vocab_size=97, hidden_size=32, moe_intermediate_size=16, num_attention_heads=4, q_lora_rank=16, n_routed_experts=4,
    num_experts_per_tok=2, index_n_heads=32, index_head_dim=16, initializer_range=0.2, pad_token_id=0,
    eos_token_id=None, num_hidden_layers=3,
)  # fmt: skip
LATENT = dict(
    COMMON, intermediate_size=32, num_key_value_heads=4, kv_lora_rank=24, qk_rope_head_dim=8, qk_nope_head_dim=12,
    v_head_dim=20, n_group=1, topk_group=1, index_topk=7, first_k_dense_replace=2,
)  # fmt: skip
V4 = dict(
    COMMON, head_dim=32, partial_rotary_factor=0.25, sliding_window=6, o_groups=2, o_lora_rank=8, index_topk=3,
    hc_mult=2, hc_sinkhorn_iters=2, mlp_layer_types=["moe"] * 3,
    layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
)  # fmt: skip
FAMILIES = {
    "DeepseekV32": LATENT,
    "GlmMoeDsa": dict(LATENT, indexer_types=["full", "shared", "full"]),
    "DeepseekV4": V4,
}
# tests/versions/run.sh also runs this file on older releases.
HAS_V4 = installed("transformers") >= (5, 26)
needs_v4 = pytest.mark.skipif(not HAS_V4, reason="DeepseekV4 needs transformers 5.26")
PATCHED = ["DeepseekV32", "GlmMoeDsa", pytest.param("DeepseekV4", marks=needs_v4)]
CLOSE = dict(rtol=1e-4, atol=1e-4)


def build(family, **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family] | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            torch.nn.init.normal_(parameter)
    return model


def batch(tokens, padding):
    ids, mask = torch.randint(1, 97, (3, tokens)), torch.ones(3, tokens, dtype=torch.long)
    for row, count in enumerate((0, 5, tokens - 2)):
        hidden = {"none": slice(0), "left": slice(count), "right": slice(tokens - count, None)}
        mask[row, hidden.get(padding, slice(1, 1 + count))] = 0
    return dict(input_ids=ids * mask, attention_mask=mask)


def before_and_after(model, run):
    with torch.no_grad():
        expected = run()
        with apply(model):
            return run(), expected


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.largest = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "mie_ops":
            self.ours.add(op._opname)
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.fixture(params=PATCHED)
def model(request):
    return build(request.param)


@pytest.mark.parametrize("padding", ["none", "left", "right", "inside"])
def test_prefill(model, padding):
    inputs = batch(37, padding)
    assert_close(*before_and_after(model, lambda: model(**inputs).logits[inputs["attention_mask"] == 1]), **CLOSE)


@pytest.mark.parametrize("tokens", [1, 3, 4, 8])
def test_prompts_shorter_than_the_window_and_the_picks(model, tokens):
    ids = torch.randint(1, 97, (1, tokens))
    assert_close(*before_and_after(model, lambda: model(ids, use_cache=False).logits), **CLOSE)


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ("none", {}),
        ("left", {}),
        ("inside", {}),
        ("left", {"cache_implementation": "static"}),
        ("none", {"cache_implementation": "static"}),
        ("left", {"num_beams": 2}),
        ("left", {"prefill_chunk_size": 5}),
    ],
    ids=str,
)
def test_generate(model, padding, options):
    inputs = batch(13, padding)

    def run():
        out = model.generate(**inputs, **options, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        return out.sequences, out.logits

    assert_close(*before_and_after(model, run), **CLOSE)


def test_a_cache_carries_over_between_the_patched_and_the_plain_model(model):
    ids = torch.randint(1, 97, (2, 30))
    with torch.no_grad():
        expected, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
        first = model(ids[:, :11], cache=cache).logits
        with apply(model):
            second = model(ids[:, 11:21], cache=cache).logits
        assert_close(torch.cat((first, second, model(ids[:, 21:], cache=cache).logits), 1), expected, **CLOSE)


@pytest.mark.parametrize("family", ["DeepseekV32", "GlmMoeDsa"])
def test_packed_sequences(family):
    model, ids = build(family), torch.randint(1, 97, (1, 30))
    positions = torch.cat([torch.arange(length) for length in (11, 2, 17)])[None]
    inputs = dict(position_ids=positions, cu_seq_lens_q=torch.tensor([0, 11, 13, 30], dtype=torch.int32))
    assert_close(*before_and_after(model, lambda: model(ids, use_cache=False, **inputs).logits), **CLOSE)


@needs_v4
def test_v4_windows_stop_where_positions_restart():
    model, ids, positions = build("DeepseekV4"), torch.randint(1, 97, (1, 30)), torch.arange(30)[None] % 17
    assert_close(*before_and_after(model, lambda: model(ids, position_ids=positions, use_cache=False).logits), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
@pytest.mark.parametrize("family", PATCHED)
def test_16_bit_models_are_as_accurate_as_before(family, dtype):
    # Every key and expert is picked, so that rounding cannot flip a choice.
    model, inputs = build(family, index_topk=64, num_experts_per_tok=4, initializer_range=0.1), batch(29, "left")

    def run():
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            return model(**inputs).logits[inputs["attention_mask"] == 1].float()

    exact = model(**inputs).logits[inputs["attention_mask"] == 1]
    if dtype != "autocast":
        model.to(dtype)
    ours, theirs = before_and_after(model, run)
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


def test_a_long_prompt_runs_on_our_operators_and_makes_nothing_square(model):
    ids = torch.randint(1, 97, (1, 2100))
    patch = apply(model)
    with torch.no_grad(), Recorder() as recorder:
        model(ids)
    assert recorder.ours == set(patch.replaced.values())
    assert recorder.largest < 2100 * 2100 // 4


def test_a_prompt_that_goes_through_in_pieces(monkeypatch):
    monkeypatch.setattr("mie_ops.integrations.transformers._latent._ROWS_AT_ONCE", 1)
    test_prefill(build("DeepseekV32"), "left")


@pytest.mark.parametrize(
    ("tokens", "padding", "cache", "value_size", "is_dense"),
    [
        (256, slice(0), "dynamic", 12, True),
        (300, slice(0), "static", 28, True),
        (300, slice(270, None), "dynamic", 20, True),
        (300, slice(1), "dynamic", 20, False),
        (300, slice(0), "used", 20, False),
    ],
    ids=str,
)
def test_queries_that_pick_every_key_attend_densely(tokens, padding, cache, value_size, is_dense, monkeypatch):
    monkeypatch.setattr("mie_ops.integrations.transformers._latent._ROWS_AT_ONCE", 1600)
    model = build("GlmMoeDsa", index_topk=260, v_head_dim=value_size)
    ids, mask = torch.randint(1, 97, (2, tokens)), torch.ones(2, tokens, dtype=torch.long)
    mask[1, padding] = 0

    def run():
        past = transformers.StaticCache(model.config, 310) if cache == "static" else None
        start = 9 if cache == "used" else 0
        if start:
            past = model(ids[:, :start]).cache
        return model(ids[:, start:], mask, cache=past).logits[mask[:, start:] == 1]

    with Recorder() as recorder:
        assert_close(*before_and_after(model, run), **CLOSE)
    assert ("attention" in recorder.ours) == is_dense


def test_an_adapter_on_the_absorbed_projection_takes_effect():
    model = build("DeepseekV32")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, __, output: output + output.roll(1, -1))
    test_prefill(model, "none")


@pytest.mark.slow
@pytest.mark.parametrize("family", PATCHED[1:])
def test_compiles_to_one_graph_for_every_length(family):
    # V4's top-k follows the length until it is 7.
    model = build(family, experts_implementation="batched_mm", index_topk=7)
    # One layer, with an indexer, keeps the tracing short.
    model.model.layers = model.model.layers[1:2] if family == "DeepseekV4" else model.model.layers[:1]
    plain, compiled = copy.deepcopy(model), Compiled(lambda **inputs: model(**inputs, use_cache=False).logits)
    apply(model)
    for tokens in (19, 22, 41):
        inputs = batch(tokens, "left")
        real = inputs["attention_mask"] == 1
        with torch.no_grad():
            assert_close(compiled.run(inputs)[0][real], plain(**inputs).logits[real], **CLOSE)
    assert compiled.graphs == 1


def test_padding_is_not_taken_for_lengths_given_for_totals(model):
    """The totals of 4 and 8 real tokens sum to the 16 of the batch."""
    mask = (torch.arange(8) >= torch.tensor([[4], [0]])).long()
    ids = torch.randint(1, 97, (2, 8))
    assert_close(*before_and_after(model, lambda: model(ids, mask).logits[mask == 1]), **CLOSE)


@pytest.mark.parametrize("family", PATCHED)
def test_deleting_a_patched_model_frees_its_weights(family):
    assert_freed_at_once(lambda: build(family), apply, lambda model: model(**batch(9, "left")))


def test_undo_restores_everything_and_the_state_dict_never_changes(model):
    ids, state, implementation = torch.randint(1, 97, (1, 20)), model.state_dict(), model.config._attn_implementation
    expected = model(ids).logits
    patch = apply(model)
    assert apply(model) is patch
    assert "model.layers.2.self_attn" in patch.replaced and "lightning_indexer" in str(patch)
    assert model.config._attn_implementation in transformers.AttentionInterface()
    assert model.config._attn_implementation in transformers.AttentionMaskInterface()
    assert [(k, v.data_ptr()) for k, v in model.state_dict().items()] == [(k, v.data_ptr()) for k, v in state.items()]
    patch.undo()
    patch.undo()
    with Recorder() as recorder:
        assert torch.equal(model(ids).logits, expected)
    assert not recorder.ours and not patch.replaced and model.config._attn_implementation == implementation


def test_copies_and_models_that_share_a_config_are_independent(model, tmp_path):
    ids, sibling = torch.randint(1, 97, (1, 20)), type(model)(model.config).eval()
    expected = model(ids).logits
    apply(model)
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    for twin in copies:
        assert_close(twin(ids).logits, expected, **CLOSE)
        undo(twin)
    with Recorder() as recorder:
        sibling(ids)
        for twin in (*copies, type(model).from_pretrained(tmp_path)):
            assert_close(twin(ids).logits, expected, **CLOSE)
    assert not recorder.ours


def test_what_cannot_be_served_is_refused(model):
    ids = torch.randint(1, 97, (1, 9))
    apply(model)
    with pytest.raises(UnsupportedError, match="output_attentions"):
        model(ids, output_attentions=True)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(UnsupportedError, match="dropout"):
        model.train()(ids)


@pytest.mark.skipif(HAS_V4, reason="later releases pack one row, by cu_seq_lens_q")
@pytest.mark.parametrize("compiled", [False, True])
def test_rows_packed_by_their_positions(compiled):
    model, ids = build("GlmMoeDsa", first_k_dense_replace=3), torch.randint(1, 97, (3, 30))
    positions = torch.arange(30) % torch.tensor([[11], [30], [1]])
    with torch.no_grad():
        expected = model(ids, position_ids=positions, use_cache=False).logits
        apply(model)
        run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
        assert_close(run(ids, position_ids=positions, use_cache=False).logits, expected, **CLOSE)


@pytest.mark.skipif(HAS_V4, reason="later releases have it")
def test_an_older_v4_is_refused():
    with pytest.raises(UnsupportedError, match=r"DeepseekV4 needs transformers 5\.26"):
        apply(build("DeepseekV4"))


def test_a_dense_mask_is_refused():
    model = build("DeepseekV4", layer_types=["sliding_attention"] * 3) if HAS_V4 else build("DeepseekV32")
    apply(model)
    with pytest.raises(UnsupportedError, match="2D padding mask"):
        model(torch.ones(1, 5, dtype=torch.long), attention_mask=torch.zeros(1, 1, 5, 5))


@pytest.mark.parametrize(
    ("family", "layers"),
    [("DeepseekV32", None), ("GlmMoeDsa", None)]
    + [pytest.param("DeepseekV4", [kind] * 3, marks=needs_v4) for kind in V4["layer_types"]],
)
def test_the_implementations_name_alone_is_refused(family, layers):
    model = build(family, **{"layer_types": layers} if layers else {})
    apply(model).undo()
    model.set_attn_implementation("mie_ops")
    with pytest.raises(UnsupportedError, match=r"transformers\.apply"):
        model(torch.randint(1, 97, (1, 24)))


@pytest.mark.parametrize(
    ("kind", "method"), [("Attention", "forward"), ("Attention", "expand_kv"), ("Indexer", "forward")]
)
def test_a_subclass_is_refused_if_the_patch_would_drop_its_method(kind, method):
    model = build("DeepseekV32")
    module = next(x for x in model.modules() if type(x).__name__.endswith(kind))
    module.__class__ = type("Custom", (type(module),), {})
    apply(model).undo()
    setattr(type(module), method, lambda *args, **kwargs: None)
    with pytest.raises(UnsupportedError, match=f"Custom.{method} is not the library's own"):
        apply(model)


@needs_v4
def test_a_hook_on_v4s_scores_is_refused():
    model = build("DeepseekV4")
    apply(model)
    model.model.layers[1].self_attn.compressor.indexer.scorer.register_forward_hook(lambda _, __, scores: -scores)
    with pytest.raises(UnsupportedError, match="hook on an indexer's scorer"):
        model(torch.randint(1, 97, (1, 24)))


def test_other_models_and_versions_are_refused(model, monkeypatch):
    with pytest.raises(UnsupportedError, match=r"Linear is not supported.*DeepseekV32"):
        apply(torch.nn.Linear(1, 1))
    monkeypatch.setattr("transformers.__version__", "5.2.7")
    with pytest.raises(UnsupportedError, match=r"transformers 5\.2\.7 is not supported.*5\.24 to 5\.27"):
        apply(model)
