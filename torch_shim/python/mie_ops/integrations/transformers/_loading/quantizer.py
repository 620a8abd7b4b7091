"""Takes part in `from_pretrained` and `save_pretrained`, through the hooks that transformers gives to a quantizer."""

import contextlib
import copy
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.weak import WeakMethod
from mie_ops.integrations._stored import Format
from mie_ops.integrations.transformers._loading import contents, experts, products
from mie_ops.integrations.transformers._loading.files import read_headers
from mie_ops.integrations.transformers._loading.placing import make_plan
from mie_ops.integrations.transformers._loading.weight import operands

_HIDDEN = "read_by_mie_ops"


class Request(QuantizationConfigMixin):
    """A checkpoint's own `quantization_config`, which is empty for floats, and the formats that it describes."""

    def __init__(self, quant_method: str, described: dict[str, Any], formats: set[Format]) -> None:
        self.quant_method, self.described, self.formats = quant_method, described, formats

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.described)


@contextlib.contextmanager
def requesting(described: dict[str, Any], formats: set[Format]) -> Iterator[Request]:
    """What to pass as `quantization_config`. Its name is new each time, so no other thread's loading changes."""
    name = f"mie_ops-{uuid.uuid4().hex}"
    AUTO_QUANTIZER_MAPPING[name] = Quantizer
    try:
        yield Request(name, described, formats)
    finally:
        del AUTO_QUANTIZER_MAPPING[name]


class Quantizer(HfQuantizer):
    """transformers reads the plain floats, while the other parameters and their keys are hidden from it."""

    is_trainable = is_compileable = True

    def __init__(self, request: Request, **kwargs: Any) -> None:
        method = request.described.get("quant_method", "none")
        super().__init__(Request(method, request.described, request.formats), **kwargs)

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if device_map is not None:
            raise UnsupportedError(f"load: PyTorch's default device is {device_map['']}, but must be the CPU")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if self.quantization_config.formats and dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise UnsupportedError(f"load: dtype is {dtype}, but must be float32, bfloat16 or float16")
        return dtype

    def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        self.files = [file for file in checkpoint_files if file.endswith(".safetensors")]
        if self.quantization_config.formats and not self.files:
            raise UnsupportedError(f"load: quantised weights must be in safetensors files, not {checkpoint_files[0]}")
        # Some models' quantised files have a module for each expert.
        self._convert_model_for_quantization(model)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        # A conversion remembers the keys that it has seen.
        own = copy.deepcopy(weight_conversions)
        self.plan = make_plan(model, read_headers(self.files), own, self.quantization_config.formats)
        self.conversions = [conversion for conversion in own if conversion.was_used()]
        for name in self.plan.placements:
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            # As a plain attribute it is not missed, and the model's initialisation still finds it. It keeps its
            # place, since PEFT names the adapters of a module's parameters by their order.
            vars(owner)[leaf] = getattr(owner, leaf)
            owner._parameters[leaf] = None
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), _HIDDEN}
        sources = [source for placement in self.plan.placements.values() for source in placement.sources]
        return [_Hiding({key for source in sources for key in source.keys}), *weight_conversions]

    def postprocess_model(self, model: Any, **_: Any) -> None:
        model._keys_to_ignore_on_load_unexpected = self.ignored
        self.unused = contents.read_into(model, self.plan) if self.plan.placements else {}
        for module in model.modules():
            if forward := (experts if experts.is_stack(module) else products).forward_for(module):
                products.replace_forward(module, forward)
        if not self.plan.is_quantised:
            del model.hf_quantizer, model.config.quantization_config
            if self.files:
                model._weight_conversions = self.conversions
            return
        model.is_quantized, model.quantization_method = True, self.quantization_config.quant_method
        model.config.quantization_config = self.quantization_config.to_dict()
        model.get_memory_footprint = WeakMethod(_memory_footprint, model).forward
        # What is saved has the files' names already.
        model._weight_conversions = []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        state, saved = model.state_dict(), dict(self.unused)
        for name in self.plan.placements:
            saved.update(contents.as_in_files(name, state.pop(name, None), self.plan))
        for name, source in model.all_tied_weights_keys.items():
            if name in state and source in state and state[name].is_set_to(state[source]):
                del state[name]
        saved |= {key: state.pop(name) for name, key in self.plan.keys.items() if name in state}
        converting = copy.copy(model)
        converting._weight_conversions = self.conversions
        return saved | revert_weight_conversion(converting, state), {}


class _Hiding(WeightRenaming):
    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _HIDDEN if source_key in self.keys else source_key, None


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """The bytes as they are stored. transformers would count a float for each value."""
    tensors = (*model.parameters(), *(model.buffers() if return_buffers else ()))
    return sum(part.nbytes for tensor in tensors for part in operands(tensor) if part is not None)
