"""`accelerate` reaches the fused operators that torch.nn's transformer layers run at inference."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.accelerated import served

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

TOKENS = 24
FUTURE = torch.ones(TOKENS, TOKENS).triu(1).bool()
PADDING = torch.arange(TOKENS) >= torch.tensor([[TOKENS], [9], [1]])
MASKS = {
    "none": (None, None),
    "causal": (FUTURE, None),
    "padding": (None, PADDING),
    "both": (FUTURE, PADDING),
    "rows without keys": (FUTURE, PADDING.flip(1)),
}


def tokens(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(3, TOKENS, 32).to(dtype)


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module.eval()


@torch.no_grad()
def compare(run, **tolerances):
    expected = run()
    with served(everything=True) as calls:
        assert_close(run(), expected, equal_nan=True, check_stride=True, **tolerances)
    return calls


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(masks, need_weights):
    x, layer, (mask, padding) = tokens(), randomised(nn.MultiheadAttention(32, 4, batch_first=True)), MASKS[masks]
    calls = compare(lambda: layer(x, x, x, padding, need_weights, mask))
    assert (calls.layers, calls.products) == (not need_weights, 2)


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", [{}, dict(activation="gelu", norm_first=True)], ids=str)
def test_encoder_layer(masks, options):
    x, layer = tokens(), randomised(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options))
    calls = compare(lambda: layer(x, *MASKS[masks]))
    assert (calls.layers, calls.products) == (1, 4)


def test_an_encoder_packs_a_padded_batch():
    x, encoder = tokens(), nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2)
    randomised(encoder)
    assert compare(lambda: encoder(x, src_key_padding_mask=PADDING)).layers == 2


@torch.no_grad()
def test_bf16_is_as_close_to_f32_as_pytorchs():
    x, layer = tokens(torch.bfloat16), randomised(nn.MultiheadAttention(32, 4, batch_first=True)).bfloat16()
    with served(everything=True):
        ours = layer(x, x, x, need_weights=False)[0]
    stock, x = layer(x, x, x, need_weights=False)[0], x.float()
    exact = layer.float()(x, x, x, need_weights=False)[0]
    assert ours.dtype == stock.dtype and (ours - exact).norm() <= (stock - exact).norm()


@torch.no_grad()
def test_long_sequences_are_served_and_short_ones_stay():
    layer = nn.TransformerEncoderLayer(256, 4, 64, batch_first=True).eval()
    with served() as calls:
        layer(torch.ones(1, 512, 256)), layer(torch.ones(1, 8, 256))
    assert calls.layers == calls.handle.calls["MultiheadAttention", "size"] == 1


@torch.no_grad()
def test_pytorch_refuses_in_its_own_words():
    x, layer = tokens()[..., :16], nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    with served(everything=True), pytest.raises(RuntimeError, match="passed-in embed_dim 32"):
        layer(x)
