"""Make `shard_map` right with its replication check on. Importing this package patches JAX."""

from jaxshim._catalogue import ENGINE as _ENGINE
from jaxshim._engine import Status
from jaxshim._errors import PatchError, PatchWarning

__version__ = "0.1.0"
__all__ = [
    "PatchError",
    "PatchWarning",
    "Status",
    "apply",
    "disabled",
    "require",
    "status",
    "undo",
]

apply = _ENGINE.apply
disabled = _ENGINE.disabled
require = _ENGINE.require
status = _ENGINE.status
undo = _ENGINE.undo

_ENGINE.activate()
