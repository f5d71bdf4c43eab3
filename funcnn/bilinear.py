"""The bilinear layer: `y[k] = x1 · weight[k] · x2 + bias[k]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from funcnn import _layer, _params, _validation
from funcnn._jit import jit_layer
from funcnn._layer import QueryKeyFactorization
from funcnn._params import Initializer, Params
from funcnn._scores import Scores

__all__ = ["apply", "init", "pairwise", "scores", "unit_variance"]

LAYOUT = {"weight": ("out", "in1", "in2"), "bias": ("out",)}


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    bias: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> Params:
    """Initialize the params, uniform in ±1/√in1 as in PyTorch.

    On unit-variance inputs the outputs then have a standard deviation near √(in2/3). Pass
    `weight_init=bilinear.unit_variance` to get 1.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in1, in2, out)`.
        bias: Whether to add a bias.
        dtype: The params' dtype; JAX's default float if `None`.
        weight_init: An initializer `(key, shape, dtype)` for the weight.

    Returns:
        `weight` of shape `(out, in1, in2)` and `bias` of shape `(out,)`.

    Example:
        >>> jax.tree.map(jnp.shape, bilinear.init(jax.random.key(0), (3, 4, 5)))
        {'bias': (5,), 'weight': (5, 3, 4)}
    """
    in1, in2, out = _validation.validate_init_arguments(key, shapes, _layer.SIZE_NAMES)
    dtype = _validation.resolve_parameter_dtype(dtype)
    weight_key, bias_key = jax.random.split(key)
    default = _params.make_uniform_initializer(1 / math.sqrt(in1))
    params = {
        "weight": _params.run_initializer(
            weight_init or default, weight_key, (out, in1, in2), dtype
        )
    }
    if _validation.validate_flag("bias", bias):
        params["bias"] = _params.run_initializer(default, bias_key, (out,), dtype)
    return params


@jit_layer
def apply(
    params: Params,
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    output: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Score each row of `x1` against the corresponding row of `x2`.

        y[k] = x1 · weight[k] · x2 + bias[k]

    Args:
        params: What `init` returned.
        x1: Shape `(*, in1)`.
        x2: Shape `(*, in2)`. The leading axes broadcast if both inputs have the same rank,
            or if one is a single vector.
        output: Indices into `out` with the leading shape of `x1`, to score each row with that one
            output.
        precision: As in `jax.lax.dot_general`.

    Returns:
        Shape `(*, out)`, or `(*, 1)` with `output`.

    Example:
        >>> params = {"weight": jnp.eye(2)[None], "bias": jnp.array([0.5])}
        >>> bilinear.apply(params, jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])).tolist()
        [11.5]
    """
    return _factorize(params, x1, x2, precision).apply(output)


@jit_layer
def pairwise(
    params: Params,
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    output: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """Score every row of `x1` against every row of `x2`, without repeating either.

        y[..., a, b, :] = apply(params, x1[..., a, :], x2[..., b, :])

    Args:
        params: What `init` returned.
        x1: Shape `(*, n, in1)`.
        x2: Shape `(*, m, in2)`, of the same rank. The leading axes broadcast.
        output: Indices into `out` of shape `(*, n)`, to score each row with that one output.
        precision: As in `jax.lax.dot_general`.

    Returns:
        Shape `(*, n, m, out)`, or `(*, n, m, 1)` with `output`.

    Example:
        >>> params = bilinear.init(jax.random.key(0), (4, 6, 7))
        >>> bilinear.pairwise(params, jnp.ones((2, 3, 4)), jnp.ones((2, 5, 6))).shape
        (2, 3, 5, 7)
    """
    return _layer.apply_pairwise(_factorize, params, x1, x2, output, precision)


def scores(
    params: Params,
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    output: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Scores:
    """Return what `pairwise` would, as `funcnn.Scores`, which never stores the scores.

    Args:
        params: What `init` returned.
        x1: Shape `(*, n, in1)`.
        x2: Shape `(*, m, in2)`, of the same rank. The leading axes broadcast.
        output: Indices into `out` of shape `(*, n)`, to score each row with that one output.
        precision: As in `jax.lax.dot_general`.

    Returns:
        `Scores` of shape `(*, n, m, out)`, or `(*, n, m, 1)` with `output`.

    Example:
        >>> params, x = bilinear.init(jax.random.key(0), (4, 4, 2)), jnp.ones((5, 4))
        >>> bilinear.scores(params, x, x).mask(causal=True).attend(x).shape
        (5, 2, 4)
    """
    return _layer.make_layer_scores(_factorize, params, x1, x2, output, precision)


def _factorize(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> QueryKeyFactorization:
    sizes = _validation.validate_params(params, LAYOUT, optional=["bias"])
    inputs = _layer.make_layer_inputs(
        params, LAYOUT, (x1, x2), (sizes["in1"], sizes["in2"]), precision
    )
    return QueryKeyFactorization(inputs, [[inputs.x1, inputs.params["weight"]]], keys=inputs.x2)


def unit_variance(key: Array, shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    """Return a weight, uniform in ±√(3/(in1·in2)), that preserves unit variance.

    Args:
        key: A JAX random key.
        shape: The weight's shape, `(out, in1, in2)`.
        dtype: The weight's dtype.

    Example:
        >>> params = bilinear.init(jax.random.key(0), (30, 40, 5), weight_init=unit_variance)
        >>> bool(abs(params["weight"]).max() <= 0.05)
        True
    """
    initializer = _params.make_variance_scaling_initializer(math.prod(shape[1:]))
    return _params.run_initializer(
        initializer, key, tuple(shape), _validation.resolve_parameter_dtype(dtype)
    )
