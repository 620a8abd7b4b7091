"""Accuracy at sizes below, at and above each vector, tile, panel, chunk and segment, and at random ones."""

from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.call import DTYPES, noting
from support.forms import every_form

pytestmark = pytest.mark.slow


def around(*edges):
    return sorted({size for edge in edges for size in (edge - 1, edge, edge + 1)})


def sweep(form, variants):
    # Four dtypes in turn meet each side of an edge with each of the three.
    for variant, dtype in zip(variants, cycle([*DTYPES, DTYPES[-1]]), strict=False):
        with noting(f"{variant} in {dtype}"):
            form(dtype=dtype, **variant).check()


@every_form
def test_query_counts(form):
    sweep(form, ({"lengths": [(n, 50)], "heads": 2} for n in around(2, 6, 12, 16, 48, 64, 96, 128, 256, 512)))


@every_form
def test_key_counts(form):
    sweep(
        form,
        ({"lengths": [(3, n)], "heads": 2} for n in around(3, 6, 8, 16, 48, 64, 72, 96, 128, 192, 240, 256, 512, 2048)),
    )


@every_form
def test_square_prefills(form):
    sweep(form, ({"lengths": [(n, n)], "heads": 1} for n in around(64, 96, 128, 256)))


@every_form
def test_head_sizes(form):
    sweep(form, ({"lengths": [(7, 21)], "size": n} for n in [*around(2, 4, 8, 16, 64, 128, 256), 40, 88, 576]))


@every_form
def test_head_counts(form):
    sweep(form, ({"lengths": [(2, 35)], "heads": n} for n in around(2, 6, 8, 16, 32, 64, 128)))


@every_form
@settings(max_examples=settings().max_examples // 3)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 140)), max_size=4),
    dtype=st.sampled_from(DTYPES),
    heads=st.integers(1, 9),
    size=st.integers(1, 70),
)
def test_random_sizes(form, lengths, dtype, heads, size):
    form(lengths=lengths, dtype=dtype, heads=heads, size=size).check()
