"""Tell whether two equations or constants, from separate traces, compute alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

from jaxshim._lazy import lazy
from jaxshim.patches._equations import has_custom_rules, is_array
from jaxshim.patches._jaxprs import core, is_jaxpr, np, opened

jax = lazy("jax")

_LARGEST_COMPARED = 4096


class Describer:
    """Gives keys that are equal only for things that compute alike."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._jaxprs: dict[Any, int] = {}

    def operation(self, eqn: Any) -> Hashable:
        params = {
            name: v for name, v in eqn.params.items() if not has_custom_rules(eqn) or is_jaxpr(v) or type(v) is int
        }
        return eqn.primitive, tuple((name, self._parameter(params[name])) for name in sorted(params))

    def constant(self, value: Any, aval: Any) -> Hashable:
        if isinstance(value, core.Tracer) or not is_array(aval) or not isinstance(aval.dtype, np.dtype):
            return id(value)
        if isinstance(value, jax.Array) and (value.size > _LARGEST_COMPARED or not value.is_fully_addressable):
            return id(value)
        return aval, hashlib.sha256(np.asarray(value).tobytes()).digest()

    def _parameter(self, value: Any) -> Hashable:
        if is_jaxpr(value):
            if value not in self._jaxprs:
                self._jaxprs[value] = self._numbers.setdefault(self._jaxpr(value), len(self._numbers))
            return "jaxpr", self._jaxprs[value]
        if isinstance(value, (tuple, list)):
            return tuple(map(self._parameter, value))
        return (type(value), value) if isinstance(value, Hashable) else id(value)

    def _jaxpr(self, closed: Any) -> Hashable:
        jaxpr = opened(closed)
        defined = [*jaxpr.constvars, *jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        places = {variable: place for place, variable in enumerate(defined)}

        def read(variables: Sequence[Any]) -> Hashable:
            return tuple(self.constant(v.val, v.aval) if isinstance(v, core.Literal) else places[v] for v in variables)

        return (
            tuple(map(self.constant, getattr(closed, "consts", ()), (v.aval for v in jaxpr.constvars))),
            tuple(variable.aval for variable in jaxpr.invars),
            tuple((self.operation(eqn), read(eqn.invars)) for eqn in jaxpr.eqns),
            read(jaxpr.outvars),
        )
