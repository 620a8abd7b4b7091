"""Products with weights as checkpoints store them. N outputs, K inputs, G matrices; T tokens, P picks, E experts."""

import torch
from torch import Tensor


def linear(
    x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """`x @ W.T + bias`, [..., N] in x's dtype, where W is `weight` times its scales. Sums are in f32.

    >>> linear(torch.tensor([[1.0, 2.0]]), torch.tensor([[3, 4]], dtype=torch.int8), scale=torch.tensor([[0.5]]))
    tensor([[5.5000]])

    Args:
        x: [..., K], or [..., G, K] for a stack of weights.
        weight: [N, K] or [G, N, K], read in place. It holds floats, e4m3 or int8; or MXFP4, two to a byte; or int4,
            eight to an int32.
        scale: For a quantised weight, one for each block of rows and columns. A block's sides are powers of two or
            whole axes, and follow from this shape. e8m0 scales on int8 or uint8 mean MXFP4.
        bias: [N] or [G, N].
        transposed: Gives `x @ W + bias`, so N and K change places in x, the bias and the result.
    """
    return torch.ops.mie_ops.linear(x, weight, scale, bias, transposed)


def experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
) -> Tensor:
    """Each token's weighted sum of the gated MLPs that it picked, like x.

    >>> gate_up, down = torch.ones(4, 2, 1), torch.ones(4, 1, 1)  # each gives silu(x) * x
    >>> experts(torch.ones(1, 1), torch.tensor([[3, -1]]), torch.tensor([[2.0, 5.0]]), gate_up, down)
    tensor([[1.4621]])

    Args:
        x: [T, H].
        topk_ids: [T, P], int32 or int64. -1 skips a pick.
        topk_weights: [T, P].
        gate_up, down: [E, 2I, H] and [E, H, I], each in any format of `linear`. An expert without tokens is not read.
        gate_up_scale, down_scale: As in `linear`. With "silu", each half of gate_up has its own rows of scales.
        gate_up_bias, down_bias: [E, 2I] and [E, H].
        activation: "silu" is `silu(g) * u`, with the rows of g above those of u. "swigluoai" is gpt-oss's
            `g * sigmoid(1.702 * g) * (u + 1)`, with alternating rows.
        limit: Clamps g from above, and u from both sides.
    """
    stored = gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias
    return torch.ops.mie_ops.experts(x, topk_ids, topk_weights, *stored, activation, limit)


def experts_backward(
    grad: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and topk_weights, given that of `experts`' result, `grad` [T, H]. Autograd calls this."""
    stored = gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias
    return torch.ops.mie_ops.experts_backward(grad, x, topk_ids, topk_weights, *stored, activation, limit)
