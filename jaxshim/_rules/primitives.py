"""What is known about a primitive, for both checks.

The tables list what is safe, by JAX's own names, and `tests/test_census.py` checks them against the numbers.
A primitive that they leave out is opaque: it is not linear, and may differ wherever its type allows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, equations, is_ref, jaxprs_in_params, operation_in, union
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN_EFFECTS, name_of, unwrapped

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn, Primitive


def _table(names: str) -> frozenset[str]:
    return frozenset(names.split())


ADDITIVE = _table("""
    add add_any sub neg real imag conj complex convert_element_type copy name stop_gradient stage
    broadcast_in_dim reshape squeeze transpose rev slice dynamic_slice dynamic_update_slice concatenate pad
    split stack unstack tile select_n gather scatter scatter-add scatter-sub
    reduce_sum cumsum reduce_window_sum fft sharding_constraint reshard mesh_cast
""")
"""Linear in all their float operands together."""
FACTORS = {
    **dict.fromkeys(["mul", "dot_general", "conv_general_dilated"], (0, 1)),
    **dict.fromkeys(["div", "select_and_gather_add", "select_and_scatter_add"], (0,)),
    "triangular_solve": (1,),
}
"""Linear in any one of these operands, with the others held fixed."""
NONLINEAR = _table("""
    abs sign floor ceil round is_finite nextafter max min clamp rem pow integer_pow square sqrt rsqrt cbrt
    exp exp2 expm1 log log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    log2 one_minus_square
    erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac bessel_i0e bessel_i1e regularized_incomplete_beta
    eq ne lt le gt ge eq_to le_to lt_to and or xor not clz population_count
    shift_left shift_right_arithmetic shift_right_logical bitcast_convert_type reduce_precision
    iota argmax argmin sort top_k cummax cummin cumprod cumlogsumexp
    reduce reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor
    reduce_window reduce_window_max reduce_window_min scatter-max scatter-min scatter-mul
    cholesky lu lu_pivots_to_permutation qr geqrf householder_product eigh svd
    random_seed random_bits random_split random_fold_in random_wrap random_unwrap random_gamma threefry2x32
    rng_bit_generator platform_index
""")
ARITHMETIC = ADDITIVE | FACTORS.keys() | NONLINEAR
"""Pure functions of their operands: devices that hold the same operands get the same results."""

PASSING = _table("device_put optimization_barrier shard_alike")
"""Each result is its own operand."""
CASTS = _table("pvary pvary_later pinvariant agreed preduced reduced_vary_cast vary_unreduced_cast")
"""They change only the type."""
REF_WRITES = _table("swap addupdate")
REF_OPERATIONS = REF_WRITES | _table("new_ref freeze get")
PLAIN_HOLDERS = _table("jit closed_call eval_jaxpr checkpoint custom_jvp_call cond scan")
"""They only run their jaxprs, a bounded number of times, and have no backward rule of the user's."""

SUMS = _table("psum psum_invariant")
REDUCTIONS = SUMS | _table("pmax pmin")
LINEAR_COLLECTIVES = SUMS | _table("""
    reduce_scatter all_gather all_gather_invariant all_gather_reduced all_to_all ppermute pbroadcast
    unreduced_psum unreduced_reduce_scatter
""")
COLLECTIVES = REDUCTIONS | LINEAR_COLLECTIVES | _table("ragged_all_to_all pgather")
"""Every device along their axes must reach them, unless they have groups."""

SELF_TYPED_COLLECTIVES = _table("""
    axis_index psend precv pxor pmax_scatter pmin_scatter pbroadcast_dynamic unreduced_pmax unreduced_pmin
    all_gather_start all_gather_reduced_start all_to_all_start ppermute_start psum_invariant_start reduce_scatter_start
    all_gather_done all_to_all_done ppermute_done psum_done reduce_scatter_done
""")
"""JAX's rules for their types hold. But for `axis_index`, the analyses know no more of them."""

BACKWARD_RULES = _table("""
    custom_vjp_call custom_vjp_call_jaxpr custom_lin linear_call call_hi_primitive call_hi_primitive_linearized
""")
_LINEAR = ADDITIVE | PASSING | CASTS | REF_OPERATIONS | LINEAR_COLLECTIVES | _table("open_gate close_gate weigh")
_SILENT = ARITHMETIC | PASSING | CASTS | REF_OPERATIONS | _table("axis_index")
_CALLS = PLAIN_HOLDERS | _table("custom_vjp_call while note")


class Declaration(NamedTuple):
    """The axes that a primitive acts along, each as a function of its parameters."""

    reduces: Callable[[Params], Axes]
    varies: Callable[[Params], Axes]

    def type(self, common: Axes, params: Params, mesh_axes: Axes) -> tuple[Axes, Axes]:
        """The axes of the operands after their pvary, and those of the results."""
        reduced = self.reduces(params) & mesh_axes
        operands = common | reduced | self.varies(params) & mesh_axes
        return operands, operands - reduced


