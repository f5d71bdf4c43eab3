"""Every operation of `Scores` on every layer, against float64 references."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference as reference
import pytest
from oracle import (
    IN1,
    IN2,
    LAYERS,
    SIZES,
    assert_close,
    assert_same,
    make_inputs,
    pull_back,
    sample_normal,
    to_float64,
)

from funcnn import bilinear, nn

BATCH_SIZE = 2
LENGTH = 11
OUT = 2
FINITE_DIFFERENCE_STEP = 1e-6

GENERATOR = np.random.default_rng(0)
LABELS = GENERATOR.integers(LENGTH, size=(BATCH_SIZE, LENGTH))
WEIGHTS = GENERATOR.random((BATCH_SIZE, LENGTH))
PADDING_MASK = GENERATOR.random((BATCH_SIZE, 1, LENGTH)) < 0.8
EXCLUDED_COLUMNS = GENERATOR.integers(-1, LENGTH, (BATCH_SIZE, LENGTH, 2))
GATHERED_ROWS, GATHERED_COLUMNS = GENERATOR.integers(LENGTH, size=(2, BATCH_SIZE, 29))
DOCUMENT_IDS = np.sort(GENERATOR.integers(2, size=(BATCH_SIZE, LENGTH)))
POSITIVE_COLUMNS = GENERATOR.integers(-1, LENGTH, (BATCH_SIZE, LENGTH, 3))
_, ROWS, COLUMNS, HEADS = np.indices((1, LENGTH, LENGTH, OUT), sparse=True)

EXCLUSION_MASK = np.all(EXCLUDED_COLUMNS[..., None] != np.arange(LENGTH), axis=-2)
WINDOW_MASK = np.tri(LENGTH, k=1, dtype=bool) & ~np.tri(LENGTH, k=-6, dtype=bool)
DOCUMENT_MASK = DOCUMENT_IDS[:, :, None] == DOCUMENT_IDS[:, None]
MASK = PADDING_MASK & EXCLUSION_MASK & WINDOW_MASK & DOCUMENT_MASK

SOFTMAX_OPTIONS = {"weights": WEIGHTS, "label_smoothing": 0.1}
SIGMOID_OPTIONS = {"weights": WEIGHTS, "pos_weight": 3.0}


class Operation(NamedTuple):
    """Two implementations that take the scores and the attention values."""

    lazy: Callable  # takes a masked `Scores`
    dense: Callable  # takes an unmasked array


def compute_weighted_losses(scores):
    losses = reference.compute_cross_entropy(scores, MASK, LABELS, label_smoothing=0.1)
    return losses * WEIGHTS[..., None]


def compute_weighted_sigmoid_losses(scores):
    losses = reference.compute_sigmoid_losses(scores, MASK, POSITIVE_COLUMNS, pos_weight=3)
    return reference.SigmoidLosses(
        row_sums=losses.row_sums * WEIGHTS[..., None],
        pair_counts=losses.pair_counts * WEIGHTS[..., None],
    )


def compute_mean_sigmoid_loss(scores):
    losses = compute_weighted_sigmoid_losses(scores)
    return losses.row_sums.sum() / losses.pair_counts.sum()


def compute_transposed_loss(scores):
    return reference.compute_cross_entropy(scores.swapaxes(1, 2), MASK.mT, LABELS).sum()


def gather_scores(scores):
    batch_indices = np.arange(BATCH_SIZE)[:, None]
    masked = reference.apply_mask(scores, MASK)
    return masked[batch_indices, GATHERED_ROWS, GATHERED_COLUMNS]


OPERATIONS = {
    "dense": Operation(
        lazy=lambda scores, _: scores.dense(),
        dense=lambda scores, _: reference.apply_mask(scores, MASK),
    ),
    "logsumexp": Operation(
        lazy=lambda scores, _: scores.logsumexp(),
        dense=lambda scores, _: reference.compute_logsumexp(scores, MASK),
    ),
    "attend": Operation(
        lazy=lambda scores, values: scores.attend(values),
        dense=lambda scores, values: reference.compute_attention(scores, MASK, values),
    ),
    "losses": Operation(
        lazy=lambda scores, _: scores.cross_entropy(LABELS, reduction="none", **SOFTMAX_OPTIONS),
        dense=lambda scores, _: compute_weighted_losses(scores),
    ),
    "mean loss": Operation(
        lazy=lambda scores, _: scores.cross_entropy(LABELS, **SOFTMAX_OPTIONS),
        dense=lambda scores, _: compute_weighted_losses(scores).sum() / WEIGHTS.sum() / OUT,
    ),
    "transposed": Operation(
        lazy=lambda scores, _: scores.T.cross_entropy(LABELS, reduction="sum"),
        dense=lambda scores, _: compute_transposed_loss(scores),
    ),
    "sum": Operation(
        lazy=lambda scores, _: scores.sum(),
        dense=lambda scores, _: scores.sum(where=MASK[..., None]),
    ),
    "row sums": Operation(
        lazy=lambda scores, _: scores.sum(-2),
        dense=lambda scores, _: scores.sum(-2, where=MASK[..., None]),
    ),
    "sigmoid losses": Operation(
        lazy=lambda scores, _: scores.binary_cross_entropy(
            POSITIVE_COLUMNS, reduction="none", **SIGMOID_OPTIONS
        ),
        dense=lambda scores, _: compute_weighted_sigmoid_losses(scores).row_sums,
    ),
    "mean sigmoid loss": Operation(
        lazy=lambda scores, _: scores.binary_cross_entropy(POSITIVE_COLUMNS, **SIGMOID_OPTIONS),
        dense=lambda scores, _: compute_mean_sigmoid_loss(scores),
    ),
    "contrastive loss": Operation(
        lazy=lambda scores, _: scores.contrastive_loss(),
        dense=lambda scores, _: reference.compute_contrastive_loss(scores, MASK),
    ),
    "top-k scores": Operation(
        lazy=lambda scores, _: scores.top_k(3)[0],
        dense=lambda scores, _: reference.compute_top_k(scores, MASK, 3)[0],
    ),
    "top-k columns": Operation(
        lazy=lambda scores, _: scores.top_k(3)[1],
        dense=lambda scores, _: reference.compute_top_k(scores, MASK, 3)[1],
    ),
    "rank": Operation(
        lazy=lambda scores, _: scores.rank(LABELS),
        dense=lambda scores, _: reference.compute_rank(scores, MASK, LABELS),
    ),
    "at": Operation(
        lazy=lambda scores, _: scores.at(GATHERED_ROWS, GATHERED_COLUMNS),
        dense=lambda scores, _: gather_scores(scores),
    ),
}


def make_lazy_scores(layer, params, x1, x2, scale, bias, table):
    def modify_score(score, row, column, head):
        return 4 * jnp.tanh(score / 4) + table[abs(column - row) // 3, head]

    scores = layer.pure.scores(params, x1, x2) * scale + bias
    scores = scores.mask(PADDING_MASK, window=(5, 1))
    scores = scores.map(modify_score, ROWS, COLUMNS, HEADS)
    scores = scores.mask(exclude=EXCLUDED_COLUMNS)
    return scores.mask(jnp.equal, DOCUMENT_IDS[:, :, None], DOCUMENT_IDS[:, None])


def compute_dense_scores(layer, params, x1, x2, scale, bias, table):
    scores = layer.expected(params, x1[:, :, None], x2[:, None]) * scale + bias
    relative_bias = table[abs(COLUMNS - ROWS) // 3, HEADS]
    return 4 * np.tanh(scores / 4) + relative_bias


def estimate_directional_derivative(function, arguments, leaf_index, direction):
    """Return the central difference of the scalar `function` along `direction` in one leaf."""

    def evaluate_at(step):
        leaves, treedef = jax.tree.flatten(to_float64(arguments))
        leaves[leaf_index] += step * direction
        return function(*treedef.unflatten(leaves))

    difference = evaluate_at(FINITE_DIFFERENCE_STEP) - evaluate_at(-FINITE_DIFFERENCE_STEP)
    return difference / (2 * FINITE_DIFFERENCE_STEP)


@pytest.mark.parametrize("operation_name", OPERATIONS)
@pytest.mark.parametrize("layer_name", LAYERS)
def test_values_and_gradients_match_the_reference(layer_name, operation_name, force_tiling):
    layer = LAYERS[layer_name]
    operation = OPERATIONS[operation_name]
    values = sample_normal((BATCH_SIZE, LENGTH, OUT, 3))
    params = layer.params((IN1, IN2, OUT))
    x1, x2 = make_inputs((BATCH_SIZE, LENGTH), (1, LENGTH))
    scale = jnp.array(0.1)
    bias = sample_normal((1, 1, LENGTH, OUT))
    table = sample_normal((4, OUT))
    arguments = (values, params, x1, x2, scale, bias, table)

    def compute_actual(values, *arguments):
        scores = make_lazy_scores(layer, *arguments)
        return operation.lazy(scores, values) * 1.0  # converts top-k columns to floats

    def compute_expected(values, *arguments):
        scores = compute_dense_scores(layer, *arguments)
        return operation.dense(scores, values)

    expected = compute_expected(*to_float64(arguments))
    is_finite = np.isfinite(expected)
    cotangent = jnp.where(is_finite, sample_normal(expected.shape), 0)
    actual, gradients = pull_back(compute_actual, cotangent, *arguments)
    assert_close(actual, expected)

    def project_on_cotangent(*arguments):
        """The infinite outputs are constant, and have no finite difference."""
        output = compute_expected(*arguments)
        return np.vdot(output[is_finite], to_float64(cotangent)[is_finite])

    for leaf_index, gradient in enumerate(to_float64(jax.tree.leaves(gradients))):
        direction = to_float64(sample_normal(gradient.shape, seed=5))
        derivative = estimate_directional_derivative(
            project_on_cotangent, arguments, leaf_index, direction
        )
        error = np.vdot(gradient, direction) - derivative
        assert abs(error) <= 1e-4 * np.linalg.norm(gradient)


@pytest.mark.parametrize("name", LAYERS)
def test_module_scores_and_their_queries_and_keys(name):
    layer = LAYERS[name]
    inputs = make_inputs((3,), (7,))
    out_size = SIZES[2]
    model = layer.cls(*SIZES, **layer.options)
    model.load_state_dict(layer.params())
    scores = model.scores(*inputs)
    assert scores.shape == (3, 7, out_size)
    assert scores.queries.shape[:2] == (3, out_size)
    assert scores.keys.shape[:2] == (7, 1)
    assert_close(scores.dense(), model.pairwise(*inputs))
    column_bias = sample_normal((1, 7, out_size))
    for variant in (scores, 2 * scores + column_bias, scores.T):
        dot_products = np.sum(variant.queries[:, None] * variant.keys[None], axis=-1)
        dense = variant.dense()
        assert_close(dot_products - dot_products[:, :1], dense - dense[:, :1])


def test_scales_and_biases_compose():
    params = LAYERS["bilinear"].params()
    scores = bilinear.scores(params, *make_inputs((3,), (7,)))
    row_bias = sample_normal((3, 1, 1))
    column_bias = sample_normal((1, 7, 1))

    def apply_arithmetic(scores):
        scaled = np.float32(2) * (1 + scores + row_bias) / jnp.array(4)
        return -(scaled - column_bias) * 3

    actual = apply_arithmetic(scores)
    expected = apply_arithmetic(scores.dense())
    assert_close(actual.dense(), expected)
    assert_close(actual.T.dense(), expected.swapaxes(0, 1))
    assert_same(scores.T.T.dense(), scores.dense())


def test_scores_does_not_ignore_an_overridden_forward():
    class Attention(nn.Bilinear):
        def forward(self, x1, x2):
            return self.scores(x1, x2).attend(x2)

    class DoubledAttention(Attention):
        def scores(self, x1, x2):
            return 2 * super().scores(x1, x2)

    inputs = make_inputs((3,), (7,))
    model = DoubledAttention(*SIZES)
    assert model(*inputs).shape == (3, SIZES[2], IN2)
    assert model.scores(*inputs).shape == (3, 7, SIZES[2])
    with pytest.raises(TypeError, match="override scores too"):
        Attention(*SIZES).scores(*inputs)
