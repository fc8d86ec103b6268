"""The marks and notes that tell which equations a gradient inside a body made, and at which values.

For `jax.grad(lambda w: w * x)(w)` with a replicated `w`, the body holds

    a = pvary w                 b = mul a x             the function itself
    note[Point] w b                                     where it was linearized
    c = mul 1.0 x               Gradient
    d = psum c                  Gradient, Sum           the transpose of the pvary
    note[Replay] x 1.0 d                                what the backward pass read and gave
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax.jaxprs import Axes, Value, is_differentiable, type_of, union
from jaxshim._jax.marks import Flag, Mark, current_marks, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.notes import Exact, note
from jaxshim._jax.origins import name_of
from jaxshim._rules.primitives import SUMS

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn
    from jax._src.source_info_util import SourceInfo


class Sum(Flag):
    """On the psum that a pvary becomes."""


class Transposed(Flag):
    """On what a psum becomes."""


class InRule(Flag):
    """On all that a backward rule does. Any gradient that it takes is part of the one that called it."""


class Mixed(Flag):
    """With `check_rep`, on a call with a backward rule whose operands do not all vary alike."""


class Agreed(Mark):
    """On a call whose backward rule gets the same whole cotangent on every device, and so gives wholes, not shares."""

    def __init__(self, axis: Hashable) -> None:
        self.axis = axis


def agreed_axes(exchanged: Sequence[Axes]) -> Axes:
    """Those of the equation that JAX is about to transpose. They do not reach a call that its rule makes.

    `exchanged` has the axes along which the function communicated for each result. There every device's part counts.
    """
    own = itertools.takewhile(lambda mark: isinstance(mark, Agreed), reversed(current_marks(Agreed, InRule)))
    return frozenset(mark.axis for mark in own if isinstance(mark, Agreed)) - union(exchanged)


class Written(Flag):
    """On a pvary that the user wrote."""


class Added(Flag):
    """On a pvary that jaxshim adds around a branch or loop."""


class Point(Mark):
    """The subject of a note on a function's float arguments, and on the outputs that depend on them."""

    def __init__(self, arguments: Sequence[Value], outputs: Sequence[Value] | None) -> None:
        """A function that is only transposed has no outputs yet."""
        self.has_outputs = outputs is not None
        note(self, [x for x in arguments if is_differentiable(_tangent_type(x))], outputs or ())

    def __repr__(self) -> str:
        return "Point"


class Adjoint(Point):
    """That of a solver's transposed operator. It needs no note: its argument widens with all else that it reads."""

    def __init__(self) -> None:
        self.has_outputs = False


def _tangent_type(argument: Value) -> Any:
    return getattr(aval := type_of(argument), "inner_aval", aval)


class Gradient(Mark):
    """On all that a backward pass inside a body binds."""

    def __init__(self, source: SourceInfo, point: Point | None, loss: Axes, replicated: Axes) -> None:
        self.source, self.point = source, point
        self.loss = loss
        """The axes along which the function's outputs are typed as varying."""
        self.replicated = replicated
        """Those along which some argument is not."""


class Replay(Exact):
    """The subject of a note on a backward pass's constants, inputs, cotangents and results, to run it again."""

    def __init__(self, gradient: Gradient, jaxpr: Jaxpr, is_linear: Sequence[bool], has_cotangent: Sequence[bool]):
        self.gradient, self.jaxpr, self.is_linear, self.has_cotangent = gradient, jaxpr, is_linear, has_cotangent

    def __repr__(self) -> str:
        return "Replay"


def is_linear_input(value: Value) -> bool:
    return isinstance(value, (jx.UndefinedPrimal, jx.GradAccum or jx.UndefinedPrimal))


def is_absent(cotangent: Value) -> bool:
    return cotangent is None or isinstance(cotangent, jx.Zero) or not is_differentiable(type_of(cotangent))


def stems_from(eqn: JaxprEqn, kind: type[Sum | Transposed]) -> bool:
    """Whether the first transpose that led to it was of a pvary (Sum) or of a psum (Transposed)."""
    return [type(mark) for mark in marks_on(eqn, Sum, Transposed)[:1]] == [kind]


def is_added_sum(eqn: JaxprEqn) -> bool:
    """Whether it is a psum that would not be there with the check off."""
    return name_of(eqn.primitive) in SUMS and stems_from(eqn, Sum)
