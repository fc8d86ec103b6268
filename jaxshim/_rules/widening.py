"""Rewrite a linear jaxpr so that chosen values vary. Nothing is traced, so no rule of the user's runs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    Axes,
    Params,
    called,
    in_order,
    is_array,
    is_differentiable,
    is_variable,
    like,
    opened,
    scan_counts,
)
from jaxshim._jax.marks import marked, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.releases import has_vma, is_at_least
from jaxshim._rules import primitives
from jaxshim._rules.backward import Forward
from jaxshim._rules.graph import Node, Scope, Step
from jaxshim._rules.identities import pinvariant_p

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, Jaxpr, JaxprEqn, Primitive
    from jax._src.effects import Effect


def widened(
    top: Scope, wide: Collection[Node], linear: Collection[Node], axes: Axes, order: Sequence[Hashable]
) -> Jaxpr:
    return _Rewriter(top, wide, linear, axes, order).jaxpr([False] * len(top.outputs))


class _Rewriter:
    def __init__(
        self, scope: Scope, wide: Collection[Node], linear: Collection[Node], axes: Axes, order: Sequence[Hashable]
    ) -> None:
        self._scope, self._wide, self._linear, self._axes, self._order = scope, wide, linear, axes, order
        self._eqns: list[JaxprEqn] = []
        self._atoms: dict[Node, Atom] = {}
        self._retyped: dict[Node, Atom] = {}
        """A replicated node's one pvary, or a wide node's one pinvariant."""

    def jaxpr(self, wide_outputs: Sequence[bool]) -> Jaxpr:
        scope, original = self._scope, opened(self._scope.jaxpr)
        inputs = list(map(self._define, scope.inputs))
        for step in scope.steps:
            if step.primitive is jx.pvary_p:
                self._add_pvary(step)
            elif self._is_needless_cast(step):
                self._atoms[step.results[0]] = self._atoms[step.operands[0]]
            else:
                self._add(step)
        last = scope.holder or scope.steps[-1]
        outputs = [self._read(node, wanted, last) for node, wanted in zip(scope.outputs, wide_outputs)]
        if _same(self._eqns, original.eqns) and _same([*inputs, *outputs], [*original.invars, *original.outvars]):
            return scope.jaxpr
        effects = self._effects(original.effects)
        return like(scope.jaxpr, original.replace(invars=inputs, outvars=outputs, eqns=self._eqns, effects=effects))

    def _is_needless_cast(self, step: Step) -> bool:
        """A value that varies has shares for a cotangent, as a reduced one does."""
        is_cast = step.primitive in (jx.preduced_p, jx.reduced_vary_cast_p)
        return (
            is_cast
            and step.operands[0] in self._wide
            and set(step.eqn.params["axes"]) <= vma.varying(self._atoms[step.operands[0]].aval)
        )

    def _add(self, step: Step) -> None:
        eqn, is_wide = step.eqn, self._wide.__contains__
        if step.scopes:
            wanted = [False] * (step.primitive is jx.cond_p) + list(map(is_wide, step.scopes[0].inputs))
        elif primitives.pairs_operands_with_results(step.primitive):
            wanted = list(map(is_wide, step.results))
        else:  # One whose results vary already takes what comes.
            varies = step.results and has_vma() and all(self._axes <= vma.varying(node.aval) for node in step.results)
            is_made_wide = any(map(is_wide, step.results))
            wanted = [is_made_wide or is_wide(node) and self._keeps_wide(step, bool(varies)) for node in step.operands]
        operands = [self._read(node, flag, step) for node, flag in zip(step.operands, wanted)]
        results, params = list(map(self._define, step.results)), self._params(step)
        if _same([*operands, *results], [*eqn.invars, *eqn.outvars]) and params is eqn.params:
            self._eqns.append(eqn)
            return
        if primitives.has_backward_rule(step.primitive, params) and not marks_on(eqn, Forward):
            eqn = marked(
                eqn, Forward.of_types(step.primitive, [v.aval for v in eqn.invars], [v.aval for v in eqn.outvars])
            )
        self._eqns.append(
            eqn.replace(invars=operands, outvars=results, params=params, effects=self._effects(eqn.effects))
        )

    def _keeps_wide(self, step: Step, varies: bool) -> bool:
        """Inside a varying branch, the device that would hold the whole cotangent may not be there."""
        return any(self._axes & vma.varying(node.aval) for node in step.scope.predicates) and (
            varies or not step.results
        )

    def _params(self, step: Step) -> dict[str, object]:
        params, wanted = step.eqn.params, [node in self._wide for node in step.results]
        if not step.scopes:
            return params
        if step.primitive is jx.scan_p:
            start, count = scan_counts(params)
            wanted[:count] = [node in self._wide for node in step.scopes[0].inputs[start : start + count]]
        jaxprs = [
            _Rewriter(each, self._wide, self._linear, self._axes, self._order).jaxpr(wanted) for each in step.scopes
        ]
        if _same(jaxprs, [each.jaxpr for each in step.scopes]):
            return params
        if step.primitive is jx.cond_p:
            return {**params, "branches": tuple(jaxprs)}
        return {**params, called(step.primitive, len(step.operands), params): jaxprs[0]}

    def _add_pvary(self, step: Step) -> None:
        own = frozenset(step.eqn.params["axes"])
        for operand, result in zip(step.operands, step.results):
            axes, atom = own, self._atoms.get(operand, operand.atom)
            if not self._axes <= own:
                is_wide = result in self._wide
                atom = self._read(operand, is_wide and operand in self._wide, step)
                axes |= self._axes if is_wide and operand not in self._wide else own
            elif operand in self._wide or operand in self._linear and (own == self._axes or self._is_shared(operand)):
                axes, atom = own - self._axes, self._read(operand, True, step)
            if len(step.results) == 1 and axes == own and atom is operand.atom and result not in self._wide:
                self._eqns.append(step.eqn)
            else:
                self._atoms[result] = self._pvary(atom, axes, step) if axes else atom

    def _is_shared(self, node: Node) -> bool:
        is_sum = lambda step: step.primitive is jx.pvary_p and self._axes <= set(step.eqn.params["axes"])
        return sum(edge.target in self._wide or is_sum(edge.step) for edge in node.readers if edge.step) > 1

    def _define(self, node: Node) -> Atom:
        if node in self._wide and has_vma():
            self._atoms[node] = jx.gensym()(vma.widened(node.aval, self._axes))
        return self._atoms.get(node, node.atom)

    def _read(self, node: Node, wide: bool, reader: Step) -> Atom:
        atom = self._atoms.get(node, node.atom)
        if wide == (node in self._wide) or wide and not self._needs_pvary(node):
            return atom
        if node not in self._retyped:
            if wide:
                self._retyped[node] = self._pvary(atom, self._axes, reader)
            else:
                params = {"axes": in_order(self._axes, self._order)}
                self._retyped[node] = self._emit(pinvariant_p(), atom, node.aval, params, reader)
        return self._retyped[node]

    def _needs_pvary(self, node: Node) -> bool:
        """With `check_rep`, a residual needs one only for a second derivative."""
        if has_vma():
            return (node in self._linear or is_array(node.aval)) and not self._axes <= vma.varying(node.aval)
        return is_variable(node.atom) and is_differentiable(node.aval)

    def _pvary(self, atom: Atom, axes: Axes, reader: Step) -> Atom:
        params = {"axes": in_order(axes - vma.varying(atom.aval), self._order)}
        primitive = (
            jx.reduced_vary_cast_p if has_vma() and axes & vma.reduced_and_unreduced(atom.aval)[0] else jx.pvary_p
        )
        groups = {} if is_at_least("0.8.1") else {"axis_index_groups": None}
        return self._emit(primitive, atom, vma.widened(atom.aval, axes), {**params, **groups}, reader)

    def _emit(self, primitive: Primitive, atom: Atom, aval: AbstractValue, params: Params, reader: Step) -> Atom:
        result = jx.gensym()(aval)
        changes = {
            "primitive": primitive,
            "invars": [atom],
            "outvars": [result],
            "params": params,
            "effects": frozenset(),
        }
        self._eqns.append(reader.eqn.replace(**changes))
        return result

    def _effects(self, effects: Collection[Effect]) -> Collection[Effect]:
        """From JAX 0.10, an effect on a ref names its variable."""
        renamed = {node.atom: atom for node, atom in self._atoms.items()} if any(map(_input_of, effects)) else {}
        return (
            {e.replace(renamed[_input_of(e)]) if _input_of(e) in renamed else e for e in effects}
            if renamed
            else effects
        )


def _input_of(effect: object) -> Hashable:
    return getattr(effect, "input", None)


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))
