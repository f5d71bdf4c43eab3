"""`funcnn.einsum` against NumPy's, and its gradients against JAX's."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, pull_back, sample_normal, to_float64

import funcnn

AXIS_SIZES = {"a": 7, "b": 5, "c": 3, "d": 2, "e": 1, "F": 11}
ELLIPSIS_SHAPES = [(), (), (3,), (2, 1), (1, 3)]


class EinsumCase(NamedTuple):
    subscripts: str
    arrays: list  # without duplicates
    array_indices: list  # for each operand, its index in `arrays`


def sample_case(seed):
    generator = np.random.default_rng(seed)
    operand_subscripts = []
    arrays = []
    array_indices = []
    for operand_index in range(1 + seed % 5):
        if operand_index and generator.random() < 0.3:  # repeat the previous operand
            operand_subscripts.append(operand_subscripts[-1])
            array_indices.append(array_indices[-1])
            continue
        axis_count = generator.integers(4)
        axes = "".join(generator.choice(list(AXIS_SIZES), axis_count))
        ellipsis_shape = ELLIPSIS_SHAPES[generator.integers(len(ELLIPSIS_SHAPES))]
        operand_subscripts.append(f"...{axes}" if ellipsis_shape else axes)
        array_indices.append(len(arrays))
        shape = (*ellipsis_shape, *map(AXIS_SIZES.get, axes))
        arrays.append(sample_normal(shape, seed=operand_index))
    subscripts = ", ".join(operand_subscripts)
    if seed % 3:  # otherwise the output is implicit
        input_axes = sorted(AXIS_SIZES.keys() & set(subscripts))
        permuted_axes = generator.permutation(input_axes)
        output_axis_count = generator.integers(len(input_axes) + 1)
        output_axes = "".join(permuted_axes[:output_axis_count])
        subscripts += f" -> {output_axes}..."
    return EinsumCase(subscripts, arrays, array_indices)


@pytest.mark.parametrize("seed", range(30))
def test_random_subscripts(seed, request):
    if seed < 20:
        request.getfixturevalue("force_tiling")
    case = sample_case(seed)

    def call_einsum(einsum, *arrays):
        operands = [arrays[index] for index in case.array_indices]
        return einsum(case.subscripts, *operands)

    expected = call_einsum(np.einsum, *to_float64(case.arrays))
    cotangent = sample_normal(expected.shape)

    def run_vjp(einsum):
        return pull_back(functools.partial(call_einsum, einsum), cotangent, *case.arrays)

    actual, gradients = run_vjp(funcnn.einsum)
    _, expected_gradients = run_vjp(jnp.einsum)
    assert_close(actual, expected, 1e-4)
    assert_close(gradients, expected_gradients, 1e-4)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("bi,bi,bi,bi->b", [(3, 4)] * 4),
        ("iii", [(3, 3, 3)]),
        ("i...j,j", [(2, 3, 4), (4,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("bnk,bnm,bmk->bk", [(2, 3, 4), (2, 3, 5), (2, 5, 4)]),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64"])
def test_integer_boolean_and_complex_dtypes(subscripts, shapes, dtype):
    arrays = []
    for seed, shape in enumerate(shapes):
        array = 2 * sample_normal(shape, seed=seed)
        arrays.append(array.astype(dtype))
    actual = funcnn.einsum(subscripts, *arrays)
    expected = np.einsum(subscripts, *map(np.asarray, arrays))
    assert actual.dtype == dtype
    assert_close(actual, expected)


def test_second_derivatives_of_a_repeated_operand_under_vmap():
    def compute_hessians(einsum):
        def evaluate_cubic(x):
            return einsum("i,j,j,->", x, x, x, 2.0)

        return jax.vmap(jax.hessian(evaluate_cubic))(sample_normal((2, 3)))

    assert_close(compute_hessians(funcnn.einsum), compute_hessians(jnp.einsum))


MATRIX = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    "subscripts, operands, message",
    [
        ("ij" + ",ij" * 5, [MATRIX] * 6, "1 to 5 operands, got 6"),
        ("ij,jk", [MATRIX], "names 2 operands, but got 1"),
        ("ij,ij", [MATRIX, MATRIX[:1]], "'i' has size 2 in operand 0, but 1 in operand 1"),
        ("ii", [MATRIX], "'i' has size 2 in operand 0, but 3"),
        ("...,...", [MATRIX, MATRIX.T], r"an axis under '\.\.\.'"),
        ("i", [MATRIX], r"shape \(2, 3\), which does not fit 'i'"),
        ("i1", [MATRIX], "must be letters"),
        ("ij->ii", [MATRIX], "'i' only once"),
        ("ij->k", [MATRIX], "'k' only once, and only if an operand does"),
        ("...j->j", [MATRIX], "the output needs"),
        ("i", [[1.0, 2.0]], "operand 0 must be a JAX or NumPy array"),
        (MATRIX, [[0, 1]], "subscripts must be a string"),
    ],
)
def test_invalid_arguments_raise_a_descriptive_error(subscripts, operands, message):
    with pytest.raises((TypeError, ValueError), match=message):
        funcnn.einsum(subscripts, *operands)
