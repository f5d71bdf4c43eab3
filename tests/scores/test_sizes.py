"""Sizes from 0 up to several tiles of the default size, against float64 references."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_reference as reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, sample_normal, to_float64

from funcnn import dot_scores


def compute_dense_scores(queries, keys):
    scores = to_float64(queries) @ to_float64(keys).mT
    return scores[..., None]


@pytest.mark.slow
@settings(max_examples=8)
@given(
    batch_size=st.sampled_from([0, 1, 2]),
    row_count=st.sampled_from([0, 1, 7]),
    column_count=st.sampled_from([1, 5, 131]),
)
def test_small_sizes_with_many_ties(batch_size, row_count, column_count):
    shape = (batch_size, row_count, column_count)
    generator = np.random.default_rng(shape)
    x1 = generator.integers(-1, 2, (batch_size, row_count, 3)).astype("float32")
    x2 = generator.integers(-1, 2, (batch_size, column_count, 3)).astype("float32")
    mask = generator.random(shape) < 0.7
    labels = generator.integers(column_count, size=(batch_size, row_count))
    k = min(column_count, 2)

    @jax.jit
    def compute_reductions(x1, x2):
        scores = (dot_scores(x1, x2) / 3).mask(mask)
        return {
            "top_k": scores.top_k(k),
            "rank": scores.rank(labels),
            "attend": scores.attend(x2),
            "cross_entropy": scores.cross_entropy(labels, reduction="none"),
        }

    dense = compute_dense_scores(x1, x2) / 3
    values = to_float64(x2)[:, :, None]
    expected = {
        "top_k": reference.compute_top_k(dense, mask, k),
        "rank": reference.compute_rank(dense, mask, labels),
        "attend": reference.compute_attention(dense, mask, values),
        "cross_entropy": reference.compute_cross_entropy(dense, mask, labels),
    }
    assert_close(compute_reductions(x1, x2), expected)


def test_a_forward_pass_of_attention_writes_only_its_output(force_tiling):
    def attend(x):
        return dot_scores(x, x).attend(x)

    lowered = jax.jit(attend).lower(sample_normal((8, 4)))

    assert lowered.as_text().count("dynamic_update_slice") == 1


@pytest.mark.slow
def test_ties_across_partial_tiles():
    """Every tile contains copies of the same 50 keys, so nearly every score is tied."""
    row_count = 601
    column_count = 20_011
    generator = np.random.default_rng(0)
    queries = sample_normal((row_count, 24))
    unique_keys = sample_normal((50, 24))
    key_indices = generator.integers(50, size=column_count)
    labels = generator.integers(column_count, size=row_count)
    mask = np.ones((row_count, column_count), bool)
    dense = compute_dense_scores(queries, unique_keys)[:, key_indices]
    scores = dot_scores(queries, unique_keys[key_indices])
    for k in (3, 100):
        assert_close(scores.top_k(k), reference.compute_top_k(dense, mask, k))
    expected_ranks = reference.compute_rank(dense, mask, labels)
    np.testing.assert_array_equal(scores.rank(labels), expected_ranks)
    expected_losses = reference.compute_cross_entropy(dense, mask, labels)
    assert_close(scores.cross_entropy(labels), expected_losses.mean())


def test_causal_mask_with_partial_tiles():
    queries, keys, values = (sample_normal((1333, 8), seed=seed) for seed in range(3))
    mask = np.tri(1333, dtype=bool)
    dense = compute_dense_scores(queries, keys)
    scores = dot_scores(queries, keys).mask(causal=True)
    expected = reference.compute_attention(dense, mask, to_float64(values)[:, None])
    assert_close(scores.attend(values), expected)
    top_scores, _ = scores.top_k(2)
    expected_top_scores, _ = reference.compute_top_k(dense, mask, 2)
    assert_close(top_scores, expected_top_scores)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_a_large_batch_of_short_sequences(dtype, tolerance):
    queries, keys, values = (
        sample_normal((70, 45, 40), seed=seed).astype(dtype) for seed in range(3)
    )

    @jax.jit
    def compute_attention(values):
        scores = dot_scores(queries, keys) / 8
        return scores.mask(causal=True).attend(values)

    mask = np.tri(45, dtype=bool)
    dense = compute_dense_scores(queries, keys) / 8
    expected = reference.compute_attention(dense, mask, to_float64(values)[:, :, None])
    actual, pull_back = jax.vjp(compute_attention, values)
    assert_close(actual, expected, tolerance)
    # Attention is linear in `values`, so <gradient, values> equals <output, output>.
    (gradient,) = pull_back(actual)
    inner_product = np.vdot(to_float64(gradient), to_float64(values))
    assert_close(inner_product, np.sum(expected**2), tolerance)


@pytest.mark.parametrize(
    "window, offset",
    [
        ((300, 0), 0),
        ((5, 700), 400),
        ((0, 0), -50),
    ],
)
def test_window_mask_with_partial_tiles(window, offset):
    queries = sample_normal((1333, 8))
    keys = sample_normal((1900, 8))
    left_size, right_size = window
    distances = np.arange(1900) - np.arange(1333)[:, None] - offset
    mask = (-left_size <= distances) & (distances <= right_size)
    dense = compute_dense_scores(queries, keys)
    scores = dot_scores(queries, keys).mask(window=window, offset=offset)
    expected = reference.compute_attention(dense, mask, to_float64(keys)[:, None])
    assert_close(scores.attend(keys), expected)
    assert_close(scores.T.sum(-2), dense.sum(0, where=mask[..., None]))


def test_document_mask_with_partial_tiles():
    queries = sample_normal((2, 1900, 8))
    keys = sample_normal((2, 1900, 8), seed=1)
    generator = np.random.default_rng(0)
    document_ids = np.sort(generator.integers(5, size=(2, 1900)) ** 2)
    row_ids = document_ids[:, :, None]
    column_ids = document_ids[:, None]
    mask = row_ids == column_ids
    scores = dot_scores(queries, keys).mask(jnp.equal, row_ids, column_ids)
    dense = compute_dense_scores(queries, keys)
    assert_close(scores.contrastive_loss(), reference.compute_contrastive_loss(dense, mask))
    assert_close(scores.logsumexp(), reference.compute_logsumexp(dense, mask))
