"""The two-input layers, each with its formula as a float64 NumPy loop."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funcnn import biaffine, bilinear, grouped, lowrank, nn

IN1 = 4
IN2 = 6
OUT = 5
SIZES = (IN1, IN2, OUT)


def compute_bilinear_row(params, x1, x2):
    return np.array([x1 @ matrix @ x2 for matrix in params["weight"]])


def compute_biaffine_row(params, x1, x2):
    output = compute_bilinear_row(params, x1, x2)
    if "weight1" in params:
        output = output + params["weight1"] @ x1
    if "weight2" in params:
        output = output + params["weight2"] @ x2
    return output


def compute_lowrank_row(params, x1, x2):
    projection1 = x1 @ params["factor1"]
    projection2 = x2 @ params["factor2"]
    return (projection1 * projection2) @ params["factor_out"]


def compute_grouped_row(params, x1, x2):
    group_weights = params["weight"].swapaxes(0, 1)
    groups1 = np.split(x1, len(group_weights))
    groups2 = np.split(x2, len(group_weights))
    return sum(
        compute_bilinear_row({"weight": weight}, group1, group2)
        for weight, group1, group2 in zip(group_weights, groups1, groups2, strict=True)
    )


class Layer(NamedTuple):
    """A two-input layer and its reference implementation.

    Attributes:
        pure: The module that defines `init`, `apply`, `pairwise` and `scores`.
        cls: The corresponding `nn.Module` subclass.
        options: The keyword arguments that `init` and `cls` require.
        compute_row: Computes the output for one pair of vectors, without the bias.
    """

    pure: ModuleType
    cls: type
    options: dict
    compute_row: Callable

    def params(self, sizes=SIZES, dtype="float32", **options):
        """Return random params. Unlike those of `init`, none is zero."""
        shapes = self.shapes(sizes, **options)
        return {
            key: sample_normal(shapes[key].shape, dtype, seed) for seed, key in enumerate(shapes)
        }

    def shapes(self, sizes=SIZES, **options):
        """Return the result of `init` as abstract arrays."""
        options = self.options | options
        return jax.eval_shape(lambda: self.pure.init(jax.random.key(0), sizes, **options))

    def expected(self, params, x1, x2):
        """Return the output of `apply`, computed row by row in float64."""
        params, x1, x2 = to_float64((params, x1, x2))
        batch_shape = np.broadcast_shapes(x1.shape[:-1], x2.shape[:-1])
        x1 = np.broadcast_to(x1, (*batch_shape, x1.shape[-1]))
        x2 = np.broadcast_to(x2, (*batch_shape, x2.shape[-1]))
        # The batch may be empty, so the output size and dtype come from a row of zeros.
        zero_row = self.compute_row(params, np.zeros(x1.shape[-1]), np.zeros(x2.shape[-1]))
        dtype = np.result_type(zero_row, x1, x2)
        output = np.zeros((*batch_shape, len(zero_row)), dtype)
        bias = params.get("bias", 0)
        for index in np.ndindex(batch_shape):
            output[index] = self.compute_row(params, x1[index], x2[index]) + bias
        return output

    def expected_gradients(self, cotangent, *arguments):
        """Return the VJP by finite differences, exact as the output is affine in each element."""
        arguments = to_float64(arguments)
        cotangent = to_float64(cotangent)
        unperturbed_output = self.expected(*arguments)

        def compute_gradient(leaf):
            gradient = np.zeros_like(leaf)
            for index in np.ndindex(leaf.shape):
                leaf[index] += 1
                difference = self.expected(*arguments) - unperturbed_output
                gradient[index] = np.sum(difference * cotangent)
                leaf[index] -= 1
            return gradient

        return jax.tree.map(compute_gradient, arguments)


LAYERS = {
    "bilinear": Layer(bilinear, nn.Bilinear, {}, compute_bilinear_row),
    "biaffine": Layer(biaffine, nn.Biaffine, {}, compute_biaffine_row),
    "lowrank": Layer(lowrank, nn.LowRankBilinear, {"rank": 9}, compute_lowrank_row),
    "grouped": Layer(grouped, nn.GroupedBilinear, {"groups": 2}, compute_grouped_row),
}


def sample_normal(shape, dtype="float32", seed=0):
    """Return standard normal values that depend only on `shape`, `dtype` and `seed`."""
    generator = np.random.default_rng([seed, *shape])
    values = generator.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * generator.standard_normal(shape)
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))


def make_inputs(rows1, rows2=None, dtype="float32"):
    """Return `x1` and `x2` with the batch shapes `rows1` and `rows2` (default: `rows1`)."""
    if rows2 is None:
        rows2 = rows1
    x1 = sample_normal((*rows1, IN1), dtype, seed=10)
    x2 = sample_normal((*rows2, IN2), dtype, seed=11)
    return x1, x2


def to_float64(tree):
    """Copy each leaf to a float64 NumPy array, or to complex128 if it is complex."""
    return jax.tree.map(lambda x: np.array(x, complex if np.iscomplexobj(x) else float), tree)


def assert_close(actual, expected, tolerance=2e-5):
    """Compare two pytrees, relative to the largest finite magnitude in each expected leaf.

    NaN never matches, not even NaN. Infinities must match exactly.
    """

    def compare_leaves(actual_leaf, expected_leaf):
        assert actual_leaf.shape == expected_leaf.shape
        is_finite = np.isfinite(expected_leaf)
        scale = np.abs(expected_leaf[is_finite]).max(initial=1e-3)
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale, equal_nan=False
        )

    jax.tree.map(compare_leaves, to_float64(actual), to_float64(expected))


def assert_same(actual, expected):
    """Compare two pytrees bit for bit."""

    def compare_leaves(actual_leaf, expected_leaf):
        assert actual_leaf.shape == expected_leaf.shape
        assert actual_leaf.dtype == expected_leaf.dtype
        assert np.asarray(actual_leaf).tobytes() == np.asarray(expected_leaf).tobytes()

    jax.tree.map(compare_leaves, actual, expected)


def pull_back(function, cotangent, *arguments):
    """Return the output and the gradients of every argument, from one compiled function."""

    @jax.jit
    def compute_output_and_gradients(cotangent, *arguments):
        output, backward = jax.vjp(function, *arguments)
        return output, backward(cotangent)

    return compute_output_and_gradients(cotangent, *arguments)


def make_step_function(function):
    """Return a training step: a loss, and its gradients for the params and both inputs."""

    def compute_loss(*arguments):
        output = function(*arguments).astype("float32")
        return jnp.sum(output**2)

    return jax.value_and_grad(compute_loss, argnums=(0, 1, 2))
