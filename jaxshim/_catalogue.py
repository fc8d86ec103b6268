"""The one engine, holding the PATCH of every module in `jaxshim.patches`."""

from __future__ import annotations

import importlib
import pkgutil

from jaxshim import patches
from jaxshim._engine.engine import Engine
from jaxshim._engine.patch import Patch
from jaxshim._jax.names import jx


def _check_names(patch: Patch) -> None:
    missing = jx.missing()
    if missing:
        from jaxshim._jax.users import names_used_by

        for name in sorted(missing.keys() & names_used_by(f"{patches.__name__}.{patch.name.replace('-', '_')}")):
            raise missing[name]


_MODULES = pkgutil.iter_modules(patches.__path__, f"{patches.__name__}.")
ENGINE = Engine((importlib.import_module(module.name).PATCH for module in _MODULES), _check_names)
