"""Calls written for any release keep their meaning: the only changes allowed are more arguments, last and with
defaults, and `SymInt` for `int`.

The snapshots in tests/abi/v* hold one schema or signature a line. A release lists what is new or has grown in a folder
of its own, and edits no earlier one.
"""

import inspect
from pathlib import Path

import pytest
import torch
from torch._C import parse_schema

import mie_ops
from mie_ops import distributed, integrations
from mie_ops._library import OPERATORS

RELEASES = sorted((Path(__file__).parents[1] / "abi").glob("v*"), key=lambda folder: int(folder.name[1:]))


def snapshots(file):
    """(name, line), the oldest first."""
    files = [folder / file for folder in RELEASES if (folder / file).exists()]
    return [(line.partition("(")[0], line) for file in files for line in file.read_text().splitlines()]


def names(snapshots):
    return [name for name, _ in snapshots]


SCHEMAS = snapshots("schemas.txt")
SIGNATURES = snapshots("signatures.txt")
INTEGRATIONS = (integrations, integrations.diffusers, integrations.transformers, integrations.vllm)
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (mie_ops, mie_ops.compat, distributed, *INTEGRATIONS)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def extends(old, new, is_kept, has_default):
    return len(new) >= len(old) and all(map(is_kept, old, new)) and all(map(has_default, new[len(old) :]))


def takes_all_of(old, new):
    inner = old.containedTypes(), new.containedTypes()
    is_kept = old.kind() == new.kind() or (old.kind(), new.kind()) == ("IntType", "SymIntType")
    return is_kept and extends(*inner, takes_all_of, lambda _: False)


def schema_is_compatible(old, new):
    def describe(argument):
        default = (argument.has_default_value(), argument.default_value)
        return argument.name, default, argument.kwarg_only, argument.alias_info and argument.alias_info.is_write

    def is_kept(old, new):
        # `real_type` tells SymInt from int, where `type` does not.
        return describe(old) == describe(new) and takes_all_of(old.real_type, new.real_type)

    return (
        (old.name, old.overload_name) == (new.name, new.overload_name)
        and extends(old.arguments, new.arguments, is_kept, lambda argument: argument.has_default_value())
        and extends(old.returns, new.returns, is_kept, lambda _: False)
    )


def schema_of(name):
    return getattr(torch.ops.mie_ops, name.removeprefix("mie_ops::")).default._schema


def parameters(function):
    return list(inspect.signature(function).parameters.values())


def parse_parameters(text):
    return parameters(eval(f"lambda {text[text.index('(') + 1 : -1]}: None"))


def signature_is_compatible(old, new):
    def is_kept(old, new):
        return (old.name, old.kind, repr(old.default)) == (new.name, new.kind, repr(new.default))

    return extends(old, new, is_kept, lambda parameter: parameter.default is not parameter.empty)


def test_the_latest_snapshots_cover_everything_public():
    schemas, signatures = dict(SCHEMAS), dict(SIGNATURES)
    assert set(schemas) == {f"mie_ops::{name}" for name in OPERATORS}
    assert set(signatures) == set(FUNCTIONS)
    for name, line in schemas.items():
        assert schema_is_compatible(schema_of(name), parse_schema(line)), f"{name} has grown: freeze it"
    for name, line in signatures.items():
        assert len(parameters(FUNCTIONS[name])) == len(parse_parameters(line)), f"{name} has grown: freeze it"


@pytest.mark.parametrize(("name", "line"), SCHEMAS, ids=names(SCHEMAS))
def test_schema(name, line):
    assert schema_is_compatible(parse_schema(line), schema_of(name)), f"{line}\nhas become\n{schema_of(name)}"


@pytest.mark.parametrize(("name", "line"), SIGNATURES, ids=names(SIGNATURES))
def test_signature(name, line):
    current = FUNCTIONS[name]
    assert signature_is_compatible(parse_parameters(line), parameters(current)), (
        f"{line}\nhas become\n{inspect.signature(current)}"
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
        ("int mode", "SymInt mode", True),
        ("int[]? sizes", "SymInt[]? sizes", True),
        ("SymInt", "int", False),
        ("int mode", "float mode", False),
        ("int[]? sizes", "SymInt[] sizes", False),
        ("Tensor? bias=None", "Tensor bias", False),
        ("Tensor x", "Tensor(a!) x", False),
        ("-> Tensor", "-> (Tensor, Tensor)", False),
    ],
)
def test_the_schema_check_notices_changes(before, after, allowed):
    old = "ns::op(Tensor x, SymInt length, int[]? sizes, Tensor? bias=None, int mode=3) -> Tensor"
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
