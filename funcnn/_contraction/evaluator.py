"""Computing one tile of a plan with ordinary JAX operations."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn._contraction import dot_spec, plan
from funcnn._contraction.dot_spec import DotOperand
from funcnn._contraction.plan import Node, OperandNode, Plan, ProductNode
from funcnn._contraction.spec import ContractionOutput
from funcnn._tiling import (
    Axes,
    LoweringTarget,
    NamedArray,
    count_elements,
    is_static,
    loop,
    remove_axes,
    workarounds,
)

# For a smaller intermediate result, a separate operation costs more than it saves.
MIN_CPU_BARRIER_ELEMENT_COUNT = 2**15
MIN_GPU_BARRIER_ELEMENT_COUNT = 2**22


class _DotArgument(NamedTuple):
    """An array for `lax.dot_general`, with the indices of its batch and contracted axes."""

    array: Array
    batch_dimensions: list[int]
    contracted_dimensions: list[int]


class TileEvaluator:
    """Computes the partial results of the tile at `slices`."""

    def __init__(
        self,
        contraction_plan: Plan,
        operands: Sequence[Array],
        slices: loop.TileSlices,
        target: LoweringTarget,
    ) -> None:
        self.spec = contraction_plan.spec
        self.path = contraction_plan.path
        self.operands = operands
        self.slices = slices
        self.target = target
        self.sizes = loop.get_tile_sizes(self.spec.get_sizes(operands), slices)
        self.accumulation_dtype = self.spec.accumulation_dtype
        # Terms that share a matmul or one of its operands compute it once.
        self.dot_results: dict[Node, Array] = {}
        self.get_cpu_operand = functools.cache(self._compute_cpu_operand)

    def compute_outputs(self) -> list[Array]:
        """Return this tile's partial result for each output."""
        for node in filter(plan.is_dot, plan.list_nodes(self.path)):
            self.dot_results[node] = self._compute_dot(cast(ProductNode, node))
        return list(map(self._add_terms, self.spec.outputs, self.path, strict=True))

    def _add_terms(self, output: ContractionOutput, trees: Sequence[Node]) -> Array:
        terms = [self._compute_term(tree, output) for tree in trees]
        dot_dtypes = {self.dot_results[tree].dtype for tree in trees if tree in self.dot_results}
        if dot_dtypes - {self.accumulation_dtype}:
            # XLA adds a bias inside a matmul only if both have the same dtype.
            terms = [term.astype(output.dtype) for term in terms]
        result = sum(terms[1:], terms[0]) if terms else jnp.zeros((), self.accumulation_dtype)
        if not jnp.issubdtype(output.dtype, jnp.complexfloating):
            result = result.real  # for the gradient of a real operand in a complex contraction
        return jnp.broadcast_to(result, [self.sizes[axis] for axis in output.axes])

    def _compute_term(self, tree: Node, output: ContractionOutput) -> Array:
        result = self._compute_node(tree, output.axes, self.accumulation_dtype)
        term_axes = self.spec.get_term_axes(plan.get_factors(tree), output)
        for axis in remove_axes(self.slices, term_axes):
            # Every tile along this axis computes the same value, so only the first one adds it.
            result = jnp.where(self.slices[axis].start == 0, result, 0)
        return result

    def _compute_node(self, node: Node, axes: Axes, dtype: np.dtype) -> Array:
        """Return the value of `node`, aligned to `axes` and cast to `dtype`."""
        if isinstance(node, OperandNode):
            array = self._read_operand(node)
        elif node.contracted_axes:
            array = self.dot_results[node]
        else:
            return self._multiply_children(node, axes, self.accumulation_dtype).astype(dtype)
        return NamedArray(array, node.axes).align_axes(axes).astype(dtype)

    def _multiply_children(self, product: ProductNode, axes: Axes, dtype: np.dtype) -> Array:
        left = self._compute_node(product.left, axes, dtype)
        return left * self._compute_node(product.right, axes, dtype)

    def _read_operand(self, node: OperandNode) -> Array:
        axes = self.spec.operand_axes[node.operand_index]
        array = loop.read_tile(self.operands[node.operand_index], axes, self.slices)
        reduced_dimensions = [index for index, axis in enumerate(axes) if axis not in node.axes]
        if reduced_dimensions:
            return array.sum(reduced_dimensions, self.accumulation_dtype)
        return array

    def _compute_dot(self, product: ProductNode) -> Array:
        hardware = self.target.hardware
        dtypes = [operand.dtype for operand in self.operands]
        dot = dot_spec.make_dot_spec(product, self.spec, dtypes, self.sizes, hardware)
        if dot.method == "multiply_reduce":
            return self._multiply_and_reduce(product, dot.left.axes)
        left = self._prepare_argument(dot.left, product, dot.dtype)
        right = self._prepare_argument(dot.right, product, dot.dtype)
        dimension_numbers = (
            (left.contracted_dimensions, right.contracted_dimensions),
            (left.batch_dimensions, right.batch_dimensions),
        )
        result_dtype = self._get_result_dtype(product)
        result = lax.dot_general(
            left.array, right.array, dimension_numbers, self.spec.precision, result_dtype
        )
        result = result.reshape([self.sizes[axis] for axis in product.axes])
        is_term = any(product in trees for trees in self.path)
        if hardware.is_bandwidth_bound and not is_term:
            return self._materialize_on_gpu(result)
        return result

    def _get_result_dtype(self, product: ProductNode) -> np.dtype:
        """Return the dtype in which a matmul writes its result."""
        if not (self.spec.allows_bfloat16 and self.target.hardware.is_bandwidth_bound):
            return self.accumulation_dtype
        for output, trees in zip(self.spec.outputs, self.path, strict=True):
            is_partial_sum = not self.slices.keys() <= set(output.axes)
            if product in trees and (is_partial_sum or output.dtype != self.spec.dtype):
                return self.accumulation_dtype
        return self.spec.dtype

    def _multiply_and_reduce(self, product: ProductNode, axes: Axes) -> Array:
        left = self._compute_node(product.left, axes, self.accumulation_dtype)
        right = self._compute_node(product.right, axes, self.accumulation_dtype)
        dimensions = [axes.index(axis) for axis in product.contracted_axes]
        if self.target.is_single_cpu and left.shape != right.shape:
            result = workarounds.unroll_inner_product(left, right, dimensions, self.target)
        else:
            result = (left * right).sum(dimensions, self.accumulation_dtype)
        result_axes = remove_axes(axes, product.contracted_axes)
        return NamedArray(result, result_axes).align_axes(product.axes)

    def _prepare_argument(
        self, operand: DotOperand, product: ProductNode, dtype: np.dtype
    ) -> _DotArgument:
        if self.target.hardware.is_bandwidth_bound:
            array = self._compute_gpu_operand(operand, product, dtype)
        elif self.target.is_single_cpu:
            return self._flatten_cpu_operand(operand, product, dtype)
        else:  # a reshape could merge a sharded axis into another
            array = self._compute_node(operand.node, operand.axes, dtype)
        batch_dimensions = list(map(operand.axes.index, product.batch_axes))
        contracted_dimensions = list(map(operand.axes.index, product.contracted_axes))
        return _DotArgument(array, batch_dimensions, contracted_dimensions)

    def _flatten_cpu_operand(
        self, operand: DotOperand, product: ProductNode, dtype: np.dtype
    ) -> _DotArgument:
        """Reshape an operand to three axes. XLA would transpose one that has several free axes."""
        array = self.get_cpu_operand(operand.node, operand.axes, dtype)
        free_axes = remove_axes(operand.axes, product.batch_axes + product.contracted_axes)
        groups = [product.batch_axes, free_axes]
        contracted_dimension = 1 if operand.is_transposed else 2
        groups.insert(contracted_dimension, product.contracted_axes)
        shape = [count_elements(group, self.sizes) for group in groups]
        return _DotArgument(array.reshape(shape), [0], [contracted_dimension])

    def _compute_cpu_operand(self, node: Node, axes: Axes, dtype: np.dtype) -> Array:
        """Compute a matmul's operand, and keep a large copy from being fused with its reshape."""
        array = self._compute_node(node, axes, dtype)
        is_strided = isinstance(node, OperandNode) and self.slices.keys() & node.axes[1:]
        is_transposed = not plan.has_same_layout(node.axes, axes, self.sizes)
        is_copy = is_strided or is_transposed or plan.as_elementwise_product(node)
        if is_copy and count_elements(axes, self.sizes) >= MIN_CPU_BARRIER_ELEMENT_COUNT:
            return workarounds.prevent_fusion(array, self.target)
        return array

    def _compute_gpu_operand(
        self, operand: DotOperand, matmul: ProductNode, dtype: np.dtype
    ) -> Array:
        """Compute an operand of `matmul`. An elementwise product is fused or stored once."""
        product = plan.as_elementwise_product(operand.node)
        if not product:
            return self._compute_node(operand.node, operand.axes, dtype)
        array = self._multiply_children(product, product.axes, dtype)
        if not dot_spec.is_fused_into(product, matmul, self.sizes):
            array = self._materialize_on_gpu(array)
        return NamedArray(array, product.axes).align_axes(operand.axes)

    def _materialize_on_gpu(self, array: Array) -> Array:
        """Store a large intermediate result once, in its dtype and layout.

        Without the barrier, XLA stores a float32 copy for several readers to share, or stores the
        broadcast factors of an outer product.
        """
        if is_static(array.size) and array.size < MIN_GPU_BARRIER_ELEMENT_COUNT:
            return array
        return workarounds.prevent_fusion(array, self.target)
