"""Sorting rows into groups of one size, within each of which all rows have the same key.

With the keys `[1, 0, 1, 1]` and groups of 2, the groups hold the rows `[1, -]`, `[0, 2]` and
`[3, -]`, where `-` is padding. The number of groups depends on the keys, but their size does not.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

PADDING = -1

# Gathering a matrix takes about as long as multiplying it by this many rows.
GATHER_COST_IN_ROWS = 12


class RowGroups(NamedTuple):
    """The groups of some rows, sorted by key.

    Attributes:
        group_size: The number of rows in a group, with its padding.
        sorted_rows: The row indices, sorted by key.
        row_offsets: Key `k` has `sorted_rows[row_offsets[k] : row_offsets[k + 1]]`.
        group_offsets: Key `k` has the groups in `range(group_offsets[k], group_offsets[k + 1])`.
    """

    group_size: int
    sorted_rows: Array
    row_offsets: Array
    group_offsets: Array

    def get_rows(self, group_indices: Array) -> Array:
        """Return the rows, `(groups, group_size)`. Groups beyond the last are all padding."""
        first_groups = self.group_offsets[:-1]
        keys = jnp.searchsorted(first_groups, group_indices, "right", method="scan_unrolled") - 1
        starts = (
            self.row_offsets[keys] + (group_indices - self.group_offsets[keys]) * self.group_size
        )
        sorted_indices = starts[:, None] + jnp.arange(self.group_size)[None]
        is_member = sorted_indices < self.row_offsets[keys + 1][:, None]
        return jnp.where(is_member, self.sorted_rows[sorted_indices], PADDING)


def group_rows(keys: Array, key_count: int, group_size: int) -> RowGroups:
    """Group rows by their `keys`, which are in `range(key_count)`."""
    row_counts = jnp.bincount(keys, length=key_count)
    group_counts = (row_counts + group_size - 1) // group_size
    row_offsets = jnp.cumulative_sum(row_counts, include_initial=True)
    group_offsets = jnp.cumulative_sum(group_counts, include_initial=True)
    return RowGroups(group_size, jnp.argsort(keys), row_offsets, group_offsets)


class GatherSizes(NamedTuple):
    """The elements that are gathered and scattered, and the memory budget for them."""

    per_key: int
    per_row: int
    budget: int


class GroupSchedule(NamedTuple):
    """The shape of a loop over groups of rows."""

    group_size: int
    groups_per_iteration: int
    max_iteration_count: int


def choose_schedule(row_count: int, key_count: int, sizes: GatherSizes) -> GroupSchedule:
    """Choose the group size, and then as many groups for each iteration as fit the budget."""
    max_used_key_count = min(key_count, row_count)
    # This size balances the gathers against the padding, which is half a group for each key.
    squared_size = 2 * GATHER_COST_IN_ROWS * row_count / max_used_key_count
    balanced_size = 2 ** round(math.log2(squared_size) / 2)
    group_size = max(1, min(balanced_size, sizes.budget // sizes.per_row, row_count))
    max_group_count = max_used_key_count + (row_count - max_used_key_count) // group_size
    elements_per_group = sizes.per_key + group_size * sizes.per_row
    max_iteration_count = math.ceil(max_group_count / max(1, sizes.budget // elements_per_group))
    groups_per_iteration = math.ceil(max_group_count / max_iteration_count)
    return GroupSchedule(group_size, groups_per_iteration, max_iteration_count)
