"""Run the traces of a call on its real arguments, and say what the numbers show."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxshim._audit import hazards, numbers
from jaxshim._audit.capturing import Sample
from jaxshim._audit.replica import Replica, Traced, cotangent_types, variance_of
from jaxshim._audit.report import CHANGES, WRONG_GRADIENT, Finding
from jaxshim._jax.jaxprs import Value, equations, is_differentiable, opened
from jaxshim._jax.lines import line_of
from jaxshim._jax.releases import np
from jaxshim._rules.contents import contents
from jaxshim._rules.explaining import list_some
from jaxshim._rules.gradients import Gradient

_LARGE = 256
"""A second cotangent is this many times the first, to show a rule that clips."""


class Experiment:
    """Traces and what they gave are kept by the state of the check."""

    def __init__(
        self,
        replica: Replica,
        sample: Sample,
        chosen: Mapping[str, Value],
        values: Mapping[bool, Traced],
        gradients: Mapping[bool, Traced],
        rows: Traced | str | None,
    ) -> None:
        """`chosen` names the values that the gradients are for."""
        self._replica, self._sample, self._chosen, self._traces = replica, sample, chosen, values
        self._compile = lambda traced: sample.compiled(traced.jaxpr, replica.operands)
        first = next(iter(values.values()))
        self._epsilon = numbers.rounding(next(iter(gradients.values()), first).jaxpr)
        draw = np.random.default_rng(0).standard_normal
        self._cotangents = [np.asarray(draw(aval.shape)).astype(aval.dtype) for aval in cotangent_types(first)]
        self._has_rules = any(map(hazards.has_rule, equations(first.jaxpr)))
        self._results: dict[bool, list[Any]] = {}
        self._gradients: dict[bool, list[list[Any]]] = {}
        for check, traced in values.items():
            if check in gradients and (self._has_rules or len(gradients) == 2):
                self._run_gradient(check, gradients[check], len(traced.jaxpr.out_avals))
            elif len(values) == 2:
                self._results[check] = self._compile(traced)()
        self.rows = self._compile(rows)() if isinstance(rows, Traced) else None
        self.compared = "values and gradients" if len(self._gradients) == 2 else "values"
        told = self._gradients.get(replica.is_checked, [self._results.get(replica.is_checked, [])])[0]
        self.is_vacuous = not numbers.tells_something(told) and (sample.blanks > 0 or not numbers.are_finite(told))
        """Whether agreeing says nothing."""
        self._is_cured = False
        self._found = [*self._wrong_gradients(), *self._changes()]

    def findings(self) -> list[Finding]:
        return self._found

    def _run_gradient(self, check: bool, traced: Traced, count: int) -> None:
        run = self._compile(traced)
        runs = [
            run(*[(x * scale).astype(x.dtype) for x in self._cotangents])
            for scale in (1, _LARGE)[: 1 + self._has_rules]
        ]
        self._results[check], self._gradients[check] = runs[0][:count], [each[count:] for each in runs]

    @property
    def is_linear(self) -> bool:
        return not self._nonlinear

    @functools.cached_property
    def _nonlinear(self) -> set[int]:
        """The gradients that do not grow with the cotangent."""
        small, *large = self._gradients.get(self._replica.is_checked, [[]])
        scaled = [(x / _LARGE).astype(x.dtype) for each in large for x in each]
        return set(numbers.differences(small, scaled, self._epsilon, may_overflow=True))

    def _changes(self) -> Iterator[Finding]:
        if len(self._results) < 2:
            return
        if found := numbers.differences(self._results[False], self._results[True], self._epsilon):
            names = [f"result{path}" for path in self._replica.result_paths]
            yield self._change("the {} changes", "the {} change", names, found)
            return
        for off, on in zip(self._gradients[False], self._gradients[True]) if len(self._gradients) == 2 else ():
            is_large = off is not self._gradients[False][0]
            if found := numbers.differences(off, on, self._epsilon, may_overflow=is_large):
                yield self._change(
                    "the gradient for {} changes", "the gradients for {} change", list(self._chosen), found
                )
                return

    def _change(self, one: str, several: str, names: Sequence[str], found: Mapping[int, str]) -> Finding:
        headline = (one if len(found) == 1 else several).format(list_some([names[n] for n in found]))
        ways = collections.defaultdict(list)
        for n, how in found.items():
            ways[how].append(names[n])
        lines = "".join(f"\n  {list_some(each)}: it {how}" for how, each in list(ways.items())[:6])
        return Finding(CHANGES, f"With the check on, {headline}:{lines}\n{self._advice()}")

    def _advice(self) -> str:
        if self._is_cured:
            return "That is the cure of the wrong gradient above. Take out any scaling that has made up for it."
        on, advice = self._traces[True], []
        if inner := sorted({line_of(each.source) for each in contents(on.jaxpr).marked(Gradient)}):
            advice.append(
                f"With the check on, the gradient at {list_some(inner)} is summed over the devices where its argument "
                "is replicated, and a psum in its loss no longer multiplies it. For each device's own gradient, apply "
                "jaxshim.pvary to the argument first and keep collectives out of the loss. For the total, delete the "
                "psum or pmean that follows."
            )
        if rules := self._rule_lines():
            advice.append(
                f"With the check on, the derivative rule of the call at {rules} gets the whole cotangent of a "
                "replicated value, and with it off each device's share. Delete a rule that only makes up for that, "
                "and write the plain lax.psum or identity. To keep a rule per device, apply jaxshim.pvary to its "
                "argument."
            )
        return "\n".join(advice) or "The body's Python reads the types of its values, which the check changes."

    def _rule_lines(self) -> str:
        eqns = list(filter(hazards.has_rule, equations(next(iter(self._traces.values())).jaxpr)))
        likely = [eqn for eqn in eqns if eqn.primitive.name != "custom_jvp_call"] or eqns
        return list_some(sorted({line_of(eqn.source_info) for eqn in likely}))

    def _wrong_gradients(self) -> Iterator[Finding]:
        check = self._replica.is_checked
        factors = numbers.mesh_factors(self._replica.sizes)
        if check not in self._gradients or not self._has_rules or not factors:
            return
        traced, wrong = self._traces[check], collections.defaultdict(list)
        run, is_float = self._compile(traced), list(map(is_differentiable, traced.jaxpr.out_avals))

        def loss(value: Value, array: Any) -> float:
            return numbers.pairing(
                self._cotangents, [x for x, flag in zip(run(changed=[(value, array)]), is_float) if flag]
            )

        for n, (name, value) in enumerate(self._chosen.items()):
            gradient = self._gradients[check][0][n]
            if n in self._nonlinear or id(value) not in self._ruled or not numbers.tells_something([gradient]):
                continue
            ratio = numbers.slope_ratio(
                functools.partial(loss, value), self._sample.array(value), gradient, self._epsilon
            )
            if fitting := tuple(x for x in factors if ratio and numbers.is_near(ratio, x.value, self._epsilon)):
                wrong[fitting, self._cure(n, fitting[0])].append(name)
        for (fitting, cure), names in wrong.items():
            axes = " or ".join(" × ".join(map(repr, each.axes)) for each in fitting)
            yield Finding(
                WRONG_GRADIENT,
                f"The gradient for {list_some(names)} is {fitting[0]} the numerical derivative. That is the size of "
                f"{axes}.\nLook at the derivative rule of the call at {self._rule_lines()}. {cure}",
            )

    @functools.cached_property
    def _ruled(self) -> set[int]:
        """The identities of the values that reach a derivative rule."""
        traced = self._traces[self._replica.is_checked]
        jaxpr = opened(traced.jaxpr)
        given = dict(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), [*traced.jaxpr.consts, *self._replica.operands]))
        flags = hazards.reaching_rules(variance_of(traced.call))
        spared = {id(given.get(id(atom))) for atom, flag in zip(traced.call.invars, flags) if not flag}
        needed = {id(given.get(id(atom))) for atom, flag in zip(traced.call.invars, flags) if flag}
        return set(map(id, given.values())) - (spared - needed)

    def _cure(self, position: int, factor: numbers.Factor) -> str:
        if self._replica.is_checked:
            return "The check is on, so the rule gets the whole cotangent, and must not scale it or sum it again."
        if True not in self._gradients:
            return "Turning the check on does not cure it."
        off, on = (self._gradients[check][0][position] for check in (False, True))
        is_cured = not numbers.differences([(off / factor.value).astype(off.dtype)], [on], self._epsilon)
        self._is_cured |= is_cured
        return f"Turning the check on {'cures' if is_cured else 'does not cure'} it."
