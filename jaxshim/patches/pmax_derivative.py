"""A derivative for pmax and pmin. Devices that tie share it equally, as the entries of `jnp.max` do."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Value, bind
from jaxshim._jax.marks import current_marks
from jaxshim._jax.names import jx
from jaxshim._jax.releases import EVERY, jax, lax, np
from jaxshim._probing import data, expect, mapped
from jaxshim._rep.rewriting import Rewritten

if TYPE_CHECKING:
    from jax._src.core import Primitive


def jvp(primitive: Primitive, primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> tuple[Any, Any]:
    results = bind(primitive, primals, params)
    slopes = [slope(*each, **params) for each in zip(primals, results, tangents)]
    return (results, slopes) if primitive.multiple_results else (results[0], slopes[0])


def slope(operand: Value, result: Value, tangent: Value, *, axes: Sequence[Hashable], axis_index_groups: Any) -> Value:
    if isinstance(tangent, jx.Zero):
        return jx.Zero(vma.with_varying(tangent.aval.update(shape=result.shape), vma.axes_of(result)))
    dimensions = [axis for axis in axes if isinstance(axis, int)]  # those of a vmap
    total = functools.partial(lax.psum, axis_name=tuple(axes), axis_index_groups=axis_index_groups)
    wins = (operand == lax.expand_dims(result, dimensions)).astype(tangent.dtype)
    count = total(wins)
    if current_marks(Rewritten) and axis_index_groups is None:  # whose transpose is a pbroadcast
        return jx.psum_invariant_p.bind(wins * tangent, axes=tuple(axes), axis_index_groups=None)[0] / count
    return total(wins * tangent) / count


def edits() -> list[Edit]:
    return [entry(jx.jvps, primitive, functools.partial(jvp, primitive)) for primitive in (jx.pmax_p, jx.pmin_p)]


def probe() -> None:
    expect(jax.jit(jax.grad(mapped(lambda x: lax.pmin(x[0], "i"), varies=False)))(data()), [0, 0, 0, 1])
    expect(jax.grad(mapped(lambda x: lax.pmax(x[0], "i"), varies=False))(np.float32([1, 3, 3, 2])), [0, 0.5, 0.5, 0])


PATCH = Patch(
    name="pmax-derivative",
    summary="a derivative for pmax and pmin (with the check off, and under pmap and vmap too)",
    symptom="\"Differentiation rule for 'pmax' not implemented\"",
    requires={"jax": EVERY},
    needs=("reduction-rules",),
    edits=edits,
    probe=probe,
    fails_with="Differentiation rule|No replication rule for pmin",
)
