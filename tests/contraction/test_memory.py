"""Bounds on temporary memory, from XLA's memory analysis. Nothing is executed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import LAYERS, make_step_function
from workloads import MIB, count_bytes, make_abstract_array, measure_temporary_bytes

import funcnn
from funcnn import bilinear, linear

FIXED_BYTES = 64 * MIB
DEFAULT_SIZES = (148, 148, 97)


@pytest.fixture(autouse=True)
def use_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_arguments(layer_name, x1_rows, x2_rows, sizes, dtype="float32", **options):
    """Return abstract `params`, `x1` and `x2`. `x1_rows` and `x2_rows` are leading shapes."""
    params = LAYERS[layer_name].shapes(sizes, dtype=dtype, **options)
    x1 = make_abstract_array(*x1_rows, sizes[0], dtype=dtype)
    x2 = make_abstract_array(*x2_rows, sizes[1], dtype=dtype)
    return params, x1, x2


def count_output_bytes(function, arguments):
    return count_bytes(jax.eval_shape(function, *arguments))


def assert_within_bounds(function, arguments):
    def compute_loss(*arguments):
        return jnp.sum(function(*arguments) ** 2)

    step = jax.value_and_grad(compute_loss, (0, 1, 2))
    output_bytes = count_output_bytes(function, arguments)
    assert measure_temporary_bytes(function, arguments) <= FIXED_BYTES + output_bytes
    assert measure_temporary_bytes(step, arguments) <= FIXED_BYTES + 3 * output_bytes


def make_step(function, argnums):
    """Return the value and gradients of the squared norm of a real or complex output."""

    def compute_loss(*arguments):
        return jnp.sum(abs(function(*arguments)) ** 2)

    return jax.value_and_grad(compute_loss, argnums)


@pytest.mark.parametrize(
    "row_count, sizes",
    [
        (72_000, DEFAULT_SIZES),
        (720_000, DEFAULT_SIZES),
        (100_003, (149, 151, 97)),
        (1_000_000, (256, 256, 1)),
        (64, (1024, 1024, 1024)),
        (1, (1024, 1024, 1024)),
        (50_000, (8192, 8192, 2)),
    ],
)
def test_bilinear(row_count, sizes):
    arguments = make_arguments("bilinear", [row_count], [row_count], sizes)
    assert_within_bounds(bilinear.apply, arguments)


def test_bfloat16_with_many_rows():
    arguments = make_arguments("bilinear", [720_000], [720_000], (32, 32, 97), "bfloat16")
    output_bytes = count_output_bytes(bilinear.apply, arguments)
    assert measure_temporary_bytes(bilinear.apply, arguments) <= FIXED_BYTES + output_bytes


def test_bfloat16_with_a_large_weight():
    arguments = make_arguments("bilinear", [64], [64], (512, 512, 512), "bfloat16")
    step = make_step_function(bilinear.apply)
    assert measure_temporary_bytes(bilinear.apply, arguments) <= FIXED_BYTES
    assert measure_temporary_bytes(step, arguments) <= FIXED_BYTES


@pytest.mark.parametrize("name", ["biaffine", "grouped"])
def test_other_layers(name):
    arguments = make_arguments(name, [720_000], [720_000], DEFAULT_SIZES)
    assert_within_bounds(LAYERS[name].pure.apply, arguments)


def test_an_empty_batch_has_no_matmul_on_the_other_input():
    arguments = make_arguments("bilinear", [0], [100_000], DEFAULT_SIZES)
    step = jax.jit(make_step_function(bilinear.pairwise))
    assert "dot_general" not in step.lower(*arguments).as_text()


def test_vmap_over_rows_and_over_weights():
    params, x1, x2 = make_arguments("bilinear", [72_000], [72_000], DEFAULT_SIZES)
    map_over_rows = jax.vmap(bilinear.apply, (None, 0, 0))
    assert_within_bounds(map_over_rows, (params, x1, x2))
    ensemble = jax.tree.map(lambda leaf: leaf.update(shape=(8, *leaf.shape)), params)
    map_over_params = jax.vmap(bilinear.apply, (0, None, None))
    assert_within_bounds(map_over_params, (ensemble, x1, x2))


def test_higher_derivatives():
    def compute_gradient_penalty(*arguments):
        _, (_, x1_gradient, _) = make_step_function(bilinear.apply)(*arguments)
        return jnp.sum(x1_gradient**2)

    def compute_jvp(*arguments):
        return jax.jvp(bilinear.apply, arguments, arguments)

    arguments = make_arguments("bilinear", [72_000], [72_000], DEFAULT_SIZES)
    output_bytes = count_output_bytes(bilinear.apply, arguments)
    penalty_step = jax.grad(compute_gradient_penalty)
    assert measure_temporary_bytes(compute_jvp, arguments) <= FIXED_BYTES + output_bytes
    assert measure_temporary_bytes(penalty_step, arguments) <= FIXED_BYTES + 8 * output_bytes


def assert_pairwise_within_bound(layer_name, leading_shape, sizes):
    options = {"rank": 512} if layer_name == "lowrank" else {}
    arguments = make_arguments(layer_name, leading_shape, leading_shape, sizes, **options)
    pairwise = LAYERS[layer_name].pure.pairwise
    output_bytes = count_output_bytes(pairwise, arguments)
    assert measure_temporary_bytes(pairwise, arguments) <= 96 * MIB + output_bytes


@pytest.mark.parametrize(
    "name, batch_size, out_size",
    [
        ("bilinear", 8192, 1),
        ("biaffine", 8192, 1),
        ("grouped", 8192, 1),
        # `lowrank` stores two projections, each as large as its intermediate for `out_size=1`.
        ("lowrank", 256, 8),
        *((name, 256, 40) for name in LAYERS),
    ],
)
def test_all_pairs(name, batch_size, out_size):
    """Without tiling, the `(batch, rows, out, 512)` intermediate alone exceeds the bound."""
    assert_pairwise_within_bound(name, [batch_size, 32], (512, 512, out_size))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("out_size", [1, 40])
def test_all_pairs_of_long_sequences(name, out_size):
    """The output is larger than any intermediate, and may be copied at most once."""
    assert_pairwise_within_bound(name, [4, 1000], (256, 256, out_size))


@pytest.mark.parametrize(
    "params_dtype, input_dtype",
    [
        ("float32", "int8"),
        ("float32", "bool"),
        ("complex64", "float32"),
    ],
)
def test_inputs_are_converted_tile_by_tile(params_dtype, input_dtype):
    params = LAYERS["bilinear"].shapes((768, 768, 2), dtype=params_dtype)
    x = make_abstract_array(200_000, 768, dtype=input_dtype)
    for function in (bilinear.apply, make_step(bilinear.apply, (0,))):
        assert measure_temporary_bytes(function, (params, x, x)) <= 65 * MIB


@pytest.mark.parametrize(
    "name, x1_rows, x2_rows, sizes, options",
    [
        ("lowrank", [200_000], [200_000], (64, 64, 1), {"rank": 4096}),
        ("biaffine", [997_000, 1], [997_000, 211], (1024, 2, 1), {}),
        ("grouped", [997, 1, 1500], [1, 101, 1500], (600, 1536, 1), {}),
    ],
)
def test_high_rank_and_broadcast_shapes(name, x1_rows, x2_rows, sizes, options):
    arguments = make_arguments(name, x1_rows, x2_rows, sizes, **options)
    assert_within_bounds(LAYERS[name].pure.apply, arguments)


@pytest.mark.parametrize("argnums", [(0,), (0, 1)])
def test_a_bfloat16_linear_step_does_not_upcast_its_input(argnums):
    params = jax.eval_shape(lambda: linear.init(jax.random.key(0), (1024, 8), dtype="bfloat16"))
    x = make_abstract_array(200_000, 1024, dtype="bfloat16")
    step = make_step(linear.apply, argnums)
    assert measure_temporary_bytes(step, (params, x)) <= FIXED_BYTES


def test_einsum():
    def apply_triaffine(weight, x1, x2):
        return funcnn.einsum("bi,bj,bk,oijk->bo", x1, x2, x1, weight)

    weight = make_abstract_array(8, 64, 64, 64)
    x = make_abstract_array(20_000, 64)
    assert_within_bounds(apply_triaffine, (weight, x, x))


def test_the_gradient_of_a_diagonal_is_not_copied():
    def contract_diagonal(*operands):
        return funcnn.einsum("iij,jk->ik", *operands)

    arguments = (
        make_abstract_array(100, 100, 20_000),
        make_abstract_array(20_000, 30),
    )
    step = make_step(contract_diagonal, (0, 1))
    assert measure_temporary_bytes(step, arguments) <= FIXED_BYTES


def sample_layer_sizes(generator):
    in1 = 2 * round(2 ** generator.uniform(0, 9.5))
    in2 = 2 * round(2 ** generator.uniform(0, 9.5))
    out = generator.choice([1, 7, 90])
    return in1, in2, out


def sample_leading_shapes(generator):
    """Return leading shapes for `x1` and `x2` that broadcast to about 2**21 rows."""
    axis_count = generator.integers(1, 4)
    exponents = 21 * generator.dirichlet([1] * axis_count)
    axis_inputs = generator.choice(["x1", "x2", "both"], axis_count)
    x1_rows = []
    x2_rows = []
    for exponent, inputs in zip(exponents, axis_inputs, strict=True):
        size = round(2**exponent)
        x1_rows.append(1 if inputs == "x2" else size)
        x2_rows.append(1 if inputs == "x1" else size)
    return x1_rows, x2_rows


@pytest.mark.parametrize("seed", range(16))
def test_random_layers_broadcasts_and_dtypes(seed):
    generator = np.random.default_rng(seed)
    name = list(LAYERS)[seed % 4]
    dtype = generator.choice(["float32", "float32", "bfloat16", "float16"])
    sizes = sample_layer_sizes(generator)
    x1_rows, x2_rows = sample_leading_shapes(generator)
    arguments = make_arguments(name, x1_rows, x2_rows, sizes, dtype)
    forward = LAYERS[name].pure.apply
    output_bytes = count_output_bytes(forward, arguments)

    extra_bytes = 0
    if name == "lowrank" and x1_rows != x2_rows:  # its projections, and their gradients
        row_count = math.prod(x1_rows) + math.prod(x2_rows)
        extra_bytes += 2 * 4 * LAYERS[name].options["rank"] * row_count
    forward_bound = FIXED_BYTES + output_bytes + extra_bytes
    assert measure_temporary_bytes(forward, arguments) <= forward_bound

    broadcast_inputs = [x for x in arguments[1:] if 1 in x.shape]
    extra_bytes += count_bytes(broadcast_inputs)  # XLA may copy their gradients
    if dtype != "float32":  # the loss upcasts the output, and gradients may accumulate in float32
        extra_bytes += 3 * output_bytes + 2 * count_bytes(arguments)
    step_bound = FIXED_BYTES + 3 * output_bytes + extra_bytes
    assert measure_temporary_bytes(make_step(forward, (0, 1, 2)), arguments) <= step_bound
