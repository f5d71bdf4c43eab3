"""A module as a pytree: its parameters are the leaves, and all else is in its treedef.

The root module flattens every module below it. A submodule that flattened itself could not see that
a sibling references the same object, and would duplicate its parameters.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from funcnn._tracing import is_eager
from funcnn.nn._attribute_checks import check_no_aliased_parameters, validate_static_value
from funcnn.nn._base import (
    Metadata,
    ModuleBase,
    ParameterWrapper,
    allocate_module,
    get_metadata,
    get_raw_attribute,
)
from funcnn.nn._buffers import (
    BufferHistory,
    HashableArray,
    ModuleHasModifiedBuffersSoSaveItsStateDict,
)
from funcnn.nn._traversal import (
    IMMUTABLE_TYPES,
    Path,
    build_container,
    format_path,
    get_children,
    iter_leaves,
    iter_modules,
    update_children,
)

_SCALAR_TYPES = {bool, int, slice, str, type(None)}


class Reference(NamedTuple):
    """A module or mutable container that occurred before, by its index in preorder."""

    node_index: int


class NodeDef(NamedTuple):
    """A module or a container without its parameters. `jit` compares these to find its code."""

    cls: Any
    # A key, a type, and a `NodeDef`, `Reference`, `HashableArray` or static value. The type
    # distinguishes 1 from True.
    children: tuple[tuple[Any, type, Any], ...]
    parameter_names: tuple[str, ...] = ()
    history: BufferHistory | None = None  # which only a module has

    def __repr__(self) -> str:
        """Describe each distinct module on one line. JAX shows this when two treedefs differ."""
        names_by_description: dict[str, list[str]] = {}
        for prefix, module in iter_modules(unflatten(self, itertools.repeat(None))):
            attributes = ", ".join(itertools.starmap(_format_leaf, iter_leaves(module)))
            description = f"{type(module).__name__}({attributes})"
            names_by_description.setdefault(description, []).append(prefix[:-1])
        return "".join(
            f"\n  {len(names)} module(s), first named {names[0]!r}: {description}"
            for description, names in names_by_description.items()
        )


def _format_leaf(path: Path, leaf: Any) -> str:
    if isinstance(leaf, ParameterWrapper | ModuleBase):
        return format_path(*path)
    if isinstance(leaf, jax.Array | np.ndarray):
        leaf = HashableArray(leaf)
    return f"{format_path(*path)}={leaf!r}"


class FlattenedModule:
    """A validated module, as its treedef and its arrays. Each array comes with its dotted name."""

    def __init__(self, root: ModuleBase) -> None:
        self.parameters: list[tuple[str, ParameterWrapper]] = []
        self.constants: list[tuple[str, Any]] = []  # all other arrays
        self.has_modified_buffers = False
        self._node_indices: dict[int, int] = {}  # by the id of a module or mutable container
        self._get_attribute = get_raw_attribute if is_eager() else getattr
        self.treedef = self._flatten_module(root, "")
        check_no_aliased_parameters(self.parameters, self.constants)

    def _flatten_module(self, module: ModuleBase, prefix: str) -> NodeDef:
        self._node_indices[id(module)] = len(self._node_indices)
        metadata = get_metadata(module)
        attributes = self._get_attribute(module, "__dict__")
        parameter_names = [key for key in attributes if type(attributes[key]) is ParameterWrapper]
        self.parameters += [(prefix + key, attributes[key]) for key in parameter_names]
        children = [
            (key, type(value), self._flatten_value(value, prefix, key, metadata))
            for key, value in attributes.items()
            if key not in parameter_names
        ]
        self.has_modified_buffers |= metadata.history.is_modified
        return NodeDef(type(module), tuple(children), tuple(parameter_names), metadata.history)

    def _flatten_value(self, value: Any, prefix: str, name: str, metadata: Metadata) -> Any:
        """Flatten the value at `name` in the module that has this `prefix` and `metadata`."""
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) in self._node_indices:
            return Reference(self._node_indices[id(value)])
        full_name = prefix + name
        if isinstance(value, ModuleBase):
            return self._flatten_module(value, full_name + ".")
        if isinstance(value, float | np.generic):
            return HashableArray(value)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            self.constants.append((full_name, value))
            metadata.history = metadata.history.record(name, value)
            return metadata.history.latest[name]
        if (children := get_children(value)) is None:
            arrays = validate_static_value(full_name, value)
            self.constants += [(full_name, array) for array in arrays]
            return value
        if not isinstance(value, IMMUTABLE_TYPES):
            self._node_indices[id(value)] = len(self._node_indices)
        validate_static_value(full_name, tuple(children))  # a key may be a module
        flattened = [
            (key, type(child), self._flatten_value(child, prefix, format_path(name, key), metadata))
            for key, child in children.items()
        ]
        return NodeDef(type(value), tuple(flattened))


def flatten(root: ModuleBase) -> tuple[list, NodeDef]:
    """Return the leaves and the treedef of a module. This runs on every jitted call."""
    flattened = FlattenedModule(root)
    return [wrapper.array for _, wrapper in flattened.parameters], flattened.treedef


def flatten_with_keys(root: ModuleBase) -> tuple[list, NodeDef]:
    """Flatten a module, and give each leaf its dotted name as a key."""
    flattened = FlattenedModule(root)
    key_type: Any = jax.tree_util.GetAttrKey
    if flattened.has_modified_buffers:
        key_type = ModuleHasModifiedBuffersSoSaveItsStateDict
    leaves = [(key_type(name), wrapper.array) for name, wrapper in flattened.parameters]
    return leaves, flattened.treedef


def unflatten(treedef: NodeDef, leaves: Iterable) -> Any:
    """Rebuild a module and its containers, without running `__init__` or any validation."""
    return _unflatten_value(treedef, iter(leaves), [])


def _unflatten_value(value: Any, leaves: Iterator, nodes: list) -> Any:
    if type(value) is Reference:
        return nodes[value.node_index]
    if type(value) is HashableArray:
        return value.value
    if type(value) is not NodeDef:
        return value
    # A mutable node is created before its children, which may reference it.
    node = None
    if value.history:
        nodes.append(node := allocate_module(value.cls, value.history, is_unflattened=True))
    elif not issubclass(value.cls, IMMUTABLE_TYPES):
        nodes.append(node := build_container(value.cls, {}))
    children = {name: ParameterWrapper(next(leaves)) for name in value.parameter_names}
    for key, _, child in value.children:
        children[key] = _unflatten_value(child, leaves, nodes)
    if node is None:
        return build_container(value.cls, children)
    return update_children(node, children)


def register_module_class(cls: type) -> None:
    """Register a class of modules as a pytree node."""
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
