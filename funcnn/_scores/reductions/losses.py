"""The losses of rows with labels: the softmax cross-entropy and the sigmoid cross-entropy."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn import _validation
from funcnn._scores.axis_names import LABEL, PAIR_AXES, ROW, ArraysByName, BatchedArray
from funcnn._scores.derivatives import define_surrogate_jvp, straight_through
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import TileMask, estimate_joint_band_columns, make_multi_hot
from funcnn._scores.reductions import softmax
from funcnn._scores.reductions.softmax import SoftmaxInputs, make_safe_denominator
from funcnn._scores.reductions.sums import sum_tiles
from funcnn._scores.score_mods import ArithmeticMod
from funcnn._tiling import ACCELERATOR, CPU, is_static

Reduction = Literal["mean", "sum", "none"]


class _WeightedRows(NamedTuple):
    """The inputs of a loss, after its `weights` argument has been applied."""

    expression: ScoreExpression  # in which NaN in a row of weight 0 has no effect
    weights: Array  # (*, n)
    nan_if_invalid: Array  # (*, n): NaN if a row with a weight has an invalid label, and else 1


def _apply_weights(
    expression: ScoreExpression, weights: BatchedArray | None, is_valid: Array
) -> _WeightedRows:
    if weights is None:
        row_weights = jnp.ones(is_valid.shape)
    else:
        row_weights = weights.array
        expression = expression.append_score_mod(ArithmeticMod(_mask_ignored_nans, weights))
        expression = expression.replace(has_ignored_rows=True)
    row_weights = row_weights.astype(expression.score_dtype)
    is_valid |= row_weights == 0
    nan_if_invalid = _validation.fill_invalid_with_nan(jnp.ones_like(row_weights), is_valid)
    return _WeightedRows(expression, row_weights, nan_if_invalid)


def _mask_ignored_nans(scores: Array, weights: Array) -> Array:
    """Mask the non-finite scores in rows of weight 0. The weights' gradient needs the others."""
    return jnp.where((weights == 0) & ~jnp.isfinite(scores), -jnp.inf, scores)


def _multiply_by_weights(losses: Array, weights: Array) -> Array:
    """Return the product, in which a weight of 0 ignores even a loss that is not finite."""
    return jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses) * weights


@functools.partial(jax.jit, static_argnames="reduction")
def compute_binary_cross_entropy(
    expression: ScoreExpression,
    labels: BatchedArray,
    weights: BatchedArray | None,
    pos_weight: BatchedArray,
    label_smoothing: BatchedArray | None,
    reduction: Reduction,
) -> Array:
    """Return the sigmoid loss. `labels` is indices, `(*, n, e)`, or booleans, `(*, n, m)`."""
    *batch_shape, row_count, column_count, out_size = expression.shape
    if LABEL in labels.axes:
        indices, is_valid = _validation.sanitize_padded_indices(labels.array, column_count)
        labels = BatchedArray(indices, labels.axes)
        expression = expression.unmask_labels(indices)
    else:
        is_valid = jnp.ones((*batch_shape, row_count), bool)
    pair_counts = jnp.full(
        (*batch_shape, row_count, out_size), column_count, expression.score_dtype
    )
    if expression.masks and reduction == "mean":
        pair_counts = sum_tiles(_count_unmasked, lax.stop_gradient(expression), is_per_row=True)
    rows = _apply_weights(expression, weights, is_valid)
    loss = sum_tiles(
        _sum_sigmoid_losses,
        rows.expression,
        labels,
        BatchedArray(rows.weights, (ROW,)),
        pos_weight,
        label_smoothing,
        is_per_row=reduction == "none",
    )
    if reduction == "none":
        return loss * rows.nan_if_invalid[..., None]
    loss *= rows.nan_if_invalid.prod()
    if reduction == "sum":
        return loss
    return loss / make_safe_denominator((pair_counts * rows.weights[..., None]).sum())


def _count_unmasked(tile_mask: TileMask, expression: ScoreExpression) -> Array:
    return tile_mask.evaluate().sum(1, expression.score_dtype)


