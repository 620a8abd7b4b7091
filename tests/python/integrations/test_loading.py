"""`load` gives what transformers gives on the same values in f32, and keeps the weights as they are stored."""

import collections
import copy
import functools
import io
import itertools
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from mie_ops.integrations import UnsupportedError
from mie_ops.integrations.transformers import load
from mie_ops.integrations.transformers._loading.weight import StoredWeight
from support import stored
from support.lifetime import assert_freed_at_once

CLOSE = dict(rtol=1e-4, atol=1e-4)
PROMPT = torch.randint(2, 256, (2, 12), generator=torch.Generator().manual_seed(0))
RELEASED = ["v32-fp8", "glm-fp8", "glm-int4", "glm-int8", "glm-bf16", "v4-flash", "GptOss/mxfp4", "Qwen3/fp8"]
RELEASED += ["Qwen3Moe/fp8-ue8m0"]
OTHERS = ["v32-int4", "v32-int8", "Llama/int4", "Llama/fp8-block", "Qwen2/fp8-channel", "Mixtral/fp8-tensor"]
OTHERS += ["Qwen3Moe/mxfp4", "GptOss/bf16", "GPT2/bf16", "GPTNeoX/int8", "Phimoe/int8", "Gemma2/int8"]
LINEAR, EXPERTS = torch.ops.mie_ops.linear, torch.ops.mie_ops.experts
pytestmark = pytest.mark.filterwarnings("ignore:.*DeepseekV4 needs transformers")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def saved(kind, **sizes):
        sizes = (dict(num_hidden_layers=2) if kind[:3] in ("v32", "glm") else {}) | sizes
        return stored.save(kind, tmp_path_factory.mktemp("checkpoint"), **sizes)

    return saved


def both(folders):
    return load(folders[0], dtype=torch.float32), stored.stock(folders[1])


@torch.no_grad()
def logits(model, ids=PROMPT):
    return model(input_ids=ids).logits


def decided_answer(twin, tokens):
    """A prompt and its answer in which no pick, expert or token wins by so little that rounding could change it."""
    topk = torch.topk

    def watched(scores, k, dim=-1, **options):
        if k < scores.shape[dim]:
            last, first_left = topk(scores, k + 1, dim).values.movedim(dim, 0)[-2:]
            gaps.extend((last - first_left)[first_left > torch.finfo(scores.dtype).min].tolist())
        return topk(scores, k, dim, **options)

    for seed in itertools.count():
        prompt, gaps = torch.randint(2, 256, (1, tokens), generator=torch.Generator().manual_seed(seed)), []
        with mock.patch("torch.topk", watched), mock.patch("torch.Tensor.topk", watched):
            output = answer(twin, prompt)
            torch.cat(output.logits).topk(1)
        if min(gaps) > 2e-5:
            return prompt, output


def answer(model, prompt):
    return model.generate(prompt, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)


class Products(TorchFunctionMode):
    """Lists the shapes of the rows and the weight in each product, by the function that made it."""

    def __init__(self):
        super().__init__()
        self.shapes = collections.defaultdict(list)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.linear, torch.addmm, torch.bmm, torch._grouped_mm, LINEAR, EXPERTS):
            self.shapes[function].append((args[0].shape, args[1].shape))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [*RELEASED, *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)])
def test_greedy_tokens_are_the_twins(kind, files):
    model, twin = both(files(kind))
    # More than the picks, and in V4 than the window and a compressed row.
    prompt, expected = decided_answer(twin, 140 if kind == "v4-flash" else 40)
    with mock.patch.object(StoredWeight, "dequantize", side_effect=AssertionError("a weight was dequantised")):
        output = answer(model, prompt)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(output.logits, expected.logits, **CLOSE)


