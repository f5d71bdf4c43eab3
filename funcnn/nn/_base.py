"""How a module stores its parameters, and what it records about JAX's transformations."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import get_opaque_trace_state

from funcnn import _trace_cache
from funcnn._tracing import EAGER_TRACE_STATE
from funcnn.nn._buffers import EMPTY_HISTORY, BufferHistory

get_raw_attribute = object.__getattribute__  # bypasses the hook of `ModuleBase`


@dataclasses.dataclass(eq=False, slots=True)
class ParameterWrapper:
    """A parameter in a module's `__dict__`. Each new value gets a new wrapper."""

    array: Any
    is_assigned: bool = False  # by the user, and not by `jax.tree.map`, which may repeat an array


@dataclasses.dataclass(eq=False)
class Metadata:
    """What funcnn records about a module, outside its attributes."""

    trace_state: object  # in which the module was created
    is_traced_copy: bool  # whether JAX unflattened it inside a transformation
    history: BufferHistory


# The module whose fields `dataclasses` listed last, as `replace` does before it calls the class.
replace_sources = weakref.WeakValueDictionary[type, Any]()


class ModuleBase:
    """The base of `Module`. Reading a parameter unwraps it."""

    __slots__ = ("__dict__", "__weakref__", "_metadata")

    if not TYPE_CHECKING:  # or type checkers would accept any misspelled attribute

        def __getattribute__(self, name):
            record_read(self, name)
            value = get_raw_attribute(self, name)
            if name == "__dataclass_fields__":
                replace_sources[type(self)] = self
            return value.array if type(value) is ParameterWrapper else value


def get_metadata(module: ModuleBase) -> Metadata:
    """Return the metadata of `module`, without recording a read."""
    return get_raw_attribute(module, "_metadata")


def allocate_module(
    cls: type, history: BufferHistory = EMPTY_HISTORY, is_unflattened: bool = False
) -> Any:
    """Return an instance of `cls` without attributes."""
    module: Any = object.__new__(cls)
    trace_state = get_opaque_trace_state()
    is_traced_copy = is_unflattened and trace_state != EAGER_TRACE_STATE
    object.__setattr__(module, "_metadata", Metadata(trace_state, is_traced_copy, history))
    return module


def record_read(module: ModuleBase, name: str) -> None:
    """Record the read if it is in a cached trace that closes over `module`."""
    metadata = get_metadata(module)
    if metadata.trace_state != get_opaque_trace_state():
        _trace_cache.record_read(metadata, name)


def invalidate_traces(module: ModuleBase, name: str) -> None:
    """Invalidate the cached traces that read the attribute `name`, which is about to change."""
    metadata = get_metadata(module)
    is_new = name not in get_raw_attribute(module, "__dict__")
    _trace_cache.invalidate_readers(metadata, name, is_new, metadata.is_traced_copy)


def check_no_lost_updates(module: ModuleBase, updates: Iterable[tuple[str, Any]]) -> None:
    """Raise if a new parameter or buffer would not leave the current transformation.

    A traced parameter can leave with a module that was created in the same trace. A buffer cannot,
    but a module that was constructed there may still use one.
    """
    metadata = get_metadata(module)
    for name, value in updates:
        is_parameter = type(value) is ParameterWrapper
        is_traced = isinstance(value.array if is_parameter else value, jax.core.Tracer)
        is_in_copy = metadata.is_traced_copy and not is_parameter
        if is_traced and (is_in_copy or metadata.trace_state != get_opaque_trace_state()):
            raise make_lost_update_error(name)


def make_lost_update_error(name: str) -> TypeError:
    """Return the error for an update of `name` that a transformation would discard."""
    return TypeError(
        f"cannot update {name!r} inside a JAX transformation, which would discard the change. "
        "Return the value and assign it outside jit or grad, or use with_parameters"
    )
