"""Wrapping the rule that lowers a primitive."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, Wrapper, entry, wrap_entry
from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.core import Primitive


def wrap_lowering(primitive: Primitive, wrapper: Wrapper) -> Edit:
    record = jx.lowerings[primitive]
    if not dataclasses.is_dataclass(record):  # From JAX 0.7, the table holds each rule in one.
        return wrap_entry(jx.lowerings, primitive, wrapper)
    return entry(jx.lowerings, primitive, dataclasses.replace(record, rule=functools.partial(wrapper, record.rule)))  # type: ignore[type-var, union-attr]


def lowering_on_cpu(primitive: Primitive, rule: Callable[..., Any]) -> Edit:
    """For a primitive that has one rule for all platforms."""
    record = jx.lowerings[primitive]
    value = dataclasses.replace(record, rule=rule) if dataclasses.is_dataclass(record) else rule  # type: ignore[type-var]
    return entry(jx.lowerings_by_platform["cpu"], primitive, value)
