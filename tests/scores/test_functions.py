"""The functions that `map` and `mask` accept: their closures and their supported operations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from oracle import LAYERS, assert_close, make_inputs, sample_normal, to_float64

from funcnn import bilinear, dot_scores

QUERIES = sample_normal((9, 4))
KEYS = sample_normal((9, 4), seed=1)
ROWS, COLUMNS, _ = np.indices((9, 9, 1), sparse=True)
CAUSAL_MASK = np.tri(9, dtype=bool)[..., None]


def compute_value_and_grad(function, *arguments):
    argnums = range(len(arguments))
    step = jax.jit(jax.value_and_grad(function, argnums))
    return step(*arguments)


def compute_dense_scores(queries):
    return (queries @ KEYS.T)[..., None]


def make_identity_with_slope(slope):
    """Return an identity function whose custom derivative is `slope`."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity


def test_a_scalar_bias_applies_before_map_and_sum(any_tiling):
    params = LAYERS["bilinear"].params()
    x1, x2 = make_inputs((5,), (9,))
    scores = bilinear.scores(params, x1, x2) - 10
    dense = bilinear.pairwise(params, x1, x2) - 10
    assert_close(scores.sum(), dense.sum())
    assert_close(scores.map(jax.nn.softplus).sum(), jax.nn.softplus(dense).sum())


def test_captured_arrays_receive_gradients(any_tiling):
    def make_score_mod(scale, table, buckets):
        def modify_score(score, row, column):
            bucket = buckets[abs(row - column)]
            return score * scale + table[bucket]

        return modify_score

    def compute_lazy(queries, *captured):
        score_mod = make_score_mod(*captured)
        scores = dot_scores(queries, KEYS).map(score_mod, ROWS, COLUMNS)
        return scores.logsumexp().sum()

    def compute_dense(queries, *captured):
        score_mod = make_score_mod(*captured)
        scores = score_mod(compute_dense_scores(queries), ROWS, COLUMNS)
        return jax.nn.logsumexp(scores, axis=1).sum()

    def run_step(function):
        step = jax.jit(jax.value_and_grad(function, (0, 1, 2)))
        table = sample_normal((3,))
        buckets = jnp.arange(9) % 3
        return step(QUERIES, 0.5, table, buckets)

    assert_close(run_step(compute_lazy), run_step(compute_dense))


def test_the_gradient_of_a_bfloat16_table_accumulates_in_float32():
    x = jnp.zeros((600, 2))
    rows, columns, _ = np.indices((600, 600, 1), sparse=True)

    def compute_sum(table):
        def add_bias(score, row, column):
            return score + table[(row + column) % 2]

        return dot_scores(x, x).map(add_bias, rows, columns).sum()

    gradient = jax.grad(compute_sum)(jnp.zeros(2, "bfloat16"))
    assert_close(gradient, np.full(2, 180_000), 2**-8)


@pytest.mark.parametrize("bucket_count", [5, 2000])
def test_a_table_lookup_by_head_and_distance(bucket_count, any_tiling):
    queries = sample_normal((5, 9, 4))
    heads = np.array([0, 2, -1, 7, 1])[:, None, None]  # JAX wraps -1, and clamps 7
    rows, columns = np.indices((1, 9, 9), sparse=True)[1:]
    table = sample_normal((3, bucket_count, 2))

    def compute_actual(table):
        def add_bias(score, head, row, column):
            scale, bias = table[head, abs(row - column) % 5]
            return score * scale + bias

        scores = dot_scores(queries, KEYS[None])[..., 0].map(add_bias, heads, rows, columns)
        return scores.logsumexp().sum()

    def compute_expected(table):
        entries = table[heads.clip(max=2), abs(rows - columns) % 5]
        scores = (queries @ KEYS.T) * entries[..., 0] + entries[..., 1]
        return jax.nn.logsumexp(scores, -1).sum()

    actual = jax.value_and_grad(compute_actual)(table)
    assert_close(actual, jax.value_and_grad(compute_expected)(table))


def apply_optax_loss(weights, score, row, column):
    return optax.sigmoid_binary_cross_entropy(score * weights[0], row == column)


def apply_mlp(weights, score, row, column):
    hidden = jax.nn.gelu(weights * (row - column))
    return score + hidden @ weights


def apply_cond(weights, score, row, column):
    return lax.cond(row > column, jnp.sin, lambda x: x * weights[1], score)


def apply_loop(weights, score, row, column):
    return lax.fori_loop(0, 3, lambda index, x: jnp.tanh(x * weights[index]), score)


