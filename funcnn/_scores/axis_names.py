"""The names of the scores' axes, and pytrees of arrays that carry those names."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp

from funcnn._tiling import Axes, NamedArray, name_batch_axes

ROW = "row"  # n, one for each query
COLUMN = "column"  # m, one for each key
OUT = "out"  # the outputs of the layer, such as attention heads
FEATURE = "feature"  # of a query or a key
VALUE = "value"  # the features of the values in attention
LABEL = "label"  # the labels of one row
PAIR_AXES = (ROW, COLUMN)

STATIC = {"static": True}  # the metadata of a dataclass field that is part of the treedef

type ArraysByName = dict[str, jax.Array]


@dataclass_transform(field_specifiers=(dataclasses.field,), frozen_default=True)
def pytree_dataclass[Class](cls: type[Class]) -> type[Class]:
    """Make `cls` a frozen dataclass, and register it as a pytree node."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@pytree_dataclass
class BatchedArray(NamedArray):
    """An array in which `axes` names only the last axes. Any before them are the scores' `*`.

    So a `Scores` that `vmap` has stacked is still valid. Inside a tile function, the leading axes
    and `OUT` are mapped away, and `axes` names every axis.
    """

    def name_all_axes(self) -> NamedArray:
        """Return the array with names for its leading axes too."""
        return NamedArray(jnp.asarray(self.array), get_leading_axes(self) + self.axes)

    def get_varying_pair_axes(self) -> Axes:
        """Return those of `ROW` and `COLUMN` along which the array is not broadcast."""
        sizes = dict(zip(reversed(self.axes), reversed(jnp.shape(self.array)), strict=False))
        return tuple(axis for axis in PAIR_AXES if sizes.get(axis, 1) != 1)


def is_batched_array(value: object) -> bool:
    """Serve as the `is_leaf` argument of `jax.tree` functions."""
    return isinstance(value, BatchedArray)


def list_arrays(tree: Any) -> list[BatchedArray]:
    """Return the arrays in a pytree."""
    return jax.tree.leaves(tree, is_batched_array)


def get_leading_axes(tree: Any) -> Axes:
    """Return names for the leading axes of the arrays in a pytree."""
    return name_batch_axes(max(jnp.ndim(leaf.array) - len(leaf.axes) for leaf in list_arrays(tree)))


def rename_axes[Tree](tree: Tree, new_names: dict[str, str]) -> Tree:
    """Rename some axes of every array in a pytree."""

    def rename_array_axes(leaf: BatchedArray) -> BatchedArray:
        return BatchedArray(leaf.array, tuple(new_names.get(axis, axis) for axis in leaf.axes))

    return jax.tree.map(rename_array_axes, tree, is_leaf=is_batched_array)


def vmap_over_axes(
    function: Callable, mapped_axes: Axes, argument_axes: Sequence[Axes]
) -> Callable:
    """Map `function` over each of `mapped_axes`, which come first in each argument."""
    for axis in reversed(mapped_axes):
        in_axes = tuple(0 if axis in axes else None for axes in argument_axes)
        if 0 in in_axes:
            function = jax.vmap(function, in_axes)
    return function
