"""Large, nonzero-mean and half-precision inputs, and NaN in padding."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import LAYERS, assert_close, make_inputs, sample_normal, to_float64

import funcnn
from funcnn import bilinear, dot_scores

X1 = sample_normal((5, 4))
X2 = sample_normal((9, 4))
LABELS = np.array([0, 6, 2, 1, 3])
KEY_MASK = np.arange(9) < 7
QUERY_MASK = np.arange(5) < 4

# Each takes the scores and the attention values.
REDUCTIONS = {
    "attend": lambda scores, values: scores.attend(values),
    "logsumexp": lambda scores, _: scores.logsumexp(),
    "mean loss": lambda scores, _: scores.cross_entropy(LABELS, label_smoothing=0.1),
    "losses": lambda scores, _: scores.cross_entropy(LABELS, reduction="none"),
    "top_k": lambda scores, _: scores.top_k(2)[0],
    "dense": lambda scores, _: jnp.exp(scores.dense()),
}


def run_step(function, *arguments):
    """Return a scalar loss of the output of `function`, and its gradient for every argument."""

    def compute_loss(*arguments):
        output = function(*arguments).astype("float32")
        return jnp.sin(output).sum()

    argnums = range(len(arguments))
    step = jax.jit(jax.value_and_grad(compute_loss, argnums))
    return step(*arguments)


def compute_relative_error(actual, expected):
    expected = to_float64(expected)
    difference = to_float64(actual) - expected
    return np.linalg.norm(difference) / np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("row_count, column_count", [(7, 7), (1, 7), (7, 700)])
def test_large_scores_with_a_scale(dtype, row_count, column_count, any_tiling):
    x = jnp.full((column_count, 48), 5e4, dtype)
    bias = np.full((1, column_count, 1), 0.3, "float32")
    scores = dot_scores(x[:row_count], x) / 48**0.5 + bias
    assert_close(scores.attend(jnp.ones_like(x)), np.ones((row_count, 1, 48)))
    labels = np.zeros(row_count, int)
    assert_close(scores.cross_entropy(labels), np.log(column_count))
    expected_score = to_float64(x[0, 0]) ** 2 * 48**0.5
    assert_close(scores.logsumexp(), np.full((row_count, 1), expected_score))


@pytest.mark.parametrize("column_count", [300, 301, 5000])
def test_bfloat16_attention_with_nonzero_means(column_count):
    queries = sample_normal((400, 64), "bfloat16")
    keys = sample_normal((column_count, 64), "bfloat16", seed=1) + 4
    values = sample_normal((column_count, 64), "bfloat16", seed=2) + 4
    cotangent = sample_normal((400, 64), "bfloat16", seed=3)

    def compute_query_gradient(attention_function, dtype):
        def compute_output(queries):
            return attention_function(queries, keys.astype(dtype), values.astype(dtype))

        _, pull_back = jax.vjp(compute_output, queries.astype(dtype))
        (gradient,) = pull_back(cotangent.astype(dtype))
        return gradient

    def attend_with_funcnn(queries, keys, values):
        scores = dot_scores(queries, keys) / 8
        return scores.attend(values)[:, 0]

    def attend_with_jax(*arrays):
        single_head_arrays = [array[:, None] for array in arrays]
        return jax.nn.dot_product_attention(*single_head_arrays)[:, 0]

    actual = compute_query_gradient(attend_with_funcnn, "bfloat16")
    baseline = compute_query_gradient(attend_with_jax, "bfloat16")
    expected = compute_query_gradient(attend_with_jax, "float32")
    baseline_error = compute_relative_error(baseline, expected)
    assert compute_relative_error(actual, expected) < 3 * baseline_error


@pytest.mark.parametrize("column_count", [10, 20_000])
@pytest.mark.parametrize(
    "weight, loss_scale",
    [
        (None, 1),
        (1e-8, 1),
        (1e6, 1),
        (None, 1024),
    ],
)
def test_a_float16_mean_loss(column_count, weight, loss_scale):
    row_count = 16_384 if column_count == 10 else 300
    queries = jnp.ones((row_count, 4), "float16")
    keys = jnp.zeros((column_count, 4), "float16")
    labels = np.zeros(row_count, int)
    weights = None if weight is None else jnp.full(row_count, weight)

    def compute_loss(keys):
        scores = dot_scores(queries, keys) / 0.07
        return loss_scale * scores.cross_entropy(labels, weights=weights)

    gradient = jax.grad(compute_loss)(keys)
    is_label = np.arange(column_count) == 0
    expected = loss_scale * (1 / column_count - is_label) / 0.07
    np.testing.assert_allclose(to_float64(gradient[:, 0]), expected, rtol=1e-3)


@pytest.mark.parametrize("scale", [1e5, 1e7])
@pytest.mark.parametrize("row_count, column_count", [(1031, 3001), (1, 70_001)])
def test_forward_and_backward_passes_round_large_scores_identically(scale, row_count, column_count):
    queries = sample_normal((row_count, 100))
    keys = sample_normal((column_count, 100))
    values = sample_normal((column_count, 100), seed=1)

    def compute_mean(values):
        scores = dot_scores(queries, keys) * scale
        return scores.attend(values).mean()

    gradient = jax.grad(compute_mean)(values)
    assert_close(to_float64(gradient).sum(), 1)


@pytest.mark.parametrize("operation", ["attend", "output"])
def test_bfloat16_gradients_under_plain_dots(operation):
    def compute_output(x1, x2, weight):
        params = {"weight": weight}
        if operation == "attend":
            return bilinear.scores(params, x1, x2).attend(x2)
        return bilinear.apply(params, x1, x2, output=np.arange(9) % 3)

    x1 = X2.astype("bfloat16")
    x2 = x1[::-1]
    weight = sample_normal((3, 4, 4), "bfloat16")
    with funcnn.plain_dots():
        actual = run_step(compute_output, x1, x2, weight)
    expected = run_step(compute_output, x1, x2, weight)
    assert_close(actual, expected, 3e-2)


@pytest.mark.parametrize("reduction_name", REDUCTIONS)
@pytest.mark.parametrize("layer_name", ["biaffine", "lowrank"])
def test_nan_in_masked_columns_has_no_effect(layer_name, reduction_name, any_tiling):
    layer = LAYERS[layer_name]

    def compute_output(params, x1, x2, scale):
        scores = layer.pure.scores(params, x1, x2) * scale
        return REDUCTIONS[reduction_name](scores.mask(KEY_MASK[None]), x2)

    params = layer.params((4, 6, 2))
    x1, x2 = make_inputs((5,), (9,))
    padded_x2 = x2.at[7].set(np.nan).at[8].set(np.inf)
    actual = run_step(compute_output, params, x1, padded_x2, 0.1)
    expected = run_step(compute_output, params, x1, x2, 0.1)
    assert_close(actual, expected)


def test_nan_in_an_unmasked_value_propagates(any_tiling):
    values = X2.at[4, 0].set(np.nan)
    output = dot_scores(X2, X2).mask(causal=True).attend(values)
    assert np.isnan(output[:, 0, 0]).tolist() == [False] * 4 + [True] * 5


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_a_row_of_weight_zero_has_no_effect(reduction, any_tiling):
    def compute_loss(params, x1, x2, scale):
        scores = bilinear.scores(params, x1, x2) * scale
        return scores.cross_entropy(LABELS, weights=QUERY_MASK, reduction=reduction)

    params = LAYERS["bilinear"].params((4, 6, 2))
    x1, x2 = make_inputs((5,), (9,))
    padded_x1 = x1.at[4].set(np.nan)
    actual = run_step(compute_loss, params, padded_x1, x2, 0.1)
    expected = run_step(compute_loss, params, x1, x2, 0.1)
    assert_close(actual, expected)


def test_nan_in_a_row_of_weight_zero_has_no_effect_on_the_sigmoid_loss():
    def compute_loss(x1, x2, pos_weight):
        scores = dot_scores(x1, x2)
        return scores.binary_cross_entropy(LABELS, weights=QUERY_MASK, pos_weight=pos_weight)

    padded_x1 = X1.at[4].set(np.nan)
    actual = run_step(compute_loss, padded_x1, X2, 2.0)
    expected = run_step(compute_loss, X1, X2, 2.0)
    assert_close(actual, expected)


def test_a_zero_weight_receives_a_gradient():
    scores = dot_scores(X1, X2)

    def compute_loss(weights):
        return scores.cross_entropy(LABELS, weights=weights, reduction="sum")

    gradient = jax.grad(compute_loss)(QUERY_MASK * 1.0)
    row_losses = scores.cross_entropy(LABELS, reduction="none")
    assert_close(gradient, row_losses[:, 0])


@pytest.mark.parametrize("row_state", ["masked", "not gathered"])
def test_an_invalid_output_index_in_an_unused_row_has_no_effect(row_state):
    params = LAYERS["bilinear"].params()
    x1, x2 = make_inputs((5,), (9,))

    def run_with_last_index(last_index):
        output_indices = np.array([0, 1, 2, 3, last_index])

        def reduce_scores(params, x1, x2, scale):
            scores = bilinear.scores(params, x1, x2, output=output_indices) * scale
            if row_state == "masked":
                return scores.T.mask(QUERY_MASK[None]).logsumexp()
            return scores.at(np.arange(4), LABELS[:4])

        return run_step(reduce_scores, params, x1, x2, 0.1)

    assert_close(run_with_last_index(-1), run_with_last_index(4))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_bias_of_negative_infinity_before_a_scale(name, any_tiling):
    bias = np.where(KEY_MASK, 0.5, -np.inf)[None, :, None]
    reduce_scores = REDUCTIONS["losses" if name == "mean loss" else name]

    def reduce_with_bias(x1, scale):
        scores = dot_scores(x1, X2) + bias
        return reduce_scores(scores * scale, X2)

    def reduce_with_mask(x1, scale):
        scores = dot_scores(x1, X2) + 0.5
        return reduce_scores(scores.mask(KEY_MASK[None]) * scale, X2)

    actual = run_step(reduce_with_bias, X1, 0.7)
    expected = run_step(reduce_with_mask, X1, 0.7)
    assert_close(actual, expected)


def test_top_k_of_a_row_with_an_invalid_output_index():
    params = LAYERS["bilinear"].params()
    x1, x2 = make_inputs((3,), (9,))
    scores = bilinear.scores(params, x1, x2, output=np.array([0, -1, 2]))
    top_scores, top_columns = scores.top_k(2)
    assert np.isnan(top_scores[1]).all()
    assert (top_columns[1] == -1).all()
    assert (top_columns[::2] >= 0).all()


@pytest.mark.parametrize("dtype", ["int8", "bool", "bfloat16"])
def test_queries_and_keys_have_the_dtype_of_the_scores(dtype):
    x = jnp.full((3, 2), 100, dtype)
    with jax.numpy_dtype_promotion("strict"):
        scores = dot_scores(x, x) + np.zeros((1, 3, 1), "float32")
        dot_products = scores.queries[:, 0] @ scores.keys[:, 0].T
        assert_close(dot_products, scores.dense()[..., 0])
    assert scores.queries.dtype == "float32"
    assert scores.keys.dtype == "float32"


@pytest.mark.parametrize("make_context", [contextlib.nullcontext, jax.disable_jit])
def test_an_array_as_the_left_operand(make_context):
    scores = dot_scores(X1, X2)

    def apply_arithmetic(scores, log_scale, bias):
        return 1 - (bias + jnp.exp(log_scale) * scores)

    @jax.jit
    def compute_actual(log_scale, bias):
        return apply_arithmetic(scores, log_scale, bias).dense()

    log_scale = jnp.array(0.3)
    bias = sample_normal((1, 9, 1))
    with make_context():
        actual = compute_actual(log_scale, bias)
    assert_close(actual, apply_arithmetic(scores.dense(), log_scale, bias))
    assert not hasattr(scores, "dtype")
    assert not hasattr(scores, "ndim")


@pytest.mark.parametrize("name", REDUCTIONS)
def test_float32_is_not_promoted_in_64_bit_mode(name, any_tiling):
    with jax.enable_x64():
        scores = dot_scores(X1, X2) + np.ones((1, 9, 1))
        scores = scores / np.sqrt(4)
        output, pull_back = jax.vjp(lambda scale: REDUCTIONS[name](scores * scale, X2), 0.5)
        assert output.dtype == "float32"
        assert np.isfinite(pull_back(output)).all()


@pytest.mark.parametrize("name", REDUCTIONS)
def test_no_tracer_leaks(name, request):
    def compute_output(x2):
        scores = dot_scores(X1, x2) / 2
        return REDUCTIONS[name](scores.mask(KEY_MASK[None]), x2)

    gc.freeze()  # otherwise each leak check traverses every object that earlier tests cached
    request.addfinalizer(gc.unfreeze)
    with jax.checking_leaks():
        loss, _ = run_step(compute_output, X2)
    assert np.isfinite(loss)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_debug_nans_does_not_raise(name):
    def compute_output(x2):
        params = {"weight": jnp.ones((2, 4, 4))}
        scores = bilinear.scores(params, X1, x2, output=LABELS % 2)
        scores = scores.mask(exclude=np.full((5, 1), 8))
        return REDUCTIONS[name](scores / 9, x2)

    with jax.debug_nans(), jax.disable_jit():
        actual = run_step(compute_output, X2)
    assert_close(actual, run_step(compute_output, X2))
