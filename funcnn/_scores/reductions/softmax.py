"""The softmax along each row, which logsumexp, attention and cross-entropy share.

All three need sums over a row of `exp(score - row_max)`. The forward pass is an online softmax: a
scan whose `row_max` is the highest score so far. A scan has no derivative, so derivatives come from
a second pass, which holds the final `row_max` constant and is a plain sum over the tiles. In a tile
that has all the columns, both passes of attention compute an ordinary softmax instead.

The statistics of a row have these names:

    row_max           its highest score, or the lowest float if it is fully masked. It has no
                      derivative.
    denominator       the sum of its exponentials
    value_sum         the sum of the values, weighted by the exponentials
    attention_output  `value_sum / denominator`
    label_logit       the score of its label
    score_sum         the sum of its unmasked scores
    unmasked_count    their number
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcnn._scores.axis_names import (
    COLUMN,
    OUT,
    ROW,
    VALUE,
    ArraysByName,
    BatchedArray,
    pytree_dataclass,
)
from funcnn._scores.derivatives import (
    define_surrogate_jvp,
    straight_through,
)
from funcnn._scores.dropout import make_dropout
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import UNBOUNDED, TileMask
from funcnn._scores.primitive import reduce_tiles
from funcnn._scores.reductions.attention import Attention, compute_row_softmax
from funcnn._scores.score_mods import FunctionMod
from funcnn._scores.tiled_reduction import ScanSpec, TileRequirements
from funcnn._tiling import OutputSpec, get_accumulation_dtype

# Wide tiles more often have all the columns. Above this ratio, their matmuls become slower.
ATTENTION_ASPECT_RATIO = 4


@pytree_dataclass
class SoftmaxInputs:
    """The optional inputs of a softmax, each of which requests further statistics."""

    attention: Attention | None = None  # for attention_output
    labels: BatchedArray | None = None  # for label_logit
    label_smoothing: BatchedArray | None = None  # for score_sum and unmasked_count


@jax.jit
def compute_logsumexp(expression: ScoreExpression) -> Array:
    """Return the log of each row's sum of exponentials, `(*, n, out)`."""
    statistics = compute_softmax_statistics(expression, SoftmaxInputs())
    row_max = statistics["row_max"]
    denominator = statistics["denominator"]
    is_fully_masked = denominator == 0
    result = row_max + jnp.log(make_safe_denominator(denominator))
    result = jnp.where(is_fully_masked, -jnp.inf, result)
    return jnp.where(row_max == jnp.inf, jnp.inf, result)


@jax.jit
def compute_attention(
    expression: ScoreExpression, values: BatchedArray, dropout_rate: Array | None, key: Array | None
) -> Array:
    """Return each row's mean of `values`, weighted by the softmax, `(*, n, out, v)`."""
    dtype = jnp.promote_types(expression.compute_dtype, values.array.dtype)
    dropout = None
    if dropout_rate is not None and key is not None:
        dropout = make_dropout(key, dropout_rate, expression.shape)
    inputs = SoftmaxInputs(Attention(values, dropout, dtype))
    return compute_softmax_statistics(expression, inputs)["attention_output"]


def _run_online_softmax(
    expression: ScoreExpression, inputs: SoftmaxInputs, *, casts_output: bool = True
) -> ArraysByName:
    """Return the statistics of each row, from one scan over its tiles."""
    # `row_max` stays above -inf, so that it can be subtracted from a masked score.
    lowest_float = float(jnp.finfo(expression.score_dtype).min)
    carry_specs = {"row_max": expression.make_row_output(init_value=lowest_float)}
    carry_specs |= _get_sum_outputs(expression, inputs)
    outputs = dict(carry_specs)
    if inputs.attention:
        output = outputs.pop("value_sum")
        output_dtype = inputs.attention.dtype if casts_output else output.dtype
        outputs["attention_output"] = output.replace(dtype=output_dtype)

    can_mask_pairs = expression.can_mask_pairs  # a closure over `expression` would leak its tracers

    def normalize_output(carry: ArraysByName) -> list[Array]:
        if "value_sum" in carry:  # `attend_in_one_tile` returns the normalized output instead
            denominator = carry["denominator"][..., None]
            if can_mask_pairs:  # or else 0 means an overflow, which must give NaN
                denominator = make_safe_denominator(denominator)
            value_sum = carry["value_sum"]
            carry["attention_output"] = value_sum / denominator.astype(value_sum.dtype)
        return [carry[name] for name in outputs]

    requirements = _get_tile_requirements(expression, inputs)
    scan = ScanSpec(carry_specs, normalize_output)
    arguments = (expression, inputs)
    return reduce_tiles(
        _update_statistics, expression.masks, arguments, outputs, requirements, scan=scan
    )


