"""The type of params, and their initializers."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import _validation
from funcnn._tiling import get_accumulation_dtype

Params = dict[str, Array]
Initializer = Callable[[Array, tuple[int, ...], Any], Array]


def run_initializer(
    initializer: Initializer, key: Array, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    """Call `initializer` and check its result. Half precision is sampled in float32."""
    if not callable(initializer):
        raise TypeError(f"weight_init must be a function (key, shape, dtype), got {initializer!r}")
    values = _validation.validate_array(
        "the initializer's result", initializer(key, shape, get_accumulation_dtype(dtype))
    )
    if values.shape != shape:
        raise ValueError(f"the initializer must return shape {shape}, got {values.shape}")
    return jnp.array(values, dtype)


def make_uniform_initializer(bound: float) -> Initializer:
    """Return an initializer that is uniform in ±`bound`."""

    def sample_uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        if not jnp.issubdtype(dtype, jnp.complexfloating):
            return jax.random.uniform(key, shape, dtype, -bound, bound)
        # The real and the imaginary part each have half of the variance.
        parts = make_uniform_initializer(bound / math.sqrt(2))(
            key, (2, *shape), jnp.finfo(dtype).dtype
        )
        return jax.lax.complex(parts[0], parts[1])

    return sample_uniform


def make_variance_scaling_initializer(fan_in: int) -> Initializer:
    """Return an initializer that keeps a weighted sum of `fan_in` inputs at unit variance."""
    return make_uniform_initializer(math.sqrt(3 / fan_in))


def make_zero_bias(bias: bool, out: int, dtype: np.dtype) -> Params:
    """Return the params of a bias that starts at zero, or no params if `bias` is false."""
    return {"bias": jnp.zeros(out, dtype)} if _validation.validate_flag("bias", bias) else {}


def replace_weight(params: Params, weight: Array) -> Params:
    """Return params that hold `weight`, and the bias of `params` if they have one."""
    return {"weight": weight, "bias": params["bias"]} if "bias" in params else {"weight": weight}
