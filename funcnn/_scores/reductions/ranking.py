"""The order of each row's scores: its top k columns, and the rank of its label."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn import _validation
from funcnn._scores.axis_names import (
    COLUMN,
    OUT,
    PAIR_AXES,
    ROW,
    ArraysByName,
    BatchedArray,
    list_arrays,
    rename_axes,
)
from funcnn._scores.derivatives import define_surrogate_jvp, straight_through
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import TileMask
from funcnn._scores.primitive import reduce_tiles
from funcnn._scores.reductions import gather
from funcnn._scores.reductions.gather import UNTILED_COLUMN, UNTILED_ROW
from funcnn._scores.tiled_reduction import COLUMN_ALIGNMENT, ScanSpec
from funcnn._tiling import OutputSpec, is_static

TOP_K = "top k"
BLOCK = "column in block"

TYPICAL_TILE_WIDTH = 2**15
MIN_BLOCK_SIZE = 8
# With at most this many columns for each result, one selection from entire rows is faster than
# merging each tile into the running top k.
MAX_UNTILED_COLUMNS_PER_RESULT = 256


@functools.partial(jax.jit, static_argnames="k")
def compute_top_k(expression: ScoreExpression, k: int) -> tuple[Array, Array]:
    """Return each row's `k` highest scores and their columns, each `(*, n, k, out)`."""

    def search_differentiably(expression: ScoreExpression) -> tuple[Array, Array]:
        values, columns = _search_top_k(lax.stop_gradient(expression), k)
        rows = BatchedArray(jnp.arange(expression.row_count), (ROW,))
        column_table = BatchedArray(columns, (ROW, COLUMN, OUT))
        gathered = gather.gather_scores_ignoring_masks(expression, rows, column_table)
        return straight_through(values, gathered), columns

    search = functools.partial(_search_top_k, k=k)
    return define_surrogate_jvp(search, search_differentiably)(expression)


