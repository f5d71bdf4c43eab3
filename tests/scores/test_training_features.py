"""`[..., k]`, dropout, padding in the contrastive loss, and boolean targets, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from oracle import assert_close, assert_same, sample_normal, to_float64
from workloads import MIB, make_reduction_workload, measure_temporary_bytes

from funcnn import bilinear, dot_scores

KEY = jax.random.key(3)
GENERATOR = np.random.default_rng(0)
Q = sample_normal((4, 9, 5))
K = sample_normal((4, 9, 5), seed=1)
V = sample_normal((4, 9, 3), seed=2)
WEIGHT = sample_normal((2, 5, 5)) / 3
LABELS = GENERATOR.integers(9, size=(4, 9), dtype="int32")
TARGETS = GENERATOR.random((4, 9, 9)) < 0.3
ROW_WEIGHTS = GENERATOR.random((4, 9)) * (GENERATOR.random((4, 9)) < 0.7)
CAUSAL = np.tri(9, dtype=bool)[None]
SCORES = dot_scores(Q, K)[..., 0]


def compute_value_and_gradients(function, *arguments):
    def compute_loss(*arguments):
        return jnp.sin(function(*arguments)).sum()

    return jax.jit(jax.value_and_grad(compute_loss, range(len(arguments))))(*arguments)


def check_against_float64(function, reference, *arguments):
    with jax.enable_x64():
        expected = to_float64(compute_value_and_gradients(reference, *to_float64(arguments)))
    assert_close(compute_value_and_gradients(function, *arguments), expected, 1e-4)


def compute_rank(scores):
    return 1.0 + (scores > jnp.take_along_axis(scores, LABELS[..., None], -1)).sum(-1)


def compute_row_losses(scores):
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), LABELS[..., None], -1)[..., 0]


def get_diagonal_scores(scores):
    return jnp.take_along_axis(jnp.diagonal(scores, axis1=1, axis2=2), LABELS, -1)


REDUCTIONS = {
    "dense": (lambda s: s.T.dense(), lambda s: s.mT),
    "attend": (lambda s: s.attend(V), lambda s: jax.nn.softmax(s) @ V),
    "logsumexp": (lambda s: s.logsumexp(), lambda s: jax.nn.logsumexp(s, -1)),
    "row sums": (lambda s: s.mask(causal=True).sum(-1), lambda s: s.sum(-1, where=CAUSAL)),
    "top_k": (lambda s: s.top_k(2)[0], lambda s: jax.lax.top_k(s, 2)[0]),
    "top_k columns": (lambda s: s.top_k(2)[1], lambda s: jax.lax.top_k(s, 2)[1]),
    "rank": (lambda s: s.rank(LABELS), compute_rank),
    "at": (lambda s: s.at(LABELS, LABELS), get_diagonal_scores),
    "losses": (lambda s: s.cross_entropy(LABELS, reduction="none"), compute_row_losses),
    "mean loss": (lambda s: s.cross_entropy(LABELS), lambda s: compute_row_losses(s).mean()),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_an_index_selects_one_output(name, any_tiling):
    reduce_lazy, reduce_dense = REDUCTIONS[name]

    def run(weight, q, head_bias, bias):
        scores = (bilinear.scores({"weight": weight}, q, K) + head_bias)[..., -1]
        assert scores.shape == (4, 9, 9)
        return reduce_lazy((scores + bias).map(jnp.subtract, bias.mT))

    def reference(weight, q, head_bias, bias):
        return reduce_dense(q @ weight[1] @ K.mT + head_bias[..., 1] + bias - bias.mT)

    arguments = (WEIGHT, Q, sample_normal((1, 1, 9, 2)), sample_normal((1, 9, 9)))
    assert jax.eval_shape(run, *arguments).shape == jax.eval_shape(reference, *arguments).shape
    check_against_float64(run, reference, *arguments)


def test_search_vectors_after_an_index():
    scores = bilinear.scores({"weight": WEIGHT}, Q, K)[..., 0]
    assert_close(scores.queries @ scores.keys.mT, scores.dense())


def get_dropout_pattern(shape, rate=0.3, key=KEY):
    """Return which weights dropout keeps, from uniform attention to one-hot values."""
    *batch_shape, row_count, column_count = shape
    queries = jnp.zeros((*batch_shape, row_count, 1))
    values = jnp.broadcast_to(jnp.eye(column_count), (*batch_shape, column_count, column_count))
    scores = dot_scores(queries, values[..., :1])[..., 0]
    return np.asarray(scores.attend(values, dropout_rate=rate, key=key)) > 0


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_matches_stored_weights(is_causal, any_tiling):
    is_kept = get_dropout_pattern((4, 9, 9))

    def run(q, k, v):
        scores = dot_scores(q, k)[..., 0].mask(causal=is_causal)
        return scores.attend(v, dropout_rate=0.3, key=KEY)

    def reference(q, k, v):
        weights = jax.nn.softmax(q @ k.mT, where=CAUSAL | (not is_causal))
        return (weights * is_kept / 0.7) @ v

    def compute_second_derivative(function):
        return lambda q: jax.jvp(jax.grad(lambda q: jnp.sin(function(q, K, V)).sum()), (q,), (q,))[
            1
        ]

    check_against_float64(run, reference, Q, K, V)
    assert_close(*(jax.jit(compute_second_derivative(f))(Q) for f in (run, reference)), 1e-4)


def test_the_dropout_pattern_does_not_depend_on_the_tiles(request):
    untiled_pattern = get_dropout_pattern((4, 9, 9))
    request.getfixturevalue("force_tiling")
    assert_same(get_dropout_pattern((4, 9, 9)), untiled_pattern)


def test_dropout_has_its_rate_and_no_correlation():
    is_kept = get_dropout_pattern((4, 512, 512))
    assert abs(is_kept.mean() - 0.7) < 0.002
    for axis in range(3):
        vectors = np.moveaxis(is_kept, axis, 0).reshape(is_kept.shape[axis], -1)
        correlations = np.corrcoef(vectors)[np.triu_indices(len(vectors), 1)]
        z_scores = correlations * np.sqrt(vectors.shape[1])
        assert abs(z_scores).max() < 5.5
        assert len(z_scores) < 100 or abs(z_scores.std() - 1) < 0.03
    other_pattern = get_dropout_pattern((4, 512, 512), key=jax.random.key(4))
    assert abs(np.corrcoef(is_kept.ravel(), other_pattern.ravel())[0, 1]) < 0.005


def test_dropout_patterns_differ_between_outputs():
    scores = bilinear.scores({"weight": 0 * WEIGHT}, Q, K)
    is_kept = scores.attend(jnp.eye(9)[None], dropout_rate=0.5, key=KEY) > 0
    assert 0.35 < (is_kept[:, :, 0] == is_kept[:, :, 1]).mean() < 0.65


def test_dropout_takes_a_traced_rate_and_batched_keys():
    attend = jax.jit(lambda rate, key: SCORES.attend(V, dropout_rate=rate, key=key))
    assert_close(attend(0.0, KEY), SCORES.attend(V))
    assert_same(SCORES.attend(V, dropout_rate=0), SCORES.attend(V))
    assert np.isnan(attend(1.5, KEY)).all()
    keys = jax.random.split(KEY)
    expected = np.stack([SCORES.attend(V, dropout_rate=0.2, key=key) for key in keys])
    assert_close(jax.vmap(attend, (None, 0))(0.2, keys), expected)


def test_dropout_is_within_the_memory_bound():
    def attend(scores, values, _):
        return scores.attend(values, dropout_rate=0.1, key=KEY)

    workload = make_reduction_workload(attend, 8, 16_384, 16_384, 64, value_size=64)
    bounds = workload.compute_memory_bounds(64 * MIB)
    for function, bound in zip((workload.forward, workload.step), bounds, strict=True):
        assert measure_temporary_bytes(function, workload.arguments) <= bound


def test_padding_in_the_contrastive_loss(any_tiling):
    is_valid = ROW_WEIGHTS != 0

    def run(weight, q, k):
        q, k = (x + jnp.where(is_valid, 0, jnp.nan)[..., None] for x in (q, k))
        return bilinear.scores({"weight": weight}, q, k).contrastive_loss(weights=ROW_WEIGHTS)

    def reference(weight, q, k):
        loss = 0
        for batch, is_example in enumerate(is_valid):
            scores = jnp.einsum(
                "ni,oij,mj->onm", q[batch, is_example], weight, k[batch, is_example]
            )
            log_probabilities = jax.nn.log_softmax(scores, 1) + jax.nn.log_softmax(scores, 2)
            losses = -jnp.diagonal(log_probabilities, axis1=1, axis2=2).mean(0) / 2
            loss += losses @ ROW_WEIGHTS[batch, is_example]
        return loss / ROW_WEIGHTS.sum()

    check_against_float64(run, reference, WEIGHT, Q, K)
    assert SCORES.contrastive_loss(weights=np.zeros((1, 9))) == 0


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("has_indices", [False, True])
def test_sigmoid_targets_and_smoothing(has_indices, smoothing, any_tiling):
    targets = LABELS[..., None] == np.arange(9) if has_indices else TARGETS
    is_counted = np.broadcast_to(CAUSAL | (targets & has_indices), targets.shape)

    def run(q, k, pos_weight):
        scores = dot_scores(q, k)[..., 0].mask(causal=True)
        labels = LABELS if has_indices else TARGETS
        options = {"weights": ROW_WEIGHTS, "pos_weight": pos_weight, "label_smoothing": smoothing}
        return scores.binary_cross_entropy(labels, **options)

    def reference(q, k, pos_weight):
        soft_targets = targets * (1 - smoothing) + smoothing / 2
        losses = pos_weight * soft_targets * jax.nn.softplus(-q @ k.mT)
        losses += (1 - soft_targets) * jax.nn.softplus(q @ k.mT)
        pair_weights = is_counted * ROW_WEIGHTS[..., None]
        return (losses * pair_weights).sum() / pair_weights.sum()

    check_against_float64(run, reference, Q, K, jnp.float32(2))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda s, x: s.attend(x, dropout_rate=0.3, key=KEY),
        lambda s, _: s.contrastive_loss(weights=ROW_WEIGHTS[:, :8]),
        lambda s, _: s.binary_cross_entropy(TARGETS[:, :8, :8], label_smoothing=0.1),
    ],
    ids=["dropout", "padding", "targets"],
)
def test_on_a_mesh(reduce, spec, axis_type):
    def run(weight, x):
        return reduce(bilinear.scores({"weight": weight}, x, x)[..., 1], x)

    expected = compute_value_and_gradients(run, WEIGHT, Q[:, :8])
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    arguments = to_float64((WEIGHT, Q[:, :8]))
    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, (jax.P("model"), spec))
        assert_close(compute_value_and_gradients(run, *arguments), expected, 1e-4)


@pytest.mark.parametrize(
    "mistake, error, message",
    [
        (lambda: dot_scores(Q, K)[0], TypeError, r"only the index \[\.\.\., k\]"),
        (lambda: dot_scores(Q, K)[..., :1], TypeError, "only the index"),
        (lambda: dot_scores(Q, K)[..., True], TypeError, "only the index"),
        (lambda: dot_scores(Q, K)[..., 1], IndexError, "index 1 is out of range"),
        (lambda: SCORES[..., 0], TypeError, "no out axis"),
        (lambda: SCORES.sum(-2), ValueError, "axis must be None or -1"),
        (lambda: SCORES + np.ones((4, 9, 9, 1)), ValueError, r"shape \(\*, n, m\)"),
        (lambda: SCORES.attend(V, dropout_rate=0.1), TypeError, "needs a key"),
        (lambda: SCORES.attend(V, dropout_rate=1.0, key=KEY), ValueError, "dropout_rate must be"),
        (lambda: SCORES.attend(V, dropout_rate=-0.1, key=KEY), ValueError, "dropout_rate must be"),
        (lambda: SCORES.contrastive_loss(weights=np.ones(9)), ValueError, "weights must have"),
        (lambda: SCORES.binary_cross_entropy(TARGETS[0]), ValueError, "labels must have shape"),
    ],
)
def test_invalid_arguments_raise(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
