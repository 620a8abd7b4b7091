"""DeepSeek-V4's residual streams. T tokens, n streams, H channels."""

import torch
from torch import Tensor


def hyper_connection(
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    iterations: int = 20,
    epsilon: float = 1e-6,
    norm_epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """A sublayer's input `x` [T, H], and the f32 weights `post` [T, n] and `comb` [T, n, n] for its output.

    The next streams are `post[..., None] * sublayer(x)[:, None] + comb.mT @ streams`.

    >>> x, post, comb = hyper_connection(torch.ones(1, 2, 3), torch.zeros(8, 6), torch.ones(3), torch.zeros(8))
    >>> x, post
    (tensor([[1.0000, 1.0000, 1.0000]]), tensor([[1., 1.]]))

    Args:
        streams: [T, n, H].
        weight: [n * (n + 2), n * H]. With only n rows it is the model's head, whose `post` and `comb` have 0 for n.
        scale: [3], or [1] for the head.
        bias: One for each row of weight.
        iterations: Of Sinkhorn's normalisation of `comb`.
        epsilon: Added to the streams' weights in `x`, to `comb`'s softmax and to the sums that divide `comb`.
        norm_epsilon: Added to the mean square of a token's streams.
    """
    return torch.ops.mie_ops.hyper_connection(streams, weight, scale, bias, iterations, epsilon, norm_epsilon)
