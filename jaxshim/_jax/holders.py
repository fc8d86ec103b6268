"""The one table of primitives that hold jaxprs: which operands each jaxpr takes, and which results it gives.

    c d = scan[num_consts=1 num_carry=1 jaxpr={ lambda w h x. ... in h2 y }] a b xs

is a SCAN with one held jaxpr, whose operands are (0, 1, 2) and whose results are (0, 1). Its carry is
operand 1, which comes back as result 0. A primitive that is not in the table is opaque to every analysis.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.jaxprs import Params, Value, at, opened, operation_in
from jaxshim._jax.names import jx
from jaxshim._jax.operations import expansion
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jax, lax

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn, Primitive, Var

Function = Callable[..., Sequence[Value]]


class Kind(enum.Enum):
    CALL = "means what its jaxpr does"
    CHECKPOINT = "a call that a gradient runs again"
    CUSTOM = "a call with rules or settings of its own"
    COND = "operand 0 picks one of the jaxprs"
    SCAN = "a loop of fixed length"
    WHILE = "holds its step, and then its test"
    STATE = "each operand becomes a ref, and what is left in that is its result"
    SOLVE = "the solver takes the right-hand side, and gives the unknown"
    SCOPED = "the jaxpr also gets new refs"
    MAP = "an inner shard_map"


class Held(NamedTuple):
    jaxpr: Jaxpr
    parameter: str
    """Empty if the jaxpr is none of the equation's parameters."""
    inputs: Sequence[Var]
    operands: Sequence[int]
    """For each input, the position of the operand that it takes."""
    results: Sequence[int]
    """For each output, the position of the result that it gives."""


class Holder(NamedTuple):
    kind: Kind
    held: Sequence[Held]
    carry: range = range(0)
    """The positions of the operands that come back as the first results."""

    @property
    def is_loop(self) -> bool:
        return self.kind is Kind.SCAN or self.kind is Kind.WHILE

    def with_jaxprs(self, params: Params, jaxprs: Sequence[Jaxpr]) -> Params:
        if self.kind is Kind.COND:
            return {**params, "branches": tuple(jaxprs)}
        return {**params, **{held.parameter: jaxpr for held, jaxpr in zip(self.held, jaxprs)}}


def _whole(jaxpr: Jaxpr, parameter: str, start: int = 0) -> Held:
    body = opened(jaxpr)
    return Held(jaxpr, parameter, body.invars, range(start, start + len(body.invars)), range(len(body.outvars)))


def _call(kind: Kind, *parameters: str) -> Callable[[Params], Holder | None]:
    def decode(params: Params) -> Holder | None:
        for name in parameters:
            if name in params:
                return Holder(kind, [_whole(params[name], name)])
        return None  # As it is bound, it has a Python function in place of the jaxpr.

    return decode


def _cond(params: Params) -> Holder:
    return Holder(Kind.COND, [_whole(branch, "branches", start=1) for branch in params["branches"]])


def _scan(params: Params) -> Holder:
    if "ft_in" in params:  # from JAX 0.11
        constants, carries = map(len, params["ft_in"].unpack()[:2])
    else:
        constants, carries = params["num_consts"], params["num_carry"]
    return Holder(Kind.SCAN, [_whole(params["jaxpr"], "jaxpr")], range(constants, constants + carries))


def _while(params: Params) -> Holder:
    step = _whole(params["body_jaxpr"], "body_jaxpr", start=params["cond_nconsts"])
    start = params["cond_nconsts"] + params["body_nconsts"]
    carry = range(start, start + len(step.results))
    test = _whole(params["cond_jaxpr"], "cond_jaxpr")._replace(
        operands=[*range(params["cond_nconsts"]), *carry], results=()
    )
    return Holder(Kind.WHILE, [step, test], carry)


def _run_state(params: Params) -> Holder | None:
    if not all(params.get("is_initialized", ())):
        return None
    held = _whole(params["jaxpr"], "jaxpr")
    return Holder(Kind.STATE, [held], range(len(held.operands)))


def _run_scoped(params: Params) -> Holder:
    """Its operands are the jaxpr's constants, which newer releases may list among the inputs."""
    held = _whole(jaxpr := params["jaxpr"], "jaxpr")
    inputs = [*jaxpr.constvars, *jaxpr.invars][: -len(params.get("ref_transforms", jaxpr.invars)) or None]
    return Holder(Kind.SCOPED, [held._replace(inputs=inputs, operands=range(len(inputs)))])


def _solve(params: Params) -> Holder:
    lengths, solver = params["const_lengths"], _whole(params["jaxprs"].solve, "")
    start = lengths.matvec + lengths.vecmat
    unknown = range(sum(lengths), sum(lengths) + len(solver.operands) - lengths.solve)
    return Holder(Kind.SOLVE, [solver._replace(operands=[*range(start, start + lengths.solve), *unknown])], unknown)


def _linear_call(params: Params) -> Holder:
    """Before JAX 0.6, the constants of the transpose stand among the operands."""
    held, own, others = (
        _whole(params["callee"], "callee"),
        params["num_callee_consts"],
        params.get("num_transpose_consts", 0),
    )
    return Holder(Kind.CUSTOM, [held._replace(operands=[n + others * (n >= own) for n in held.operands])])


