"""A module's arrays by dotted name: reading them, and replacing either all of them or none."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from funcnn.nn._arrays import (
    copy_array,
    copy_to_jax,
    get_key_data,
    is_buffer,
    is_foreign_array,
    match_dtype_and_sharding,
)
from funcnn.nn._attribute_checks import find_referenced_arrays
from funcnn.nn._base import (
    ModuleBase,
    ParameterWrapper,
    check_no_lost_updates,
    get_metadata,
    invalidate_traces,
)
from funcnn.nn._buffers import HashableArray
from funcnn.nn._pytree import FlattenedModule
from funcnn.nn._traversal import Path, format_path, iter_leaves, iter_modules, set_at_path

Layout = Literal["torch"] | None


class StateEntry(NamedTuple):
    """One parameter or buffer of one module. It has several keys if the module is shared."""

    module: ModuleBase
    path: Path
    array: Any
    is_buffer: bool
    keys: list[str]
    to_layout: Callable = lambda array: array
    from_layout: Callable = lambda array: array


class UnmatchedKeys(NamedTuple):
    """The module's keys that a state dict lacks, and the state dict's keys that were not used."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def iter_entries(
    root: ModuleBase, layout: Layout = None, is_alias_included: Any = None
) -> Iterator[StateEntry]:
    """Yield an entry with one key for each name of each parameter and buffer."""
    for prefix, module in iter_modules(root, is_alias_included):
        conversions = getattr(module, "_torch_layout", {}) if layout else {}
        for path, leaf in iter_leaves(module):
            is_parameter = isinstance(leaf, ParameterWrapper) and leaf.array is not None
            if is_parameter or is_buffer(leaf):
                name, *functions = conversions.get(path[0], [format_path(*path)])
                array = leaf.array if is_parameter else leaf
                yield StateEntry(module, path, array, not is_parameter, [prefix + name], *functions)


def list_entries(
    root: ModuleBase, layout: Layout = None, is_alias_included: Any = None
) -> list[StateEntry]:
    """Validate the module, and return one entry for each parameter and buffer."""
    if layout not in (None, "torch"):
        raise ValueError(f'layout must be None or "torch", got {layout!r}')
    find_referenced_arrays.cache_clear()  # a closure may have changed
    FlattenedModule(root)
    entries: dict[tuple, StateEntry] = {}
    arrays_by_key: dict[str, Any] = {}
    for entry in iter_entries(root, layout, is_alias_included):
        (key,) = entry.keys
        other = arrays_by_key.setdefault(key, entry.array)
        if other is not entry.array and HashableArray(other) != HashableArray(entry.array):
            raise ValueError(f"two arrays are both named {key!r}; rename one")
        entries.setdefault((id(entry.module), entry.path), entry._replace(keys=[])).keys.append(key)
    return list(entries.values())


def get_buffers(root: ModuleBase) -> dict[str, Any]:
    """Return the buffers by key, without validating the module."""
    return {entry.keys[0]: entry.array for entry in iter_entries(root) if entry.is_buffer}


def substitute_arrays(entries: list[StateEntry], arrays: Mapping, is_buffer: bool) -> None:
    """Store `arrays` in the parameters or the buffers with their keys, without converting them."""
    entries_by_key = {entry.keys[0]: entry for entry in entries if entry.is_buffer == is_buffer}
    for key, array in arrays.items():
        if not (entry := entries_by_key.get(key)):
            kind = "buffers" if is_buffer else "parameters"
            raise ValueError(f"{key!r} is not among the {kind}, which are {list(entries_by_key)}")
        if getattr(array, "shape", None) != (shape := np.shape(entry.array)):
            raise ValueError(f"{key!r} must be an array of shape {shape}, got {array!r}")
        if is_foreign_array(array):
            array = copy_to_jax(array)
        value = array if is_buffer else ParameterWrapper(array)
        set_at_path(entry.module, entry.path, value)