DECLARED: dict[Primitive, Declaration] = {}


def is_linear_in(name: str, positions: Collection[int]) -> bool:
    """Whether the primitive of this name is linear in these float operands together."""
    if name in FACTORS:
        return len(positions) == 1 and set(positions) <= set(FACTORS[name])
    return name in _LINEAR


@functools.lru_cache(maxsize=4096)
def pairs_operands_with_results(primitive: Primitive) -> bool:
    """Whether each result follows one operand alone."""
    return name_of(primitive) in PASSING | REDUCTIONS | {"pvary"}


def has_backward_rule(eqn: JaxprEqn) -> bool:
    """Whether a rule of the user's, or of a library's, gives its cotangents."""
    name = name_of(eqn.primitive)
    if name == "call_hi_primitive" and type(operation_in(eqn.params)).__module__.startswith("jax."):
        return type(operation_in(eqn.params)) is jx.CustomVJPTraced
    return name in BACKWARD_RULES


def named_axes(primitive: Primitive, params: Params, mesh_axes: Axes) -> Axes:
    """The mesh axes that a primitive's parameters name, at any depth of the jaxprs among them."""
    held = [eqn for jaxpr in jaxprs_in_params(params) for eqn in equations(jaxpr)]
    return _named(primitive, params, mesh_axes) | union(_named(e.primitive, e.params, mesh_axes) for e in held)


def _named(primitive: Primitive, params: Params, mesh_axes: Axes) -> Axes:
    # JAX's other strings are labels, which may match an axis by chance.
    is_jaxs = bool(name_of(primitive))
    values = [params[key] for key in (params.keys() & {"axes", "axis_name"} if is_jaxs else params)]
    names = [name for v in values for name in (v if isinstance(v, (tuple, list, set, frozenset)) else [v])]
    return mesh_axes.intersection(n for n in names if isinstance(n, str) or is_jaxs and not isinstance(n, int))


def exchange_axes(eqn: JaxprEqn, mesh_axes: Axes) -> Axes:
    """The axes along which this very equation may wait for other devices."""
    if name_of(eqn.primitive) in _SILENT:
        return NO_AXES
    if declaration := DECLARED.get(unwrapped(eqn.primitive)):
        return (declaration.reduces(eqn.params) | declaration.varies(eqn.params)) & mesh_axes
    return _named(eqn.primitive, eqn.params, mesh_axes)


def meeting_axes(eqn: JaxprEqn, mesh_axes: Axes) -> Axes:
    """The axes along which every device is known to reach this very equation, if one does."""
    if declaration := DECLARED.get(eqn.primitive):
        return declaration.reduces(eqn.params) & mesh_axes
    is_of_all = name_of(eqn.primitive) in COLLECTIVES and not is_grouped(eqn)
    return _named(eqn.primitive, eqn.params, mesh_axes) if is_of_all else NO_AXES


def is_grouped(eqn: JaxprEqn) -> bool:
    groups = eqn.params.get("axis_index_groups")
    return groups is not None and len(groups) > 1


def is_debugging(effect: object) -> bool:
    return isinstance(effect, (jx.DebugEffect, jx.OrderedDebugEffect))


def is_outward(effect: object) -> bool:
    """Whether it can be seen outside the program, as a callback's can."""
    inner = (jx.NamedAxisEffect, jx.RefEffect, jx.NewRefEffect or ())
    return not isinstance(effect, inner) and effect not in OWN_EFFECTS


def is_lasting(effect: object) -> bool:
    """Whether it is seen outside the program, other than as a debug print."""
    return is_outward(effect) and not is_debugging(effect)


def state_axes(primitive: Primitive, effects: Iterable[object], mesh_axes: Axes) -> Axes:
    """The axes along which results can differ whatever the operands do: a device may have state of its own."""
    axes = mesh_axes if name_of(primitive) == "rng_uniform" else NO_AXES
    for effect in effects:
        if isinstance(effect, jx.NamedAxisEffect):
            axes |= mesh_axes & {effect.name}
        elif is_lasting(effect):
            return mesh_axes
    return axes


def written_refs(eqn: JaxprEqn) -> list[int]:
    """The positions of the refs that it may write to. Unless its effects say which, that is all of them."""
    name = name_of(eqn.primitive)
    if name in REF_OPERATIONS:
        return [0] * (name in REF_WRITES)
    refs = [n for n, atom in enumerate(eqn.invars) if is_ref(atom.aval)]
    effects = [effect for effect in eqn.effects if isinstance(effect, jx.RefEffect)]
    # From JAX 0.10, an effect names its ref by the variable and not by the position.
    targets = [
        getattr(e, "input", None) or getattr(e, "input_index", 0) for e in effects if not isinstance(e, jx.ReadEffect)
    ]
    return [n for n in refs if not effects or any(each == n or each is eqn.invars[n] for each in targets)]


def are_silent(names: Collection[str]) -> bool:
    """Whether none of the primitives with these names can communicate by itself."""
    return all(name in _SILENT or name in _CALLS for name in names)
