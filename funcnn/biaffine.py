"""The biaffine layer: a bilinear layer plus a linear term in each input."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from funcnn import _layer, _params, _validation, bilinear
from funcnn._jit import jit_layer
from funcnn._layer import QueryKeyFactorization
from funcnn._params import Initializer, Params
from funcnn._scores import Scores

__all__ = ["apply", "from_dense", "init", "pairwise", "scores", "to_dense"]

LAYOUT = {**bilinear.LAYOUT, "weight1": ("out", "in1"), "weight2": ("out", "in2")}
_OPTIONAL_KEYS = ("bias", "weight1", "weight2")


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    bias: bool = True,
    linear1: bool = True,
    linear2: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> Params:
    """Initialize the params, so that unit-variance inputs give outputs near unit variance.

    The weight is uniform in ±√(3/(in1·in2)). The linear terms and the bias start at zero.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in1, in2, out)`.
        bias: Whether to add a bias.
        linear1: Whether to add `weight1 · x1`.
        linear2: Whether to add `weight2 · x2`.
        dtype: The params' dtype; JAX's default float if `None`.
        weight_init: An initializer `(key, shape, dtype)` for `weight`.

    Returns:
        `weight (out, in1, in2)`, `weight1 (out, in1)`, `weight2 (out, in2)` and `bias (out,)`.

    Example:
        >>> jax.tree.map(jnp.shape, biaffine.init(jax.random.key(0), (3, 4, 5), linear1=False))
        {'bias': (5,), 'weight': (5, 3, 4), 'weight2': (5, 4)}
    """
    weight_init = weight_init or bilinear.unit_variance
    params = bilinear.init(key, shapes, bias=False, dtype=dtype, weight_init=weight_init)
    out, in1, in2 = params["weight"].shape
    dtype = params["weight"].dtype
    if _validation.validate_flag("linear1", linear1):
        params["weight1"] = jnp.zeros((out, in1), dtype)
    if _validation.validate_flag("linear2", linear2):
        params["weight2"] = jnp.zeros((out, in2), dtype)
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

        y[k] = x1 · weight[k] · x2 + weight1[k] · x1 + weight2[k] · x2 + bias[k]

    Takes `(*, in1)` and `(*, in2)` and returns `(*, out)`, as `bilinear.apply` does.

    Example:
        >>> params = {"weight": jnp.ones((1, 1, 1)), "weight1": jnp.array([[10.0]])}
        >>> biaffine.apply(params, jnp.array([2.0]), jnp.array([3.0])).tolist()
        [26.0]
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
        >>> params = biaffine.init(jax.random.key(0), (4, 6, 7))
        >>> biaffine.pairwise(params, jnp.ones((2, 3, 4)), jnp.ones((2, 5, 6))).shape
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
        >>> params, x = biaffine.init(jax.random.key(0), (4, 4, 2)), jnp.ones((5, 4))
        >>> biaffine.scores(params, x, x).cross_entropy(jnp.arange(5), reduction="none").shape
        (5, 2)
    """
    return _layer.make_layer_scores(_factorize, params, x1, x2, output, precision)


def _factorize(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> QueryKeyFactorization:
    sizes = _validation.validate_params(params, LAYOUT, _OPTIONAL_KEYS)
    inputs = _layer.make_layer_inputs(
        params, LAYOUT, (x1, x2), (sizes["in1"], sizes["in2"]), precision
    )
    query_terms = [[inputs.x1, inputs.params["weight"]]]
    bias_terms = []
    if "weight1" in params:
        bias_terms.append([inputs.x1, inputs.params["weight1"]])
    if "weight2" in params:
        query_terms.append([inputs.params["weight2"]])
    return QueryKeyFactorization(inputs, query_terms, inputs.x2, bias_terms)


def to_dense(params: Params) -> Params:
    """Return `bilinear` params for the same function, in the form that parsers store.

    The result expects a 1 appended to `x1` if `weight2` is present, and to `x2` if `weight1`
    is. So `weight2` becomes the weight's last row and `weight1` its last column. The corner
    where they meet is zero, and the bias stays the bias.

    Example:
        >>> dense = biaffine.to_dense(biaffine.init(jax.random.key(0), (3, 4, 5)))
        >>> jax.tree.map(jnp.shape, dense)
        {'bias': (5,), 'weight': (5, 4, 5)}
    """
    _validation.validate_params(params, LAYOUT, _OPTIONAL_KEYS)
    weight = params["weight"]
    if "weight1" in params:
        weight = jnp.concatenate([weight, params["weight1"][:, :, None]], axis=2)
    if "weight2" in params:
        last_row = jnp.pad(params["weight2"], [(0, 0), (0, int("weight1" in params))])
        weight = jnp.concatenate([weight, last_row[:, None, :]], axis=1)
    return _params.replace_weight(params, weight)


def from_dense(params: Params, linear1: bool = True, linear2: bool = True) -> Params:
    """Split `bilinear` params that expect appended 1s. This is the inverse of `to_dense`.

    With both linear terms, the weight's corner multiplies 1 by 1, so it is added to the
    bias, and the result always has one.

    Args:
        params: `weight` of shape `(out, in1 + linear2, in2 + linear1)`, and perhaps `bias`.
        linear1: Whether a 1 was appended to `x2`, which gives the term in `x1`.
        linear2: Whether a 1 was appended to `x1`, which gives the term in `x2`.

    Example:
        >>> params = biaffine.from_dense({"weight": jnp.array([[[1.0, 2.0], [3.0, 4.0]]])})
        >>> {key: value.item() for key, value in params.items()}
        {'weight': 1.0, 'weight1': 2.0, 'weight2': 3.0, 'bias': 4.0}
    """
    sizes = _validation.validate_params(params, bilinear.LAYOUT, optional=["bias"])
    in1 = sizes["in1"] - _validation.validate_flag("linear2", linear2)
    in2 = sizes["in2"] - _validation.validate_flag("linear1", linear1)
    weight = jnp.asarray(params["weight"])
    if in1 < 1 or in2 < 1:
        raise ValueError(f"a weight of shape {weight.shape} has no features beside the appended 1")
    split = _params.replace_weight(params, weight[:, :in1, :in2])
    if linear1:
        split["weight1"] = weight[:, :in1, in2]
    if linear2:
        split["weight2"] = weight[:, in1, :in2]
    if linear1 and linear2:
        split["bias"] = weight[:, in1, in2] + params.get("bias", 0)
    return split
