"""Start Python with jaxshim active in it and in its children."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def command(program: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments, with this interpreter's own flags, and the environment."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    skips_startup = sys.flags.ignore_environment or sys.flags.no_site
    launcher = [os.path.join(_STARTUP, "launch.py")] if skips_startup else []
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return [sys.executable, *flags, *launcher, *program], {**os.environ, "PYTHONPATH": path}


def run(program: Sequence[str]) -> NoReturn:
    """Become the program, so that its signals and exit status need no passing on."""
    os.execve(sys.executable, *command(program))
