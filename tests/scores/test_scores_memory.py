"""The memory bound of `Scores` and `output=`, from XLA's memory analysis. Nothing is executed."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from workloads import (
    MIB,
    REDUCTIONS,
    Workload,
    count_bytes,
    make_abstract_array,
    make_edge_workload,
    make_multihead_workload,
    make_reduction_workload,
    make_relation_workload,
    make_span_workload,
    make_top_k_reduction,
    measure_temporary_bytes,
)

MILLION = 1_000_000
FIXED_BYTES = 64 * MIB


def assert_within_bounds(workload, device_count=1, gathered_bytes=0):
    bounds = workload.compute_memory_bounds(FIXED_BYTES, device_count)
    forward_bytes = measure_temporary_bytes(workload.forward, workload.arguments)
    assert forward_bytes <= bounds.forward + gathered_bytes
    step_bytes = measure_temporary_bytes(workload.step, workload.arguments)
    assert step_bytes <= bounds.step + 4 * gathered_bytes


def make_loss_workload(name, length):
    return make_reduction_workload(name, length, length, 256)


def make_attention_workload(name, length):
    return make_reduction_workload(name, 8, length, length, 64, value_size=64)


# Each takes a factor that scales the input size.
WORKLOAD_FACTORIES = {
    "heads": lambda scale: make_multihead_workload(16_384 * scale),
    "cross_entropy": lambda scale: make_loss_workload("cross_entropy", 32_768 * scale),
    "CLIP": lambda scale: make_loss_workload("contrastive_loss", 32_768 * scale),
    "SigLIP": lambda scale: make_loss_workload("binary_cross_entropy", 32_768 * scale),
    "entities": lambda scale: make_reduction_workload(
        "binary_cross_entropy", 1024, 123_000 * scale, 200
    ),
    "spans": lambda scale: make_span_workload(8 * scale),
    "soft cap": lambda scale: make_attention_workload("soft cap", 16_384 * scale),
    "bias": lambda scale: make_attention_workload("relative bias", 16_384 * scale),
    "window": lambda scale: make_attention_workload("window", 32_768 * scale),
    "documents": lambda scale: make_attention_workload("documents", 32_768 * scale),
    "top_k": lambda scale: make_reduction_workload("top_k", 1000, 1_000_003 * scale, 128),
    "rank": lambda scale: make_reduction_workload("rank", 1000, 1_000_003 * scale, 128),
    "edges": lambda scale: make_edge_workload(5 * MILLION * scale),
    "relations": lambda scale: make_relation_workload(4096 * scale),
}


@pytest.mark.parametrize("scale", [10, 1])
@pytest.mark.parametrize("name", WORKLOAD_FACTORIES)
def test_memory_bound(name, scale):
    assert_within_bounds(WORKLOAD_FACTORIES[name](scale))


COPY_PRONE_WORKLOADS = {
    "large value size": make_reduction_workload("attend", MILLION, 77, 64, value_size=512),
    "batched rank": make_reduction_workload("rank", 2, 1000, MILLION, 128),
    "batched large key size": make_reduction_workload("cross_entropy", 4, 1024, 16_384, 2048),
    "k=1000": make_reduction_workload(make_top_k_reduction(1000), 100_000, 100_000, 64),
    "batched k=300000": make_reduction_workload(make_top_k_reduction(300_000), 2, 4, MILLION, 32),
    "bfloat16 top_k of one query": make_reduction_workload(
        "top_k", 1, MILLION, 128, dtype="bfloat16"
    ),
    "bfloat16 attend of one query": make_reduction_workload(
        "attend", 1, MILLION, 128, value_size=128, dtype="bfloat16"
    ),
    "bfloat16 rank": make_reduction_workload("rank", 1000, MILLION, 128, dtype="bfloat16"),
    "bfloat16 matrices": make_relation_workload(4096, relation_count=2370, dtype="bfloat16"),
}


@pytest.mark.parametrize("name", COPY_PRONE_WORKLOADS)
def test_inputs_and_outputs_are_not_copied(name):
    workload = COPY_PRONE_WORKLOADS[name]
    assert measure_temporary_bytes(workload.forward, workload.arguments) <= FIXED_BYTES


def test_many_rows_with_per_row_output_indices():
    workload = make_relation_workload(20 * MILLION, feature_count=16)
    bounds = workload.compute_memory_bounds(FIXED_BYTES)
    assert measure_temporary_bytes(workload.forward, workload.arguments) <= bounds.forward


@pytest.mark.parametrize("seed", range(45))
def test_random_workloads(seed):
    generator = np.random.default_rng(seed)
    reductions = [name for name in REDUCTIONS if name != "dense"]
    reductions.append(make_top_k_reduction(2000))
    reduction = reductions[seed * 4 % len(reductions)]
    batch_shape = [(), (3,), (2, 5)][generator.integers(3)]
    row_count = int(generator.choice([1, 77, 3001, 100_000]))
    column_count = int(generator.choice([2048, 16_384, 500_003]))
    if reduction == "contrastive_loss":
        row_count = column_count
    feature_count = generator.choice([16, 256])
    dtype = generator.choice(["float32", "bfloat16"])
    value_size = generator.choice([8, 512])
    shape = (*batch_shape, row_count, column_count, feature_count)
    workload = make_reduction_workload(reduction, *shape, value_size=value_size, dtype=dtype)
    assert_within_bounds(workload)


@pytest.mark.parametrize("name", ["heads", "cross_entropy", "rank", "relations"])
def test_memory_bound_under_vmap(name):
    batch_size = 16
    workload = WORKLOAD_FACTORIES[name](1)
    arguments = list(workload.arguments)
    arguments[1] = make_abstract_array(batch_size, *arguments[1].shape)
    in_axes = [None] * len(arguments)
    in_axes[1] = 0
    batched_workload = Workload(
        forward=jax.vmap(workload.forward, in_axes),
        arguments=arguments,
        index_count=batch_size * workload.index_count,
        projection_bytes=batch_size * workload.projection_bytes,
    )
    assert_within_bounds(batched_workload)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["cross_entropy", "CLIP", "window", "relations"])
def test_memory_bound_per_device(name, axis_type):
    workload = WORKLOAD_FACTORIES[name](10)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, jax.P("data"))
    arguments = [
        argument.update(sharding=sharding) if argument.shape[0] % 4 == 0 else argument
        for argument in workload.arguments
    ]
    # Without a batch axis, the keys are sharded by column and each device gathers them.
    gathered_bytes = count_bytes(arguments[1]) if arguments[0].ndim == 2 else 0
    sharded_workload = workload._replace(arguments=arguments)
    with jax.set_mesh(mesh):
        assert_within_bounds(sharded_workload, device_count=4, gathered_bytes=gathered_bytes)
