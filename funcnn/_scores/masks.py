"""Masks, each of which computes for a tile which pairs are unmasked.

To add a kind, subclass `Mask` as a `pytree_dataclass`, and pass an instance to
`ScoreExpression.append_mask`. Inside a tile function, each of its `BatchedArray`s is sliced to the
tile. `docs/contributing.md` has an example.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, override

import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn._scores.axis_names import COLUMN, PAIR_AXES, ROW, STATIC, BatchedArray, pytree_dataclass
from funcnn._scores.jaxpr_interpreter import evaluate_on_tile
from funcnn._scores.traced_function import TracedFunction

UNBOUNDED = 2**30  # above every column index, and safe to add to one in int32
DEFAULT_BANDWIDTH = 129  # for an arbitrary mask. It suits documents of some hundred tokens.


class ColumnBounds(NamedTuple):
    """The first and the last column, inclusive, that may be unmasked in a block of rows."""

    first: Array
    last: Array


class Mask:
    """The base class of masks. Only `evaluate` is required; the other methods let tiles be skipped.

    In each method, `rows` has the tile's consecutive row indices, `(row_count, 1)`, and `columns`
    has its consecutive column indices, `(1, column_count)`.
    """

    # Whether a tile within the column bounds may be fully masked. Override it without an
    # annotation.
    may_have_empty_tiles: ClassVar = True

    def evaluate(self, rows: Array, columns: Array) -> Array:
        """Return booleans that broadcast to the tile, and are true for the unmasked pairs."""
        raise NotImplementedError

    def get_column_bounds(self, rows: Array) -> ColumnBounds | None:
        """Return the bounds of these rows, if they are known without evaluating the mask."""
        return None

    def is_tile_unmasked(self, rows: Array, columns: Array) -> Array | None:
        """Return whether every pair is unmasked, if that is known without evaluating the mask."""
        return None

    def estimate_band_columns(self) -> int | None:
        """Return the most unmasked columns in one row, or `None` if the mask is not sparse.

        It determines only the tile sizes, so an estimate is safe.
        """
        return None

    def transpose(self) -> Mask:
        """Return the mask for swapped rows and columns. Its arrays' axes are already swapped."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `transpose` for .T")


class TileMask(NamedTuple):
    """One tile of one batch element: its row and column indices, and the masks that apply to it."""

    masks: Sequence[Mask]
    rows: Array  # (row_count, 1)
    columns: Array  # (1, column_count)
    overlap: Array | int = 0  # the first columns that the previous tile covered, which are masked
    has_all_columns: bool = False  # whether this is the only tile of its rows

    def evaluate(self) -> Array:
        """Return booleans of shape `(row_count, column_count)` that are true for unmasked pairs."""
        return jnp.broadcast_to(self.evaluate_compact(), (self.rows.size, self.columns.size))

    def evaluate_compact(self) -> Array:
        """Return what `evaluate` does, with size 1 along any axis on which no mask depends."""
        is_unmasked = jnp.ones((1, 1), bool)
        if isinstance(self.overlap, Array):
            is_unmasked &= self.columns >= self.columns[0, 0] + self.overlap
        for mask in self.masks:
            is_unmasked &= mask.evaluate(self.rows, self.columns)
        return is_unmasked

    def is_unmasked(self) -> Array | None:
        """Return whether every pair is unmasked, or `None` if it is unknown or there is no mask."""
        results = [mask.is_tile_unmasked(self.rows, self.columns) for mask in self.masks]
        if isinstance(self.overlap, Array):
            results.append(self.overlap == 0)
        if not results or any(result is None for result in results):
            return None
        return jnp.array(results).all()

    def get_column_bounds(self) -> ColumnBounds | None:
        """Return the intersection of the masks' column bounds, if any mask has some."""
        all_bounds = [
            bounds for mask in self.masks if (bounds := mask.get_column_bounds(self.rows))
        ]
        if not all_bounds:
            return None
        first_columns, last_columns = zip(*all_bounds, strict=True)
        return ColumnBounds(jnp.stack(first_columns).max(), jnp.stack(last_columns).min())

    def find_first_unmasked_column(self) -> Array | None:
        """Return that column, or `UNBOUNDED`. Return `None` if the column bounds suffice."""
        if not any(mask.may_have_empty_tiles for mask in self.masks):
            return None
        return jnp.where(self.evaluate_compact().any(0), self.columns[0], UNBOUNDED).min()


def estimate_joint_band_columns(masks: Sequence[Mask]) -> int | None:
    """Return the fewest unmasked columns per row among `masks`, or `None` if none is sparse."""
    return min(filter(None, (mask.estimate_band_columns() for mask in masks)), default=None)


@pytree_dataclass
class BooleanMask(Mask):
    """Keeps the pairs at which an array is true."""

    array: BatchedArray

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        return self.array.align_axes(PAIR_AXES)

    @override
    def estimate_band_columns(self) -> int | None:
        return DEFAULT_BANDWIDTH if ROW in self.array.get_varying_pair_axes() else None

    @override
    def transpose(self) -> Mask:
        return self


@pytree_dataclass
class PaddingMask(Mask):
    """Keeps the pairs whose row and whose column are both valid."""

    is_row_valid: BatchedArray
    is_column_valid: BatchedArray

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        return self.is_row_valid.align_axes(PAIR_AXES) & self.is_column_valid.align_axes(PAIR_AXES)


