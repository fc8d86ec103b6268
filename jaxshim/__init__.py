"""Make `shard_map` right with its replication check on. Importing this package patches JAX."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from jaxshim._engine import copies as _copies

__version__ = "0.3.0"
__all__ = [
    "PatchError",
    "PatchWarning",
    "Status",
    "apply",
    "audit",
    "axis_size",
    "collectives",
    "declare_primitive",
    "disabled",
    "pvary",
    "require",
    "shard_map",
    "status",
    "undo",
    "uneven",
]

if _copies.is_first(_sys.modules[__name__]):
    from jaxshim._api import axis_size, declare_primitive, pvary, shard_map
    from jaxshim._catalogue import ENGINE as _ENGINE
    from jaxshim._engine.engine import Status
    from jaxshim._engine.errors import PatchError, PatchWarning

    apply = _ENGINE.apply
    disabled = _ENGINE.disabled
    require = _ENGINE.require
    status = _ENGINE.status
    undo = _ENGINE.undo

    _ENGINE.activate()

if _typing.TYPE_CHECKING:
    from jaxshim import uneven
    from jaxshim._audit.watching import audit
    from jaxshim._collectives import collectives
else:

    def __getattr__(name):
        # Most programs never use these, so they should not pay for their import.
        if name == "uneven":
            return _importlib.import_module("jaxshim.uneven")
        if home := {"audit": "jaxshim._audit.watching", "collectives": "jaxshim._collectives"}.get(name):
            return getattr(_importlib.import_module(home), name)
        raise AttributeError(f"module 'jaxshim' has no attribute {name!r}")
