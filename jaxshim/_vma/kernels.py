"""Along which axes each output of a Pallas kernel can differ, as far as its jaxpr shows.

    kernel(x_ref, w_ref, y_ref, v_ref):   y_ref[...] = x_ref[...] * w_ref[...];   v_ref[...] = 2 * w_ref[...]

With a varying `x` and a replicated `w`, `y` varies and `v` does not. A wrong answer either way gives a wrong
gradient: a share that passes for the whole is never summed, and a whole that passes for a share counts once per device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Axes, Params, equations, jaxprs_in_params, opened
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives
from jaxshim._rules.flow import AxisBits, Flow, Frame, joined

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn

_IN_KERNELS = """
    program_id num_programs multiple_of max_contiguous masked_load masked_swap reciprocal roll repeat bitcast delay
    dma_start dma_wait semaphore_signal semaphore_wait semaphore_read atomic_rmw atomic_cas debug_print debug_callback
    custom_vjp_call while run_scoped run_state axis_index
"""
_LOCAL = primitives.ARITHMETIC.union(
    primitives.REF_OPERATIONS, primitives.CASTS, primitives.PLAIN_HOLDERS, _IN_KERNELS.split()
)
"""They stay on one device, unless an effect says otherwise."""


def output_axes(operands: Sequence[Axes], params: Params) -> list[Axes] | None:
    """None if the kernel may communicate, or its operands cannot be told apart."""
    bits = AxisBits(vma.manual_sizes())
    kernels = list(jaxprs_in_params(params))
    if not all(_is_local(eqn, bits.every) for kernel in kernels for eqn in equations(kernel)):
        return None
    flow, facts, count = _Reads(bits), list(map(bits.fact, operands)), len(params["out_avals"])
    grid, outputs = params.get("grid_mapping"), [0] * count
    for operand, output in dict(params["input_output_aliases"]).items():
        outputs[output] |= facts[operand + (grid.num_dynamic_grid_bounds if grid else 0)]
    if grid:
        steps, facts = joined(facts[: grid.num_dynamic_grid_bounds]), facts[grid.num_dynamic_grid_bounds :]
        indices, inputs = facts[: grid.num_index_operands], facts[grid.num_index_operands :]
        if len(inputs) != grid.num_inputs or len(inputs) + count != len(grid.block_mappings):
            return None
        # Which block a step gets may depend on the index operands.
        maps = [flow.run(each.index_map_jaxpr, [steps] * len(grid.grid) + indices) for each in grid.block_mappings]
        blocks = [steps | joined(map(top.read, top.outputs)) for top in maps]
        facts = [*indices, *(fact | block for fact, block in zip(inputs, blocks))]
        outputs = [fact | block for fact, block in zip(outputs, blocks[len(inputs) :])]
    refs = [*facts, *outputs]
    while True:  # What one step or core leaves in a ref, the next may read.
        before = refs
        for kernel in kernels:
            top = flow.run(kernel, refs := refs + [0] * (len(opened(kernel).invars) - len(refs)))
            refs = list(map(top.read, top.inputs))
        if refs == before:
            return list(map(bits.axes, refs[len(facts) :][:count]))


def _is_local(eqn: JaxprEqn, mesh_axes: Axes) -> bool:
    name = name_of(eqn.primitive)
    if name not in _LOCAL or any(kind in str(eqn.params.get("tree", "")) for kind in ("Peer", "Multicast")):
        return False
    if name == "axis_index" or any(True for _ in jaxprs_in_params(eqn.params)):
        return True
    names_an_axis = lambda effect: isinstance(effect, jx.NamedAxisEffect) and effect.name in mesh_axes
    return not any(names_an_axis(effect) or type(effect).__name__ == "CommsEffect" for effect in eqn.effects)


class _Reads(Flow):
    """A fact has a bit for each axis."""

    def __init__(self, bits: AxisBits) -> None:
        super().__init__()
        self._bits = bits

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        if "sem" in str(getattr(getattr(result.aval, "inner_aval", None), "dtype", "")):  # It holds no data.
            return 0
        return joined(operands) | self._bits.fact([eqn.params.get("axis_name")])
