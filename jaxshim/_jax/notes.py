"""Notes: equations with no results, which only point at values.

    note[subject=Point sizes=(1, 1)] w loss

says that a function was linearized at `w` and gave `loss`. When JAX evaluates the jaxpr again, under vmap or jvp
too, the note is bound on the new values, so it cannot go stale. It is dead code, and never reaches the compiler.
For the same reason it can be lost, so whoever reads notes needs a safe answer for a missing one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from jaxshim._jax.jaxprs import Value, is_array, type_of
from jaxshim._jax.marks import Mark
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma, jax

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn, Primitive

Item = TypeVar("Item")


class Exact(Mark):
    """The subject of a note that no longer holds once a transformation has changed its values."""


def note(subject: Mark, *groups: Sequence[Value | None]) -> None:
    values = list(itertools.chain(*groups))
    kept = tuple(n for n, x in enumerate(values) if x is not None and _is_plain(x))
    note_p().bind(*[values[n] for n in kept], subject=subject, sizes=tuple(map(len, groups)), kept=kept)


def groups_of(eqn: JaxprEqn, operands: Sequence[Item]) -> list[list[Item | None]]:
    """A note's operands, or their values, as they were grouped. None stands for one that is lost."""
    found = dict(zip(eqn.params["kept"], operands))
    positions = iter(range(sum(eqn.params["sizes"])))
    return [[found.get(n) for n in itertools.islice(positions, size)] for size in eqn.params["sizes"]]


def _is_plain(value: Value) -> bool:
    if not isinstance(value, jx.Tracer) and not jx.valid_jaxtype(value):
        return False
    return is_array(aval := type_of(value)) and aval.dtype != jax.dtypes.float0


@functools.cache
def note_p() -> Primitive:
    class Note(jx.Primitive):  # type: ignore[misc, name-defined]
        multiple_results = True

        def bind(self, *operands: Value, subject: Mark, sizes: Sequence[int], kept: Sequence[int]) -> list[Value]:
            """It goes past every transformation, so that none of them needs a rule for it."""
            recording = Recording()
            if not recording.is_direct:
                if isinstance(subject, Exact):
                    return []
                found = {n: x for n, x in zip(kept, map(recording.lowered, operands)) if x is not None}
                kept, operands = tuple(found), tuple(found.values())
            recording.append(self, operands, {"subject": subject, "sizes": sizes, "kept": kept})
            return []

    def nothing(*_: Any, **__: Any) -> list[Value]:
        return []

    primitive = Note("note")
    primitive.def_abstract_eval(nothing)
    jx.register_lowering(primitive, nothing)
    jx.transposes[primitive] = lambda _, *operands, **__: [None] * len(operands)
    if not has_vma():
        jx.check_rules[primitive] = nothing
        jx.rewrite_rules[primitive] = lambda _mesh, _reps, *operands, **params: (
            primitive.bind(*operands, **params),
            [],
        )
    OWN.add(primitive)
    return primitive
