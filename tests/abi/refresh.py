"""Rewrites baseline/ from include/mie_ops.h and the installed package, unless a call written for it would break.

Structs, schemas and signatures may only grow at the end, with defaults, and `int` may become `SymInt`. To break a
Python caller on purpose, delete that function's line from the baseline first.
"""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch._C import parse_schema

import mie_ops
from mie_ops import distributed, integrations
from mie_ops._torch.library import OPERATORS

HERE = Path(__file__).resolve().parent
BASELINE, INCLUDE = HERE / "baseline", HERE.parents[1] / "include"
INTEGRATIONS = (integrations, integrations.diffusers, integrations.transformers, integrations.vllm)


def schemas():
    return [str(getattr(torch.ops.mie_ops, name).default._schema) for name in OPERATORS]


def signatures():
    def without_types(function):
        parameters = inspect.signature(function).parameters.values()
        return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    return sorted(
        f"{module.__name__}.{name}{without_types(getattr(module, name))}"
        for module in (mie_ops, mie_ops.compat, mie_ops.compat.mindiesd, distributed, *INTEGRATIONS)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    )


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

    old, new = parse_schema(old), parse_schema(new)
    return extends(old.arguments, new.arguments, is_kept, lambda argument: argument.has_default_value()) and extends(
        old.returns, new.returns, is_kept, lambda _: False
    )


def signature_is_compatible(old, new):
    def parameters(line):
        function = eval(f"lambda {line[line.index('(') + 1 : -1]}: None", {"torch": torch})
        return list(inspect.signature(function).parameters.values())

    def is_kept(old, new):
        return (old.name, old.kind, repr(old.default)) == (new.name, new.kind, repr(new.default))

    return extends(parameters(old), parameters(new), is_kept, lambda added: added.default is not added.empty)


# Each file of one declaration a line: what the package has now, and the rule for a change.
LISTS = {"schemas.txt": (schemas, schema_is_compatible), "signatures.txt": (signatures, signature_is_compatible)}


def frozen(file):
    return (BASELINE / file).read_text().splitlines()


def broken(old, new, is_compatible):
    """The lines of `old` that `new` lacks, or has changed in a way that breaks their callers."""
    by_name = {line.partition("(")[0]: line for line in new}
    now = [by_name.get(line.partition("(")[0]) for line in old]
    return [line for line, current in zip(old, now, strict=True) if not (current and is_compatible(line, current))]


def header_is_compatible():
    pins = subprocess.check_output(["awk", "-f", HERE / "compatible.awk", BASELINE / "mie_ops.h"])
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    return subprocess.run(compiler, input=pins).returncode == 0


def refresh():
    lost = [line for file, (current, rule) in LISTS.items() for line in broken(frozen(file), current(), rule)]
    lost += [] if header_is_compatible() else ["mie_ops.h"]
    if lost:
        sys.exit("\n".join(["The baseline is unchanged, since callers of these would break:", *lost]))
    header = re.sub(r"/\*.*?\*/", "", (INCLUDE / "mie_ops.h").read_text(), flags=re.S).splitlines()
    for file, lines in {"mie_ops.h": header, **{file: current() for file, (current, _) in LISTS.items()}}.items():
        (BASELINE / file).write_text("".join(f"{line.rstrip()}\n" for line in lines if line.strip()))


if __name__ == "__main__":
    refresh()
