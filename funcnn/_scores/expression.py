"""`ScoreExpression`: what a `Scores` holds, and the computation of one tile of scores."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from funcnn._contraction import contract
from funcnn._scores.axis_names import (
    COLUMN,
    FEATURE,
    LABEL,
    OUT,
    PAIR_AXES,
    ROW,
    STATIC,
    BatchedArray,
    is_batched_array,
    pytree_dataclass,
    rename_axes,
)
from funcnn._scores.derivatives import replace_nonfinite, straight_through
from funcnn._scores.masks import LabelUnionMask, Mask, TileMask, estimate_joint_band_columns
from funcnn._scores.score_mods import ScoreMod, apply_score_mods
from funcnn._scores.tiled_reduction import TileRequirements
from funcnn._scores.traced_function import TracedFunction
from funcnn._tiling import Axes, NamedArray, OutputSpec, get_accumulation_dtype, replicate_dimension


@pytree_dataclass
class ScoreExpression:
    """The dot products of queries and keys, modified by `score_mods` and restricted by `masks`.

    Attributes:
        queries: Has the axes `ROW`, perhaps `OUT`, and `FEATURE`.
        keys: Has the axes `COLUMN`, perhaps `OUT`, and `FEATURE`.
        compute_dtype: The dtype that the layer computes in.
        vector_dtype: A dtype that represents both the queries and the keys exactly.
        precision: As in `lax.dot_general`.
        score_mods: Applied in order to the dot products.
        masks: A pair is unmasked if every mask keeps it.
        has_ignored_rows: Whether a loss ignores some rows, which may then contain NaN.
    """

    queries: BatchedArray
    keys: BatchedArray
    compute_dtype: np.dtype = field(metadata=STATIC)
    vector_dtype: np.dtype = field(metadata=STATIC)
    precision: PrecisionLike = field(metadata=STATIC)
    score_mods: tuple[ScoreMod, ...] = ()
    masks: tuple[Mask, ...] = ()
    has_ignored_rows: bool = field(default=False, metadata=STATIC)

    replace = dataclasses.replace

    @property
    def shape(self) -> tuple[int, ...]:
        """`(*, n, m, out)`."""
        *query_batch_shape, row_count, query_out_size = _get_shape_with_out(self.queries)
        *key_batch_shape, column_count, key_out_size = _get_shape_with_out(self.keys)
        batch_shape = [
            key_size if query_size == 1 else query_size
            for query_size, key_size in zip(query_batch_shape, key_batch_shape, strict=True)
        ]
        return (*batch_shape, row_count, column_count, query_out_size * key_out_size)

    @property
    def row_count(self) -> int:
        """The number of queries, `n`."""
        return self.shape[-3]

    @property
    def column_count(self) -> int:
        """The number of keys, `m`."""
        return self.shape[-2]

    @property
    def score_dtype(self) -> np.dtype:
        """The dtype of the scores, which is float32 for half-precision inputs."""
        return get_accumulation_dtype(self.compute_dtype)

    @property
    def can_mask_pairs(self) -> bool:
        """Whether a mask, or a score modifier that returns -inf, can mask a pair."""
        return bool(self.masks) or not all(score_mod.is_scale for score_mod in self.score_mods)

    def make_row_output(self, **options: Any) -> OutputSpec:
        """Return the spec of an output with one number for each row, `(*, n, out)`."""
        return OutputSpec((ROW, OUT), self.score_dtype, **options)

    def get_tile_requirements(
        self,
        temporaries_per_score: float,
        temporaries_per_row: int = 0,
        temporaries_per_column: int = 0,
        **options: Any,
    ) -> TileRequirements:
        """Add the needs of this expression to those of a reduction. See `TileRequirements`."""
        feature_count = self.keys.array.shape[-1]
        for node in jax.tree.leaves(self, lambda node: isinstance(node, TracedFunction)):
            if isinstance(node, TracedFunction):
                temporaries_per_score += node.jaxpr.temporaries_per_score
        return TileRequirements(
            temporaries_per_score,
            temporaries_per_row + feature_count,
            temporaries_per_column + feature_count,
            band_column_count=estimate_joint_band_columns(self.masks),
            **options,
        )

    def compute_scores(self, tile_mask: TileMask | None, *, preserves_ties: bool = False) -> Array:
        """Inside a tile function, return the `(rows, columns)` scores, with -inf where masked.

        Args:
            tile_mask: The tile's masks, or `None` to ignore them.
            preserves_ties: Whether pairs with equal dot products must get equal scores. If not, a
                scale in `score_mods[0]` multiplies the queries, which saves a pass over the tile.
        """
        can_prescale = not preserves_ties and self.vector_dtype == self.score_dtype
        prescale_count = int(can_prescale and any(mod.is_scale for mod in self.score_mods[:1]))
        query_mods = self.score_mods[:prescale_count]
        vectors = [self.queries.array, self.keys.array]
        # `derive_jvp` upcasts the vectors. Cast them back, so the scores equal the primal ones.
        dots = self._compute_dots([each.astype(self.vector_dtype) for each in vectors], query_mods)
        may_ignore_nan = tile_mask and (tile_mask.masks or self.has_ignored_rows)
        if may_ignore_nan:
            vectors = list(map(replace_nonfinite, vectors))
        if may_ignore_nan or any(each.dtype != self.vector_dtype for each in vectors):
            dots = straight_through(dots, self._compute_dots(vectors, query_mods))
        mask = tile_mask.evaluate() if tile_mask else True
        return apply_score_mods(dots, self.score_mods[prescale_count:], mask)

    def _compute_dots(self, vectors: Sequence[Array], query_mods: Sequence[ScoreMod]) -> Array:
        queries, keys = vectors
        for score_mod in query_mods:
            queries = score_mod.apply(queries)
        factors = [NamedArray(queries, (ROW, FEATURE)), NamedArray(keys, (COLUMN, FEATURE))]
        return self.contract_factors(factors, PAIR_AXES, self.compute_dtype)

    def contract_factors(
        self, factors: list[NamedArray], output_axes: Axes, dtype: np.dtype, **options: Any
    ) -> Array:
        """Multiply in `dtype` at this precision, and return the unrounded sum. See `contract`."""
        output_dtype = get_accumulation_dtype(dtype)
        return contract(
            [factors], output_axes, dtype, self.precision, output_dtype=output_dtype, **options
        )

    def append_score_mod(self, score_mod: ScoreMod) -> ScoreExpression:
        """Return the expression with one more modifier, which is applied last."""
        return self.replace(score_mods=(*self.score_mods, score_mod))

    def append_mask(self, mask: Mask) -> ScoreExpression:
        """Return the expression with one more mask."""
        return self.replace(masks=(*self.masks, mask))

    def unmask_labels(self, labels: Array) -> ScoreExpression:
        """Return the expression in which each row's labels, `(*, n, e)`, are never masked."""
        if not self.masks:
            return self
        return self.replace(masks=(LabelUnionMask(self.masks, BatchedArray(labels, (ROW, LABEL))),))

    def select_output(self, output_index: int) -> ScoreExpression:
        """Return the expression with only one index along `OUT`."""

        def slice_array(leaf: BatchedArray) -> BatchedArray:
            if OUT not in leaf.axes:
                return leaf
            dimension = leaf.axes.index(OUT) - len(leaf.axes)
            if leaf.array.shape[dimension] == 1:
                return leaf
            array = replicate_dimension(leaf.array, dimension)
            return BatchedArray(lax.index_in_dim(array, output_index, dimension), leaf.axes)

        return jax.tree.map(slice_array, self, is_leaf=is_batched_array)

    def transpose(self) -> ScoreExpression:
        """Return the expression with the rows and the columns swapped."""
        swapped = rename_axes(self, {ROW: COLUMN, COLUMN: ROW})
        masks = tuple(mask.transpose() for mask in swapped.masks)
        return swapped.replace(queries=swapped.keys, keys=swapped.queries, masks=masks)


def _get_shape_with_out(vectors: BatchedArray) -> tuple[int, ...]:
    """Return `(*, length, out)` for the queries or the keys."""
    shape = vectors.array.shape[:-1]
    return shape if OUT in vectors.axes else (*shape, 1)
