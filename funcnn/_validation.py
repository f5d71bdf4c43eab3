"""Validating sizes, params, inputs and indices, with errors that name the cause."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

INT32_LIMITS = np.iinfo(np.int32)

type Layout = Mapping[str, tuple[str, ...]]  # the names of the axes of each parameter


def get_type_name(value: object) -> str:
    """Return the type name of `value` for an error message, in which a tracer is an array."""
    return "an array" if isinstance(value, Array) else type(value).__name__


def validate_integer(name: str, value: object) -> int:
    """Return `value`, a Python or NumPy integer, as an `int`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def validate_size(name: str, value: object) -> int:
    """Return `value` as a positive `int`."""
    size = validate_integer(name, value)
    if size < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return size


def validate_init_arguments(key: object, shapes: Sequence[int], names: Sequence[str]) -> list[int]:
    """Validate the `key` of an `init`, and return its `shapes` as one size for each of `names`."""
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(f"key must be a random key, such as jax.random.key(0), got {key!r}")
    message = f"shapes must be the feature sizes ({', '.join(names)}), got {shapes!r}"
    if not isinstance(shapes, tuple | list):
        raise TypeError(message)
    if len(shapes) != len(names):
        raise ValueError(message)
    return list(map(validate_size, names, shapes, strict=True))


def validate_flag(name: str, value: object) -> bool:
    """Return `value`, a Python or NumPy boolean, as a `bool`."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def resolve_parameter_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Return the dtype of new parameters. `None` means JAX's default floating-point type."""
    if dtype is None or dtype is float or dtype is complex:
        return jnp.result_type(dtype or float)
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point or complex type, got {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"dtype={dtype} needs 64-bit mode, which is off; "
            'call jax.config.update("jax_enable_x64", True) first'
        )
    return dtype


def cast_checked(array: Any, dtype: np.dtype) -> Any:
    """Cast `array` to `dtype`, or raise if that would do more than round its values."""
    if array.dtype == dtype:
        return array
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"converting {array.dtype} to {dtype} would lose the imaginary part")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    isfinite = np.isfinite if isinstance(array, np.ndarray) else jnp.isfinite
    if jnp.issubdtype(dtype, jnp.inexact):
        is_lossy = (isfinite(array) & ~isfinite(result)).any()
    else:
        is_lossy = (result != array).any()
    if not isinstance(is_lossy, jax.core.Tracer) and is_lossy:
        raise ValueError(f"{dtype} cannot hold these values, up to {abs(array).max()} in magnitude")
    return result


def validate_array(name: str, value: object) -> Array:
    """Return `value`, a JAX or NumPy array, as a JAX array that no later edit can change."""
    if isinstance(value, Array):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}")
    if value.dtype.kind in "iu":  # JAX would wrap a 64-bit integer around
        try:
            value = cast_checked(value, jax.dtypes.canonicalize_dtype(value.dtype))
        except ValueError as error:
            raise ValueError(f"{name} needs jax_enable_x64, since {error}") from None
    return jnp.asarray(np.array(value))


def validate_constant(name: str, value: Any) -> Any:
    """Return a Python number unchanged, to keep its weak type, and all else as an array."""
    if isinstance(value, Array) or jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    array = validate_array(name, np.asarray(value))
    return array if isinstance(value, np.ndarray | np.generic) else value


def validate_features(name: str, value: object, feature_count: int) -> Array:
    """Return an input whose last axis has size `feature_count`."""
    x = validate_array(name, value)
    if x.ndim == 0 or x.shape[-1] != feature_count:
        actual = f"{x.shape[-1]} in shape {x.shape}" if x.ndim else "a scalar"
        raise ValueError(
            f"{name} must have {feature_count} features on its last axis, got {actual}"
        )
    return x


