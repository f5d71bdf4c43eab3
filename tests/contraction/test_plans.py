"""Every plan computes the same result, and the planner selects efficient plans."""

import functools
import itertools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import LAYERS, assert_close, make_step_function, pull_back, sample_normal, to_float64
from workloads import make_abstract_array

from funcnn import biaffine, bilinear
from funcnn._contraction import cost, execute, plan, planner
from funcnn._contraction.spec import ContractionOutput, ContractionSpec
from funcnn._tiling import count_elements, loop
from funcnn._tiling.target import ACCELERATOR, CPU, PLAIN_DOTS_TARGET, LoweringTarget

FLOAT32 = np.dtype("float32")
TOLERANCES = {
    "float32": 2e-5,
    "complex64": 2e-5,
    "float16": 2**-10,
    "bfloat16": 2**-7,
}


class Subscripts(NamedTuple):
    """A sum of einsum terms, with one letter per axis."""

    operand_axes: list[str]
    term_operands: list[tuple]  # for each term, the indices of its operands
    output_axes: str


BILINEAR = Subscripts(
    operand_axes=["bi", "oij", "bj", "o"],
    term_operands=[(0, 1, 2), (3,)],
    output_axes="bo",
)
PAIRWISE_BIAFFINE = Subscripts(
    operand_axes=["bni", "oij", "bmj", "oi", "o"],
    term_operands=[(0, 1, 2), (0, 3), (4,)],
    output_axes="bnmo",
)
GROUPED = Subscripts(
    operand_axes=["bgi", "ogij", "bgj"],
    term_operands=[(0, 1, 2)],
    output_axes="bo",
)
PAIRWISE_LOWRANK = Subscripts(
    operand_axes=["nr", "ro", "mr"],
    term_operands=[(0, 1, 2)],
    output_axes="nmo",
)


def make_forward_and_backward(subscripts, dtype=FLOAT32):
    """Return the contraction specs of the forward pass and of the backward pass."""
    output = ContractionOutput(
        tuple(subscripts.output_axes), dtype, tuple(subscripts.term_operands)
    )
    forward = ContractionSpec(
        operand_axes=tuple(map(tuple, subscripts.operand_axes)),
        outputs=(output,),
        dtype=dtype,
        allows_bfloat16=dtype == "bfloat16",
    )
    operand_count = len(subscripts.operand_axes)
    tangent = forward.derive_jvp(range(operand_count))
    tangent_types = {
        index: jax.ShapeDtypeStruct([1] * len(axes), dtype)
        for index, axes in enumerate(subscripts.operand_axes, start=operand_count)
    }
    return forward, tangent.derive_transpose(tangent_types)


def compute_reference(spec, output, operands, sizes):
    output_shape = [sizes[axis] for axis in output.axes]
    output_subscripts = "".join(output.axes)
    result = np.zeros(output_shape, complex)
    for term in output.terms:
        term_subscripts = ",".join("".join(spec.operand_axes[index]) for index in term)
        factors = [to_float64(operands[index]) for index in term]
        # The array of ones broadcasts the term along the output axes that it lacks.
        subscripts = f"{output_subscripts},{term_subscripts}->{output_subscripts}"
        result += np.einsum(subscripts, np.ones(output_shape), *factors)
    return result


def draw_plan(data, spec, sizes):
    """Draw tile sizes and a contraction path from the Hypothesis object `data`."""
    tiled_axes = data.draw(st.lists(st.sampled_from(list(sizes)), max_size=2, unique=True))
    tiles = {axis: data.draw(st.integers(1, sizes[axis])) for axis in tiled_axes}

    def draw_tree(term, output):
        trees = plan.enumerate_trees(spec, term, output, sizes)
        return data.draw(st.sampled_from(trees))

    path = []
    for output in spec.outputs:
        path.append(tuple(draw_tree(term, output) for term in output.terms))
    return plan.Plan(spec, tuple(path), tiles)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lowering_target",
    [
        LoweringTarget(CPU, True, 1),
        LoweringTarget(CPU, True, None),
        LoweringTarget(ACCELERATOR, False, 1),
    ],
    ids=["one CPU", "several CPUs", "accelerator"],
)
@given(
    data=st.data(),
    subscripts=st.sampled_from([BILINEAR, PAIRWISE_BIAFFINE, GROUPED, PAIRWISE_LOWRANK]),
    dtype=st.sampled_from(list(TOLERANCES)),
)
def test_any_path_and_tile_sizes_compute_the_same_result(lowering_target, data, subscripts, dtype):
    specs = make_forward_and_backward(subscripts, jnp.dtype(dtype))
    spec = data.draw(st.sampled_from(specs))
    all_axes = sorted(set("".join(subscripts.operand_axes)))
    sizes = {axis: data.draw(st.integers(1, 7), label=axis) for axis in all_axes}
    random_plan = draw_plan(data, spec, sizes)
    operands = [
        sample_normal([sizes[axis] for axis in axes], dtype, seed)
        for seed, axes in enumerate(spec.operand_axes)
    ]
    run_plan = functools.partial(execute.run_plan, random_plan, target=lowering_target)
    results = jax.jit(run_plan)(operands)
    for output, actual in zip(spec.outputs, results, strict=True):
        expected = compute_reference(spec, output, operands, sizes)
        assert actual.dtype == dtype
        assert_close(actual, expected, TOLERANCES[dtype])


