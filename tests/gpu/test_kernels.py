"""The fused kernels, through the public API and against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kernel_runner import ROWS_KERNEL, WEIGHT_KERNEL, has_hopper_gpu, run_on_kernels
from oracle import assert_close, assert_same, sample_normal, to_float64
from sklearn.datasets import load_digits

import funcnn
from funcnn import biaffine, bilinear, nn
from funcnn._tiling import target

pytestmark = pytest.mark.timeout(240, method="thread")  # a wrong barrier hangs inside the driver
needs_gpu = pytest.mark.skipif(not has_hopper_gpu(), reason="too large for the interpreter")

# float32 is multiplied as TF32, which has the mantissa of float16.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-8, "float32": 2**-8}
STEP_KERNELS = {ROWS_KERNEL, WEIGHT_KERNEL}

einsum = functools.partial(np.einsum, optimize=("greedy", 10**10))


def make_arguments(row_count, sizes, dtype, linear_terms=False):
    """Return a cotangent, params, `x1` and `x2`."""
    in1, in2, out = sizes
    params = {"weight": sample_normal((out, in1, in2), dtype), "bias": sample_normal((out,), dtype)}
    if linear_terms:
        params |= {
            "weight1": sample_normal((out, in1), dtype, 1),
            "weight2": sample_normal((out, in2), dtype, 2),
        }
    x1 = sample_normal((row_count, in1), dtype, 3)
    x2 = sample_normal((row_count, in2), dtype, 4)
    return sample_normal((row_count, out), dtype, 5), params, x1, x2


def compute_reference(*arguments):
    """Return a biaffine layer's output and gradients."""
    cotangent, params, x1, x2 = to_float64(arguments)
    weight = params["weight"]
    weight1 = params.get("weight1", np.zeros_like(weight[:, :, 0]))
    weight2 = params.get("weight2", np.zeros_like(weight[:, 0, :]))
    output = einsum("bi,oij,bj->bo", x1, weight, x2) + x1 @ weight1.T + x2 @ weight2.T
    gradients = {
        "weight": einsum("bo,bi,bj->oij", cotangent, x1, x2),
        "weight1": cotangent.T @ x1,
        "weight2": cotangent.T @ x2,
        "bias": cotangent.sum(0),
    }
    x1_gradient = einsum("bo,oij,bj->bi", cotangent, weight, x2) + cotangent @ weight1
    x2_gradient = einsum("bo,oij,bi->bj", cotangent, weight, x1) + cotangent @ weight2
    params_gradient = {name: gradients[name] for name in params}
    return output + params["bias"], (params_gradient, x1_gradient, x2_gradient)


def make_vjp_step(apply):
    def run_step(cotangent, *arguments):
        output, pull_back = jax.vjp(apply, *arguments)
        return output, pull_back(cotangent)

    return run_step


def check_step(apply, arguments, dtype):
    """Compare the output and the gradients with the reference, and return the kernels' names."""
    actual, kernel_names = run_on_kernels(make_vjp_step(apply), *arguments)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {dtype}
    assert_close(actual, compute_reference(*arguments), TOLERANCES[dtype])
    return kernel_names


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layer", [bilinear, biaffine])
def test_a_step_matches_float64(layer, dtype):
    arguments = make_arguments(70, (9, 20, 3), dtype, linear_terms=layer is biaffine)
    assert set(check_step(layer.apply, arguments, dtype)) == STEP_KERNELS


@pytest.mark.parametrize(
    "row_count, sizes, dtype",
    [
        (127, (63, 72, 2), "bfloat16"),
        (128, (80, 2, 64), "float16"),
        (129, (2, 65, 127), "float32"),
        (2, (129, 255, 2), "bfloat16"),
        (63, (257, 3, 128), "bfloat16"),
        (257, (129, 2, 129), "float32"),
        (1300, (5, 4, 6), "float32"),  # the rows of the weight's gradient are split among blocks
        (72, (40, 41, 42), "bfloat16"),  # and here the slices of the weight
    ],
)
def test_sizes_near_tile_boundaries(row_count, sizes, dtype):
    arguments = make_arguments(row_count, sizes, dtype)
    assert set(check_step(bilinear.apply, arguments, dtype)) == STEP_KERNELS


@needs_gpu
@pytest.mark.parametrize("seed", range(18))
def test_random_large_sizes(seed):
    generator = np.random.default_rng(seed)

    def sample_size(limit):
        return round(2 * limit ** generator.uniform(0.3, 1))

    row_count = sample_size(1500)
    sizes = [sample_size(160) for _ in range(3)]
    dtype = list(TOLERANCES)[seed % 3]
    arguments = make_arguments(row_count, sizes, dtype)
    assert set(check_step(bilinear.apply, arguments, dtype)) == STEP_KERNELS


