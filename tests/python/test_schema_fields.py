"""Each schema against its struct in the header, and the library's defaults."""

from pathlib import Path

import pytest
from torch._C import parse_schema

from mie_ops._library import OPERATORS, c_api, overload
from support.fields import assert_schema_fills_struct

HEADER = (Path(__file__).parents[2] / "include/mie_ops.h").read_text()


@pytest.mark.parametrize("name", OPERATORS)
def test_the_schema_lists_the_fields(name):
    assert_schema_fills_struct(overload(name)._schema, HEADER, c_api)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Tensor key, Tensor value", "Tensor value, Tensor key"),
        ("Tensor key", "Tensor(a!) key"),
        ("SymInt align_len", "float align_len"),
        ("=256", "=128"),
        ("=256", "=256, int more=0"),
        (", SymInt align_len=256", ""),
    ],
)
def test_the_check_notices_a_difference(before, after):
    schema = str(overload("la_preprocess")._schema)
    assert before in schema
    with pytest.raises(AssertionError):
        assert_schema_fills_struct(parse_schema(schema.replace(before, after)), HEADER, c_api)
