"""Weights stay as the files store them, and files that differ from their configuration are refused."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import engine
import mie_ops
from checkpoints import formats
from mie_ops.integrations._stored import read
from mie_ops.integrations.vllm._weights import Share, Weights
from tiny import RELEASED, RELEASED_FAMILIES


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure_loading(options):
    from vllm import LLM
    from vllm.v1.worker.cpu_worker import CPUWorker

    import mie_ops.integrations.vllm._models  # noqa: F401

    figures = {}

    def load_model(worker, *args, load=CPUWorker.load_model, **kwargs):
        Path("/proc/self/clear_refs").write_text("5")
        before, before_own = resident("VmRSS"), resident("RssAnon")
        load(worker, *args, **kwargs)
        figures.update(peak=resident("VmHWM") - before, kept=resident("RssAnon") - before_own)

    with mock.patch.object(CPUWorker, "load_model", load_model):
        LLM(**options)
    return figures


@pytest.mark.parametrize("kind", ["glm-fp8", "v4-flash"])
def test_loading_takes_the_memory_of_the_files(kind, tmp_path):
    """Like a release, the checkpoint has many files. Its experts are copies of one, which are quick to make."""
    count, sizes = 96, dict(hidden_size=1024, moe_intermediate_size=1024, num_nextn_predict_layers=0)
    sizes |= dict(n_routed_experts=2, num_experts_per_tok=2)
    checkpoints.save(kind, tmp_path, **RELEASED | RELEASED_FAMILIES[kind.split("-")[0]] | sizes)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    expert = {name: tensor for name, tensor in tensors.items() if ".experts.0." in name}
    for name, tensor in tensors.items():
        if re.search(r"\.gate\.(weight|bias|e_score)", name):
            tensors[name] = torch.cat(count // 2 * [tensor])
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "0.safetensors")
    for index in range(2, count):
        copies = {name.replace(".experts.0.", f".experts.{index}."): tensor for name, tensor in expert.items()}
        save_file(copies, tmp_path / f"{index}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | dict(n_routed_experts=count)))

    files = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    figures = engine.run(_measure_loading, tmp_path, dtype="bfloat16")
    shutil.rmtree(tmp_path)
    assert 0.9 * files < figures["kept"] < 1.1 * files and figures["peak"] < 1.15 * files


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mlp.experts.3.up_proj.weight_scale_inv", None, r"lacks scales for model.layers.1.mlp.experts.\*.gate_proj"),
        ("self_attn.o_proj.weight", torch.bfloat16, "o_proj is torch.bfloat16 .* must be e4m3"),
    ],
    ids=["a tensor is missing", "a tensor is not quantised"],
)
def test_files_that_differ_from_their_configuration_are_refused(checkpoint, tmp_path, name, change, message):
    folder, name = checkpoint("v32-fp8").folder, f"model.layers.1.{name}"
    tensors = load_file(folder / "model.safetensors")
    tensor = tensors.pop(name)
    save_file(tensors | ({name: tensor.to(change)} if change else {}), tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(ValueError, match=f"mie_ops: .*{message}"):
        engine.generate(tmp_path)


FORMATS = {
    "fp8": (formats.fp8, formats.FP8_CONFIG),
    "int4": (formats.int4, formats.int4_config([])),
    "int8": (formats.int8, formats.int8_config([])),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kept", [(576, 384), (288, 384), (96, 384), (576, 192), (576, 96)], ids=str)
def test_a_ranks_share_may_start_inside_a_block(name, kept):
    torch.manual_seed(0)
    quantise, config = FORMATS[name]
    form, sizes = read(config).format_of("any"), 2 ** (4 * torch.rand(576, 1) + 4 * torch.rand(384))
    parts = [quantise(torch.randn(576, 384) * sizes) for _ in range(2)]
    for rank in range(576 * 384 // (kept[0] * kept[1])):
        share = Share.of((576, 384), kept, rank)
        weights = Weights("any", form, torch.float32, [share, share])
        for part, (stored, _) in enumerate(parts):
            weights.load(weights.weight, stored[form.weight_name], part)
            weights.load(weights.scale, stored[form.scale_name], part)
        expected = torch.cat([values[share.rows][:, share.columns] for _, values in parts])
        torch.testing.assert_close(mie_ops.linear(torch.eye(kept[1]), weights.weight, weights.scale).T, expected)


def test_a_share_of_too_few_columns_is_refused():
    form = read(formats.FP8_CONFIG).format_of("any")
    with pytest.raises(ValueError, match=r"tensor_parallel_size leaves each rank 48 columns of down"):
        Weights("down", form, torch.float32, [Share.of((128, 384), (128, 48), 0)])