@pytest.mark.parametrize("kind", ["glm-fp8", "glm-bf16"])
def test_a_prompt_that_picks_every_key(kind, files, monkeypatch):
    monkeypatch.setattr("mie_ops.integrations.transformers._latent._EXPAND_FROM", 8)
    monkeypatch.setattr("mie_ops.integrations.transformers._latent._ROWS_AT_ONCE", 72)
    model, twin = both(files(kind))
    expected = logits(twin)
    assert_close(logits(model), expected, **CLOSE)
    # The first layer's weight holds bf16 values, which then go through `linear`.
    model.model.layers[0].self_attn.kv_b_proj.bfloat16()
    assert_close(logits(model), expected, **CLOSE)


@pytest.mark.parametrize("kind", RELEASED)
def test_every_product_of_a_16_bit_model_is_ours(kind, files, monkeypatch):
    monkeypatch.setattr(
        "mie_ops.integrations.transformers._loading.products._OUR_FLOATS", (torch.float32, torch.bfloat16)
    )
    model = load(files(kind)[0])
    assert model.dtype == torch.bfloat16
    if hasattr(model, "hf_quantizer"):
        assert model.get_memory_footprint() < 1.1 * (files(kind)[0] / "model.safetensors").stat().st_size
    with Products() as made:
        logits(model)
    # V4's hyper-connections have a few rows in f32.
    assert all(weight[0] <= 24 and kind == "v4-flash" for _, weight in made.shapes.pop(F.linear, ()))
    assert set(made.shapes) == ({LINEAR} if kind == "Qwen3/fp8" else {LINEAR, EXPERTS})


def test_16_bit_products_are_as_accurate_as_stock_and_with_amx_are_stock(files, monkeypatch):
    folder, twin = files("Qwen3/fp8")
    exact, theirs = logits(stored.stock(twin)), logits(stored.stock(twin, torch.bfloat16))
    assert (logits(load(folder)) - exact).norm() < 1.25 * (theirs - exact).norm()
    with torch.autocast("cpu"):
        cast = logits(load(folder, dtype="float32"))
    assert cast.dtype == torch.bfloat16 and (cast - exact).norm() < 1.25 * (theirs - exact).norm()
    monkeypatch.setattr("mie_ops.integrations.transformers._loading.products._OUR_FLOATS", (torch.float32,))
    assert torch.equal(logits(load(twin, dtype="bfloat16")), theirs)


@pytest.mark.parametrize("change", ["none", "hook", "lora"])
@pytest.mark.parametrize("kind", ["glm-fp8", "glm-int4", "glm-bf16"])
@torch.no_grad()
def test_decoding_reads_kv_b_proj_in_place(kind, change, files):
    def changed(model):
        torch.manual_seed(0)
        if change == "lora":
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False))
        if change == "hook":
            for layer in model.model.layers:
                layer.self_attn.kv_b_proj.register_forward_hook(lambda _, __, output: output * 0.5)
        return model

    model, twin = map(changed, both(files(kind)))
    cache = model(input_ids=PROMPT[:, :-1]).cache
    with Products() as made:
        step = model(input_ids=PROMPT[:, -1:], cache=cache).logits
    assert_close(step, logits(twin)[:, -1:], **CLOSE)
    shapes = made.shapes[LINEAR] + made.shapes[F.linear]
    # Only the two new tokens go through any weight, for each of four heads. None of the 24 latents does.
    assert max(rows[:-1].numel() for rows, _ in shapes) <= 8
    if kind != "glm-bf16":
        assert {weight[:2] for _, weight in shapes if len(weight) == 3} == {(4, 192), (4, 256)}


def test_experts_with_another_gate_run_one_by_one(files):
    model, twin = both(files("Qwen3Moe/fp8", hidden_act="gelu"))
    assert_close(logits(model), logits(twin), **CLOSE)


