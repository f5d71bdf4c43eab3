"""`reduce_tiles`, which applies a function of one tile to entire arrays, as a JAX primitive."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn._contraction import contract
from funcnn._scores import xla_backend
from funcnn._scores.axis_names import (
    OUT,
    ROW,
    ArraysByName,
    BatchedArray,
    get_leading_axes,
    is_batched_array,
    list_arrays,
    vmap_over_axes,
)
from funcnn._scores.masks import Mask, TileMask
from funcnn._scores.tiled_reduction import (
    ScanSpec,
    TiledReduction,
    TileInfo,
    TileRequirements,
    order_tile_axes,
)
from funcnn._tiling import (
    Axes,
    NamedArray,
    OutputSpec,
    Sizes,
    TiledPrimitive,
    constrain_unit_axis_layout,
    remove_axes,
    squeeze_unit_axes,
)


def reduce_tiles(
    tile_fn: Callable[..., ArraysByName],
    masks: Sequence[Mask],
    arguments: tuple,
    outputs: Mapping[str, OutputSpec],
    requirements: TileRequirements,
    *,
    scan: ScanSpec | None = None,
    extra_sizes: Sizes | None = None,
    is_surrogate: bool = False,
) -> ArraysByName:
    """Combine the results of `tile_fn(tile_mask, *arguments)` over all tiles that are not masked.

    Args:
        tile_fn: Returns a partial result for each name in `outputs`. It sees one tile of one batch
            element, so its arrays have no leading axes and no `OUT`. It must apply `tile_mask`.
        masks: The masks of the `TileMask`.
        arguments: Pytrees of `BatchedArray`s, in which axes of size 1 broadcast.
        outputs: The last axes of each result, and how to combine partial results. Only the
            default, addition, is differentiable. A result without axes is summed over everything.
        requirements: What determines the tile sizes.
        scan: If it is set, `tile_fn` also takes a carry, and returns the next carry.
        extra_sizes: The sizes of the axes that no argument has.
        is_surrogate: Whether only the derivatives of the results are used, as by
            `straight_through`. Their values are then unspecified, and are not compiled.

    Returns:
        For each name in `outputs`, an array with the scores' leading axes and the output's axes.
    """
    operands = _FlatOperands(masks, arguments)
    result_axes = {
        name: (*operands.leading_axes, *output.axes) if output.axes else ()
        for name, output in outputs.items()
    }
    reduction = TiledReduction(
        operand_axes=operands.axes,
        outputs=tuple(
            output.replace(axes=remove_axes(result_axes[name], operands.unit_batch_axes))
            for name, output in outputs.items()
        ),
        extra_sizes=tuple((extra_sizes or {}).items()),
        tile_fn=functools.partial(_call_on_batch, tile_fn, operands.layout, outputs, bool(scan)),
        get_tile_mask=operands.layout.get_tile_mask,
        mask_operand_count=1 + len(list_arrays(masks)),
        batch_axes=operands.layout.batch_axes,
        requirements=requirements,
        scan=scan,
        is_surrogate=is_surrogate,
    )
    results = scores_primitive(reduction, operands.arrays)
    return {
        name: constrain_unit_axis_layout(
            NamedArray(result, spec.axes).align_axes(result_axes[name])
        )
        for name, spec, result in zip(outputs, reduction.outputs, results, strict=True)
    }


class _FlatOperands:
    """The primitive's operands: the row indices, then the arrays of the masks and the arguments.

    Each operand loses the axes along which it is broadcast.
    """

    def __init__(self, masks: Sequence[Mask], arguments: tuple) -> None:
        named_arrays = [array.name_all_axes() for array in list_arrays((masks, arguments))]
        sizes = {
            axis: size for array in named_arrays for axis, size in array.sizes.items() if size != 1
        }
        self.leading_axes = get_leading_axes(arguments)
        self.unit_batch_axes = remove_axes((*self.leading_axes, OUT), sizes)
        rows = BatchedArray(jnp.arange(sizes.get(ROW, 1), dtype="int32"), (ROW,))
        squeezable_axes = {*self.unit_batch_axes, *sizes}
        operands = [
            squeeze_unit_axes(array, keep=remove_axes(array.axes, squeezable_axes))
            for array in (rows, *named_arrays)
        ]
        self.arrays = [operand.array for operand in operands]
        self.axes = tuple(operand.axes for operand in operands)
        treedef = jax.tree.structure((rows, masks, arguments), is_batched_array)
        batch_axes = remove_axes((*self.leading_axes, OUT), self.unit_batch_axes)
        self.layout = _OperandLayout(treedef, self.axes, batch_axes)


@dataclasses.dataclass(frozen=True, eq=False)
class _OperandLayout:
    """Rebuilds the pytrees of `_FlatOperands` inside a tile. It references no array."""

    treedef: Any
    operand_axes: tuple[Axes, ...]
    batch_axes: Axes

    def unflatten(self, info: TileInfo, tiles: Sequence[Array]) -> tuple[TileMask, tuple]:
        """Return the mask and the arguments of one tile of one batch element."""
        leaves = [
            BatchedArray(tile, remove_axes(order_tile_axes(axes, ()), self.batch_axes))
            for tile, axes in zip(tiles, self.operand_axes, strict=False)
        ]
        rows, masks, arguments = jax.tree.unflatten(self.treedef, leaves)
        columns = jnp.arange(info.columns.size, dtype="int32") + jnp.int32(info.columns.start)
        tile_mask = TileMask(
            (), rows.array[:, None], columns[None], has_all_columns=info.has_all_columns
        )
        if not info.is_unmasked:
            tile_mask = tile_mask._replace(masks=masks, overlap=info.columns.overlap)
        return tile_mask, arguments

    def get_tile_mask(self, info: TileInfo, tiles: Sequence[Array]) -> TileMask:
        return self.unflatten(info, tiles)[0]


def _call_on_batch(
    tile_fn: Callable[..., ArraysByName],
    layout: _OperandLayout,
    outputs: Mapping[str, OutputSpec],
    is_scan: bool,
    info: TileInfo,
    *tiles_and_carry: Any,
) -> Any:
    """Map `tile_fn` over the batch elements of a tile. Return the carry, or a list of results."""

    def call_on_batch_element(*tiles_and_carry: Any) -> ArraysByName:
        tile_mask, arguments = layout.unflatten(info, tiles_and_carry)
        return tile_fn(tile_mask, *arguments, *tiles_and_carry[len(layout.operand_axes) :])

    carry_axes = [layout.batch_axes] if is_scan else []
    argument_axes = [*layout.operand_axes, *carry_axes]
    results = vmap_over_axes(call_on_batch_element, layout.batch_axes, argument_axes)(
        *tiles_and_carry
    )
    if is_scan:
        return results
    return [results[name] if outputs[name].axes else results[name].sum() for name in outputs]


def _compute_jvp(
    reduction: TiledReduction, primals: Sequence[Array], tangents: dict[int, Array]
) -> tuple[list[Array], list[Array]]:
    if any(output.combine_fn is not operator.add for output in reduction.outputs):
        raise NotImplementedError(
            "only a sum over tiles is differentiable; for another combine_fn, apply stop_gradient "
            "to the arguments and supply the derivative with define_surrogate_jvp"
        )
    indices = list(tangents)
    if not _is_scalar_loss(reduction, indices):
        outputs = scores_primitive(reduction, primals)
        jvp = reduction.derive_jvp(indices)
        return outputs, scores_primitive(jvp, [*primals, *tangents.values()])
    # Computing the gradients along with the loss saves computing every score a second time.
    value_and_grad = reduction.derive_value_and_grad(indices, [primal.dtype for primal in primals])
    loss, *gradients = scores_primitive(value_and_grad, primals)
    terms = []
    for index, gradient in zip(indices, gradients, strict=True):
        axes = reduction.operand_axes[index]
        terms.append([NamedArray(gradient, axes), NamedArray(tangents[index], axes)])
    return [loss], [contract(terms, reduction.outputs[0].axes, loss.dtype, "highest")]


def _is_scalar_loss(reduction: TiledReduction, differentiated_indices: list[int]) -> bool:
    """Return whether the only output is a scalar, or a batch of scalars with separate operands."""
    if len(reduction.outputs) > 1:
        return False
    axes = set(reduction.outputs[0].axes)
    operand_axes = [reduction.operand_axes[index] for index in differentiated_indices]
    return all(axes.issubset(other) for other in (reduction.batch_axes, *operand_axes))


scores_primitive = TiledPrimitive("funcnn_scores", xla_backend.run_reduction, _compute_jvp)
