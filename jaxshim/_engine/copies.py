"""One jaxshim serves a process. A second copy, as when a library vendors one, hands over to the first."""

from __future__ import annotations

import sys
from types import ModuleType

_REGISTRY = "_first_" + "jaxshim"  # in two parts, which a vendoring tool leaves alone


def is_first(package: ModuleType) -> bool:
    """If it is not, its name and those of its modules now stand for the first copy's."""
    registry = sys.modules.setdefault(_REGISTRY, ModuleType(_REGISTRY))
    first = vars(registry).setdefault("package", package)
    if first is not package:
        _alias(first, package.__name__)
    return first is package


def _alias(module: ModuleType, name: str) -> None:
    sys.modules[name] = sys.modules[module.__name__] = module
    for attribute, value in list(vars(module).items()):
        if isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{attribute}":
            _alias(value, f"{name}.{attribute}")