def _search_top_k(expression: ScoreExpression, k: int) -> tuple[Array, Array]:
    """Scan for the `k` blocks of columns with the highest maxima, and then select within them.

    Those blocks contain the top `k` scores, and a maximum is much faster than a selection.
    """
    column_count = expression.column_count
    block_size = _choose_block_size(column_count, k)

    def merge_tile(
        tile_mask: TileMask, expression: ScoreExpression, carry: ArraysByName
    ) -> ArraysByName:
        scores = expression.compute_scores(tile_mask, preserves_ties=True)
        if tile_mask.has_all_columns and block_size == 1:  # few columns, or a large k: no merge
            maxima, starts = lax.top_k(_canonicalize_floats(scores), k)
            return {"maxima": maxima, "starts": starts, "blocks": maxima[..., None]}
        padding = [(0, 0), (0, -scores.shape[1] % block_size)]
        padded = jnp.pad(scores, padding, constant_values=-jnp.inf)
        blocks = padded.reshape(padded.shape[0], padded.shape[1] // block_size, block_size)
        return _merge_blocks(carry, blocks, tile_mask.columns[0, 0])

    values = OutputSpec((ROW, TOP_K, OUT), expression.score_dtype, init_value=-math.inf)
    columns = OutputSpec((ROW, TOP_K, OUT), jnp.dtype("int32"), init_value=-1)
    blocks = values.replace(axes=(ROW, TOP_K, BLOCK))
    is_k_large = is_static(column_count) and k * MAX_UNTILED_COLUMNS_PER_RESULT >= column_count
    requirements = expression.get_tile_requirements(
        # On a GPU, a selection sorts both the values and their indices.
        temporaries_per_score=1 + bool(expression.masks) + 3 / block_size,
        temporaries_per_row=k * (block_size + 2),
        aspect_ratio=16,
        can_tile_columns=not (is_k_large and block_size == 1),
    )
    results = reduce_tiles(
        merge_tile,
        expression.masks,
        (expression,),
        {"values": values, "columns": columns},
        requirements,
        scan=ScanSpec({"maxima": values, "starts": columns, "blocks": blocks}, _select_in_blocks),
        extra_sizes={TOP_K: k, BLOCK: block_size},
    )
    return results["values"], results["columns"]


def _choose_block_size(column_count: int, k: int) -> int:
    """Balance the selection among a tile's blocks against that within the top `k` blocks."""
    if not is_static(column_count):
        return 1
    balanced_size = math.sqrt(min(column_count, TYPICAL_TILE_WIDTH) / k)
    if balanced_size < MIN_BLOCK_SIZE:
        return 1
    return min(2 ** round(math.log2(balanced_size)), COLUMN_ALIGNMENT)


def _merge_blocks(carry: ArraysByName, new_blocks: Array, first_column: Array) -> ArraysByName:
    """Return the maxima, the first columns and the scores of the top blocks, carried or new."""
    _, k, block_size = carry["blocks"].shape
    new_maxima = _canonicalize_floats(new_blocks.max(2))
    # Blocks that cannot win would slow `top_k` down. Of equal values, it takes the first.
    new_maxima = jnp.where(new_maxima <= carry["maxima"][:, -1:], -jnp.inf, new_maxima)
    maxima, indices = lax.top_k(jnp.concatenate([carry["maxima"], new_maxima], 1), k)
    is_carried = indices < k
    carried_indices = indices.clip(max=k - 1)
    new_indices = (indices - k).clip(0)
    carried_starts = _take(carry["starts"], carried_indices, 1)
    starts = jnp.where(is_carried, carried_starts, first_column + new_indices * block_size)
    carried_blocks = _take(carry["blocks"], carried_indices[..., None], 1)
    blocks = jnp.where(
        is_carried[..., None], carried_blocks, _take(new_blocks, new_indices[..., None], 1)
    )
    return {"maxima": maxima, "starts": starts, "blocks": blocks}


def _select_in_blocks(carry: ArraysByName) -> list[Array]:
    """Return the top scores within the top blocks, and their columns."""
    values = carry["maxima"]
    columns = carry["starts"]
    *row_shape, k, block_size = carry["blocks"].shape
    if block_size > 1:
        block_order = jnp.argsort(columns, -1)
        sorted_blocks = _take(carry["blocks"], block_order[..., None], -2)
        candidates = sorted_blocks.reshape(*row_shape, k * block_size)
        # The maxima are `k` scores themselves, so no score below the lowest of them can win.
        is_too_low = candidates < values.min(-1, keepdims=True)
        candidates = jnp.where(is_too_low, -jnp.inf, _canonicalize_floats(candidates))
        values, indices = lax.top_k(candidates, k)
        sorted_starts = _take(columns, block_order, -1)
        columns = _take(sorted_starts, indices // block_size, -1) + indices % block_size
    return [values, jnp.where(values > -jnp.inf, columns, -1)]


def _canonicalize_floats(scores: Array) -> Array:
    """Give all zeros one bit pattern, and likewise all NaNs, since `top_k` distinguishes them."""
    return jnp.where(scores == 0, 0, jnp.where(jnp.isnan(scores), jnp.nan, scores))


def _take(array: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(
        array, indices, axis, "promise_in_bounds", wrap_negative_indices=False
    )


@jax.jit
def compute_rank(expression: ScoreExpression, labels: Array) -> Array:
    """Return the rank of each row's label among the unmasked scores, with ties averaged."""
    column_count = expression.column_count
    labels, is_valid = _validation.sanitize_indices(labels, column_count)
    expression = lax.stop_gradient(expression).unmask_labels(labels[..., None])

    def count_higher_scores(
        tile_mask: TileMask, expression: ScoreExpression, labels: BatchedArray
    ) -> ArraysByName:
        """Count the scores above the label's. The label counts as 1, and any other tie as 0.5."""
        scores, label_scores = _compute_scores_with_labels(
            tile_mask, expression, labels, column_count
        )
        counts = jnp.where(scores < label_scores, 0, jnp.where(scores > label_scores, 1, 0.5))
        counts = jnp.where(tile_mask.columns == labels.array[:, None], 1, counts)
        counts = jnp.where(jnp.isnan(scores) | jnp.isnan(label_scores), jnp.nan, counts)
        return {"rank": jnp.where(tile_mask.evaluate(), counts, 0).sum(1, expression.score_dtype)}

    # A label may be in any column, so every tile gets all the columns of each array.
    untiled_expression = rename_axes(expression.replace(masks=()), {COLUMN: UNTILED_COLUMN})
    mod_arrays = list_arrays(expression.score_mods)
    matrix_count = sum(array.get_varying_pair_axes() == PAIR_AXES for array in mod_arrays)
    results = reduce_tiles(
        count_higher_scores,
        expression.masks,
        (untiled_expression, BatchedArray(labels, (ROW,))),
        {"rank": expression.make_row_output()},
        expression.get_tile_requirements(
            temporaries_per_score=3,
            temporaries_per_row=matrix_count * column_count,
            aspect_ratio=32,
        ),
        extra_sizes={COLUMN: column_count},
    )
    return _validation.fill_invalid_with_nan(results["rank"], is_valid[..., None])


def _compute_scores_with_labels(
    tile_mask: TileMask, expression: ScoreExpression, labels: BatchedArray, column_count: int
) -> tuple[Array, Array]:
    """Return a tile's scores and those of its labels, from one matmul so that ties are exact."""
    row_count = tile_mask.rows.size
    tile_width = tile_mask.columns.size
    if tile_width == column_count:
        expression = rename_axes(expression, {UNTILED_COLUMN: COLUMN})
        label_indices = labels.array
    else:
        columns = jnp.concatenate([tile_mask.columns[0], labels.array])
        expression = gather.take_untiled(expression, {UNTILED_COLUMN: columns})
        label_indices = tile_width + jnp.arange(row_count)
    if row_count == 1:  # XLA would repeat a matvec for each use, and round each one differently
        expression = rename_axes(expression, {ROW: UNTILED_ROW})
        expression = gather.take_untiled(expression, {UNTILED_ROW: jnp.zeros(2, int)})
    scores = expression.compute_scores(None, preserves_ties=True)[:row_count]
    return scores[:, :tile_width], _take(scores, label_indices[:, None], 1)
