"""Dropout of attention weights, with a pattern that does not depend on the tiling or the sharding.

Each row and each column gets random seeds, which are ordinary operands of the reduction. A tile
combines them with an integer hash, so that no array of random numbers for all pairs is stored.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funcnn import _validation
from funcnn._scores.axis_names import COLUMN, OUT, PAIR_AXES, ROW, BatchedArray, pytree_dataclass

# Odd multipliers that mix well: 2**32 divided by the golden ratio, and one of MurmurHash3's.
FIRST_MULTIPLIER = np.uint32(0x9E3779B1)
SECOND_MULTIPLIER = np.uint32(0x85EBCA6B)
THRESHOLD_BIT_COUNT = 24  # which float32 represents exactly
SEED_COUNT = 2  # with one 32-bit seed, two of some ten thousand rows could have the same pattern


@pytree_dataclass
class Dropout:
    """The seeds of each row and each column, and the probability of dropping a pair."""

    row_seeds: list[BatchedArray]
    column_seeds: list[BatchedArray]
    rate: BatchedArray

    def apply(self, weights: Array) -> Array:
        """Zero some of a tile's `weights`, and divide the others by `1 - rate`."""
        row_seeds = [seeds.align_axes(PAIR_AXES) for seeds in self.row_seeds]
        column_seeds = [seeds.align_axes(PAIR_AXES) for seeds in self.column_seeds]
        bits = (row_seeds[0] ^ column_seeds[0]) * FIRST_MULTIPLIER
        bits ^= bits >> 16
        bits = ((bits + row_seeds[1]) ^ column_seeds[1]) * SECOND_MULTIPLIER
        rate = self.rate.array.astype(weights.dtype)
        threshold = (rate * 2**THRESHOLD_BIT_COUNT).astype("uint32")
        is_kept = (bits >> (32 - THRESHOLD_BIT_COUNT)) >= threshold
        return weights * jnp.where(is_kept, 1 / (1 - rate), 0 * rate)


def make_dropout(key: Array, rate: Array, scores_shape: tuple[int, ...]) -> Dropout:
    """Sample the seeds for scores of shape `(*, n, m, out)`. A rate outside [0, 1) gives NaN."""
    *batch_shape, row_count, column_count, out_size = scores_shape
    row_key, column_key = jax.random.split(key)

    def sample_seeds(key: Array, axis: str, size: int) -> list[BatchedArray]:
        seeds = jax.random.bits(key, (SEED_COUNT, *batch_shape, size, out_size), "uint32")
        return [BatchedArray(each, (axis, OUT)) for each in seeds]

    rate = _validation.fill_invalid_with_nan(rate.astype(float), (rate >= 0) & (rate < 1))
    return Dropout(
        sample_seeds(row_key, ROW, row_count),
        sample_seeds(column_key, COLUMN, column_count),
        BatchedArray(rate, ()),
    )
