import functools

import pytest

import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family, **sizes: tiny.save(family, tmp_path_factory.mktemp(family), **sizes))
