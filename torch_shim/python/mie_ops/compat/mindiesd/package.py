"""Lets `import mindiesd` find our layers, at each path that has them in the real package."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from mie_ops.compat import mindiesd as ours

_ATTENTION = ("attention_forward", "attention_forward_varlen", "sparse_attention")
_LAYERS = (*_ATTENTION, "RMSNorm", "fast_layernorm", "layernorm_scale_shift", "rotary_position_embedding")
# Parents come first.
_MODULES = {
    "mindiesd": _LAYERS,
    "mindiesd.layers": _LAYERS,
    "mindiesd.layers._custom_ops": tuple(name for name in ours.__all__ if name not in _LAYERS),
    "mindiesd.layers.adalayernorm": ("layernorm_scale_shift",),
    "mindiesd.layers.norm": ("RMSNorm", "fast_layernorm"),
    "mindiesd.layers.rope": ("rotary_position_embedding",),
    "mindiesd.layers.flash_attn": _ATTENTION,
    "mindiesd.layers.flash_attn.attention_forward": ("attention_forward",),
    "mindiesd.layers.flash_attn.attention_forward_varlen": ("attention_forward_varlen",),
    "mindiesd.layers.flash_attn.sparse_flash_attn": ("sparse_attention",),
}


def provide() -> bool:
    """False if another package of that name has been imported."""
    if "mindiesd" in sys.modules:
        return False
    for path, names in _MODULES.items():
        module = sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=True))
        # The file shows in the error for a name that we lack.
        vars(module).update({name: getattr(ours, name) for name in names}, __all__=list(names), __file__=ours.__file__)
        parent, _, child = path.rpartition(".")
        if parent:
            # A function hides the module that is named for it.
            vars(sys.modules[parent]).setdefault(child, module)
    return True
