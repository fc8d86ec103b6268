"""One call of a body: what its traces show at once, and what running them shows later."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jaxshim._audit import hazards
from jaxshim._audit.capturing import Sample, concrete
from jaxshim._audit.claims import false_claims
from jaxshim._audit.experiment import Experiment
from jaxshim._audit.places import Site
from jaxshim._audit.replica import Replica, Traced, is_differentiated, variance_of, with_gradient
from jaxshim._audit.report import CAN_CHECK, CHANGES, NOT_ANALYSED, Finding
from jaxshim._jax.jaxprs import Value, equations, is_differentiable, type_of
from jaxshim._jax.lines import line_of
from jaxshim._jax.modes import IN_REPLICA, setting
from jaxshim._jax.names import jx
from jaxshim._rules.refusals import without_signature

Result = TypeVar("Result")


def attempt(function: Callable[[], Result]) -> Result | str:
    """The result, or what the error says. The user's code can raise anything, and the program must go on."""
    try:
        return function()
    except Exception as error:
        text = without_signature(str(error)).strip()
        return text if isinstance(error, ValueError) and text else f"{type(error).__name__}: {text}"


class Trial:
    """It is made while the call's tracers are alive. Traces are kept by the state of the check."""

    def __init__(self, site: Site, replica: Replica, as_it_is: Traced | str, obstacle: str | None) -> None:
        """An `obstacle` says why this call cannot be run again."""
        self.site, self._replica, self.is_checked = site, replica, replica.is_checked
        self._values = {self.is_checked: as_it_is}
        if not (self.is_checked and isinstance(as_it_is, Traced)) and not site.is_pmap:
            self._values[not self.is_checked] = attempt(lambda: replica.traced(not self.is_checked))
        traces = [each for each in self._values.values() if isinstance(each, Traced)]
        self._gradients: dict[bool, Traced | str] = {}
        self._claims, self.hangs, self._obstacle = [], [], obstacle  # type: ignore[var-annotated]
        self._rows: Traced | str = ""
        self._sample: Sample | None = None
        self._chosen: dict[str, Value] = {}
        if traces:
            self._inspect(traces)

    def _inspect(self, traces: Sequence[Traced]) -> None:
        replica, call_line = self._replica, f"{self.site.file}:{self.site.line}"
        variance = variance_of(traces[0].call, smallest=2)
        names = [""] * (len(variance.top.inputs) - len(replica.operands)) + ["".join(x) for x in replica.arguments]
        # Types know more about opaque primitives, so a claim that the check accepts is true, on these devices.
        is_accepted = isinstance(self._values.get(True), Traced)
        axes = [axis for axis, size in replica.sizes.items() if size == 1 or not is_accepted]
        self._claims = false_claims(replica, variance, axes, call_line)
        self.hangs = hazards.hangs(variance, call_line, names)
        if self._claims and not is_accepted:
            self._rows = attempt(replica.traced_per_device)
        self._trace_gradients(traces)
        gradients = [each for each in self._gradients.values() if isinstance(each, Traced)]
        if not self.hangs and gradients:
            self.hangs = hazards.rule_hangs(variance, gradients[0])
        everything = [*traces, *gradients, *([self._rows] if isinstance(self._rows, Traced) else [])]
        self._obstacle = self._obstacle or self._find_obstacle(everything)
        if not self._obstacle and (len(everything) > 1 or not self.is_checked):
            closed_over = [x for each in everything for x in each.jaxpr.consts if isinstance(x, jx.Tracer)]
            self._sample = Sample([*replica.operands, *closed_over], replica.mesh)

    def _find_obstacle(self, traces: Sequence[Traced]) -> str | None:
        if self.hangs:
            return "it may hang"
        if any(map(hazards.has_effects, traces)):
            return "it has effects or takes refs"
        return "this process lacks its devices" if concrete(self._replica.mesh) is None else None

    def _trace_gradients(self, traces: Sequence[Traced]) -> None:
        replica = self._replica
        inputs = {"".join(name): x for name, x in zip(replica.arguments, replica.operands)}
        closed_over = [x for x in traces[0].jaxpr.consts if isinstance(x, jx.Tracer)]
        inputs.update(
            (f"the {type_of(x).str_short()} that it closes over (number {n + 1})", x) for n, x in enumerate(closed_over)
        )
        floats = {name: x for name, x in inputs.items() if is_differentiable(type_of(x))}
        floats = dict({id(x): (name, x) for name, x in reversed(floats.items())}.values())
        seen = {name: x for name, x in floats.items() if is_differentiated(x)}
        is_a_step = any(map(hazards.is_a_step, traces)) and not seen
        has_rules = any(map(hazards.has_rule, equations(traces[0].jaxpr)))
        if is_a_step or not has_rules and (self.is_checked or self.site.is_pmap):
            return
        # Some floats may have no gradient at all. Then those that the program differentiates will do.
        for chosen in filter(None, [dict(reversed(floats.items())), seen if len(seen) < len(floats) else {}]):
            with setting(IN_REPLICA, True):
                self._chosen, self._gradients = (
                    chosen,
                    {
                        check: attempt(
                            functools.partial(with_gradient, traced, replica.operands, list(chosen.values()))
                        )
                        for check, traced in self._values.items()
                        if isinstance(traced, Traced)
                    },
                )
            if not isinstance(self._gradients.get(self.is_checked), str):
                return

    def capture(self) -> None:
        """Have the program hand over this call's arguments, when it runs."""
        if self._sample:
            self._sample.capture()

    @property
    def can_run(self) -> bool:
        return self._sample is not None and self._sample.is_filled

    @property
    def awaits_a_call(self) -> bool:
        return self._sample is not None and self._sample.wants_more()

    @property
    def blanks(self) -> float:
        return self._sample.blanks if self._sample else float("inf")

    def findings(self, run: bool) -> list[Finding]:
        experiment: Experiment | str = self._obstacle or "no call of it ran"
        if run and (sample := self._sample) and self.can_run:
            traces = _traced(self._values), _traced(self._gradients), self._rows or None
            experiment = attempt(lambda: Experiment(self._replica, sample, self._chosen, *traces))
        measured = experiment if isinstance(experiment, Experiment) else None
        found = [each.finding(self._replica, measured and measured.rows) for each in self._claims]
        found += [*self.hangs, *self._refusals(), *(measured.findings() if measured else ())]
        if not found or self._lacks_a_gradient():
            found += self._unanswered(experiment)
        if found or self.is_checked or self.site.is_pmap:
            return found
        how = f"gave the same {measured.compared}" if measured else "holds nothing whose meaning that can change"
        return [Finding(CAN_CHECK, f"With jaxshim imported and the check on, it traced, and {how}.")]

    def _refusals(self) -> Iterator[Finding]:
        for what, traces in (("it", self._values), ("its gradient", self._gradients)):
            is_explained = what == "it" and self._claims and "require replication" in str(traces.get(True))
            if isinstance(traces.get(False), Traced) and isinstance(traces.get(True), str) and not is_explained:
                yield Finding(CHANGES, f"With the check on, {what} is refused: {traces[True]}")

    def _lacks_a_gradient(self) -> bool:
        """JAX cannot transpose a while loop, so such a body has no gradient to be wrong."""
        error, traced = self._gradients.get(self.is_checked), self._values[self.is_checked]
        is_failure = isinstance(error, str) and "Reverse-mode differentiation does not work" not in error
        return is_failure and isinstance(traced, Traced) and bool(hazards.backward_rules(traced))

    def _unanswered(self, experiment: Experiment | str) -> list[Finding]:
        as_it_is, on = self._values[self.is_checked], self._values.get(True)
        if isinstance(as_it_is, str):
            return [Finding(NOT_ANALYSED, f"Its body cannot be traced again.\n{_short(as_it_is)}")]
        if self._lacks_a_gradient():
            error = _short(str(self._gradients[self.is_checked]))
            return [Finding(NOT_ANALYSED, f"Its gradient cannot be traced, so its rules were not tried.\n{error}")]
        reason = (
            experiment
            if isinstance(experiment, str)
            else experiment.is_vacuous and "its numbers were all zero or not finite"
        )
        if self.is_checked or not isinstance(on, Traced):
            rules = hazards.backward_rules(as_it_is) if reason and self._gradients else []
            question = "Whether the backward rule of the call at {} is right"
            return [_unknown(question.format(line_of(eqn.source_info)), str(reason)) for eqn in rules[:1]]
        if isinstance(experiment, str) or reason:
            what = hazards.changeable(as_it_is, on)
            return [_unknown(f"Whether the check changes {what}", str(reason))] if what else []
        single = frozenset(axis for axis, size in self._replica.sizes.items() if size == 1)
        if not single:
            return []
        what = hazards.changeable_along(single, on, _traced(self._gradients).get(True))
        what = what or (None if experiment.is_linear else "a backward rule that is not linear")
        reason = f"the axes {sorted(single, key=str)} have size 1. Audit it on more devices"
        return [_unknown(f"Whether the check changes {what}", reason)] if what else []


def structure(traced: Traced | str) -> Hashable:
    """What two traces have in common if they differ only in their shapes and constants."""
    if isinstance(traced, str):
        return traced.partition("\n")[0]
    steps = [
        (eqn.primitive.name, str(eqn.params.get("axes", eqn.params.get("axis_name"))))
        for eqn in equations(traced.jaxpr)
    ]
    return tuple(steps), str([value for name, value in traced.call.params.items() if name.endswith(("specs", "names"))])


def _traced(traces: Mapping[bool, Any]) -> dict[bool, Traced]:
    return {check: each for check, each in traces.items() if isinstance(each, Traced)}


def _short(text: str) -> str:
    return textwrap.shorten(text, 400, placeholder=" ...")


def _unknown(question: str, reason: str) -> Finding:
    return Finding(NOT_ANALYSED, f"{question} is not known.\nOnly a run can show that, and {_short(reason)}.")
