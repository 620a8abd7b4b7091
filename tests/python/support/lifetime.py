import gc
import weakref

import torch


def assert_freed_at_once(build, apply, run):
    """Deleting a patched model frees its weights without the garbage collector, though its patch lives on."""
    model = build()
    patch = apply(model)
    with torch.no_grad():
        run(model)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    patch.undo()
