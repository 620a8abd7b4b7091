import os

import pytest
from hypothesis import settings

# Before PyTorch loads. Its idle threads would otherwise spin on the cores that other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

pytest.register_assert_rewrite("references", "support")

# The same few examples on every run. `--hypothesis-profile=thorough` explores.
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=1000, deadline=None, database=None)
settings.load_profile("quick")