@pytest.mark.parametrize("width", [128, 160], ids=["whole blocks", "a block in both halves"])
def test_experts_that_are_stacked_in_the_files(width, files, tmp_path):
    state = stored.stock(files("Qwen3Moe/bf16", moe_intermediate_size=width)[1]).state_dict()
    tensors, config = dict(state), stored.read(files("Qwen3Moe/bf16", moe_intermediate_size=width)[1])[1]
    for key in [key for key in state if ".experts." in key]:
        parts, values = zip(*map(stored.formats.fp8, state[key]), strict=True)
        tensors[key], tensors[f"{key}_scale_inv"] = (torch.stack([x[leaf] for x in parts]) for leaf in parts[0])
        state[key] = torch.stack(values)
    folder = stored.write(tmp_path / "stored", tensors, config | dict(quantization_config=stored.formats.FP8_CONFIG))
    assert_close(*map(logits, both((folder, stored.write(tmp_path / "twin", state, config)))), **CLOSE)


def test_files_with_a_module_for_each_of_llama_4s_experts(files, tmp_path):
    tensors, config = stored.read(files("Llama4Text/bf16", intermediate_size_mlp=64)[1])
    stacks = {key: tensors.pop(key) for key in list(tensors) if ".experts." in key}
    names = {}
    for key, stack in stacks.items():
        module, parts = key.rpartition(".")[0], ["gate", "up"] if "gate_up" in key else ["down"]
        names[key] = [f"{module}.{expert}.{part}_proj.weight" for expert in range(4) for part in parts]
        tensors |= zip(names[key], stack.mT.flatten(0, 1).contiguous().chunk(len(names[key])), strict=True)
    tensors, twin = stored.quantised(tensors, "int8")
    for key, stack in stacks.items():
        twin[key] = torch.cat([twin.pop(name) for name in names[key]]).view(stack.mT.shape).mT.contiguous()
    folder = stored.write(tmp_path / "stored", tensors, config | dict(quantization_config=stored.FORMATS["int8"][1]))
    assert_close(*map(logits, both((folder, stored.write(tmp_path / "twin", twin, config)))), **CLOSE)


def trained(model, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options)).train()
    model(input_ids=PROMPT, labels=PROMPT).loss.backward()
    return model


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("glm-fp8", dict(target_modules=["q_b_proj", "kv_b_proj", "o_proj"])),
        ("GptOss/mxfp4", dict(target_modules=["q_proj"], target_parameters=["1.mlp.experts.down_proj"])),
        ("Qwen3Moe/int4", dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])),
        ("Qwen3/fp8", dict(target_modules="all-linear", use_dora=True)),
        pytest.param("v4-flash", dict(target_modules=["q_a_proj", "o_b_proj"]), marks=pytest.mark.slow),
    ],
)
def test_an_adapters_gradients_are_the_twins(kind, options, files):
    ours, theirs = (gradients(trained(model, **options)) for model in both(files(kind)))
    assert len(theirs) >= 4
    assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["Qwen3Moe/bf16", "GptOss/bf16"])
def test_float_weights_train(kind, files):
    models = both(files(kind))
    for model in models:
        model(input_ids=PROMPT, labels=PROMPT).loss.backward()
    assert_close(*map(gradients, models), rtol=1e-3, atol=1e-5)


def test_the_trainer_trains_an_adapter_that_loads_again(files, tmp_path):
    model = peft.prepare_model_for_kbit_training(load(files("Qwen3Moe/int4")[0]))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM"))
    before = logits(model)
    options = dict(max_steps=2, learning_rate=1e-2, use_cpu=True, gradient_checkpointing=True, save_strategy="no")
    data = [{"input_ids": ids, "labels": ids} for ids in PROMPT]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
    trainer.train()
    trainer.save_model()
    after = logits(model.eval())
    assert not torch.allclose(after, before, atol=1e-2)
    again = load(tmp_path, dtype=torch.float32)
    assert_close(logits(again), after, **CLOSE)
    again.save_pretrained(tmp_path / "again")
    assert_close(logits(load(tmp_path / "again", dtype=torch.float32)), after, **CLOSE)


