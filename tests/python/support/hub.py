"""Released checkpoints."""

import functools
import os

import pytest
from huggingface_hub import snapshot_download


@functools.cache
def downloaded(name):
    """The model's folder. Without the hub the test is skipped, but fails in CI."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{name} cannot be downloaded from the Hugging Face hub: {error}")
