"""Initial values for the parameters of your own modules."""

from jax import Array
from jax.typing import DTypeLike

from funcnn import _random, linear

__all__ = ["glorot_uniform"]


def glorot_uniform(
    in_size: int, out_size: int, *, dtype: DTypeLike | None = None, key: Array | None = None
) -> Array:
    """Sample a matrix of shape `(in_size, out_size)`, uniform in ±√(6/(in_size+out_size)).

    Without `key`, it uses the global PRNG state, which `funcnn.manual_seed` resets.

    Example:
        >>> nn.init.glorot_uniform(3, 4).shape
        (3, 4)
    """
    return linear.init(_random.resolve_key(key), (in_size, out_size), dtype=dtype)["W"]
