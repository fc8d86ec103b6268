"""Tell whether a pmean's operand is a mean over the uneven rows, a sum over them, or neither.

The body is traced with tiles of two other lengths. Comparing the two jaxprs shows which dimensions are the
rows and which numbers are powers of their count, whatever Python did to get them.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxshim._jax.jaxprs import Axes, is_differentiable, is_variable
from jaxshim._jax.names import jx
from jaxshim._jax.releases import np
from jaxshim._rules import primitives
from jaxshim._rules.graph import Graph, Kind, Node, Step
from jaxshim._rules.variance import Variance
from jaxshim.uneven._watching import Site, weigh_p

STRETCHES = (2, 3)
"""The two lengths, as multiples of a full tile's."""


class Form(enum.IntEnum):
    ZERO = 0
    SHARED = 1
    """The rows do not enter into it, and all devices agree on it."""
    OWN = 2
    """They do not, but devices differ."""
    ROWS = 3
    SUM = 4
    """Over the rows."""
    OTHER = 5


class Term(NamedTuple):
    form: Form
    power: int = 0
    """It is divided by this power of the number of rows."""


_OTHER = Term(Form.OTHER)


def weighted(variance: Variance, longer: Graph, axes: Axes) -> list[bool | None]:
    """For each weigh in the graph, whether tiles count by their length along `axes`. None if that cannot be told."""
    graph = variance.graph
    steps = [step for step in graph.leaves() if step.primitive is weigh_p()]
    if [step.primitive for step in graph.steps] != [step.primitive for step in longer.steps] or len(graph.nodes) != len(
        longer.nodes
    ):
        return [None] * len(steps)
    terms = _Terms(variance, dict(zip(graph.nodes, longer.nodes)), axes)
    return [terms.verdicts.get(step.eqn.params["site"], False) for step in steps]


