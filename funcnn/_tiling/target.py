"""The device that an operation is lowered for: its cost model and its memory budget."""

from typing import NamedTuple

import numpy as np

from funcnn._tiling.axes import get_accumulation_dtype

MIB = 2**20


class HardwareCostModel(NamedTuple):
    """Times in nanoseconds, and limits. The defaults were fitted to timings of plans on a CPU.

    Attributes:
        multiply_add_ns: One multiply-add in a large float32 matmul.
        memory_access_ns: One element that a matmul reads or writes.
        elementwise_ns: One element that any other operation produces.
        transpose_ns: One element of a transpose that changes the last axis.
        row_overhead_ns: Starting one row of a matrix-vector product.
        strided_access_ns: Starting one contiguous range of a slice.
        dispatch_ns: Starting one operation.
        vector_width: A matmul computes a multiple of this many columns.
        min_bfloat16_matmul_size: The multiply-adds from which bfloat16 operands are faster.
        sparse_tile_size: The side of a tile of scores under a mask that may empty many tiles.
        max_untiled_column_count: With more columns, a tile of scores that has all of them has too
            few rows, about 256, for a fast matmul.
        min_temporaries_per_score: 1 if a tile of scores can be overwritten with its gradient.
        has_cheap_loops: Whether skipping masked tiles is faster even if all scores fit in memory.
        is_bandwidth_bound: Whether a plan should minimize the bytes moved, as on a GPU.
        untiled_budget_bytes: Temporary memory for an operation without a loop. On a CPU it is under
            32 MiB, above which glibc maps a block again on every call and each page faults.
        tile_budget_bytes: Temporary memory for one tile of a loop.
    """

    multiply_add_ns: float = 0.005
    memory_access_ns: float = 0.05
    elementwise_ns: float = 0.1
    transpose_ns: float = 0.4
    row_overhead_ns: float = 0.25
    strided_access_ns: float = 4
    dispatch_ns: float = 10_000
    vector_width: int = 16
    min_bfloat16_matmul_size: int = 2**22
    sparse_tile_size: int = 256
    max_untiled_column_count: int = 2**14
    min_temporaries_per_score: int = 1
    has_cheap_loops: bool = True
    is_bandwidth_bound: bool = False
    untiled_budget_bytes: int = 24 * MIB
    tile_budget_bytes: int = 18 * MIB

    def get_max_element_count(self, dtype: np.dtype, *, is_tiled: bool = True) -> int:
        """Return the memory budget, in elements of the accumulation dtype of `dtype`."""
        budget_bytes = self.tile_budget_bytes if is_tiled else self.untiled_budget_bytes
        return budget_bytes // get_accumulation_dtype(dtype).itemsize

    def scale_budgets(self, factor: int) -> HardwareCostModel:
        """Return this model with both memory budgets multiplied by `factor`."""
        return self._replace(
            untiled_budget_bytes=self.untiled_budget_bytes * factor,
            tile_budget_bytes=self.tile_budget_bytes * factor,
        )


CPU = HardwareCostModel()

# From a data center GPU's nominal rates, not from timings. A loop only adds to the estimated time,
# so there is none until the intermediate results exceed the budget.
ACCELERATOR = HardwareCostModel(
    multiply_add_ns=0.00002,
    memory_access_ns=0.002,
    elementwise_ns=0.004,
    transpose_ns=0.004,
    row_overhead_ns=0.004,
    strided_access_ns=0.01,
    min_bfloat16_matmul_size=0,
    sparse_tile_size=2048,
    max_untiled_column_count=2**19,
    min_temporaries_per_score=2,
    has_cheap_loops=False,
    is_bandwidth_bound=True,
    untiled_budget_bytes=2048 * MIB,
    tile_budget_bytes=1024 * MIB,
)


class LoweringTarget(NamedTuple):
    """Where an operation will run.

    Attributes:
        hardware: The cost model and the memory budget.
        is_cpu: Whether the platform is the CPU.
        device_count: The devices over which XLA may still shard the operands, if that is known.
        is_exported: Whether the program is lowered for `jax.export`.
        compute_capabilities: Those of the devices, such as "9.0" for an H100.
    """

    hardware: HardwareCostModel
    is_cpu: bool
    device_count: int | None
    is_exported: bool = False
    compute_capabilities: frozenset[str | None] = frozenset()

    @property
    def is_single_device(self) -> bool:
        """Whether the operands are certain to stay on one device."""
        return self.device_count == 1

    @property
    def is_single_cpu(self) -> bool:
        """Whether the operands are certain to stay on one CPU device."""
        return self.is_cpu and self.is_single_device

    @property
    def is_device_specific(self) -> bool:
        """Whether the code may use what XLA cannot partition, and `jax.export` cannot port."""
        return self.is_single_device and not self.is_exported

    @property
    def supports_kernels(self) -> bool:
        """Whether the fused GPU kernels can run."""
        return self.is_device_specific and self.compute_capabilities == {"9.0"}


# For `plain_dots`: no loop, and no operation that another tool might not support.
PLAIN_DOTS_TARGET = LoweringTarget(
    ACCELERATOR.scale_budgets(2**32)._replace(is_bandwidth_bound=False),
    is_cpu=False,
    device_count=None,
)