@pytest.mark.parametrize("kind", ["Qwen3/fp8", "Qwen3/int8"])
def test_nothing_writes_to_a_stored_weight(kind, files, tmp_path):
    model = trained(load(files(kind)[0]), target_modules=["q_proj"]).eval()
    expected, layer = logits(model), model.base_model.model.model.layers[0].mlp.up_proj
    for write in (
        model.merge_adapter,
        lambda: model.merge_and_unload(safe_merge=True),
        lambda: layer.weight.data.__setitem__(0, 0),
        lambda: setattr(layer.weight, "data", torch.zeros(layer.weight.shape, dtype=layer.weight.dtype)),
        lambda: torch._foreach_zero_([layer.weight]),
        lambda: torch.add(layer.weight, 1, out=layer.weight),
    ):
        with pytest.raises(UnsupportedError, match="stays as it is stored"):
            write()
    with pytest.raises(UnsupportedError, match=r"q_proj\.weight has been replaced or wrapped"):
        model.base_model.model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["v4-flash", "glm-int4", "glm-int8", "GptOss/mxfp4", "Qwen3Moe/fp8-ue8m0"])
def test_a_stored_weight_reads_as_its_values(kind, files):
    model, twin = both(files(kind))
    for name, weight in twin.state_dict().items():
        assert torch.equal(model.get_parameter_or_buffer(name), weight), name


def test_casts_and_copies_keep_the_stored_weights(files):
    folder = files("Qwen3Moe/fp8-ue8m0")[0]
    model, expected = load(folder), logits(load(folder, dtype=torch.float32))
    size = model.get_memory_footprint()
    with torch.inference_mode():
        assert isinstance(model.state_dict()["model.layers.0.self_attn.q_proj.weight"].to(torch.float16), StoredWeight)
    assert torch.equal(logits(model.to(torch.float32)), expected) and model.get_memory_footprint() < 1.3 * size
    torch.save(model, pickled := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        model.lm_head.weight.data.zero_()
        assert torch.equal(logits(twin), expected)
    model.model.layers[0].mlp.experts.down_proj.scale.zero_()
    model.load_state_dict(twin.state_dict())
    assert torch.equal(logits(model), expected)


def test_deleting_a_model_frees_its_weights(files):
    assert_freed_at_once(lambda: load(files("glm-fp8")[0]), lambda model: model._mie_ops_patch, logits)


@pytest.mark.parametrize("kind", [*RELEASED, "Mixtral/fp8-tensor", "Gemma2/int8"])
def test_saving_gives_the_files_back(kind, files, tmp_path):
    folder = files(kind)[0]
    model, (tensors, config) = load(folder, dtype=torch.float32), stored.read(folder)
    model.save_pretrained(tmp_path)
    saved, saved_config = stored.read(tmp_path)
    assert saved.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert saved[key].dtype in (tensor.dtype, torch.float32 if tensor.dtype == torch.bfloat16 else None)
        assert torch.equal(saved[key].double(), tensor.double()), key
    assert config.get("quantization_config", {}).items() <= saved_config.get("quantization_config", {}).items()
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_shards_in_the_folder_that_was_loaded(files, tmp_path):
    shutil.copytree(files("v32-fp8")[0], tmp_path, dirs_exist_ok=True)
    model = load(tmp_path)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected) and torch.equal(logits(load(tmp_path)), expected)
    model.save_pretrained(tmp_path / "shards", max_shard_size="300KB", save_original_format=False)
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 8
    assert torch.equal(logits(load(str(tmp_path), subfolder="shards")), expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(torch_dtype=torch.float32, device_map="auto", low_cpu_mem_usage=True, trust_remote_code=True),
        dict(dtype="float32", device_map={"": torch.device("cpu")}, revision="main", attn_implementation="mie_ops"),
        dict(dtype=torch.float32, device_map="cpu", quantization_config=None, attn_implementation="eager"),
    ],
)
def test_options_as_users_pass_them(options, files):
    folder, twin = files("v32-fp8")
    registry = dict(AUTO_QUANTIZER_MAPPING)
    model, report = load(folder, output_loading_info=True, index_topk=64, **options)
    assert not any(report.values()) and model.config.index_topk == 64 and registry == AUTO_QUANTIZER_MAPPING
    assert model.config._attn_implementation == options.get("attn_implementation", "mie_ops")
    assert_close(logits(model), logits(stored.stock(twin)), **CLOSE)


