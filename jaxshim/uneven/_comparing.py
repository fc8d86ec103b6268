"""Tell whether two equations or constants, from separate traces, compute alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.holders import settings_of
from jaxshim._jax.jaxprs import Value, is_array, is_jaxpr, is_variable, opened, operation_in
from jaxshim._jax.names import jx
from jaxshim._jax.operations import expansion
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jax, np
from jaxshim._rules import primitives
from jaxshim.uneven._derivatives import Rules, has_own_derivative
from jaxshim.uneven._watching import Constant, Site

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, Jaxpr, JaxprEqn

_LARGEST_COMPARED = 4096


class Describer:
    """Gives keys that are equal only for things that compute alike, and have the same derivative."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._jaxprs: dict[Jaxpr, Hashable] = {}
        self.has_unknowns = False
        """Whether some key holds the identity of a tracer or a rule, and so means nothing to a later call."""

    def operation(self, eqn: JaxprEqn) -> Hashable:
        params = eqn.params
        if name_of(eqn.primitive) == "call_hi_primitive":
            params = {
                "kind": type(operation_in(params)),
                "body": expansion(operation_in(params)) or operation_in(params),
            }
            params["policy"] = settings_of(eqn).get("policy")
        elif has_own_derivative(eqn):
            params = {name: value for name, value in params.items() if is_jaxpr(value) or type(value) is int}
        rule = self._parameter(self._rules.of(eqn))
        if self._rules.is_unknown(eqn):
            # A backward rule on a shared value must see all tiles' cotangents at once. `_steps` refuses its gradient.
            rule, self.has_unknowns = None if primitives.has_backward_rule(eqn) else id(eqn), True
        return eqn.primitive, rule, tuple((name, self._parameter(params[name])) for name in sorted(params))

    def constant(self, value: Value, aval: AbstractValue) -> Hashable:
        self.has_unknowns |= isinstance(value, jx.Tracer)
        if isinstance(value, jx.Tracer) or not is_array(aval) or not isinstance(aval.dtype, np.dtype):
            return id(value)
        if isinstance(value, jax.Array) and (value.size > _LARGEST_COMPARED or not value.is_fully_addressable):
            return id(value)
        return aval, hashlib.sha256(np.asarray(value).tobytes()).digest()

    def jaxpr(self, closed: Jaxpr) -> Hashable:
        if closed not in self._jaxprs:
            self._jaxprs[closed] = _Hashed(self._jaxpr(closed))
        return self._jaxprs[closed]

    def _parameter(self, value: object) -> Hashable:
        if is_jaxpr(value):
            return self.jaxpr(value)
        if isinstance(value, (Site, Constant)):
            return getattr(value, "axes", None)
        if isinstance(value, (tuple, list)):
            return tuple(map(self._parameter, value))
        try:
            return type(value), hash(value), value
        except TypeError:
            return id(value)

    def _jaxpr(self, closed: Jaxpr) -> tuple[Hashable, ...]:
        jaxpr = opened(closed)
        defined = [*jaxpr.constvars, *jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        places = {variable: place for place, variable in enumerate(defined)}

        def read(atoms: Sequence[Atom]) -> Hashable:
            return tuple(places[v] if is_variable(v) else self.constant(v.val, v.aval) for v in atoms)

        return (
            tuple(map(self.constant, getattr(closed, "consts", ()), (v.aval for v in jaxpr.constvars))),
            tuple(variable.aval for variable in jaxpr.invars),
            tuple((self.operation(eqn), read(eqn.invars)) for eqn in jaxpr.eqns if name_of(eqn.primitive) != "note"),
            read(jaxpr.outvars),
        )


class _Hashed(tuple[Hashable, ...]):
    """Keeps its hash, since it stands inside many other keys."""

    def __init__(self, _: object) -> None:
        self._hash = super().__hash__()

    def __hash__(self) -> int:
        return self._hash
