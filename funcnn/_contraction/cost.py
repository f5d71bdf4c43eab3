"""The cost model: the time and the temporary memory of a plan.

A tile's time is its arithmetic, plus its memory traffic, plus a fixed overhead for each operation.
The model only has to rank plans, so one set of constants serves each kind of device.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from funcnn._contraction import dot_spec, plan
from funcnn._contraction.dot_spec import DotOperand, DotSpec
from funcnn._contraction.plan import ContractionPath, Node, OperandNode, ProductNode
from funcnn._contraction.spec import ContractionOutput, ContractionSpec
from funcnn._tiling import Axes, HardwareCostModel, Sizes, count_elements, get_accumulation_dtype

# At this contracted size, a matmul's operands miss the cache and it takes twice as long.
CACHE_MISS_CONTRACTED_SIZE = 2**15
# Makes a forward pass store an outer product in the axis order that its gradient's matmul can fuse.
FUSIBLE_LAYOUT_DISCOUNT = 0.9


class Cost(NamedTuple):
    """A time, and temporary memory in elements of the accumulation dtype."""

    time_ns: float = 0
    element_count: float = 0


class PlanCost(NamedTuple):
    """A plan's time, and its temporary memory as a fraction of the budget."""

    time_ns: float
    memory_ratio: float


@dataclasses.dataclass(frozen=True)
class PlanningContext:
    """A contraction with its sizes and operand dtypes, on one kind of device.

    Attributes:
        primal_nodes: Results of the untiled primal pass, which an untiled derivative can reuse.
        cost_cache: The cost of each product at each tile size, which the search fills.
    """

    spec: ContractionSpec
    sizes: Sizes = dataclasses.field(hash=False)
    operand_dtypes: tuple[np.dtype, ...]
    hardware: HardwareCostModel
    primal_nodes: frozenset[Node] = frozenset()
    cost_cache: dict[Hashable, Cost] = dataclasses.field(default_factory=dict, compare=False)

    replace = dataclasses.replace

    def select_outputs(self, *outputs: ContractionOutput) -> PlanningContext:
        """Return the context for computing only these outputs."""
        return self.replace(spec=self.spec.replace(outputs=outputs))


def estimate_cost(context: PlanningContext, path: ContractionPath, tile_sizes: Sizes) -> PlanCost:
    """Return the cost of computing `path` with loops over tiles of these sizes."""
    model = _TileCostModel(context, tile_sizes)
    time_ns, element_count = model.estimate_nodes(path)
    iteration_count = 1.0
    buffer_count = 1.0
    for axis, tile_size in tile_sizes.items():
        full_tile_count, remainder = divmod(context.sizes[axis], tile_size)
        # A partial tile takes at least a quarter of an iteration, and has buffers of its own.
        partial_time = 0.25 + 0.75 * remainder / tile_size if remainder else 0
        iteration_count *= full_tile_count + partial_time
        buffer_count *= 1 + remainder / tile_size
    element_count *= buffer_count
    # During the search, the path covers only the first outputs.
    for output, trees in zip(context.spec.outputs, path, strict=False):
        cost = model.estimate_write(output, trees)
        time_ns += cost.time_ns
        element_count += cost.element_count
    budget = context.hardware.get_max_element_count(context.spec.dtype, is_tiled=bool(tile_sizes))
    return PlanCost(iteration_count * time_ns, element_count / budget)


