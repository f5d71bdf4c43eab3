"""The kernel for the gradient of a bilinear layer's weight.

For each slice `s` of the gradient, a warpgroup scales a tile of `left.T` in registers and
multiplies it by `right`. So the `(rows, s, m)` outer products are never written to memory.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu

from funcnn._mosaic_gpu import launch
from funcnn._mosaic_gpu.launch import WARPGROUP_COUNT, WGMMA_ROW_COUNT, AxisTiling, Ref

MAX_ACCUMULATOR_WIDTH = 256  # columns, over all of a warpgroup's slices
MAX_SLICES_PER_WARPGROUP = 2
ROW_TILE_BYTES = 256
SCALING_N_SIZE = 48  # scaling the left operand takes as long as this many more columns


class Operands(NamedTuple):
    """The padded operands in global memory, with the rows last as `wgmma` needs for float32."""

    scale: Ref  # (batch, s, rows)
    left: Ref  # (batch, m, rows)
    right: Ref  # (batch, n, rows)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How each axis is divided among the blocks, and the rows among a block's pipeline steps."""

    batch_size: int
    s: AxisTiling
    m: AxisTiling
    n: AxisTiling
    steps: AxisTiling
    rows_per_step: int

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along the batch, the rows, `n`, `m` and `s`."""
        return self.batch_size, self.steps.count, self.n.count, self.m.count, self.s.count

    @property
    def slices_per_warpgroup(self) -> int:
        """The number of accumulators that a warpgroup holds."""
        return self.s.size // WARPGROUP_COUNT


def choose_tiling(row_count: int, result_shape: tuple[int, ...], dtype: np.dtype) -> Tiling:
    """Return the tiling for a result of shape `(batch, s, m, n)`."""
    batch_size, s_size, m_size, n_size = result_shape
    m = launch.tile_axis(m_size, WGMMA_ROW_COUNT, WGMMA_ROW_COUNT)
    n = launch.tile_axis(n_size, MAX_ACCUMULATOR_WIDTH, launch.WGMMA_COLUMN_MULTIPLE)
    slices_per_warpgroup = min(MAX_ACCUMULATOR_WIDTH // n.size, MAX_SLICES_PER_WARPGROUP)
    s = launch.tile_axis(s_size, WARPGROUP_COUNT * slices_per_warpgroup, WARPGROUP_COUNT)
    rows_per_step = ROW_TILE_BYTES // dtype.itemsize
    block_count = batch_size * s.count * m.count * n.count
    steps = launch.split_loop(pl.cdiv(row_count, rows_per_step), block_count)
    return Tiling(batch_size, s, m, n, steps, rows_per_step)


def estimate_outer_products_cost(result_shape: tuple[int, ...], dtype: np.dtype) -> float:
    """Return a number proportional to the time of `sum_outer_products`, to compare axis orders."""
    tiling = choose_tiling(1, result_shape, dtype)
    n_cost = tiling.n.count * (tiling.n.size + SCALING_N_SIZE)
    return tiling.s.padded_size * tiling.m.padded_size * n_cost


def sum_outer_products(scale: Array, left: Array, right: Array) -> Array:
    """Return the sum over the rows `r` of `scale[r, s] * left[r, m] * right[r, n]`.

    Args:
        scale: Shape `(batch, rows, s)`.
        left: Shape `(batch, rows, m)`, with the dtype of `scale`.
        right: Shape `(batch, rows, n)`, with the dtype of `scale`.

    Returns:
        Shape `(batch, s, m, n)`, in float32.
    """
    # In float16, `scale * left` could overflow or underflow. TF32 has as many mantissa bits.
    dtype = jnp.dtype(jnp.float32 if scale.dtype == jnp.float16 else scale.dtype)
    batch_size, row_count, s_size = scale.shape
    m_size, n_size = left.shape[2], right.shape[2]
    tiling = choose_tiling(row_count, (batch_size, s_size, m_size, n_size), dtype)
    padded_row_count = tiling.steps.padded_size * tiling.rows_per_step

    def prepare_operand(array: Array, features: AxisTiling) -> Array:
        return launch.pad_to_shape(array.mT.astype(dtype), (features.padded_size, padded_row_count))

    def sum_outer_products_kernel(operands: Operands, outputs: dict, *scratch: Ref) -> None:
        _Block(tiling, operands, outputs["sum"], *scratch).run()

    operands = Operands(
        prepare_operand(scale, tiling.s),
        prepare_operand(left, tiling.m),
        prepare_operand(right, tiling.n),
    )
    scratch_types = []
    if dtype == jnp.float32:  # `wgmma` takes a float32 left operand only from shared memory
        scaled_shape = (tiling.s.size, WGMMA_ROW_COUNT, tiling.rows_per_step)
        transforms = launch.get_swizzle_transforms(tiling.rows_per_step, dtype)
        scratch_types.append(plgpu.SMEM(scaled_shape, dtype, transforms=transforms))
    # Blocks store partial sums, which XLA adds in a fixed order.
    padded_shape = (tiling.s.padded_size, tiling.m.padded_size)
    shape = (*tiling.grid[:3], *padded_shape, tiling.n.size)
    output_types = {"sum": launch.make_output_type(shape, dtype)}
    partial_sums = launch.launch_kernel(
        sum_outer_products_kernel, operands, output_types, scratch_types, tiling.grid
    )
    by_tile = jnp.moveaxis(partial_sums["sum"].sum(1, jnp.float32), 1, 3)
    return by_tile.reshape(batch_size, *padded_shape, -1)[:, :s_size, :m_size, :n_size]


class _Block:
    """One block, which keeps a tile of the result in registers and loops over the rows."""

    def __init__(
        self, tiling: Tiling, operands: Operands, output: Ref, scaled_tiles: Ref | None = None
    ) -> None:
        self.tiling = tiling
        self.operands = operands
        self.output = output
        self.scaled_tiles = scaled_tiles
        indices = launch.get_block_indices(tiling.grid)
        self.batch_index, self.split_index, self.n_index, self.m_index, self.s_index = indices
        self.first_slice = launch.get_warpgroup_index() * tiling.slices_per_warpgroup

    def run(self) -> None:
        tiling = self.tiling
        scale, left, right = self.operands
        transforms = launch.get_swizzle_transforms(tiling.rows_per_step, left.dtype)
        inputs = [
            (scale, self._make_block_spec(tiling.s, self.s_index, ())),
            (left, self._make_block_spec(tiling.m, self.m_index, transforms)),
            (right, self._make_block_spec(tiling.n, self.n_index, transforms)),
        ]
        scratch_bytes = 0
        if self.scaled_tiles is not None:
            scratch_bytes = tiling.s.size * WGMMA_ROW_COUNT * ROW_TILE_BYTES
        step_count = tiling.steps.size
        launch.run_pipeline(self._run_step, self._run_warpgroup, inputs, step_count, scratch_bytes)

    def _make_block_spec(
        self, features: AxisTiling, tile_index: Array, transforms: tuple
    ) -> plgpu.BlockSpec:
        first_step = self.split_index * self.tiling.steps.size
        return plgpu.BlockSpec(
            (None, features.size, self.tiling.rows_per_step),
            lambda step: (self.batch_index, tile_index, first_step + step),
            transforms=transforms,
        )

    def _run_warpgroup(self, run_loop: Callable[[list[Array]], list[Array]]) -> None:
        tiling = self.tiling
        zeros = [launch.make_zero_matrix(tiling.n.size) for _ in range(tiling.slices_per_warpgroup)]
        block = (self.batch_index, self.split_index, self.n_index)
        first_slice = self.s_index * tiling.s.size + self.first_slice
        for offset, total in enumerate(run_loop(zeros)):
            index = (*block, first_slice + offset, tiling.m.get_slice(self.m_index))
            launch.store_rounded(self.output.at[index], total)

    def _run_step(
        self, _: tuple[Array], scale_tile: Ref, left_tile: Ref, right_tile: Ref, totals: list[Array]
    ) -> list[Array]:
        left = plgpu.load(left_tile, layout=launch.MATRIX_LAYOUT)

        def multiply_into(accumulators: list[Ref]) -> None:
            for offset, accumulator in enumerate(accumulators):
                slice_index = self.first_slice + offset
                scale = plgpu.load(scale_tile.at[slice_index], layout=launch.COLUMN_LAYOUT)
                scaled = left * lax.broadcast_in_dim(scale, left.shape, [1])
                if self.scaled_tiles is not None:
                    self.scaled_tiles[slice_index] = scaled
                    scaled = self.scaled_tiles.at[slice_index]
                plgpu.commit_smem()  # orders the accesses above before `wgmma` and the next copy
                plgpu.wgmma(accumulator, scaled, right_tile.transpose((1, 0)))

        return pl.run_state(multiply_into)([plgpu.ACC.init(total) for total in totals])
