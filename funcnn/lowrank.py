"""The low-rank bilinear layer: `y = ((x1 @ factor1) * (x2 @ factor2)) @ factor_out + bias`."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from funcnn import _layer, _params, _validation
from funcnn._contraction import contract
from funcnn._jit import jit_layer
from funcnn._layer import QueryKeyFactorization
from funcnn._params import Initializer, Params
from funcnn._scores import Scores
from funcnn._tiling import NamedArray

__all__ = ["apply", "init", "pairwise", "scores", "to_dense"]

LAYOUT = {
    "factor1": ("in1", "rank"),
    "factor2": ("in2", "rank"),
    "factor_out": ("rank", "out"),
    "bias": ("out",),
}


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    rank: int,
    bias: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> Params:
    """Initialize the params, so that unit-variance inputs give outputs near unit variance.

    A factor with n rows is uniform in ±√(3/n). The bias starts at zero.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in1, in2, out)`.
        rank: The size to which both inputs are projected.
        bias: Whether to add a bias.
        dtype: The params' dtype; JAX's default float if `None`.
        weight_init: An initializer `(key, shape, dtype)` for each of the three factors.

    Returns:
        `factor1 (in1, rank)`, `factor2 (in2, rank)`, `factor_out (rank, out)` and `bias (out,)`.

    Example:
        >>> jax.tree.map(jnp.shape, lowrank.init(jax.random.key(0), (3, 4, 5), rank=2))
        {'bias': (5,), 'factor1': (3, 2), 'factor2': (4, 2), 'factor_out': (2, 5)}
    """
    in1, in2, out = _validation.validate_init_arguments(key, shapes, _layer.SIZE_NAMES)
    rank = _validation.validate_size("rank", rank)
    dtype = _validation.resolve_parameter_dtype(dtype)
    factors = {"factor1": (in1, rank), "factor2": (in2, rank), "factor_out": (rank, out)}
    params = {}
    for (name, shape), factor_key in zip(factors.items(), jax.random.split(key, 3), strict=True):
        initializer = weight_init or _params.make_variance_scaling_initializer(shape[0])
        params[name] = _params.run_initializer(initializer, factor_key, shape, dtype)
    return params | _params.make_zero_bias(bias, out, dtype)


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

        y = ((x1 @ factor1) * (x2 @ factor2)) @ factor_out + bias

    Takes `(*, in1)` and `(*, in2)` and returns `(*, out)`, as `bilinear.apply` does.

    Example:
        >>> params = lowrank.init(jax.random.key(0), (3, 4, 5), rank=2)
        >>> lowrank.apply(params, jnp.ones((8, 3)), jnp.ones((8, 4))).shape
        (8, 5)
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

    Takes `(*, n, in1)` and `(*, m, in2)` and returns `(*, n, m, out)`, as `bilinear.pairwise` does.

    Example:
        >>> params = lowrank.init(jax.random.key(0), (4, 6, 7), rank=3)
        >>> lowrank.pairwise(params, jnp.ones((2, 3, 4)), jnp.ones((2, 5, 6))).shape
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

    Takes `(*, n, in1)` and `(*, m, in2)`, as `bilinear.scores` does.

    Example:
        >>> params, x = lowrank.init(jax.random.key(0), (4, 4, 2), rank=3), jnp.ones((5, 4))
        >>> lowrank.scores(params, x, x).top_k(3)[1].shape
        (5, 3, 2)
    """
    return _layer.make_layer_scores(_factorize_with_projections, params, x1, x2, output, precision)


def _make_inputs(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> _layer.LayerInputs:
    sizes = _validation.validate_params(params, LAYOUT, optional=["bias"])
    return _layer.make_layer_inputs(
        params, LAYOUT, (x1, x2), (sizes["in1"], sizes["in2"]), precision
    )


def _factorize(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> QueryKeyFactorization:
    inputs = _make_inputs(params, x1, x2, precision)
    if inputs.x1.array.shape[:-1] != inputs.x2.array.shape[:-1]:
        return _factorize_with_projections(params, x1, x2, precision)
    # Each row's projection is used once, so it is computed tile by tile and never stored.
    factors = [inputs.params[key] for key in ("factor1", "factor_out", "factor2")]
    return QueryKeyFactorization(inputs, [[inputs.x1, *factors]], keys=inputs.x2)


def _factorize_with_projections(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> QueryKeyFactorization:
    """Store both inputs' projections to `rank` features, since many pairs use each of them."""
    inputs = _make_inputs(params, x1, x2, precision)

    def project(x: NamedArray, factor_name: str) -> NamedArray:
        return inputs.project([[x, inputs.params[factor_name]]], (*x.axes[:-1], "rank"))

    query_terms = [[project(inputs.x1, "factor1"), inputs.params["factor_out"]]]
    keys = project(inputs.x2, "factor2")
    return QueryKeyFactorization(inputs, query_terms, keys, projects_keys=True)


def to_dense(params: Params) -> Params:
    """Return `bilinear` params for the same function.

        weight[k, i, j] = sum over r of factor1[i, r] * factor2[j, r] * factor_out[r, k]

    Example:
        >>> dense = lowrank.to_dense(lowrank.init(jax.random.key(0), (3, 4, 5), rank=2))
        >>> jax.tree.map(jnp.shape, dense)
        {'bias': (5,), 'weight': (5, 3, 4)}
    """
    _validation.validate_params(params, LAYOUT, optional=["bias"])
    factors = [NamedArray(jnp.asarray(params[key]), LAYOUT[key]) for key in LAYOUT if key != "bias"]
    dtype = jnp.result_type(*(factor.array for factor in factors))
    return _params.replace_weight(
        params, contract([factors], ("out", "in1", "in2"), dtype, "highest")
    )
