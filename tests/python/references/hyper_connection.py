"""V4's hyper-connection."""

import torch

from references.expected import F32_ERROR, Near


def hyper_connection(a):
    streams, weight, count = a.streams.double(), a.weight.double(), a.streams.shape[1]
    flat, kept = streams.flatten(1), 0 if len(weight) == count else count
    normed = flat * (flat.square().mean(1, keepdim=True) + a.norm_epsilon).rsqrt()
    sizes, bias = [count, kept, kept * kept], a.bias.double()
    scale = a.scale.double().repeat_interleave(torch.tensor(sizes[: len(a.scale)]))
    pre, post, comb = (normed @ weight.T * scale + bias).split(sizes, 1)
    # An error in a logit is at most that relative error in its sigmoid, and a few times that in `comb`.
    errors = (F32_ERROR * (normed.abs() @ weight.abs().T * scale.abs() + bias.abs() + 1)).split(sizes, 1)

    comb = comb.unflatten(1, (kept, kept)).softmax(2) + a.epsilon
    for axis in [1] + [2, 1] * (a.iterations - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + a.epsilon)
    terms, post = (pre.sigmoid() + a.epsilon)[..., None] * streams, 2 * post.sigmoid()
    drift = 2 * errors[2].amax(1)[:, None, None] if kept else 0
    return (
        Near(terms.sum(1), (terms.abs() * errors[0][..., None]).sum(1), a.streams.dtype),
        Near(post, post * errors[1], torch.float32),
        Near(comb, comb * drift, torch.float32),
    )