# The size of a leading axis, and the inputs that have it. In any other input it has size 1.
LEADING_AXIS = st.tuples(st.integers(0, 3), st.sampled_from(["both", "x1", "x2"]))


@pytest.mark.slow
@given(
    leading_axes=st.lists(LEADING_AXIS, max_size=2),
    sizes=st.tuples(*[st.integers(1, 4)] * 3),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
)
def test_bilinear_on_any_shape(leading_axes, sizes, dtype):
    layer = LAYERS["bilinear"]
    x1_rows = [1 if inputs == "x2" else size for size, inputs in leading_axes]
    x2_rows = [1 if inputs == "x1" else size for size, inputs in leading_axes]
    arguments = (
        layer.params(sizes, dtype),
        sample_normal((*x1_rows, sizes[0]), dtype, seed=5),
        sample_normal((*x2_rows, sizes[1]), dtype, seed=6),
    )
    expected = layer.expected(*arguments)
    cotangent = sample_normal(expected.shape, dtype)
    expected_gradients = layer.expected_gradients(cotangent, *arguments)
    output, gradients = pull_back(bilinear.apply, cotangent, *arguments)
    assert_close(output, expected, TOLERANCES[dtype])
    assert_close(gradients, expected_gradients, TOLERANCES[dtype])


@pytest.mark.parametrize(
    "size, weight_value, x1_value, x2_value, expected",
    [
        (4, 128, 256, 2**-10, 512),
        (4, 128, 2**-10, 256, 512),
        (2, 0.001, 300, 300, 360),
    ],
)
@pytest.mark.parametrize("out_size", [1, 500])  # with 500, the outer product is computed first
def test_float16_intermediates_do_not_overflow(
    size, weight_value, x1_value, x2_value, expected, out_size
):
    params = {"weight": jnp.full((out_size, size, size), weight_value, "float16")}
    x1 = jnp.full((3, size), x1_value, "float16")
    x2 = jnp.full((3, size), x2_value, "float16")
    np.testing.assert_allclose(bilinear.apply(params, x1, x2), expected, rtol=1e-3)


def test_an_intermediate_float16_sum_over_pairs_does_not_overflow():
    params = {
        "weight": jnp.zeros((2, 3, 3), "float16"),
        "weight1": jnp.zeros((2, 3), "float16"),
    }
    x1 = jnp.full((2, 3), 2**-10, "float16")
    x2 = jnp.zeros((512, 3), "float16")
    cotangent = jnp.full((2, 512, 2), 256, "float16")
    _, gradients = pull_back(biaffine.pairwise, cotangent, params, x1, x2)
    np.testing.assert_array_equal(gradients[0]["weight1"], 256)


def test_a_sum_over_many_tiles_accumulates_in_float32():
    inner_product = Subscripts(operand_axes=["i", "i"], term_operands=[(0, 1)], output_axes="")
    forward, _ = make_forward_and_backward(inner_product, jnp.dtype("bfloat16"))
    context = cost.PlanningContext(forward, {"i": 1024}, (FLOAT32,) * 2, CPU)
    path = planner.find_fastest_paths(context)[0]
    tiled_plan = plan.Plan(forward, path, {"i": 1})
    ones = jnp.ones(1024, "bfloat16")
    assert execute.run_plan(tiled_plan, [ones, ones], target=PLAIN_DOTS_TARGET) == [1024]


def make_plan(spec, hardware=CPU, **sizes):
    dtypes = (FLOAT32,) * len(spec.operand_axes)
    context = cost.PlanningContext(spec, sizes, dtypes, hardware)
    (best_plan,) = planner.make_plans(context, sizes)
    return best_plan


def find_intermediates(contraction_plan):
    """Return the binary contractions of a plan that are not the root of a term."""
    nodes = set(plan.list_nodes(contraction_plan.path))
    non_root_nodes = nodes.difference(*contraction_plan.path)
    return {node for node in non_root_nodes if isinstance(node, plan.ProductNode)}


def find_large_matmuls(contraction_plan):
    """Return the binary contractions of a bilinear plan that involve all four axes."""
    return {
        node
        for node in plan.list_nodes(contraction_plan.path)
        if isinstance(node, plan.ProductNode) and len(node.axes + node.contracted_axes) == 4
    }


