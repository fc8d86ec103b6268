"""The one engine, holding the PATCH of every public module under `jaxshim.patches`."""

from __future__ import annotations

import importlib
import pkgutil

from jaxshim import patches
from jaxshim._engine import Engine

ENGINE = Engine(
    importlib.import_module(module.name).PATCH
    for module in pkgutil.walk_packages(patches.__path__, "jaxshim.patches.")
    if not module.ispkg and "._" not in module.name
)
