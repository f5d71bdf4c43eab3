"""The bytes that a step of `Scores` moves on an H100, against the same step on stored scores."""

import h100
import jax
import jax.numpy as jnp
import pytest
from h100 import FIXED_BYTES, MATMUL_PATTERN
from traffic import count_traffic_bytes
from workloads import make_reduction_workload

DROPOUT_RATE = 0.1
ATTENTION_SHAPE = (8, 2048, 2048, 64)
LOSS_SHAPE = (8192, 8192, 256)


def make_padding_mask(scores, labels):
    return jnp.arange(scores.shape[-1])[None, None] < labels[:, :1, None]


def apply_soft_cap(scores):
    return 30 * jnp.tanh(scores / 30)


def attend_dense(scores, values, mask=True):
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
    return weights.astype(values.dtype) @ values


def attend_dense_with_dropout(scores, values, labels):
    is_kept = jax.random.bernoulli(jax.random.key(0), 1 - DROPOUT_RATE, scores.shape)
    weights = jnp.where(is_kept, jax.nn.softmax(scores) / (1 - DROPOUT_RATE), 0)
    return weights.astype(values.dtype) @ values


def compute_dense_cross_entropy(scores, values, labels):
    label_logits = jnp.take_along_axis(scores, labels[:, None], 1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(scores, 1) - label_logits)


def compute_dense_contrastive_loss(scores, values, labels):
    logsumexp_sum = jax.nn.logsumexp(scores, 0) + jax.nn.logsumexp(scores, 1)
    return jnp.mean(logsumexp_sum / 2 - jnp.diagonal(scores))


def compute_dense_sigmoid_loss(scores, values, labels):
    is_positive = labels[:, None] == jnp.arange(scores.shape[1])[None]
    return jax.nn.softplus(jnp.where(is_positive, -scores, scores)).mean()


# For each name: the shape, and the reduction of `Scores` and of an array of scores.
WORKLOADS = {
    "attention": (
        ATTENTION_SHAPE,
        lambda scores, values, _: scores.attend(values),
        lambda scores, values, _: attend_dense(scores, values),
    ),
    "causal": (
        ATTENTION_SHAPE,
        lambda scores, values, _: scores.mask(causal=True).attend(values),
        lambda scores, values, _: attend_dense(scores, values, jnp.tri(2048, dtype=bool)),
    ),
    "padding": (
        ATTENTION_SHAPE,
        lambda scores, values, labels: scores.mask(make_padding_mask(scores, labels)).attend(
            values
        ),
        lambda scores, values, labels: attend_dense(
            scores, values, make_padding_mask(scores, labels)
        ),
    ),
    "soft cap": (
        ATTENTION_SHAPE,
        lambda scores, values, _: scores.map(apply_soft_cap).attend(values),
        lambda scores, values, _: attend_dense(apply_soft_cap(scores), values),
    ),
    "dropout": (
        ATTENTION_SHAPE,
        lambda scores, values, _: scores.attend(
            values, dropout_rate=DROPOUT_RATE, key=jax.random.key(0)
        ),
        attend_dense_with_dropout,
    ),
    "cross_entropy": (
        LOSS_SHAPE,
        lambda scores, _, labels: scores.cross_entropy(labels),
        compute_dense_cross_entropy,
    ),
    "contrastive_loss": (
        LOSS_SHAPE,
        lambda scores, *_: scores.contrastive_loss(),
        compute_dense_contrastive_loss,
    ),
    "binary_cross_entropy": (
        LOSS_SHAPE,
        lambda scores, _, labels: scores.binary_cross_entropy(labels),
        compute_dense_sigmoid_loss,
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_moves_no_more_bytes_than_on_stored_scores(name, dtype):
    shape, reduce_lazy, reduce_dense = WORKLOADS[name]
    scale = shape[-1] ** -0.5

    def reduce_scaled(scores, *operands):
        return reduce_lazy(scale * scores[..., 0], *operands)

    def compute_dense(queries, keys, *operands):
        scores = jnp.matmul(queries, keys.mT, preferred_element_type="float32")
        return reduce_dense(scale * scores, *operands)

    def measure_traffic(workload):
        return count_traffic_bytes(h100.compile_function(workload.step, workload.arguments))

    lazy = make_reduction_workload(reduce_scaled, *shape, value_size=shape[-1], dtype=dtype)
    assert measure_traffic(lazy) <= measure_traffic(lazy._replace(forward=compute_dense))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(8192, 128_000, 1024), (32_000, 16_384, 64)])
def test_a_large_cross_entropy_step_has_three_matmuls_within_the_memory_bound(shape, dtype):
    workload = make_reduction_workload("cross_entropy", *shape, dtype=dtype)
    compiled = h100.compile_function(workload.step, workload.arguments)
    assert len(MATMUL_PATTERN.findall(compiled.as_text())) == 3
    bounds = workload.compute_memory_bounds(FIXED_BYTES)
    assert compiled.memory_analysis().temp_size_in_bytes <= bounds.step
