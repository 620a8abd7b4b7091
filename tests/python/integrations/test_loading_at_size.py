"""`load` on real weights, and the memory that it takes."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from mie_ops.integrations.transformers import load
from support import stored
from support.footprint import footprints
from support.hub import downloaded
from support.process import in_new_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smol():
    folder = Path(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    return folder, tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "mxfp4"])
@torch.no_grad()
def test_real_weights_answer_as_their_twin(name, smol, tmp_path):
    folder, tokenizer, prompt = smol
    tensors, config = stored.read(folder)
    tensors, values = stored.quantised(tensors, name)
    stored.write(tmp_path, tensors, config | dict(quantization_config=stored.FORMATS[name][1]))
    options = dict(max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    output = load(tmp_path, dtype=torch.float32).generate(**prompt, **options)
    (tmp_path / "model.safetensors").unlink()

    twin = transformers.LlamaForCausalLM.from_pretrained(
        None, config=transformers.AutoConfig.from_pretrained(folder), state_dict=values, dtype=torch.float32
    )
    expected = twin(output.sequences[:, :-1], logits_to_keep=len(output.logits)).logits[0]
    assert torch.equal(expected.argmax(1), output.sequences[0, -len(expected) :])
    torch.testing.assert_close(torch.cat(output.logits), expected, rtol=1e-4, atol=5e-4)
    assert "Paris" in tokenizer.decode(output.sequences[0])


def small_and_large(kind, experts, folder):
    small, _ = stored.save(kind, folder, hidden_size=1024, moe_intermediate_size=256, vocab_size=8192)
    tensors, config = stored.read(small)
    # Quantising as many experts would take far longer than copying one.
    for key, tensor in list(tensors.items()):
        if ".experts.0." in key:
            tensors |= {key.replace("experts.0", f"experts.{expert}"): tensor.clone() for expert in range(8, experts)}
        elif re.search(r"\.gate\.(weight|\w*bias)$", key):
            tensors[key] = torch.cat([tensor] * (experts // 8))
    return small, stored.write(folder / "large", tensors, config | dict(n_routed_experts=experts))


def test_a_model_takes_the_memory_of_its_files(tmp_path):
    experts = {"v32-fp8": 192, "v4-flash": 192, "glm-bf16": 96}
    pairs = [small_and_large(kind, count, tmp_path / kind) for kind, count in experts.items()]
    sizes = [(large / "model.safetensors").stat().st_size for _, large in pairs]
    measured = in_new_process(footprints, pairs)
    shutil.rmtree(tmp_path)
    for kind, size, (peak, kept, stack) in zip(experts, sizes, measured, strict=True):
        print(f"{kind}: {size / 2**20:.0f} MiB of files, peak {peak / size:.3f}, afterwards {kept / size:.3f}")
        assert size > 250 << 20
        assert peak < 1.15 * size + stack and 0.9 * size < kept < 1.1 * size, kind
