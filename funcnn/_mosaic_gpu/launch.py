"""What the kernels share: tile sizes, shared memory layouts, the pipeline and the grid.

A block has `WARPGROUP_COUNT` warpgroups that compute, and one more that copies operands from global
memory to shared memory. `wgmma` is the warpgroup's matmul instruction.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu

WARPGROUP_COUNT = 2
WGMMA_ROW_COUNT = 64
WGMMA_COLUMN_MULTIPLE = 8
WGMMA_CONTRACTED_BYTES = 32
SHARED_MEMORY_BYTES = 224_000  # of the 232,448 that a block may have; the rest is for barriers
MULTIPROCESSOR_COUNT = 132  # of an H100 SXM and an H200. It affects only the speed.
MAX_STAGE_COUNT = 4
MAX_SPLIT_COUNT = 64
# Starting a block, and storing and adding its partial sum, take about as long as this many steps.
BLOCK_OVERHEAD_STEP_COUNT = 16
COPY_WARPGROUP_REGISTER_COUNT = 40

# Register layouts: of a `wgmma` result, and of vectors with a value for each of its rows or
# columns.
MATRIX_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT = MATRIX_LAYOUT.reduce(1)
COLUMN_LAYOUT = MATRIX_LAYOUT.reduce(0)

type Ref = Any  # a Pallas reference to global memory, shared memory or an accumulator


class AxisTiling(NamedTuple):
    """An axis that is padded to `count` tiles of `size` elements."""

    size: int
    count: int  # type: ignore[assignment]

    @property
    def padded_size(self) -> int:
        """The size of the axis with its padding."""
        return self.size * self.count

    def get_slice(self, tile_index: Array) -> Any:
        """Return the slice of the axis that a tile covers."""
        return pl.ds(tile_index * self.size, self.size)


def tile_axis(axis_size: int, max_tile_size: int, multiple: int) -> AxisTiling:
    """Cover an axis with the fewest tiles, then the least padding. `multiple` divides a tile."""
    tile_count = pl.cdiv(axis_size, max_tile_size)
    return AxisTiling(pl.cdiv(axis_size, tile_count * multiple) * multiple, tile_count)


def split_loop(step_count: int, block_count: int) -> AxisTiling:
    """Split the loop of each of `block_count` blocks among more blocks, to fill the GPU."""

    def estimate_time(split_count: int) -> int:
        wave_count = pl.cdiv(block_count * split_count, MULTIPROCESSOR_COUNT)
        return wave_count * (pl.cdiv(step_count, split_count) + BLOCK_OVERHEAD_STEP_COUNT)

    split_count = min(range(1, MAX_SPLIT_COUNT + 1), key=estimate_time)
    return AxisTiling(pl.cdiv(step_count, split_count), split_count)


def pad_to_shape(array: Array, shape: Sequence[int]) -> Array:
    """Append zeros to each axis after the batch axis, up to `shape`."""
    padding = [(0, padded - size) for size, padded in zip(array.shape[1:], shape, strict=True)]
    return jnp.pad(array, [(0, 0), *padding])


def get_swizzle_transforms(minor_size: int, dtype: np.dtype) -> tuple[Any, Any]:
    """Return the shared memory layout of a `wgmma` operand whose last axis has `minor_size`."""
    swizzle_bytes = plgpu.find_swizzle(minor_size * dtype.itemsize * 8)
    tiling = plgpu.TilingTransform((8, swizzle_bytes // dtype.itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle_bytes)  # type: ignore[abstract]


def make_zero_matrix(column_count: int) -> Array:
    """Return a warpgroup's float32 zeros, in the register layout of a `wgmma` result."""
    zeros = jnp.zeros((WGMMA_ROW_COUNT, column_count), jnp.float32)
    return plgpu.layout_cast(zeros, MATRIX_LAYOUT)


def get_warpgroup_index() -> Array:
    """Inside a kernel, return the index of the running warpgroup in its block."""
    return lax.axis_index("warpgroup")


def get_block_indices(grid: Sequence[int]) -> list[Array]:
    """Inside a kernel, return the running block's index along each axis of `grid`."""
    remainder = lax.axis_index("block")
    indices = []
    for size in reversed(grid):
        indices.append(lax.rem(remainder, jnp.int32(size)))
        remainder = lax.div(remainder, jnp.int32(size))
    return indices[::-1]


def run_pipeline(
    run_step: Callable[..., Any],
    run_warpgroup: Callable[[Callable[[Any], Any]], None],
    inputs: Sequence[tuple[Ref, Any]],
    step_count: int,
    scratch_bytes: int,
) -> None:
    """Inside a kernel, loop over tiles of the inputs while the next ones are being copied.

    Args:
        run_step: Maps `((step_index,), *tiles, carry)` to the next carry.
        run_warpgroup: Takes the loop, as a function from the first carry to the last.
        inputs: References to global memory, each with the `BlockSpec` of the tile that a step
            reads.
        step_count: The length of the loop.
        scratch_bytes: The shared memory that the kernel uses for other purposes.
    """
    stage_bytes = sum(
        math.prod(filter(None, spec.block_shape)) * ref.dtype.itemsize for ref, spec in inputs
    )
    stage_count = min(MAX_STAGE_COUNT, (SHARED_MEMORY_BYTES - scratch_bytes) // stage_bytes)
    pipeline = plgpu.emit_pipeline_warp_specialized(
        run_step,
        grid=(step_count,),
        in_specs=[spec for _, spec in inputs],
        max_concurrent_steps=stage_count,
        num_compute_wgs=WARPGROUP_COUNT,
        memory_registers=COPY_WARPGROUP_REGISTER_COUNT,
        wg_axis="warpgroup",
        compute_context=run_warpgroup,
    )
    pipeline(*(ref for ref, _ in inputs))


def make_output_type(shape: Sequence[int], operand_dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """Return the type of a kernel's partial sums. In float16 they could overflow."""
    dtype = operand_dtype if operand_dtype == jnp.bfloat16 else jnp.float32
    return jax.ShapeDtypeStruct(shape, dtype)


def store_rounded(output: Ref, value: Array) -> None:
    """Inside a kernel, write a float32 value to global memory in the dtype of `output`."""
    plgpu.store(output, value.astype(output.dtype), optimized=False)  # it may cover partial sectors


def launch_kernel(
    kernel: Callable[..., None],
    operands: Any,
    output_types: dict[str, jax.ShapeDtypeStruct],
    scratch_types: Sequence[Any],
    grid: Sequence[int],
) -> dict[str, Array]:
    """Run `kernel(operand_refs, output_refs, *scratch_refs)`, and return its outputs.

    The grid is flattened, since only one of CUDA's grid axes may exceed 65,535.
    """
    call_kernel = plgpu.kernel(
        kernel,
        out_type=output_types,
        scratch_types=scratch_types,
        grid=(math.prod(grid),),
        grid_names=("block",),
        num_threads=WARPGROUP_COUNT + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    return call_kernel(operands)
