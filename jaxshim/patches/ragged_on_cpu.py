"""ragged_all_to_all on CPU, where XLA has none. Each device gathers all operands, and picks the rows that are its own.

That sends more than an accelerator would, but it lets a mixture of experts be tested and audited without one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.lowering import lowering_on_cpu
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import has_vma, is_at_least, jax, jnp, lax, np
from jaxshim._probing import expect, mapped

names = Names(ragged_p="lax.parallel:ragged_all_to_all_p")


def received(output: Value, starts: Value, sizes: Value) -> tuple[Value, Value, Value]:
    """For each row of the output: whether a slice covers it, which one, and how far in."""
    depth = jnp.arange(len(output)) - starts[:, None]
    covers = (depth >= 0) & (depth < sizes[:, None])
    which = jnp.argmax(covers, 0)
    return jnp.expand_dims(covers.any(0), range(1, output.ndim)), which, jnp.arange(len(output)) - starts[which]


def exchange(
    operand: Value,
    output: Value,
    input_offsets: Value,
    send_sizes: Value,
    output_offsets: Value,
    _: Value,
    **params: Any,
) -> Value:
    if not operand.size or not output.size:
        return output
    with jx.check_flag(False) if has_vma() else contextlib.nullcontext():
        swap = functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, tiled=True, **params)
        operands = lax.all_gather(operand, **params)
        is_covered, which, depth = received(output, swap(output_offsets), swap(send_sizes))
        sender = which // (len(send_sizes) // len(operands))
        return jnp.where(is_covered, operands[sender, swap(input_offsets)[which] + depth], output)


def transpose(wrapped: Callable[..., Any], cotangent: Value, *operands: Value, **params: Any) -> Any:
    """JAX marks the rows that were overwritten by their starts, and goes wrong where an empty slice shares one."""
    sent, kept, *others = wrapped(cotangent, *operands, **params)
    if kept is not None and not isinstance(kept, jx.Zero) and kept.size:
        starts = lax.all_to_all(operands[4], split_axis=0, concat_axis=0, tiled=True, **params)
        kept = jnp.where(received(cotangent, starts, operands[5])[0], 0, cotangent)
    return [sent, kept, *others]


def edits() -> list[Edit]:
    on_cpu = lowering_on_cpu(names.ragged_p, jx.lower_fun(exchange, multiple_results=False))
    has_wrong_transpose = is_at_least("0.5.3") and not is_at_least("0.12.2")  # Before that it has none.
    return [names, on_cpu, *([wrap_entry(jx.transposes, names.ragged_p, transpose)] if has_wrong_transpose else [])]


def probe() -> None:
    if not is_at_least("0.5.1"):
        raise NotImplementedError("ragged_all_to_all has another signature, or is not there")

    def transposed(x: Value) -> Value:
        ones = jnp.ones(4, "int32")
        return lax.ragged_all_to_all(x, 0 * x, jnp.arange(4), ones, lax.axis_index("i") * ones, ones, axis_name="i")

    rows = np.arange(16, dtype="float32")
    lowered = jax.jit(mapped(transposed, check=False)).lower(rows)
    if "@ragged_all_to_all" in lowered.as_text():  # Trying to compile it can corrupt the heap.
        raise AssertionError("XLA would be given a ragged_all_to_all")
    expect(lowered.compile()(rows), rows.reshape(4, 4).T.ravel())


PATCH = Patch(
    name="ragged-on-cpu",
    summary="lax.ragged_all_to_all on CPU devices, and its gradient where a slice is empty (with the check off too)",
    symptom='"HLO opcode `ragged-all-to-all` is not supported by XLA:CPU ThunkEmitter"',
    requires={"jax": Releases("0.5.1")},
    edits=edits,
    probe=probe,
    fails_with="ragged",
)
