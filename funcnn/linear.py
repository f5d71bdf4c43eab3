"""The linear layer: `y = x @ W + b`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from funcnn import _params, _validation
from funcnn._contraction import contract
from funcnn._jit import jit_layer
from funcnn._params import Initializer, Params
from funcnn._tiling import (
    NamedArray,
    get_accumulation_dtype,
    is_explicitly_sharded,
    name_batch_axes,
)

__all__ = ["apply", "init"]

LAYOUT = {"W": ("in", "out"), "b": ("1", "out")}


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    use_bias: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> Params:
    """Initialize the params: `W` is Glorot uniform, in ±√(6/(in+out)), and `b` is zeros.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in, out)`.
        use_bias: Whether to add a bias.
        dtype: The params' dtype; JAX's default float if `None`.
        weight_init: An initializer `(key, shape, dtype)` for `W`.

    Returns:
        `W` of shape `(in, out)` and `b` of shape `(1, out)`.

    Example:
        >>> jax.tree.map(jnp.shape, linear.init(jax.random.key(0), (3, 4)))
        {'W': (3, 4), 'b': (1, 4)}
    """
    in_size, out_size = _validation.validate_init_arguments(key, shapes, ("in_size", "out_size"))
    dtype = _validation.resolve_parameter_dtype(dtype)
    default_init = _params.make_uniform_initializer(math.sqrt(6 / (in_size + out_size)))
    params = {
        "W": _params.run_initializer(weight_init or default_init, key, (in_size, out_size), dtype)
    }
    if _validation.validate_flag("use_bias", use_bias):
        params["b"] = jnp.zeros((1, out_size), dtype)
    return params


@jit_layer
def apply(params: Params, x: ArrayLike, *, precision: PrecisionLike = None) -> Array:
    """Map each row of `x`.

        y = x @ W + b

    Args:
        params: What `init` returned.
        x: Shape `(*, in)`.
        precision: As in `jax.lax.dot_general`.

    Returns:
        Shape `(*, out)`.

    Example:
        >>> params = {"W": jnp.array([[1.0], [2.0]]), "b": jnp.array([[0.5]])}
        >>> linear.apply(params, jnp.array([3.0, 4.0])).tolist()
        [11.5]
    """
    sizes = _validation.validate_params(params, LAYOUT, optional=["b"])
    x = _validation.validate_features("x", x, sizes["in"])
    dtype = jnp.result_type(x, *params.values())
    is_sharded = is_explicitly_sharded([jax.typeof(array) for array in (x, *params.values())])
    if is_sharded or x.dtype != dtype or dtype != get_accumulation_dtype(dtype):
        return _apply_with_contraction(params, x, dtype, precision)
    # One plain matmul needs no tiling, and every JAX tool can see it.
    y = jnp.dot(x, params["W"].astype(dtype), precision=precision)
    if "b" not in params:
        return y
    return y + jnp.expand_dims(params["b"][0].astype(dtype), range(y.ndim - 1))


def _apply_with_contraction(
    params: Params, x: Array, dtype: np.dtype, precision: PrecisionLike
) -> Array:
    """Use the contraction, which resolves shardings and never casts all of `x` at once."""
    row_axes = name_batch_axes(x.ndim - 1)
    terms = [[NamedArray(x, (*row_axes, "in")), NamedArray(params["W"], LAYOUT["W"])]]
    if "b" in params:
        terms.append([NamedArray(params["b"], LAYOUT["b"])])
    return contract(terms, (*row_axes, "out"), dtype, precision)
