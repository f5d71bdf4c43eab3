"""The contrastive loss, whose softmaxes along the rows and along the columns share each tile.

As for one softmax, a first pass computes each normalizer: the maximum score, and the denominator.
A second pass holds the maxima constant, and supplies the derivatives.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn._scores.axis_names import COLUMN, OUT, PAIR_AXES, ROW, ArraysByName, BatchedArray
from funcnn._scores.derivatives import straight_through
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import PaddingMask, TileMask
from funcnn._scores.primitive import reduce_tiles
from funcnn._scores.reductions.softmax import (
    compute_exponentials,
    gather_label_logits,
    make_safe_denominator,
)
from funcnn._tiling import OutputSpec

MAX_AND_DENOMINATOR = "max and denominator"  # the last axis of a normalizer, of size 2
# For the normalizers of the rows and of the columns, the dimension of a tile that they reduce.
REDUCED_DIMENSIONS = {ROW: 1, COLUMN: 0}


@jax.jit
def compute_contrastive_loss(expression: ScoreExpression, weights: BatchedArray | None) -> Array:
    """Return the mean cross-entropy of the diagonal, along the rows and along the columns."""
    diagonal = jnp.arange(expression.column_count, dtype="int32")[:, None]
    expression = expression.unmask_labels(diagonal)
    if weights is not None:
        is_valid = weights.array != 0
        padding_mask = PaddingMask(
            BatchedArray(is_valid, (ROW,)), BatchedArray(is_valid, (COLUMN,))
        )
        expression = expression.append_mask(padding_mask)
    constants = _compute_normalizers(lax.stop_gradient(expression))
    maxima = {axis: BatchedArray(constants[axis][..., 0], (axis, OUT)) for axis in PAIR_AXES}
    sums = _compute_differentiable_sums(expression, maxima)
    diagonal_logits = straight_through(constants["diagonal"], sums["diagonal"])
    losses = []
    for axis in PAIR_AXES:
        denominator = straight_through(constants[axis][..., 1], sums[axis])
        if weights is not None:
            denominator = make_safe_denominator(denominator)
        losses.append(maxima[axis].array - diagonal_logits + jnp.log(denominator))
    pair_losses = losses[0] + losses[1]
    if weights is None:
        return pair_losses.sum() / jnp.maximum(2 * pair_losses.size, 1)
    pair_weights = weights.array[..., None].astype(pair_losses.dtype) * jnp.ones_like(pair_losses)
    weighted_losses = jnp.where(pair_weights == 0, 0, pair_losses) * pair_weights
    return weighted_losses.sum() / make_safe_denominator(2 * pair_weights.sum())


def _compute_normalizers(expression: ScoreExpression) -> ArraysByName:
    """Return the normalizers under `ROW` and `COLUMN`, and the scores of the "diagonal"."""
    lowest_float = float(jnp.finfo(expression.score_dtype).min)

    def compute_tile(tile_mask: TileMask, expression: ScoreExpression) -> ArraysByName:
        logits = expression.compute_scores(tile_mask)
        results = {"diagonal": gather_label_logits(tile_mask, logits, tile_mask.rows[:, 0])}
        for axis, dimension in REDUCED_DIMENSIONS.items():
            maximum = logits.max(dimension, initial=lowest_float)
            denominator = jnp.exp(logits - jnp.expand_dims(maximum, dimension)).sum(dimension)
            results[axis] = jnp.stack([maximum, denominator], -1)
        return results

    outputs = {"diagonal": expression.make_row_output()}
    for axis in PAIR_AXES:
        outputs[axis] = OutputSpec(
            (axis, OUT, MAX_AND_DENOMINATOR),
            expression.score_dtype,
            init_value=(lowest_float, 0),
            combine_fn=_combine_normalizers,
        )
    return reduce_tiles(
        compute_tile,
        expression.masks,
        (expression,),
        outputs,
        expression.get_tile_requirements(temporaries_per_score=3),
        extra_sizes={MAX_AND_DENOMINATOR: 2},
    )


def _combine_normalizers(first: Array, second: Array) -> Array:
    maximum = jnp.maximum(first[..., 0], second[..., 0])
    first_denominator = first[..., 1] * jnp.exp(first[..., 0] - maximum)
    second_denominator = second[..., 1] * jnp.exp(second[..., 0] - maximum)
    return jnp.stack([maximum, first_denominator + second_denominator], -1)


def _compute_differentiable_sums(
    expression: ScoreExpression, maxima: dict[str, BatchedArray]
) -> ArraysByName:
    """Return the denominators and the diagonal's scores. Only their derivatives are used."""

    def compute_tile(
        tile_mask: TileMask, expression: ScoreExpression, maxima: dict[str, BatchedArray]
    ) -> ArraysByName:
        logits = expression.compute_scores(tile_mask)
        results = {"diagonal": gather_label_logits(tile_mask, logits, tile_mask.rows[:, 0])}
        for axis, dimension in REDUCED_DIMENSIONS.items():
            exponentials = compute_exponentials(logits, maxima[axis].align_axes(PAIR_AXES))
            results[axis] = exponentials.sum(dimension)
        return results

    outputs = {axis: OutputSpec((axis, OUT), expression.score_dtype) for axis in PAIR_AXES}
    outputs["diagonal"] = expression.make_row_output()
    requirements = expression.get_tile_requirements(temporaries_per_score=3)
    arguments = (expression, maxima)
    return reduce_tiles(
        compute_tile, expression.masks, arguments, outputs, requirements, is_surrogate=True
    )
