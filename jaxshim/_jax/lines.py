"""The user's own lines, as "file.py:LINE". They serve messages and reports alone, and decide nothing."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING

import wrapt

from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.source_info_util import SourceInfo

Line = tuple[str, int]

# In pure Python, wrapt has frames of its own.
_NOT_THE_USERS = ("<frozen", os.path.dirname(wrapt.__file__) + os.sep)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _outside_jax(lines: Iterable[Line]) -> list[Line]:
    return [
        (file, number) for file, number in lines if jx.is_user_filename(file) and not file.startswith(_NOT_THE_USERS)
    ]


def _running() -> list[Line]:
    return _outside_jax((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(sys._getframe()))


def lines_of(source: SourceInfo) -> tuple[Line, Line]:
    """The innermost line of the user's, and the innermost outside JAX, which may be a library's.

    Newer releases cut an equation's traceback at each jit. What is running now then stands for the rest.
    """
    lines = _outside_jax((frame.file_name, frame.line_num) for frame in getattr(source.traceback, "frames", ()))
    if all(is_installed(file) for file, _ in lines):
        lines += _running()
    lines = lines or [("<unknown>", 0)]
    return next((line for line in lines if not is_installed(line[0])), lines[0]), lines[0]


def line_of(source: SourceInfo) -> str:
    own, innermost = (f"{file}:{number}" for file, number in lines_of(source))
    return own if own == innermost else f"{own} (in {innermost})"


def current_line() -> str:
    return line_of(jx.current_source())
