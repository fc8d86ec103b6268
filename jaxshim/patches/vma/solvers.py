"""custom_linear_solve and custom_root: the unknown varies wherever the function of it does.

JAX transposes that function at the unknown's type. Were it replicated, the devices' separate
problems would be summed into one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, wrap_inside
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import union
from jaxshim.patches._probing import data, expect, gradient, jax, lax
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._tracker import axes_of, cast

MODULE = "jax._src.lax.control_flow.solves"


def linear_solve(wrapped: Callable[..., Any], matvec: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(matvec, _widened_by(matvec, b), *args, **kwargs)


def root(wrapped: Callable[..., Any], f: Any, initial_guess: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(f, _widened_by(f, initial_guess), *args, **kwargs)


def _widened_by(function: Callable[[Any], Any], unknown: Any) -> Any:
    leaves, structure = jax.tree_util.tree_flatten(unknown)
    if not _tracker.check_flag().value or all(axes_of(leaf) == _tracker.manual_axes() for leaf in leaves):
        return unknown
    jaxpr = _tracker.trace(lambda: jax.tree_util.tree_leaves(function(unknown)))
    axes = union(_retyping.result_axes(jaxpr))
    return structure.unflatten([cast(leaf, axes) for leaf in leaves])


def edits() -> list[Edit]:
    return [
        wrap_inside(f"{MODULE}:custom_linear_solve", linear_solve, takes=("matvec", "b")),
        wrap_inside(f"{MODULE}:custom_root", root, takes=("f", "initial_guess")),
    ]


def probe() -> None:
    def divide(matvec: Any, b: Any) -> Any:
        return b / matvec(jax.numpy.ones_like(b))

    solve = gradient(lambda x, w: lax.custom_linear_solve(lambda v: x * v, w[None], divide, divide))
    expect(solve(1.0), (1 / data()).sum())


PATCH = Patch(
    name="solver-axes",
    summary="lax.custom_linear_solve and lax.custom_root with a replicated right-hand side or first guess",
    symptom="a silently wrong gradient, or a type error, from cg, gmres and other implicit solvers",
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
