"""Specifying the derivative of a result separately from its value.

These hold for derivatives of any order, in forward and in reverse mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def straight_through(value: Array, surrogate: Array) -> Array:
    """Return `value`, with the derivative of `surrogate`. XLA never computes `surrogate` itself."""
    # XLA removes the select. It batches the result under `vmap` whenever its tangent is batched.
    return lax.select(True, value, surrogate)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


def define_surrogate_jvp[Function: Callable](function: Function, surrogate: Callable) -> Function:
    """Return `function`, which the equal-valued `surrogate` replaces under differentiation."""

    def compute_jvp(primals: tuple, tangents: tuple) -> tuple:
        primal_leaves, treedef = jax.tree.flatten(primals)
        nonzero_tangents = {
            index: tangent
            for index, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }
        indices = list(nonzero_tangents)

        def call_surrogate(*leaves: Array) -> Any:
            return surrogate(*jax.tree.unflatten(treedef, leaves))

        return jax.jvp(
            bind_other_arguments(call_surrogate, primal_leaves, indices),
            [primal_leaves[index] for index in indices],
            list(nonzero_tangents.values()),
        )

    wrapped: Any = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped


def bind_other_arguments(
    function: Callable, arguments: Sequence, indices: Sequence[int]
) -> Callable:
    """Return a function of the arguments at `indices`, with the others taken from `arguments`."""

    def call_function(*free_arguments: Array) -> Any:
        replacements = dict(zip(indices, free_arguments, strict=True))
        return function(*(replacements.get(index, each) for index, each in enumerate(arguments)))

    return call_function


def replace_nonfinite(array: Array) -> Array:
    """Replace NaN and infinity with 0, since they reach a gradient even if multiplied by 0."""
    return straight_through(jnp.where(jnp.isfinite(array), array, jnp.zeros_like(array)), array)


def stop_gradient_unless(array: Array, mask: Array) -> Array:
    """Return `array` broadcast against `mask`.

    Where `mask` is false, the tangent and the cotangent are exactly 0, even if they were NaN.
    """
    masked = jnp.where(mask, array, jnp.zeros_like(array))
    return straight_through(jnp.broadcast_to(array, masked.shape), masked)
