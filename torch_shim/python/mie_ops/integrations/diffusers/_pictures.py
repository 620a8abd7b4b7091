"""Where the tokens of a model's image or video lie, read from its config and the arguments of its forward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mie_ops.integrations._patching.errors import UnsupportedError


class Picture(NamedTuple):
    # [tokens, 3]: each one's frame, row and column.
    places: Tensor
    # The leading tokens that are a video's first frame.
    first_frame: int = 0


Reader = Callable[[Any, dict[str, Any]], Picture]


def patches(config: Any, inputs: dict[str, Any]) -> Picture:
    """Of latents [B, C, frames, height, width] or [B, C, height, width]."""
    return _cut(inputs["hidden_states"].shape[2:], config, inputs)


def patches_with_frames_first(config: Any, inputs: dict[str, Any]) -> Picture:
    """Of latents [B, frames, C, height, width]."""
    _, frames, _, height, width = inputs["hidden_states"].shape
    return _cut((frames, height, width), config, inputs)


def numbered(_: Any, inputs: dict[str, Any]) -> Picture:
    """`img_ids` holds the places, where a frame is a reference image."""
    places = inputs["img_ids"]
    return Picture((places[0] if places.ndim == 3 else places)[:, :3])


def listed(_: Any, inputs: dict[str, Any]) -> Picture:
    """`img_shapes` holds, for each batch item, the grid of one image or a list of them."""
    shapes = inputs["img_shapes"]
    shapes = shapes[0] if isinstance(shapes, list) else shapes
    parts, frames = [], 0
    for shape in shapes if isinstance(shapes, list) else [shapes]:
        places = _grid(shape, inputs).places
        places[:, 0] += frames
        parts.append(places)
        # Tiles pair an odd frame with the next, so no two images share one.
        frames += 2 * shape[0]
    return Picture(torch.cat(parts))


def stated(_: Any, inputs: dict[str, Any]) -> Picture:
    """Three arguments give the grid."""
    sizes: list[Any] = [inputs.get(name) for name in ("num_frames", "height", "width")]
    if any(size is None for size in sizes):
        raise UnsupportedError("the video's first frame cannot be located without num_frames, height and width")
    return _grid(sizes, inputs)


def _cut(sizes: Sequence[int], config: Any, inputs: dict[str, Any]) -> Picture:
    patch = config.patch_size
    if isinstance(patch, int):
        patch = (getattr(config, "patch_size_t", None) or 1, patch, patch)[-len(sizes) :]
    return _grid([1, *(size // each for size, each in zip(sizes, patch, strict=True))][-3:], inputs)


def _grid(sizes: Sequence[int], inputs: dict[str, Any]) -> Picture:
    axes = [torch.arange(size, device=inputs["hidden_states"].device) for size in sizes]
    places = torch.stack(torch.meshgrid(axes, indexing="ij"), 3).flatten(0, 2)
    # The only frame of an image is not protected, or nothing would be sparse.
    return Picture(places, sizes[1] * sizes[2] if sizes[0] > 1 else 0)
