"""Every mode that steers jaxshim.

A mode passes a value between two wrappers, through code of JAX's that lies between them and would pass on no
argument. Anything that must outlast the call is a mark or a note instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxshim._jax.calls import Call
    from jaxshim._jax.jaxprs import Axes
    from jaxshim._jax.recording import EagerFrame
    from jaxshim._rules.backward import Forward
    from jaxshim._rules.bodies import Body
    from jaxshim.uneven._watching import Watch

Value = TypeVar("Value")

CALLED: ContextVar[Call | None] = ContextVar("called", default=None)
"""A call that has checked its arguments, until it is bound."""
BODY: ContextVar[Body | None] = ContextVar("body", default=None)
"""The innermost body whose Python is running."""
EAGER_FRAME: ContextVar[EagerFrame | None] = ContextVar("eager_frame", default=None)
"""Where the equations of an eager body are kept."""
WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)
"""Set while `uneven` traces a body for one set of tile shapes."""

IN_REPLICA: ContextVar[bool] = ContextVar("in_replica", default=False)
"""Whether the audit is tracing a body otherwise than the program does."""

RETYPING: ContextVar[bool] = ContextVar("retyping", default=False)
"""Whether a jaxpr is being evaluated on wider types than it was traced with."""
AS_WRITTEN: ContextVar[bool] = ContextVar("as_written", default=False)
"""Whether those types stand for a pvary that the program lacks. The gradients in the jaxpr then follow them."""

FORWARD: ContextVar[Forward | None] = ContextVar("forward", default=None)
"""What is being learnt of a call with a backward rule, while JAX differentiates it."""
IN_RULE: ContextVar[bool] = ContextVar("in_rule", default=False)
"""Whether a backward rule is running. Its mark is out of sight while the rule traces an inner jaxpr."""
OWN_AXES: ContextVar[Axes] = ContextVar("own_axes", default=frozenset())
"""Along these, the cotangents of the running backward pass vary though their primals do not."""
BRANCH_RULES: ContextVar[Mapping[int, Forward]] = ContextVar("branch_rules", default={})  # noqa: B039
"""While `check_rep` rewrites a varying branch: the types that each custom_vjp in it had, by its rule's identity."""

DECLARED_SHAPES: ContextVar[tuple[bool, ...]] = ContextVar("declared_shapes", default=())
"""Whether each out_shape that Pallas has read declares its axes, until its kernel is bound."""
SAVING_RESIDUALS: ContextVar[tuple[Mesh | None, Axes]] = ContextVar("saving_residuals", default=(None, frozenset()))
"""While the residuals of a shard_map get their specs: its mesh, and the axes that its operands are split along."""
RESIDUAL_ZEROS: ContextVar[Sequence[Any]] = ContextVar("residual_zeros")
"""For each operand of the shard_map that is being transposed: a zero if it is a residual, else None."""


class setting(Generic[Value]):
    """Set a mode until the block ends."""

    __slots__ = ("_mode", "_value", "_token")

    def __init__(self, mode: ContextVar[Value], value: Value) -> None:
        self._mode, self._value = mode, value

    def __enter__(self) -> None:
        self._token = self._mode.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._mode.reset(self._token)
