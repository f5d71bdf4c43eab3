"""Choosing the tile sizes of a `TiledReduction`, from its requirements and the memory budget."""

from funcnn._scores.axis_names import COLUMN, ROW
from funcnn._scores.masks import UNBOUNDED
from funcnn._scores.tiled_reduction import COLUMN_ALIGNMENT, TiledReduction
from funcnn._tiling import LoweringTarget, Sizes, count_elements, is_static, loop, remove_axes

type TileShape = dict[str, int]  # the size of every axis within one tile


def choose_tile_sizes(
    reduction: TiledReduction, sizes: Sizes, target: LoweringTarget
) -> dict[str, int]:
    """Return the tile size of each axis to loop over, outermost first.

    The tile of one batch element shrinks until it fits the budget. Then it takes as many batch
    elements as fit.
    """
    search = _TileSearch(reduction, sizes, target)
    if not search.needs_loop():
        return {}
    tile = search.make_initial_tile()
    tile = search.shrink_to_budget(tile)
    tile = search.align_columns(tile)
    tile = search.grow_batch_axes(tile)
    axes = (*reduction.batch_axes, ROW, COLUMN)
    return {axis: tile[axis] for axis in axes if tile[axis] < search.sizes[axis]}


class _TileSearch:
    def __init__(self, reduction: TiledReduction, sizes: Sizes, target: LoweringTarget) -> None:
        self.reduction = reduction
        self.requirements = reduction.requirements
        self.hardware = target.hardware
        self.sizes = {axis: size if is_static(size) else 1 for axis, size in sizes.items()}
        self.budget = self.hardware.get_max_element_count(reduction.outputs[0].dtype)
        # Batch elements along these axes have their own keys or values. Any other batch axis
        # only adds rows to the matmul.
        self.key_batch_axes = self._get_key_batch_axes()
        self.row_axes = remove_axes((*reduction.batch_axes, ROW), self.key_batch_axes)
        self.tileable_axes = self._get_tileable_axes(target)
        self.sparse_limits = self._get_sparse_limits()

    def needs_loop(self) -> bool:
        """Return whether the scores exceed the budget, or skipping masked tiles is faster."""
        dtype = self.reduction.outputs[0].dtype
        untiled_budget = self.hardware.get_max_element_count(dtype, is_tiled=False)
        can_skip_tiles = self.sizes[COLUMN] > self.sparse_limits.get(COLUMN, UNBOUNDED)
        if can_skip_tiles and self.hardware.has_cheap_loops:
            return True
        return self._estimate_element_count(self.sizes) > untiled_budget

    def make_initial_tile(self) -> TileShape:
        """Return the largest tile for one set of keys, within the limits of a sparse mask."""
        limits = dict.fromkeys(self.key_batch_axes, 1) | self.sparse_limits
        return self.sizes | {
            axis: min(self.sizes[axis], limits[axis]) for axis in self.tileable_axes & limits.keys()
        }

    def shrink_to_budget(self, tile: TileShape) -> TileShape:
        """Halve the longer side of `tile` until it fits the budget, or cannot shrink."""
        while self._estimate_element_count(tile) > self.budget:
            max_column_count = count_elements(self.row_axes, tile) * self.requirements.aspect_ratio
            has_excess_columns = tile[COLUMN] > max_column_count
            axes = [COLUMN, *self.row_axes] if has_excess_columns else [*self.row_axes, COLUMN]
            shrinkable_axes = [
                axis for axis in axes if axis in self.tileable_axes and tile[axis] > 1
            ]
            if not shrinkable_axes:
                break
            axis = shrinkable_axes[0]
            candidates = loop.list_tile_sizes(self.sizes[axis])
            tile = tile | {axis: next(size for size in candidates if size < tile[axis])}
        return tile

    def align_columns(self, tile: TileShape) -> TileShape:
        """Round the number of columns up to a multiple of `COLUMN_ALIGNMENT`."""
        if tile[COLUMN] <= COLUMN_ALIGNMENT:
            return tile
        aligned_size = tile[COLUMN] + -tile[COLUMN] % COLUMN_ALIGNMENT
        return tile | {COLUMN: min(aligned_size, self.sizes[COLUMN])}

    def grow_batch_axes(self, tile: TileShape) -> TileShape:
        """Take as many batch elements as fit the budget, starting with the innermost axis."""
        budget = max(self.budget, self._estimate_element_count(tile))
        for axis in reversed(remove_axes(self.reduction.batch_axes, self.sparse_limits)):
            for size in loop.list_tile_sizes(self.sizes[axis]):
                if self._estimate_element_count(tile | {axis: size}) <= budget:
                    tile = tile | {axis: size}
                    break
        return tile

    def _estimate_element_count(self, tile: TileShape) -> int:
        requirements = self.requirements
        per_score = max(requirements.temporaries_per_score, self.hardware.min_temporaries_per_score)
        per_row = requirements.temporaries_per_row + per_score * tile[COLUMN]
        element_count = count_elements(self.row_axes, tile) * per_row
        if requirements.can_tile_columns:  # or else the keys are read without a copy
            element_count += requirements.temporaries_per_column * tile[COLUMN]
        return round(count_elements(self.key_batch_axes, tile) * element_count)

    def _get_key_batch_axes(self) -> tuple[str, ...]:
        batch_axes = self.reduction.batch_axes
        key_axes: set[str] = set()
        for axes in self.reduction.operand_axes:
            is_matrix = len(remove_axes(axes, batch_axes)) > 1
            if is_matrix and ROW not in axes:
                key_axes.update(axes)
        return tuple(axis for axis in batch_axes if axis in key_axes)

    def _get_tileable_axes(self, target: LoweringTarget) -> set[str]:
        column_axes = {COLUMN} if self.requirements.can_tile_columns else set()
        if not target.is_single_device:  # XLA may still shard the others, which a loop would undo
            return column_axes
        # Slicing a batch element copies it, which exceeds the budget if a tile needs all its keys.
        batch_axes = set(self.reduction.batch_axes)
        sliced_axes = column_axes | batch_axes | {ROW}
        output_axes = [output.axes for output in self.reduction.outputs]
        for axes in set(self.reduction.operand_axes).difference(output_axes):
            if count_elements(remove_axes(axes, sliced_axes), self.sizes) > self.budget:
                batch_axes.difference_update(axes)
        return column_axes | batch_axes | {ROW}

    def _get_sparse_limits(self) -> dict[str, int]:
        """Return the largest tile sizes that waste little work on masked pairs.

        A narrow band takes one tile for each row block. Batch elements whose masks depend on the
        row, as for packed documents, get separate tiles. Others share any column that one needs.
        """
        band_column_count = self.requirements.band_column_count
        if not band_column_count:
            return {}
        limits = {}
        for axes in self.reduction.operand_axes[: self.reduction.mask_operand_count]:
            if ROW in axes:
                limits.update({axis: 1 for axis in axes if axis in self.reduction.batch_axes})
        tile_size = self.hardware.sparse_tile_size
        limits[ROW] = min(max(band_column_count - 1, tile_size // 8), tile_size)
        limits[COLUMN] = (
            limits[ROW] + band_column_count - 1 if band_column_count < 2 * tile_size else tile_size
        )
        return limits
