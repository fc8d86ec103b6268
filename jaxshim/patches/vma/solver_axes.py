"""custom_linear_solve and custom_root: the unknown varies wherever the function of it does, and nowhere else.

JAX transposes that function at the unknown's type. Were it too narrow, the devices' separate problems would
be summed into one. Were it too wide, one problem that they share through a psum would count once for each.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, shadow, wrap, wrap_entry, wrap_inside
from jaxshim._engine.patch import Patch
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Params, Value, call, trace, union
from jaxshim._jax.marks import marking
from jaxshim._jax.modes import AS_WRITTEN, setting
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, is_at_least, jax, jnp, lax
from jaxshim._jax.vma import axes_of, manual_axes, varying, with_varying
from jaxshim._probing import data, expect, gradient
from jaxshim._rules import solves
from jaxshim._rules.control_flow import fixed_point
from jaxshim._rules.gradients import Adjoint, InRule
from jaxshim._vma import retyping
from jaxshim._vma.binding import BIND_RULES, RESULT_RULES, Bind, every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue


MODULE = "jax._src.lax.control_flow.solves"


def linear_solve(wrapped: Callable[..., Any], matvec: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(*typed_problem(matvec, b), *args, **kwargs)


def root(wrapped: Callable[..., Any], f: Any, initial_guess: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(*typed_problem(f, initial_guess), *args, **kwargs)


def typed_problem(function: Callable[[Any], Any], unknown: Any) -> tuple[Callable[[Any], Any], Any]:
    """The function is traced here in place of JAX's first call of it, so its Python runs no more often."""
    leaves, structure = jax.tree_util.tree_flatten(unknown)
    if not vma.is_checking() or all(axes_of(leaf) == manual_axes() for leaf in leaves):
        return function, unknown
    structures = []

    def flat(*leaves: Value) -> list[Value]:
        results, structure_of_results = jax.tree_util.tree_flatten(function(structure.unflatten(leaves)))
        structures.append(structure_of_results)
        return results

    jaxpr = trace(flat, map(jx.typeof, leaves))
    axes = tuple(map(axes_of, leaves))
    with setting(AS_WRITTEN, True):
        axes = fixed_point(retyping.VMA, jaxpr, (), axes) if structures == [structure] else axes
        jaxpr = retyping.VMA.retype(jaxpr, axes, axes if structures == [structure] else ())

    def once(_: Callable[[Any], Any], unknown: Any) -> Any:
        if structures:
            return structures.pop().unflatten(call(jaxpr, *jax.tree_util.tree_leaves(unknown)))
        return function(unknown)

    return functools.partial(once, function), structure.unflatten(list(map(vma.pvary, leaves, axes)))


def transpose_operator(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """This gradient is part of JAX's own rule, and none of the user's."""
    with marking(Adjoint()):
        transposed = wrapped(*args, **kwargs)

    def marked(unknown: Any) -> Any:
        with marking(InRule()), marking(Adjoint()):
            return transposed(unknown)

    return marked


def bind_solve(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    unknown, is_transposable = solves.unknown_axes(retyping.VMA, tuple(map(axes_of, operands)), params)
    common = frozenset.intersection(*unknown) if unknown else NO_AXES
    start = len(operands) - len(unknown)
    with contextlib.nullcontext() if is_transposable else marking(solves.Untransposable()):
        return bind(*map(vma.pvary, operands, (common,) * start + unknown), **params)


def solve_results(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    """JAX insists that the unknowns and the auxiliary results vary alike."""
    unknown, solve = avals[sum(params["const_lengths"]) :], params["jaxprs"].solve
    with jx.check_flag(False):
        results, effects = own(*avals, **params)
    axes = list(map(varying, unknown))
    further = union(new - old for new, old in zip(axes, vma.result_axes(solve)))
    axes += [each | further for each in vma.result_axes(solve)[len(axes) :]]
    return list(map(with_varying, results, axes)), effects


def keep_operands(wrapped: Callable[..., Any], *operands: Value) -> Any:
    return operands if vma.is_checking() else wrapped(*operands)


def edits() -> list[Edit]:
    matching = "auto_insert_reshard" if is_at_least("0.10.1") else "standard_insert_pvary"
    return [
        every_primitive,
        gradient_marks,
        wrap_inside(f"{MODULE}:custom_linear_solve", linear_solve),
        wrap_inside(f"{MODULE}:custom_root", root),
        wrap(f"{MODULE}:_transpose_one_output", transpose_operator),
        shadow(f"{MODULE}:core", **{matching: keep_operands}),
        entry(BIND_RULES, jx.linear_solve_p, bind_solve),
        entry(RESULT_RULES, jx.linear_solve_p, solve_results),
        wrap_entry(jx.transposes, jx.linear_solve_p, solves.transpose),
    ]


def probe() -> None:
    def divide(matvec: Any, b: Value) -> Value:
        return b / matvec(jnp.ones_like(b))

    solve = gradient(lambda x, w: lax.custom_linear_solve(lambda v: x * v, w[None], divide, divide))
    expect(solve(1.0), (1 / data()).sum())


PATCH = Patch(
    name="solver-axes",
    summary="lax.custom_linear_solve and lax.custom_root with a replicated right-hand side or first guess, "
    "or with a psum in their function",
    symptom="a silently wrong gradient, or a type error, from cg, gmres and other implicit solvers",
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="got .*, not|TypeError|ValueError",
)