def _sum_sigmoid_losses(
    tile_mask: TileMask,
    expression: ScoreExpression,
    labels: BatchedArray,
    weights: BatchedArray,
    pos_weight: BatchedArray,
    label_smoothing: BatchedArray | None,
) -> Array:
    """Return each row's loss in one tile. A masked pair is a negative at -inf, whose loss is 0."""
    logits = expression.compute_scores(tile_mask)
    is_ignored = (weights.align_axes(PAIR_AXES) == 0) & (logits == -jnp.inf)
    if LABEL in labels.axes:
        targets = make_multi_hot(labels.array, tile_mask.columns)
    else:
        targets = labels.align_axes(PAIR_AXES)
    is_positive = targets & tile_mask.evaluate() & ~is_ignored
    positive_weights = pos_weight.align_axes(PAIR_AXES).astype(logits.dtype)
    signed_logits = jnp.where(is_positive, -logits, logits)
    losses = _softplus(signed_logits) * jnp.where(is_positive, positive_weights, 1)
    if label_smoothing is not None:
        opposite_logits = jnp.where(logits == -jnp.inf, -jnp.inf, -signed_logits)
        opposite_losses = _softplus(opposite_logits) * jnp.where(is_positive, 1, positive_weights)
        opposite_mass = jnp.asarray(label_smoothing.array, logits.dtype) / 2
        losses = (1 - opposite_mass) * losses + opposite_mass * opposite_losses
    return _multiply_by_weights(losses.sum(1), weights.array)


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@_softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Compute the derivative, a sigmoid, from the exponential that the value also needs."""
    (x,) = primals
    exponential = jnp.exp(-jnp.abs(x))
    sigmoid = jnp.where(x > 0, 1, exponential) / (1 + exponential)
    slope = straight_through(sigmoid, jax.nn.sigmoid(x))
    return _softplus(x), slope * tangents[0]


@functools.partial(jax.jit, static_argnames="reduction")
def compute_cross_entropy(
    expression: ScoreExpression,
    labels: Array,
    weights: BatchedArray | None,
    label_smoothing: BatchedArray | None,
    reduction: Reduction,
) -> Array:
    """Return the softmax loss. See `Scores.cross_entropy`."""
    *batch_shape, row_count, column_count, out_size = expression.shape
    labels, is_valid = _validation.sanitize_indices(labels, column_count)
    rows = _apply_weights(expression.unmask_labels(labels[..., None]), weights, is_valid)
    inputs = SoftmaxInputs(labels=BatchedArray(labels, (ROW,)), label_smoothing=label_smoothing)
    arguments = (rows.expression, inputs, rows.weights * rows.nan_if_invalid)
    if reduction == "none":
        return _compute_row_losses(*arguments)
    loss = _sum_losses_with_fused_gradient(*arguments)
    if reduction == "sum":
        return loss
    weight_sum = jnp.broadcast_to(rows.weights, (*batch_shape, row_count)).sum() * out_size
    return loss / make_safe_denominator(weight_sum)


def _compute_row_losses(
    expression: ScoreExpression, inputs: SoftmaxInputs, weights: Array
) -> Array:
    statistics = softmax.compute_softmax_statistics(expression, inputs)
    return _compute_weighted_losses(statistics, inputs, weights[..., None])


def _sum_losses(expression: ScoreExpression, inputs: SoftmaxInputs, weights: Array) -> Array:
    return _compute_row_losses(expression, inputs, weights).sum()


def _sum_losses_in_one_pass(
    expression: ScoreExpression, inputs: SoftmaxInputs, weights: Array
) -> Array:
    """Use tiles of entire rows, each of which can compute its loss and its gradients at once."""

    def compute_tile_losses(
        tile_mask: TileMask,
        expression: ScoreExpression,
        inputs: SoftmaxInputs,
        weights: BatchedArray,
    ) -> Array:
        logits = expression.compute_scores(tile_mask)
        row_max = lax.stop_gradient(logits).max(1, initial=jnp.finfo(logits.dtype).min)
        exponentials = jnp.exp(logits - row_max[:, None])
        sums = softmax.compute_tile_sums(tile_mask, expression, inputs, logits, exponentials)
        return _compute_weighted_losses(sums | {"row_max": row_max}, inputs, weights.array)

    return sum_tiles(
        compute_tile_losses,
        expression,
        inputs,
        BatchedArray(weights, (ROW,)),
        is_per_row=False,
        temporaries_per_score=1,
        can_tile_columns=False,
    )


def _sum_losses_for_gradient(
    expression: ScoreExpression, inputs: SoftmaxInputs, weights: Array
) -> Array:
    """Take one pass, of three matmuls and not four, where a tile can have all the columns."""
    column_count = expression.column_count
    arguments = (expression, inputs, weights)
    is_sparse = estimate_joint_band_columns(expression.masks)
    if is_sparse or not is_static(column_count):
        return _sum_losses(*arguments)
    if column_count <= CPU.max_untiled_column_count:
        return _sum_losses_in_one_pass(*arguments)
    if column_count > ACCELERATOR.max_untiled_column_count:
        return _sum_losses(*arguments)
    return lax.platform_dependent(*arguments, cpu=_sum_losses, default=_sum_losses_in_one_pass)


_sum_losses_with_fused_gradient = define_surrogate_jvp(_sum_losses, _sum_losses_for_gradient)


def _compute_weighted_losses(
    statistics: ArraysByName, inputs: SoftmaxInputs, weights: Array
) -> Array:
    row_max = statistics["row_max"]
    log_denominator = jnp.log(make_safe_denominator(statistics["denominator"]))
    label_loss = row_max - statistics["label_logit"] + log_denominator
    if inputs.label_smoothing is None:
        return _multiply_by_weights(label_loss, weights)
    smoothing = jnp.asarray(inputs.label_smoothing.array, label_loss.dtype)
    mean_logit = statistics["score_sum"] / make_safe_denominator(statistics["unmasked_count"])
    uniform_loss = row_max - mean_logit + log_denominator
    loss = _multiply_by_weights(label_loss, weights * (1 - smoothing))
    return loss + _multiply_by_weights(uniform_loss, weights * smoothing)
