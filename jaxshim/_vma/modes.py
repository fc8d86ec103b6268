"""Why a jaxpr is being evaluated on other types than it was traced with."""

from __future__ import annotations

import contextvars

RETYPING: contextvars.ContextVar[bool] = contextvars.ContextVar("retyping", default=False)
AS_WRITTEN: contextvars.ContextVar[bool] = contextvars.ContextVar("as_written", default=False)
"""Whether the wider types are those of a pvary that the program lacks. Gradients in it then follow them."""
