"""The integrations' refusals."""


class UnsupportedError(TypeError, ValueError, RuntimeError):
    """The model, the library's version or the call is one that an integration cannot serve."""


NEEDS_APPLY = (
    'attn_implementation="mie_ops" serves only a patched model; leave it at its default, and call '
    "mie_ops.integrations.transformers.apply(model), or mie_ops.accelerate() for a model without an indexer"
)
