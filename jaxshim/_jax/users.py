"""Which of JAX's private names a patch can come to use, so that a missing one breaks no other patch.

It is read from jaxshim's own source, and so cannot fall behind it. That takes a moment, but happens only
on a JAX that has moved a name.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import os
from collections.abc import Iterator

_PACKAGE = __name__.rsplit(".", 2)[0]
_FOLDER = os.path.dirname(os.path.dirname(__file__))

Definition = tuple[str, str]
"""A module, and a name at its top level."""


def names_used_by(patch_module: str) -> set[str]:
    """The attributes of `jx` in all the code that the module's PATCH leads to, but for its probe."""
    found: set[str] = set()
    pending, seen = [(patch_module, "PATCH")], set[Definition]()
    while pending:
        names, others = _uses(pending.pop())
        found |= names
        pending += others - seen
        seen |= others
    return found


@functools.cache
def _uses(definition: Definition) -> tuple[set[str], set[Definition]]:
    module, name = definition
    statements, imported = _top_level(module)
    names, others = set(), set()
    for node in _code_in(statements[name]) if name in statements else ():
        if isinstance(node, ast.Name):
            others.add(imported.get(node.id, (module, node.id)))
        elif isinstance(node, ast.Attribute):
            first, *path = ast.unparse(node.value).split(".")
            if first == "jx" and not path:
                names.add(node.attr)
            elif first in imported and _is_module(owner := ".".join([*imported[first], *path])):
                others.add((owner, node.attr))
    return names, others


def _is_module(name: str) -> bool:
    return os.path.isfile(os.path.join(_FOLDER, *name.removeprefix(_PACKAGE).split(".")) + ".py")


@functools.cache
def _top_level(module: str) -> tuple[dict[str, ast.AST], dict[str, Definition]]:
    statements: dict[str, ast.AST] = {}
    imported: dict[str, Definition] = {}
    for node in ast.parse(inspect.getsource(importlib.import_module(module))).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            statements[node.name] = node
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            stored = [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
            statements.update((each.id, node) for each in stored)
        elif isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(_PACKAGE):
            imported.update((each.asname or each.name, (node.module, each.name)) for each in node.names)
    return statements, imported


def _code_in(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for field, value in ast.iter_fields(node):
        is_probe = isinstance(node, ast.keyword) and node.arg == "probe"
        for child in (
            () if is_probe or field in ("annotation", "returns") else value if isinstance(value, list) else [value]
        ):
            if isinstance(child, ast.AST):
                yield from _code_in(child)
