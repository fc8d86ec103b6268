"""Marks that jaxshim puts on equations.

They ride in the name stack, the one part of an equation that every transformation of JAX passes on. They
are told by their class, so no scope of a user's can pass for one, and they add nothing to any name.
A mark never holds a variable, since JAX makes new ones whenever it evaluates a jaxpr. That is what notes are for.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, TypeVar

from jaxshim._jax.jaxprs import Axes
from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn


class Mark:
    name = ""

    def wrap(self, names: object) -> object:
        return names


class Flag(Mark):
    """A mark that says nothing but that it is there."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))


MarkType = TypeVar("MarkType", bound=Mark)


def marking(mark: Mark) -> contextlib.AbstractContextManager[object]:
    """Mark every equation that is bound in the block."""
    return jx.set_name_stack(jx.NameStack((*jx.current_name_stack().stack, mark)))


def marked(eqn: JaxprEqn, mark: Mark) -> JaxprEqn:
    stack = eqn.source_info.name_stack + jx.NameStack((mark,))
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def unmarked(eqn: JaxprEqn) -> JaxprEqn:
    """It keeps its line, and loses its marks and scopes."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=jx.NameStack()))


def marks_on(eqn: JaxprEqn, *kinds: type[MarkType]) -> list[MarkType]:
    """Outermost first."""
    return [each for each in eqn.source_info.name_stack.stack if isinstance(each, kinds)]


def current_marks(*kinds: type[MarkType]) -> list[MarkType]:
    """Those of the equation that JAX is evaluating or transposing, and of the blocks around it."""
    return [each for each in jx.current_name_stack().stack if isinstance(each, kinds)]


class Apart(Mark):
    """On a cond whose branches are sure to be taken by different devices along these axes."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
