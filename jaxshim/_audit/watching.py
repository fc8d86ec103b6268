"""The hook that makes a trial of each new kind of call, and the two ways to start it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import json
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import wrapt

from jaxshim._audit.capturing import debugging_muted, filling_samples
from jaxshim._audit.places import Site
from jaxshim._audit.replica import Replica, Traced, is_differentiated, unnoticed
from jaxshim._audit.report import NOT_ANALYSED, Finding, Place, Report
from jaxshim._audit.trial import Trial, attempt, structure
from jaxshim._engine.edits import Edit, apply_all, entry, wrap
from jaxshim._engine.errors import TargetError, warn
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import Value, type_of, with_abstract_leaves
from jaxshim._jax.modes import BODY, IN_REPLICA, WATCH
from jaxshim._jax.names import jx
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import is_at_least, jax

Key = tuple[str, Hashable]
"""The identity of a place, and what tells one program there from another."""

_MOST_TRIALS = 4
"""For each key. A later one is made only while none has had a call with telling arguments."""


class Watcher:
    def __init__(self, record: Callable[[Key, Place], None], runs_what_may_hang: bool) -> None:
        """A later record takes the place of one with the same key."""
        self._record, self._runs_what_may_hang = record, runs_what_may_hang
        self._trials: dict[Key, list[Trial]] = collections.defaultdict(list)
        self._eager_keys: dict[Hashable, Key] = {}
        self._skipped_a_call = False

    def edits(self) -> list[Edit]:
        pmaps = [] if is_at_least("0.10") else [wrap("jax._src.api:_prepare_pmap", self._on_pmap)]
        return [every_call, gradient_marks, *filling_samples(), entry(CALL_RULES, -1, self._on_call), *pmaps]

    def _on_pmap(self, wrapped: Callable[..., Any], fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not jax.config.jax_pmap_shmap_merge and not IN_REPLICA.get():
            self._note(Site(fun), False, "This JAX does not build pmap on shard_map, so the audit did not look at it.")
        return wrapped(fun, *args, **kwargs)

    def _note(self, site: Site, is_checked: bool, message: str) -> None:
        self._record((site.identity, message), site.place(is_checked, [Finding(NOT_ANALYSED, message)]))

    def _on_call(self, run: Run, call: Call, *operands: Value) -> list[Value]:
        is_jaxshims = str(getattr(call.function, "__module__", "")).startswith(("jaxshim.patches", "jaxshim._audit"))
        if is_jaxshims or IN_REPLICA.get() or WATCH.get():
            return run(*operands)
        replica = Replica(call, operands)
        if not self._runs_what_may_hang:
            traced, may_hang = self._examine(call, replica)
            if not may_hang or not isinstance(traced, Traced):
                return run(*operands)
            self._skipped_a_call = True
            return replica.instead_of_running(list(map(jx.zeros_like_aval, traced.jaxpr.out_avals)))
        try:
            results = run(*operands)  # First, so that a body with state of its own gives what it would have.
        except Exception:
            if replica.is_checked:
                self._examine(call, replica, has_failed=True)
            raise
        self._examine(call, replica)
        return results

    def _examine(self, call: Call, replica: Replica, has_failed: bool = False) -> tuple[Traced | str, bool]:
        site = Site(call.function)
        with unnoticed():
            outcome = attempt(lambda: self._try(site, replica, has_failed))
        if isinstance(outcome, str):
            self._note(site, replica.is_checked, f"The audit itself failed.\n{outcome}")
            return outcome, False
        return outcome

    def _try(self, site: Site, replica: Replica, has_failed: bool) -> tuple[Traced | str, bool]:
        how = replica.is_checked, tuple(replica.sizes.items()), tuple(map(is_differentiated, replica.operands))
        # What is staged is traced once anyway. An eager call comes at every step.
        eager = None if is_staging() else (site.identity, how, site.settings(), tuple(map(type_of, replica.operands)))
        if eager in self._eager_keys and not self._needs_a_trial(self._eager_keys[eager]):
            return "", False
        traced = attempt(lambda: replica.traced(replica.is_checked))
        key = site.identity, (how[:2], structure(traced))
        trials = self._trials[key]
        if self._needs_a_trial(key):
            trial = Trial(site, replica, traced, self._obstacle(has_failed))
            findings = trial.findings(run=False)
            if has_failed and all(each.kind == NOT_ANALYSED for each in findings):
                return traced, False  # The program's own error says it all.
            trials.append(trial)
            self._record(key, site.place(trial.is_checked, findings))
            trial.capture()
        if eager and not trials[-1].hangs:
            self._eager_keys[eager] = key
        return traced, bool(trials[-1].hangs)

    def _needs_a_trial(self, key: Key) -> bool:
        trials = self._trials[key]
        return len(trials) < _MOST_TRIALS and all(each.awaits_a_call for each in trials)

    def _obstacle(self, has_failed: bool) -> str | None:
        if BODY.get() is not None:
            return "it lies inside another shard_map"
        if self._skipped_a_call:
            return "an earlier call was not made, since it may hang"
        return "the call failed" if has_failed else None

    def run_trials(self) -> None:
        """For each key, the one with the most telling arguments."""
        with debugging_muted(), unnoticed():
            while self._trials:
                key, trials = self._trials.popitem()
                for trial in sorted((each for each in trials if each.can_run), key=lambda each: each.blanks)[:1]:
                    self._record(key, trial.site.place(trial.is_checked, trial.findings(run=True)))


def audit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `function`, and report on each shard_map in it as `python -m jaxshim audit` does.

    If an argument holds a ShapeDtypeStruct, it is only traced. A body that may hang is never run.
    """
    records: dict[Key, Place] = {}
    watcher = Watcher(records.__setitem__, runs_what_may_hang=False)
    with contextlib.ExitStack() as stack:
        # A trace from before would not reach the hook, and one from now holds the audit's captures.
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        stack.callback(apply_all(watcher.edits()))
        try:
            _call(function, args, kwargs)
        except ValueError:
            is_refused = lambda place: place.check and any(each.kind != NOT_ANALYSED for each in place.findings)
            if not any(map(is_refused, records.values())):
                raise
        watcher.run_trials()
    return Report.of((identity, place) for (identity, _), place in records.items())


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree_util.tree_leaves((args, kwargs))):
        with_abstract_leaves(function, args, kwargs)
    else:
        jax.block_until_ready(function(*args, **kwargs))


def watch_this_process(folder: str) -> None:
    """Each process writes what it finds to a file of its own, and runs its trials as it ends."""
    numbers: dict[Key, int] = {}

    def record(key: Key, place: Place) -> None:
        line = json.dumps([numbers.setdefault(key, len(numbers)), key[0], place.as_json()])
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, str(os.getpid())), "a") as output:
            print(line, file=output)

    def on_import(_: object) -> None:
        watcher = Watcher(record, runs_what_may_hang=True)
        try:
            apply_all(watcher.edits())
        except TargetError as error:
            warn(f"jaxshim cannot audit this JAX: {error}")
        atexit.register(watcher.run_trials)

    wrapt.register_post_import_hook(on_import, "jax")
