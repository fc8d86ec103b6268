"""Sum each gradient across devices where that takes the fewest bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.releases import VMA
from jaxshim._probing import weight_in_loop
from jaxshim._rules import gradients, placement
from jaxshim._vma.binding import every_primitive

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


def place(jaxpr: Jaxpr, linear: Sequence[bool]) -> Jaxpr:
    return placement.place(jaxpr, linear, placement.Options(tuple(vma.manual_sizes())))


def edits() -> list[Edit]:
    return [every_primitive, gradients.gradient_marks, entry(gradients.PLACEMENT, "least", place)]


PATCH = Patch(
    name="hoist-pvary",
    summary="a gradient all-reduces the fewest bytes that it can",
    symptom="with the check on, a gradient all-reduces in every step of a loop, or more than its weights hold",
    requires={"jax": VMA},
    needs=("loop-axes",),
    edits=edits,
    probe=weight_in_loop,
    fails_with="psum inside the scan",
)