@pytest.mark.parametrize(
    "row_count, sizes", [(1, (8, 8, 8)), (8, (1, 8, 8)), (8, (8, 1, 8)), (8, (8, 8, 1))]
)
def test_an_axis_of_size_one_falls_back_to_xla(row_count, sizes):
    arguments = make_arguments(row_count, sizes, "bfloat16")
    assert check_step(bilinear.apply, arguments, "bfloat16") == []


def test_the_highest_precision_falls_back_to_xla():
    arguments = make_arguments(70, (9, 20, 3), "float32")
    step = make_vjp_step(functools.partial(bilinear.apply, precision="highest"))
    actual, kernel_names = run_on_kernels(step, *arguments)
    assert kernel_names == []
    assert_close(actual, compute_reference(*arguments), 1e-5)


def test_the_inputs_gradients_share_one_kernel():
    arguments = make_arguments(16, (16, 16, 16), "bfloat16")
    kernel_names = check_step(bilinear.apply, arguments, "bfloat16")
    assert kernel_names == [ROWS_KERNEL, ROWS_KERNEL, WEIGHT_KERNEL]


@pytest.mark.filterwarnings("ignore:invalid value")  # from NumPy, inside the interpreter
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nonfinite_value_does_not_propagate_to_other_rows(value):
    cotangent, params, x1, x2 = make_arguments(70, (9, 20, 3), "bfloat16")
    step = make_vjp_step(functools.partial(bilinear.apply, params))
    actual, kernel_names = run_on_kernels(step, cotangent, x1.at[33, 4].set(value), x2)
    output, (_, *input_gradients) = compute_reference(cotangent, params, x1, x2)
    assert set(kernel_names) == {ROWS_KERNEL}
    assert not jnp.isfinite(actual[0][33]).any()
    other_rows = np.arange(70) != 33
    for result, expected in zip(jax.tree.leaves(actual), [output, *input_gradients], strict=True):
        assert_close(result[other_rows], expected[other_rows], TOLERANCES["bfloat16"])


@pytest.mark.slow
def test_float16_elementwise_products_do_not_overflow():
    params = {"weight": jnp.full((2, 2, 2), 2**-10, "float16"), "bias": jnp.zeros(2, "float16")}
    for magnitudes in [(512, 512, 2**-12), (512, 2**-12, 512), (2**-12, 512, 512)]:
        cotangent, x1, x2 = (jnp.full((4, 2), value, "float16") for value in magnitudes)
        kernel_names = check_step(bilinear.apply, (cotangent, params, x1, x2), "float16")
        assert set(kernel_names) == STEP_KERNELS


def test_float32_params_accept_bfloat16_inputs():
    cotangent, params, x1, x2 = make_arguments(20, (9, 20, 3), "float32")
    arguments = (cotangent, params, x1.astype("bfloat16"), x2.astype("bfloat16"))
    actual, kernel_names = run_on_kernels(make_vjp_step(bilinear.apply), *arguments)
    assert set(kernel_names) == STEP_KERNELS
    assert_close(actual, compute_reference(*arguments), TOLERANCES["bfloat16"])


def apply_einsum(params, x1, x2):
    transposed = params["weight"].transpose(2, 0, 1)
    return funcnn.einsum("jb,joi,bi->bo", x2.T, transposed, x1) + params["bias"][None]


def apply_to_leading_axes(params, x1, x2):
    return bilinear.apply(params, x1.reshape(4, 5, -1), x2.reshape(4, 5, -1)).reshape(20, -1)


@pytest.mark.parametrize(
    "apply",
    [apply_einsum, apply_to_leading_axes, jax.vmap(bilinear.apply, (None, 0, 0))],
    ids=["einsum", "leading axes", "vmap"],
)
def test_other_interfaces_use_the_kernels(apply):
    arguments = make_arguments(20, (9, 20, 3), "float32")
    assert set(check_step(apply, arguments, "float32")) == STEP_KERNELS


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.slow
def test_vmap_of_a_step_over_the_params():
    arguments = make_arguments(20, (9, 20, 3), "float32")
    members = [arguments, jax.tree.map(jnp.flip, arguments)]
    step = jax.vmap(make_vjp_step(bilinear.apply))
    actual, kernel_names = run_on_kernels(step, *stack_trees(members))
    assert set(kernel_names) == STEP_KERNELS
    expected = stack_trees([compute_reference(*member) for member in members])
    assert_close(actual, expected, TOLERANCES["float32"])


