"""Marks that jaxshim puts on equations.

They ride in the name stack, the one part of an equation that every transformation of JAX passes on. They
are told by their class, so no scope of a user's can pass for one, and they add nothing to any name.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn
    from jax._src.source_info_util import SourceInfo


class Mark:
    name = ""

    def wrap(self, names: object) -> object:
        return names


Kind = TypeVar("Kind", bound=Mark)


@contextlib.contextmanager
def marking(mark: Mark) -> Iterator[None]:
    """Mark every equation that is bound in the block."""
    with jx.set_name_stack(jx.current_name_stack() + jx.NameStack((mark,))):
        yield


def marked(eqn: JaxprEqn, mark: Mark) -> JaxprEqn:
    stack = eqn.source_info.name_stack + jx.NameStack((mark,))
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def remarked(eqn: JaxprEqn, old: Mark, new: Mark) -> JaxprEqn:
    stack = jx.NameStack(tuple(new if each is old else each for each in eqn.source_info.name_stack.stack))
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def marks_on(eqn: JaxprEqn, kind: type[Kind]) -> list[Kind]:
    """Outermost first."""
    return [each for each in eqn.source_info.name_stack.stack if isinstance(each, kind)]


def current_marks(kind: type[Kind]) -> list[Kind]:
    """Those of the equation that JAX is evaluating or transposing, and of the blocks around it."""
    return [each for each in jx.current_name_stack().stack if isinstance(each, kind)]


def line_of(source: SourceInfo) -> str:
    """The user's line as "file.py:LINE", or nothing. It serves messages alone."""
    place = jx.summarize(source).rpartition(" (")[0]
    file = place.rpartition(":")[0]  # Newer releases add a column.
    return file if file.rpartition(":")[2].isdigit() else place


def current_line() -> str:
    return line_of(jx.current_source())
