"""The types of a function with a custom derivative. Code after its call counts on them, whatever its rules give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._jax.jaxprs import NO_AXES, Axes
from jaxshim._jax.names import Names
from jaxshim._jax.vma import varying

promises = Names(NotYet="linear_util:StoreException")


def promised_axes(out_type: Callable[[], Any], count: int) -> Sequence[Axes]:
    """The axes of the function's results, if JAX has traced it."""
    with contextlib.suppress(promises.NotYet):
        if (recorded := out_type()) and len(recorded[1]) == count:
            return [varying(aval) for aval in recorded[1]]
    return [NO_AXES] * count
