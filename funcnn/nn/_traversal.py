"""Traversing a module's submodules and containers, and rebuilding those containers.

A container is a list, tuple, dict, `partial`, bound method, dataclass or plain object. Its children
are a dict, in which the key of an attribute is a `GetAttrKey`. A path is a tuple of such keys.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from types import BuiltinFunctionType, MethodType, SimpleNamespace
from typing import Any

from jax.tree_util import GetAttrKey

from funcnn.nn._base import ModuleBase, ParameterWrapper, get_raw_attribute

type Path = tuple[Any, ...]

IMMUTABLE_TYPES = (tuple, MethodType, partial)
_MUTABLE_BASES = (OrderedDict, dict, list, SimpleNamespace, object)
_OPAQUE_PACKAGES = {"enum", "jax", "jaxlib", "logging", "pathlib"}
_LAYER_PACKAGES = {"equinox", "flax", "haiku", "keras", "torch"}


def get_children(value: Any) -> dict | None:
    """Return the children of a module or a container, or `None` for any other value."""
    if isinstance(value, ModuleBase):
        return vars(value)
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, partial):
        keywords = {f"keywords.{name}": child for name, child in value.keywords.items()}
        return {"func": value.func, "args": value.args} | keywords
    if isinstance(value, tuple):
        keys = getattr(value, "_fields", range(len(value)))
        return dict(zip(keys, value, strict=True))
    if isinstance(value, list | dict):
        items = value if isinstance(value, dict) else enumerate(value)
        return get_attributes(value) | dict(items)
    if _is_plain_object(value):
        return get_attributes(value) or None  # without attributes it is a sentinel, never copied
    return None


def get_attributes(value: Any) -> dict:
    """Return an object's attributes, except its cached properties, which a copy recomputes."""
    state: Any = object.__getstate__(value) or {}
    has_slots = isinstance(state, tuple)
    attributes = (state[0] or {}) | state[1] if has_slots else dict(state)
    if isinstance(value, defaultdict):
        attributes["default_factory"] = value.default_factory
    return {
        GetAttrKey(name): attributes[name]
        for name in attributes
        if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _is_plain_object(value: Any) -> bool:
    """Return whether an object has no state beside its attributes, so that a copy is equivalent."""
    for base in type(value).__mro__[:-1]:
        is_builtin = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        is_opaque = get_package(base) in _OPAQUE_PACKAGES or is_third_party_layer(base)
        if is_builtin or is_opaque or "__del__" in vars(base):
            return base is SimpleNamespace
    is_function_wrapper = callable(value) and hasattr(value, "__wrapped__")
    return not is_function_wrapper and not isinstance(value, ParameterWrapper)


def get_package(cls: type) -> str:
    """Return the name of the top-level package that defines `cls`."""
    return cls.__module__.partition(".")[0]


def is_third_party_layer(cls: type) -> bool:
    """Return whether `cls` is the base class of another library's layers or weights."""
    has_layer_name = cls.__name__ in ("Module", "Layer", "Variable", "Tensor")
    return has_layer_name and get_package(cls) in _LAYER_PACKAGES


def build_container(cls: Any, children: dict) -> Any:
    """Return a container of type `cls`, without running the hooks of a subclass."""
    if issubclass(cls, partial):
        keywords = {key.removeprefix("keywords."): children[key] for key in list(children)[2:]}
        return cls(children["func"], *children["args"], **keywords)
    if cls is MethodType:
        return cls(*children.values())
    if issubclass(cls, tuple):
        return tuple.__new__(cls, children.values())
    return update_children(_get_mutable_base(cls).__new__(cls), children)


def update_children(container: Any, children: dict) -> Any:
    """Store `children` in a module or a mutable container, bypassing its hooks, and return it."""
    if isinstance(container, ModuleBase):
        get_raw_attribute(container, "__dict__").update(children)
        return container
    base = _get_mutable_base(type(container))
    for key, child in children.items():
        if isinstance(key, GetAttrKey):
            object.__setattr__(container, key.name, child)
        elif base is list:
            base.__setitem__(container, slice(key, key + 1), [child])  # this can also append
        else:
            base.__setitem__(container, key, child)
    return container


def _get_mutable_base(cls: type) -> Any:
    return next(base for base in _MUTABLE_BASES if issubclass(cls, base))


def set_at_path(container: Any, path: Path, value: Any) -> Any:
    """Store `value` at `path`. Return `container`, or a new one if it is immutable."""
    children = get_children(container) or {}
    key = path[0]
    if path[1:]:
        value = set_at_path(children[key], path[1:], value)
    if isinstance(container, IMMUTABLE_TYPES):
        return build_container(type(container), children | {key: value})
    return update_children(container, {key: value})


def format_path(*path: Any) -> str:
    """Return the dotted name of a path, such as `layers.0`."""
    return ".".join(key.name if isinstance(key, GetAttrKey) else str(key) for key in path)


def iter_leaves(container: Any, ancestor_ids: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each leaf of a module or container. A submodule is a leaf."""
    for key, child in (get_children(container) or {}).items():
        if isinstance(child, ModuleBase) or get_children(child) is None:
            yield (key,), child
        elif id(child) not in ancestor_ids:  # a container may contain itself
            for path, leaf in iter_leaves(child, (*ancestor_ids, id(child))):
                yield (key, *path), leaf


def iter_modules(root: ModuleBase, is_alias_included: Any = None) -> Iterator[tuple[str, Any]]:
    """Yield the name prefix and the value of each module, in preorder.

    A shared module comes once, and again for each later prefix that `is_alias_included` accepts.
    """
    visited_ids = set()
    stack = [("", root, frozenset[int]())]
    while stack:
        prefix, module, ancestor_ids = stack.pop()
        is_alias = is_alias_included and id(module) not in ancestor_ids
        if id(module) in visited_ids and not (is_alias and is_alias_included(prefix)):
            continue
        visited_ids.add(id(module))
        yield prefix, module
        for path, leaf in reversed(list(iter_leaves(module))):
            if isinstance(leaf, ModuleBase):
                stack.append((f"{prefix}{format_path(*path)}.", leaf, ancestor_ids | {id(module)}))
