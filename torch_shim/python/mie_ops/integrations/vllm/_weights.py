"""A rank's share of some matrices, in the format of the files, and how it is loaded from them."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import NARROWEST_BLOCK, Format

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Share:
    """The rows and columns that a rank takes of a matrix of this shape. All are counted in values."""

    shape: tuple[int, int]
    rows: range
    columns: range

    @classmethod
    def of(cls, shape: tuple[int, int], kept: tuple[int, int], rank: int) -> "Share":
        """The `rank`-th part of size `kept`, along whichever axis that is not all of."""
        starts = [0 if size == whole else rank * size for size, whole in zip(kept, shape, strict=True)]
        return cls(shape, range(starts[0], starts[0] + kept[0]), range(starts[1], starts[1] + kept[1]))


class Weights:
    """The shares one above the other, as `linear` takes them, for one matrix or a stack of `count`.

    Where a share starts inside a block, the blocks are made smaller and their scales repeated.
    """

    def __init__(
        self, name: str, form: Format | None, dtype: torch.dtype, shares: list[Share], count: int | None = None
    ) -> None:
        self.name, self.form, self.shares = name, form, shares
        *self.tops, rows = accumulate((len(share.rows) for share in shares), initial=0)
        columns, stack = shares[0].columns, () if count is None else (count,)
        self.scale: nn.Parameter | None = None
        self._unread = {(False, part, place) for part in range(len(shares)) for place in range(count or 1)}
        if form is None:
            self.weight = nn.Parameter(torch.empty(*stack, rows, len(columns), dtype=dtype), requires_grad=False)
            return
        self.block_rows = math.gcd(form.block_rows or 1, *self.tops, *(share.rows.start for share in shares))
        self.block_columns = math.gcd(form.block_columns, columns.start) if form.block_columns else len(columns)
        unit = NARROWEST_BLOCK if form.block_columns else form.values_per_element
        if len(columns) < shares[0].shape[1] and len(columns) % unit:
            raise UnsupportedError(
                f"mie_ops: tensor_parallel_size leaves each rank {len(columns)} columns of {name}, "
                f"but {form.name} weights are divided in multiples of {unit}"
            )
        shape = form.weight_shape(rows, len(columns))
        self.weight = nn.Parameter(torch.empty(*stack, *shape, dtype=form.dtype), requires_grad=False)
        blocks = -(-rows // self.block_rows), -(-len(columns) // self.block_columns)
        scale_dtype = torch.uint8 if form.name == "mxfp4" else torch.float32
        self.scale = nn.Parameter(torch.ones(*stack, *blocks, dtype=scale_dtype), requires_grad=False)
        self._unread |= {(True, part, place) for _, part, place in self._unread}
        self._has_scales = False

    def load(self, target: Tensor, source: Tensor, part: int = 0, place: int = 0) -> None:
        """Takes share `part` of a file's weight or scale, whichever `target` is, to matrix `place` of the stack."""
        share, top, is_scale = self.shares[part], self.tops[part], target is self.scale
        if is_scale:
            source, top = self._scales_of(target, source, share), top // self.block_rows
        else:
            source = self._values_of(source, share)
        (target.data[place] if target.ndim == 3 else target.data)[top : top + len(source)] = source
        self._unread.discard((is_scale, part, place))

    def check_loaded(self) -> None:
        """vLLM would otherwise serve whatever the memory held."""
        if self._unread:
            kind = "scales" if min(self._unread)[0] else "weights"
            raise ValueError(f"mie_ops: the checkpoint lacks {kind} for {self.name}")

    def _values_of(self, source: Tensor, share: Share) -> Tensor:
        if self.form is None:
            self._expect("a weight", source, source.dtype in _FLOATS, share.shape, "floats")
            return source[share.rows.start : share.rows.stop, share.columns.start : share.columns.stop]
        if self.form.name == "mxfp4" and source.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
            source = source.view(self.form.dtype)
        shape, per_element = self.form.weight_shape(*share.shape), self.form.values_per_element
        self._expect("a weight", source, source.dtype == self.form.dtype, shape, self.form.name)
        left = share.columns.start // per_element
        return source[share.rows.start : share.rows.stop, left : left + self.weight.shape[-1]]

    def _scales_of(self, target: Tensor, source: Tensor, share: Share) -> Tensor:
        assert self.form is not None
        shape = self.form.scale_shape(*share.shape)
        if source.ndim < 2 and source.numel() == math.prod(shape):
            source = source.reshape(shape)
        if source.dtype == torch.float8_e8m0fnu:
            source = source.view(torch.uint8)
        if not self._has_scales:  # Only the files say which dtype their scales have.
            target.data, self._has_scales = torch.empty_like(target, dtype=source.dtype), True
        self._expect("a scale", source, source.dtype == target.dtype, shape, str(target.dtype))
        rows = torch.arange(share.rows.start, share.rows.stop, self.block_rows)
        columns = torch.arange(share.columns.start, share.columns.stop, self.block_columns)
        block = self.form.block_rows or share.shape[0], self.form.block_columns or share.shape[1]
        return source[rows // block[0]][:, columns // block[1]]

    def _expect(self, what: str, source: Tensor, has_dtype: bool, shape: tuple[int, int], kind: str) -> None:
        if not has_dtype or source.shape != shape:
            raise ValueError(
                f"mie_ops: {what} of {self.name} is {source.dtype} {list(source.shape)} in the checkpoint, "
                f"but by its configuration must be {kind} {list(shape)}"
            )
