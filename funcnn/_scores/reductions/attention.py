"""The steps of attention within one tile. `softmax.py` combines them over the tiles."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn._contraction import get_intermediate_dtype
from funcnn._scores.axis_names import (
    COLUMN,
    PAIR_AXES,
    ROW,
    STATIC,
    VALUE,
    ArraysByName,
    BatchedArray,
    pytree_dataclass,
)
from funcnn._scores.derivatives import replace_nonfinite, stop_gradient_unless, straight_through
from funcnn._scores.dropout import Dropout
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import TileMask
from funcnn._tiling import NamedArray, get_accumulation_dtype


@pytree_dataclass
class Attention:
    """The values that a softmax weights, the dropout of its weights, and the result's dtype."""

    values: BatchedArray
    dropout: Dropout | None
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    def compute_scores(self, tile_mask: TileMask, expression: ScoreExpression) -> Array:
        """Return the tile's scores, with NaN where an unmasked pair's value is not finite.

        Under a mask, `sum_values` replaces such a value with 0, which would hide it.
        """
        scores = expression.compute_scores(tile_mask)
        if not tile_mask.masks:
            return scores
        value_sums = self.values.array.sum(1, get_accumulation_dtype(self.dtype))
        is_finite = jnp.isfinite(value_sums)
        return jnp.where(tile_mask.evaluate() & ~is_finite[None], jnp.nan, scores)

    def sum_values(self, tile_mask: TileMask, expression: ScoreExpression, weights: Array) -> Array:
        """Return `weights @ values` after dropout, `(rows, v)`."""
        values = replace_nonfinite(self.values.array) if tile_mask.masks else self.values.array
        if self.dropout is not None:
            weights = self.dropout.apply(weights)
        factors = [NamedArray(weights, PAIR_AXES), NamedArray(values, (COLUMN, VALUE))]
        return expression.contract_factors(factors, (ROW, VALUE), self.dtype)

    def has_rounded_weights(self, expression: ScoreExpression) -> bool:
        """Return whether the matmul of `sum_values` rounds the weights to bfloat16."""
        return get_intermediate_dtype(self.dtype, expression.precision) == jnp.bfloat16

    def attend_in_one_tile(self, tile_mask: TileMask, expression: ScoreExpression) -> ArraysByName:
        """Return the final statistics of rows whose columns are all in this tile."""
        softmax = compute_row_softmax(self.compute_scores(tile_mask, expression), expression)
        return {
            "row_max": softmax.row_max,
            "denominator": softmax.denominator,
            "attention_output": self.sum_values(tile_mask, expression, softmax.weights),
        }

    def compute_surrogate_sums(
        self, tile_mask: TileMask, expression: ScoreExpression, scores: Array, weights: Array
    ) -> ArraysByName:
        """Return the tile's sums for the second pass, in which `weights` is the final softmax.

        The gradient of a score is `w * a - w * b`, for its weight `w`, `a = cotangent · value`
        and `b = cotangent · output`. The second term comes from the "denominator".
        """

        def make_differentiable_weights() -> Array:
            result = _attach_exponential_jvp(lax.stop_gradient(weights), scores)
            # At a weight of 1, `a` and `b` would not cancel exactly.
            return stop_gradient_unless(result, result != 1)

        # Separate calls keep the form above. In `w * (a - b)`, every column subtracts the same
        # `b`, so the rounding errors of a row would share a sign.
        value_weights = make_differentiable_weights()
        weight_sum = make_differentiable_weights().sum(1)
        if tile_mask.has_all_columns and self.has_rounded_weights(expression):
            # The output came from rounded weights that do not sum to 1, so it is too inaccurate
            # for `b`. Normalizing here makes `b` the weighted mean of `a` instead.
            ones = jnp.ones_like(weight_sum)
            value_weights /= straight_through(ones, value_weights.sum(1))[:, None]
            weight_sum = ones
        value_sum = self.sum_values(tile_mask, expression, value_weights)
        return {"denominator": weight_sum, "value_sum": value_sum}


class RowSoftmax(NamedTuple):
    """The softmax of entire rows, and their statistics as `softmax.py` defines them."""

    weights: Array
    row_max: Array
    denominator: Array


def compute_row_softmax(scores: Array, expression: ScoreExpression) -> RowSoftmax:
    """Return the softmax of a tile that has all the columns. It has no derivative.

    XLA fuses it into one kernel on a GPU, and with both matmuls on a CPU. It does so only if each
    reduction feeds a broadcast directly, and the statistics are unused. So the guards for a fully
    masked row are applied before the reductions.
    """
    scores = lax.stop_gradient(scores)
    limits = np.finfo(scores.dtype)

    def clamp_below(array: Array, minimum: np.floating) -> Array:
        return jnp.maximum(array, minimum) if expression.can_mask_pairs else array

    row_max = clamp_below(scores, limits.min).max(1)
    exponentials = jnp.exp(scores - row_max[:, None])
    weights = exponentials / clamp_below(exponentials, limits.tiny).sum(1, keepdims=True)
    return RowSoftmax(weights, row_max, exponentials.sum(1))


@jax.custom_jvp
def _attach_exponential_jvp(weights: Array, scores: Array) -> Array:
    """Return `weights`, with the derivative of `constant * exp(scores)`, which they must equal."""
    return lax.select(True, weights, scores)  # as in `straight_through`


@_attach_exponential_jvp.defjvp
def _compute_exponential_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    weights = _attach_exponential_jvp(*primals)
    _, score_tangents = tangents
    return weights, weights * score_tangents
