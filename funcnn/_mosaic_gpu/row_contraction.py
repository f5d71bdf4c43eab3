"""The kernel for a bilinear layer's output, and for the gradients of its inputs.

For each slice `s` of the weight, a warpgroup computes `product = x @ weight[s].T` in registers and
reduces it there. So the `(rows, s, n)` intermediate result is never written to memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu

from funcnn._mosaic_gpu import launch
from funcnn._mosaic_gpu.launch import WARPGROUP_COUNT, WGMMA_ROW_COUNT, AxisTiling, Ref

BLOCK_ROW_COUNT = WARPGROUP_COUNT * WGMMA_ROW_COUNT
MAX_N_TILE_SIZE = 128  # the product, a sum and a factor of this width fit in registers
MAX_K_TILE_BYTES = 512
MAX_STAGE_BYTES = 2**15  # a pipeline step takes several slices of the weight if they are smaller
MAX_SLICES_PER_STEP = 4
MAX_STEP_WIDTH = 256  # columns, over all the slices of a step. More would spill registers.
# Reducing a product takes as long as this many more bytes along `k`, and this many more columns.
REDUCTION_K_BYTES = 64
REDUCTION_N_SIZE = 24


class Operands(NamedTuple):
    """The padded operands in global memory. The kernel computes a sum for each factor."""

    x: Ref  # (batch, rows, k)
    weight: Ref  # (batch, s, n, k)
    s_factor: Ref | None  # (batch, s, rows)
    n_factor: Ref | None  # (batch, rows, n)


class Carry(NamedTuple):
    """A warpgroup's `(64, n)` registers that last from one pipeline step to the next."""

    sum_over_s: Array | None
    n_factor: Array | None


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How each axis is divided among the blocks, and `s` among a block's pipeline steps."""

    batch_size: int
    rows: AxisTiling
    n: AxisTiling
    k: AxisTiling
    steps: AxisTiling
    slices_per_step: int

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along the batch, `k`, `s`, `n` and the rows."""
        return self.batch_size, self.k.count, self.steps.count, self.n.count, self.rows.count

    @property
    def padded_s_size(self) -> int:
        """The size of `s` with its padding."""
        return self.steps.padded_size * self.slices_per_step


def choose_tiling(row_count: int, weight_shape: tuple[int, ...], dtype: np.dtype) -> Tiling:
    """Return the tiling for a weight of shape `(batch, s, n, k)`."""
    batch_size, s_size, n_size, k_size = weight_shape
    rows = launch.tile_axis(row_count, BLOCK_ROW_COUNT, BLOCK_ROW_COUNT)
    n = launch.tile_axis(n_size, MAX_N_TILE_SIZE, launch.WGMMA_COLUMN_MULTIPLE)
    k_multiple = launch.WGMMA_CONTRACTED_BYTES // dtype.itemsize
    k = launch.tile_axis(k_size, MAX_K_TILE_BYTES // dtype.itemsize, k_multiple)
    slice_bytes = n.size * k.size * dtype.itemsize
    slice_limits = (MAX_STAGE_BYTES // slice_bytes, MAX_STEP_WIDTH // n.size, MAX_SLICES_PER_STEP)
    s = launch.tile_axis(s_size, max(min(slice_limits), 1), 1)
    steps = launch.split_loop(s.count, batch_size * rows.count * n.count * k.count)
    return Tiling(batch_size, rows, n, k, steps, s.size)


def estimate_row_contraction_cost(weight_shape: tuple[int, ...], dtype: np.dtype) -> float:
    """Return a number proportional to the time of `contract_rows`, to compare axis orders."""
    tiling = choose_tiling(BLOCK_ROW_COUNT, weight_shape, dtype)
    n_cost = tiling.n.count * (tiling.n.size + REDUCTION_N_SIZE)
    k_cost = tiling.k.count * (tiling.k.size * dtype.itemsize + REDUCTION_K_BYTES)
    return weight_shape[1] * n_cost * k_cost


def contract_rows(
    x: Array, weight: Array, s_factor: Array | None, n_factor: Array | None
) -> tuple[Array | None, Array | None]:
    """Reduce `product[r, s, n] = sum over k of x[r, k] * weight[s, n, k]` in one or two ways.

    Args:
        x: Shape `(batch, rows, k)`.
        weight: Shape `(batch, s, n, k)`, with the dtype of `x`.
        s_factor: Shape `(batch, rows, s)`, or `None`.
        n_factor: Shape `(batch, rows, n)`, or `None`.

    Returns:
        The sum over `s` of `s_factor * product`, `(batch, rows, n)`, and the sum over `n` of
        `n_factor * product`, `(batch, rows, s)`. Each is float32, or `None` if its factor is.
    """
    batch_size, s_size, n_size, _ = weight.shape
    row_count = x.shape[1]
    tiling = choose_tiling(row_count, weight.shape, x.dtype)
    rows, n, k = tiling.rows, tiling.n, tiling.k
    x = launch.pad_to_shape(x, (rows.padded_size, k.padded_size))
    weight = launch.pad_to_shape(weight, (tiling.padded_s_size, n.padded_size, k.padded_size))
    # Blocks store partial sums, which XLA adds in a fixed order. A tile of `n` has an axis of its
    # own, since a store must cover complete 128-byte lines.
    output_types = {}
    s_shape = (tiling.padded_s_size, rows.padded_size)
    if s_factor is not None:
        s_factor = launch.pad_to_shape(s_factor.mT, s_shape)
        shape = (*tiling.grid[:4], rows.padded_size, n.size)
        output_types["over_s"] = launch.make_output_type(shape, x.dtype)
    if n_factor is not None:
        n_factor = launch.pad_to_shape(n_factor, (rows.padded_size, n.padded_size))
        shape = (batch_size, k.count, n.count, *s_shape)
        output_types["over_n"] = launch.make_output_type(shape, x.dtype)

    def contract_rows_kernel(operands: Operands, outputs: dict[str, Ref], *scratch: Ref) -> None:
        _Block(tiling, operands, outputs, *scratch).run()

    x_tile_shape = (WARPGROUP_COUNT, WGMMA_ROW_COUNT, k.size)
    transforms = launch.get_swizzle_transforms(k.size, x.dtype)
    scratch_types = [
        plgpu.SMEM(x_tile_shape, x.dtype, transforms=transforms),
        plgpu.Barrier(num_barriers=WARPGROUP_COUNT),
    ]
    operands = Operands(x, weight, s_factor, n_factor)
    partial_sums = launch.launch_kernel(
        contract_rows_kernel, operands, output_types, scratch_types, tiling.grid
    )
    sum_over_s = sum_over_n = None
    if s_factor is not None:
        by_tile = partial_sums["over_s"].sum((1, 2), jnp.float32).swapaxes(1, 2)
        sum_over_s = by_tile.reshape(batch_size, rows.padded_size, -1)[:, :row_count, :n_size]
    if n_factor is not None:
        sum_over_n = partial_sums["over_n"].sum((1, 2), jnp.float32)[:, :s_size, :row_count].mT
    return sum_over_s, sum_over_n


class _Block:
    """The code of one block. It keeps a tile of `x` in shared memory, and loops over `s`."""

    def __init__(
        self,
        tiling: Tiling,
        operands: Operands,
        outputs: dict[str, Ref],
        x_tiles: Ref,
        x_barriers: Ref,
    ) -> None:
        self.tiling = tiling
        self.operands = operands
        self.outputs = outputs
        self.x_tiles = x_tiles
        self.x_barriers = x_barriers
        indices = launch.get_block_indices(tiling.grid)
        self.batch_index, self.k_index, self.split_index, self.n_index, self.row_index = indices
        self.warpgroup_index = launch.get_warpgroup_index()
        first_row = self.row_index * BLOCK_ROW_COUNT + self.warpgroup_index * WGMMA_ROW_COUNT
        self.rows = pl.ds(first_row, WGMMA_ROW_COUNT)
        self.first_step = self.split_index * tiling.steps.size

    def run(self) -> None:
        tiling, weight = self.tiling, self.operands.weight
        weight_spec = plgpu.BlockSpec(
            (None, tiling.slices_per_step, tiling.n.size, tiling.k.size),
            lambda step: (self.batch_index, self.first_step + step, self.n_index, self.k_index),
            transforms=launch.get_swizzle_transforms(tiling.k.size, weight.dtype),
        )
        inputs = [(weight, weight_spec)]
        if self.operands.s_factor is not None:
            s_factor_spec = plgpu.BlockSpec(
                (None, tiling.slices_per_step, BLOCK_ROW_COUNT),
                lambda step: (self.batch_index, self.first_step + step, self.row_index),
            )
            inputs.append((self.operands.s_factor, s_factor_spec))
        x_bytes = BLOCK_ROW_COUNT * tiling.k.size * weight.dtype.itemsize
        launch.run_pipeline(self._run_step, self._run_warpgroup, inputs, tiling.steps.size, x_bytes)

    def _run_warpgroup(self, run_loop: Callable[[Carry], Carry]) -> None:
        x = self.operands.x.at[self.batch_index, self.rows, self.tiling.k.get_slice(self.k_index)]
        x_barrier = self.x_barriers.at[self.warpgroup_index]
        plgpu.copy_gmem_to_smem(x, self.x_tiles.at[self.warpgroup_index], x_barrier)
        sum_over_s = n_factor = None
        if self.operands.s_factor is not None:
            sum_over_s = launch.make_zero_matrix(self.tiling.n.size)
        if self.operands.n_factor is not None:
            columns = self.tiling.n.get_slice(self.n_index)
            n_factor_tile = self.operands.n_factor.at[self.batch_index, self.rows, columns]
            n_factor = plgpu.load(n_factor_tile, layout=launch.MATRIX_LAYOUT, optimized=False)
        plgpu.barrier_wait(x_barrier)
        sum_over_s = run_loop(Carry(sum_over_s, n_factor)).sum_over_s
        if sum_over_s is not None:
            block = (self.batch_index, self.k_index, self.split_index, self.n_index)
            launch.store_rounded(self.outputs["over_s"].at[*block, self.rows], sum_over_s)

    def _run_step(
        self, step_indices: tuple[Array], weight_tile: Ref, *tiles_and_carry: Any
    ) -> Carry:
        *s_factor_tiles, (sum_over_s, n_factor) = tiles_and_carry
        s_factors = self._load_s_factors(*s_factor_tiles) if s_factor_tiles else []
        first_slice = (self.first_step + step_indices[0]) * self.tiling.slices_per_step
        for offset in range(self.tiling.slices_per_step):
            product = self._multiply(weight_tile.at[offset])
            if sum_over_s is not None:
                sum_over_s += product * lax.broadcast_in_dim(s_factors[offset], product.shape, [0])
            if n_factor is not None:
                index = (self.batch_index, self.k_index, self.n_index, first_slice + offset)
                sum_over_n = (product * n_factor.astype(jnp.float32)).sum(1)
                launch.store_rounded(self.outputs["over_n"].at[*index, self.rows], sum_over_n)
        return Carry(sum_over_s, n_factor)

    def _load_s_factors(self, s_factor_tile: Ref) -> list[Array]:
        rows = pl.ds(self.warpgroup_index * WGMMA_ROW_COUNT, WGMMA_ROW_COUNT)
        s_factors = [
            plgpu.load(s_factor_tile.at[offset, rows], layout=launch.ROW_LAYOUT)
            for offset in range(self.tiling.slices_per_step)
        ]
        plgpu.commit_smem()  # orders these loads before the copy that refills the stage
        return [s_factor.astype(jnp.float32) for s_factor in s_factors]

    def _multiply(self, weight_slice: Ref) -> Array:
        def multiply_into(accumulator: Ref) -> Array:
            x_tile = self.x_tiles.at[self.warpgroup_index]
            plgpu.wgmma(accumulator, x_tile, weight_slice.transpose((1, 0)))
            return accumulator[...]

        accumulator_type = plgpu.ACC((WGMMA_ROW_COUNT, self.tiling.n.size), jnp.float32)
        return pl.run_scoped(multiply_into, accumulator_type)
