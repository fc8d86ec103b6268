"""What an audit finds, as objects, JSON and text. It needs no JAX."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

CAN_CHECK = "can-check"
CHANGES = "changes-with-check"
WRONG_GRADIENT = "wrong-gradient"
FALSE_CLAIM = "false-claim"
MAY_HANG = "may-hang"
NOT_ANALYSED = "not-analysed"


@dataclasses.dataclass
class Finding:
    kind: str
    message: str
    """Its first line tells it from others. What was measured stands after that."""
    observed: bool | None = None
    """For a false claim, whether the devices did differ. None if nothing ran."""
    accepted: bool = False

    def headline(self) -> tuple[str, str]:
        """What stays the same when lines or the checkout move."""
        return self.kind, re.sub(r"\S*?([^\s/\\]+):\d+", r"\1", self.message.partition("\n")[0])

    def as_json(self) -> dict[str, object]:
        left_out = {"observed": self.kind != FALSE_CLAIM, "accepted": not self.accepted}
        return {name: value for name, value in vars(self).items() if not left_out.get(name)}


@dataclasses.dataclass
class Place:
    """A body at a call site."""

    file: str
    line: int
    body: str
    """Its name, and where it is defined."""
    check: bool
    findings: list[Finding]

    def as_json(self) -> dict[str, object]:
        return {**vars(self), "findings": [each.as_json() for each in self.findings]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Place:
        findings = [Finding(each["kind"], each["message"], each.get("observed")) for each in fields["findings"]]
        return cls(fields["file"], fields["line"], fields.get("body", ""), fields["check"], findings)

    def label(self, finding: Finding) -> tuple[str, ...]:
        return os.path.basename(self.file), self.body.partition(" at ")[0], *finding.headline()


@dataclasses.dataclass(repr=False)
class Report:
    places: list[Place]

    @classmethod
    def of(cls, trials: Iterable[tuple[str, Place]]) -> Report:
        """One entry for each identity of a place. The check can go on there only if it can in every trial."""
        places: dict[str, Place] = {}
        for identity, trial in trials:
            place = places.setdefault(identity, dataclasses.replace(trial, findings=[]))
            place.check &= trial.check
            both = sorted(
                [*place.findings, *trial.findings], key=lambda each: (not each.observed, each.observed is None)
            )
            first = {each.headline(): each for each in reversed(both)}
            findings = [each for each in both if first[each.headline()] is each]
            place.findings = [each for each in findings if each.kind != CAN_CHECK] or findings[:1]
        return cls(sorted(places.values(), key=lambda place: (place.file, place.line, place.body)))

    @property
    def findings(self) -> list[Finding]:
        return [finding for place in self.places for finding in place.findings]

    @property
    def problems(self) -> list[Finding]:
        """The findings that fail the command."""
        return [each for each in self.findings if each.kind != CAN_CHECK and not each.accepted]

    def accept(self, earlier: Sequence[Place]) -> None:
        """Each earlier finding excuses one, so that a second bug of the same look still fails."""
        left = collections.Counter(place.label(each) for place in earlier for each in place.findings)
        for place in self.places:
            for finding in place.findings:
                finding.accepted = finding.kind != CAN_CHECK and left[place.label(finding)] > 0
                left[place.label(finding)] -= 1

    def __repr__(self) -> str:
        lines = [f"jaxshim audit: {len(self.places)} place{'' if len(self.places) == 1 else 's'} traced a shard_map"]
        for place in self.places:
            state = ("check on" if place.check else "check off") + ("" if place.findings else ", nothing found")
            lines += [f"\n{place.file}:{place.line}: {state}", f"  body: {place.body}"]
            for each in place.findings:
                kind = f"{each.kind} (accepted)" if each.accepted else each.kind
                lines.append(f"  {kind}: {textwrap.indent(each.message, '    ').lstrip()}")
        return "\n".join(lines)
