"""Lowering a `TiledReduction`: a loop over blocks of rows, and in each a loop over the columns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from funcnn._scores.axis_names import COLUMN, OUT, vmap_over_axes
from funcnn._scores.masks import UNBOUNDED, TileMask
from funcnn._scores.tile_sizes import choose_tile_sizes
from funcnn._scores.tiled_reduction import ScanSpec, TiledReduction, TileInfo, order_tile_axes
from funcnn._tiling import (
    PLAIN_DOTS_TARGET,
    LoweringTarget,
    NamedArray,
    OutputSpec,
    count_elements,
    loop,
    remove_axes,
)


def run_reduction(
    reduction: TiledReduction, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    """Compute the outputs of `reduction` with ordinary JAX operations."""
    sizes = reduction.get_sizes(operands)
    # Under `plain_dots`, JAX differentiates these operations, so a surrogate needs them too.
    if reduction.is_surrogate and target is not PLAIN_DOTS_TARGET:
        return loop.make_accumulators(reduction.outputs, (), sizes)
    tile_sizes = choose_tile_sizes(reduction, sizes, target)
    tile_width = tile_sizes.pop(COLUMN, None)

    def accumulate_row_block(slices: loop.TileSlices, accumulators: list[Array]) -> list[Array]:
        if count_elements((*reduction.get_parallel_axes(), COLUMN), sizes) == 0:
            return accumulators
        row_block = _Tile(reduction, operands, slices)
        if reduction.scan:
            return _scan_row_block(row_block, tile_width, reduction.scan, accumulators)
        return _sum_row_block(row_block, tile_width, accumulators)

    return loop.compute_in_tiles(accumulate_row_block, reduction.outputs, tile_sizes, sizes)


@dataclasses.dataclass
class _Tile:
    """The rows, columns and batch elements at `slices`. A row block has no slice of the columns."""

    reduction: TiledReduction
    operands: Sequence[Array]
    slices: loop.TileSlices

    @property
    def info(self) -> TileInfo:
        sizes = loop.get_tile_sizes(self.reduction.get_sizes(self.operands), self.slices)
        columns = self.slices.get(COLUMN, loop.AxisSlice(0, sizes[COLUMN]))
        return TileInfo(sizes, columns, has_all_columns=COLUMN not in self.slices)

    def call_tile_fn(self, *carry: Any) -> Any:
        """Call the reduction's tile function, without its masks if every pair is unmasked."""

        def call(is_unmasked: bool) -> Any:
            info = self.info._replace(is_unmasked=is_unmasked)
            return self.reduction.tile_fn(info, *self._read_operands(), *carry)

        is_unmasked = self.call_mask_method(TileMask.is_unmasked) if COLUMN in self.slices else None
        if is_unmasked is None:
            return call(is_unmasked=False)
        return lax.cond(is_unmasked.all(), lambda: call(True), lambda: call(False))

    def call_mask_method[Result](self, method: Callable[[TileMask], Result]) -> Result:
        """Call a method of `TileMask`. The result has an axis for each batch axis."""
        reduction = self.reduction

        def call_on_batch_element(*tiles: Array) -> Result:
            return method(reduction.get_tile_mask(self.info, tiles))

        call_on_batch = vmap_over_axes(
            call_on_batch_element, reduction.batch_axes, reduction.operand_axes
        )
        return call_on_batch(*self._read_operands())

    def _read_operands(self) -> list[Array]:
        tiles = []
        for operand, axes in zip(self.operands, self.reduction.operand_axes, strict=True):
            tile = NamedArray(loop.read_tile(operand, axes, self.slices), axes)
            tiles.append(tile.align_axes(order_tile_axes(axes, self.reduction.batch_axes)))
        return tiles

    def make_initial_value(self, output: OutputSpec) -> Array:
        return self.reduction.make_initial_tile(output, self.info.sizes, self.operands[0])

    def write(self, output: OutputSpec, accumulator: Array, partial_result: Array) -> Array:
        tile_axes = order_tile_axes(output.axes, self.reduction.batch_axes)
        aligned = NamedArray(partial_result, tile_axes).align_axes(output.axes)
        return loop.write_tile(output, accumulator, aligned, self.slices)


