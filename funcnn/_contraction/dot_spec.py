"""How one `ProductNode` is computed on one tile. The cost model and the evaluator follow it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from funcnn._contraction import plan
from funcnn._contraction.plan import Node, OperandNode, ProductNode
from funcnn._contraction.spec import ContractionSpec
from funcnn._tiling import Axes, HardwareCostModel, Sizes, count_elements, is_static

# On a CPU, each term of a multiply-reduce that broadcasts is an operation of its own.
MAX_UNROLLED_TERM_COUNT = 32

# A matmul in XLA's GPU back end, as observed on code compiled for an H100. With fewer blocks of
# output than multiprocessors, it also splits the contracted axes.
MIN_GPU_TILE_WIDTH = 8
MIN_GPU_TILE_HEIGHT = 16
GPU_BLOCK_SIZE = 128
MIN_UNSPLIT_BLOCK_COUNT = 132


class DotOperand(NamedTuple):
    """An operand of a product, and the axis order in which the product reads it."""

    node: Node
    axes: Axes
    is_transposed: bool = False  # its contracted axes come before its free axes


class DotSpec(NamedTuple):
    """The method, the operand layouts and the operand dtype of one product.

    "multiply_reduce" multiplies elementwise and sums, where `dot_general` would first transpose
    the contracted axes to the end.
    """

    method: Literal["elementwise", "multiply_reduce", "matvec", "matmul"]
    left: DotOperand
    right: DotOperand
    dtype: np.dtype


def make_dot_spec(
    product: ProductNode,
    spec: ContractionSpec,
    operand_dtypes: Sequence[np.dtype],
    sizes: Sizes,
    hardware: HardwareCostModel,
) -> DotSpec:
    """Choose how to compute `product` on a tile with these `sizes`."""
    left = product.left
    right = product.right
    dtype = spec.accumulation_dtype
    if not product.contracted_axes:
        axes = product.axes
        return DotSpec("elementwise", DotOperand(left, axes), DotOperand(right, axes), dtype)
    if _should_multiply_reduce(product, sizes, hardware):
        axes = _get_larger_operand(product).axes
        return DotSpec("multiply_reduce", DotOperand(left, axes), DotOperand(right, axes), dtype)
    row_count = count_elements(product.row_axes, sizes)
    is_matvec = 1 in (row_count, count_elements(product.column_axes, sizes))
    if all(_has_dtype(node, spec.dtype, spec, operand_dtypes) for node in (left, right)):
        dtype = spec.dtype
    if spec.allows_bfloat16 and _is_bfloat16_faster(product, is_matvec, sizes, hardware):
        dtype = jnp.dtype(jnp.bfloat16)
    return DotSpec(
        "matvec" if is_matvec else "matmul",
        _choose_layout(left, product, product.row_axes, sizes),
        _choose_layout(right, product, product.column_axes, sizes),
        dtype,
    )


def _get_larger_operand(product: ProductNode) -> Node:
    """Return the operand that has every axis, for a product without both rows and columns."""
    return product.right if product.column_axes else product.left


def _should_multiply_reduce(
    product: ProductNode, sizes: Sizes, hardware: HardwareCostModel
) -> bool:
    if product.row_axes and product.column_axes:
        return False
    if hardware.is_bandwidth_bound:
        return True
    if _get_larger_operand(product).axes[-1] not in product.batch_axes:
        return False
    term_count = count_elements(product.contracted_axes, sizes)
    is_broadcast = bool(product.row_axes or product.column_axes)
    return not is_broadcast or (is_static(term_count) and term_count <= MAX_UNROLLED_TERM_COUNT)


def _is_bfloat16_faster(
    product: ProductNode, is_matvec: bool, sizes: Sizes, hardware: HardwareCostModel
) -> bool:
    if not hardware.min_bfloat16_matmul_size:
        return True
    size = count_elements(product.axes + product.contracted_axes, sizes)
    return not is_matvec and is_static(size) and size >= hardware.min_bfloat16_matmul_size


def _has_dtype(
    node: Node, dtype: np.dtype, spec: ContractionSpec, operand_dtypes: Sequence[np.dtype]
) -> bool:
    """Return whether `node` is an unreduced operand of this dtype."""
    if not isinstance(node, OperandNode) or node.axes != spec.operand_axes[node.operand_index]:
        return False
    return operand_dtypes[node.operand_index] == dtype


def _choose_layout(node: Node, product: ProductNode, free_axes: Axes, sizes: Sizes) -> DotOperand:
    """Read an operand transposed if it is stored that way, and else with its free axes first."""
    axes = product.batch_axes + free_axes + product.contracted_axes
    transposed_axes = product.batch_axes + product.contracted_axes + free_axes
    is_stored_transposed = plan.has_same_layout(node.axes, transposed_axes, sizes)
    if is_stored_transposed and not plan.has_same_layout(node.axes, axes, sizes):
        return DotOperand(node, transposed_axes, is_transposed=True)
    return DotOperand(node, axes)


def is_fused_into(operand: Node, matmul: ProductNode, sizes: Sizes) -> bool:
    """Return whether XLA's GPU back end computes `operand` inside `matmul`, without storing it.

    It does so for an elementwise product whose last axis is a multiple of the matmul's smallest
    tile, unless it splits that axis among blocks. Given any other, it stores both broadcast
    factors.
    """
    if not plan.as_elementwise_product(operand):
        return False
    if not all(is_static(sizes[axis]) for axis in matmul.axes + matmul.contracted_axes):
        return False
    last_axis = operand.axes[-1]
    block_count = count_elements(matmul.batch_axes, sizes)
    for axes in (matmul.row_axes, matmul.column_axes):
        block_count *= math.ceil(count_elements(axes, sizes) / GPU_BLOCK_SIZE)
    if last_axis in matmul.contracted_axes and block_count < MIN_UNSPLIT_BLOCK_COUNT:
        return False
    min_tile_size = MIN_GPU_TILE_WIDTH if last_axis in matmul.column_axes else MIN_GPU_TILE_HEIGHT
    return sizes[last_axis] % min_tile_size == 0
