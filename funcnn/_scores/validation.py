"""Validating the arguments of `Scores`. `scores_shape` is always `(*, n, m, out)`."""

import types
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import _validation
from funcnn._scores import masks
from funcnn._scores.axis_names import COLUMN, LABEL, OUT, PAIR_AXES, ROW, VALUE, BatchedArray
from funcnn._scores.traced_function import TracedFunction, trace_function
from funcnn._tiling import Axes

type Shape = tuple[int, ...]

SCORE_AXES = (ROW, COLUMN, OUT)
LISTED_PAIR = "listed pair"  # the axis of the indices in `Scores.at`
AXIS_SYMBOLS = {ROW: "n", COLUMN: "m", OUT: "out", VALUE: "v"}  # any other axis is "e"


def validate_shape(
    name: str, value: Any, scores_shape: Shape, axes: Axes, broadcast_axes: Collection[str] = ()
) -> BatchedArray:
    """Return `value` as an array with the scores' leading axes, followed by `axes`.

    Args:
        name: The argument's name, for the error message.
        value: The argument.
        scores_shape: Determines the sizes of the leading axes, `ROW`, `COLUMN` and `OUT`.
        axes: The last axes. One that the scores lack may have any size.
        broadcast_axes: Those of `axes` that may have size 1. The leading axes always may.
    """
    array = _validation.validate_array(name, value)
    leading_axes = tuple(map(str, range(len(scores_shape) - len(SCORE_AXES))))
    expected_sizes = dict(zip(leading_axes + SCORE_AXES, scores_shape, strict=True))
    all_axes = leading_axes + axes

    def is_valid_size(axis: str, size: int) -> bool:
        can_broadcast = axis in leading_axes or axis in broadcast_axes
        return size == expected_sizes.get(axis, size) or (can_broadcast and size == 1)

    if array.ndim == len(all_axes) and all(map(is_valid_size, all_axes, array.shape, strict=True)):
        return BatchedArray(array, axes)
    symbols = {axis: AXIS_SYMBOLS.get(axis, "e") for axis in axes}
    sizes = [str((symbols | expected_sizes)[axis]) for axis in all_axes]
    hint = "; add each missing axis with None" if array.ndim < len(all_axes) else ""
    if LISTED_PAIR in axes:
        hint = "; for a table of pairs, broadcast both arrays and flatten its axes into e"
    raise ValueError(
        f"{name} must have shape ({', '.join(['*', *symbols.values()])}), which is "
        f"({', '.join(sizes)}) here, got {array.shape}{hint}"
    )


def validate_indices(name: str, value: Any, scores_shape: Shape, axes: Axes) -> BatchedArray:
    """Return `value` as an array of row or column indices that ends in `axes`."""
    return validate_shape(name, _validation.validate_indices(name, value), scores_shape, axes)


def validate_function_operands(
    arrays: Sequence[Any], scores_shape: Shape, axes: Axes
) -> list[BatchedArray]:
    """Return the `arrays` of `map` or `mask`. Each is a scalar, or broadcasts to `axes`."""
    operands = []
    for index, value in enumerate(arrays):
        name = f"arrays[{index}]"
        is_scalar = jnp.isscalar(value) and not isinstance(value, str)
        if is_scalar or jax.export.is_symbolic_dim(value):
            operands.append(BatchedArray(_validation.validate_constant(name, value), ()))
        else:
            operands.append(validate_shape(name, value, scores_shape, axes, broadcast_axes=axes))
    return operands


def validate_function(
    name: str, value: Any, operands: list[BatchedArray], score_dtype: np.dtype | None = None
) -> TracedFunction:
    """Trace a function of scalars. It returns a number if it takes a score, and else a boolean."""
    if not callable(value):
        type_name = _validation.get_type_name(value)
        raise TypeError(f"{name} must be a function of scalars, got {type_name}")
    function, result = trace_function(value, operands, score_dtype)
    if getattr(result, "shape", None) != ():
        raise ValueError(
            f"{name} must give one scalar, got {result}; pass an array that varies over the scores "
            f"after {name}, with their axes, and not through a closure"
        )
    if score_dtype is None:
        _check_boolean(f"what {name} gives", result.dtype)
    elif (
        result.dtype == bool or jnp.result_type(result.dtype, score_dtype).kind != score_dtype.kind
    ):
        raise TypeError(
            f"{name} must give a real number, got {result.dtype}; to drop pairs use mask, and to "
            "count them use jnp.where(condition, 1.0, 0.0)"
        )
    return function


def validate_where(where: Any, arrays: Sequence[Any], scores_shape: Shape) -> masks.Mask:
    """Return the mask for a boolean array, or for a predicate and its arrays."""
    if arrays or callable(where):
        operands = validate_function_operands(arrays, scores_shape, PAIR_AXES)
        return masks.PredicateMask(validate_function("where", where, operands))
    array = validate_shape("where", where, scores_shape, PAIR_AXES, broadcast_axes=PAIR_AXES)
    _check_boolean("where", array.array.dtype)
    return masks.BooleanMask(array)


def _check_boolean(name: str, dtype: np.dtype) -> None:
    if dtype != jnp.bool:
        raise TypeError(
            f"{name} must be boolean, and True for the pairs to keep, got {dtype}; "
            "compare it, as in mask != 0, or add a bias with scores + bias"
        )


