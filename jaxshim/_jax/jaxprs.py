"""Reading, tracing and evaluating jaxprs, in ways that hold on every supported JAX."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from jaxshim._jax.names import jx
from jaxshim._jax.releases import is_at_least, jax, jnp, np

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, Jaxpr, JaxprEqn, Primitive
    from jax._src.linear_util import DebugInfo, WrappedFun

Axes = frozenset[Hashable]
"""The mesh axes along which a value may differ between devices."""
Params = Mapping[str, Any]
Value = Any
"""An array, a tracer, or whatever else JAX passes as an operand."""
Result = TypeVar("Result")

NO_AXES: Axes = frozenset()


def union(axes: Iterable[Axes]) -> Axes:
    return NO_AXES.union(*axes)


def as_axes(names: object) -> Axes:
    """Read one axis name, or a collection of them."""
    return frozenset(names if isinstance(names, (tuple, list, set, frozenset)) else [names])


def in_order(axes: Axes, names: Iterable[Hashable]) -> tuple[Hashable, ...]:
    return tuple(name for name in names if name in axes)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, (jx.Jaxpr, jx.ClosedJaxpr))


def closed(jaxpr: Jaxpr, constants: Iterable[Value] = ()) -> Jaxpr:
    return jx.ClosedJaxpr(jaxpr, list(constants))


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The two kinds are one from JAX 0.11."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def like(original: Jaxpr, jaxpr: Jaxpr) -> Jaxpr:
    """Give an open jaxpr the kind and the constants of the one that it replaces."""
    constants = getattr(original, "consts", ())  # On JAX 0.11.0 an open jaxpr has none, though it has constvars.
    return closed(jaxpr, constants) if constants or opened(original) is not original else jaxpr


def operation_in(params: Params) -> Any:
    """The instance that describes a hijax operation, if this is one."""
    operation = params.get("_prim") or params.get("prim")
    return operation if hasattr(operation, "in_avals_flat") else None


def jaxprs_in_params(params: Params) -> Iterator[Jaxpr]:
    operation = operation_in(params)
    for value in getattr(operation, "params", params).values():
        for each in value if isinstance(value, (tuple, list)) else [value]:
            if is_jaxpr(each):
                yield opened(each)
            elif operation is not None and isinstance(each, jax.stages.Traced):
                yield opened(each.jaxpr)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    return at_any_depth(opened(jaxpr).eqns)


def at_any_depth(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations and all that they hold. A jaxpr that is called many times is visited once."""
    pending, seen = [eqns], set["Jaxpr"]()
    while pending:
        for eqn in pending.pop():
            yield eqn
            for jaxpr in jaxprs_in_params(eqn.params) if eqn.params else ():
                if jaxpr not in seen:
                    seen.add(jaxpr)
                    pending.append(jaxpr.eqns)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation, and all that it holds."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        yield from equations(jaxpr)


def unary_eqn(primitive: Primitive, params: Params, operand: Atom, result: Atom, beside: JaxprEqn) -> JaxprEqn:
    """A new equation with the line and the settings of another."""
    return beside.replace(primitive=primitive, params=params, invars=[operand], outvars=[result], effects=frozenset())


def is_array(aval: AbstractValue | None) -> bool:
    return isinstance(aval, jx.ShapedArray)


def is_ref(aval: AbstractValue) -> bool:
    return isinstance(aval, jx.AbstractRef)


def holds_ref(value: Value) -> bool:
    return is_ref(getattr(value, "aval", None))


def ref_tracer(ref: Value) -> Value:
    """What stands for a ref while it is traced. JAX may hand users a wrapper of it."""
    return getattr(ref, "_refs", ref)


def is_differentiable(aval: AbstractValue) -> bool:
    return is_array(aval) and _is_inexact(aval.dtype)


def holds_floats(aval: AbstractValue) -> bool:
    """An array of them, or a ref to one."""
    return is_differentiable(getattr(aval, "inner_aval", aval))


@functools.cache
def _is_inexact(dtype: Hashable) -> bool:
    return jx.issubdtype(dtype, np.inexact)


def is_variable(atom: Atom) -> bool:
    return not isinstance(atom, jx.Literal)


def byte_count(aval: AbstractValue) -> int:
    """A symbolic dimension counts as large."""
    return aval.dtype.itemsize * math.prod(size if isinstance(size, int) else 2**10 for size in aval.shape)


