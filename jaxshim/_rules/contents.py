"""Which primitives and marks a jaxpr holds at any depth. Most analyses look here first, and find nothing to do."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.jaxprs import jaxprs_in_params, opened, operation_in
from jaxshim._jax.marks import Mark, MarkType
from jaxshim._jax.operations import expansion
from jaxshim._jax.origins import name_of
from jaxshim._rules.primitives import ARITHMETIC

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


class Contents(NamedTuple):
    names: set[str]
    """Those of the primitives. The empty one stands for a library's."""
    marks: set[Mark]
    noted: set[Mark]
    """The subjects of the notes."""

    def marked(self, kind: type[MarkType]) -> list[MarkType]:
        return [mark for mark in self.marks if isinstance(mark, kind)]


_known: weakref.WeakKeyDictionary[Jaxpr, Contents] = weakref.WeakKeyDictionary()


def contents(jaxpr: Jaxpr) -> Contents:
    jaxpr = opened(jaxpr)
    if (found := _known.get(jaxpr)) is None:
        found = _known[jaxpr] = contents_of(jaxpr.eqns)
    return found


def contents_of(eqns: Iterable[JaxprEqn]) -> Contents:
    found, stack, inner = Contents(set(), set(), set()), (), set["Jaxpr"]()
    for eqn in eqns:
        if eqn.source_info.name_stack.stack != stack:
            stack = eqn.source_info.name_stack.stack
            found.marks.update(entry for entry in stack if isinstance(entry, Mark))
        found.names.add(name := name_of(eqn.primitive))
        if name == "note":
            found.noted.add(eqn.params["subject"])
        elif name not in ARITHMETIC:
            inner.update(_inner(eqn, name))
    for jaxpr in inner:
        for mine, theirs in zip(found, contents(jaxpr)):
            mine.update(theirs)  # type: ignore[attr-defined]
    return found


def _inner(eqn: JaxprEqn, name: str) -> Iterable[Jaxpr]:
    if name == "jit":  # Most are, and they have many parameters.
        return [eqn.params["jaxpr"]]
    operation = operation_in(eqn.params) if name == "call_hi_primitive" else None
    if operation is not None and not type(operation).__module__.startswith("jax."):
        return filter(None, [expansion(operation)])
    return jaxprs_in_params(eqn.params)
