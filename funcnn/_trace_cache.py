"""Keeping JAX's cached traces up to date when they close over a mutable object.

A function that closes over a module, as `jax.jit(model)` does, has the weights compiled in as
constants. So each read of an attribute by a cached trace is recorded, and a write invalidates it:

- An eager write clears JAX's caches. JAX cannot say which functions hold the object, so all are
  traced again.
- A write during tracing cannot do that, since it would evict the function that is being traced.
  It increments a version instead, which is part of every cache key in a `versioned_scope`.
"""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import jax

from funcnn._tracing import get_caching_trace

ALL_ATTRIBUTES = "__dict__"

version = 0

_version_in_cache_key = jax.make_user_context(default_value=0)
_scope_trace: ContextVar[Hashable] = ContextVar("scope_trace", default=None)

# For each attribute of each owner, the traces that read it. A versioned trace is stored as `None`.
_readers: WeakKeyDictionary[Hashable, dict[str, set[Hashable]]] = WeakKeyDictionary()


@contextlib.contextmanager
def versioned_scope() -> Iterator[None]:
    """Make the traces that start in this scope miss JAX's caches after a write during tracing."""
    trace = get_caching_trace()
    token = _scope_trace.set(_scope_trace.get() or trace)
    try:
        with _version_in_cache_key(version if trace else 0):
            yield
    finally:
        _scope_trace.reset(token)


def record_read(owner: Hashable, name: str) -> None:
    """Record that the current trace, if JAX caches it, depends on an attribute of `owner`."""
    if trace := get_caching_trace():
        is_versioned = _scope_trace.get() not in (None, trace)
        traces = _readers.setdefault(owner, {}).setdefault(name, set())
        traces.add(None if is_versioned else trace)


def invalidate_readers(owner: Hashable, name: str, is_new: bool, is_traced_copy: bool) -> None:
    """Invalidate the traces that depend on an attribute, before it is written.

    Args:
        owner: What `record_read` was given.
        name: The attribute's name.
        is_new: Whether the attribute does not exist yet. Any trace may depend on its absence.
        is_traced_copy: Whether `owner` exists only inside the current transformation.
    """
    global version
    readers = _readers.get(owner, {})
    names = readers.keys() if is_new else readers.keys() & {name, ALL_ATTRIBUTES}
    if not names:
        return
    current_trace = get_caching_trace()
    if not current_trace:
        jax.clear_caches()
        _readers.clear()
    elif is_traced_copy and any(readers[each] - {current_trace, None} for each in names):
        raise TypeError(
            f"cannot assign {name!r}, since a nested jit, scan or checkpoint has traced the module "
            "and would keep the old value; call that transformation inside forward, or assign to "
            "a copy from jax.tree.map(lambda x: x, module)"
        )
    else:
        version += 1
