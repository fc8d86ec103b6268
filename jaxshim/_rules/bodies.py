"""A shard_map's body, as the patches that review it see it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._jax import calls, vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef


class Body:
    def __init__(
        self, function: Callable[..., Any], params: Params, recording: Recording, args: Sequence[Value]
    ) -> None:
        self.function, self.params, self.recording, self.args = function, params, recording, args
        self.is_checked, self.sizes = calls.is_checked(params), calls.manual_sizes(params)
        self.axes = frozenset(self.sizes)
        """Those that this very call makes manual."""
        self.is_partly_manual = len(self.sizes) < len(params["mesh"].shape)
        self.results: list[Value] = []
        """A review may put others in their place."""
        self.claims: Sequence[Axes] = ()
        """For each result, the axes along which out_specs says that it is replicated."""
        self.tree: PyTreeDef | None = None

    @functools.cached_property
    def variance(self) -> _rules.variance.Variance:
        return self.variance_so_far()

    def variance_so_far(self) -> _rules.variance.Variance:
        jaxpr = self.recording.jaxpr(self.args, self.results)
        return _rules.variance.Variance(
            jaxpr, calls.input_axes(self.params), self.sizes, is_typed=has_vma() and self.is_checked
        )

    def mistyped(self) -> list[Axes]:
        """For each result, the claims that its type does not bear out."""
        return [claim & self._axes_of(result) for claim, result in zip(self.claims, self.results)]

    def _axes_of(self, value: Value) -> Axes:
        if has_vma():
            return vma.axes_of(value)
        return self.axes - value.rep if isinstance(value, jx.RewriteTracer) else NO_AXES
