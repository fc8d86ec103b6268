"""The one engine, holding the PATCH of every module in `jaxshim.patches`."""

from __future__ import annotations

import importlib
import pkgutil

from jaxshim import patches
from jaxshim._engine.engine import Engine

ENGINE = Engine(
    importlib.import_module(module.name).PATCH for module in pkgutil.iter_modules(patches.__path__, "jaxshim.patches.")
)
