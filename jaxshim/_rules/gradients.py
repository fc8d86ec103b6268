"""The marks that tell which equations a gradient made, and the hooks that set them."""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._engine.edits import Edit, shared, wrap, wrap_entry
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, is_differentiable, is_variable, type_of, union
from jaxshim._jax.marks import Mark, marking, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording, eager_notes
from jaxshim._jax.releases import has_vma, is_at_least

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr
    from jax._src.source_info_util import SourceInfo


class Sum(Mark):
    """On the psum that a pvary becomes."""


class Transposed(Mark):
    """On what a psum becomes."""


class InRule(Mark):
    """On all that a backward rule does. Any gradient that it takes is part of the one that called it."""


class Link(NamedTuple):
    """A value, as the jaxpr around a gradient knows it."""

    atom: Atom | None
    constant: Value = None


class Point(NamedTuple):
    """Where a function was linearized."""

    arguments: Sequence[Link]
    outputs: Sequence[Link]
    """Those that depend on the arguments."""


class Replay(NamedTuple):
    """All that it takes to transpose a linear jaxpr again, at other types."""

    jaxpr: Jaxpr
    constants: Sequence[Link]
    inputs: Sequence[Link | None]
    """None for the linear ones."""
    cotangents: Sequence[Link | None]


@dataclasses.dataclass(eq=False)
class Gradient(Mark):
    """On all that a backward pass inside a body binds."""

    source: SourceInfo
    point: Point | None
    loss: Axes
    """The axes along which the function's results are typed as varying."""
    replicated: Axes
    """Those along which some argument is not."""
    cotangents: Sequence[Link] = ()
    results: Sequence[Link] = ()
    replay: Replay | None = None

    def rename(self, names: Mapping[Atom, Atom]) -> None:
        def renamed(links: Sequence[Any]) -> list[Any]:
            is_named = lambda each: each and each.atom is not None and is_variable(each.atom) and each.atom in names
            return [each._replace(atom=names[each.atom]) if is_named(each) else each for each in links]

        self.cotangents, self.results = renamed(self.cotangents), renamed(self.results)
        self.point = self.point and Point(*map(renamed, self.point))
        self.replay = self.replay and Replay(self.replay.jaxpr, *map(renamed, self.replay[1:]))


IN_BODY: contextvars.ContextVar[bool] = contextvars.ContextVar("in_body", default=False)
IN_RULE: contextvars.ContextVar[bool] = contextvars.ContextVar("in_rule", default=False)
NEXT_POINT: contextvars.ContextVar[Point | None] = contextvars.ContextVar("next_point", default=None)
"""The point of a linear jaxpr that is transposed again."""
PLACEMENT: dict[str, Callable[[Jaxpr, Sequence[bool]], Jaxpr]] = {}
"""Under "least" and "safe", how to move each pvary of a linear jaxpr. The first one wins."""
TAKEN: list[bool] = []
"""Empty until some body has taken a gradient, and until then there are no marks to look for."""

_points: weakref.WeakKeyDictionary[Jaxpr, Point] = weakref.WeakKeyDictionary()


def link(recording: Recording, value: Value) -> Link:
    atom = recording.atom(value)
    return Link(atom, None if isinstance(value, jx.Tracer) or recording.is_eager else value)


def is_linear_input(value: Value) -> bool:
    return isinstance(value, (jx.UndefinedPrimal, jx.GradAccum or jx.UndefinedPrimal))


def is_absent(cotangent: Value) -> bool:
    return cotangent is None or isinstance(cotangent, jx.Zero) or not is_differentiable(type_of(cotangent))


def _linearize(wrapped: Callable[..., Any], traceable: Any, *args: Any, **kwargs: Any) -> Any:
    results = wrapped(traceable, *args, **kwargs)
    if IN_BODY.get() or vma.is_checking():
        outputs, constant, jaxpr = results[:3]
        primals = args[0] if args and hasattr(args[0], "unflatten") else args  # a tree from JAX 0.10
        outputs = [x for x, flag in zip(outputs, constant) if not getattr(flag, "is_known", lambda f=flag: f)()]
        recording = Recording()
        _points[jaxpr] = Point([link(recording, x) for x in primals], [link(recording, x) for x in outputs])
    return results


