"""`contract`, which builds a `ContractionSpec` from named arrays and binds the primitive."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from funcnn._contraction import dispatch, indexed
from funcnn._contraction.precision import get_intermediate_dtype, resolve_precision
from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Selector, Term
from funcnn._tiling import (
    Axes,
    LoweringTarget,
    NamedArray,
    TiledPrimitive,
    current_backend,
    squeeze_unit_axes,
)


def contract(
    terms: Sequence[Sequence[NamedArray]],
    output_axes: Axes,
    dtype: np.dtype,
    precision: PrecisionLike,
    *,
    output_dtype: np.dtype | None = None,
    indices: Mapping[str, NamedArray] | None = None,
) -> Array:
    """Sum products of factors, summing over every axis that is not in `output_axes`.

    Axes with the same name must have the same size, or size 1.

    Args:
        terms: The factors of each product.
        output_axes: The axes of the result.
        dtype: The dtype that the caller computes in. If it is bfloat16, so are the matmuls.
        precision: As in `lax.dot_general`.
        output_dtype: The dtype of the result, if it is not `dtype`.
        indices: For some axes, an array of indices to select along it. The result has that array's
            axes. Where an index is out of range, the result is unspecified and has no gradient.

    Returns:
        An array with `output_axes`. An axis that is selected, or that no operand has, has size 1.
    """
    indices = indices or {}
    factors, index_terms = _deduplicate_factors(terms)
    operands = [squeeze_unit_axes(operand) for operand in (*factors, *indices.values())]
    present_axes = {axis for operand in operands for axis in operand.axes}
    output = ContractionOutput(
        axes=tuple(axis for axis in output_axes if axis in present_axes and axis not in indices),
        dtype=dtype if output_dtype is None else output_dtype,
        terms=index_terms,
    )
    selectors = [
        Selector(operand_index, axis)
        for operand_index, axis in enumerate(indices, len(factors))
        if axis in present_axes
    ]
    spec = ContractionSpec(
        operand_axes=tuple(operand.axes for operand in operands),
        outputs=(output,),
        dtype=dtype,
        precision=resolve_precision(precision),
        allows_bfloat16=get_intermediate_dtype(dtype, precision) == jnp.bfloat16,
        selectors=tuple(selectors),
        backend=current_backend.value,
    )
    (result,) = contraction_primitive(spec, [operand.array for operand in operands])
    return NamedArray(_expose_to_checkify(result), output.axes).align_axes(output_axes)


def _deduplicate_factors(
    terms: Sequence[Sequence[NamedArray]],
) -> tuple[list[NamedArray], tuple[Term, ...]]:
    """Return the distinct factors, and each term as indices into them.

    Terms share a factor. Within one term, each occurrence is an operand of its own, since the
    product rule replaces one operand at a time.
    """
    operand_indices: dict[tuple[NamedArray, int], int] = {}
    index_terms = []
    for term in terms:
        occurrences = [(factor, term[:index].count(factor)) for index, factor in enumerate(term)]
        for occurrence in occurrences:
            operand_indices.setdefault(occurrence, len(operand_indices))
        index_terms.append(tuple(operand_indices[occurrence] for occurrence in occurrences))
    return [factor for factor, _ in operand_indices], tuple(index_terms)


def _expose_to_checkify(result: Array) -> Array:
    """Multiply by 1, so that `checkify` finds a NaN from the primitive. XLA removes the product."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return result * result.dtype.type(1)


def _run_contraction(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    if spec.selectors:
        return indexed.run_indexed_contraction(spec, operands, target)
    return dispatch.run_on_backend(spec, operands, target)


def _compute_jvp(
    spec: ContractionSpec, primals: Sequence[Array], tangents: dict[int, Array]
) -> tuple[list[Array], list[Array]]:
    outputs = contraction_primitive(spec, primals)
    jvp_spec = spec.derive_jvp(list(tangents))
    return outputs, contraction_primitive(jvp_spec, [*primals, *tangents.values()])


contraction_primitive = TiledPrimitive("funcnn_contract", _run_contraction, _compute_jvp)