class _Terms:
    def __init__(self, variance: Variance, longer: Mapping[Node, Node], axes: Axes) -> None:
        self._variance, self._longer, self._axes = variance, longer, axes
        self._terms: dict[Node, Term] = {}
        self.verdicts: dict[Site, bool | None] = {}
        is_settled = False
        while not is_settled:  # Terms only rise, so this ends.
            is_settled = True
            for node in variance.graph.nodes:
                before = self._of(node)
                self._terms[node] = _added([before, self._term(node)])
                is_settled &= self._terms[node] == before

    def _of(self, node: Node) -> Term:
        return self._terms.get(node, Term(Form.ZERO))

    def _has_rows(self, node: Node) -> bool:
        return getattr(node.aval, "shape", ()) != getattr(self._longer[node].aval, "shape", ())

    def _term(self, node: Node) -> Term:
        if not node.sources:
            return self._source(node)
        step = node.sources[0].step
        if node.sources[0].kind is Kind.COMPUTES and step:
            term = self._computed(step, node)
        else:
            deciding = [self._of(edge.source) for edge in node.sources if edge.kind is Kind.DECIDES]
            passed = [edge.source for edge in node.sources if edge.kind is not Kind.DECIDES]
            term = _added(map(self._of, passed))
            is_over_rows = node.step and node.step.primitive is jx.scan_p and self._runs_over_rows(node)
            if any(each.form > Form.ROWS for each in deciding) or is_over_rows and not self._has_rows(node):
                return _OTHER
            term = _multiplied([term, *(each for each in deciding if each.form)])
        return Term(Form.ROWS, term.power) if self._has_rows(node) and Form.ZERO < term.form < Form.ROWS else term

    def _runs_over_rows(self, result: Node) -> bool:
        return len({node.step.eqn.params["length"] for node in (result, self._longer[result]) if node.step}) > 1

    def _source(self, node: Node) -> Term:
        if self._has_rows(node):
            return Term(Form.ROWS)
        if is_variable(node.atom) or np.ndim(node.atom.val):
            return Term(Form.OWN if self._axes & self._variance.axes(node) else Form.SHARED)
        short, long = (complex(each.atom.val).real for each in (node, self._longer[node]))
        if short == long or short != short:
            return Term(Form.SHARED if short else Form.ZERO)
        power = math.log(short / long, STRETCHES[1] / STRETCHES[0]) if short * long > 0 else math.nan
        return Term(Form.SHARED, round(power)) if power == power and abs(power - round(power)) < 0.02 else _OTHER

    def _computed(self, step: Step, result: Node) -> Term:
        primitive, operands = step.primitive, [edge.source for edge in result.sources]
        terms = list(map(self._of, operands))
        if primitive is weigh_p():
            return self._weighed(step, terms[0])
        if exchanged := primitives.exchange_axes(primitive, step.eqn.params, self._axes):
            is_whole = exchanged == self._axes and not terms[0].power and terms[0].form is not Form.OTHER
            return Term(Form.OWN if self._axes & self._variance.axes(result) else Form.SHARED) if is_whole else _OTHER
        # Indices and masks only choose among the floats.
        is_choice = [is_differentiable(result.aval) and not is_differentiable(node.aval) for node in operands]
        choices = [term for term, flag in zip(terms, is_choice) if flag] if not all(is_choice) else []
        values = [term for term, flag in zip(terms, is_choice) if not flag] or terms
        if primitive is jx.div_p:
            term = _multiplied(
                [values[0], Term(values[1].form, -values[1].power) if values[1].form is not Form.SUM else _OTHER]
            )
        elif primitive in primitives.products():
            term = _multiplied(values)
        elif primitives.is_linear(primitive) or primitive is jx.stop_gradient_p:
            term = _added(values)
        else:
            is_plain = all(each.form <= Form.ROWS and not each.power for each in values)
            term = Term(max(Form.SHARED, *(each.form for each in values))) if is_plain else _OTHER
        if term.form is not Form.ZERO:
            term = _multiplied(
                [term, *(each if each.form is not Form.SUM else _OTHER for each in choices if each.form)]
            )
        if term.form is Form.ROWS and any(map(self._has_rows, operands)) and not self._has_rows(result):
            return Term(Form.SUM, term.power) if primitive in _summing() else _OTHER
        return term if not (term.form is Form.SUM and self._has_rows(result)) else _OTHER

    def _weighed(self, step: Step, term: Term) -> Term:
        site = step.eqn.params["site"]
        if site.axes.isdisjoint(self._axes):
            return term
        if step.eqn.params["is_transposed"]:
            return Term(term.form, term.power - bool(self.verdicts.get(site))) if term.form else term
        is_mean = term == Term(Form.SUM, 1) and not site.is_grouped
        is_plain = not term.power and term.form not in (Form.ROWS, Form.OTHER)
        self.verdicts[site] = True if is_mean else False if is_plain else None
        return Term(Form.SUM) if is_mean else term


def _summing() -> tuple[object, ...]:
    return jx.reduce_sum_p, jx.dot_general_p, jx.conv_p, jx.scatter_add_p


def _added(terms: Iterable[Term]) -> Term:
    def add(first: Term, second: Term) -> Term:
        low, high = sorted((first, second))
        if low.form is Form.ZERO or low == high:
            return high
        if high == Term(Form.SUM, 1) and low == Term(Form.SHARED):  # The weights average to one.
            return high
        is_mixed = low.power != high.power or (low.form, high.form) == (Form.ROWS, Form.SUM)
        return _OTHER if is_mixed or high.form is Form.OTHER else high

    return functools.reduce(add, terms, Term(Form.ZERO))


def _multiplied(terms: Sequence[Term]) -> Term:
    forms = [term.form for term in terms]
    if Form.ZERO in forms:
        return Term(Form.ZERO)
    is_mixed = Form.SUM in forms and sum(form > Form.SHARED for form in forms) > 1
    return _OTHER if is_mixed or Form.OTHER in forms else Term(max(forms), sum(term.power for term in terms))
