"""Finds the parameter that each tensor of the files belongs to, by transformers' own table of names."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import Format
from mie_ops.integrations.transformers._loading import experts
from mie_ops.integrations.transformers._loading.files import FLOATS, Headers, Source, float_name, grid_of, source_of


@dataclass
class Placement:
    """A parameter that we read ourselves: a quantised one, or a stack of experts."""

    # One for the whole, or for each expert its `parts`, such as gate and up.
    sources: list[Source]
    parts: int
    # The shape of the values, with a row for each output, and each source's grid of scales if it has any.
    shape: tuple[int, ...]
    grid: tuple[int, int] | None = None
    is_transposed: bool = False


@dataclass
class Plan:
    """By the names of the model's parameters. transformers reads those that are not placed."""

    headers: Headers
    placements: dict[str, Placement] = field(default_factory=dict)
    # The keys of those that it only renames.
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def is_quantised(self) -> bool:
        return any(placement.grid is not None for placement in self.placements.values())


def make_plan(model: Any, headers: Headers, conversions: list[Any], formats: set[Format]) -> Plan:
    """For a model on the meta device. Refuses any quantised weight that cannot stay as it is stored."""
    state, plan, filled = model.state_dict(), Plan(headers), set()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(headers, key=dot_natural_key):
        plain = key if headers[key].dtype in FLOATS else float_name(key)
        name, pattern = rename_source_key(plain, renamings, converters, model.base_model_prefix, state)
        if name not in state and plain in state:
            name, pattern = plain, None
        if name in state:
            found[name][pattern].append(key)

    for name, keys in found.items():
        converter = by_pattern.get(next(iter(keys)))
        targets = converter.target_patterns if converter else [name]
        filled |= {name.replace(targets[0], target) for target in targets}
        every = [key for own in keys.values() for key in own]
        quantised = [key for key in every if headers[key].dtype not in FLOATS and state[name].is_floating_point()]
        placement = _stacked(state[name], converter, keys, headers) if converter else None
        if quantised and not converter:
            placement = _whole(model, name, source_of(quantised[0], headers))
        if quantised and (placement is None or len(placement.sources) != len(every)):
            raise UnsupportedError(
                f"load: {quantised[0]} is quantised, but {name} is not that tensor, or a stack of one for each expert, "
                "all in one format"
            )
        if placement is not None and quantised:
            shape = (placement.shape[1] // placement.parts, placement.shape[2]) if converter else placement.shape
            placement.grid = grid_of(placement.sources[0], headers, shape, formats)
        if placement is not None:
            plan.placements[name] = placement
        elif not converter:
            plan.keys[name] = every[0]
    if formats:
        _require_filled(model, filled)
    return plan


def _whole(model: Any, name: str, source: Source) -> Placement:
    owner, shape = model.get_submodule(name.rpartition(".")[0]), tuple(model.get_parameter_or_buffer(name).shape)
    is_matrix = len(shape) == 2 and name.endswith(".weight") and not isinstance(owner, nn.Embedding)
    is_transposed = experts.is_stack(owner) and owner.is_transposed
    is_stack = len(shape) == 3 and experts.is_stack(owner) and (not is_transposed or source.weight.endswith("_blocks"))
    if not is_matrix and not is_stack:
        raise UnsupportedError(
            f"load: {source.weight} is quantised, but {type(owner).__name__} must have this weight in floats"
        )
    if name in (*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()):
        raise UnsupportedError(f"load: {source.weight} is quantised, but is tied; pass tie_word_embeddings=False")
    return Placement([source], 1, (shape[0], shape[2], shape[1]) if is_transposed else shape, None, is_transposed)


def _stacked(stack: Tensor, converter: Any, keys: dict[str | None, list[str]], headers: Headers) -> Placement | None:
    """If the converter only stacks the experts' matrices, and they are all there and alike."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    if stack.ndim != 3 or steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        return None
    parts = [keys.get(pattern, []) for pattern in converter.source_patterns]
    if len(converter.target_patterns) > 1 or any(len(part) != len(stack) for part in parts):
        return None
    sources = [source_of(key, headers) for expert in zip(*parts, strict=True) for key in expert]
    kinds = {tuple((headers[key].dtype, headers[key].shape) for key in (x.weight, x.scale) if key) for x in sources}
    matrix = stack.shape[1] // len(parts), stack.shape[2]
    if len(kinds) > 1 or (sources[0].scale is None and headers[sources[0].weight].shape != matrix):
        return None
    return Placement(sources, len(parts), tuple(stack.shape))


def _require_filled(model: Any, filled: set[str]) -> None:
    """transformers would fill with random values a weight that the files hold in a layout unknown to us."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and name not in filled and name not in tied:
            raise UnsupportedError(f"load: the files hold nothing for {name}, in any layout that is supported")
