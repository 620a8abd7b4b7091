"""Calls written for version 1 keep their meaning: the only allowed change is more arguments, last and with defaults.

The snapshots in tests/abi/v1 hold one schema or signature a line. A release adds what is new, and edits nothing.
"""

import inspect
from pathlib import Path

import pytest
import torch
from torch._C import parse_schema

import mie_ops
from mie_ops._library import OPERATORS

FROZEN = Path(__file__).parents[1] / "abi/v1"


def snapshot(file):
    return {line.partition("(")[0]: line for line in (FROZEN / file).read_text().splitlines()}


SCHEMAS = snapshot("schemas.txt")
SIGNATURES = snapshot("signatures.txt")
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (mie_ops, mie_ops.compat)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def extends(old, new, describe, has_default):
    kept, added = new[: len(old)], new[len(old) :]
    return list(map(describe, kept)) == list(map(describe, old)) and all(map(has_default, added))


def kinds(type_):
    return type_.kind(), [kinds(inner) for inner in type_.containedTypes()]


def schema_is_compatible(old, new):
    def describe(argument):
        default = (argument.has_default_value(), argument.default_value)
        aliasing = argument.alias_info and argument.alias_info.is_write
        # `real_type` tells SymInt from int, where `type` does not.
        return argument.name, kinds(argument.real_type), default, argument.kwarg_only, aliasing

    return (
        (old.name, old.overload_name) == (new.name, new.overload_name)
        and extends(old.arguments, new.arguments, describe, lambda argument: argument.has_default_value())
        and extends(old.returns, new.returns, describe, lambda _: False)
    )


def parameters(function):
    return list(inspect.signature(function).parameters.values())


def parse_parameters(text):
    return parameters(eval(f"lambda {text[text.index('(') + 1 : -1]}: None"))


def signature_is_compatible(old, new):
    return extends(old, new, lambda p: (p.name, p.kind, repr(p.default)), lambda p: p.default is not p.empty)


def test_the_snapshots_cover_everything_public():
    assert set(SCHEMAS) == {f"mie_ops::{name}" for name in OPERATORS}
    assert set(SIGNATURES) == set(FUNCTIONS)


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema(name):
    current = getattr(torch.ops.mie_ops, name.removeprefix("mie_ops::")).default._schema
    assert schema_is_compatible(parse_schema(SCHEMAS[name]), current), f"{SCHEMAS[name]}\nhas become\n{current}"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    current = FUNCTIONS[name]
    assert signature_is_compatible(parse_parameters(SIGNATURES[name]), parameters(current)), (
        f"{SIGNATURES[name]}\nhas become\n{inspect.signature(current)}"
    )


@pytest.mark.parametrize(
    ("before", "after", "allowed"),
    [
        (") ->", ", int added=0) ->", True),
        (") ->", ", *, Tensor? added=None) ->", True),
        (") ->", ", *, int added) ->", False),
        ("int mode", "int added=0, int mode", False),
        (", int mode=3", "", False),
        ("mode=3", "mode=0", False),
        ("mode=3", "kind=3", False),
        ("int mode", "*, int mode", False),
        ("SymInt", "int", False),
        ("Tensor? bias=None", "Tensor bias", False),
        ("Tensor x", "Tensor(a!) x", False),
        ("-> Tensor", "-> (Tensor, Tensor)", False),
    ],
)
def test_the_schema_check_notices_changes(before, after, allowed):
    old = "ns::op(Tensor x, SymInt length, Tensor? bias=None, int mode=3) -> Tensor"
    assert before in old
    assert schema_is_compatible(parse_schema(old), parse_schema(old.replace(before, after))) == allowed


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(x, y, mode=3, added=0)", True),
        ("(x, y, mode=3, *, added=0)", True),
        ("(x, y, mode=3, *, added)", False),
        ("(x, y, added=0, mode=3)", False),
        ("(y, x, mode=3)", False),
        ("(x, y)", False),
        ("(x, y, mode)", False),
        ("(x, y, mode=0)", False),
        ("(x, y, *, mode=3)", False),
        ("(x, /, y, mode=3)", False),
    ],
)
def test_the_signature_check_notices_changes(new, allowed):
    assert signature_is_compatible(parse_parameters("(x, y, mode=3)"), parse_parameters(new)) == allowed
