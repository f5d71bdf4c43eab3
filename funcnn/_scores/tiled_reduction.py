"""`TiledReduction`: a function of one tile of rows and columns, summed over all tiles.

The derivative of such a sum is the sum of the function's derivative, and likewise its transpose.
So JAX transforms the function, and the result is a `TiledReduction` again.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn._scores.axis_names import COLUMN, OUT, ROW, ArraysByName, vmap_over_axes
from funcnn._scores.derivatives import bind_other_arguments
from funcnn._tiling import (
    Axes,
    Operation,
    OutputSpec,
    Sizes,
    get_accumulation_dtype,
    loop,
    remove_axes,
)

# A tile width above this is a multiple of it, so that top-k can use aligned blocks of columns.
COLUMN_ALIGNMENT = 32


class TileRequirements(NamedTuple):
    """What a reduction needs of its tiles. Its derivatives need the same, and get the same tiles.

    A matmul of another shape could round a score differently, which changes the exponential of a
    large score entirely.

    Attributes:
        temporaries_per_score: The temporary elements that a tile holds for each score.
        temporaries_per_row: Likewise for each row.
        temporaries_per_column: Likewise for each column.
        aspect_ratio: The preferred number of columns for each row.
        can_tile_columns: If false, each tile has all the columns.
        band_column_count: Under a sparse mask, an estimate of the unmasked columns in one row.
    """

    temporaries_per_score: float
    temporaries_per_row: int = 0
    temporaries_per_column: int = 0
    aspect_ratio: float = 1
    can_tile_columns: bool = True
    band_column_count: int | None = None


class TileInfo(NamedTuple):
    """What the loop passes to a tile function, beside the slices of the operands."""

    sizes: Sizes  # of each axis within the tile
    columns: loop.AxisSlice
    has_all_columns: bool  # whether this is the only tile of its rows
    is_unmasked: bool = False  # if true, the masks need not be evaluated


@dataclasses.dataclass(eq=False)
class ScanSpec:
    """Makes a reduction scan each row block's tiles in order. It then has no derivative.

    Attributes:
        carry_specs: The carry of one batch element. The tile function takes the carry as its last
            argument, and returns the next one. After a tile that has all the columns, only
            `finalize` reads that result, so it may have other keys.
        finalize: Computes the outputs, in order, from the last carry.
    """

    carry_specs: Mapping[str, OutputSpec]
    finalize: Callable[[ArraysByName], list[Array]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledReduction(Operation[OutputSpec]):
    """The operation of the `funcnn_scores` primitive.

    Attributes:
        tile_fn: Maps a `TileInfo` and a slice of each operand to a partial result for each output.
            The arrays have their axes in the order of `order_tile_axes`.
        get_tile_mask: Maps a `TileInfo` and one batch element's slices to its `TileMask`, so that
            the loop can skip masked tiles.
        mask_operand_count: `get_tile_mask` reads only this many operands, which stay first in
            every derivative.
        batch_axes: The axes that enumerate the batch elements.
        requirements: What determines the tile sizes.
        scan: If it is set, the tiles along the columns are scanned and not summed.
        is_surrogate: Whether only the derivatives of the outputs are used, and not their values.
    """

    tile_fn: Callable
    get_tile_mask: Callable
    mask_operand_count: int
    batch_axes: Axes
    requirements: TileRequirements
    scan: ScanSpec | None
    is_surrogate: bool

    def get_parallel_axes(self) -> Axes:
        """Return the batch axes and the rows. `OUT` comes last, since heads share their keys."""
        return tuple(sorted((*self.batch_axes, ROW), key=lambda axis: axis == OUT))

    def add_batch_axis(self, name: str, dimensions: Sequence[int | None]) -> Self:
        """Add the axis to the operands, and map the tile function over it."""
        batched = super().add_batch_axis(name, dimensions)
        carry_axes = [(name,)] if self.scan else []
        argument_axes = [*batched.operand_axes, *carry_axes]

        def batched_tile_fn(info: TileInfo, *arguments: Any) -> Any:
            return vmap_over_axes(partial(self.tile_fn, info), (name,), argument_axes)(*arguments)

        return batched.replace(tile_fn=batched_tile_fn, batch_axes=(name, *self.batch_axes))

    def derive_jvp(self, primal_indices: Sequence[int]) -> Self:
        """Return the outputs' tangents. Those of the operands at `primal_indices` are appended."""
        operand_count = len(self.operand_axes)

        def jvp_tile_fn(info: TileInfo, *tiles: Array) -> list[Array]:
            primals = tiles[:operand_count]
            function = bind_other_arguments(partial(self.tile_fn, info), primals, primal_indices)
            free_primals = _upcast([primals[index] for index in primal_indices])
            return jax.jvp(function, free_primals, _upcast(tiles[operand_count:]))[1]

        tangent_axes = tuple(self.operand_axes[index] for index in primal_indices)
        operand_axes = self.operand_axes + tangent_axes
        return self.replace(tile_fn=jvp_tile_fn, operand_axes=operand_axes, is_surrogate=False)

    def derive_value_and_grad(self, indices: Sequence[int], dtypes: Sequence[np.dtype]) -> Self:
        """Return the only output, and the unrounded gradients of its sum.

        Args:
            indices: The operands to differentiate.
            dtypes: The dtype of every operand.
        """

        def value_and_grad_tile_fn(info: TileInfo, *tiles: Array) -> list[Array]:
            function = bind_other_arguments(partial(self.tile_fn, info), tiles, indices)
            (value,), vjp_fn = jax.vjp(function, *_upcast([tiles[index] for index in indices]))
            return [value, *vjp_fn([jnp.ones_like(value)])]

        gradients = [
            OutputSpec(self.operand_axes[index], get_accumulation_dtype(dtypes[index]))
            for index in indices
        ]
        outputs = (*self.outputs, *gradients)
        return self.replace(tile_fn=value_and_grad_tile_fn, outputs=outputs, is_surrogate=False)

    def derive_transpose(self, linear_types: Mapping[int, Any]) -> Self:
        """Return the gradients, by transposing the tile function."""
        transpose = super().derive_transpose(linear_types)
        linear_indices = list(linear_types)
        known_indices = self.get_complement_indices(linear_types)

        def transposed_tile_fn(info: TileInfo, *tiles: Array) -> list[Array]:
            known_tiles = dict(zip(known_indices, tiles, strict=False))
            cotangents = tiles[len(known_indices) :]
            arguments = [known_tiles.get(index) for index in range(len(self.operand_axes))]
            function = bind_other_arguments(partial(self.tile_fn, info), arguments, linear_indices)
            example_primals = [
                self.make_initial_tile(output, info.sizes, tiles[0]) for output in transpose.outputs
            ]
            return list(jax.linear_transpose(function, *example_primals)(_upcast(cotangents)))

        return transpose.replace(tile_fn=transposed_tile_fn)

    def select_outputs(self, indices: Sequence[int]) -> Self:
        """Return the reduction with only these outputs. A scan keeps its entire carry."""

        def select_results(function: Callable, *arguments: Any) -> list[Array]:
            results = function(*arguments)
            return [results[index] for index in indices]

        selected = super().select_outputs(indices)
        if self.scan:
            finalize = partial(select_results, self.scan.finalize)
            return selected.replace(scan=ScanSpec(self.scan.carry_specs, finalize))
        return selected.replace(tile_fn=partial(select_results, self.tile_fn))

    def make_initial_tile(self, output: OutputSpec, sizes: Sizes, template: Array) -> Array:
        """Return one tile of `output.init_value`, which varies like `template` in a `shard_map`."""
        shape = [sizes[axis] for axis in order_tile_axes(output.axes, self.batch_axes)]
        dtype = get_accumulation_dtype(output.dtype)
        return jnp.full_like(template, np.array(output.init_value), dtype, shape)


def order_tile_axes(axes: Axes, batch_axes: Axes) -> Axes:
    """Return `axes` in a tile function's order: batch axes, rows, columns, and all others."""
    first_axes = (*batch_axes, ROW, COLUMN)
    return (*(axis for axis in first_axes if axis in axes), *remove_axes(axes, first_axes))


def _upcast(tiles: Sequence[Array]) -> list[Array]:
    """Upcast half precision, so that a gradient is rounded once and not in each tile."""
    return [tile.astype(get_accumulation_dtype(tile.dtype)) for tile in tiles]
