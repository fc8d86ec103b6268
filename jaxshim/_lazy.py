"""Names for modules that are imported only when used.

Patches are declared before JAX is imported, and on releases that lack their targets.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(sys.modules.get(self.__name) or importlib.import_module(self.__name), attribute)


def lazy(module: str) -> Any:
    """Stand in for `module`. Attributes are read afresh each time, so patched ones are seen."""
    return _LazyModule(module)
