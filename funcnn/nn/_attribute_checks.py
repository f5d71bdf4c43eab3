"""Rejecting what a module must not hold, because a weight would be lost or a change be missed."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jax import Array

from funcnn.nn._base import ModuleBase, ParameterWrapper, replace_sources
from funcnn.nn._traversal import get_attributes, get_children, get_package, is_third_party_layer


def check_class_body(cls: type) -> None:
    """Raise if a member of `cls` would store values outside the `__dict__` of its instances."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            is_cache = isinstance(member, functools.cached_property) or hasattr(
                member, "cache_clear"
            )
            is_weight = isinstance(member, ModuleBase | ParameterWrapper)
            is_slots = name == "__slots__" and member and base is not ModuleBase
            if is_cache or is_slots or (is_weight and name not in base.__annotations__):
                raise TypeError(
                    f"{cls.__name__}.{name} would store values outside the module's attributes; "
                    "assign attributes in __init__, and use @property, without slots or caching"
                )


def check_replaced_fields(cls: type, fields: dict[str, Any]) -> None:
    """Raise if `dataclasses.replace` passes a parameter as a bare array, which is a buffer."""
    source = replace_sources.pop(cls, None)
    for name, value in vars(source).items() if source is not None else ():
        if type(value) is ParameterWrapper and isinstance(fields.get(name), Array):
            raise TypeError(
                f"the parameter {name!r} would become a buffer, which is not trained; "
                f"call dataclasses.replace(model, {name}=nn.Parameter(model.{name}), ...)"
            )


def check_no_aliased_parameters(
    parameters: list[tuple[str, ParameterWrapper]], constants: list[tuple[str, Any]]
) -> None:
    """Raise if an assignment gave the array of a parameter a second name."""
    first_uses = {id(array): (name, True) for name, array in constants}
    for name, wrapper in parameters:
        other, is_assigned = first_uses.setdefault(id(wrapper.array), (name, wrapper.is_assigned))
        is_aliased = other != name and isinstance(wrapper.array, Array)
        if is_aliased and (is_assigned or wrapper.is_assigned):
            raise ValueError(f"{other!r} and {name!r} are one array; share a module, or copy it")


def validate_static_value(name: str, value: Any) -> list[Array]:
    """Return the arrays that a static attribute references, or raise if it cannot be static."""
    if not isinstance(value, Iterator):
        with contextlib.suppress(TypeError):  # it is unhashable, or raises again below
            return find_referenced_arrays(name, value)
    find_referenced_arrays.__wrapped__(name, value)
    raise TypeError(f"{name!r} is a {type(value).__name__}; store a tuple, a list or a dict")


@functools.lru_cache(maxsize=256)
def find_referenced_arrays(name: str, value: Any) -> list[Array]:
    """Return the arrays that `value` references, or raise if it references a layer or parameter."""
    weights = list(_iter_referenced_weights(value, {}))
    if layers := [weight for weight in weights if not isinstance(weight, Array)]:
        # A function wrapper also has copies of its module's parameters. The error names the module.
        layer = min(layers, key=lambda layer: isinstance(layer, ParameterWrapper))
        raise TypeError(
            f"the static attribute {name!r} references a {type(layer)}, which would be neither "
            "trained nor saved. Assign each funcnn layer or nn.Parameter directly to an attribute, "
            "and apply jax.jit, jax.vmap or jax.checkpoint inside forward"
        )
    return weights


def _iter_referenced_weights(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield the modules, parameters, arrays and third-party layers that `value` references."""
    is_weight = isinstance(value, ModuleBase | ParameterWrapper | Array)
    if is_weight or any(map(is_third_party_layer, type(value).__mro__)):
        yield value
    elif id(value) not in visited and not isinstance(value, str | int | float | type | ModuleType):
        visited[id(value)] = value
        for referent in _get_referents(value):
            yield from _iter_referenced_weights(referent, visited)


def _get_referents(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        captured = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return captured + _get_named_globals(value.__code__, value.__globals__)
    if isinstance(value, weakref.ref):
        return [value()]
    # Only the garbage collector can open every container, view and method of the standard library.
    if any(get_package(base) in sys.stdlib_module_names for base in type(value).__mro__[:-1]):
        return gc.get_referents(value)
    return list((get_children(value) or get_attributes(value)).values())


def _get_named_globals(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """Return the globals that a function names, except the functions of other Python modules."""
    is_method = code.co_varnames[:1] == ("self",)  # then `co_names` has the `layer` of `self.layer`
    named = [] if is_method else list(map(namespace.get, code.co_names))
    nested = [
        _get_named_globals(constant, namespace)
        for constant in code.co_consts
        if isinstance(constant, CodeType)
    ]
    return nested + [
        value
        for value in named
        if not isinstance(value, FunctionType) or value.__globals__ is namespace
    ]
