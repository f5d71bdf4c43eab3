"""XLA's GPU compiler on every layer and operation. Nothing is executed."""

import re

import h100
import jax
import pytest
from h100 import FIXED_BYTES, MATMUL_PATTERN
from jax.sharding import AxisType, Mesh, NamedSharding
from oracle import LAYERS
from workloads import (
    MIB,
    REDUCTIONS,
    Workload,
    make_abstract_array,
    make_reduction_workload,
    make_relation_workload,
    make_top_k_reduction,
)

import funcnn
from funcnn import linear, mlp

DTYPES = ["float32", "bfloat16"]
WORKLOAD_NAMES = [
    *(f"{name} {method}" for name in LAYERS for method in ("apply", "pairwise")),
    "linear",
    "mlp",
    "output",
    "einsum",
    *REDUCTIONS,
]
LARGE_ROW_COUNTS = {"apply": 72_000, "pairwise": 2000}
LARGE_SCORE_SHAPES = {
    "top_k": (1000, 1_000_000),
    "rank": (1000, 1_000_000),
    "dense": (8192, 32_768),
}


def make_layer_workload(layer_name, method_name, is_large, dtype):
    layer = LAYERS[layer_name]
    method = getattr(layer.pure, method_name)
    leaves, treedef = jax.tree.flatten(layer.shapes((148, 148, 97), dtype=dtype))

    def forward(x1, x2, *leaves):
        return method(treedef.unflatten(leaves), x1, x2)

    row_count = LARGE_ROW_COUNTS[method_name] if is_large else 64
    x = make_abstract_array(row_count, 148, dtype=dtype)
    return Workload(forward, (x, x, *leaves))


def make_dense_workload(module, sizes, is_large, dtype):
    params = jax.eval_shape(lambda: module.init(jax.random.key(0), sizes, dtype=dtype))
    leaves, treedef = jax.tree.flatten(params)

    def forward(x, *leaves):
        return module.apply(treedef.unflatten(leaves), x)

    row_count = 100_000 if is_large else 64
    x = make_abstract_array(row_count, sizes[0], dtype=dtype)
    return Workload(forward, (x, *leaves))


def make_triaffine_workload(is_large, dtype):
    def forward(*operands):
        return funcnn.einsum("bi,bj,bk,oijk->bo", *operands)

    row_count = 200_000 if is_large else 64
    x = make_abstract_array(row_count, 64, dtype=dtype)
    weight = make_abstract_array(8, 64, 64, 64, dtype=dtype)
    return Workload(forward, (x, x, x, weight))


def make_scores_workload(name, is_large, dtype):
    large_shape = LARGE_SCORE_SHAPES.get(name, (4, 32_768, 32_768))
    shape = large_shape if is_large else (4, 256, 256)
    return make_reduction_workload(name, *shape, 128, value_size=128, dtype=dtype)


def make_workload(name, *, is_large, dtype):
    if name in REDUCTIONS:
        return make_scores_workload(name, is_large, dtype)
    match name:
        case "linear":
            return make_dense_workload(linear, (512, 256), is_large, dtype)
        case "mlp":
            return make_dense_workload(mlp, (512, 256, 64), is_large, dtype)
        case "output":
            return make_relation_workload(500_000 if is_large else 64, dtype=dtype)
        case "einsum":
            return make_triaffine_workload(is_large, dtype)
    layer_name, method_name = name.split()
    return make_layer_workload(layer_name, method_name, is_large, dtype)


def find_matmul_operand_dtypes(hlo_text):
    operand_names = set()
    for groups in MATMUL_PATTERN.findall(hlo_text):
        names = re.findall(r"%[\w.-]+", "".join(groups))
        operand_names.update(names[:2])
    definitions = re.findall(r"(%[\w.-]+) = (\w+)\[", hlo_text)
    return {dtype for name, dtype in definitions if name in operand_names}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_memory_bound_and_matmul_dtype_of_a_large_workload(name, dtype):
    workload = make_workload(name, is_large=True, dtype=dtype)
    functions = (workload.forward, workload.step)
    bounds = workload.compute_memory_bounds(FIXED_BYTES)
    for function, bound in zip(functions, bounds, strict=True):
        compiled = h100.compile_function(function, workload.arguments)
        assert compiled.memory_analysis().temp_size_in_bytes <= bound
        if dtype == "bfloat16":
            # `at` multiplies the gathered vectors elementwise, so it has no matmul.
            expected_dtypes = set() if name == "at" else {"bf16"}
            assert find_matmul_operand_dtypes(compiled.as_text()) == expected_dtypes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_a_small_step_has_no_loop(name, dtype):
    workload = make_workload(name, is_large=False, dtype=dtype)
    compiled = h100.compile_function(workload.step, workload.arguments)
    assert " while(" not in compiled.as_text()


def test_top_k_of_a_million_columns_allocates_at_most_two_gibibytes():
    reduction = make_top_k_reduction(10)
    workload = make_reduction_workload(reduction, 1000, 1_000_000, 128, dtype="bfloat16")
    compiled = h100.compile_function(workload.forward, workload.arguments)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2048 * MIB


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["bilinear apply", "output", "window", "contrastive_loss"])
def test_a_sharded_step(name, axis_type):
    workload = make_workload(name, is_large=True, dtype="bfloat16")
    mesh = Mesh(h100.get_devices(), ("data",), axis_types=(axis_type,))
    arguments = []
    for argument in workload.arguments:
        is_divisible = argument.shape[0] % 4 == 0
        spec = jax.P("data") if is_divisible else jax.P()
        arguments.append(argument.update(sharding=NamedSharding(mesh, spec)))
    compiled = h100.compile_function(workload.step, arguments)
    bounds = workload.compute_memory_bounds(FIXED_BYTES, device_count=4)
    assert compiled.memory_analysis().temp_size_in_bytes <= bounds.step
    assert "all-gather" not in compiled.as_text()