def validate_window(causal: bool, window: Any, offset: Any, scores_shape: Shape) -> masks.Mask:
    """Return the mask for the arguments `causal`, `window` and `offset`."""
    *_, row_count, column_count, _ = scores_shape
    if not causal and window is None:
        raise ValueError(f"offset requires causal=True or window, got only offset={offset}")
    before, after = (None, None) if window is None else _validate_window_sizes(window)
    if offset is None:
        if row_count != column_count:
            raise ValueError(
                f"with {row_count} rows and {column_count} columns, causal and window need offset, "
                "the position of row 0: 0 aligns the first row and column, and m - n the last"
            )
        offset = 0
    offset_array = _validation.validate_indices("offset", offset)
    if offset_array.ndim:
        validate_shape("offset", offset_array, scores_shape, ())
    if jax.export.is_symbolic_dim(offset):  # any other offset keeps its range, which may be 64-bit
        offset = offset_array
    return masks.make_window_mask(offset, before, 0 if causal else after)


def _validate_window_sizes(window: Any) -> list[int]:
    sizes = window if isinstance(window, tuple | list) else [window, window]
    sizes = [_validation.validate_integer("window", size) for size in sizes]
    if len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(f"window must be (before, after) or one number, at least 0, got {window}")
    return sizes


def validate_reduction(reduction: Any) -> None:
    """Raise unless `reduction` is one that the losses accept."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')


def validate_weights(weights: Any, scores_shape: Shape) -> BatchedArray | None:
    """Return the rows' weights in a loss, if there are any."""
    return None if weights is None else validate_shape("weights", weights, scores_shape, (ROW,))


def validate_real(name: str, value: Any, scores_shape: Shape = (), axes: Axes = ()) -> BatchedArray:
    """Return a real scalar or, if `axes` are passed, an array that broadcasts to the scores."""
    if hasattr(value, "_expression"):
        raise TypeError(
            f"{name} must be real numbers, got Scores; to combine two, use map and compute the "
            "second score there from its vectors and the pair's indices"
        )
    is_number = isinstance(value, int | float | np.number | np.ndarray | Array)
    if not jax.export.is_symbolic_dim(value) and (not is_number or jnp.iscomplexobj(value)):
        raise TypeError(f"{name} must be real numbers, got {_validation.get_type_name(value)}")
    if np.ndim(value) == 0:
        scalar = float(value) if isinstance(value, int) else value
        return BatchedArray(_validation.validate_constant(name, scalar), ())
    if not axes:
        raise ValueError(
            f"{name} must be a scalar, got shape {jnp.shape(value)}; for one in each row, column "
            "or head, use scores.map(jnp.multiply, array) or scores.map(jnp.divide, array)"
        )
    return validate_shape(name, value, scores_shape, axes, broadcast_axes=axes)


def validate_probability(name: str, value: Any) -> BatchedArray | None:
    """Return a scalar from 0 to 1, or `None` if it is known to be 0. It may be traced."""
    probability = validate_real(name, value)
    if isinstance(value, Array):
        return probability
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return probability if value else None


def validate_binary_labels(labels: Any, scores_shape: Shape) -> BatchedArray:
    """Return boolean targets, `(*, n, m)`, or the indices of the positive columns, `(*, n, e)`."""
    if getattr(labels, "dtype", None) == jnp.bool:
        return validate_shape("labels", labels, scores_shape, PAIR_AXES)
    indices = _validation.validate_indices("labels", labels)
    if indices.ndim == len(scores_shape) - 2:
        indices = indices[..., None]
    elif indices.shape[-2:] == scores_shape[-3:-1]:
        raise ValueError(
            f"integer labels of shape (*, n, m) = {indices.shape} could be targets or column "
            "indices; for targets pass labels == 1, and for indices append a column of -1"
        )
    return validate_shape("labels", indices, scores_shape, (ROW, LABEL))


def validate_dropout(dropout_rate: Any, key: Any) -> Array | None:
    """Return the rate, or `None` if it is known to be 0. Any other rate needs a key."""
    rate = validate_real("dropout_rate", dropout_rate).array
    if not isinstance(dropout_rate, jax.core.Tracer):
        if not 0 <= np.asarray(dropout_rate) < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {dropout_rate}")
        if np.asarray(dropout_rate) == 0:
            return None
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(
            "a dropout_rate that is above 0 or traced needs a key, such as jax.random.key(0), "
            f"got {key!r}"
        )
    return rate


def validate_output_index(index: Any, out_size: int) -> int:
    """Return the non-negative `k` of the index `[..., k]`."""
    match index:
        case (types.EllipsisType(), int() | np.integer() as k) if not isinstance(k, bool):
            if not -out_size <= k < out_size:
                raise IndexError(f"index {k} is out of range for scores with {out_size} outputs")
            return int(k) % out_size
    raise TypeError(
        f"Scores supports only the index [..., k], for one output k, got {index!r}; "
        "use at(rows, columns) for listed pairs, or call dense() to get the array"
    )


@jax.jit
def make_invalid_index_bias(indices: Array, column_count: int) -> BatchedArray:
    """Return a bias for each row: NaN if it lists a column that does not exist, and else 0."""
    _, is_valid = _validation.sanitize_padded_indices(indices, column_count)
    bias = _validation.fill_invalid_with_nan(jnp.zeros((), "float32"), is_valid)
    return BatchedArray(bias, (ROW,))
