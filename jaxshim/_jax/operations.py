"""Seeing into operations that are written with hijax."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxshim._jax.jaxprs import Value, trace

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

Operation = Any
"""An instance of a hijax primitive, whose base class has a different name on each few releases."""


def expansion(operation: Operation) -> Jaxpr | None:
    """What an operation computes, at the types that it records. None if it lowers by other means."""
    # Its parameters need not be hashable, so no cache can be keyed on it.
    known, jaxpr = vars(operation).get("_jaxshim_expansion", (None, None))
    if known is not operation.in_avals_flat:
        operation.__dict__["_jaxshim_expansion"] = operation.in_avals_flat, (jaxpr := _expanded(operation))
    return jaxpr


def _expanded(operation: Operation) -> Jaxpr | None:
    def expand(*args: Value) -> list[Value]:
        return operation.out_tree.flatten_up_to(operation.expand(*operation.in_tree.unflatten(args)))

    # The expansion of an operation on hijax types takes their values, and cannot be traced on the types.
    if any(getattr(aval, "is_high", False) for aval in (*operation.in_avals_flat, *operation.out_avals_flat)):
        return None
    try:
        return trace(expand, operation.in_avals_flat)
    except NotImplementedError:
        return None
