"""Each operation of `Scores` under JAX's transformations, and on several devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_close, sample_normal

import funcnn
from funcnn import dot_scores

QUERIES = sample_normal((4, 12, 3))
KEYS = sample_normal((4, 12, 3), seed=1)
LABELS = np.arange(48).reshape(4, 12) * 5 % 12
TABLE = sample_normal((12,))
CAUSAL_MASK = np.tri(12, dtype=bool)[None]


class Implementations(NamedTuple):
    lazy: Callable  # uses `Scores`
    dense: Callable  # uses an array of scores


def attend_lazy(scores, keys, labels):
    row_ids = labels[:, :, None] // 4
    column_ids = labels[:, None] // 4
    masked = scores.mask(jnp.equal, row_ids, column_ids, causal=True)
    return masked.attend(keys)[:, :, 0]


def attend_dense(scores, keys, labels):
    row_ids = labels[:, :, None] // 4
    column_ids = labels[:, None] // 4
    mask = CAUSAL_MASK & (row_ids == column_ids)
    return jax.nn.softmax(scores, where=mask) @ keys


def apply_table_lazy(scores, keys, labels):
    table = TABLE * keys.mean()

    def modify_score(score, label):
        return jnp.tanh(score) * table[label]

    scores = scores.map(modify_score, labels[:, None, :, None])
    return scores.mask(window=(11, 0)).sum(-2)[..., 0]


def apply_table_dense(scores, keys, labels):
    table = TABLE * keys.mean()
    scores = jnp.tanh(scores) * table[labels][:, None]
    return scores.sum(-1, where=CAUSAL_MASK)


def compute_cross_entropy(scores, labels):
    log_probs = jax.nn.log_softmax(scores)
    return -jnp.take_along_axis(log_probs, labels[..., None], -1).mean()


def compute_binary_cross_entropy(scores, labels):
    targets = jax.nn.one_hot(labels, 12)
    return jnp.mean(jax.nn.softplus(scores) - scores * targets)


def compute_contrastive_loss(scores):
    labels = np.tile(np.arange(12), (4, 1))
    row_loss = compute_cross_entropy(scores, labels)
    column_loss = compute_cross_entropy(scores.mT, labels)
    return (row_loss + column_loss) / 2


# Each function takes the scores, the keys and the labels.
OPERATIONS = {
    "attend": Implementations(lazy=attend_lazy, dense=attend_dense),
    "map": Implementations(lazy=apply_table_lazy, dense=apply_table_dense),
    "cross_entropy": Implementations(
        lazy=lambda scores, _, labels: scores.cross_entropy(labels),
        dense=lambda scores, _, labels: compute_cross_entropy(scores, labels),
    ),
    "binary_cross_entropy": Implementations(
        lazy=lambda scores, _, labels: scores.binary_cross_entropy(labels),
        dense=lambda scores, _, labels: compute_binary_cross_entropy(scores, labels),
    ),
    "contrastive_loss": Implementations(
        lazy=lambda scores, *_: scores.contrastive_loss(),
        dense=lambda scores, *_: compute_contrastive_loss(scores),
    ),
    "top_k": Implementations(
        lazy=lambda scores, *_: scores.top_k(2)[0][..., 0],
        dense=lambda scores, *_: jax.lax.top_k(scores, 2)[0],
    ),
    "at": Implementations(
        lazy=lambda scores, _, labels: scores.at(labels, labels // 2)[..., 0],
        dense=lambda scores, _, labels: scores[np.arange(4)[:, None], labels, labels // 2],
    ),
}


@pytest.fixture(params=OPERATIONS)
def losses(request):
    """Return both implementations of a scalar loss on the output of one operation."""
    operation = OPERATIONS[request.param]

    def compute_lazy_loss(queries, keys, labels=LABELS):
        scores = dot_scores(queries, keys) / 2
        return jnp.sin(operation.lazy(scores, keys, labels)).sum()

    def compute_dense_loss(queries, keys, labels=LABELS):
        scores = queries @ keys.mT / 2
        return jnp.sin(operation.dense(scores, keys, labels)).sum()

    return Implementations(lazy=compute_lazy_loss, dense=compute_dense_loss)


def make_step(loss):
    return jax.value_and_grad(loss, (0, 1))


def assert_matches_dense_step(actual, losses):
    dense_step = jax.jit(make_step(losses.dense))
    assert_close(actual, dense_step(QUERIES, KEYS), 1e-4)


def run_forward_over_reverse(loss):
    return jax.jvp(make_step(loss), (QUERIES, KEYS), (KEYS, QUERIES))


def run_jvp(loss):
    return jax.jvp(loss, (QUERIES, KEYS), (KEYS, QUERIES))


def run_reverse_over_reverse(loss):
    def compute_gradient_penalty(keys):
        gradient = jax.grad(loss)(QUERIES, keys)
        return jnp.sum(gradient**2)

    return jax.grad(compute_gradient_penalty)(KEYS)


def run_vmap_of_grad(loss):
    stacked_keys = jnp.stack([KEYS, QUERIES], axis=3)
    batched_step = jax.vmap(make_step(loss), (None, 3))
    return batched_step(QUERIES, stacked_keys)


def run_grad_of_vmap(loss):
    def multiply_losses(queries, keys):
        return jax.vmap(loss, (0, None))(queries, keys).prod()

    stacked_queries = jnp.stack([QUERIES, -QUERIES])
    return make_step(multiply_losses)(stacked_queries, KEYS)


def run_checkpoint_in_scan(loss):
    def sum_losses(queries, keys):
        def add_loss(accumulator, scale):
            return accumulator + jax.checkpoint(loss)(queries * scale, keys), None

        loss_sum, _ = jax.lax.scan(add_loss, 0.0, jnp.array([1.0, 0.5]))
        return loss_sum

    return make_step(sum_losses)(QUERIES, KEYS)


@pytest.mark.parametrize(
    "transformation",
    [
        run_forward_over_reverse,
        run_jvp,
        run_reverse_over_reverse,
        run_vmap_of_grad,
        run_grad_of_vmap,
        run_checkpoint_in_scan,
    ],
)
def test_transformation(losses, transformation, request):
    if transformation in (run_reverse_over_reverse, run_grad_of_vmap):
        request.getfixturevalue("force_tiling")
    actual = jax.jit(functools.partial(transformation, losses.lazy))()
    expected = jax.jit(functools.partial(transformation, losses.dense))()
    assert_close(actual, expected, 1e-4)


def test_scores_is_a_pytree():
    def make_scores(queries, keys):
        scores = dot_scores(queries, keys).map(lambda score: score * queries[0, 0])
        return scores.mask(causal=True)

    batched_scores = jax.jit(jax.vmap(make_scores))(QUERIES, KEYS)
    dense = QUERIES @ KEYS.mT * QUERIES[:, :1, :1]
    assert_close(batched_scores.sum(-2)[..., 0], dense.sum(-1, where=CAUSAL_MASK))


def test_plain_dots(losses):
    with funcnn.plain_dots():
        traced = jax.jit(make_step(losses.lazy)).trace(QUERIES, KEYS)
    assert "funcnn_" not in str(traced.jaxpr)
    compiled = traced.lower().compile()
    assert_matches_dense_step(compiled(QUERIES, KEYS), losses)


def test_export_with_symbolic_rows_for_every_platform(losses):
    shape = jax.export.symbolic_shape("batch, rows, 3", constraints=["rows >= 2"])
    x = jax.ShapeDtypeStruct(shape, "float32")
    labels = jax.ShapeDtypeStruct(shape[:2], "int32")
    step = jax.jit(make_step(losses.lazy))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(x, x, labels)
    assert_matches_dense_step(exported.call(QUERIES, KEYS, LABELS), losses)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_tile_only_large_inputs(platform):
    def compute_loss(queries, keys):
        return dot_scores(queries, keys).attend(keys).sum()

    def lower_step(row_count):
        x = jax.ShapeDtypeStruct((row_count, 64), "float32")
        traced = jax.jit(make_step(compute_loss)).trace(x, x)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "while" not in lower_step(8192)
    assert "while" in lower_step(65_536)


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P(None, "data"), P("data")], ids=["rows", "batch"])
def test_sharded_inputs(losses, axis_type, spec):
    mesh = make_mesh(axis_type)
    queries, keys = jax.device_put((QUERIES, KEYS), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        actual = jax.jit(make_step(losses.lazy))(queries, keys, LABELS)
    assert_matches_dense_step(actual, losses)


def test_inside_shard_map(losses, force_tiling):
    def sum_losses(queries, keys):
        return jax.lax.psum(losses.lazy(queries, keys), "data")

    mesh = make_mesh(AxisType.Auto)
    sharded_loss = jax.shard_map(sum_losses, mesh=mesh, in_specs=P("data"), out_specs=P())
    queries = jnp.tile(QUERIES, (4, 1, 1))
    keys = jnp.tile(KEYS, (4, 1, 1))
    loss, gradients = jax.jit(make_step(sharded_loss))(queries, keys)
    first_shard_gradients = tuple(gradient[:4] for gradient in gradients)
    assert_matches_dense_step((loss / 4, first_shard_gradients), losses)
