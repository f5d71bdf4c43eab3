"""Layout constraints and barriers, where XLA's own choices would be slow or use much memory.

None of them changes a value. Each names a case that needs it.
"""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from funcnn._tiling.axes import NamedArray, is_static
from funcnn._tiling.primitive import get_lowering_target, is_plain_dots_enabled
from funcnn._tiling.target import LoweringTarget

MIN_LAYOUT_CONSTRAINT_ELEMENT_COUNT = 2**20


def prevent_fusion(array: Array, target: LoweringTarget) -> Array:
    """Make XLA store `array` in row-major order, as for a matmul's operand in a large layer.

    On a CPU, an elementwise operation that is fused with a reshape is not vectorized. Without the
    layout constraint, XLA would transpose the array again after the barrier.
    """
    return lax.optimization_barrier(_constrain_row_major(array, target))


def unroll_inner_product(
    left: Array, right: Array, contracted_dimensions: list[int], target: LoweringTarget
) -> Array:
    """Sum a broadcasting product term by term, as in attention pooling with several heads."""
    contracted_shape = [left.shape[dimension] for dimension in contracted_dimensions]
    terms = []
    for contracted_index in np.ndindex(*contracted_shape):
        indices = dict(zip(contracted_dimensions, contracted_index, strict=True))
        index = tuple(indices.get(dimension, slice(None)) for dimension in range(left.ndim))
        terms.append(left[index] * right[index])
    return prevent_fusion(sum(terms[1:], terms[0]), target)


def _constrain_row_major(array: Array, target: LoweringTarget) -> Array:
    if not target.is_device_specific:
        return array
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def squeeze_unit_axes(named: NamedArray, keep: Collection[str] = ()) -> NamedArray:
    """Return the array without its axes of size 1, except those in `keep`."""
    sizes = named.sizes
    axes = tuple(axis for axis in sizes if sizes[axis] != 1 or axis in keep)
    unit_dimensions = [index for index, axis in enumerate(sizes) if axis not in axes]
    if not unit_dimensions:
        return named
    return NamedArray(constrain_unit_axis_layout(named.array).squeeze(unit_dimensions), axes)


def constrain_unit_axis_layout(array: Array) -> Array:
    """Give `array` and its gradient a row-major layout on a CPU, if it has an axis of size 1.

    XLA orders such axes arbitrarily, and then copies a large result to reorder them, as in
    attention with many value features.
    """
    is_affected = 1 in array.shape and jax.typeof(array).sharding.mesh.empty
    if not is_affected or is_plain_dots_enabled.value:
        return array
    return _row_major_primitive.bind(array)


def _lower_row_major_for_cpu(context: Any, ir_operand: Any) -> Any:
    def constrain_layout(array: Array) -> list[Array]:
        return [_constrain_row_major(array, get_lowering_target(context, is_cpu=True))]

    element_count = context.avals_in[0].size
    if is_static(element_count) and element_count >= MIN_LAYOUT_CONSTRAINT_ELEMENT_COUNT:
        return mlir.lower_fun(constrain_layout)(context, ir_operand)
    return [ir_operand]


_row_major_primitive = Primitive("funcnn_row_major")
_row_major_primitive.def_impl(lambda array: array)
_row_major_primitive.def_abstract_eval(lambda array_type: array_type)
ad.deflinear2(_row_major_primitive, lambda cotangent, _: [_row_major_primitive.bind(cotangent)])
batching.defvectorized(_row_major_primitive)
mlir.register_lowering(_row_major_primitive, lambda _, ir_operand: [ir_operand])
mlir.register_lowering(_row_major_primitive, _lower_row_major_for_cpu, "cpu")
