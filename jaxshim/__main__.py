"""The command line: `python -m jaxshim status`, `check` and `run`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxshim import _checking
from jaxshim._catalogue import ENGINE
from jaxshim._errors import PatchError


def status(as_json: bool) -> int:
    ENGINE.load_all()
    rows = ENGINE.status()
    if as_json:
        print(json.dumps([row._asdict() for row in rows], indent=2))
        return 0
    name_width, reason_width = (max(len(row[column]) for row in rows) for column in (0, 2))
    for row in sorted(rows, key=lambda row: row.state in ("unneeded", "waiting")):
        print(f"{row.name:{name_width}}  {row.state:8}  {row.reason:{reason_width}}  {row.summary}")
    return 0


def run(arguments: Sequence[str]) -> NoReturn:
    """Become the program, so that its signals and exit status need no passing on."""
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path})


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text}")
    return value


def main(arguments: Sequence[str]) -> int:
    # All that follows `run` belongs to the program, options included.
    if len(arguments) > 1 and arguments[0] == "run" and arguments[1] not in ("-h", "--help"):
        run(arguments[1:])
    parser = argparse.ArgumentParser("python -m jaxshim", description="Make shard_map right with its check on.")
    commands = parser.add_subparsers(dest="command", required=True)
    status_parser = commands.add_parser("status", help="show each patch, its state and the reason")
    status_parser.add_argument("--json", action="store_true", help="print a list of objects")
    check_parser = commands.add_parser("check", help="run each fitting patch's probe without and with the patch")
    check_parser.add_argument("names", nargs="*", help="the patches to check (default: all)")
    check_parser.add_argument("--timeout", type=seconds, default=120.0, help="seconds for each probe (default: 120)")
    run_parser = commands.add_parser("run", help="run Python with jaxshim active in it and in its children")
    run_parser.add_argument("program", help="a script, or -m and a module; then its arguments")
    options = parser.parse_args(arguments)
    try:
        return status(options.json) if options.command == "status" else _checking.check(options.names, options.timeout)
    except (PatchError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
