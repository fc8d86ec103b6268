"""Refuse what depends on how the rows are cut into tiles, and find the weights that make a pmean independent of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from jaxshim._jax.jaxprs import Axes, equations, in_order, is_variable, opened, union
from jaxshim._jax.lines import current_line, line_of
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import has_vma, lax, np
from jaxshim._rules import primitives
from jaxshim._rules.explaining import Spot
from jaxshim._rules.flow import BackwardFlow, Flow, Frame, Reach, rebuilt
from jaxshim._rules.linearity import OFFSET
from jaxshim._rules.variance import Variance
from jaxshim.uneven._layout import Layout, Rows, Shape, Table
from jaxshim.uneven._matching import Matches, resolved, spots_of
from jaxshim.uneven._terms import OWN, SHARED, SPREAD, Terms
from jaxshim.uneven._tiling import axes_by_dimension
from jaxshim.uneven._tracing import Variants
from jaxshim.uneven._watching import Site

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn

_REDUCING = primitives.COLLECTIVES - {"ppermute"} | {"weigh"}
_USED, _WEIGHED = 1, 2


def weights_of(variants: Variants, layout: Layout) -> list[dict[Site, Table]]:
    """For each variant, the weights of the pmeans that take a mean over the rows."""
    tiles = [_variance(layout, each.jaxpr) for each in variants.traced]
    sites = [[eqn.params["site"] for eqn, _ in spots_of(each.top, ["weigh"])] for each in tiles]
    counts: list[list[Table]] = [[] for _ in sites[0]]
    for rows in layout.rows:
        if any(_collectives(tile, rows.axes) for tile in tiles):
            for tables, is_mean in zip(counts, _Proof(variants, layout, rows, tiles).means()):
                tables += [rows.lengths] * is_mean
    weights: list[dict[Site, Table]] = [{} for _ in tiles]
    for n, tables in enumerate(counts):
        # A jitted helper has one site for all its calls.
        if any(
            site is sites[0][n] and list(map(id, other)) != list(map(id, tables))
            for site, other in zip(sites[0], counts)
        ):
            _refuse(list(spots_of(tiles[0].top, ["weigh"]))[n][0])
        if tables:
            count = functools.reduce(np.multiply, tables)
            mean = count.mean(layout.positions(in_order(sites[0][n].axes, layout.sizes)), keepdims=True)
            for own, found in zip(sites, weights):
                found[own[n]] = count / np.where(mean, mean, 1)
    return weights


def _variance(layout: Layout, jaxpr: Jaxpr) -> Variance:
    dimensions = [axes_by_dimension(layout.mesh, spec, aval.ndim) for spec, aval in zip(layout.specs, jaxpr.in_avals)]
    return Variance(jaxpr, [union(map(frozenset, each)) for each in dimensions], layout.sizes, is_typed=has_vma())


def _collectives(variance: Variance, axes: Axes) -> list[tuple[JaxprEqn, list[Spot]]]:
    along = lambda eqn: eqn.params["site"].axes & axes if "site" in eqn.params else primitives.exchange_axes(eqn, axes)
    return [each for each in spots_of(variance.top, _REDUCING) if along(each[0])]


class _Proof:
    """For one set of rows. Tiles that differ in other ways too each get a model of their own."""

    def __init__(self, variants: Variants, layout: Layout, rows: Rows, tiles: Sequence[Variance]) -> None:
        self._variants, self._layout, self._rows, self._tiles = variants, layout, rows, tiles
        sizes = {
            size
            for eqn in equations(variants.traced[0].jaxpr)
            for atom in (*eqn.invars, *eqn.outvars)
            for size in getattr(atom.aval, "shape", ())
        }
        sizes |= {size for shape in layout.variants[0] for size in shape}
        is_prime = lambda n: all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
        self._length = next(
            n for n in itertools.count(max(rows.total, 10) + 1) if is_prime(n) and all(s % n for s in sizes if s)
        )

    def means(self) -> list[bool]:
        """Whether each weigh takes a mean over these rows."""
        models: dict[tuple[Shape, ...], list[int]] = {}
        for variant, shapes in enumerate(self._layout.variants):
            models.setdefault(self._rows.resized(shapes, self._length), []).append(variant)
        # Where another dimension is empty there is nothing to count.
        full = {
            shapes: each for shapes, each in models.items() if each[0] == 0 or not any(0 in shape for shape in shapes)
        }
        first, *others = (self._prove(shapes, variants) for shapes, variants in full.items())
        for n, (eqn, _) in enumerate(spots_of(self._tiles[0].top, ["weigh"])):
            if any(each[n : n + 1] != [first[n]] for each in others):
                _refuse(eqn)
        return first

    def _prove(self, shapes: tuple[Shape, ...], variants: Sequence[int]) -> list[bool]:
        axes, tile = self._rows.axes, self._tiles[variants[0]]
        try:
            model = _variance(self._layout, self._variants.like(variants[0], shapes))
        except (TypeError, ValueError, IndexError, AssertionError):  # The body counts on these very lengths.
            return self._without_a_model(tile)
        own, matches, empty = _collectives(model, axes), Matches(self._length), []
        for variant in variants:
            theirs, length = (
                _collectives(self._tiles[variant], axes),
                self._rows.length_in(self._layout.variants[variant]),
            )
            if [(eqn.primitive, len(spots)) for eqn, spots in theirs] != [
                (eqn.primitive, len(spots)) for eqn, spots in own
            ]:
                raise ValueError(
                    f"Every device must reach the same collectives, but those of the call at {current_line()} depend "
                    "on the number of rows."
                )
            pairs = [pair for (_, a), (_, b) in zip(own, theirs) for pair in zip(a, b)]
            if length:
                matches.add(length, pairs)
            else:
                empty.append(variant)
        terms = Terms(model, self._length, axes, matches)
        for eqn in terms.unproven:
            _refuse(eqn)
        if any(terms.top.read(atom) & SPREAD for atom in terms.top.outputs):
            _refuse(next(eqn for eqn, _ in own if name_of(eqn.primitive) not in (*primitives.REDUCTIONS, "weigh")))
        for variant in empty:
            self._check_empty(own, terms, self._tiles[variant])
        return [terms.is_mean.get(eqn.params["site"], False) for eqn, _ in spots_of(model.top, ["weigh"])]

    def _check_empty(self, own: Sequence[tuple[JaxprEqn, list[Spot]]], terms: Terms, tile: Variance) -> None:
        """JAX has ways of its own with empty arrays, so such a tile need not match. It must add zero to each sum."""
        zeros = _Zeros(self._rows.axes).run_over(tile.top, [OFFSET] * len(tile.top.inputs))
        for (eqn, spots), (_, theirs) in zip(own, _collectives(tile, self._rows.axes)):
            for spot, other in (
                zip(spots, theirs) if name_of(eqn.primitive) in (*primitives.SUMS, "reduce_scatter") else ()
            ):
                maker = (source := resolved(spot)).frame.definitions.get(id(source.atom), (None, 0))[0]
                is_weighed = maker is not None and terms.is_mean.get(maker.params.get("site"), False)
                has_other_terms = _read(terms.top, spot) & (SHARED | OWN)
                if not is_weighed and not has_other_terms and _read(zeros, other):
                    _refuse(eqn)

    def _without_a_model(self, tile: Variance) -> list[bool]:
        has_rows = [any(each) for each in self._rows.is_split]
        reached = Reach(seeds=lambda _, eqn: name_of(eqn.primitive) == "select_n").run_over(tile.top, has_rows)
        for eqn, spots in _collectives(tile, self._rows.axes):
            if any(_read(reached, spot) for spot in spots):
                _refuse(eqn)
        return [False for _ in spots_of(tile.top, ["weigh"])]


def _read(top: Frame, spot: Spot) -> int:
    """What a later analysis found at the same call site."""
    for _, eqn, number in spot.callers:
        top = top.inner[id(eqn)][1][number]
    return top.read(spot.atom)


class _Zeros(Flow):
    """An empty array has no entry that is not zero, and neither has a sum over one."""

    def __init__(self, axes: Axes) -> None:
        """Along `axes`, other devices may have rows."""
        super().__init__()
        self._axes = axes

    def decided(self, predicate: int) -> int:
        return 0

    def constant(self, atom: Atom) -> int:
        return OFFSET if is_variable(atom) or np.any(atom.val) else 0

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        name, is_empty = name_of(eqn.primitive), lambda atom: 0 in getattr(atom.aval, "shape", ())
        if is_empty(result):
            return 0
        operands = [0 if is_empty(atom) else fact for atom, fact in zip(eqn.invars, operands)]
        if name == "select_n":
            return max(operands[1:])
        if name in primitives.FACTORS:
            return OFFSET * all(operands[n] for n in primitives.FACTORS[name])
        if name == "scatter-add":
            return operands[0] | operands[2]
        is_local = name not in primitives.COLLECTIVES or not primitives.exchange_axes(eqn, self._axes)
        return max(operands) if operands and primitives.is_linear_in(name, ()) and is_local else OFFSET


def without_empty_means(layout: Layout, jaxpr: Jaxpr, weights: dict[Site, Table]) -> Jaxpr:
    """An empty tile's mean has no weight, but its 0 / 0 would still put NaN in a gradient. So it is not divided."""

    class Weighed(BackwardFlow):
        def leaf(self, frame: Frame, eqn: JaxprEqn, results: int, position: int) -> int:
            return results | _WEIGHED * (eqn.params.get("site") in weights)

    top = _variance(layout, jaxpr).top
    zeros = _Zeros(layout.uneven_axes).run_over(top, [OFFSET] * len(top.inputs))

    def change(frame: Frame, eqn: JaxprEqn) -> list[JaxprEqn] | None:
        if (
            name_of(eqn.primitive) != "div"
            or frame.base.read(eqn.invars[1])
            or not frame.read(eqn.outvars[0]) & _WEIGHED
        ):
            return None
        if eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape:
            return None
        return [eqn.replace(primitive=lax.copy_p, invars=eqn.invars[:1], params={})]

    return rebuilt(Weighed().run(zeros, [_USED] * len(opened(jaxpr).outvars)), change)


def _refuse(eqn: JaxprEqn) -> NoReturn:
    name = {"weigh": "pmean", "psum_invariant": "psum or pmean", "psum": "psum or pmean"}.get(
        name_of(eqn.primitive), eqn.primitive
    )
    raise ValueError(
        f"What the {name} at {line_of(eqn.source_info)} takes may depend on how the rows are cut into tiles, so a "
        "short batch would not give what a full one does. Reduce a plain sum over the rows, and do the rest "
        "afterwards: a mean is psum(v.sum(), axis) / psum(len(v), axis)."
    )