def _update_statistics(
    tile_mask: TileMask, expression: ScoreExpression, inputs: SoftmaxInputs, carry: ArraysByName
) -> ArraysByName:
    """Rescale the carried sums to the new `row_max`, and add those of one tile."""
    if inputs.attention and tile_mask.has_all_columns:
        return inputs.attention.attend_in_one_tile(tile_mask, expression)
    scores = _compute_scores(tile_mask, expression, inputs)
    row_max = jnp.maximum(carry["row_max"], scores.max(1))
    weights = jnp.exp(scores - row_max[:, None])
    rescale_factor = jnp.exp(carry["row_max"] - row_max)
    carry = carry | {"denominator": carry["denominator"] * rescale_factor}
    if inputs.attention:
        carry["value_sum"] *= rescale_factor[:, None].astype(carry["value_sum"].dtype)
        if inputs.attention.has_rounded_weights(expression):
            # Round them for the denominator too. A score's gradient subtracts the output from a
            # value, which would amplify the error of weights that do not sum to 1.
            weights = lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=7)
    sums = compute_tile_sums(tile_mask, expression, inputs, scores, weights)
    return {"row_max": row_max} | {name: carry[name] + sums[name] for name in sums}


def _run_differentiable_softmax(expression: ScoreExpression, inputs: SoftmaxInputs) -> ArraysByName:
    """Return the statistics, with the derivatives of sums under a constant `row_max`."""
    constants = _run_online_softmax(*lax.stop_gradient((expression, inputs)), casts_output=False)
    denominator = make_safe_denominator(constants["denominator"])
    row_max = BatchedArray(constants["row_max"], (ROW, OUT))
    inverse_denominator = BatchedArray(1 / denominator, (ROW, OUT))
    sums = reduce_tiles(
        _compute_normalized_sums,
        expression.masks,
        (expression, inputs, row_max, inverse_denominator),
        _get_sum_outputs(expression, inputs),
        _get_tile_requirements(expression, inputs),
        is_surrogate=True,
    )
    weight_sum = sums.pop("denominator")  # only its derivative is used
    statistics = dict(constants)
    statistics["denominator"] = straight_through(constants["denominator"], weight_sum * denominator)
    if inputs.attention:
        output = straight_through(constants["attention_output"], sums.pop("value_sum"))
        one = straight_through(jnp.ones_like(denominator), weight_sum).astype(output.dtype)
        statistics["attention_output"] = (output / one[..., None]).astype(inputs.attention.dtype)
    return statistics | {name: straight_through(constants[name], sums[name]) for name in sums}


def _compute_normalized_sums(
    tile_mask: TileMask,
    expression: ScoreExpression,
    inputs: SoftmaxInputs,
    row_max: BatchedArray,
    inverse_denominator: BatchedArray,
) -> ArraysByName:
    """Return one tile's sums, weighted by the final softmax. Only their derivatives are used."""
    scores = _compute_scores(tile_mask, expression, inputs)
    if inputs.attention and tile_mask.has_all_columns:
        # Ignoring the first pass's statistics lets XLA fuse that pass, and share this softmax.
        weights = compute_row_softmax(scores, expression).weights
    else:
        weights = compute_exponentials(scores, row_max.array[:, None])
        weights *= inverse_denominator.array[:, None]
    if inputs.attention:
        return inputs.attention.compute_surrogate_sums(tile_mask, expression, scores, weights)
    return compute_tile_sums(tile_mask, expression, inputs, scores, weights)