def _sum_row_block(
    row_block: _Tile, tile_width: int | None, accumulators: list[Array]
) -> list[Array]:
    """Add the partial results of a row block's tiles to the accumulators.

    An output with a column axis is written after each tile. Any other is first combined over the
    row block, in a carry of its own.
    """
    outputs = row_block.reduction.outputs

    def add_tile(tile: _Tile, carries: list[Array]) -> list[Array]:
        return [
            tile.write(output, carry, result)
            if COLUMN in output.axes
            else output.combine_fn(carry, result)
            for output, carry, result in zip(outputs, carries, tile.call_tile_fn(), strict=True)
        ]

    carries = [
        accumulator if COLUMN in output.axes else row_block.make_initial_value(output)
        for output, accumulator in zip(outputs, accumulators, strict=True)
    ]
    carries = _loop_over_columns(row_block, tile_width, add_tile, carries)
    return [
        carry if COLUMN in output.axes else row_block.write(output, accumulator, carry)
        for output, accumulator, carry in zip(outputs, accumulators, carries, strict=True)
    ]


def _scan_row_block(
    row_block: _Tile, tile_width: int | None, scan: ScanSpec, accumulators: list[Array]
) -> list[Array]:
    """Scan a row block's tiles in order, and write the finalized carry to the accumulators."""
    reduction = row_block.reduction
    carry = {}
    for name, spec in scan.carry_specs.items():
        axes = reduction.batch_axes + remove_axes(spec.axes, [OUT])
        carry[name] = row_block.make_initial_value(spec.replace(axes=axes))
    carry = _loop_over_columns(row_block, tile_width, _Tile.call_tile_fn, carry)
    results = scan.finalize(carry)
    return list(map(row_block.write, reduction.outputs, accumulators, results, strict=True))


def _loop_over_columns[Carry](
    row_block: _Tile, tile_width: int | None, update: Callable[[_Tile, Carry], Carry], carry: Carry
) -> Carry:
    """Update `carry` with each tile of `row_block` that has an unmasked pair."""
    if tile_width is None:
        return update(row_block, carry)
    tiles = _ColumnTiles(row_block, tile_width)

    def run_iteration(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        column_start, carry = state
        next_start = tiles.skip_masked_tiles(column_start + tile_width)
        return next_start, update(tiles.get_tile(column_start), carry)

    initial_state = (tiles.skip_masked_tiles(tiles.first_column), carry)
    return lax.while_loop(
        lambda state: state[0] <= tiles.last_column, run_iteration, initial_state
    )[1]


class _ColumnTiles:
    """Finds the tiles of one row block that have an unmasked pair. They may start at any column."""

    def __init__(self, row_block: _Tile, tile_width: int) -> None:
        self.row_block = row_block
        self.tile_width = tile_width
        self.column_count = row_block.info.sizes[COLUMN]
        bounds = row_block.call_mask_method(TileMask.get_column_bounds)
        self.first_column = bounds.first.min().clip(0) if bounds else jnp.int32(0)
        self.last_column: Array | int = self.column_count - 1
        if bounds:
            self.last_column = bounds.last.max().clip(max=self.last_column)
        self.needs_search = (
            row_block.call_mask_method(TileMask.find_first_unmasked_column) is not None
        )
        self.is_aligned = (
            not bounds and not self.needs_search and self.column_count % tile_width == 0
        )

    def get_tile(self, column_start: Array) -> _Tile:
        """Return the tile at `column_start`. The start of the last one is clamped."""
        overlap = (column_start + self.tile_width - self.column_count).clip(0)
        start = column_start - overlap
        columns = loop.AxisSlice(start, self.tile_width, 0 if self.is_aligned else overlap)
        return dataclasses.replace(
            self.row_block, slices={**self.row_block.slices, COLUMN: columns}
        )

    def skip_masked_tiles(self, column_start: Array) -> Array:
        """Return the first unmasked column from `column_start`, or one beyond the last column."""
        if not self.needs_search:
            return column_start
        initial_state = (column_start, column_start <= self.last_column)
        return lax.while_loop(lambda state: state[1], self._search_tile, initial_state)[0]

    def _search_tile(self, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Evaluate the masks on one tile. Return the next column, and whether to continue."""
        column_start, _ = state
        tile = self.get_tile(column_start)
        first_unmasked_columns: Any = tile.call_mask_method(TileMask.find_first_unmasked_column)
        first_unmasked = first_unmasked_columns.min()
        column_end = column_start + self.tile_width
        next_column = jnp.minimum(first_unmasked, column_end)
        return next_column, (first_unmasked == UNBOUNDED) & (column_end <= self.last_column)
