"""Rewrite a linear jaxpr so that chosen values vary. Nothing is traced, so no rule of the user's runs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import vma
from jaxshim._jax.identities import pinvariant_p
from jaxshim._jax.jaxprs import (
    Axes,
    Params,
    cached_per_jaxpr,
    in_order,
    is_array,
    is_differentiable,
    is_variable,
    like,
    opened,
    unary_eqn,
)
from jaxshim._jax.marks import marked, marks_on, unmarked
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of, unwrapped
from jaxshim._jax.releases import has_vma, is_at_least
from jaxshim._rules import primitives
from jaxshim._rules.backward import Forward
from jaxshim._rules.flow import Frame

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn
    from jax._src.effects import Effect


def with_wide_values(top: Frame, wide: Iterable[tuple[Frame, Atom]], axes: Axes, order: Sequence[Hashable]) -> Jaxpr:
    """`top` is a frame of `LinearValues`. `order` is that of the mesh's axes."""
    return _Rewriter(_Widening(wide, axes, order), top).jaxpr((False,) * len(top.outputs), top.eqns[-1])


def pvary_eqn(atom: Atom, axes: Axes, order: Sequence[Hashable], beside: JaxprEqn) -> JaxprEqn:
    params = {"axes": in_order(axes - vma.varying(atom.aval), order)}
    is_reduced = has_vma() and axes & vma.reduced_and_unreduced(atom.aval)[0]
    groups = {} if is_at_least("0.8.1") else {"axis_index_groups": None}
    primitive = jx.reduced_vary_cast_p if is_reduced else jx.pvary_p
    return unary_eqn(primitive, {**params, **groups}, atom, jx.gensym()(vma.widened(atom.aval, axes)), beside)


class _Versions:
    """What a jaxpr has become for one choice of wide values, by which outputs are wide. None if it stays."""

    def __init__(self) -> None:
        self.jaxprs: dict[tuple[bool, ...], Jaxpr | None] = {}


@cached_per_jaxpr
def _versions(jaxpr: Jaxpr, *choice: Hashable) -> _Versions:
    return _Versions()


class _Widening:
    def __init__(self, wide: Iterable[tuple[Frame, Atom]], axes: Axes, order: Sequence[Hashable]) -> None:
        self.axes, self.order = axes, tuple(order)
        self.wide: dict[Frame, set[int]] = collections.defaultdict(set)
        for frame, variable in wide:
            self.wide[frame].add(id(variable))
        self._known: dict[Frame, _Versions] = {}

    def inner_jaxpr(self, frame: Frame, wide_outputs: tuple[bool, ...], holder: JaxprEqn) -> Jaxpr:
        """Every call site gets the same object, in later gradients too. Otherwise JAX would compile it each time."""
        known = self._versions_of(frame).jaxprs
        if wide_outputs not in known:
            jaxpr = _Rewriter(self, frame).jaxpr(wide_outputs, unmarked(holder))
            known[wide_outputs] = None if jaxpr is frame.jaxpr else jaxpr
        return known[wide_outputs] or frame.jaxpr

    def _versions_of(self, frame: Frame) -> _Versions:
        if frame not in self._known:
            inner = tuple(self._versions_of(each) for _, frames in frame.inner.values() for each in frames)
            inputs, wide = tuple(map(frame.read, frame.inputs)), frozenset(self.wide[frame])
            self._known[frame] = _versions(
                frame.jaxpr, self.axes, self.order, frame.context.varying, inputs, wide, inner
            )
        return self._known[frame]


