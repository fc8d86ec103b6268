"""Along which axes the unknown of a linear solve varies, for both checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, equations, union
from jaxshim._jax.lines import current_line
from jaxshim._jax.marks import Flag, current_marks
from jaxshim._jax.origins import name_of
from jaxshim._rules.contents import contents
from jaxshim._rules.control_flow import Check, Types, Typing, fixed_point
from jaxshim._rules.primitives import SUMS
from jaxshim._rules.refusals import for_this_check, refusal

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


class Untransposable(Flag):
    """On a solve whose transposed operator does not suit its unknown."""


def _parts(operands: Types, params: Params) -> list[tuple[Jaxpr, Types]]:
    """The operator, its transpose and their two solvers, each with the axes of its constants."""
    parts, start = [], 0
    for jaxpr, count in zip(params["jaxprs"], params["const_lengths"]):
        parts.append((jaxpr, operands[start : start + count]))
        start += count
    return parts


def _sums(jaxpr: Jaxpr, axes: Axes) -> bool:
    return any(name_of(eqn.primitive) in SUMS and not axes.isdisjoint(eqn.params["axes"]) for eqn in equations(jaxpr))


def unknown_axes(check: Check, operands: Types, params: Params) -> tuple[Types, bool]:
    """Also whether the solve can be transposed at these axes."""
    matvec, vecmat, solve, _ = _parts(operands, params)
    given = unknown = operands[sum(params["const_lengths"]) :]
    common = union(operands)
    if not _sums(matvec[0], common):  # Each device has a problem of its own.
        given = unknown = (common,) * len(unknown)
    while (wider := fixed_point(check, *solve, fixed_point(check, *matvec, unknown))) != unknown:
        unknown = wider
    # An operator with a psum was transposed for one problem that the devices share.
    is_split = _sums(matvec[0], union(new - old for new, old in zip(unknown, given)))
    is_closed = vecmat[0] is None or fixed_point(check, *vecmat, unknown) == unknown
    return unknown, is_closed and not is_split and not _iterates_on_shares(check, matvec, unknown, params)


def _iterates_on_shares(check: Check, matvec: tuple[Jaxpr, Types], unknown: Types, params: Params) -> bool:
    """An operator that ends in an all_gather is the same everywhere, but its transpose gives each device a share.

    An iterative solver would then stop at another step on each device, and hang.
    """
    (operator, constants), solver = matvec, params["jaxprs"].transpose_solve
    names = contents(solver).names if solver else set()
    if not {"while", "reduce_scatter"} <= names:
        return False
    inputs = [*constants, *[NO_AXES] * len(unknown)]
    variance = _rules.variance.Variance(operator, inputs, check.sizes, is_typed=False)
    typed, real = variance.output_axes(_rules.variance.Sense.TYPED), variance.output_axes()
    return any(a & variance.split - b for a, b in zip(typed, real))


def type_solve(check: Check, operands: Types, params: Params) -> Typing:
    unknown, is_transposable = unknown_axes(check, operands, params)
    start, common = len(operands) - len(unknown), frozenset.intersection(*unknown) if unknown else NO_AXES
    inputs = tuple(axes | common for axes in operands[:start]) + unknown
    parts = _parts(inputs, params)

    def results(jaxpr: Jaxpr, constants: Types) -> Types:
        return unknown + check.infer(jaxpr, constants + unknown)[len(unknown) :]

    def retyped() -> Params:
        kept = [jaxpr is None or n % 2 and not is_transposable for n, (jaxpr, _) in enumerate(parts)]
        jaxprs = [j if keep else check.retype(j, c + unknown, results(j, c)) for keep, (j, c) in zip(kept, parts)]
        return {**params, "jaxprs": type(params["jaxprs"])(*jaxprs)}

    return Typing(inputs, results(*parts[2]), retyped)


def transpose(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if current_marks(Untransposable):
        raise refusal(
            for_this_check("solver-axes", "solver-rule"),
            f"The linear solve at {current_line()} has no clear gradient: its operator sums or gathers across devices, "
            "but its transpose or its solver differs between them. End the operator with a psum, give the solver only "
            "replicated values, and before JAX 0.6 use a symmetric operator, such as that of the normal equations.",
        )
    return wrapped(*args, **params)
