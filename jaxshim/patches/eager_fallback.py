"""An eager call that JAX cannot run op by op runs under jit.

Its specs and arguments tell that beforehand. A ref that the body makes or closes over shows only midway,
and then the body's Python starts again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.edits import around as around_function
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Params, Value, is_ref
from jaxshim._jax.names import jx, target
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._probing import data, expect, mapped, mesh_of, spec

if TYPE_CHECKING:
    from jax._src.core import Primitive


class NeedsJit(NotImplementedError):
    """It reaches the user only from a backward rule, which runs after the call has returned."""


def process_primitive(
    wrapped: Callable[..., Any], primitive: Primitive, operands: Sequence[Value], /, *args: Any, **kwargs: Any
) -> Any:
    if primitive in (jx.new_ref_p, jx.empty_ref_p) or any(map(holds_ref, operands)):
        raise NeedsJit("An eager shard_map cannot use refs here. Put the call and its gradient under jax.jit.")
    return wrapped(primitive, operands, *args, **kwargs)


def holds_ref(value: object) -> bool:
    return is_ref(getattr(value, "aval", None))


def make_map(wrapped: Callable[..., Any], *args: Any, **options: Any) -> Any:
    mapped = wrapped(*args, **options)
    options = {**dict(zip(("f", "mesh", "in_specs", "out_specs", "check_rep", "auto"), args)), **options}
    return around_function(mapped, functools.partial(run, options))


def run(options: Params, mapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_staging() or jax.config.jax_disable_jit:
        return mapped(*args, **kwargs)
    leaves, tree = jax.tree_util.tree_flatten(args)
    specs = jax.tree_util.tree_leaves((options["in_specs"], options["out_specs"]), lambda each: each is None)
    if not (any(map(holds_ref, leaves)) or is_partly_manual(options) or any(map(is_unreduced, specs))):
        with contextlib.suppress(NeedsJit):
            return mapped(*args, **kwargs)
    # A spec of None passes its argument on as it is. The function is new each time, as it may read a global.
    has_static = any(each is None for each in specs)
    traced = {n: x for n, x in enumerate(leaves) if not has_static or isinstance(x, jax.Array) or holds_ref(x)}
    return jax.jit(lambda given: mapped(*tree.unflatten(given.get(n, x) for n, x in enumerate(leaves)), **kwargs))(
        traced
    )


def is_partly_manual(options: Params) -> bool:
    if is_at_least("0.7") and vma.manual_axes():  # Nested, it runs op by op only with both checks on.
        return not (options["check_vma"] and vma.is_checking())
    if is_at_least("0.7" if options.get("check_vma", True) else "0.12"):  # It runs op by op.
        return False
    if not is_at_least("0.6.1"):
        return bool(options["auto"])
    mesh = options["mesh"] or jx.get_abstract_mesh()
    return bool(options["axis_names"]) and set(options["axis_names"]) < set(mesh.axis_names)


def is_unreduced(spec: object) -> bool:
    """From JAX 0.10, such a call runs op by op."""
    return not is_at_least("0.10") and bool(getattr(spec, "unreduced", None) or getattr(spec, "reduced", None))


def edits() -> list[Edit]:
    return [
        jx,
        wrap(target("shard_map:_shard_map"), make_map),
        wrap(target("shard_map:ShardMapTrace.process_primitive"), process_primitive),
    ]


def doubled_in_a_ref(x: Value) -> Value:
    total = jax.new_ref(x) if is_at_least("0.7.2") else jax.array_ref(x)
    total[...] += x
    return total[...]


def probe() -> None:
    if is_at_least("0.7.1"):
        expect(mapped(doubled_in_a_ref)(data()), 2 * data())
        return
    partly = shard_map(
        abs, mesh=mesh_of(i=2, j=2), in_specs=spec("i"), out_specs=spec("i"), axis_names={"i"}, check_vma=False
    )
    expect(partly(data()), abs(data()))


PATCH = Patch(
    name="eager-fallback",
    summary="an eager call on a partly manual mesh, with refs or with unreduced values runs under jit "
    "(with the check off too)",
    symptom="NotImplementedError or AssertionError without jit, for a call that runs under jit",
    requires={"jax": Releases("0.4.29")},
    edits=edits,
    probe=probe,
    fails_with="NotImplementedError|AssertionError|ValueError|TypeError",
)