def loses_precision(operand: AbstractValue, result: AbstractValue) -> bool:
    """Whether a cotangent is rounded on its way from the result to the operand."""
    if operand.dtype == result.dtype or not is_differentiable(operand):
        return False
    before, after = (jnp.finfo(aval.dtype).dtype for aval in (operand, result))  # of a complex number's parts
    return before != after and before.itemsize <= after.itemsize


def cached_per_jaxpr(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache while the first argument lives, or until `jax.clear_caches()`."""
    cache = functools.cache(lambda: jx.weakref_lru_cache(function))
    return functools.wraps(function)(lambda *args: cache()(*args))


def type_of(value: Value) -> AbstractValue:
    aval = jx.typeof(value)
    return jx.raise_to_shaped(aval) if jx.raise_to_shaped else aval


def trace(
    function: Callable[..., Sequence[Value]], avals: Iterable[AbstractValue] = (), debug_info: DebugInfo | None = None
) -> Jaxpr:
    """The closed jaxpr of a function that takes and returns flat sequences."""
    avals = list(avals)
    options = {"debug_info": debug_info or jx.debug_info("shard_map", function, avals, {})} if jx.debug_info else {}
    jaxpr, _, constants = jx.trace_to_jaxpr_dynamic(jx.wrap_init(function, **options), avals)[:3]
    return closed(jaxpr, constants)


def with_abstract_leaves(function: Callable[..., Any], args: Sequence[Any], kwargs: Params) -> Jaxpr:
    """The jaxpr of a user's function. Arrays and floats are traced, and other leaves stay as they are."""
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    is_traced = lambda leaf: hasattr(leaf, "dtype") and hasattr(leaf, "shape") or isinstance(leaf, float)

    def flat(*tracers: Value) -> list[Value]:
        given = iter(tracers)
        args, kwargs = tree.unflatten([next(given) if is_traced(leaf) else leaf for leaf in leaves])
        return [x for x in jax.tree_util.tree_leaves(function(*args, **kwargs)) if isinstance(x, jx.Tracer)]

    return jax.make_jaxpr(flat)(*filter(is_traced, leaves))


def closure_converted(
    function: Callable[[], Sequence[Value]], change: Callable[[Value], Value] = lambda x: x
) -> list[Value]:
    """Trace and then evaluate, which makes operands of all that an inner body closes over."""
    jaxpr = trace(function)
    return jx.eval_jaxpr(jaxpr.jaxpr, list(map(change, jaxpr.consts)))


def transformed(function: WrappedFun, wrapper: Callable[..., Any]) -> WrappedFun:
    """Wrap a WrappedFun. `wrapper` gets it as a plain function, and then its arguments."""
    if is_at_least("0.4.36"):
        return jx.transformation(wrapper)(function)
    return jx.wrap_init(functools.partial(wrapper, function.call_wrapped))


def call(jaxpr: Jaxpr, *args: Value) -> list[Value]:
    return jx.eval_jaxpr(opened(jaxpr), getattr(jaxpr, "consts", ()), *args)


def bind(primitive: Primitive, operands: Iterable[Value], params: Params) -> list[Value]:
    results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def at(eqn: JaxprEqn) -> Iterator[None]:
    """What is bound in the block takes over the equation's line, marks and settings."""
    stack = jx.current_name_stack() + eqn.source_info.name_stack
    settings = eqn.ctx.manager if hasattr(eqn, "ctx") else contextlib.nullcontext()
    with jx.user_context(eqn.source_info.traceback, name_stack=stack), settings:
        yield


def evaluate(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # a tuple before JAX 0.9.2
    with at(eqn):
        return bind(eqn.primitive, [*functions, *operands], params)


class Environment(dict["Atom", Value]):
    """The values of a jaxpr's variables, while it is evaluated one equation at a time."""

    def __init__(self, jaxpr: Jaxpr, args: Iterable[Value]) -> None:
        self.update(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ())))
        self.update(zip(opened(jaxpr).invars, args))

    def read(self, atoms: Iterable[Atom]) -> list[Value]:
        return [atom.val if isinstance(atom, jx.Literal) else self[atom] for atom in atoms]

    def run(self, eqn: JaxprEqn, how: Callable[[JaxprEqn, list[Value]], Iterable[Value]] = evaluate) -> None:
        self.update(zip(eqn.outvars, how(eqn, self.read(eqn.invars))))


def interpret(
    jaxpr: Jaxpr, args: Iterable[Value], how: Callable[[JaxprEqn, list[Value]], Iterable[Value]]
) -> list[Value]:
    values = Environment(jaxpr, args)
    for eqn in opened(jaxpr).eqns:
        values.run(eqn, how)
    return values.read(opened(jaxpr).outvars)