def apply_checkpoint(weights, score, row, column):
    return jax.checkpoint(lambda x: jnp.sin(x * weights[0]))(score)


def return_constant(weights, score, row, column):
    return 2


def ignore_score(weights, score, row, column):
    return weights[column % 3]


def apply_random_scale(weights, score, row, column):
    key = jax.random.key(9 * row + column)
    return score * jax.random.uniform(key)


SCORE_MODS = [
    apply_optax_loss,
    apply_mlp,
    apply_cond,
    apply_loop,
    apply_checkpoint,
    return_constant,
    ignore_score,
    apply_random_scale,
]


@pytest.mark.parametrize("score_mod", SCORE_MODS)
def test_any_scalar_function(score_mod):
    def compute_lazy(queries, weights):
        scores = dot_scores(queries, KEYS).mask(causal=True)
        return scores.map(partial(score_mod, weights), ROWS, COLUMNS).sum()

    def compute_dense(queries, weights):
        operands = jnp.broadcast_arrays(compute_dense_scores(queries), ROWS, COLUMNS)
        flat_operands = [operand.ravel() for operand in operands]
        scores = jax.vmap(partial(score_mod, weights))(*flat_operands)
        return scores.sum(dtype="float32", where=CAUSAL_MASK.ravel())

    weights = sample_normal((3,))
    actual = compute_value_and_grad(compute_lazy, QUERIES, weights)
    expected = compute_value_and_grad(compute_dense, QUERIES, weights)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "reduce_scores",
    [
        lambda scores: scores.sum(),
        lambda scores: jnp.sum(scores.attend(KEYS) ** 2),
    ],
    ids=["sum", "attend"],
)
def test_a_function_that_is_nan_on_the_masked_pairs(reduce_scores, any_tiling):
    def compute_loss(queries, weight, row_factors, *, is_clipped):
        def modify_score(score, row, column, factor):
            distance = row - column + 1
            if is_clipped:
                distance = distance.clip(1)
            return score * jnp.log(weight * factor * distance) + weight

        scores = dot_scores(queries, KEYS).mask(causal=True)
        return reduce_scores(scores.map(modify_score, ROWS, COLUMNS, row_factors))

    row_factors = 1 + abs(sample_normal((9, 1, 1)))
    arguments = (QUERIES, 0.7, row_factors)
    actual = compute_value_and_grad(partial(compute_loss, is_clipped=False), *arguments)
    expected = compute_value_and_grad(partial(compute_loss, is_clipped=True), *arguments)
    assert_close(actual, expected)


def test_a_new_lambda_recompiles_only_if_its_jaxpr_differs(caplog):
    def compute_actual(scale, table):
        scores = dot_scores(QUERIES, KEYS)
        scores = scores.map(lambda score, column: score * scale + table[column], COLUMNS)
        scores = scores.mask(lambda column: table[column] > 0, COLUMNS[..., 0])
        return scores.sum()

    def compute_expected(scale, table):
        table = to_float64(table)
        scores = to_float64(compute_dense_scores(QUERIES))[..., 0]
        scores = scores * scale + table
        return scores[:, table > 0].sum()

    first_table = sample_normal((9,))
    second_table = sample_normal((9,), seed=1)
    assert_close(compute_actual(2.0, first_table), compute_expected(2, first_table))
    with jax.log_compiles():
        actual = compute_actual(2.0, second_table)
    assert "Compiling" not in caplog.text
    assert_close(actual, compute_expected(2, second_table), 1e-6)
    actual = compute_actual(2.0001, first_table)
    assert_close(actual, compute_expected(2.0001, first_table), 1e-6)


def test_a_function_reads_the_current_value_of_its_closure():
    config = {"scale": 1.0}

    def scale_score(score):
        return score * config["scale"]

    unscaled_sum = dot_scores(QUERIES, KEYS).map(scale_score).sum()
    config["scale"] = 3.0
    scaled_sum = dot_scores(QUERIES, KEYS).map(scale_score).sum()
    assert_close(scaled_sum, 3 * unscaled_sum)


@pytest.mark.parametrize("slope", [2.0, 5.0])
def test_functions_that_differ_only_in_a_custom_derivative(slope):
    identity = make_identity_with_slope(slope)

    def compute_sum(queries):
        return dot_scores(queries, KEYS).map(identity).sum()

    dense_gradient = jax.grad(lambda queries: compute_dense_scores(queries).sum())(QUERIES)
    assert_close(jax.grad(compute_sum)(QUERIES), slope * dense_gradient)


