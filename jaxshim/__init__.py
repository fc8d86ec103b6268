"""Make `shard_map` right with its replication check on. Importing this package patches JAX."""

import importlib as _importlib
import typing as _typing

from jaxshim._catalogue import ENGINE as _ENGINE
from jaxshim._compat import axis_size, shard_map
from jaxshim._engine import Status
from jaxshim._errors import PatchError, PatchWarning
from jaxshim._varying import declare_primitive, pvary

__version__ = "0.1.0"
__all__ = [
    "PatchError",
    "PatchWarning",
    "Status",
    "apply",
    "axis_size",
    "declare_primitive",
    "disabled",
    "pvary",
    "require",
    "shard_map",
    "status",
    "undo",
    "uneven",
]

apply = _ENGINE.apply
disabled = _ENGINE.disabled
require = _ENGINE.require
status = _ENGINE.status
undo = _ENGINE.undo


if _typing.TYPE_CHECKING:
    from jaxshim import uneven
else:

    def __getattr__(name):
        # Most programs never use it, so they should not pay for its import.
        if name == "uneven":
            return _importlib.import_module("jaxshim.uneven")
        raise AttributeError(f"module 'jaxshim' has no attribute {name!r}")


_ENGINE.activate()
