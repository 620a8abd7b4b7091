"""Under `accelerate`, released checkpoints and tiny random diffusion models give stock's results.

speech.wav is "The weather is very nice today" at 16 kHz, synthesised by Piper's voice of the LJ Speech data set. That
set is in the public domain, as is the photograph of Grace Hopper that comes with Matplotlib.
"""

import wave
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.testing import assert_close

import mie_ops
from support.accelerated import served
from support.hub import downloaded

pytestmark = pytest.mark.slow


@torch.no_grad()
def ours_and_stock(run):
    with served(everything=True) as calls:
        ours = run()
    assert calls.count
    return ours, run()


def photograph(size):
    image = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((size, size))
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, size, size, 3) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def test_dinov2_features():
    model, pixels = transformers.AutoModel.from_pretrained(downloaded("facebook/dinov2-small")), photograph(364)
    assert_close(*ours_and_stock(lambda: model(pixels).last_hidden_state), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_threshold_keeps_dinov2s_class_token():
    model, pixels = transformers.AutoModel.from_pretrained(downloaded("facebook/dinov2-small")), photograph(630)
    dense = model(pixels).pooler_output

    def cosine(**options):
        def attend(_, query, key, value, mask, scaling, **__):
            return mie_ops.adaptive_attention(query, key, value, scale=scaling, **options).transpose(1, 2), None

        transformers.AttentionInterface.register("sparse_test", attend)
        model.set_attn_implementation("sparse_test")
        return torch.cosine_similarity(model(pixels).pooler_output, dense)

    assert cosine(threshold=0.9, protect=[0]) > 0.98 > cosine(threshold=1, sparsity=0.8)


def test_whisper_transcript():
    folder = downloaded("openai/whisper-tiny")
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
    inputs = processor(samples.numpy(), sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    ours, stock = ours_and_stock(lambda: processor.batch_decode(model.generate(**inputs, language="en"))[0])
    assert ours == stock and "very nice today" in ours


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_padded_generation(cache):
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = ["The capital of France is", "Here is a list of the first few prime numbers, in order: 2, 3, 5, 7,"]
    inputs, options = tokenizer(prompts, padding=True, return_tensors="pt"), dict(max_new_tokens=8, do_sample=False)
    ours, stock = ours_and_stock(lambda: model.generate(**inputs, **options, cache_implementation=cache))
    assert torch.equal(ours, stock) and "Paris" in tokenizer.decode(ours[0])


@torch.no_grad()
def test_smollm2_in_bf16_is_as_close_to_f32_as_stock():
    """Deep in a model, errors are chance, so the two sides are only alike."""
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The first few primes are 2, 3, 5", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with served() as calls:
        ours = model(**prompt).logits
    stock, exact = model(**prompt).logits, model.float()(**prompt).logits
    assert calls.products == 211 and (ours - exact).norm() < 1.25 * (stock - exact).norm()


def inputs(*latent, text=(2, 9, 16), **rest):
    common = dict(encoder_hidden_states=torch.randn(text), timestep=torch.tensor([0.3, 0.7]))
    return dict(hidden_states=torch.randn(2, *latent)) | common | rest


PADDED = torch.arange(9) < torch.tensor([[9], [4]])
HEADS = dict(num_attention_heads=2, attention_head_dim=16, num_layers=1)
DIFFUSION = {
    "HunyuanVideoTransformer3DModel": lambda: (
        dict(
            HEADS, in_channels=4, out_channels=4, num_single_layers=1, num_refiner_layers=1, guidance_embeds=False,
            text_embed_dim=16, pooled_projection_dim=8, rope_axes_dim=(4, 6, 6),
        ),
        inputs(4, 2, 12, 12, encoder_attention_mask=PADDED, pooled_projections=torch.randn(2, 8)),
    ),
    "QwenImageTransformer2DModel": lambda: (
        dict(HEADS, in_channels=16, out_channels=4, joint_attention_dim=16, axes_dims_rope=(4, 6, 6)),
        inputs(36, 16, encoder_hidden_states_mask=PADDED, img_shapes=[(1, 6, 6)] * 2),
    ),
    "SD3Transformer2DModel": lambda: (
        dict(
            HEADS, sample_size=12, in_channels=4, out_channels=4, joint_attention_dim=16, caption_projection_dim=32,
            pooled_projection_dim=8, num_layers=2,
        ),
        inputs(4, 12, 12, pooled_projections=torch.randn(2, 8)),
    ),
    "CogVideoXTransformer3DModel": lambda: (
        dict(
            HEADS, in_channels=4, out_channels=4, time_embed_dim=8, text_embed_dim=16, sample_width=8, sample_height=8,
            sample_frames=5, max_text_seq_length=9,
        ),
        inputs(2, 4, 8, 8),
    ),
    "Flux2Transformer2DModel": lambda: (
        dict(
            HEADS, in_channels=4, num_single_layers=1, joint_attention_dim=16, timestep_guidance_channels=16,
            axes_dims_rope=(4, 4, 4, 4),
        ),
        inputs(36, 4, img_ids=torch.randint(6, (36, 4)), txt_ids=torch.zeros(9, 4), guidance=torch.ones(2)),
    ),
    "UNet2DConditionModel": lambda: (
        dict(
            block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        ),
        inputs(4, 12, 12, encoder_attention_mask=PADDED),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFUSION)
def test_diffusion_models(name):
    torch.manual_seed(0)
    config, given = DIFFUSION[name]()
    model, latents = getattr(diffusers, name)(**config).eval(), given.pop("hidden_states")
    assert_close(*ours_and_stock(lambda: model(latents, **given).sample), rtol=1e-4, atol=1e-4)
