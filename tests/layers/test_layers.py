"""Behavior that is specific to each pure layer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import (
    LAYERS,
    OUT,
    SIZES,
    assert_close,
    assert_same,
    make_inputs,
    sample_normal,
    to_float64,
)

from funcnn import biaffine, bilinear, grouped, linear, lowrank, mlp

KEY = jax.random.key(0)


def assert_uniform(values, bound):
    assert 0.97 * bound < np.abs(values).max() <= bound
    assert np.std(values) == pytest.approx(bound / math.sqrt(3), rel=0.1)


def append_ones_column(x):
    return np.pad(x, [(0, 0), (0, 1)], constant_values=1)


def test_bilinear_initialization_matches_pytorch():
    params = bilinear.init(KEY, (16, 9, 400))
    assert_uniform(params["weight"], bound=1 / 4)
    assert_uniform(params["bias"], bound=1 / 4)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_initialization_preserves_unit_variance(name, dtype):
    layer = LAYERS[name]
    options = layer.options
    if name == "bilinear":
        options = options | {"bias": False, "weight_init": bilinear.unit_variance}
    params = layer.pure.init(KEY, (48, 80, 30), dtype=dtype, **options)
    x1 = sample_normal((500, 48))
    x2 = sample_normal((500, 80))
    output = layer.pure.apply(params, x1, x2)
    assert np.std(output) == pytest.approx(1, rel=0.15)
    assert not np.any(params.get("bias", 0))


@pytest.mark.parametrize("name", ["lowrank", "grouped"])
@pytest.mark.parametrize("bias", [True, False])
def test_to_dense(name, bias):
    layer = LAYERS[name]
    params = layer.params(bias=bias)
    x1, x2 = make_inputs((3,))
    dense_params = layer.pure.to_dense(params)
    assert_close(bilinear.apply(dense_params, x1, x2), layer.expected(params, x1, x2))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("linear1", [True, False])
@pytest.mark.parametrize("linear2", [True, False])
def test_biaffine_dense_round_trip(bias, linear1, linear2):
    layer = LAYERS["biaffine"]
    params = layer.params(bias=bias, linear1=linear1, linear2=linear2)
    x1, x2 = make_inputs((3,))
    expected = layer.expected(params, x1, x2)
    assert_close(biaffine.apply(params, x1, x2), expected)

    dense_params = biaffine.to_dense(params)
    padded_x1 = append_ones_column(x1) if linear2 else x1
    padded_x2 = append_ones_column(x2) if linear1 else x2
    assert_close(bilinear.apply(dense_params, padded_x1, padded_x2), expected)

    # With both linear terms the dense weight has a constant term, which becomes a bias.
    default_bias = {"bias": jnp.zeros(OUT)} if linear1 and linear2 else {}
    assert_same(biaffine.from_dense(dense_params, linear1, linear2), default_bias | params)


@pytest.mark.parametrize("bias", [True, False])
def test_from_dense_preserves_the_constant_term(bias):
    layer = LAYERS["bilinear"]
    dense_params = layer.params((5, 7, 2), bias=bias)
    x1, x2 = make_inputs((3,))
    expected = layer.expected(dense_params, append_ones_column(x1), append_ones_column(x2))
    for from_dense in (biaffine.from_dense, jax.jit(biaffine.from_dense)):
        params = from_dense(dense_params)
        assert_close(biaffine.apply(params, x1, x2), expected)
    with pytest.raises(ValueError, match="no features"):
        biaffine.from_dense({"weight": np.ones((2, 1, 3))})


def test_from_dense_keys_do_not_depend_on_values():
    dense_params = {"weight": jnp.zeros((1, 3, 3))}
    eager_params = biaffine.from_dense(dense_params)
    jitted_params = jax.jit(biaffine.from_dense)(dense_params)
    assert_same(eager_params, jitted_params)


def test_invalid_rank_and_groups_raise():
    with pytest.raises(ValueError, match="rank must be at least 1"):
        lowrank.init(KEY, SIZES, rank=0)
    with pytest.raises(TypeError, match="groups must be an integer"):
        grouped.init(KEY, SIZES, groups=2.0)
    for groups in (3, 4):
        with pytest.raises(ValueError, match="must divide in1_features=4 and in2_features=6"):
            grouped.init(KEY, SIZES, groups=groups)


def test_linear_initialization_is_glorot_uniform():
    params = linear.init(KEY, (30, 66))
    assert_uniform(params["W"], bound=1 / 4)
    assert_same(params["b"], np.zeros((1, 66), "float32"))
    params_without_bias = linear.init(KEY, (30, 66), use_bias=False)
    assert_same(params_without_bias, {"W": params["W"]})


@pytest.mark.parametrize("batch_shape", [(), (3,), (4, 4), (2, 0)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_linear_rounds_once(batch_shape, dtype):
    weight = sample_normal((4, 5), dtype)
    bias = sample_normal((1, 5), dtype)
    x = sample_normal((*batch_shape, 4), dtype)
    with jax.numpy_dtype_promotion("strict"):
        output = linear.apply({"W": weight, "b": bias}, x)
    assert output.shape == (*batch_shape, 5)
    assert output.dtype == dtype
    expected = to_float64(x) @ to_float64(weight) + to_float64(bias)[0]
    epsilon = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(to_float64(output), expected, rtol=epsilon / 2, atol=1e-5)


def test_linear_rejects_invalid_shapes_and_keys():
    params = linear.init(KEY, (4, 5))
    with pytest.raises(ValueError, match="x must have 4 features on its last axis, got 1"):
        linear.apply(params, np.ones((3, 1)))
    with pytest.raises(ValueError, match=r"must have shape \(1, out=5\), got \(5,\)"):
        linear.apply(params | {"b": np.ones(5)}, np.ones(4))
    with pytest.raises(ValueError, match="unknown keys"):
        linear.apply(params | {"bias": np.ones(5)}, np.ones(4))


@pytest.mark.parametrize(
    "options, activation",
    [
        pytest.param({}, lambda x: np.maximum(x, 0), id="relu"),
        pytest.param({"activation": jnp.tanh}, np.tanh, id="tanh"),
    ],
)
def test_mlp_matches_numpy(options, activation):
    initial_params = mlp.init(KEY, (4, 7, 3, 5))
    params = jax.tree.map(lambda x: sample_normal(x.shape), initial_params)
    x = sample_normal((2, 4))
    *hidden_layers, output_layer = to_float64(params)
    hidden = to_float64(x)
    for layer in hidden_layers:
        hidden = activation(hidden @ layer["W"] + layer["b"])
    expected = hidden @ output_layer["W"] + output_layer["b"]
    assert len(params) == 3
    assert_close(mlp.apply(params, x, **options), expected)


def test_mlp_layers_are_initialized_independently():
    first_layer, second_layer = mlp.init(KEY, (4, 4, 4), use_bias=False)
    assert list(first_layer) == ["W"]
    assert not np.array_equal(first_layer["W"], second_layer["W"])


def test_mlp_rejects_invalid_sizes_and_params():
    with pytest.raises(ValueError, match="a hidden size must be at least 1"):
        mlp.init(KEY, (4, 0, 4))
    with pytest.raises(ValueError, match="shapes must be"):
        mlp.init(KEY, (4,))
    first_layer, _ = mlp.init(KEY, (4, 4, 4), use_bias=False)
    with pytest.raises(TypeError, match="the list that init returns"):
        mlp.apply(first_layer, np.ones(4))


def test_bfloat16_linear_under_nested_vmap():
    def apply_linear(weight, x):
        return linear.apply({"W": weight}, x)

    weights = sample_normal((2, 64, 48), "bfloat16")
    x = sample_normal((40, 64, 3), "bfloat16")
    apply_ensemble = jax.vmap(apply_linear, in_axes=(0, None))
    actual = jax.vmap(apply_ensemble, in_axes=(None, 2))(weights, x)
    expected = np.einsum("eio,bit->tebo", to_float64(weights), to_float64(x))
    assert_close(actual, expected, 2**-8)
