"""Evaluating a `TracedFunction` on every pair of one tile, one equation at a time.

Each value is a `NamedArray` that names only its first axes: `ROW` and `COLUMN`, if it varies along
them. So a value that depends only on the row is computed once for each row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.core.primitives import dynamic_slice_p, remat_p

from funcnn._scores.axis_names import PAIR_AXES, vmap_over_axes
from funcnn._scores.derivatives import stop_gradient_unless
from funcnn._scores.traced_function import TracedFunction, bind_equation, has_nested_jaxpr
from funcnn._tiling import Axes, NamedArray, get_accumulation_dtype, is_static, remove_axes

# These read a half-precision table in float32, so that its gradient is summed in float32.
LOOKUP_PRIMITIVES = ("gather", "dynamic_slice")
MAX_SLICED_TABLE_SIZE = 2**12  # each batch element of a tile may hold a copy


def evaluate_on_tile(
    function: TracedFunction, scores: Array | None = None, mask: Array | None = None
) -> Array:
    """Return the function's result for each pair, as an array that broadcasts to `(rows, columns)`.

    Args:
        function: A function whose arrays are sliced to the tile.
        scores: The tile's scores, if the function takes them.
        mask: Where it is false, a pair contributes exactly 0 to every gradient, and never NaN.
    """
    score_arguments = [] if scores is None else [NamedArray(scores, PAIR_AXES)]
    arguments = [*function.closed_over_arrays, *score_arguments, *function.argument_arrays]
    environment: dict[Var, NamedArray] = {}
    for variable, argument in zip(function.jaxpr.inputs, arguments, strict=True):
        pair_axes = _get_pair_axes([argument])
        array = argument.align_axes(pair_axes + remove_axes(argument.axes, PAIR_AXES))
        value = NamedArray(array, pair_axes)
        environment[variable] = _apply_mask(stop_gradient_unless, value, mask)

    def read_atom(atom: Var | Literal) -> NamedArray:
        return NamedArray(atom.val, ()) if isinstance(atom, Literal) else environment[atom]

    for equation in function.jaxpr.equations:
        results = _evaluate_equation(equation, list(map(read_atom, equation.invars)), mask)
        environment.update(zip(equation.outvars, results, strict=True))
    result = read_atom(function.jaxpr.outputs[0])
    return NamedArray(jnp.asarray(result.array), result.axes).align_axes(PAIR_AXES)


def _evaluate_equation(
    equation: JaxprEqn, inputs: list[NamedArray], mask: Array | None
) -> list[NamedArray]:
    """Evaluate one equation for each pair.

    The gradient of a broadcast input is summed over pairs. So if there is one, the other inputs and
    the cotangents of the masked pairs must be finite.
    """
    axes = _get_pair_axes(inputs)
    if not any(value.axes != axes and _is_inexact(value.array) for value in inputs):
        mask = None
    if mask is not None and has_nested_jaxpr(equation):  # which could produce NaN internally
        inputs = [_broadcast_to_pairs(value, mask) for value in inputs]
        axes = PAIR_AXES
    if equation.primitive is dynamic_slice_p and axes == PAIR_AXES:
        inputs = _slice_shared_dimensions(inputs, equation.params["slice_sizes"])
    arrays = [_apply_mask(_replace_masked_with_one, value, mask).array for value in inputs]
    if equation.primitive.name in LOOKUP_PRIMITIVES and axes == PAIR_AXES:
        arrays[1:] = lax.optimization_barrier(arrays[1:])  # a fused index is not vectorized
    bind_scalars = functools.partial(_bind_with_casts, equation)
    results = vmap_over_axes(bind_scalars, axes, [value.axes for value in inputs])(*arrays)
    return [_apply_mask(stop_gradient_unless, NamedArray(result, axes), mask) for result in results]


def _slice_shared_dimensions(
    inputs: list[NamedArray], slice_sizes: Sequence[int]
) -> list[NamedArray]:
    """Slice a small table first along the dimensions whose start index is the same for all pairs.

    For a relative bias, `table[head, bucket]`, all the heads of a tile then share one gather.
    """
    table, *starts = inputs
    if table.axes or not is_static(table.array.size) or table.array.size > MAX_SLICED_TABLE_SIZE:
        return inputs
    array = table.array.astype(get_accumulation_dtype(table.array.dtype))
    for dimension, start in enumerate(starts):
        if not start.axes:
            size = slice_sizes[dimension]
            array = lax.dynamic_slice_in_dim(
                array, start.array, size, dimension, allow_negative_indices=False
            )
            starts[dimension] = NamedArray(jnp.zeros_like(start.array), ())
    return [NamedArray(array, ()), *starts]


def _bind_with_casts(equation: Any, *arrays: Any) -> list[Array]:
    """Bind the equation's primitive, with each floating-point input in its dtype at tracing."""
    primitive = equation.primitive
    if primitive.name == "pvary":  # all operands of a reduction vary along the same mesh axes
        return list(arrays)
    if primitive is remat_p:  # no residual is stored anyway, and its types may name another mesh
        return jax.core.eval_jaxpr(equation.params["jaxpr"], (), *arrays)
    dtypes = [atom.aval.dtype for atom in equation.invars]
    if primitive.name in LOOKUP_PRIMITIVES:
        dtypes = list(map(get_accumulation_dtype, dtypes))
    inputs = [
        array.astype(dtype) if _is_inexact(array) else array
        for array, dtype in zip(arrays, dtypes, strict=True)
    ]
    return bind_equation(equation, inputs)


def _apply_mask(
    masking_fn: Callable[[Array, Array], Array], value: NamedArray, mask: Array | None
) -> NamedArray:
    """Call `masking_fn` on a varying float, masking the elements that no unmasked pair reads."""
    if mask is None or not value.axes or not _is_inexact(value.array):
        return value
    is_read = mask.any(_get_broadcast_dimensions(value))
    is_read = jnp.expand_dims(is_read, range(is_read.ndim, value.array.ndim))
    return NamedArray(masking_fn(value.array, is_read), value.axes)


def _broadcast_to_pairs(value: NamedArray, mask: Array) -> NamedArray:
    if not _is_inexact(value.array):
        return value
    array = jnp.expand_dims(value.array, _get_broadcast_dimensions(value))
    return _apply_mask(stop_gradient_unless, NamedArray(array, PAIR_AXES), mask)


def _replace_masked_with_one(array: Array, mask: Array) -> Array:
    return jnp.where(mask, array, 1)


def _get_broadcast_dimensions(value: NamedArray) -> list[int]:
    return [index for index, axis in enumerate(PAIR_AXES) if axis not in value.axes]


def _get_pair_axes(values: Sequence[NamedArray]) -> Axes:
    return tuple(axis for axis in PAIR_AXES if any(axis in value.axes for value in values))


def _is_inexact(value: object) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.inexact)