class _Rewriter:
    def __init__(self, widening: _Widening, frame: Frame) -> None:
        self._widening, self._frame, self._wide, self._axes = widening, frame, widening.wide[frame], widening.axes
        self._eqns: list[JaxprEqn] = []
        self._renamed: dict[int, Atom] = {}
        self._retyped: dict[int, Atom] = {}
        """A replicated value's one pvary, or a wide value's one pinvariant."""

    def jaxpr(self, wide_outputs: Sequence[bool], holder: JaxprEqn) -> Jaxpr:
        frame, original = self._frame, opened(self._frame.jaxpr)
        inputs = list(map(self._define, original.invars))
        for eqn in frame.eqns:
            if eqn.primitive is jx.pvary_p:
                self._add_pvary(eqn)
            elif self._is_untouched(eqn):
                self._eqns.append(eqn)
            elif self._is_needless_cast(eqn):
                self._renamed[id(eqn.outvars[0])] = self._current(eqn.invars[0])
            else:
                self._add(eqn)
        outputs = [self._read(atom, is_wide, holder) for atom, is_wide in zip(frame.outputs, wide_outputs)]
        if _same(self._eqns, original.eqns) and _same([*inputs, *outputs], [*original.invars, *original.outvars]):
            return frame.jaxpr
        effects = self._effects(original.effects)
        return like(frame.jaxpr, original.replace(invars=inputs, outvars=outputs, eqns=self._eqns, effects=effects))

    def _is_wide(self, atom: Atom) -> bool:
        return id(atom) in self._wide

    def _current(self, atom: Atom) -> Atom:
        return self._renamed.get(id(atom), atom)

    def _is_untouched(self, eqn: JaxprEqn) -> bool:
        if id(eqn) in self._frame.inner or not self._renamed.keys().isdisjoint(map(id, eqn.invars)):
            return False
        return self._wide.isdisjoint(map(id, eqn.invars)) and self._wide.isdisjoint(map(id, eqn.outvars))

    def _is_needless_cast(self, eqn: JaxprEqn) -> bool:
        """A value that varies has shares for a cotangent, as a reduced one does."""
        if name_of(eqn.primitive) not in ("preduced", "reduced_vary_cast") or not self._is_wide(eqn.invars[0]):
            return False
        return set(eqn.params["axes"]) <= vma.varying(self._current(eqn.invars[0]).aval)

    def _add(self, eqn: JaxprEqn) -> None:
        operands = [self._read(atom, is_wide, eqn) for atom, is_wide in zip(eqn.invars, self._wide_operands(eqn))]
        results, params = list(map(self._define, eqn.outvars)), self._params(eqn)
        if _same([*operands, *results], [*eqn.invars, *eqn.outvars]) and params is eqn.params:
            self._eqns.append(eqn)
            return
        if primitives.has_backward_rule(eqn) and not marks_on(eqn, Forward):
            types = [[atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars)]
            eqn = marked(eqn, Forward.of_types(unwrapped(eqn.primitive), *types))
        effects = self._effects(eqn.effects)
        self._eqns.append(eqn.replace(invars=operands, outvars=results, params=params, effects=effects))

    def _wide_operands(self, eqn: JaxprEqn) -> list[bool]:
        if id(eqn) in self._frame.inner:
            holder, (inner, *_) = self._frame.inner[id(eqn)]
            wide = {n for n, v in zip(holder.held[0].operands, inner.inputs) if id(v) in self._widening.wide[inner]}
            return [n in wide for n in range(len(eqn.invars))]
        if primitives.pairs_operands_with_results(eqn.primitive):
            return list(map(self._is_wide, eqn.outvars))
        if any(map(self._is_wide, eqn.outvars)):
            # A backward rule may use a literal residual in a shape, so no pvary may turn that into a tracer.
            has_residuals = name_of(eqn.primitive) == "custom_lin"
            return [not has_residuals or is_variable(atom) or bool(self._frame.read(atom)) for atom in eqn.invars]
        # Inside a varying branch, the device that would hold the whole cotangent of a pinvariant may not be there.
        varies_already = all(self._axes <= vma.varying(result.aval) for result in eqn.outvars)
        takes_wide = varies_already and bool(self._axes & self._frame.context.varying)
        return [takes_wide and self._is_wide(atom) for atom in eqn.invars]

    def _params(self, eqn: JaxprEqn) -> Params:
        if id(eqn) not in self._frame.inner:
            return eqn.params
        holder, inner = self._frame.inner[id(eqn)]
        jaxprs = [self._widening.inner_jaxpr(each, tuple(map(self._is_wide, eqn.outvars)), eqn) for each in inner]
        return eqn.params if _same(jaxprs, [each.jaxpr for each in inner]) else holder.with_jaxprs(eqn.params, jaxprs)

    def _add_pvary(self, eqn: JaxprEqn) -> None:
        own = frozenset(eqn.params["axes"])
        for operand, result in zip(eqn.invars, eqn.outvars):
            axes, atom = own, self._current(operand)
            if not self._axes <= own:  # It is along other axes, and takes these too if only its result is wide.
                atom = self._read(operand, self._is_wide(result) and self._is_wide(operand), eqn)
                axes |= self._axes if self._is_wide(result) and not self._is_wide(operand) else own
            elif (
                self._is_wide(operand) or self._frame.read(operand) and (own == self._axes or self._is_shared(operand))
            ):
                if own == self._axes and len(eqn.outvars) == 1 and self._is_first_pvary(operand, result):
                    self._retyped[id(operand)] = result
                else:
                    axes, atom = own - self._axes, self._read(operand, True, eqn)
            if len(eqn.outvars) == 1 and axes == own and atom is operand and not self._is_wide(result):
                self._eqns.append(eqn)
            else:
                self._renamed[id(result)] = self._pvary(atom, axes, eqn) if axes else atom

    def _is_first_pvary(self, operand: Atom, result: Atom) -> bool:
        """Whether a pvary can stay as it is, and serve the operand's later readers too."""
        is_new = id(operand) not in self._retyped and id(operand) not in self._renamed
        return is_new and not self._is_wide(operand) and not isinstance(result, jx.DropVar)

    def _is_shared(self, atom: Atom) -> bool:
        return self._varying_uses[id(atom)] > 1

    @functools.cached_property
    def _varying_uses(self) -> collections.Counter[int]:
        uses: collections.Counter[int] = collections.Counter()
        for eqn in self._frame.eqns:
            is_sum = eqn.primitive is jx.pvary_p and self._axes <= set(eqn.params["axes"])
            uses.update(id(atom) for atom, flag in zip(eqn.invars, self._wide_operands(eqn)) if flag or is_sum)
        return uses

    def _define(self, variable: Atom) -> Atom:
        if self._is_wide(variable) and has_vma():
            self._renamed[id(variable)] = jx.gensym()(vma.widened(variable.aval, self._axes))
        return self._current(variable)

    def _read(self, atom: Atom, as_wide: bool, reader: JaxprEqn) -> Atom:
        current = self._current(atom)
        if as_wide == self._is_wide(atom) or as_wide and not self._needs_pvary(atom):
            return current
        if id(atom) not in self._retyped:
            if as_wide:
                self._retyped[id(atom)] = self._pvary(current, self._axes, reader)
            else:
                params, result = {"axes": in_order(self._axes, self._widening.order)}, jx.gensym()(atom.aval)
                self._retyped[id(atom)] = self._emit(unary_eqn(pinvariant_p(), params, current, result, reader))
        return self._retyped[id(atom)]

    def _needs_pvary(self, atom: Atom) -> bool:
        """With `check_rep`, a residual needs one only for a second derivative."""
        if has_vma():
            return (bool(self._frame.read(atom)) or is_array(atom.aval)) and not self._axes <= vma.varying(atom.aval)
        return is_variable(atom) and is_differentiable(atom.aval)

    def _pvary(self, atom: Atom, axes: Axes, reader: JaxprEqn) -> Atom:
        return self._emit(pvary_eqn(atom, axes, self._widening.order, reader))

    def _emit(self, eqn: JaxprEqn) -> Atom:
        self._eqns.append(eqn)
        return eqn.outvars[0]

    def _effects(self, effects: Collection[Effect]) -> Collection[Effect]:
        """From JAX 0.10, an effect on a ref names its variable."""
        renamed = {e: self._renamed.get(id(getattr(e, "input", None))) for e in effects}
        return {e.replace(ref) if ref else e for e, ref in renamed.items()} if any(renamed.values()) else effects


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))
