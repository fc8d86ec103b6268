"""Comparing what two runs gave, and a gradient with the numerical derivative."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.jaxprs import equations, is_differentiable
from jaxshim._jax.releases import jax, jnp, np

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

_LOOSEST = 0.05


def rounding(jaxpr: Jaxpr) -> float:
    """The machine epsilon of the coarsest arithmetic in it. Accelerators multiply matrices with fewer bits."""
    dtypes = {v.aval.dtype for eqn in equations(jaxpr) for v in eqn.outvars if is_differentiable(v.aval)}
    multiplies = any(eqn.primitive.name in ("dot_general", "conv_general_dilated") for eqn in equations(jaxpr))
    if multiplies and np.dtype("float32") in dtypes and jax.default_backend() != "cpu":
        dtypes.add(jnp.bfloat16 if jax.default_backend() == "tpu" else jnp.float16)
    return min(max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=0.0), 2.0**-7)


def _wide(array: Any) -> Any:
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


def _largest(array: Any) -> float:
    return float(abs(array[np.isfinite(array)]).max(initial=0))


def tells_something(arrays: Iterable[Any]) -> bool:
    return any(_largest(_wide(array)) for array in arrays)


def are_finite(arrays: Iterable[Any]) -> bool:
    return all(np.isfinite(_wide(array)).all() for array in arrays)


def differences(
    before: Sequence[Any], after: Sequence[Any], epsilon: float, may_overflow: bool = False
) -> dict[int, str]:
    """By position, how each array that differs does."""
    is_float = [jnp.issubdtype(x.dtype, np.inexact) for x in before]
    # What is zero on paper comes out as noise, on the scale of the other leaves.
    noise = 16 * epsilon * max((_largest(_wide(x)) for x, flag in zip(before, is_float) if flag), default=0)
    found = {}
    for n, (old, new) in enumerate(zip(before, after)):
        if old.shape != new.shape:
            found[n] = f"has the shape {new.shape}, not {old.shape}"
        elif not np.array_equal(old, new):
            tolerance = min(epsilon ** (2 / 3), _LOOSEST) * is_float[n]
            if how := _difference(_wide(old), _wide(new), tolerance, noise * is_float[n], may_overflow):
                found[n] = how
    return found


def _difference(old: Any, new: Any, tolerance: float, noise: float, may_overflow: bool) -> str | None:
    is_finite = np.isfinite(old) & np.isfinite(new)
    if not may_overflow and (np.isfinite(old) != np.isfinite(new)).any():
        return "is finite in other places"
    old, new = old[is_finite], new[is_finite]
    gap, scale = _largest(new - old), max(_largest(old), _largest(new))
    if gap <= tolerance * scale:
        return None
    factor = (np.vdot(old, new) / np.vdot(old, old)).real if _largest(old) else 0.0
    is_multiple = factor and _largest(new - factor * old) <= max(tolerance, 1e-3) * _largest(new)
    if gap <= noise and not (is_multiple and np.count_nonzero(old) > 2):
        return None
    return f"is {factor:.3g} times as large" if is_multiple else f"differs by {gap:.3g}, on a scale of {scale:.3g}"


class Factor(NamedTuple):
    value: float
    axes: tuple[Hashable, ...]

    def __str__(self) -> str:
        count = round(max(self.value, 1 / self.value))
        return f"{count} times" if self.value > 1 else f"1/{count} of"


def mesh_factors(sizes: Mapping[Hashable, int]) -> list[Factor]:
    """The size of each set of axes and its inverse, smaller sets first."""
    split = [axis for axis, size in sizes.items() if size > 1]
    sets = [axes for count in range(len(split)) for axes in itertools.combinations(split, count + 1)]
    return [Factor(math.prod(sizes[axis] for axis in axes) ** power, axes) for axes in sets for power in (1, -1)]


def pairing(cotangents: Sequence[Any], arrays: Sequence[Any]) -> float:
    return sum(float(np.sum(_wide(ct) * _wide(x)).real) for ct, x in zip(cotangents, arrays))


def slope_ratio(loss: Callable[[Any], float], point: Any, gradient: Any, epsilon: float) -> float | None:
    """The gradient over the numerical derivative, if two steps agree on that or the first gives 1."""
    direction, scale = np.sign(_wide(gradient).real), float(np.sqrt(np.mean(abs(_wide(point)) ** 2))) or 1.0
    ratios: list[float] = []
    for shrink in (1, 4, 16):
        step = epsilon ** (1 / 3) / shrink * scale * direction
        above, below = ((_wide(point) + sign * step).astype(point.dtype) for sign in (1, -1))
        with np.errstate(all="ignore"):
            ratio = np.float64(pairing([gradient], [_wide(above) - _wide(below)])) / (loss(above) - loss(below))
        if is_near(ratio, 1.0, epsilon) or ratios and is_near(ratio, ratios[-1], epsilon):
            return float(ratio)
        ratios.append(ratio)
    return None


def is_near(ratio: float, factor: float, epsilon: float) -> bool:
    return math.isclose(ratio, factor, rel_tol=0.02 if epsilon < 1e-4 else 0.1)
