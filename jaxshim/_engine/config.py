"""The environment variables."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

VARIABLES = DISABLE, ONLY, STRICT = "JAXSHIM_DISABLE", "JAXSHIM_ONLY", "JAXSHIM_STRICT"
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Config(NamedTuple):
    disable: frozenset[str]
    only: frozenset[str] | None
    strict: bool
    mistakes: tuple[str, ...]


def parse_names(texts: Iterable[str], known: Collection[str]) -> frozenset[str]:
    """Read patch names as people type them. The result may hold unknown names."""
    names = frozenset(" ".join(texts).lower().replace("_", "-").replace(",", " ").split())
    return names - {"all"} | frozenset(known) if "all" in names else names


def describe_unknown(names: Collection[str], known: Collection[str]) -> str | None:
    unknown = ", ".join(repr(name) for name in sorted(names) if name not in known)
    return f"no patch is named {unknown}; the patches are {', '.join(sorted(known))}" if unknown else None


def read(known: Collection[str]) -> Config:
    names = {variable: parse_names([os.environ.get(variable, "")], known) for variable in (DISABLE, ONLY)}
    mistakes = [f"{variable}: {text}" for variable in names if (text := describe_unknown(names[variable], known))]
    strict = os.environ.get(STRICT, "").strip().lower()
    if strict not in _YES + _NO:
        mistakes.append(f"{STRICT} must be 1 or 0, not {strict!r}")
    # A mistyped JAXSHIM_ONLY with no known name left must not switch every patch off.
    only = names[ONLY] & frozenset(known) or None
    return Config(names[DISABLE] & frozenset(known), only, strict in _YES, tuple(mistakes))
