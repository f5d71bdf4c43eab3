"""The global PRNG state, which supplies a key to any call that omits `key=`."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from funcnn import _params, _validation
from funcnn._tracing import is_eager

# A seed and a counter, and not a key: creating a key here would start a JAX back end on import.
_seed = 0
_counter = itertools.count()

_scoped_keys: ContextVar[Iterator[Array] | None] = ContextVar("scoped_keys", default=None)


def manual_seed(seed: int) -> None:
    """Reset the global PRNG state, which constructors, `nn.init` and `randn` use without a key.

    Example:
        >>> funcnn.manual_seed(7)
        >>> first = funcnn.randn(3)
        >>> funcnn.manual_seed(7)
        >>> bool((funcnn.randn(3) == first).all())
        True
    """
    global _seed, _counter
    _seed = _validation.validate_integer("seed", seed)
    _counter = itertools.count()


def randn(*shape: int, dtype: DTypeLike | None = None, key: Array | None = None) -> Array:
    """Sample an array of this shape from the standard normal distribution.

    Example:
        >>> funcnn.randn(8, 64).shape
        (8, 64)
    """
    sizes = tuple(
        _validation.validate_integer("each size in randn(*shape)", size) for size in shape
    )
    if min(sizes, default=0) < 0:
        raise ValueError(f"the sizes in randn(*shape) must not be negative, got {shape}")
    dtype = _validation.resolve_parameter_dtype(dtype)
    return _params.run_initializer(jax.random.normal, resolve_key(key), sizes, dtype)


def resolve_key(key: Array | None) -> Array:
    """Return `key` or, if it is `None`, the next key from `use_key` or the global state."""
    if key is not None:
        return key
    if (scoped_keys := _scoped_keys.get()) is not None:
        return next(scoped_keys)
    if not is_eager():
        raise RuntimeError(
            "sampling without a key inside jit, vmap or another JAX transformation would repeat "
            "its values; pass key=, or sample outside the transformation"
        )
    return jax.random.fold_in(_make_root_key(_seed), next(_counter))


def _make_root_key(seed: int) -> Array:
    """Return a distinct key for each integer. Without x64, JAX keeps only 32 bits of a seed."""
    if 0 <= seed < 2**32:
        return jax.random.key(seed)
    seed_sequence = np.random.SeedSequence(abs(seed), spawn_key=[int(seed < 0)])
    first_word, second_word = seed_sequence.generate_state(2)
    return jax.random.fold_in(jax.random.key(first_word), second_word)


@contextlib.contextmanager
def use_key(key: Array) -> Iterator[None]:
    """Make `resolve_key` return `key` itself, and after that keys derived from it."""
    derived_keys = (jax.random.fold_in(key, index) for index in itertools.count(2**16))
    token = _scoped_keys.set(itertools.chain([key], derived_keys))
    try:
        yield
    finally:
        _scoped_keys.reset(token)
