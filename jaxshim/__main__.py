"""The command line: `python -m jaxshim status`, `check`, `run` and `audit`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from jaxshim._catalogue import ENGINE
from jaxshim._cli.audit import audit
from jaxshim._cli.check import check
from jaxshim._cli.run import run
from jaxshim._engine.errors import PatchError

PROGRAM = "a script, or -m and a module; then its arguments"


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


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text}")
    return value


def split_off_program(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """All from the program's name on belongs to the program, options included."""
    own, rest = list(arguments[:1]), list(arguments[1:])
    if own not in (["run"], ["audit"]) or rest[:1] in (["-h"], ["--help"]):
        return list(arguments), []
    while own[0] == "audit" and rest and rest[0].partition("=")[0] in ("--json", "--accept"):
        count = 1 if "=" in rest[0] else 2
        own, rest = own + rest[:count], rest[count:]
    return own + ["program"] * bool(rest), rest


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m jaxshim", description="Make shard_map right with its check on.")
    commands = parser.add_subparsers(dest="command", required=True)
    status_parser = commands.add_parser("status", help="show each patch, its state and the reason")
    status_parser.add_argument("--json", action="store_true", help="print a list of objects")
    check_parser = commands.add_parser("check", help="run each fitting patch's probe without and with the patch")
    check_parser.add_argument("names", nargs="*", help="the patches to check (default: all)")
    check_parser.add_argument("--timeout", type=seconds, default=120.0, help="seconds for each probe (default: 120)")
    run_parser = commands.add_parser("run", help="run Python with jaxshim active in it and in its children")
    run_parser.add_argument("program", help=PROGRAM)
    audit_parser = commands.add_parser("audit", help="run a program, and report on each shard_map that it traces")
    audit_parser.add_argument("--json", metavar="FILE", help="also write the report there")
    audit_parser.add_argument(
        "--accept", metavar="FILE", action="append", default=[], help="an earlier --json report, whose findings pass"
    )
    audit_parser.add_argument("program", help=PROGRAM)
    own, program = split_off_program(arguments)
    options = parser.parse_args(own)
    try:
        if options.command == "run":
            run(program)
        if options.command == "audit":
            return audit(program, options.json, options.accept)
        return status(options.json) if options.command == "status" else check(options.names, options.timeout)
    except (PatchError, ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
