"""The one engine, holding the PATCH of every module under `jaxshim.patches`."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from jaxshim._engine.engine import Engine
from jaxshim._engine.patch import Patch, Unread
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP, VMA

FOLDERS = {"patches": None, "patches.rep": REP, "patches.vma": VMA}
"""Each with the releases that its patches are confined to."""
MODULES = {
    module.name.replace("_", "-"): (f"{__package__}.{folder}.{module.name}", releases)
    for folder, releases in FOLDERS.items()
    for module in pkgutil.iter_modules(importlib.import_module(f"{__package__}.{folder}").__path__)
    if not module.ispkg
}


def _read(module: str) -> Patch:
    return importlib.import_module(module).PATCH


def _check_names(patch: Patch) -> None:
    missing = jx.missing()
    if missing:
        from jaxshim._jax.users import names_used_by

        for name in sorted(missing.keys() & names_used_by(MODULES[patch.name][0])):
            raise missing[name]


ENGINE = Engine(
    (
        Unread(name, {"jax": releases}, functools.partial(_read, module)) if releases else _read(module)
        for name, (module, releases) in MODULES.items()
    ),
    _check_names,
)
