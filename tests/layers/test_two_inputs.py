"""The contract of every two-input layer. To test a new layer, add it to `LAYERS`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet
from oracle import (
    IN1,
    IN2,
    LAYERS,
    OUT,
    SIZES,
    assert_close,
    assert_same,
    make_inputs,
    make_step_function,
    pull_back,
    sample_normal,
    to_float64,
)

import funcnn
from funcnn import bilinear

KEY = jax.random.key(0)


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]


@pytest.mark.parametrize(
    "batch_shape1, batch_shape2",
    [
        ((3,), (3,)),
        ((), ()),
        ((), (2, 3)),
        ((3, 1), (3, 2)),
        ((0,), (0,)),
        ((2, 0), (2, 1)),
    ],
)
def test_values_and_gradients_match_the_oracle(layer, batch_shape1, batch_shape2):
    params = layer.params()
    x1, x2 = make_inputs(batch_shape1, batch_shape2)
    arguments = (params, x1, x2)
    expected = layer.expected(*arguments)
    cotangent = sample_normal(expected.shape)
    output, gradients = pull_back(layer.pure.apply, cotangent, *arguments)
    assert_close(output, expected)
    assert_close(gradients, layer.expected_gradients(cotangent, *arguments))


def test_tiled_pairwise_matches_the_oracle(layer, force_tiling):
    params = layer.params()
    x1, x2 = make_inputs((2, 3), (2, 7))
    assert "while" in layer.pure.pairwise.lower(params, x1, x2).as_text()
    cotangent = sample_normal((2, 3, 7, OUT))
    output, gradients = pull_back(layer.pure.pairwise, cotangent, params, x1, x2)

    broadcast_arguments = (params, x1[:, :, None], x2[:, None])
    assert_close(output, layer.expected(*broadcast_arguments))
    expected_gradients = layer.expected_gradients(cotangent, *broadcast_arguments)
    params_gradient, x1_gradient, x2_gradient = expected_gradients
    assert_close(gradients, (params_gradient, x1_gradient[:, :, 0], x2_gradient[:, 0]))


def test_axes_of_size_one_are_preserved(layer):
    params = layer.params((IN1, IN2, 1))
    x1, x2 = make_inputs((1, 9), (1, 7))
    output = layer.pure.pairwise(params, x1, x2)
    assert output.shape == (1, 9, 7, 1)
    assert_close(output, layer.expected(params, x1[:, :, None], x2[:, None]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_dtypes_are_rounded_once_at_highest_precision(layer, dtype, force_tiling):
    params = layer.params(dtype=dtype)
    x1, x2 = make_inputs((7,), dtype=dtype)
    arguments = (params, x1, x2)
    cotangent = sample_normal((7, OUT), dtype)
    apply = functools.partial(layer.pure.apply, precision="highest")
    with jax.numpy_dtype_promotion("strict"):
        output, gradients = pull_back(apply, cotangent, *arguments)
    leaves = jax.tree.leaves((output, gradients))
    assert {leaf.dtype.name for leaf in leaves} == {dtype}

    epsilon = float(jnp.finfo(dtype).eps)
    expected = layer.expected(*arguments)
    np.testing.assert_allclose(to_float64(output), expected, rtol=epsilon / 2, atol=1e-5)
    assert_close(gradients, layer.expected_gradients(cotangent, *arguments), epsilon)


# The plans for these sizes start with different matmuls.
@pytest.mark.parametrize("sizes", [SIZES, (IN1, IN2, 200)])
def test_bfloat16_is_rounded_once_without_tiling(layer, sizes):
    params = layer.params(sizes, "bfloat16")
    x1, x2 = make_inputs((30,), dtype="bfloat16")
    output = layer.pure.apply(params, x1, x2, precision="highest")
    expected = layer.expected(params, x1, x2)
    np.testing.assert_allclose(to_float64(output), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    "params_dtype, inputs_dtype, output_dtype",
    [
        ("float32", "bfloat16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float32", "complex64", "complex64"),
        ("complex64", "complex64", "complex64"),
    ],
)
def test_output_dtype_is_promoted_and_gradient_dtypes_match_arguments(
    layer, params_dtype, inputs_dtype, output_dtype
):
    params = layer.params(dtype=params_dtype)
    x1, x2 = make_inputs((3,), dtype=inputs_dtype)
    arguments = (params, x1, x2)
    cotangent = sample_normal((3, OUT), output_dtype)
    output, gradients = pull_back(layer.pure.apply, cotangent, *arguments)
    assert output.dtype == output_dtype
    assert_close(output, layer.expected(*arguments))
    gradient_dtypes = jax.tree.map(jnp.result_type, gradients)
    argument_dtypes = jax.tree.map(jnp.result_type, arguments)
    assert gradient_dtypes == argument_dtypes


def test_numpy_and_integer_inputs(layer):
    params = layer.params()
    x1 = np.arange(3 * IN1).reshape(3, IN1)
    x2 = np.linspace(-1, 1, IN2)
    output = layer.pure.apply(params, x1, x2)
    assert output.dtype == "float32"
    assert_close(output, layer.expected(params, x1, x2))


def test_float64(layer, force_tiling):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        layer.pure.init(KEY, SIZES, dtype="float64", **layer.options)
    with jax.enable_x64():
        params = layer.params(dtype="float64")
        x1, x2 = make_inputs((7,), dtype="float64")
        output = layer.pure.apply(params, x1, x2)
        assert_close(output, layer.expected(params, x1, x2), 1e-13)


def test_precision_applies_to_every_matmul(layer):
    def apply_with_context(*arguments):
        with jax.default_matmul_precision("highest"):
            return layer.pure.apply(*arguments)

    apply_with_keyword = functools.partial(layer.pure.apply, precision="highest")
    params = layer.params()
    x1, x2 = make_inputs((3,))
    arguments = (params, x1, x2)
    for function in (apply_with_context, apply_with_keyword):
        step = jax.jit(make_step_function(function))
        lines = step.lower(*arguments).as_text().splitlines()
        matmuls = [line for line in lines if "dot_general" in line]
        assert matmuls
        assert all("[HIGHEST, HIGHEST]" in line for line in matmuls)


def test_plain_dots_supports_checkify_and_jet(layer):
    apply = layer.pure.apply
    params = layer.params()
    x1, x2 = make_inputs((3,))
    expected = apply(params, x1, x2)
    with funcnn.plain_dots():
        assert "funcnn_contract" not in str(jax.make_jaxpr(apply)(params, x1, x2))
        checked_apply = checkify.checkify(apply, checkify.float_checks)
        error, _ = checked_apply(params, x1 * jnp.nan, x2)
        assert "nan" in error.get()
        output, (derivative,) = jet.jet(lambda x: apply(params, x, x2), (x1,), ((x1,),))
    assert_close(output, expected)
    expected_derivative = layer.expected(params, 2 * x1, x2) - layer.expected(params, x1, x2)
    assert_close(derivative, expected_derivative)
    assert "funcnn_contract" in str(jax.make_jaxpr(apply)(params, x1, x2))


@pytest.mark.parametrize(
    "shape1, shape2, message",
    [
        ((2, 1), (2, IN2), f"x1 must have {IN1} features on its last axis, got 1"),
        ((2, IN1), (2, 1), f"x2 must have {IN2} features on its last axis, got 1"),
        ((2, IN2), (2, IN1), f"x1 must have {IN1} features on its last axis, got {IN2}"),
        ((), (IN2,), "got a scalar"),
        ((3, IN1), (3, 3, IN2), "x1[:, None]"),
        ((3, 3, 2, IN1), (3, IN2), "x2[:, None, None]"),
        ((2, IN1), (3, IN2), "use pairwise"),
    ],
)
def test_invalid_input_shapes_raise(layer, shape1, shape2, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        layer.pure.apply(layer.params(), np.ones(shape1), np.ones(shape2))


@pytest.mark.parametrize(
    "shape1, shape2, message",
    [
        ((IN1,), (IN2,), "same rank"),
        ((2, 3, IN1), (2, IN2), "same rank"),
        ((2, 3, IN1), (4, 5, IN2), "before the rows"),
        ((3, 1), (5, IN2), f"x1 must have {IN1} features"),
    ],
)
def test_invalid_pairwise_shapes_raise(layer, shape1, shape2, message):
    with pytest.raises(ValueError, match=message):
        layer.pure.pairwise(layer.params(), np.ones(shape1), np.ones(shape2))


def test_invalid_params_and_input_types_raise(layer):
    apply = layer.pure.apply
    params = layer.params()
    x1, x2 = make_inputs((3,))
    with pytest.raises(ValueError, match=r"unknown keys \['bais'\]"):
        apply(params | {"bais": params["bias"]}, x1, x2)
    with pytest.raises(ValueError, match="params lacks"):
        apply({"bias": params["bias"]}, x1, x2)
    with pytest.raises(ValueError, match=rf"shape \(out={OUT}\), got \(1,\)"):
        apply(params | {"bias": np.ones(1)}, x1, x2)
    with pytest.raises(TypeError, match=r"bias.*got NoneType"):
        apply(params | {"bias": None}, x1, x2)
    with pytest.raises(TypeError, match="params must be the dict"):
        apply(list(params.values()), x1, x2)
    with pytest.raises(TypeError, match="x2 must be a JAX or NumPy array, got list"):
        apply(params, x1, [1.0] * IN2)


@pytest.mark.parametrize(
    "sizes, options, error, message",
    [
        ((0, 4, 2), {}, ValueError, "in1_features must be at least 1, got 0"),
        ((4, 0, 2), {}, ValueError, "in2_features"),
        ((4, 4, -1), {}, ValueError, "out_features"),
        ((4.0, 4, 2), {}, TypeError, "in1_features must be an integer, got 4.0"),
        ((True, 4, 2), {}, TypeError, "in1_features"),
        (SIZES, {"dtype": "int32"}, TypeError, "dtype must be a floating-point"),
        (SIZES, {"bias": "no"}, TypeError, "bias must be True or False"),
    ],
)
def test_invalid_sizes_and_options_raise(layer, sizes, options, error, message):
    with pytest.raises(error, match=message):
        layer.pure.init(KEY, sizes, **layer.options, **options)
    with pytest.raises(error, match=message):
        layer.cls(*sizes, **layer.options, **options)


def test_init(layer):
    numpy_sizes = tuple(map(np.int64, SIZES))
    init_params = functools.partial(layer.pure.init, KEY, numpy_sizes, **layer.options)
    params = init_params()
    bfloat16_params = jax.tree.map(lambda x: x.astype("bfloat16"), params)
    assert_same(init_params(dtype="bfloat16"), bfloat16_params)
    del params["bias"]
    assert_same(init_params(bias=False), params)
    first_weight, *_ = init_params(weight_init=jax.nn.initializers.ones).values()
    assert (first_weight == 1).all()

    with pytest.raises(ValueError, match="initializer must return shape"):
        init_params(weight_init=lambda key, shape, dtype: jnp.ones(1))
    with pytest.raises(ValueError, match="shapes must be the feature sizes"):
        layer.pure.init(KEY, (4, 6), **layer.options)
    with pytest.raises(TypeError, match="key must be a random key"):
        layer.pure.init(SIZES, KEY, **layer.options)


@pytest.mark.parametrize("bias", [True, False])
def test_class_matches_pure_layer(layer, bias):
    model = layer.cls(*SIZES, bias, key=KEY, **layer.options)
    params = layer.pure.init(KEY, SIZES, bias=bias, **layer.options)
    x1, x2 = make_inputs((3,))
    assert_same(model.state_dict(), params)
    assert_same(model(x1, x2), layer.pure.apply(params, x1, x2))
    assert_same(model.pairwise(x1, x2), layer.pure.pairwise(params, x1, x2))
    assert_close(model(x1, x2), layer.expected(params, x1, x2))

    compute_gradients = jax.jit(jax.grad(lambda model: model(x1, x2).sum()))
    gradients = compute_gradients(model)
    params_gradient, _, _ = layer.expected_gradients(1, params, x1, x2)
    assert_close(gradients.state_dict(), params_gradient)
    assert len(jax.tree.leaves(model)) == len(params)
    assert (model.bias is not None) == bias
    assert f"out_features={OUT}, bias={bias}" in repr(model)

    model.reset_parameters()
    initial_weight, *_ = params.values()
    reset_weight, *_ = model.parameters()
    assert not np.array_equal(reset_weight, initial_weight)
    model.reset_parameters(key=KEY)
    assert_same(model.state_dict(), params)


def test_default_precision_is_resolved_at_trace_time():
    params = LAYERS["bilinear"].params()
    traced = jax.jit(bilinear.apply).trace(params, *make_inputs((3,)))
    with jax.default_matmul_precision("highest"):
        lowered_text = traced.lower().as_text()
    assert "HIGHEST" not in lowered_text or jax.default_backend() != "cpu"


@pytest.mark.parametrize(
    "shape1, shape2, suggestion",
    [
        ((2, 4), (2, 9, 6), "x1[:, None]"),
        ((2, 5, 4), (9, 6), "x2[None]"),
    ],
)
def test_pairwise_error_suggests_indexing_that_preserves_batch_axes(shape1, shape2, suggestion):
    params = LAYERS["bilinear"].params()
    with pytest.raises(ValueError, match=re.escape(suggestion)):
        bilinear.pairwise(params, np.ones(shape1), np.ones(shape2))


def test_unknown_keyword_raises(layer):
    with pytest.raises(TypeError, match="unexpected keyword argument 'activation'"):
        layer.pure.apply(layer.params(), *make_inputs((3,)), activation=jnp.tanh)


def test_checkify_detects_nan_generated_by_a_layer():
    checked_apply = checkify.checkify(bilinear.apply, checkify.float_checks)
    params = {"weight": jnp.zeros((1, 2, 2))}
    error, _ = checked_apply(params, jnp.full(2, jnp.inf), jnp.ones(2))
    assert "nan" in error.get()


def test_unused_gradients_are_not_computed(force_tiling):
    def compute_loss(*arguments):
        return bilinear.apply(*arguments).sum()

    def compute_bias_gradient(*arguments):
        params_gradient, _, _ = jax.grad(compute_loss, argnums=(0, 1, 2))(*arguments)
        return params_gradient["bias"]

    params = LAYERS["bilinear"].params()
    lowered = jax.jit(compute_bias_gradient).lower(params, *make_inputs((30,)))
    assert "dot_general" not in lowered.as_text()