def test_a_given_config_is_left_alone(files):
    folder = files("Qwen3/fp8")[0]
    config = transformers.AutoConfig.from_pretrained(folder)
    before = config.to_dict()
    assert load(folder, config=config, dtype="auto").is_quantized and config.to_dict() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(device_map="cuda"), "device_map is 'cuda'"),
        (dict(device_map={"model": "cpu", "lm_head": "disk"}), "device_map"),
        (dict(device_map=0), "device_map is 0"),
        (dict(dtype=torch.float64), "dtype is torch.float64"),
        (dict(quantization_config={"quant_method": "fp8"}), "no quantization_config"),
        (dict(tp_plan="auto"), "no tp_plan"),
    ],
)
def test_options_that_are_refused(options, cause, files):
    with pytest.raises(UnsupportedError, match=cause):
        load(files("Qwen3/fp8")[0], **options)


QUERY, EXPERT = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts.2.up_proj"
BYTES = torch.zeros(128, 160, dtype=torch.int8)


@pytest.mark.parametrize(
    ("changes", "described", "cause"),
    [
        ({}, dict(quant_method="awq"), "'awq'"),
        ({}, None, "describes no e4m3 weights"),
        ({}, stored.formats.FP8_CONFIG | dict(weight_block_size=[64, 64]), "blocks that quantization_config describes"),
        ({f"{QUERY}.weight_zero_point": BYTES}, {}, "zero points"),
        ({f"{EXPERT}.weight_g_idx": BYTES}, {}, "activation orders"),
        ({f"{QUERY}.weight_scale_inv": None}, {}, "no scale"),
        ({f"{QUERY}.weight": BYTES.view(torch.float8_e5m2)}, {}, "F8_E5M2"),
        ({f"{QUERY}.weight": BYTES[:100].view(torch.float8_e4m3fn)}, {}, r"needs \[128, 160\] values"),
        ({f"{EXPERT}.weight": None}, {}, "one for each expert"),
        ({f"{EXPERT}.weight": torch.zeros(160, 160)}, {}, "all in one format"),
        ({f"{QUERY}.weight": None}, {}, f"nothing for {QUERY}"),
        ({"model.embed_tokens.weight": BYTES, "model.embed_tokens.scale": torch.ones(1)}, {}, "Embedding must"),
    ],
)
def test_files_that_are_refused_before_any_weight_is_read(changes, described, cause, files, tmp_path):
    tensors, config = stored.read(files("Qwen3Moe/fp8-ue8m0")[0])
    config["quantization_config"] = None if described is None else described or config["quantization_config"]
    stored.write(tmp_path, {key: x for key, x in (tensors | changes).items() if x is not None}, config)
    registry = dict(AUTO_QUANTIZER_MAPPING)
    reading = mock.patch.object(transformers.PreTrainedModel, "_load_pretrained_model", side_effect=AssertionError)
    with reading, pytest.raises(UnsupportedError, match=cause):
        load(tmp_path)
    assert registry == AUTO_QUANTIZER_MAPPING


@pytest.mark.slow
def test_compiles_whole(files):
    model = load(files("glm-fp8", num_hidden_layers=1, first_k_dense_replace=0)[0], dtype=torch.float32)
    torch.compiler.reset()
    with mock.patch.object(StoredWeight, "dequantize", side_effect=AssertionError("a weight was dequantised")):
        assert_close(
            logits(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")), logits(model), **CLOSE
        )
