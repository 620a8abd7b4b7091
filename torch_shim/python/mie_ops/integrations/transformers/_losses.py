"""The indexers' KL loss, gathered over a forward pass. B batch, S tokens, N heads, D head size, K picks.

As in DeepSeek's recipe, an indexer's inputs are detached: the loss trains it alone, and nothing else trains it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

import mie_ops
from mie_ops.integrations._patching.changes import Change, HookChange, OutputHookChange
from mie_ops.integrations.transformers._joins import MODEL_LOSS, STATES, SUM, Join, Offer

STAGES = ("dense", "sparse")


class IndexerLosses:
    """Those of a model's last forward pass, by layer."""

    def __init__(self, stage: str) -> None:
        self.stage, self.is_tracked = stage, False
        self.means: dict[int, Tensor] = {}
        self._offer: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy of the model has run no forward pass."""
        return IndexerLosses, (self.stage,)

    def changes(self, model: Any) -> list[Change]:
        # The rotary tables are made before the first layer, and never again by a checkpoint. A wrapper may skip the
        # hooks of the model itself.
        base = model.base_model
        found: list[Change] = [HookChange(base.rotary_emb, self._begin), OutputHookChange(base, self._end)]
        return found if model is base else [*found, _LossChange(model, self._model_loss)]

    def mean(self) -> Tensor:
        """For the caller's own sum, which then takes the place of the share in the model's loss."""
        mean = torch.stack(list(self.means.values())).mean()
        return mean if self._offer is None else Join.apply(mean.detach(), self._offer, SUM, mean.new_ones(()))

    def _begin(self, *_: Any) -> None:
        self.means, self.is_tracked, self._offer = {}, torch.is_grad_enabled(), None

    def _end(self, _: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not self.means or not (mean := self.mean()).requires_grad:
            return output
        device = mean.device.type
        is_f16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        self._offer = Offer.apply(mean, is_f16)
        if (labelled := kwargs.get("num_items_in_batch")) is None:
            return output
        # A trainer counts labels over all ranks, and multiplies its loss by their number to undo their averaging.
        ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
        states = Join.apply(output[0], self._offer, STATES, _share(mean.new_ones(()) * ranks, labelled))
        if isinstance(output, tuple):
            return states, *output[1:]
        output.last_hidden_state = states
        return output

    def _model_loss(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        loss = original(*args, **kwargs)
        if self._offer is None:
            return loss
        share = self._offer.new_ones(())
        # Under gradient accumulation the loss is this batch's share of a mean over several.
        if (labelled := kwargs.get("num_items_in_batch")) is not None:
            if (labels := kwargs.get("shift_labels")) is None:
                labels = (kwargs["labels"] if "labels" in kwargs else args[1])[..., 1:]
            share = _share(labels.ne(kwargs.get("ignore_index", -100)).sum().to(share), labelled)
        return Join.apply(loss, self._offer.to(loss.device), MODEL_LOSS, share.to(loss.device))


def _share(own: Tensor, total: Tensor | int) -> Tensor:
    return own / torch.as_tensor(total).to(own).reshape(()).clamp_min(1)


class _LossChange(Change):
    """Makes a model's loss function `wrapper(original, ...)`."""

    def __init__(self, model: Any, wrapper: Callable[..., Tensor]) -> None:
        super().__init__(model, "loss_function", None)
        self.wrapper = wrapper

    def make(self) -> None:
        self.old = vars(self.target).get("_loss_function")
        self.new = self.target.loss_function = partial(self.wrapper, self.target.loss_function)

    def revert(self) -> None:
        # One that was set since stays.
        if self.target.loss_function is self.new:
            del self.target._loss_function
            if self.old is not None:
                self.target.loss_function = self.old


class Lesson:
    """What one layer's attention teaches its indexer."""

    def __init__(self, losses: IndexerLosses, layer: int, tokens: Tensor | int) -> None:
        self.losses, self.layer, self.tokens, self.is_dense = losses, layer, tokens, losses.stage == "dense"
        # The indexer's query [B, S, heads, size], key [B, rows, 1, size] and weights, if the layer has an indexer.
        self.indexer: tuple[Tensor, Tensor, Tensor] | None = None
        self._terms: list[Tensor] = []

    @staticmethod
    def begin(losses: IndexerLosses | None, layer: int, counts: Tensor, inputs: Tensor, cache: Any) -> "Lesson | None":
        """None if there is no loss, or a cache holds earlier tokens, whose keys no gradient could reach.

        `counts` are the running counts of real tokens, with one axis for packed sequences. `inputs` are [B, S, ..].
        """
        if losses is None or (cache is not None and cache.get_seq_length(layer) > 0):
            return None
        tokens = inputs.shape[0] * inputs.shape[1] if counts.ndim == 1 else counts[:, -1].sum().clamp_min(1)
        return Lesson(losses, layer, tokens)

    def keep(self, query: Tensor, key: Tensor, weights: Tensor) -> None:
        self.indexer = query, key.to(query.dtype).unsqueeze(2), weights

    def over_lists(self, rows: slice, lists: Tensor, attention: dict[str, Any], statistics: tuple[Tensor, ...]) -> None:
        """Adds the loss of some tokens. `attention` has its query [B, S, N, D], key, scale, and any ropes and sinks."""
        if self.indexer is not None:
            with recording(self):
                query, key, weights = self.indexer
                given = _constants(attention, rows, key.shape[1])
                maxima, sums = (x[:, :, rows].detach() for x in statistics)
                *_, loss = mie_ops.npu_sparse_lightning_indexer_grad_kl_loss(
                    **given, query_index=query[:, rows], key_index=key, weights=weights[:, rows],
                    sparse_indices=lists.unsqueeze(2), softmax_max=maxima, softmax_sum=sums, sparse_mode=0,
                )  # fmt: skip
                self._terms.append(loss)

    def over_earlier_keys(self, places: Tensor, query: Tensor, key: Tensor, lse: Tensor, scale: float) -> None:
        """Adds the loss of one sequence, at `places` among the B * S tokens. `lse` is [1, N, its tokens]."""
        if self.indexer is not None:
            with recording(self):
                own = (x.flatten(0, 1)[None, places] for x in self.indexer)
                statistics = lse.detach()[..., None], torch.ones_like(lse)[..., None], None, None
                operator: Any = mie_ops.npu_dense_lightning_indexer_grad_kl_loss
                self._terms.append(operator(query.detach(), key.detach(), *own, *statistics, scale)[3])

    def finish(self) -> None:
        """A checkpoint runs the layer again during the backward pass, which must not replace its loss."""
        if self.indexer is not None:
            with recording(self):
                total = sum(self._terms, self.indexer[2].new_zeros(1))[0]
                self.losses.means.setdefault(self.layer, total / self.tokens)


def recording(lesson: Lesson | None) -> torch.set_grad_enabled:
    """Gradients for an indexer with a lesson. A reentrant checkpoint turns them off, and the loss would have none."""
    return torch.set_grad_enabled(lesson is not None and (lesson.losses.is_tracked or torch.is_grad_enabled()))


def _constants(attention: dict[str, Any], rows: slice, keys: int) -> dict[str, Any]:
    """A static cache has room for more `keys` than there are."""
    parts = {"query": rows, "query_rope": rows, "key": slice(keys), "key_rope": slice(keys)}
    given = {name: x.detach() if isinstance(x, Tensor) else x for name, x in attention.items()}
    return given | {name: given[name][:, part] for name, part in parts.items() if given.get(name) is not None}
