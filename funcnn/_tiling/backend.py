"""The switch between XLA's own operations and funcnn's fused GPU kernels."""

import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

import jax

Backend = Literal["auto", "xla", "mosaic_gpu"]

# As part of the cache key of `jit`, it makes a function trace again under another back end.
current_backend = jax.make_user_context(default_value="auto")


@contextlib.contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Choose the back end of the operations that are traced in this context, and their gradients.

    Args:
        name: `"xla"` never uses a fused GPU kernel. `"mosaic_gpu"` uses one wherever it supports
            the device and the input, and XLA elsewhere. `"auto"`, the default, uses one only where
            it was measured to be faster. No kernel has been measured yet, so it equals `"xla"`.

    Example:
        >>> params, x = bilinear.init(jax.random.key(0), (64, 64, 8)), jnp.ones((256, 64))
        >>> with funcnn.use_backend("mosaic_gpu"):
        ...     bilinear.apply(params, x, x).shape
        (256, 8)
    """
    if name not in get_args(Backend):
        raise ValueError(f"the back end must be one of {get_args(Backend)}, got {name!r}")
    with current_backend(name):
        yield