def test_per_example_gradients():
    cotangent, params, x1, x2 = make_arguments(6, (9, 20, 3), "float32")
    step = jax.vmap(make_vjp_step(bilinear.apply), (0, None, 0, 0))
    actual, kernel_names = run_on_kernels(step, cotangent, params, x1, x2)
    assert set(kernel_names) == {ROWS_KERNEL}  # the weight's gradient has no sum over the rows
    row_references = [
        compute_reference(cotangent[row, None], params, x1[row, None], x2[row, None])
        for row in range(6)
    ]
    expected = jax.tree.map(np.squeeze, stack_trees(row_references))
    assert_close(actual, expected, TOLERANCES["float32"])


def test_forward_mode():
    _, params, x1, x2 = make_arguments(20, (9, 20, 3), "float32")

    def compute_tangent(x1, x2):
        apply_layer = functools.partial(bilinear.apply, params)
        _, tangent = jax.jvp(apply_layer, (x1, x2), (x1[::-1], x2[::-1]))
        return tangent

    actual, kernel_names = run_on_kernels(compute_tangent, x1, x2)
    assert set(kernel_names) == {ROWS_KERNEL}
    weight, x1, x2 = to_float64((params["weight"], x1, x2))
    expected = einsum("bi,oij,bj->bo", x1[::-1], weight, x2)
    expected += einsum("bi,oij,bj->bo", x1, weight, x2[::-1])
    assert_close(actual, expected, TOLERANCES["float32"])


@pytest.mark.slow
def test_rows_beyond_the_memory_budget_run_in_a_loop(monkeypatch):
    small_hardware = target.ACCELERATOR._replace(
        untiled_budget_bytes=200_000, tile_budget_bytes=200_000
    )
    monkeypatch.setattr(target, "ACCELERATOR", small_hardware)
    arguments = make_arguments(131, (9, 20, 3), "bfloat16", linear_terms=True)
    kernel_names = check_step(biaffine.apply, arguments, "bfloat16")
    assert kernel_names.count(WEIGHT_KERNEL) == 2  # in the loop, and for the remaining rows


@pytest.mark.slow
def test_repeated_gradients_are_bitwise_equal():
    if has_hopper_gpu():
        run_count = 20
        arguments = make_arguments(5000, (96, 80, 40), "bfloat16")
    else:
        run_count = 2
        arguments = make_arguments(700, (5, 4, 6), "bfloat16")

    def run_repeatedly(*arguments):
        copies = jax.tree.map(lambda leaf: jnp.stack([leaf] * run_count), arguments)
        return jax.lax.map(lambda copy: make_vjp_step(bilinear.apply)(*copy), copies)

    results, kernel_names = run_on_kernels(run_repeatedly, *arguments)
    assert set(kernel_names) == STEP_KERNELS
    assert_same(results, jax.tree.map(lambda leaf: jnp.stack([leaf[0]] * run_count), results))


@needs_gpu
@pytest.mark.parametrize(
    "repeat_count, sizes", [(2**17, (8, 8, 2)), (2**16, (400, 8, 2))], ids=["blocks", "elements"]
)
def test_more_than_65535_blocks_or_2_to_the_31_elements(repeat_count, sizes):
    arguments = make_arguments(100, sizes, "bfloat16")
    cotangent, params, x1, x2 = arguments
    step = make_vjp_step(bilinear.apply)

    def run_step(params, *row_arrays):
        cotangent, x1, x2 = (jnp.tile(array, (repeat_count, 1)) for array in row_arrays)
        output, (params_gradient, *gradients) = step(cotangent, params, x1, x2)
        mean_gradient = jax.tree.map(lambda leaf: leaf / repeat_count, params_gradient)
        return output[-100:], (mean_gradient, *(gradient[-100:] for gradient in gradients))

    actual, kernel_names = run_on_kernels(run_step, params, cotangent, x1, x2)
    assert set(kernel_names) == STEP_KERNELS
    assert_close(actual, compute_reference(*arguments), TOLERANCES["bfloat16"])


def test_training_on_digits_matches_xla():
    step_count = 200 if has_hopper_gpu() else 3
    row_count = 1797 if has_hopper_gpu() else 128
    images, labels = (array[:row_count] for array in load_digits(return_X_y=True))
    top, bottom = np.split(images.astype("float32") / 16, 2, axis=1)
    optimizer = optax.sgd(0.2)

    def compute_loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(top, bottom), labels).mean()

    def run_step(carry, _):
        model, state = carry
        loss, gradients = jax.value_and_grad(compute_loss)(model)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(model, updates), state), loss

    def train_model(model):
        return jax.lax.scan(run_step, (model, optimizer.init(model)), length=step_count)[1]

    model = nn.Bilinear(32, 32, 10)
    losses, kernel_names = run_on_kernels(train_model, model)
    with funcnn.use_backend("xla"):
        expected = jax.jit(train_model)(model)
    assert set(kernel_names) == STEP_KERNELS
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected, rtol=0.01)
