"""Run a program, and report on each shard_map that it or its children trace."""

from __future__ import annotations

import contextlib
import json
import pathlib
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from typing import TypedDict

from jaxshim._cli.run import command

CAN_CHECK = "can-check"


class Finding(TypedDict):
    kind: str
    message: str


class Place(TypedDict):
    file: str
    line: int
    check: bool
    findings: list[Finding]


def audit(program: Sequence[str], json_path: str | None) -> int:
    arguments, environment = command(program)
    # A file that cannot be written should fail before a long run, and not after it.
    with (
        open(json_path, "w") if json_path else contextlib.nullcontext() as output,
        tempfile.TemporaryDirectory() as folder,
    ):
        status = _run(arguments, {**environment, "JAXSHIM_AUDIT": folder})
        lines = [line for path in sorted(pathlib.Path(folder).iterdir()) for line in path.read_text().splitlines()]
        places = merged(map(json.loads, lines))
        if output:
            json.dump(places, output, indent=2)
    print(report(places), file=sys.stderr)
    has_problems = any(finding["kind"] != CAN_CHECK for place in places for finding in place["findings"])
    return (128 - status if status < 0 else status) or int(has_problems)


def _run(arguments: Sequence[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(arguments, env=environment, close_fds=False) as process:
        # A terminal sends Ctrl-C to the program too, and the report should follow it.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda number, _: process.send_signal(number)}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            return process.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def merged(traces: Iterable[Place]) -> list[Place]:
    """One entry for each place. The check can go on there only if it can in every trace."""
    places: dict[tuple[str, int], Place] = {}
    for trace in traces:
        place = places.setdefault((trace["file"], trace["line"]), {**trace, "findings": []})
        place["check"] &= trace["check"]
        findings = [*place["findings"], *(each for each in trace["findings"] if each not in place["findings"])]
        place["findings"] = [each for each in findings if each["kind"] != CAN_CHECK] or findings
    return [places[key] for key in sorted(places)]


def report(places: Sequence[Place]) -> str:
    lines = [f"jaxshim audit: {len(places)} place{'' if len(places) == 1 else 's'} traced a shard_map"]
    for place in places:
        state = "check on" if place["check"] else "check off"
        lines.append(f"\n{place['file']}:{place['line']}: {state}{'' if place['findings'] else ', nothing found'}")
        for finding in place["findings"]:
            lines.append(f"  {finding['kind']}: {textwrap.indent(finding['message'], '    ').lstrip()}")
    return "\n".join(lines)
