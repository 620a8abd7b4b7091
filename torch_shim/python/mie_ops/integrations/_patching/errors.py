"""The integrations' refusal."""


class UnsupportedError(TypeError, ValueError, RuntimeError):
    """The model, the library's version or the call is one that an integration cannot serve."""