def _operation(params: Params) -> Holder | None:
    operation = operation_in(params)
    if type(operation) is jx.RematTraced:
        return Holder(Kind.CHECKPOINT, [_whole(operation.params["jaxpr"], "")])
    jaxpr = expansion(operation)
    return None if jaxpr is None else Holder(Kind.CUSTOM, [_whole(jaxpr, "")])


_DECODERS: dict[str, Callable[[Params], Holder | None]] = {
    "jit": _call(Kind.CALL, "jaxpr"),
    "call": _call(Kind.CALL, "call_jaxpr"),
    "closed_call": _call(Kind.CALL, "call_jaxpr"),
    "eval_jaxpr": _call(Kind.CALL, "call_jaxpr", "jaxpr"),
    "checkpoint": _call(Kind.CHECKPOINT, "jaxpr"),
    "custom_jvp_call": _call(Kind.CUSTOM, "call_jaxpr"),
    "custom_vjp_call": _call(Kind.CUSTOM, "call_jaxpr"),
    "custom_vjp_call_jaxpr": _call(Kind.CUSTOM, "fun_jaxpr"),
    "custom_vmap_call": _call(Kind.CUSTOM, "call"),
    "custom_transpose_call": _call(Kind.CUSTOM, "call_jaxpr"),
    "custom_partitioning": _call(Kind.CUSTOM, "call"),
    "custom_dce": _call(Kind.CUSTOM, "fun_jaxpr"),
    "remat_opt": _call(Kind.CUSTOM, "fwd_jaxpr"),
    "composite": _call(Kind.CUSTOM, "jaxpr", "call_jaxpr"),
    "compute_on": _call(Kind.CUSTOM, "jaxpr", "call_jaxpr"),
    "cudnn_fusion": _call(Kind.CUSTOM, "jaxpr", "call_jaxpr"),
    "fused": _call(Kind.CUSTOM, "jaxpr", "call_jaxpr"),
    "program_order": _call(Kind.CUSTOM, "call_jaxpr"),
    "xla_metadata_call": _call(Kind.CUSTOM, "jaxpr", "call_jaxpr"),
    "linear_call": _linear_call,
    "call_hi_primitive": _operation,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_state": _run_state,
    "run_scoped": _run_scoped,
    "custom_linear_solve": _solve,
    "shard_map": _call(Kind.MAP, "jaxpr"),
}


@functools.lru_cache(maxsize=4096)
def decoder(primitive: Primitive) -> Callable[[Params], Holder | None] | None:
    return _DECODERS.get(name_of(primitive))


def decode(primitive: Primitive, params: Params) -> Holder | None:
    read = decoder(primitive)
    return read(params) if read else None


def holder_of(eqn: JaxprEqn) -> Holder | None:
    read = decoder(eqn.primitive)
    return read(eqn.params) if read else None


def decoded(name: str, params: Params) -> Holder:
    """For a rule that knows its primitive."""
    holder = _DECODERS[name](params)
    assert holder is not None
    return holder


def can_take_functions(eqn: JaxprEqn) -> bool:
    """Whether `with_functions` can bind it again."""
    holder = holder_of(eqn)
    kinds = (Kind.CALL, Kind.CHECKPOINT, Kind.COND, Kind.SCAN, Kind.WHILE)
    return holder is not None and holder.kind in kinds and not eqn.params.get("branches_platforms")


def settings_of(eqn: JaxprEqn) -> Params:
    """Those of a hijax operation stand in the operation."""
    return getattr(operation_in(eqn.params), "params", eqn.params)


def with_functions(eqn: JaxprEqn, functions: Sequence[Function], operands: Sequence[Value]) -> Sequence[Value]:
    """Bind a holder again with a function for each jaxpr. These may close over values, and change shapes."""
    holder, params = holder_of(eqn), settings_of(eqn)
    assert holder is not None
    start, stop = holder.carry.start, holder.carry.stop

    def run(number: int, carry: Sequence[Value], sliced: Sequence[Value] = ()) -> list[Value]:
        values = [*operands[:start], *carry, *sliced]
        return list(functions[number](*[values[n] for n in holder.held[number].operands]))

    def step(carry: list[Value], sliced: list[Value]) -> tuple[list[Value], list[Value]]:
        results = run(0, carry, sliced)
        return results[: len(carry)], results[len(carry) :]

    with at(eqn):
        if holder.kind is Kind.COND:
            return lax.switch(operands[0], [lambda *args, f=f: list(f(*args)) for f in functions], *operands[1:])
        if holder.kind is Kind.SCAN:
            options = {name: params[name] for name in ("length", "reverse", "unroll")}
            carry, stacked = lax.scan(step, list(operands[start:stop]), list(operands[stop:]), **options)
            return [*carry, *stacked]
        if holder.kind is Kind.WHILE:
            return lax.while_loop(lambda carry: run(1, carry)[0], lambda carry: run(0, carry), list(operands[start:]))
        if holder.kind is Kind.CHECKPOINT:
            options = {"policy": params["policy"], "prevent_cse": params.get("prevent_cse", True) is not False}
            return jax.checkpoint(functions[0], **options)(*operands)
        return functions[0](*operands)
