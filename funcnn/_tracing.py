"""Queries about the JAX transformation, if any, in which the caller runs."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from weakref import ref

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    EAGER_TRACE_STATE = get_opaque_trace_state()

_uncached_trace: ContextVar[Hashable] = ContextVar("uncached_trace", default=None)


def is_eager() -> bool:
    """Return whether the caller is outside every JAX transformation."""
    return get_opaque_trace_state() == EAGER_TRACE_STATE


def get_caching_trace() -> Hashable | None:
    """Return a key for the innermost trace whose jaxpr JAX may cache, or `None` without one.

    `jit`, `scan` and `checkpoint` cache their traces, and record an operation without inputs.
    `grad` and `vmap` do neither.
    """
    if is_eager():
        return None
    probe = jax.lax.iota("int32", 1)
    if not isinstance(probe, jax.core.Tracer):
        return None
    trace = ref(probe._trace)
    return None if trace == _uncached_trace.get() else trace


@contextlib.contextmanager
def mark_trace_uncached() -> Iterator[None]:
    """Declare that the innermost trace is used only once, so `get_caching_trace` ignores it."""
    token = _uncached_trace.set(get_caching_trace())
    try:
        yield
    finally:
        _uncached_trace.reset(token)