compute_softmax_statistics = define_surrogate_jvp(_run_online_softmax, _run_differentiable_softmax)


def compute_exponentials(scores: Array, row_max: Array) -> Array:
    """Return `exp(scores - row_max)`, at most 1 even if the scores were rounded differently."""
    return jnp.exp(straight_through(jnp.minimum(scores - row_max, 0), scores - row_max))


def compute_tile_sums(
    tile_mask: TileMask,
    expression: ScoreExpression,
    inputs: SoftmaxInputs,
    scores: Array,
    weights: Array,
) -> ArraysByName:
    """Return what one tile adds to each statistic, from its scores and their exponentials."""
    sums = {"denominator": weights.sum(1)}
    if inputs.attention:
        sums["value_sum"] = inputs.attention.sum_values(tile_mask, expression, weights)
    if inputs.labels is not None:
        sums["label_logit"] = gather_label_logits(tile_mask, scores, inputs.labels.array)
    if inputs.label_smoothing is not None:
        sums["score_sum"] = jnp.where(tile_mask.evaluate(), scores, 0).sum(1)
        sums["unmasked_count"] = tile_mask.evaluate().sum(1, expression.score_dtype)
    return sums


def gather_label_logits(tile_mask: TileMask, scores: Array, labels: Array) -> Array:
    """Return each row's score at its label, or 0 if another tile has that column."""
    offsets = labels - tile_mask.columns[0, 0]
    index = (jnp.arange(scores.shape[0]), jnp.where(offsets < tile_mask.overlap, -1, offsets))
    logits = scores.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    # The transpose of a `where` fuses with the rest of the gradient. That of a gather does not.
    return straight_through(
        logits, jnp.where(tile_mask.columns == labels[:, None], scores, 0).sum(1)
    )


def make_safe_denominator(denominator: Array) -> Array:
    """Replace 0 with 1, so that a fully masked row gives no NaN."""
    return jnp.where(denominator == 0, 1, denominator)


def _compute_scores(
    tile_mask: TileMask, expression: ScoreExpression, inputs: SoftmaxInputs
) -> Array:
    if inputs.attention:
        return inputs.attention.compute_scores(tile_mask, expression)
    return expression.compute_scores(tile_mask)


def _get_sum_outputs(expression: ScoreExpression, inputs: SoftmaxInputs) -> dict[str, OutputSpec]:
    outputs = {"denominator": expression.make_row_output()}
    if inputs.attention:
        dtype = get_accumulation_dtype(inputs.attention.dtype)
        outputs["value_sum"] = OutputSpec((ROW, OUT, VALUE), dtype)
    if inputs.labels is not None:
        outputs["label_logit"] = expression.make_row_output()
    if inputs.label_smoothing is not None:
        outputs["score_sum"] = outputs["unmasked_count"] = expression.make_row_output()
    return outputs


def _get_tile_requirements(expression: ScoreExpression, inputs: SoftmaxInputs) -> TileRequirements:
    value_size = inputs.attention.values.array.shape[-1] if inputs.attention else 0
    requirements = expression.get_tile_requirements(
        temporaries_per_score=3,
        aspect_ratio=ATTENTION_ASPECT_RATIO if inputs.attention else 1,
        temporaries_per_row=2 * value_size,
        temporaries_per_column=value_size,
    )
    varying_axes = {
        array.get_varying_pair_axes()
        for score_mod in expression.score_mods
        if isinstance(score_mod, FunctionMod)
        for array in score_mod.function.argument_arrays
    }
    if {(ROW,), (COLUMN,)} <= varying_axes:
        # Small tiles hold many heads, which share what a relative bias computes from the positions.
        return requirements._replace(band_column_count=requirements.band_column_count or UNBOUNDED)
    return requirements
