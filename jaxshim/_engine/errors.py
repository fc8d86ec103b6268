"""The ways in which a patch can fail, and how that is told."""

from __future__ import annotations

import warnings


class PatchError(RuntimeError):
    """A bug is present and its patch is not applied."""


class PatchWarning(RuntimeWarning):
    """A patch could not be applied at import, or an environment variable has a mistake."""


class TargetError(Exception):
    """A target is missing, or is not what the patch was written for."""


def warn(message: str) -> None:
    try:
        warnings.warn(message, PatchWarning, stacklevel=2)
    except PatchWarning as warning:  # Under -W error it would break the user's import.
        warnings.showwarning(warning, PatchWarning, __file__, 0)