def validate_params(params: object, layout: Layout, optional: Collection[str]) -> dict[str, int]:
    """Validate the keys and shapes of `params`, and return the size of each axis in `layout`."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be the dict that init returns, got {get_type_name(params)}")
    if unknown_keys := [key for key in params if key not in layout]:
        raise ValueError(f"params has unknown keys {unknown_keys}; this layer takes {list(layout)}")
    if missing_keys := [key for key in layout if key not in params and key not in optional]:
        raise ValueError(f"params lacks {missing_keys}; it has {list(params)}")
    sizes: dict[str, int] = {}
    for key in filter(params.__contains__, layout):
        name = f"params[{key!r}]"
        _record_sizes(name, validate_array(name, params[key]).shape, layout[key], sizes)
    return sizes


def _record_sizes(
    name: str, shape: tuple[int, ...], axes: tuple[str, ...], sizes: dict[str, int]
) -> None:
    """Add the size of each axis to `sizes`, or raise if one differs. The axis "1" has size 1."""
    if len(shape) == len(axes):
        expected_shape = tuple(
            1 if axis == "1" else sizes.setdefault(axis, size)
            for axis, size in zip(axes, shape, strict=True)
        )
        if shape == expected_shape:
            return
    hint = "; stacked params need jax.vmap" if len(shape) == len(axes) + 1 else ""
    expected = [f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes]
    raise ValueError(f"{name} must have shape ({', '.join(expected)}), got {shape}{hint}")


def validate_pair_inputs(x1: object, x2: object) -> tuple[Array, Array]:
    """Return two sets of rows, `(*, n, in1)` and `(*, m, in2)`."""
    x1 = validate_array("x1", x1)
    x2 = validate_array("x2", x2)
    if x1.ndim < 2 or x1.ndim != x2.ndim:
        raise ValueError(
            f"all pairs need x1 (*, n, in1) and x2 (*, m, in2) of the same rank, got shapes "
            f"{x1.shape} and {x2.shape}; add the missing axes, as in {_suggest_new_axes(x1, x2)}"
        )
    if not _can_broadcast(x1.shape[:-2], x2.shape[:-2]):
        raise ValueError(
            f"the axes of x1 and x2 before the rows must be equal or 1, got shapes {x1.shape} "
            f"and {x2.shape}"
        )
    return x1, x2


def _suggest_new_axes(x1: Array, x2: Array) -> str:
    """Suggest an index for the input of lower rank: one row for each example, or shared rows."""
    name, shorter, longer = ("x1", x1, x2) if x1.ndim <= x2.ndim else ("x2", x2, x1)
    if shorter.ndim > 1 and shorter.shape[:-1] == longer.shape[:-2]:
        return f"{name}[{':, ' * (shorter.ndim - 1)}None]"
    new_axis_count = max(1, longer.ndim - shorter.ndim)
    return f"{name}[{', '.join(['None'] * new_axis_count)}]"


def check_rows_broadcast(shape1: tuple[int, ...], shape2: tuple[int, ...]) -> None:
    """Raise unless the leading axes of `x1` and `x2`, which have these shapes, broadcast."""
    if len(shape1) == 1 or len(shape2) == 1:
        return
    if len(shape1) != len(shape2):
        name = "x1" if len(shape1) < len(shape2) else "x2"
        existing_axes = ":, " * (min(len(shape1), len(shape2)) - 1)
        new_axes = ", ".join(["None"] * abs(len(shape1) - len(shape2)))
        raise ValueError(
            f"x1 and x2 must have the same rank unless one is a single vector, got shapes "
            f"{shape1} and {shape2}; add the missing axis, as in {name}[{existing_axes}{new_axes}]"
        )
    if not _can_broadcast(shape1[:-1], shape2[:-1]):
        raise ValueError(
            f"the leading axes of x1 and x2 must be equal or 1, got shapes {shape1} and "
            f"{shape2}; to score every row against every other, use pairwise"
        )


def _can_broadcast(shape1: Sequence[int], shape2: Sequence[int]) -> bool:
    sizes = zip(shape1, shape2, strict=True)
    return all(size1 == size2 or 1 in (size1, size2) for size1, size2 in sizes)


def validate_indices(name: str, value: Any) -> Array:
    """Return an array of integers. An index beyond int32 is clipped, so it stays out of range."""
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    if type(value) is int or isinstance(value, np.integer):
        value = np.asarray(min(max(int(value), INT32_LIMITS.min), INT32_LIMITS.max))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize > 4:
        value = np.asarray(value.clip(INT32_LIMITS.min, INT32_LIMITS.max), "int32")
    indices = validate_array(name, value)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integer indices, got {indices.dtype}")
    return indices


def fill_invalid_with_nan(x: Array, is_valid: Array) -> Array:
    """Return `x` with NaN where `is_valid` is false. Otherwise `debug_nans` sees no NaN."""
    # Broadcasting by multiplication gives all three arguments of `where` the same sharding.
    indicators = is_valid.astype(x.dtype) * jnp.ones_like(x)
    return jnp.where(indicators != 0, x * jnp.ones_like(indicators), indicators / indicators)


def is_in_range(indices: Array, size: int) -> Array:
    """Return whether each index is in `range(size)`."""
    indices = _upcast_indices(indices)
    return (indices >= 0) & (indices < size)


def _upcast_indices(indices: Array) -> Array:
    return indices if indices.dtype.itemsize > 4 else indices.astype("int32")


def sanitize_indices(indices: Array, size: int) -> tuple[Array, Array]:
    """Return int32 indices with 0 for those outside `range(size)`, and which ones are inside."""
    is_valid = is_in_range(indices, size)
    return jnp.where(is_valid, _upcast_indices(indices), 0).astype("int32"), is_valid


def sanitize_padded_indices(indices: Array, size: int) -> tuple[Array, Array]:
    """Return int32 lists with -1 for indices outside `range(size)`, and which lists were valid.

    The lists are along the last axis. A valid list has no index outside the range except -1.
    """
    sanitized, is_valid = sanitize_indices(indices, size)
    padded = jnp.where(is_valid, sanitized, -1)
    return padded, (is_valid | (indices.astype("int32") == -1)).all(-1)
