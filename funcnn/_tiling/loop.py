"""Looping over tiles, and reading and writing the slice of an array that a tile covers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn._tiling.axes import Axes, Sizes, get_accumulation_dtype
from funcnn._tiling.operation import OutputSpec


class AxisSlice(NamedTuple):
    """The indices of one axis that a tile covers.

    Attributes:
        start: The first index.
        size: The number of indices.
        overlap: How many of the first indices the previous tile also covered. It is an array if
            it can be above 0.
    """

    start: Array | int
    size: int
    overlap: Array | int = 0


type TileSlices = Mapping[str, AxisSlice]  # for each axis that is looped over
type Accumulators = list[Array]  # one for each output
type AccumulateFn = Callable[[TileSlices, Accumulators], Accumulators]


def compute_in_tiles(
    accumulate_tile: AccumulateFn, outputs: Sequence[OutputSpec], tile_sizes: Sizes, sizes: Sizes
) -> list[Array]:
    """Return the outputs, after `accumulate_tile` has added every tile to their accumulators."""
    accumulators = make_accumulators(outputs, tile_sizes, sizes)
    accumulators = for_each_tile(accumulate_tile, tile_sizes, sizes, accumulators)
    return cast_accumulators(outputs, accumulators)


def make_accumulators(
    outputs: Sequence[OutputSpec], looped_axes: Collection[str], sizes: Sizes
) -> Accumulators:
    """Return each output's initial value, in the accumulation dtype if several tiles add to it."""
    accumulators = []
    for output in outputs:
        is_written_once = set(looped_axes) <= set(output.axes)
        dtype = output.dtype if is_written_once else get_accumulation_dtype(output.dtype)
        shape = [sizes[axis] for axis in output.axes]
        accumulators.append(jnp.full(shape, np.array(output.init_value), dtype))
    return accumulators


def cast_accumulators(outputs: Sequence[OutputSpec], accumulators: Accumulators) -> list[Array]:
    """Cast each accumulator to the dtype of its output."""
    return [
        accumulator.astype(output.dtype)
        for output, accumulator in zip(outputs, accumulators, strict=True)
    ]


def for_each_tile(
    accumulate_tile: AccumulateFn, tile_sizes: Sizes, sizes: Sizes, accumulators: Accumulators
) -> Accumulators:
    """Call `accumulate_tile` in a loop for each axis in `tile_sizes`, outermost first."""
    if not tile_sizes:
        return accumulate_tile({}, accumulators)
    inner_tile_sizes = dict(tile_sizes)
    axis = next(iter(tile_sizes))
    tile_size = inner_tile_sizes.pop(axis)
    full_tile_count, remainder = divmod(sizes[axis], tile_size)

    def run_inner_loops(axis_slice: AxisSlice, accumulators: Accumulators) -> Accumulators:
        def accumulate_inner_tile(slices: TileSlices, accumulators: Accumulators) -> Accumulators:
            return accumulate_tile({axis: axis_slice, **slices}, accumulators)

        return for_each_tile(accumulate_inner_tile, inner_tile_sizes, sizes, accumulators)

    def run_iteration(tile_index: Array, accumulators: Accumulators) -> Accumulators:
        return run_inner_loops(AxisSlice(tile_index * tile_size, tile_size), accumulators)

    # The partial tile comes first. After the loop, XLA would copy an output that is then reshaped.
    if remainder:
        partial_slice = AxisSlice(full_tile_count * tile_size, remainder)
        accumulators = run_inner_loops(partial_slice, accumulators)
    return lax.fori_loop(0, full_tile_count, run_iteration, accumulators)


def list_tile_sizes(axis_size: int) -> list[int]:
    """Return candidate tile sizes from `axis_size` down to 1, each about half the previous one.

    A size that divides the axis is preferred, since a partial tile is compiled separately.
    """
    tile_sizes = [axis_size]
    while tile_sizes[-1] > 1:
        min_tile_count = axis_size // (tile_sizes[-1] // 2)
        max_tile_count = min(min_tile_count * 4 // 3, min_tile_count + 64, axis_size)
        tile_counts = range(min_tile_count, max_tile_count + 1)
        tile_count = min(tile_counts, key=lambda count: axis_size % count)
        tile_sizes.append(axis_size // tile_count)
    return tile_sizes


def get_tile_sizes(sizes: Sizes, slices: TileSlices) -> dict[str, int]:
    """Return the size of every axis within the tile at `slices`."""
    return {**sizes, **{axis: slices[axis].size for axis in slices}}


def read_tile(array: Array, axes: Axes, slices: TileSlices) -> Array:
    """Return the slice of `array`, which has these `axes`, that a tile covers."""
    if slices.keys().isdisjoint(axes):
        return array
    shape = [
        slices[axis].size if axis in slices else size
        for axis, size in zip(axes, array.shape, strict=True)
    ]
    start_indices = _get_start_indices(axes, slices)
    return lax.dynamic_slice(array, start_indices, shape, allow_negative_indices=False)


def write_tile(
    output: OutputSpec, accumulator: Array, partial_result: Array, slices: TileSlices
) -> Array:
    """Return `accumulator` with the partial result of the tile at `slices` combined into it."""
    is_shared_by_tiles = any(
        axis not in output.axes or isinstance(slices[axis].overlap, Array) for axis in slices
    )
    if is_shared_by_tiles:
        previous = read_tile(accumulator, output.axes, slices).astype(partial_result.dtype)
        partial_result = output.combine_fn(previous, partial_result)
    if not slices:
        return partial_result
    update = partial_result.astype(accumulator.dtype)
    start_indices = _get_start_indices(output.axes, slices)
    return lax.dynamic_update_slice(
        accumulator, update, start_indices, allow_negative_indices=False
    )


def write_tiles(
    outputs: Sequence[OutputSpec],
    accumulators: Accumulators,
    partial_results: Sequence[Array],
    slices: TileSlices,
) -> Accumulators:
    """Apply `write_tile` to each output."""
    triples = zip(outputs, accumulators, partial_results, strict=True)
    return [write_tile(*triple, slices) for triple in triples]


def _get_start_indices(axes: Axes, slices: TileSlices) -> list[Array]:
    return [jnp.asarray(slices[axis].start if axis in slices else 0, int) for axis in axes]
