"""A contraction with selectors: gather what some rows need, contract it, and scatter the results.

A row is one element of the selectors' indices, numbered in row-major order. A table is an operand
or an output with a selected axis, such as the weight under `output=`. Rows that select the same
matrix of a table form groups, so that a group takes one matmul and no row needs its own matrix.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from funcnn._contraction import execute, groups
from funcnn._contraction.spec import ContractionOutput, ContractionSpec
from funcnn._tiling import (
    Axes,
    LoweringTarget,
    count_elements,
    get_accumulation_dtype,
    is_static,
    loop,
    remove_axes,
)

type Accumulators = loop.Accumulators

GROUP_AXIS = "row group"
MEMBER_AXIS = "row in group"
GATHER_BUDGET_DIVISOR = 4  # the gathered arrays may take a quarter of a tile's budget


def run_indexed_contraction(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    """Compute the outputs of a contraction that has selectors."""
    contraction = _IndexedContraction(spec, operands, target)
    accumulators = loop.make_accumulators(spec.outputs, contraction.row_axes, contraction.sizes)
    return loop.cast_accumulators(spec.outputs, contraction.accumulate_all_rows(accumulators))


class _Indexer(NamedTuple):
    """An index for each axis of an array, or `None` to take all of it, and the resulting axes."""

    indices: list[Array | None]
    result_axes: Axes

    def apply(self, array: Array) -> Any:
        """Return `array.at[...]`. An extra indexed axis makes NumPy put the row axes first."""
        return array[None].at[0, *(slice(None) if each is None else each for each in self.indices)]

    def gather(self, array: Array) -> Array:
        return self.apply(array).get(mode="fill", fill_value=0, wrap_negative_indices=False)


class _IndexedContraction:
    def __init__(
        self, spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
    ) -> None:
        self.spec = spec
        self.operands = operands
        self.target = target
        self.sizes = spec.get_sizes(operands)
        self.row_axes = spec.get_parallel_axes()
        self.selected_axes = {selector.axis for selector in spec.selectors}
        self.indexed_axes = self.selected_axes.union(self.row_axes)
        self.array_axes = [*spec.operand_axes, *(output.axes for output in spec.outputs)]

    def accumulate_all_rows(self, accumulators: Accumulators) -> Accumulators:
        """Add the results of every row to the accumulators, one range of rows at a time."""
        row_count = count_elements(self.row_axes, self.sizes)
        if count_elements(self.indexed_axes, self.sizes) == 0:
            return accumulators
        if not all(map(is_static, self.sizes.values())):
            return self._accumulate_rows(jnp.arange(row_count), accumulators)
        per_key, per_row, budget = self._get_gather_sizes()
        if len(self.selected_axes) == 1 and per_key > 2 * per_row:
            accumulate_rows = self._accumulate_in_groups
            max_tile_size = budget  # sorting takes only a few elements for each row
        else:
            accumulate_rows = self._accumulate_rows
            max_tile_size = max(1, budget // (per_key + per_row))
        tile_size = next(size for size in loop.list_tile_sizes(row_count) if size <= max_tile_size)

        def accumulate_tile(slices: loop.TileSlices, accumulators: Accumulators) -> Accumulators:
            rows = slices.get("rows", loop.AxisSlice(0, row_count))
            return accumulate_rows(rows.start + jnp.arange(rows.size), accumulators)

        tile_sizes = {"rows": tile_size} if tile_size < row_count else {}
        return loop.for_each_tile(accumulate_tile, tile_sizes, {"rows": row_count}, accumulators)

    def _is_table(self, axes: Axes) -> bool:
        return not self.selected_axes.isdisjoint(axes)

    def _get_gather_sizes(self) -> groups.GatherSizes:
        per_key = 1
        per_row = 1
        for axes in self.array_axes:
            element_count = count_elements(remove_axes(axes, self.indexed_axes), self.sizes)
            if self._is_table(axes):
                per_key += element_count
            elif self.indexed_axes.intersection(axes):
                per_row += element_count
        tile_budget = self.target.hardware.get_max_element_count(self.spec.dtype)
        return groups.GatherSizes(per_key, per_row, max(1, tile_budget // GATHER_BUDGET_DIVISOR))

    def _accumulate_in_groups(self, rows: Array, accumulators: Accumulators) -> Accumulators:
        """Group consecutive `rows` by the matrices that they select, and loop over the groups."""
        keys, key_count = self._compute_keys(rows)
        schedule = groups.choose_schedule(len(rows), key_count, self._get_gather_sizes())
        group_count = schedule.groups_per_iteration
        row_groups = groups.group_rows(keys, key_count, schedule.group_size)

        def accumulate_groups(iteration: Array | int, accumulators: Accumulators) -> Accumulators:
            offsets = row_groups.get_rows(iteration * group_count + jnp.arange(group_count))
            group_rows = jnp.where(offsets < 0, groups.PADDING, rows[0] + offsets)
            return self._accumulate_rows(group_rows, accumulators)

        if schedule.max_iteration_count == 1:
            return accumulate_groups(0, accumulators)
        iteration_count = (row_groups.group_offsets[-1] + group_count - 1) // group_count
        return lax.fori_loop(0, iteration_count, accumulate_groups, accumulators)

    def _compute_keys(self, rows: Array) -> tuple[Array, int]:
        """Return a key for each row, equal for rows with the same matrices, and the key count."""
        table_axes = sum(filter(self._is_table, self.array_axes), ())
        key_axes = sorted(self.indexed_axes.intersection(table_axes))
        shape = [self.sizes[axis] + 1 for axis in key_axes]
        indices = self._get_indices(rows)
        keys = jnp.ravel_multi_index([indices[axis] for axis in key_axes], shape, mode="clip")
        return keys, math.prod(shape)

    def _get_indices(self, rows: Array) -> dict[str, Array]:
        """Return the index of each row along each indexed axis.

        For padding, and for a row that selects out of range, every index equals the axis's size.
        """
        row_shape = [self.sizes[axis] for axis in self.row_axes]
        indices = dict(zip(self.row_axes, jnp.unravel_index(rows, row_shape), strict=True))
        is_valid = rows >= 0
        for operand_index, axis in self.spec.selectors:
            selector_index = tuple(map(indices.get, self.spec.operand_axes[operand_index]))
            selected = self.operands[operand_index][selector_index]
            indices[axis] = jnp.broadcast_to(selected, rows.shape).astype(int)
            is_valid &= (indices[axis] >= 0) & (indices[axis] < self.sizes[axis])
        return {axis: jnp.where(is_valid, indices[axis], self.sizes[axis]) for axis in indices}

    def _accumulate_rows(self, rows: Array, accumulators: Accumulators) -> Accumulators:
        """Gather, contract and scatter for `rows`, of shape `(rows,)` or `(groups, group_size)`."""
        spec = self.spec
        indices = self._get_indices(rows)
        row_axes = (GROUP_AXIS, MEMBER_AXIS)[: rows.ndim]
        indexers = [self._make_indexer(axes, indices, row_axes) for axes in self.array_axes]
        operand_indexers = indexers[: len(self.operands)]
        output_indexers = indexers[len(self.operands) :]
        other_sizes = [item for item in self.sizes.items() if item[0] not in self.indexed_axes]
        gathered_spec = spec.replace(
            operand_axes=tuple(indexer.result_axes for indexer in operand_indexers),
            outputs=tuple(map(self._get_row_output, spec.outputs, output_indexers, strict=True)),
            primal_spec=None,
            selectors=(),
            extra_sizes=(*other_sizes, *zip(row_axes, rows.shape, strict=True)),
        )
        gathered = list(map(_Indexer.gather, operand_indexers, self.operands, strict=True))
        results = execute.plan_and_run(gathered_spec, gathered, self.target)
        arguments = (spec.outputs, accumulators, results, output_indexers)
        return list(map(self._scatter, *arguments, strict=True))

    def _make_indexer(self, axes: Axes, indices: Mapping[str, Array], row_axes: Axes) -> _Indexer:
        if indices.keys().isdisjoint(axes):
            return _Indexer([], axes)
        if self._is_table(axes) and MEMBER_AXIS in row_axes:  # the rows of a group share it
            indices = {axis: index[:, 0] for axis, index in indices.items()}
            row_axes = (GROUP_AXIS,)
        return _Indexer(list(map(indices.get, axes)), row_axes + remove_axes(axes, indices))

    def _get_row_output(self, output: ContractionOutput, indexer: _Indexer) -> ContractionOutput:
        is_final = self._is_written_once(output)
        dtype = output.dtype if is_final else get_accumulation_dtype(output.dtype)
        return output.replace(axes=indexer.result_axes, dtype=dtype)

    def _scatter(
        self, output: ContractionOutput, accumulator: Array, result: Array, indexer: _Indexer
    ) -> Array:
        destination = indexer.apply(accumulator)
        scatter = destination.set if self._is_written_once(output) else destination.add
        return scatter(result, mode="drop", wrap_negative_indices=False)[0]

    def _is_written_once(self, output: ContractionOutput) -> bool:
        """Return whether each element of `output` gets a value from only one row."""
        return set(self.row_axes) <= set(output.axes)