@pytest.mark.parametrize("method_name", ["sum", "logsumexp"])
def test_a_custom_vjp(method_name):
    negate_gradient = jax.custom_vjp(lambda x: x)
    negate_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def compute_loss(queries, score_mod):
        scores = dot_scores(queries, KEYS).map(score_mod)
        return getattr(scores, method_name)().sum()

    actual = jax.grad(compute_loss)(QUERIES, negate_gradient)
    expected = -jax.grad(compute_loss)(QUERIES, lambda x: x)
    assert_close(actual, expected)


def test_map_composes():
    bias = sample_normal((9, 9, 1))
    scores = dot_scores(QUERIES, KEYS).map(jnp.tanh)
    scores = 2 * scores.T + bias
    scores = scores.map(jnp.multiply, 3.0).T
    dense = jnp.tanh(compute_dense_scores(QUERIES))
    expected = 3 * (2 * dense + bias.swapaxes(0, 1))
    assert_close(scores.dense(), expected)
    rows = np.array([1, 7])
    columns = np.array([4, 0])
    assert_close(scores.at(rows, columns), expected[rows, columns])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("score_mod", SCORE_MODS)
def test_a_function_under_a_mesh(score_mod, axis_type):
    def compute_sum(x, weights):
        scores = dot_scores(x, x)
        return scores.map(partial(score_mod, weights), ROWS[None], COLUMNS[None]).sum()

    x = sample_normal((4, 9, 4))
    weights = sample_normal((3,))
    expected = compute_value_and_grad(compute_sum, x, weights)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded_x = jax.device_put(x, jax.P("data"))
        replicated_weights = jax.device_put(weights, jax.P())
        actual = compute_value_and_grad(compute_sum, sharded_x, replicated_weights)
    assert_close(actual, expected)


def wrap_in_cond(function):
    return partial(lax.cond, True, function, function)


@pytest.mark.parametrize("wrap_function", [jax.checkpoint, wrap_in_cond])
def test_nan_on_masked_pairs_inside_a_nested_function(wrap_function):
    def compute_sum(wrapper, weights):
        def modify_score(score, row, column):
            return score * weights[0] * jnp.log(row - column + 1.0)

        scores = dot_scores(QUERIES, KEYS).mask(causal=True)
        return scores.map(wrapper(modify_score), ROWS, COLUMNS).sum()

    actual = compute_value_and_grad(partial(compute_sum, wrap_function), KEYS[0])
    expected = compute_value_and_grad(partial(compute_sum, lambda function: function), KEYS[0])
    assert_close(actual, expected)


@pytest.mark.parametrize("callback", [np.sin, np.exp])
def test_functions_that_differ_only_in_a_callback(callback):
    def modify_score(score):
        result = jax.pure_callback(callback, score, score, vmap_method="expand_dims")
        return jax.nn.relu(result)

    actual = dot_scores(QUERIES, KEYS).map(modify_score).sum()
    dense = to_float64(compute_dense_scores(QUERIES))
    assert_close(actual, callback(dense).clip(0).sum())


def test_a_custom_derivative_that_captures_a_tracer_raises():
    def compute_sum(slope):
        identity = make_identity_with_slope(slope)
        return dot_scores(QUERIES, KEYS).map(identity).sum()

    with pytest.raises(TypeError, match="pass that value to it as an argument"):
        jax.jit(compute_sum)(2.0)


def test_a_mask_function_preserves_the_dtype_of_its_operands():
    fractions = jnp.full((1, 9), 0.7, "bfloat16")
    scores = dot_scores(QUERIES, KEYS).mask(jnp.greater_equal, fractions, 0.7)
    assert_close(scores.sum(), compute_dense_scores(QUERIES).sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda score: 30 * jnp.tanh(score / 30),
        lambda score: jnp.exp(-abs(score)),
        lambda score: jnp.where(score > 0, score, 0),
        lambda score: score**0,
        lambda score: 1.0,
    ],
)
def test_a_nan_score_stays_nan(function):
    """At this size, XLA moves elementwise operations into its matmul and reduction library."""
    queries = sample_normal((4, 300, 16)).at[:, 7].set(np.nan)
    keys = sample_normal((4, 300, 16), seed=1)
    scores = dot_scores(queries, keys)[..., 0].map(function)
    expected = np.broadcast_to(np.arange(300) == 7, (4, 300))
    for result in (scores.logsumexp(), scores.sum(-1), scores.attend(keys)[..., 0]):
        np.testing.assert_array_equal(np.isnan(result), expected)
