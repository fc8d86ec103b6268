"""Which dimension of the model's values holds the rows, and whether an equation keeps the rows apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn

_KNOWN = primitives.ARITHMETIC | primitives.PASSING | primitives.CASTS | primitives.REDUCTIONS
_KNOWN |= primitives.LINEAR_COLLECTIVES
_KNOWN -= {"rng_bit_generator", "reduce", "scatter-sub", "scatter-max", "scatter-min", "scatter-mul"}


class RowDimensions:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def of(self, atom: Atom) -> list[int]:
        shape = getattr(atom.aval, "shape", ())
        found = [n for n, size in enumerate(shape) if size and size % self._rows == 0]
        return found + [n for n in found if shape[n] % self._rows**2 == 0]

    def keeps_rows(self, eqn: JaxprEqn, operands: Sequence[Atom], result: Atom) -> bool:
        """Whether each row of the result stems from that row alone. A result with no rows must read all of them."""
        name, params = name_of(eqn.primitive), eqn.params
        holding = [(atom.aval.shape, dimensions[0]) for atom in operands if (dimensions := self.of(atom))]
        if name not in _KNOWN or not holding:
            return name == "broadcast_in_dim"
        shape, dimension = holding[0]
        if name == "conv_general_dilated":
            spatial = {*params["dimension_numbers"].lhs_spec[2:]}, {*params["dimension_numbers"].rhs_spec[2:]}
            if any(set(self.of(atom)) & each for atom, each in zip(operands, spatial)):
                return False
        if not self.of(result):
            return len({size[n] for size, n in holding}) == 1
        after, place = result.aval.shape, self.of(result)[0]
        if name == "reshape":  # The rows may take in the dimensions that follow them.
            return params.get("dimensions") is None and math.prod(shape[:dimension]) == math.prod(after[:place])
        if any(size[n] != after[place] for size, n in holding):
            return False
        return dimension not in _mixed_dimensions(name, eqn, len(shape))

    def keeps_indexed_rows(self, eqn: JaxprEqn, is_position: Callable[[int], bool]) -> bool:
        """The same for a gather or scatter. `is_position` tells whether a column of the indices counts the rows."""
        operand, indices, numbers = eqn.invars[0], eqn.invars[1], eqn.params["dimension_numbers"]
        is_gather = name_of(eqn.primitive) == "gather"
        picked = eqn.outvars[0] if is_gather else eqn.invars[2]
        if not self.of(operand):
            return bool(self.of(indices) and self.of(picked)) and name_of(eqn.primitive) != "scatter"
        (dimension, *_), indexed = (
            self.of(operand),
            numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims,
        )
        if not self.of(picked) or picked.aval.shape[self.of(picked)[0]] != operand.aval.shape[dimension]:
            return False
        if dimension in indexed:
            return is_position(indexed.index(dimension))
        return dimension in getattr(numbers, "operand_batching_dims", ()) or not self.of(indices)


def _mixed_dimensions(name: str, eqn: JaxprEqn, rank: int) -> Sequence[int]:
    """Those along which an equation moves or combines entries, though it keeps their number."""
    params = eqn.params
    if name.startswith("cum"):
        return [params["axis"]]
    if name in ("sort", "rev"):
        return params.get("dimensions") or [params.get("dimension")]
    if name == "pad":
        return [n for n, widths in enumerate(params["padding_config"]) if any(widths)]
    if name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    if name == "top_k":
        return [params.get("axis", rank - 1)]
    if name == "all_to_all":
        return [params["split_axis"], params["concat_axis"]]
    if "window_dimensions" in params:
        return [n for n, size in enumerate(params["window_dimensions"]) if size != 1 or any(params["padding"][n])]
    if name in ("cholesky", "lu", "qr", "geqrf", "householder_product", "eigh", "svd", "triangular_solve"):
        return [rank - 2, rank - 1]
    return ()