@pytest.mark.parametrize(
    "in1, in2, out, expected_axes",
    [
        (8, 512, 16, "boi"),
        (512, 8, 16, "boj"),
        (32, 32, 1024, "bij"),
    ],
)
def test_the_plan_has_the_smallest_intermediate(in1, in2, out, expected_axes):
    forward, _ = make_forward_and_backward(BILINEAR)
    forward_plan = make_plan(forward, b=4096, i=in1, j=in2, o=out)
    (intermediate,) = find_intermediates(forward_plan)
    assert set(intermediate.axes) == set(expected_axes)


@pytest.mark.parametrize(
    "row_count, in1, in2, out",
    [
        (8192, 148, 148, 97),
        (512, 128, 256, 32),
        (8192, 128, 128, 2),
    ],
)
def test_a_step_has_three_large_matmuls(row_count, in1, in2, out):
    forward, backward = make_forward_and_backward(BILINEAR)
    sizes = {"b": row_count, "i": in1, "j": in2, "o": out}
    forward_plan = make_plan(forward, **sizes)
    backward_plan = make_plan(backward, **sizes)
    forward_matmuls = find_large_matmuls(forward_plan)
    backward_matmuls = find_large_matmuls(backward_plan)
    if not forward_plan.tile_sizes and not backward_plan.tile_sizes:
        backward_matmuls -= forward_matmuls  # XLA eliminates common subexpressions
    assert len(forward_matmuls) + len(backward_matmuls) == 3


def lower_bfloat16_step(row_count, in_size, out_size):
    weight = make_abstract_array(out_size, in_size, in_size, dtype="bfloat16")
    x = make_abstract_array(row_count, in_size, dtype="bfloat16")
    step = jax.jit(make_step_function(bilinear.apply))
    return step.lower({"weight": weight}, x, x)


def test_a_tiled_backward_pass_reuses_the_forward_matmul():
    compiled = lower_bfloat16_step(row_count=4096, in_size=384, out_size=2).compile()
    result_shapes = re.findall(r"f32\[([\d,]+)\]\S* dot\(", compiled.as_text())
    min_axis_sizes = [min(map(int, shape.split(","))) for shape in result_shapes]
    assert sum(size >= 384 for size in min_axis_sizes) == 3


def test_an_accelerator_has_a_higher_tiling_threshold_and_larger_tiles():
    forward, _ = make_forward_and_backward(BILINEAR)
    small_sizes = {"b": 8192, "i": 148, "j": 148, "o": 97}
    assert make_plan(forward, **small_sizes).tile_sizes
    assert not make_plan(forward, ACCELERATOR, **small_sizes).tile_sizes
    large_sizes = small_sizes | {"b": 720_000}
    large_plan = make_plan(forward, ACCELERATOR, **large_sizes)
    (intermediate,) = find_intermediates(large_plan)
    element_count = count_elements(intermediate.axes, {**large_sizes, **large_plan.tile_sizes})
    assert 2**26 < element_count <= 2**29


def test_bfloat16_operands_are_not_upcast_in_the_backward_pass():
    text = lower_bfloat16_step(row_count=2048, in_size=128, out_size=64).as_text()
    matmul_lines = [line for line in text.splitlines() if "dot_general" in line]
    assert sum(line.count("bf16") == 2 for line in matmul_lines) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "row_count, in1, in2, out",
    [
        (3001, 67, 71, 53),
        (300, 16, 24, 300),
        (700, 300, 40, 3),
        (3050, 386, 404, 2),
    ],
)
def test_large_shapes_with_the_default_memory_budget(row_count, in1, in2, out, dtype):
    def apply_layer(weight, x1, x2):
        return bilinear.apply({"weight": weight}, x1, x2)

    arguments = (
        sample_normal((row_count, out), dtype),
        sample_normal((out, in1, in2), dtype),
        sample_normal((row_count, in1), dtype),
        sample_normal((row_count, in2), dtype),
    )
    output, gradients = pull_back(apply_layer, *arguments)
    cotangent, weight, x1, x2 = to_float64(arguments)
    einsum = functools.partial(np.einsum, optimize=("greedy", 10**9))
    expected_output = einsum("bi,oij,bj->bo", x1, weight, x2)
    expected_gradients = (
        einsum("bi,bo,bj->oij", x1, cotangent, x2),
        einsum("bo,oij,bj->bi", cotangent, weight, x2),
        einsum("bi,oij,bo->bj", x1, weight, cotangent),
    )
    assert_close(output, expected_output, TOLERANCES[dtype])
    assert_close(gradients, expected_gradients, TOLERANCES[dtype])


@given(st.integers(1, 10**6))
def test_tile_size_candidates_decrease_to_one(axis_size):
    candidates = loop.list_tile_sizes(axis_size)
    assert candidates[0] == axis_size
    assert candidates[-1] == 1
    for larger, smaller in itertools.pairwise(candidates):
        assert larger > smaller >= larger // 4
