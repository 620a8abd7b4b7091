import pytest
from hypothesis import settings

pytest.register_assert_rewrite("references", "support")

# The same few examples on every run. `--hypothesis-profile=thorough` explores.
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=1000, deadline=None, database=None)
settings.load_profile("quick")
