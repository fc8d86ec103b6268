"""The part of an audit that runs inside the program. Each process writes what it finds to a file of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
import os
from collections.abc import Callable
from typing import Any

import wrapt

from jaxshim._cli.audit import Finding
from jaxshim._engine.edits import Edit, apply_all, around, entry, wrap
from jaxshim._engine.errors import TargetError, warn
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Value, as_axes, call, trace
from jaxshim._jax.marks import current_line
from jaxshim._jax.names import jx, target
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma, jax
from jaxshim._rules.bodies import CURRENT, REVIEWS, Body, reviewing
from jaxshim._rules.findings import findings
from jaxshim._rules.gradients import gradient_marks
from jaxshim._rules.identities import NOTES_UNCHECKED_PVARY, pvary_later

_NOT_THE_PROGRAMS = (
    "jax._src.shard_map",
    "jax.experimental.shard_map",
    "jax._src.pmap",
    "jax._src.linear_util",
    "jaxshim.patches",
)


@dataclasses.dataclass
class _Note:
    """Kept on the function of a call."""

    place: str | None
    staged: Body | None = None


def _note_of(body: Body) -> _Note:
    return getattr(body.function, "_self_note", _Note(None))


def start(folder: str) -> None:
    def on_import(_: object) -> None:
        try:
            apply_all(_edits(folder))
        except TargetError as error:
            warn(f"jaxshim cannot audit this JAX: {error}")

    wrapt.register_post_import_hook(on_import, "jax")


def _edits(folder: str) -> list[Edit]:
    NOTES_UNCHECKED_PVARY.append(True)
    spellings = [name for name in ("pvary", "pcast") if has_vma() and name in vars(jax.lax)]
    return [
        reviewing,
        gradient_marks,
        wrap(target("shard_map:_shard_map"), _note_place),
        entry(REVIEWS, 0, functools.partial(_review, folder)),
        *(wrap(f"jax.lax:{name}", _note_pvary) for name in spellings),
    ]


def _note_pvary(wrapped: Callable[..., Any], x: Any, axis_name: Any, *args: Any, **kwargs: Any) -> Any:
    tree = wrapped(x, axis_name, *args, **kwargs)
    if vma.is_checking() or kwargs.get("to", "varying") != "varying" or not vma.manual_axes():
        return tree
    return jax.tree_util.tree_map(lambda leaf: pvary_later(leaf, as_axes(axis_name)), tree)


def _note_place(wrapped: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    if callable(f) and not str(getattr(f, "__module__", "")).startswith(_NOT_THE_PROGRAMS):
        f = around(f, _run_body)
        f._self_note = _Note(current_line())
    return wrapped(f, *args, **kwargs)


def _run_body(f: Callable[..., Any], *args: Any) -> Any:
    """Beneath a gradient, custom rules and the links of inner gradients are gone. So look above it."""
    body = CURRENT.get()
    if (
        body is None
        or body.is_checked
        or not any(isinstance(x, (jx.JVPTracer, jx.LinearizeTracer or ())) for x in body.args)
    ):
        return f(*args)
    structures = []

    def staged() -> list[Value]:
        above = dataclasses.replace(body, recording=Recording())
        above.results, structure = jax.tree_util.tree_flatten(f(*args))
        structures.append(structure)
        with contextlib.suppress(Exception):  # The review will meet it again, and report it.
            _note_of(body).staged = above if above.nodes else None
        return above.results

    results = call(trace(staged))
    return structures[0].unflatten(results)


def _review(folder: str, body: Body) -> None:
    note = _note_of(body)
    if note.place is None:
        return
    staged, note.staged = note.staged, None
    if staged:
        staged.claims = body.claims
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Backward rules are traced, and may print.
            found = [Finding(kind=kind, message=message) for kind, message in findings(staged or body)]
    except Exception as error:  # The program must go on.
        found = [Finding(kind="not-analysed", message=f"{type(error).__name__}: {error}")]
    file, _, line = note.place.rpartition(":")
    record = {"file": file, "line": int(line or 0), "check": bool(body.is_checked), "findings": found}
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, str(os.getpid())), "a") as output:
        print(json.dumps(record), file=output)
