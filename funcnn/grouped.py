"""The grouped bilinear layer, in which slice g of `x1` meets only slice g of `x2`."""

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
from funcnn._tiling import NamedArray, constrain_unit_axis_layout, replicate_dimension

__all__ = ["apply", "init", "pairwise", "scores", "to_dense"]

# Here `in1` and `in2` are the features of one group.
LAYOUT = {"weight": ("out", "groups", "in1", "in2"), "bias": ("out",)}


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    groups: int,
    bias: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> Params:
    """Initialize the params, so that unit-variance inputs give outputs near unit variance.

    The weight is uniform in ±√(3·groups/(in1·in2)). The bias starts at zero.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in1, in2, out)`.
        groups: The number of slices. It must divide `in1` and `in2`.
        bias: Whether to add a bias.
        dtype: The params' dtype; JAX's default float if `None`.
        weight_init: An initializer `(key, shape, dtype)` for the weight.

    Returns:
        `weight (out, groups, in1/groups, in2/groups)` and `bias (out,)`.

    Example:
        >>> jax.tree.map(jnp.shape, grouped.init(jax.random.key(0), (6, 8, 5), groups=2))
        {'bias': (5,), 'weight': (5, 2, 3, 4)}
    """
    in1, in2, out = _validation.validate_init_arguments(key, shapes, _layer.SIZE_NAMES)
    groups = _validation.validate_size("groups", groups)
    if in1 % groups or in2 % groups:
        raise ValueError(
            f"groups must divide in1_features={in1} and in2_features={in2}, got {groups}"
        )
    dtype = _validation.resolve_parameter_dtype(dtype)
    shape = (out, groups, in1 // groups, in2 // groups)
    weight = _params.run_initializer(weight_init or bilinear.unit_variance, key, shape, dtype)
    return {"weight": weight} | _params.make_zero_bias(bias, out, dtype)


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

        y[k] = bias[k] + sum over g of (slice g of x1) · weight[k, g] · (slice g of x2)

    Takes `(*, in1)` and `(*, in2)` and returns `(*, out)`, as `bilinear.apply` does.

    Example:
        >>> params = {"weight": jnp.ones((1, 2, 1, 1))}
        >>> grouped.apply(params, jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])).tolist()
        [11.0]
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
        >>> params = grouped.init(jax.random.key(0), (4, 6, 7), groups=2)
        >>> grouped.pairwise(params, jnp.ones((2, 3, 4)), jnp.ones((2, 5, 6))).shape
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
        >>> params, x = grouped.init(jax.random.key(0), (4, 4, 2), groups=2), jnp.ones((5, 4))
        >>> grouped.scores(params, x, x).logsumexp().shape
        (5, 2)
    """
    return _layer.make_layer_scores(_factorize, params, x1, x2, output, precision)


def _factorize(
    params: Params, x1: ArrayLike, x2: ArrayLike, precision: PrecisionLike
) -> QueryKeyFactorization:
    sizes = _validation.validate_params(params, LAYOUT, optional=["bias"])
    group_count = sizes["groups"]
    feature_counts = (group_count * sizes["in1"], group_count * sizes["in2"])
    inputs = _layer.make_layer_inputs(params, LAYOUT, (x1, x2), feature_counts, precision)

    def split_into_groups(x: NamedArray) -> NamedArray:
        *row_axes, feature_axis = x.axes
        array = constrain_unit_axis_layout(replicate_dimension(x.array, -1))
        array = array.reshape(*array.shape[:-1], group_count, sizes[feature_axis])
        return NamedArray(array, (*row_axes, "groups", feature_axis))

    query_terms = [[split_into_groups(inputs.x1), inputs.params["weight"]]]
    return QueryKeyFactorization(inputs, query_terms, keys=split_into_groups(inputs.x2))


def to_dense(params: Params) -> Params:
    """Return `bilinear` params for the same function: each `weight[k]` is block diagonal.

    Example:
        >>> grouped.to_dense({"weight": jnp.ones((1, 2, 1, 2))})["weight"].tolist()
        [[[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]]]
    """
    _validation.validate_params(params, LAYOUT, optional=["bias"])
    out, groups, in1, in2 = params["weight"].shape
    on_diagonal = jnp.eye(groups, dtype=bool).reshape(1, groups, 1, groups, 1)
    blocks = jnp.where(on_diagonal, params["weight"][:, :, :, None, :], 0)
    return _params.replace_weight(params, blocks.reshape(out, groups * in1, groups * in2))
