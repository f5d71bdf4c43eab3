"""Recognizing, by their axes, the terms of a contraction that the fused GPU kernels compute.

A bilinear layer's output and each of its gradients involve the same four arrays: a weight with
three groups of feature axes, and three arrays that each have the row axes and one of those groups.
Any one of the four is the result, and the other three are the factors. Axes that all four have are
batch axes, as under `vmap` over the params.
"""

from typing import NamedTuple

from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Term
from funcnn._tiling import Axes, remove_axes

RESULT = -1  # stands for the term's result, where an operand index is expected


class RowArray(NamedTuple):
    """One of the three arrays that have the row axes."""

    operand_index: int  # or `RESULT`
    feature_axes: Axes


class TrilinearTerm(NamedTuple):
    """A term of `output`, with the role of each array and each axis."""

    output: ContractionOutput
    term: Term
    weight_index: int  # an operand index, or `RESULT`
    row_arrays: tuple[RowArray, ...]
    batch_axes: Axes
    row_axes: Axes


def find_trilinear_terms(spec: ContractionSpec) -> list[TrilinearTerm]:
    """Return the terms of `spec` that have the structure of a bilinear layer."""
    matches = (
        _match_term(spec, output, term, weight_index)
        for output in spec.outputs
        for term in output.terms
        if len(term) == 3
        for weight_index in (*term, RESULT)
    )
    # With one row axis and three feature groups, only one array can be the weight.
    return [match for match in matches if match]


def _match_term(
    spec: ContractionSpec, output: ContractionOutput, term: Term, weight_index: int
) -> TrilinearTerm | None:
    """Return the roles of the axes if the array at `weight_index` is the weight."""
    axes_by_index = {index: spec.operand_axes[index] for index in term} | {RESULT: output.axes}
    weight_axes = axes_by_index.pop(weight_index)
    first_axes, *other_axes = axes_by_index.values()
    shared_axes = tuple(axis for axis in first_axes if all(axis in axes for axes in other_axes))
    row_axes = remove_axes(shared_axes, weight_axes)
    batch_axes = remove_axes(shared_axes, row_axes)
    row_arrays = tuple(
        RowArray(index, tuple(sorted(remove_axes(axes, shared_axes))))
        for index, axes in axes_by_index.items()
    )
    feature_axes = [axis for array in row_arrays for axis in array.feature_axes]
    if sorted([*batch_axes, *feature_axes]) != sorted(weight_axes):
        return None
    if not row_axes or not all(array.feature_axes for array in row_arrays):
        return None
    return TrilinearTerm(output, term, weight_index, row_arrays, batch_axes, row_axes)
