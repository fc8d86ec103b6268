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
        value = getattr(sys.modules.get(self.__name) or importlib.import_module(self.__name), attribute)
        if issubclass(type(value), type):
            setattr(self, attribute, value)  # Hot paths test for classes, and no patch replaces one.
        return value


def lazy(module: str) -> Any:
    """Stand in for `module`. Functions and tables are read afresh each time, so patched ones are seen."""
    return _LazyModule(module)
