"""Digests of another library's code, which ignore comments, docstrings, annotations, messages and layout."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from mie_ops.integrations._patching.stock import home, is_stock, wrappings

_IGNORED_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "ctx", "kind"}
# The patches call what the constructors build, and Flux's own rotation. The backends all compute the same attention.
_IGNORED_FUNCTIONS = {"__init__", "apply_rotary_emb", "dispatch_attention_fn"}


def fingerprint(code: Any) -> str:
    """Of a function or a class's methods, with the helpers that they call. Empty if any is foreign or missing."""
    members = vars(code).items() if isinstance(code, type) else [("", code)]
    pending = [x for name, x in members if name not in _IGNORED_FUNCTIONS and inspect.isfunction(x)]
    texts: dict[Any, str] = {}
    while pending:
        function = pending.pop()
        if not is_stock(function):
            return ""
        *_, inner = wrappings(function)
        if inner not in texts:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(inner)))
            except (OSError, SyntaxError):
                return ""
            texts[inner] = " ".join(_words(tree))
            if home(inner) == code.__module__:
                pending += _helpers(inner)
    return hashlib.sha256("\n".join(sorted(texts.values())).encode()).hexdigest()[:12]


def _helpers(function: Any) -> list[Any]:
    named = (function.__globals__.get(name) for name in function.__code__.co_names if name not in _IGNORED_FUNCTIONS)
    return [x for x in named if inspect.isfunction(x) and not home(x).startswith("torch.")]


def _words(node: Any) -> Iterator[str]:
    """Unlike `ast.dump`, the same under every Python."""
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"({type(node).__name__}"
        for name, value in () if isinstance(node, ast.Raise | ast.JoinedStr) else sorted(ast.iter_fields(node)):
            if name not in _IGNORED_FIELDS and value is not None and value != []:
                yield name
                yield from _words(value)
        yield ")"
