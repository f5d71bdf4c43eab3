"""The scores themselves: all of them, or those of listed pairs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import _validation
from funcnn._scores.axis_names import (
    COLUMN,
    OUT,
    PAIR_AXES,
    ROW,
    ArraysByName,
    BatchedArray,
    get_leading_axes,
    is_batched_array,
    rename_axes,
)
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import Mask, TileMask
from funcnn._scores.primitive import reduce_tiles
from funcnn._scores.score_mods import ScoreMod, apply_score_mods
from funcnn._scores.tiled_reduction import TileRequirements
from funcnn._tiling import NamedArray, OutputSpec

# The loop slices only `ROW` and `COLUMN`. Under these names, each tile gets an entire axis.
UNTILED_ROW = "untiled row"
UNTILED_COLUMN = "untiled column"
UNTILED_NAMES = {ROW: UNTILED_ROW, COLUMN: UNTILED_COLUMN}


@jax.jit
def compute_dense(expression: ScoreExpression) -> Array:
    """Return every score, `(*, n, m, out)`."""

    def compute_tile(tile_mask: TileMask, expression: ScoreExpression) -> ArraysByName:
        return {"scores": expression.compute_scores(tile_mask, preserves_ties=True)}

    outputs = {"scores": OutputSpec((ROW, COLUMN, OUT), expression.score_dtype)}
    requirements = expression.get_tile_requirements(
        temporaries_per_score=2, can_tile_columns=False
    )._replace(band_column_count=None)
    return reduce_tiles(compute_tile, expression.masks, (expression,), outputs, requirements)[
        "scores"
    ]


@jax.jit
def gather_scores(expression: ScoreExpression, rows: Array, columns: Array) -> Array:
    """Return the scores, `(*, e, out)`, at indices `(*, e)`. An index out of range gives NaN."""
    is_valid = _are_in_range(expression, rows, columns)
    row_table = BatchedArray(rows[..., None].astype("int32"), PAIR_AXES)
    column_table = BatchedArray(columns[..., None].astype("int32"), PAIR_AXES)
    if expression.masks:  # with an index out of range, a masked pair gives no vector a gradient
        tables = [row_table, column_table]
        is_unmasked = _map_over_table(
            _evaluate_masks, expression.masks, tables, expression, "int32"
        )
        row_table = BatchedArray(jnp.where(is_unmasked[..., 0], row_table.array, -1), PAIR_AXES)
    scores = gather_scores_ignoring_masks(expression, row_table, column_table)
    return _validation.fill_invalid_with_nan(scores[..., 0, :], is_valid[..., None])


def _are_in_range(expression: ScoreExpression, rows: Array, columns: Array) -> Array:
    is_row_valid = _validation.is_in_range(rows, expression.row_count)
    return is_row_valid & _validation.is_in_range(columns, expression.column_count)


def _evaluate_masks(masks: Sequence[Mask], row: Array, column: Array) -> Array:
    return TileMask(masks, row, column).evaluate()


def gather_scores_ignoring_masks(
    expression: ScoreExpression, rows: BatchedArray, columns: BatchedArray
) -> Array:
    """Return the scores of a table of pairs, ignoring the masks. An index out of range gives -inf.

    `rows` and `columns` hold the indices of the pairs. Their axes `ROW` and `COLUMN` are those of
    the table, and so are the result's.
    """
    vectors = rename_axes([expression.queries, expression.keys], UNTILED_NAMES)
    factors = [array.name_all_axes() for array in vectors]
    axes = (*get_leading_axes(expression.queries), ROW, COLUMN, OUT)
    indices = {UNTILED_ROW: rows.name_all_axes(), UNTILED_COLUMN: columns.name_all_axes()}
    dots = expression.contract_factors(factors, axes, expression.compute_dtype, indices=indices)
    if not expression.score_mods and not expression.masks:
        return dots
    row_count = expression.row_count
    column_count = expression.column_count

    def modify_score(mods: Sequence[ScoreMod], row: Array, column: Array, dot: Array) -> Array:
        is_valid = _validation.is_in_range(row, row_count)
        is_valid &= _validation.is_in_range(column, column_count)
        return apply_score_mods(dot, mods, is_valid)

    tables = [rows, columns, BatchedArray(dots, (ROW, COLUMN, OUT))]
    dtype = expression.score_dtype
    return _map_over_table(modify_score, expression.score_mods, tables, expression, dtype)


def _map_over_table(
    function: Callable[..., Array],
    tree: Any,
    tables: list[BatchedArray],
    expression: ScoreExpression,
    dtype: np.dtype | str,
) -> Array:
    """Call `function` on a 1 x 1 tile for each pair in a table.

    Args:
        function: Takes `tree`, sliced to the pair, and the pair's element of each table.
        tree: A pytree of arrays with the axes of the scores.
        tables: The row indices, the column indices, and any further arrays with the table's axes.
        expression: The scores, which determine the tile sizes.
        dtype: The dtype of the result.
    """

    def compute_pair(tree: Any, *elements: Array) -> Array:
        sliced_tree = take_untiled(tree, {UNTILED_ROW: elements[0], UNTILED_COLUMN: elements[1]})
        result = function(sliced_tree, *(element[None, None] for element in elements))
        return result[0, 0].astype(dtype)

    def compute_tile(_: TileMask, tree: Any, tables: list[BatchedArray]) -> ArraysByName:
        elements = jnp.broadcast_arrays(*(table.align_axes(PAIR_AXES) for table in tables))
        return {"result": jax.vmap(jax.vmap(functools.partial(compute_pair, tree)))(*elements)}

    # Each pair gathers what a tile would hold for its row and for its column.
    per_pair, per_row, per_column, *_ = expression.get_tile_requirements(temporaries_per_score=8)
    requirements = TileRequirements(per_pair + per_row + per_column, can_tile_columns=False)
    arguments = (rename_axes(tree, UNTILED_NAMES), tables)
    outputs = {"result": OutputSpec((ROW, COLUMN, OUT), jnp.dtype(dtype))}
    return reduce_tiles(compute_tile, (), arguments, outputs, requirements)["result"]


def take_untiled[Tree](tree: Tree, indices: dict[str, Array]) -> Tree:
    """Index the untiled axes of each array, and rename them to `ROW` and `COLUMN`.

    A scalar index leaves an axis of size 1.
    """

    def take_from_array(leaf: BatchedArray) -> BatchedArray:
        index = tuple(indices.get(axis, slice(None)) for axis in leaf.axes)
        array = leaf.array.at[index].get(mode="clip", wrap_negative_indices=False)
        axes = tuple(axis for axis in leaf.axes if axis not in indices or indices[axis].ndim)
        return BatchedArray(NamedArray(array, axes).align_axes(leaf.axes), leaf.axes)

    tree = jax.tree.map(take_from_array, tree, is_leaf=is_batched_array)
    return rename_axes(tree, {UNTILED_ROW: ROW, UNTILED_COLUMN: COLUMN})
