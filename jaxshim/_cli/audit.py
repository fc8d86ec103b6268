"""Run a program, and report on each shard_map that it or its children trace."""

from __future__ import annotations

import contextlib
import json
import pathlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from jaxshim._audit.report import Place, Report
from jaxshim._cli.run import command


def audit(program: Sequence[str], json_path: str | None, accepted_paths: Sequence[str]) -> int:
    arguments, environment = command(program)
    # A file that cannot be read or written should fail before a long run, and not after it.
    accepted = [place for path in accepted_paths for place in _read(path)]
    with (
        open(json_path, "a") if json_path else contextlib.nullcontext() as output,
        tempfile.TemporaryDirectory() as folder,
    ):
        status = _run(arguments, {**environment, "JAXSHIM_AUDIT": folder})
        report = Report.of(trial for path in sorted(pathlib.Path(folder).iterdir()) for trial in _trials(path))
        report.accept(accepted)
        if output:
            if output.seekable() and output.tell():  # Only now, since it may be the accepted report itself.
                output.truncate(0)
            json.dump([place.as_json() for place in report.places], output, indent=2)
    print(report, file=sys.stderr)
    return (128 - status if status < 0 else status) or int(bool(report.problems))


def _read(path: str) -> list[Place]:
    try:
        return list(map(Place.from_json, json.loads(pathlib.Path(path).read_text())))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a report that --json wrote ({error})") from None


def _trials(path: pathlib.Path) -> Iterator[tuple[str, Place]]:
    """A trial is recorded once it is traced, and again if it has run."""
    latest = {number: rest for number, *rest in map(json.loads, path.read_text().splitlines())}
    return ((identity, Place.from_json(place)) for identity, place in latest.values())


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
