"""Choosing a back end at lowering: fused GPU kernels for the terms that they support, else XLA."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcnn._contraction import execute
from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Term
from funcnn._contraction.trilinear import TrilinearTerm, find_trilinear_terms
from funcnn._tiling import (
    LoweringTarget,
    Sizes,
    count_elements,
    get_accumulation_dtype,
    is_static,
    loop,
)

KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
DEFAULT_PRECISIONS = (None, "default", lax.Precision.DEFAULT)
# The kernels pad a feature axis to this size at most, and keep partial sums for tiles of it.
KERNEL_TILE_SIZE = 128


def run_on_backend(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    """Compute the outputs of a contraction that has no selectors."""
    sizes = spec.get_sizes(operands)
    terms = _choose_fused_terms(spec, operands, target)
    if not terms:
        return execute.plan_and_run(spec, operands, target)
    max_element_count = target.hardware.get_max_element_count(spec.dtype, is_tiled=False)
    if _estimate_element_count(terms, sizes) <= max_element_count:
        return _run_fused(spec, operands, terms, target)
    if tile_sizes := _choose_row_tile_sizes(spec, terms, sizes, target):
        return _run_in_row_tiles(spec, operands, tile_sizes, target)
    return execute.plan_and_run(spec, operands, target)


def _choose_fused_terms(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[TrilinearTerm]:
    """Return the terms that the back end of `spec` computes with kernels."""
    sizes = spec.get_sizes(operands)
    is_supported = (
        target.supports_kernels
        and spec.precision in DEFAULT_PRECISIONS
        and _get_operand_dtype(spec, operands) in KERNEL_DTYPES
        and all(is_static(size) and size > 0 for size in sizes.values())
    )
    if not is_supported or spec.backend != "mosaic_gpu":
        return []
    return find_trilinear_terms(spec)


def _get_operand_dtype(spec: ContractionSpec, operands: Sequence[Array]) -> np.dtype:
    """Return the dtype in which the kernels take their operands."""
    return spec.dtype if spec.allows_bfloat16 else jnp.result_type(spec.dtype, *operands)


def _estimate_element_count(terms: Sequence[TrilinearTerm], sizes: Sizes) -> int:
    """Bound the temporary values of the kernels: padded copies of operands, and partial sums."""
    element_count = 0
    for term in terms:
        tile_counts = [
            -(-count_elements(array.feature_axes, sizes) // KERNEL_TILE_SIZE)
            for array in term.row_arrays
        ]
        smallest, middle, largest = sorted(tile_counts)
        per_row = KERNEL_TILE_SIZE * (sum(tile_counts) + smallest * middle * largest)
        weight_axes = [axis for array in term.row_arrays for axis in array.feature_axes]
        per_batch_element = per_row * count_elements(term.row_axes, sizes) + count_elements(
            weight_axes, sizes
        )
        element_count += count_elements(term.batch_axes, sizes) * per_batch_element
    return element_count


def _choose_row_tile_sizes(
    spec: ContractionSpec, terms: Sequence[TrilinearTerm], sizes: Sizes, target: LoweringTarget
) -> Sizes | None:
    """Return the largest tile along one row or batch axis that fits the memory budget, if any."""
    axes = filter(spec.can_shard, terms[0].batch_axes + terms[0].row_axes)
    max_element_count = target.hardware.get_max_element_count(spec.dtype)
    for axis in sorted(axes, key=sizes.__getitem__, reverse=True):
        for tile_size in loop.list_tile_sizes(sizes[axis]):
            if _estimate_element_count(terms, {**sizes, axis: tile_size}) <= max_element_count:
                return {axis: tile_size}
    return None


def _run_in_row_tiles(
    spec: ContractionSpec, operands: Sequence[Array], tile_sizes: Sizes, target: LoweringTarget
) -> list[Array]:
    sizes = spec.get_sizes(operands)
    outputs = spec.outputs
    accumulator_specs = tuple(
        output.replace(dtype=get_accumulation_dtype(output.dtype)) for output in outputs
    )
    tile_spec = spec.replace(outputs=accumulator_specs, primal_spec=None)

    def accumulate_tile(slices: loop.TileSlices, accumulators: list[Array]) -> list[Array]:
        tiles = [
            loop.read_tile(operand, axes, slices)
            for operand, axes in zip(operands, spec.operand_axes, strict=True)
        ]
        partial_results = run_on_backend(tile_spec, tiles, target)
        return loop.write_tiles(outputs, accumulators, partial_results, slices)

    return loop.compute_in_tiles(accumulate_tile, outputs, tile_sizes, sizes)


def _run_fused(
    spec: ContractionSpec,
    operands: Sequence[Array],
    terms: Sequence[TrilinearTerm],
    target: LoweringTarget,
) -> list[Array]:
    """Compute `terms` with kernels. Each result replaces its term as an operand of XLA."""
    from funcnn._contraction.fused import FusedTerms  # importing Pallas takes half a second

    results = FusedTerms(spec, operands, _get_operand_dtype(spec, operands)).compute(terms)
    result_indices = {
        (match.output, match.term): index for index, match in enumerate(results, len(operands))
    }

    def substitute_result(term: Term, output: ContractionOutput) -> list[Term]:
        return [(result_indices[output, term],) if (output, term) in result_indices else term]

    remainder = spec.rewrite_terms(substitute_result).replace(
        operand_axes=(*spec.operand_axes, *(result.axes for result in results.values())),
        primal_spec=None,
    )
    arrays = [result.array for result in results.values()]
    return execute.plan_and_run(remainder, [*operands, *arrays], target)