def _backward_pass(
    wrapped: Callable[..., Any],
    jaxpr: Jaxpr,
    transform_stack: bool,
    consts: Sequence[Value],
    primals_in: Sequence[Value],
    cotangents_in: Sequence[Value],
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_checking, placed = vma.is_checking(), jaxpr
    if is_checking and PLACEMENT:
        # A cotangent that is wider than its type gives each device a problem of its own, with no shares to move.
        is_typed = all(vma.axes_of(x) <= axes for x, axes in zip(cotangents_in, vma.result_axes(jaxpr)))
        if place := is_typed and PLACEMENT.get("least") or PLACEMENT.get("safe"):
            placed = place(jaxpr, list(map(is_linear_input, [*consts, *primals_in])))
    transpose = lambda: wrapped(placed, transform_stack, consts, primals_in, cotangents_in, *args, **kwargs)
    if not transform_stack or not (is_checking or IN_BODY.get()):  # JAX's own transposes of inner jaxprs pass False.
        return transpose()
    loss = union(axes for x, axes in zip(cotangents_in, vma.result_axes(jaxpr)) if not is_absent(x))
    linear = [x for x in primals_in if is_linear_input(x)]
    manual = vma.manual_axes() if is_checking else NO_AXES
    replicated = union(manual - vma.varying(x.aval) for x in linear if is_differentiable(x.aval))
    gradient = Gradient(jx.current_source(), _points.get(jaxpr) or NEXT_POINT.get(), loss, replicated)
    TAKEN[:] = [True]
    with marking(gradient):
        results = transpose()
    recording = Recording()
    gradient.cotangents = [link(recording, x) for x in cotangents_in if not is_absent(x)]
    if isinstance(results, list):
        cotangents = [x for x, primal in zip(results, primals_in) if is_linear_input(primal)]
    else:
        cotangents = [getattr(x, "val", None) for x in linear]
    gradient.results = [Link(None) if is_absent(x) else link(recording, x) for x in cotangents]
    has_only_values = not jaxpr.effects - _axis_effects(jaxpr) and (isinstance(results, list) or not results)
    if is_checking and recording.is_direct and not recording.is_eager and has_only_values:
        gradient.replay = Replay(
            jaxpr,
            [link(recording, x) for x in consts],
            [None if is_linear_input(x) else link(recording, x) for x in primals_in],
            [None if is_absent(x) else link(recording, x) for x in cotangents_in],
        )
    return results


def _finish(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As it finishes a jaxpr, JAX renames each unused variable, such as a loss, and on 0.6.0 every one."""
    if not TAKEN or not vma.is_checking():
        return wrapped(*args, **kwargs)
    atoms = lambda eqns: [atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)]
    eqns = args[2] if is_at_least("0.7") else args[0].eqns
    old, finished = atoms(eqns), wrapped(*args, **kwargs)
    eqns = eqns if is_at_least("0.7") else finished[0].eqns
    names = {before: after for before, after in zip(old, atoms(eqns)) if is_variable(before)}
    names.update(() if is_at_least("0.7") else zip(args[0].invars, finished[0].invars))
    for gradient in {mark for eqn in eqns for mark in marks_on(eqn, Gradient)}:
        gradient.rename(names)
    return finished


def _axis_effects(jaxpr: Jaxpr) -> set[object]:
    return {effect for effect in jaxpr.effects if isinstance(effect, jx.NamedAxisEffect)}


def _marked_with(mark: Mark) -> Callable[..., Any]:
    def transpose(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
        with marking(mark):
            return wrapped(*args, **params)

    return transpose


def backward_passes() -> list[str]:
    """The functions that transpose a jaxpr. From JAX 0.8.2, the older one calls the newer."""
    names = ["backward_pass3"] * is_at_least("0.7.1") + ["backward_pass"] * (not is_at_least("0.8.2"))
    return [f"jax._src.interpreters.ad:{name}" for name in names]


@shared
def gradient_marks() -> list[Edit]:
    marks = {jx.psum_p: Transposed(), **({jx.pvary_p: Sum(), jx.psum_invariant_p: Transposed()} if has_vma() else {})}
    renaming = "_drop_unused_vars" if is_at_least("0.6.1") else "_inline_literals"
    renames = has_vma() and not is_at_least("0.10.1")
    return [
        jx,
        eager_notes,
        *([wrap(f"jax._src.interpreters.partial_eval:{renaming}", _finish)] if renames else []),
        wrap("jax._src.interpreters.ad:linearize", _linearize),
        *(wrap(name, _backward_pass) for name in backward_passes()),
        *(wrap_entry(jx.transposes, primitive, _marked_with(mark)) for primitive, mark in marks.items()),
    ]