def compute_updates(
    entries: list[StateEntry], make_array: Callable[[StateEntry], Any], errors: Sequence[str] = ()
) -> list[tuple[StateEntry, Any]]:
    """Return each entry with its new value, or raise one error that adds to `errors`."""
    updates = []
    for entry in entries:
        try:
            # A buffer stays a constant, even inside `jit`.
            with jax.ensure_compile_time_eval() if entry.is_buffer else contextlib.nullcontext():
                array = make_array(entry)
        except (TypeError, ValueError) as error:
            errors = [*errors, f"{entry.keys[0]!r}: {error}"]
        else:
            value = array if entry.is_buffer else ParameterWrapper(array)
            check_no_lost_updates(entry.module, [(entry.keys[0], value)])
            updates.append((entry, value))
    if errors:
        raise ValueError("\n  ".join(["the module is unchanged, because of:", *errors]))
    return [(entry, value) for entry, value in updates if value is not entry.array]


def apply_updates(
    root: ModuleBase, updates: list[tuple[StateEntry, Any]], is_conversion: bool = False
) -> None:
    """Store the new values. A container with a buffer is copied, as another model may hold it."""
    if any(len(entry.path) > 1 for entry, _ in updates):
        _copy_buffer_containers(root)
    for entry, value in updates:
        invalidate_traces(entry.module, entry.path[0])
        set_at_path(entry.module, entry.path, value)
        record_buffers(entry.module, {format_path(*entry.path): value}, is_conversion)


def _copy_buffer_containers(root: ModuleBase) -> None:
    attribute_dicts = [vars(module) for _, module in iter_modules(root)]
    memo = {}  # what `deepcopy` must not copy
    for attributes in attribute_dicts:
        for value in attributes.values():
            leaves = [leaf for _, leaf in iter_leaves([value])]
            for kept in leaves if any(map(is_buffer, leaves)) else [value]:
                memo[id(kept)] = kept
    for attributes in attribute_dicts:
        attributes.update(copy.deepcopy(attributes, memo))


def record_buffers(module: ModuleBase, attributes: dict, is_conversion: bool = False) -> None:
    """Add the buffers in `attributes` to the history of `module`."""
    metadata = get_metadata(module)
    for path, leaf in iter_leaves(attributes):
        if is_buffer(leaf):
            name = format_path(*path)
            metadata.history = metadata.history.record(name, leaf, is_conversion)


def load_state(root: ModuleBase, state: Mapping, layout: Layout, strict: bool) -> UnmatchedKeys:
    """Copy `state` into the module, or else report every error and change nothing."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of arrays, got {type(state).__name__}")
    entries = list_entries(
        root, layout, lambda prefix: any(str(key).startswith(prefix) for key in state)
    )
    matched = [entry for entry in entries if state.keys() & entry.keys]
    missing = [entry for entry in entries if not state.keys() & entry.keys]
    unexpected = sorted(state.keys() - {key for entry in entries for key in entry.keys}, key=str)
    errors = [f"unexpected key {key!r}" for key in unexpected]
    errors += [f"missing key {entry.keys[0]!r}" for entry in missing if not entry.is_buffer]
    if not layout and any(str(key).endswith("weight") for key in unexpected):
        errors.append('for the keys of PyTorch\'s Linear, pass layout="torch"')
    if matched and not strict:
        errors = []
    apply_updates(root, compute_updates(matched, lambda entry: _read_entry(entry, state), errors))
    return UnmatchedKeys([entry.keys[0] for entry in missing], unexpected)


def _read_entry(entry: StateEntry, state: Mapping) -> Any:
    array, *aliases = (copy_array(state[key]) for key in entry.keys if key in state)
    template = jax.typeof(entry.array)  # which may be abstract, in a module from `jax.eval_shape`
    stored = jax.eval_shape(lambda array: entry.to_layout(get_key_data(array)), template)
    if array.shape != stored.shape:
        raise ValueError(f"must have shape {stored.shape}, got {array.shape}")
    if not all(jax.numpy.array_equal(array, alias, equal_nan=True) for alias in aliases):
        raise ValueError(f"{entry.keys} are one shared parameter, but their values differ")
    return match_dtype_and_sharding(entry.array, entry.from_layout(array))
