"""The hook that hands each body to the patches that review it, once its Python has run."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, Switch, assign, shared, wrap
from jaxshim._jax import calls, vma
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value, around
from jaxshim._jax.names import jx, target
from jaxshim._jax.recording import Recording, eager_notes
from jaxshim._jax.releases import has_vma, is_at_least
from jaxshim._rules.gradients import IN_BODY
from jaxshim._rules.graph import Graph, Node
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh
    from jax.tree_util import PyTreeDef


@dataclasses.dataclass
class Body:
    function: Callable[..., Any]
    sizes: Mapping[Hashable, int]
    """Those of the axes that this call makes manual."""
    is_checked: bool
    recording: Recording
    args: Sequence[Value]
    in_axes: Sequence[Axes]
    results: list[Value] = dataclasses.field(default_factory=list)
    """A review may put others in their place."""
    claims: Sequence[Axes] = ()
    """For each result, the axes along which out_specs says that it is replicated."""
    tree: PyTreeDef | None = None
    inputs: Sequence[Node | None] = ()
    """The nodes of the arguments, once the variance is known."""
    rewritten: list[tuple[Jaxpr, Sequence[Axes]]] = dataclasses.field(default_factory=list)
    """The jaxprs that `check_rep` has rewritten meanwhile, with the axes of their inputs."""

    @functools.cached_property
    def variance(self) -> Variance:
        return self.variance_so_far()

    def variance_so_far(self) -> Variance:
        outputs = [atom for atom in map(self.recording.atom, self.results) if atom is not None]
        graph = Graph(self.recording.equations(), (), outputs)
        self.inputs = [graph.top.find(self.recording.atom(arg)) for arg in self.args]
        inputs = {node: axes for node, axes in zip(self.inputs, self.in_axes) if node}
        return Variance(graph, inputs, self.sizes, typed=has_vma() and self.is_checked)

    @functools.cached_property
    def nodes(self) -> list[Node | None]:
        """Those of the results. None stands for a constant."""
        return [self.variance.graph.top.find(self.recording.atom(result)) for result in self.results]

    def is_hidden(self) -> bool:
        return any(map(self.recording.is_hidden, self.results))

    def mistyped(self) -> list[Axes]:
        """For each result, the claims that its type does not bear out."""
        return [claim & self._axes_of(result) for claim, result in zip(self.claims, self.results)]

    def _axes_of(self, value: Value) -> Axes:
        if has_vma():
            return vma.axes_of(value)
        return frozenset(self.sizes) - value.rep if isinstance(value, jx.RewriteTracer) else NO_AXES


REVIEWS: dict[int, Callable[[Body], None]] = {}
"""They run in the order of their keys."""
CURRENT: contextvars.ContextVar[Body | None] = contextvars.ContextVar("current", default=None)

_called: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("called", default=None)
"""The function of a call that has checked its arguments, until it is bound. Transformations bind without that."""


def _note_call(wrapped: Callable[..., None], f: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    wrapped(f, *args, **kwargs)
    # An eager shard_map runs each primitive in another one.
    is_internal = getattr(f, "__module__", None) == target("shard_map:").rstrip(":")
    _called.set(None if is_internal else f)


def _take_call() -> Callable[..., Any] | None:
    function = _called.get()
    _called.set(None)
    return function


def _reviewed(
    function: Callable[..., Any],
    sizes: Mapping[Hashable, int],
    is_checked: bool,
    params: Params,
    run: Any,
    *args: Value,
) -> Any:
    manual = frozenset(sizes)
    in_axes = [manual if axes is None else axes for axes in map(calls.mentioned, calls.specs(params, "in"))]
    body = Body(function, sizes, is_checked, Recording(), args, in_axes)
    with setting(IN_BODY, True), setting(CURRENT, body):
        results = run(*args)
    tree, specs = results.unpack_aux() if is_at_least("0.9.2") else (results, calls.specs(params, "out"))
    body.results, body.tree = list(tree), getattr(tree, "tree", None)
    body.claims = [NO_AXES if axes is None else manual - axes for axes in map(calls.mentioned, specs)]
    for _, review in sorted(REVIEWS.items()):
        review(body)
    return tree.update(body.results).with_aux(specs) if is_at_least("0.9.2") else body.results


def _bind(switch: Switch) -> Callable[..., Any]:
    kind = type(jx.shard_map_p)
    own = vars(kind).get("bind")

    def bind(primitive: Primitive, /, *args: Any, **params: Any) -> Any:
        if switch and (function := _take_call()):
            review = functools.partial(
                _reviewed, function, calls.manual_sizes(params), calls.is_checked(params), params
            )
            if "subfuns" in params:
                params = {**params, "subfuns": (functools.partial(review, *params["subfuns"]),)}
            else:
                args = (around(args[0], review), *args[1:])
        return own(primitive, *args, **params) if own else super(kind, primitive).bind(*args, **params)

    return bind


def _before_rewrite(
    wrapped: Callable[..., WrappedFun],
    fun: WrappedFun,
    mesh: Mesh,
    in_names: Any,
    out_names_thunk: Any,
    *args: Any,
    **kw: Any,
) -> WrappedFun:
    """`check_rep` wraps the body before it is bound, and the review must lie inside that."""
    if function := _take_call():
        params = {"in_names": in_names, "out_names_thunk": out_names_thunk}
        fun = around(fun, functools.partial(_reviewed, function, dict(mesh.shape), True, params))
    return wrapped(fun, mesh, in_names, out_names_thunk, *args, **kw)


@shared
def reviewing() -> list[Edit]:
    return [
        jx,
        eager_notes,
        wrap(target("shard_map:_check_specs_vs_args"), _note_call),
        assign(target("shard_map:ShardMapPrimitive.bind"), _bind),
        *([] if has_vma() else [wrap(target("shard_map:_efficient_transpose_rewrite"), _before_rewrite)]),
    ]
