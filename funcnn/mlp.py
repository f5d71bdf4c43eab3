"""The feed-forward network: linear layers with an activation between them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from funcnn import _validation, linear
from funcnn._jit import jit_layer
from funcnn._params import Initializer, Params

__all__ = ["apply", "init"]


def init(
    key: Array,
    shapes: Sequence[int],
    *,
    use_bias: bool = True,
    dtype: DTypeLike | None = None,
    weight_init: Initializer | None = None,
) -> list[Params]:
    """Initialize the params of each linear layer. The options are those of `linear.init`.

    Args:
        key: A JAX random key.
        shapes: The feature sizes `(in, hidden..., out)`.

    Example:
        >>> jax.tree.map(jnp.shape, mlp.init(jax.random.key(0), (3, 8, 2)))
        [{'W': (3, 8), 'b': (1, 8)}, {'W': (8, 2), 'b': (1, 2)}]
    """
    hidden_count = len(shapes) - 2 if isinstance(shapes, Sequence) else 0
    names = ["in_size", *["a hidden size"] * hidden_count, "out_size"]
    sizes = _validation.validate_init_arguments(key, shapes, names)
    init_layer = functools.partial(
        linear.init, use_bias=use_bias, dtype=dtype, weight_init=weight_init
    )
    return list(
        map(
            init_layer,
            jax.random.split(key, len(sizes) - 1),
            itertools.pairwise(sizes),
            strict=True,
        )
    )


def apply(
    params: Sequence[Params],
    x: ArrayLike,
    *,
    activation: Callable[[Array], Array] = jax.nn.relu,
    precision: PrecisionLike = None,
) -> Array:
    """Apply the layers in order, with no activation after the last.

        y = linear(... activation(linear(x)))

    Args:
        params: What `init` returned.
        x: Shape `(*, in)`.
        activation: The function between layers.
        precision: As in `jax.lax.dot_general`.

    Returns:
        Shape `(*, out)`.

    Example:
        >>> params = mlp.init(jax.random.key(0), (3, 8, 2))
        >>> mlp.apply(params, jnp.ones((5, 3)), activation=jnp.tanh).shape
        (5, 2)
    """
    # Only the default is jitted with the layers. Another function may be new on each call, or may
    # close over values that change, and `jit` would recompile or keep the old values.
    if activation is jax.nn.relu:
        return _apply_jitted_layers(params, x, precision=precision)
    if not callable(activation):
        raise TypeError(f"activation must be a function, got {activation!r}")
    return _apply_layers(params, x, activation, precision)


def _apply_layers(
    params: Sequence[Params],
    x: ArrayLike,
    activation: Callable[[Array], Array] = jax.nn.relu,
    precision: PrecisionLike = None,
) -> Array:
    if not isinstance(params, list | tuple):
        raise TypeError(
            f"params must be the list that init returns, got {_validation.get_type_name(params)}"
        )
    if not params:
        raise ValueError("params must hold at least one layer, got none")
    for layer in params[:-1]:
        x = activation(linear.apply(layer, x, precision=precision))
    return linear.apply(params[-1], x, precision=precision)


_apply_jitted_layers = jit_layer(_apply_layers)
