"""Running an operation under `shard_map`, so that each device tiles only its own shard.

A loop that sliced a sharded axis would make every device gather all of it.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from funcnn._tiling.axes import Axes, get_accumulation_dtype, is_static
from funcnn._tiling.operation import Operation, OutputSpec

type MeshAxes = tuple[str, ...]
type AxisShardings = dict[str, MeshAxes]  # for each sharded axis, the mesh axes that shard it


def reshard_operands(operation: Operation, operands: Sequence[Array]) -> list[Array]:
    """Give each axis one sharding in all operands, and gather those that cannot be sharded."""
    types = list(map(jax.typeof, operands))
    if is_explicitly_sharded(types):
        operands = [
            jax.reshard(operand, get_sharding(axes, operation, types))
            for operand, axes in zip(operands, operation.operand_axes, strict=True)
        ]
    return _unify_varying_axes(operands)


def run_with_shard_map(
    compute: Callable[[Operation, Sequence[Array]], list[Array]],
    operation: Operation,
    operands: Sequence[Array],
    shardings: AxisShardings,
) -> list[Array]:
    """Call `compute` on each device's shards, and combine the partial results across devices."""
    if not shardings:
        return compute(operation, operands)
    reduced_mesh_axes = [
        sum((shardings[axis] for axis in shardings if axis not in output.axes), ())
        for output in operation.outputs
    ]
    local_outputs = tuple(
        output.replace(dtype=get_accumulation_dtype(output.dtype)) if mesh_axes else output
        for output, mesh_axes in zip(operation.outputs, reduced_mesh_axes, strict=True)
    )

    def compute_on_device(*shards: Array) -> list[Array]:
        results = compute(operation.replace(outputs=local_outputs), _unify_varying_axes(shards))
        return list(map(_all_reduce, operation.outputs, results, reduced_mesh_axes, strict=True))

    types = list(map(jax.typeof, operands))
    mesh = get_mesh(types)
    manual_axes = mesh.explicit_axes if is_explicitly_sharded(types) else mesh.auto_axes
    return jax.shard_map(
        compute_on_device,
        mesh=mesh,
        in_specs=tuple(_make_spec(axes, shardings) for axes in operation.operand_axes),
        out_specs=[_make_spec(output.axes, shardings) for output in operation.outputs],
        # An empty set means all mesh axes, except any that an enclosing `vmap` uses.
        axis_names=set() if manual_axes == mesh.axis_names else set(manual_axes),
    )(*operands)


def _all_reduce(output: OutputSpec, partial_result: Array, mesh_axes: MeshAxes) -> Array:
    if output.combine_fn is operator.add or not mesh_axes:
        return lax.psum(partial_result, mesh_axes).astype(output.dtype)
    partial_results = lax.all_gather(partial_result, mesh_axes, to="invarying")
    return functools.reduce(output.combine_fn, partial_results)


def _make_spec(axes: Axes, shardings: AxisShardings) -> PartitionSpec:
    return PartitionSpec(*map(shardings.get, axes))


def choose_shardings(operation: Operation, types: Sequence[ShapedArray]) -> AxisShardings:
    """Return the shardings of an explicit mesh, or choose some on an auto mesh.

    On an auto mesh, JAX does not specify how the operands are sharded. Each mesh axis then takes
    the first parallel axis that it divides, and XLA reshards the operands that differ.
    """
    if is_explicitly_sharded(types):
        return get_explicit_shardings(operation, types)
    mesh = get_mesh(types)
    shard_sizes = operation.get_sizes(types)
    shardings: AxisShardings = {}
    for mesh_axis in mesh.auto_axes:
        device_count = mesh.shape[mesh_axis]
        for axis in filter(operation.can_shard, operation.get_parallel_axes()):
            if is_static(shard_sizes[axis]) and shard_sizes[axis] % device_count == 0:
                shard_sizes[axis] //= device_count
                shardings[axis] = (*shardings.get(axis, ()), mesh_axis)
                break
    return shardings


def get_explicit_shardings(operation: Operation, types: Sequence[ShapedArray]) -> AxisShardings:
    """Return the operands' shardings. If two axes use one mesh axis, the first output axis wins."""
    candidates = []
    for axes, operand_type in zip(operation.operand_axes, types, strict=True):
        for axis, mesh_axes in zip(axes, operand_type.sharding.spec.partitions, strict=True):
            if mesh_axes and operation.can_shard(axis):
                candidates.append((axis, (mesh_axes,) if isinstance(mesh_axes, str) else mesh_axes))
    output_axes = [output.axes for output in operation.outputs]
    axes_by_priority = sum((*output_axes, *operation.operand_axes), ())
    candidates.sort(key=lambda candidate: axes_by_priority.index(candidate[0]))
    shardings: AxisShardings = {}
    for axis, mesh_axes in candidates:
        if all(set(mesh_axes).isdisjoint(used) for used in shardings.values()):
            shardings.setdefault(axis, mesh_axes)
    return shardings


def is_explicitly_sharded(types: Sequence[ShapedArray]) -> bool:
    """Return whether an explicit mesh shards any of the operands with these types."""
    return any(any(operand_type.sharding.spec.partitions) for operand_type in types)


def get_sharding(axes: Axes, operation: Operation, types: Sequence[ShapedArray]) -> NamedSharding:
    """Return the sharding of an operand or an output with these axes."""
    shardings = get_explicit_shardings(operation, types)
    return NamedSharding(get_mesh(types), _make_spec(axes, shardings))


def replicate_dimension(x: Array, dimension: int) -> Array:
    """Gather one dimension of `x` if an explicit mesh shards it, for a reshape or a slice."""
    sharding = jax.typeof(x).sharding
    partitions = list(sharding.spec.partitions)
    if not partitions[dimension]:
        return x
    partitions[dimension] = None
    return jax.reshard(x, sharding.update(spec=PartitionSpec(*partitions)))


def get_mesh(types: Sequence[ShapedArray]) -> AbstractMesh:
    """Return the mesh of the operands, some of which may have none."""
    meshes = [operand_type.sharding.mesh for operand_type in types]
    return max(meshes, key=lambda mesh: len(mesh.axis_names))


def count_auto_devices(types: Sequence[ShapedArray], axis_context: object) -> int | None:
    """Return the number of devices over which XLA may still shard the operands, if it is known."""
    mesh = get_mesh(types)
    if mesh.empty:
        # JAX does not document this attribute of the lowering context, hence the default.
        return getattr(axis_context, "num_devices", None)
    return math.prod(mesh.shape[mesh_axis] for mesh_axis in mesh.auto_axes)


def _unify_varying_axes(operands: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, make every operand vary along each mesh axis that any of them does."""
    varying_axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    all_varying_axes = frozenset().union(*varying_axes)
    return [
        lax.pcast(operand, tuple(sorted(all_varying_axes - axes)), to="varying")
        for operand, axes in zip(operands, varying_axes, strict=True)
    ]
