"""The tiled contraction under JAX's transformations, against `jnp.einsum` under the same."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from oracle import LAYERS, assert_close, make_inputs, make_step_function, sample_normal

from funcnn import bilinear

pytestmark = pytest.mark.usefixtures("force_tiling")


def apply_reference(params, x1, x2):
    """Apply, with `jnp.einsum`, the layer that the keys and shapes of `params` identify."""
    if "factor1" in params:
        factors = [params[key] for key in ("factor1", "factor2", "factor_out")]
        output = jnp.einsum("bi,bj,ir,jr,ro->bo", x1, x2, *factors)
    elif params["weight"].ndim == 4:
        group_count = params["weight"].shape[1]
        groups1 = x1.reshape(len(x1), group_count, -1)
        groups2 = x2.reshape(len(x2), group_count, -1)
        output = jnp.einsum("bgi,ogij,bgj->bo", groups1, params["weight"], groups2)
    else:
        output = jnp.einsum("bi,oij,bj->bo", x1, params["weight"], x2)
    if "weight1" in params:
        output += x1 @ params["weight1"].T + x2 @ params["weight2"].T
    return output + params["bias"][None]


def add_batch_axis(tree, axis=0):
    """Stack three different functions of each leaf along a new `axis`."""
    return jax.tree.map(lambda x: jnp.stack([x, -2 * x, x * x], axis), tree)


def make_loss_function(function):
    return lambda *arguments: jnp.sin(function(*arguments) / 10).sum()


def compute_jvp(function, *arguments):
    tangents = jax.tree.map(jnp.cos, arguments)
    return jax.jvp(function, arguments, tangents)


def differentiate_gradient_penalty(function, *arguments):
    def compute_penalty(*arguments):
        gradient = jax.grad(make_loss_function(function), argnums=1)(*arguments)
        return jnp.sum(gradient**2)

    return jax.grad(compute_penalty, argnums=(0, 1, 2))(*arguments)


def compute_hessian(function, params, x1, x2):
    return jax.hessian(make_loss_function(function), argnums=1)(params, x1, x2)


def compute_ensemble_gradients(function, params, x1, x2):
    apply_ensemble = jax.vmap(function, in_axes=(0, None, None))
    return make_step_function(apply_ensemble)(add_batch_axis(params), x1, x2)


def differentiate_checkpoint_in_scan(function, *arguments):
    def run_scan(params, x1, x2):
        def run_iteration(carry, x2):
            output = jax.checkpoint(function)(params, carry, x2)
            next_carry = jnp.tanh(output[:, : carry.shape[1]] / 10)
            return next_carry, output

        _, outputs = jax.lax.scan(run_iteration, x1, add_batch_axis(x2))
        return outputs

    return make_step_function(run_scan)(*arguments)


def compute_per_example_gradients(function, params, x1, x2):
    step = jax.vmap(make_step_function(function), in_axes=(None, 0, 0))
    return step(params, x1[:, None], x2[:, None])


def differentiate_nested_vmap(function, params, x1, x2):
    map_over_x1 = jax.vmap(function, in_axes=(None, 1, None))
    map_over_both = jax.vmap(map_over_x1, in_axes=(None, None, 2), out_axes=1)
    batched_x1 = add_batch_axis(x1, axis=1)
    batched_x2 = add_batch_axis(x2, axis=2)
    return make_step_function(map_over_both)(params, batched_x1, batched_x2)


def differentiate_vmap_over_bias(function, params, x1, x2):
    param_axes = {"weight": None, "bias": 0}
    map_over_bias = jax.vmap(function, in_axes=(param_axes, None, None))
    params = params | {"bias": add_batch_axis(params["bias"])}
    return make_step_function(map_over_bias)(params, x1, x2)


def compute_jacobians(function, params, x1, x2):
    x2_jacobian = jax.jacfwd(function, argnums=2)(params, x1, x2)
    params_jacobian = jax.jacrev(function)(params, x1, x2)
    return x2_jacobian, params_jacobian


def compute_hessian_vector_product(function, *arguments):
    return compute_jvp(make_step_function(function), *arguments)


def transpose_linearization(function, params, x1, x2):
    output, linearized = jax.linearize(lambda x: function(params, x, x2), x1)
    return jax.linear_transpose(linearized, x1)(output)


def differentiate_repeated_input(function, params, x1, x2):
    square_weight = params["weight"][:, :, : x1.shape[1]]
    params = params | {"weight": square_weight}
    compute_loss = make_loss_function(function)
    return jax.grad(lambda x: compute_loss(params, x, x))(x1)


def differentiate_cond(function, *arguments):
    def negate_output(*arguments):
        return -function(*arguments)

    def run_cond(params, x1, x2):
        return jax.lax.cond(x1[0, 0] < 100, function, negate_output, params, x1, x2)

    return make_step_function(run_cond)(*arguments)


ALL_LAYER_TRANSFORMS = [
    compute_jvp,
    differentiate_gradient_penalty,
    compute_hessian,
    compute_ensemble_gradients,
    differentiate_checkpoint_in_scan,
]
BILINEAR_TRANSFORMS = [
    compute_per_example_gradients,
    differentiate_nested_vmap,
    differentiate_vmap_over_bias,
    compute_jacobians,
    compute_hessian_vector_product,
    transpose_linearization,
    differentiate_repeated_input,
    differentiate_cond,
]


@pytest.mark.parametrize(
    "name, transform",
    [
        *itertools.product(LAYERS, ALL_LAYER_TRANSFORMS),
        *itertools.product(["bilinear"], BILINEAR_TRANSFORMS),
    ],
)
def test_transformation(name, transform):
    layer = LAYERS[name]
    arguments = (layer.params(), *make_inputs((8,)))
    run_transformed = jax.jit(transform, static_argnums=0)
    actual = run_transformed(layer.pure.apply, *arguments)
    expected = run_transformed(apply_reference, *arguments)
    assert_close(actual, expected, 1e-4)


def test_without_jit():
    arguments = (LAYERS["bilinear"].params(), *make_inputs((8,)))
    expected = jax.jit(make_step_function(apply_reference))(*arguments)
    step = make_step_function(bilinear.apply)
    assert_close(step(*arguments), expected)
    with jax.disable_jit():
        assert_close(step(*arguments), expected)


def test_debug_nans():
    x1, x2 = make_inputs((2,))
    weight = sample_normal((3, 4, 6)).at[0].set(jnp.inf)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        bilinear.apply({"weight": weight}, x1 * 0, x2)