def _add_costs(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class _TileCostModel:
    """Estimates the operations on one tile. `sizes` has the size of every axis within it."""

    def __init__(self, context: PlanningContext, tile_sizes: Sizes) -> None:
        self.context = context
        self.spec = context.spec
        self.hardware = context.hardware
        self.tiled_axes = tile_sizes.keys()
        self.sizes = {**context.sizes, **tile_sizes}

    def count(self, axes: Axes) -> int:
        return count_elements(axes, self.sizes)

    def estimate_nodes(self, path: ContractionPath) -> Cost:
        """Estimate reading the operands, and computing and storing the products."""
        roots = {tree for trees in path for tree in trees}
        stores_bfloat16 = self.spec.allows_bfloat16 and self.hardware.is_bandwidth_bound
        time_ns = 0.0
        element_count = 0.0
        for node in plan.list_nodes(path):
            if isinstance(node, OperandNode):
                cost = self._estimate_read(node)
            else:
                cost = self._get_cached_product_cost(node)
                if node not in roots:
                    element_count += self.count(node.axes) * (0.5 if stores_bfloat16 else 1)
            if self.tiled_axes or node not in self.context.primal_nodes:
                time_ns += cost.time_ns
            element_count += cost.element_count
        return Cost(time_ns, element_count)

    def estimate_write(self, output: ContractionOutput, trees: tuple[Node, ...]) -> Cost:
        """Estimate adding up the terms of `output` and storing them."""
        is_rounded = output.dtype != get_accumulation_dtype(output.dtype)
        transposes = [self._estimate_transpose(DotOperand(tree, output.axes)) for tree in trees]
        time_ns, element_count = _add_costs(transposes)
        if self.tiled_axes or is_rounded or len(trees) > 1:  # or else it is computed in place
            element_count += sum(self.count(tree.axes) for tree in trees)
        if not self.tiled_axes and not is_rounded:
            return Cost(time_ns, element_count)
        store_ns = self._estimate_copy_ns(output.axes)
        time_ns = 2 * (time_ns + store_ns)  # XLA transposes and stores a tile on one thread
        if self.tiled_axes <= set(output.axes):
            return Cost(time_ns, element_count)
        if is_rounded:  # its accumulator is float32
            element_count += count_elements(output.axes, self.context.sizes)
        return Cost(time_ns + store_ns, element_count)

    def _estimate_read(self, operand: OperandNode) -> Cost:
        """Estimate slicing, casting or reducing an operand, except for upcasting bfloat16."""
        axes = self.spec.operand_axes[operand.operand_index]
        native_dtype = (
            self.spec.dtype if self.spec.allows_bfloat16 else self.spec.accumulation_dtype
        )
        is_cast = self.context.operand_dtypes[operand.operand_index] != native_dtype
        if is_cast or not self.tiled_axes.isdisjoint(axes):
            return Cost(self._estimate_copy_ns(axes), self.count(axes))
        if axes != operand.axes:
            return Cost(self._estimate_copy_ns(axes), self.count(operand.axes))
        return Cost()

    def _estimate_copy_ns(self, axes: Axes) -> float:
        """Estimate reading or writing one tile of an array with these axes."""
        sliced_dimensions = [index for index, axis in enumerate(axes) if axis in self.tiled_axes]
        contiguous_range_count = self.count(axes[: max(sliced_dimensions, default=0)])
        return (
            self.hardware.dispatch_ns
            + self.count(axes) * self.hardware.elementwise_ns / 2
            + contiguous_range_count * self.hardware.strided_access_ns
        )

    def _get_cached_product_cost(self, product: ProductNode) -> Cost:
        cache = self.context.cost_cache
        key = (product, *map(self.sizes.get, product.left.axes + product.right.axes))
        return cache.get(key) or cache.setdefault(key, self._estimate_product(product))

    def _estimate_product(self, product: ProductNode) -> Cost:
        """Estimate a product, with the transposes and casts of its operands."""
        dtypes = self.context.operand_dtypes
        dot = dot_spec.make_dot_spec(product, self.spec, dtypes, self.sizes, self.hardware)
        if self.hardware.is_bandwidth_bound:
            transposes = map(self._estimate_transpose, (dot.left, dot.right))
            return _add_costs([self._estimate_gpu_product(product, dot), *transposes])
        costs = [self._estimate_cpu_product(product, dot)]
        if dot.method == "elementwise":  # which reads its operands in any layout
            return costs[0]
        left = dot.left
        if dot.method == "matmul":  # which is slower with a transposed left operand
            left = left._replace(
                axes=product.batch_axes + product.row_axes + product.contracted_axes
            )
        costs += map(self._estimate_transpose, (left, dot.right))
        if self.spec.allows_bfloat16 and dot.dtype != self.spec.dtype:
            costs += map(self._estimate_upcast, (product.left, product.right))
        return _add_costs(costs)

    def _estimate_gpu_product(self, product: ProductNode, dot: DotSpec) -> Cost:
        """Estimate a product mainly by the elements that it reads and writes."""
        operands = [product.left, product.right]
        written_count: float = self.count(product.axes)
        time_ns = self.hardware.dispatch_ns
        if dot.method in ("matmul", "matvec"):
            operands = [x for x in operands if not dot_spec.is_fused_into(x, product, self.sizes)]
            multiply_add_count = self.count(product.axes + product.contracted_axes)
            time_ns += multiply_add_count * self.hardware.multiply_add_ns
        last_axis_size = self.count(product.axes[-1:])
        if dot.method == "elementwise" and last_axis_size % dot_spec.MIN_GPU_TILE_WIDTH == 0:
            written_count *= FUSIBLE_LAYOUT_DISCOUNT
        read_count = sum(self.count(operand.axes) for operand in operands)
        return Cost(time_ns + (written_count + read_count) * self.hardware.memory_access_ns)

    def _estimate_cpu_product(self, product: ProductNode, dot: DotSpec) -> Cost:
        hardware = self.hardware
        batch_size = self.count(product.batch_axes)
        row_count = self.count(product.row_axes)
        contracted_size = self.count(product.contracted_axes)
        column_count = self.count(product.column_axes)
        element_count = 0
        match dot.method:
            case "elementwise":
                row_overhead_ns = hardware.row_overhead_ns if column_count > 1 else 0
                time_ns = row_count * (column_count * hardware.elementwise_ns + row_overhead_ns)
            case "multiply_reduce":
                term_count = row_count * contracted_size * column_count
                time_ns = term_count * hardware.elementwise_ns
                element_count = batch_size * term_count
            case "matvec":
                matrix = dot.left if column_count == 1 else dot.right
                time_ns = self._estimate_matvec_ns(
                    matrix, row_count * column_count, contracted_size
                )
            case "matmul":
                time_ns = self._estimate_matmul_ns(dot, row_count, contracted_size, column_count)
        return Cost(hardware.dispatch_ns + batch_size * time_ns, element_count)

    def _estimate_matvec_ns(
        self, matrix: DotOperand, free_size: int, contracted_size: int
    ) -> float:
        """Estimate a matrix-vector product, which is as fast as the matrix can be read."""
        overhead_count = 2 * self.hardware.vector_width + free_size
        if matrix.is_transposed:
            overhead_count += contracted_size
        read_ns = free_size * contracted_size * self.hardware.memory_access_ns
        return read_ns + overhead_count * self.hardware.row_overhead_ns

    def _estimate_matmul_ns(
        self, dot: DotSpec, row_count: int, contracted_size: int, column_count: int
    ) -> float:
        vector_width = self.hardware.vector_width
        padded_column_count = math.ceil(column_count / vector_width) * vector_width
        multiply_add_count = row_count * contracted_size * padded_column_count
        arithmetic_ns = multiply_add_count * self.hardware.multiply_add_ns
        if dot.dtype != get_accumulation_dtype(dot.dtype):
            arithmetic_ns /= 2
        arithmetic_ns *= 1 + min(contracted_size / CACHE_MISS_CONTRACTED_SIZE, 1)
        # The right operand is always repacked, which takes three passes unless it is transposed.
        right_pass_count = 1 if dot.right.is_transposed else 3
        access_count = row_count * (contracted_size + column_count)
        access_count += contracted_size * column_count * right_pass_count
        return arithmetic_ns + access_count * self.hardware.memory_access_ns

    def _estimate_upcast(self, node: Node) -> Cost:
        """Estimate casting a bfloat16 operand to float32. A product's result needs no cast."""
        element_count = self.count(node.axes) if isinstance(node, OperandNode) else 0
        return Cost(element_count * self.hardware.elementwise_ns / 2, element_count)

    def _estimate_transpose(self, operand: DotOperand) -> Cost:
        """Estimate transposing `operand.node` to `operand.axes`."""
        node = operand.node
        if plan.has_same_layout(node.axes, operand.axes, self.sizes):
            return Cost()
        element_count = self.count(node.axes)
        non_unit_axes = [axis for axis in node.axes if self.sizes[axis] > 1]
        keeps_last_axis = non_unit_axes[-1] == max(non_unit_axes, key=operand.axes.index)
        element_ns = self.hardware.elementwise_ns if keeps_last_axis else self.hardware.transpose_ns
        if plan.as_elementwise_product(node):  # XLA computes it directly in the new layout
            return Cost(element_count * element_ns / 2)
        return Cost(element_count * element_ns, element_count)
