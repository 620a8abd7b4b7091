"""The two functions of generative-recommenders, and the switch that makes its layers call them."""

from importlib import import_module
from types import ModuleType

import torch
import torch.fx
from torch import Tensor

from mie_ops._functions.hstu import hstu_attention


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | float | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu_attention` as generative-recommenders calls it, with a scale of `1 / max_seq_len`.

    `attn_scale`, a scalar or [T], replaces that scale. The last three arguments are hints without effect.
    """
    if training and dropout_pr != 0:
        raise RuntimeError(f"hstu_mha: dropout_pr is {dropout_pr}, but must be 0 while training: there is no dropout")
    out = hstu_attention(
        q, k, v, seq_offsets, seq_offsets, max_seq_len, max_seq_len, alpha=alpha, causal=causal, num_target=num_targets,
        max_attn_len=max_attn_len, min_full_attn_seq_len=min_full_attn_seq_len, contextual_seq_len=contextual_seq_len,
    )  # fmt: skip
    return out if attn_scale is None else _rescaled(out, attn_scale, max_seq_len)


# This and the next branch on sizes, so torch.fx must record them whole.
@torch.fx.wrap
def _rescaled(out: Tensor, attn_scale: Tensor | float, max_seq_len: int) -> Tensor:
    factor = torch.as_tensor(attn_scale, dtype=torch.float32, device=out.device)
    if factor.shape not in ((), (1,), out.shape[:1]):
        raise RuntimeError(
            f"hstu_mha: attn_scale has shape {list(factor.shape)}, but must be a scalar or [{len(out)}], as q is"
        )
    # Scaling by 1 / max_seq_len first keeps float16 sums in range.
    return (out * (factor * max_seq_len).reshape(-1, 1, 1)).to(out.dtype)


@torch.fx.wrap
def _even_offsets(delta_q: Tensor, seq_offsets: Tensor) -> Tensor:
    tokens, batch = delta_q.shape[0], seq_offsets.numel() - 1
    each = tokens // max(batch, 1)
    if each * batch != tokens:
        raise RuntimeError(
            f"delta_hstu_mha: delta_q has {tokens} tokens, but must have equally many for each of the {batch} "
            "sequences of seq_offsets"
        )
    return torch.arange(batch + 1, dtype=seq_offsets.dtype, device=seq_offsets.device) * each


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`hstu_mha` for cached keys: `delta_q` holds the last T / B tokens of each of the B sequences in k and v."""
    query_offsets = _even_offsets(delta_q, seq_offsets)
    return hstu_attention(
        delta_q, k, v, query_offsets, seq_offsets, max_seq_len, max_seq_len, alpha=alpha, causal=True,
        num_target=num_targets, max_attn_len=max_attn_len, contextual_seq_len=contextual_seq_len,
    )  # fmt: skip


class Routing:
    """What `route_hstu` returns."""

    def __init__(self, originals: list[tuple[ModuleType, str, object]]) -> None:
        self._originals = originals

    def undo(self) -> None:
        """Gives the library its own functions back. Calling it again does nothing."""
        while self._originals:
            setattr(*self._originals.pop())

    def __enter__(self) -> "Routing":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def route_hstu() -> Routing:
    """Makes the layers of generative-recommenders call our `hstu_mha` and `delta_hstu_mha`, in the whole process.

    Returns:
        A handle with `undo()`, which is also a context manager. If they are routed already, it undoes nothing.
    """
    # These modules import the functions by name, so replacing them where they are defined would reach neither.
    users = {"ops.hstu_compute": hstu_mha, "modules.stu": delta_hstu_mha}
    places = [(import_module(f"generative_recommenders.{path}"), ours) for path, ours in users.items()]
    originals = [(module, ours.__name__, getattr(module, ours.__name__)) for module, ours in places]
    for module, ours in places:
        setattr(module, ours.__name__, ours)
    return Routing([place for place in originals if place[2] not in users.values()])
