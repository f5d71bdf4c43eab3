"""On random, ill-conditioned inputs, the error is at most 3 times that of dense scores."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import to_float64

from funcnn import dot_scores

# Both sides of each threshold: a single row, the block size of `top_k`, the sparse tile size,
# the untiled limit, and the limit for untiled columns.
SHAPES = [
    (1, 33),
    (1, 9000),
    (40, 31),
    (255, 256),
    (257, 257),
    (700, 300),
    (1300, 1700),
    (130, 16_384),
    (130, 16_385),
]
OPERATIONS = [
    "attend",
    "mean loss",
    "losses",
    "logsumexp",
    "sigmoid loss",
    "contrastive",
    "sum",
]
WINDOW_SIZES = {"causal": None, "window": 100}
MASK_NAMES = ["", "", "documents", *WINDOW_SIZES]
OFFSET = 7
SEED_COUNT = int(os.environ.get("SEEDS", 56))

# `distance` is the column index minus the row index.
SCORE_MODS = [
    None,
    None,
    lambda score, distance: 30 * jnp.tanh(score / 30),
    lambda score, distance: score - abs(distance) / 64,
]


class Inputs(NamedTuple):
    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    scale: np.float32


class Workload(NamedTuple):
    operation: str
    labels: np.ndarray
    weights: np.ndarray
    key_mask: np.ndarray | None
    mask_name: str
    score_mod: Callable | None

    def compute_lazy(self, queries, keys, values, scale):
        scores = dot_scores(queries, keys) * scale
        scores = scores.mask(self.key_mask)
        rows, columns, _ = np.indices(scores.shape, sparse=True)
        if self.score_mod:
            scores = scores.map(self.apply_score_mod, rows, columns)
        if self.mask_name == "documents":
            scores = scores.mask(is_same_document, rows[..., 0], columns[..., 0])
        elif self.mask_name:
            window = WINDOW_SIZES[self.mask_name]
            scores = scores.mask(causal=True, window=window, offset=OFFSET)
        return self.reduce_lazy(scores, values)

    def apply_score_mod(self, score, row, column):
        return self.score_mod(score, column - row)

    def reduce_lazy(self, scores, values):
        row_options = {"weights": self.weights, "reduction": "none"}
        match self.operation:
            case "contrastive":
                return scores.contrastive_loss()
            case "mean loss":
                return scores.cross_entropy(self.labels, weights=self.weights)
            case "attend":
                result = scores.attend(values)
            case "logsumexp":
                result = jnp.nan_to_num(scores.logsumexp(), nan=np.nan, neginf=0)
            case "sum":
                result = scores.sum(-2)
            case "losses":
                result = scores.cross_entropy(self.labels, **row_options)
            case "sigmoid loss":
                result = scores.binary_cross_entropy(self.labels, **row_options)
        return result[:, 0]

    def compute_dense(self, queries, keys, values, scale):
        scores = jnp.matmul(queries, keys.T, preferred_element_type=scale.dtype) * scale
        rows, columns = np.indices(scores.shape, sparse=True)
        if self.score_mod:
            distances = jnp.asarray(columns - rows, scale.dtype)
            scores = self.score_mod(scores, distances)
        mask = np.ones(scores.shape, bool)
        if self.key_mask is not None:
            mask &= self.key_mask
        if self.mask_name == "documents":
            mask &= is_same_document(rows, columns)
        elif self.mask_name:
            window = WINDOW_SIZES[self.mask_name] or np.inf
            mask &= columns <= rows + OFFSET
            mask &= columns >= rows + OFFSET - window
        return self.reduce_dense(scores, mask, values)

    def reduce_dense(self, scores, mask, values):
        if self.operation == "attend":
            probabilities = jax.nn.softmax(scores, where=mask)
            return probabilities.astype(values.dtype) @ values
        if self.operation == "logsumexp":
            logsumexp = jax.nn.logsumexp(scores, 1, where=mask)
            return jnp.where(mask.any(1), logsumexp, 0)
        if self.operation == "sum":
            return scores.sum(1, where=mask)
        is_label = self.labels[:, None] == np.arange(scores.shape[1])
        mask = mask | is_label
        if self.operation == "sigmoid loss":
            losses = jax.nn.softplus(jnp.where(is_label, -scores, scores))
            return losses.sum(1, where=mask) * self.weights

        def compute_cross_entropy(axis):
            log_probs = jax.nn.log_softmax(scores, axis, where=mask)
            return -log_probs.sum(axis, where=is_label)

        row_losses = compute_cross_entropy(axis=1)
        if self.operation == "contrastive":
            column_losses = compute_cross_entropy(axis=0)
            return (row_losses + column_losses).mean() / 2
        losses = row_losses * self.weights
        if self.operation == "mean loss":
            return losses.sum() / self.weights.sum()
        return losses


def is_same_document(row, column):
    return row // 200 == column // 250


def sample_inputs(generator, row_count, column_count):
    feature_count = generator.choice([16, 50])
    dtype = jnp.dtype(generator.choice(["float32", "bfloat16", "float16"]))
    query_mean, key_mean, value_mean = generator.choice([0, 4], 3)

    def sample_vectors(mean, count):
        return generator.normal(mean, 1, (count, feature_count)).astype(dtype)

    queries = sample_vectors(query_mean, row_count)
    keys = sample_vectors(key_mean, column_count)
    values = sample_vectors(value_mean, column_count)
    max_exponent = 3 if dtype == "float16" else 7  # the gradients must not overflow
    scale = 10 ** generator.uniform(-3, max_exponent) / feature_count**0.5
    return Inputs(queries, keys, values, np.float32(scale))


def sample_workload(seed):
    """Return a `Workload` and its `Inputs`."""
    generator = np.random.default_rng(seed)
    row_count, column_count = SHAPES[generator.integers(len(SHAPES))]
    operation = OPERATIONS[seed % len(OPERATIONS)]
    if operation == "contrastive":
        column_count = row_count
    inputs = sample_inputs(generator, row_count, column_count)
    key_mask = None
    if generator.random() < 0.5:
        key_mask = np.arange(column_count)[None] < column_count * 0.8
    weights = np.float32(generator.random(row_count) < 0.8)
    weights[0] = 1
    if operation == "contrastive":
        labels = np.arange(row_count)
        key_mask = None  # every column is a label, so none can be padding
    else:
        labels = generator.integers(column_count // 2, size=row_count)
    workload = Workload(
        operation=operation,
        labels=labels,
        weights=weights,
        key_mask=key_mask,
        mask_name=generator.choice(MASK_NAMES),
        score_mod=SCORE_MODS[generator.integers(len(SCORE_MODS))],
    )
    return workload, inputs


def fill_padding_with_nan(workload, inputs):
    queries, keys, values, scale = inputs
    nan = queries.dtype.type(np.nan)
    if workload.key_mask is not None:
        keys = np.where(workload.key_mask.T, keys, nan)
        values = np.where(workload.key_mask.T, values, nan)
    if "loss" in workload.operation:
        queries = np.where(workload.weights[:, None] != 0, queries, nan)
    return Inputs(queries, keys, values, scale)


def compute_output_and_gradients(function, inputs):
    @jax.jit
    def run_vjp(*arguments):
        output, pull_back = jax.vjp(function, *arguments)
        cotangent = np.random.default_rng(0).integers(1, 5, output.shape) / 4
        gradients = Inputs(*pull_back(cotangent.astype(output.dtype)))
        return {
            "output": output,
            "query gradient": gradients.queries,
            "key gradient": gradients.keys,
            "value gradient": gradients.values,
        }

    return run_vjp(*inputs)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_a_random_workload(seed):
    workload, inputs = sample_workload(seed)
    with jax.enable_x64():
        exact_results = compute_output_and_gradients(workload.compute_dense, to_float64(inputs))
        exact_results = to_float64(exact_results)
    dense_results = compute_output_and_gradients(workload.compute_dense, inputs)
    padded_inputs = fill_padding_with_nan(workload, inputs)
    lazy_results = compute_output_and_gradients(workload.compute_lazy, padded_inputs)
    for name, expected in exact_results.items():
        actual = lazy_results[name]
        # A scalar is a long sum, whose error on dense scores may be near 0 by chance.
        epsilon_count = 4 if actual.size == 1 else 1
        epsilon = float(jnp.finfo(actual.dtype).eps)
        rounding_error = epsilon_count * epsilon * np.linalg.norm(expected)
        dense_error = np.linalg.norm(to_float64(dense_results[name]) - expected)
        lazy_error = np.linalg.norm(to_float64(actual) - expected)
        assert lazy_error <= max(3 * dense_error, rounding_error), name
