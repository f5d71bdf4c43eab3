"""Arrays whose axes have names."""

import dataclasses
import math
from collections.abc import Container, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Axes = tuple[str, ...]
Sizes = Mapping[str, int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NamedArray:
    """An array with a name for each axis. Axes of size 1 broadcast."""

    array: Array
    axes: Axes = dataclasses.field(metadata={"static": True})

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(zip(self.axes, self.array.shape, strict=True))

    def align_axes(self, axes: Axes) -> Array:
        """Return the array with `axes` in this order, and size 1 for those that it lacks."""
        permutation = [self.axes.index(axis) for axis in axes if axis in self.axes]
        new_dimensions = [index for index, axis in enumerate(axes) if axis not in self.axes]
        return jnp.expand_dims(self.array.transpose(permutation), new_dimensions)


def count_elements(axes: Iterable[str], sizes: Sizes) -> int:
    """Return the number of elements in an array with these axes."""
    return math.prod(map(sizes.__getitem__, axes))


def is_static(size: object) -> bool:
    """Return whether `size` is a known integer, and not symbolic as under `jax.export`."""
    return isinstance(size, int)


def get_accumulation_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which to sum values of `dtype`: float32 for half precision."""
    is_low_precision = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype("float32") if is_low_precision else dtype


def name_batch_axes(axis_count: int) -> Axes:
    """Return names for this many leading axes: `batch0`, `batch1` and so on."""
    return tuple(f"batch{index}" for index in range(axis_count))


def remove_axes(axes: Iterable[str], removed: Container[str]) -> Axes:
    """Return the `axes` that are not in `removed`, in their order."""
    return tuple(axis for axis in axes if axis not in removed)