@pytree_dataclass
class PredicateMask(Mask):
    """Keeps the pairs for which a function is true."""

    predicate: TracedFunction

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        return evaluate_on_tile(self.predicate)

    @override
    def estimate_band_columns(self) -> int | None:
        arrays = self.predicate.argument_arrays
        depends_on_row = any(ROW in array.get_varying_pair_axes() for array in arrays)
        return DEFAULT_BANDWIDTH if depends_on_row else None

    @override
    def transpose(self) -> Mask:
        return self


@pytree_dataclass
class SlidingWindowMask(Mask):
    """Keeps, in row `i`, the `width` columns from `i + lower` to `i + upper`, inclusive."""

    lower: BatchedArray
    upper: BatchedArray
    width: int = dataclasses.field(metadata=STATIC)
    may_have_empty_tiles = False

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        return (columns >= rows + self.lower.array) & (columns <= rows + self.upper.array)

    @override
    def get_column_bounds(self, rows: Array) -> ColumnBounds:
        return ColumnBounds(rows.min() + self.lower.array, rows.max() + self.upper.array)

    @override
    def is_tile_unmasked(self, rows: Array, columns: Array) -> Array:
        return (self.evaluate(rows, columns[:, :1]) & self.evaluate(rows, columns[:, -1:])).all()

    @override
    def estimate_band_columns(self) -> int:
        return self.width

    @override
    def transpose(self) -> Mask:
        lower = BatchedArray(-self.upper.array, ())
        return SlidingWindowMask(lower, BatchedArray(-self.lower.array, ()), self.width)


def make_window_mask(offset: Any, before: int | None, after: int | None) -> SlidingWindowMask:
    """Return the mask of a window around column `i + offset`. `None` is an unbounded side."""
    lower: Any = np.int32(-UNBOUNDED) if before is None else _add_saturating(offset, -before)
    upper: Any = np.int32(UNBOUNDED) if after is None else _add_saturating(offset, after)
    width = UNBOUNDED if before is None or after is None else min(before + 1 + after, UNBOUNDED)
    return SlidingWindowMask(BatchedArray(lower, ()), BatchedArray(upper, ()), width)


def _add_saturating(offset: Any, amount: int) -> Any:
    """Return the sum of integers of any size as int32, clipped to `UNBOUNDED` in magnitude."""
    if not isinstance(offset, Array):
        exact_sum = np.asarray(offset, object) + amount
        return np.asarray(np.clip(exact_sum, -UNBOUNDED, UNBOUNDED), "int32")
    if offset.dtype.itemsize < 4:
        offset = offset.astype("int32")
    # Clipping the offset first keeps every intermediate result within its dtype.
    limits = np.iinfo(offset.dtype)
    min_offset = max(1 - UNBOUNDED - amount, limits.min)
    max_offset = min(UNBOUNDED - amount, limits.max)
    if min_offset > max_offset:
        return np.int32(UNBOUNDED if amount > 0 else -UNBOUNDED)
    low, high = np.array([min_offset, max_offset], offset.dtype)
    return (offset.clip(low, high) - low).astype("int32") + (min_offset + amount)


@pytree_dataclass
class ExcludedIndicesMask(Mask):
    """Masks the columns that each row lists or, once transposed, the rows that each column does."""

    indices: BatchedArray

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        if COLUMN in self.indices.axes:
            return ~make_multi_hot(self.indices.array, rows.T).T
        return ~make_multi_hot(self.indices.array, columns)

    @override
    def transpose(self) -> Mask:
        return self


@pytree_dataclass
class LabelUnionMask(Mask):
    """Keeps the pairs that all of `masks` keep, and also the columns in each row's `labels`."""

    masks: tuple[Mask, ...]
    labels: BatchedArray

    @override
    def evaluate(self, rows: Array, columns: Array) -> Array:
        is_unmasked = TileMask(self.masks, rows, columns).evaluate_compact()
        return is_unmasked | make_multi_hot(self.labels.array, columns)

    @override
    def get_column_bounds(self, rows: Array) -> ColumnBounds | None:
        bounds = TileMask(self.masks, rows, rows.T).get_column_bounds()
        if not bounds:
            return None
        labels = self.labels.array
        first = jnp.minimum(bounds.first, labels.min(initial=UNBOUNDED, where=labels >= 0))
        return ColumnBounds(first, jnp.maximum(bounds.last, labels.max(initial=-1)))

    @override
    def is_tile_unmasked(self, rows: Array, columns: Array) -> Array | None:
        return TileMask(self.masks, rows, columns).is_unmasked()

    @override
    def estimate_band_columns(self) -> int | None:
        return estimate_joint_band_columns(self.masks)


def make_multi_hot(indices: Array, columns: Array) -> Array:
    """Return whether each of the consecutive `columns` is in each row of `indices`, `(rows, e)`."""
    indices = indices.astype("int32")
    row_count, index_count = indices.shape
    if 1 in (index_count, columns.size):
        return (indices[:, :, None] == columns[None]).any(1)
    scatter_indices = (jnp.arange(row_count)[:, None], indices - columns[0, 0])
    zeros = jnp.zeros_like(indices, bool, (row_count, columns.size))
    return zeros.at[scatter_indices].set(True, mode="drop", wrap_negative_indices=False)
