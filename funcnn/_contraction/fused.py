"""Computing trilinear terms with the fused GPU kernels: which array takes which role, and the call.

The names `s`, `n` and `k` for the weight's three feature groups are those of the kernels.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from funcnn import _mosaic_gpu
from funcnn._contraction.spec import ContractionSpec
from funcnn._contraction.trilinear import RESULT, RowArray, TrilinearTerm
from funcnn._tiling import Axes, NamedArray, Sizes, count_elements

type Results = dict[TrilinearTerm, NamedArray]


class RowContraction(NamedTuple):
    """The roles in a call of `contract_rows` that computes one term, or two that share a matmul."""

    terms: tuple[TrilinearTerm, ...]
    s: RowArray
    n: RowArray
    k: RowArray


class FusedTerms:
    """Computes trilinear terms of one contraction. The operands are converted to `dtype`."""

    def __init__(self, spec: ContractionSpec, operands: Sequence[Array], dtype: np.dtype) -> None:
        self.operands = list(map(NamedArray, operands, spec.operand_axes, strict=True))
        self.sizes: Sizes = spec.get_sizes(operands)
        self.dtype = dtype

    def compute(self, terms: Sequence[TrilinearTerm]) -> Results:
        """Return the value of each term."""
        results: Results = {}
        calls: list[RowContraction] = []
        for term in terms:
            if term.weight_index == RESULT:
                results[term] = self._sum_outer_products(term)
            else:
                calls = self._add_row_contraction(calls, term)
        for call in calls:
            results |= self._contract_rows(call)
        return results

    def _add_row_contraction(
        self, calls: list[RowContraction], term: TrilinearTerm
    ) -> list[RowContraction]:
        """Return the cheapest list of calls that also computes `term`."""
        candidates = [[*calls, call] for call in _list_row_contractions(term)]
        for call in calls:
            other_calls = [other for other in calls if other != call]
            candidates += [[*other_calls, joint] for joint in _list_joint_calls(call.terms, term)]
        return min(candidates, key=lambda candidate: sum(map(self._estimate_cost, candidate)))

    def _estimate_cost(self, call: RowContraction) -> float:
        shape = self._get_shape(_get_weight_groups(call.terms[0], (call.s, call.n, call.k)))
        return _mosaic_gpu.estimate_row_contraction_cost(shape, self.dtype)

    def _contract_rows(self, call: RowContraction) -> Results:
        first_term = call.terms[0]
        weight_groups = _get_weight_groups(first_term, (call.s, call.n, call.k))
        sum_over_s, sum_over_n = _mosaic_gpu.contract_rows(
            self._read_row_array(first_term, call.k),
            self._read_operand(first_term.weight_index, weight_groups),
            None if call.s.operand_index == RESULT else self._read_row_array(first_term, call.s),
            None if call.n.operand_index == RESULT else self._read_row_array(first_term, call.n),
        )
        results = {}
        for term in call.terms:
            feature_axes = _get_result_features(term)
            array = sum_over_s if feature_axes == call.n.feature_axes else sum_over_n
            assert array is not None
            axes = first_term.batch_axes + first_term.row_axes + feature_axes
            results[term] = self._unflatten(array, axes)
        return results

    def _sum_outer_products(self, term: TrilinearTerm) -> NamedArray:
        def estimate_cost(row_arrays: Sequence[RowArray]) -> float:
            shape = self._get_shape(_get_weight_groups(term, row_arrays))
            return _mosaic_gpu.estimate_outer_products_cost(shape, self.dtype)

        row_arrays = min(itertools.permutations(term.row_arrays), key=estimate_cost)
        factors = [self._read_row_array(term, row_array) for row_array in row_arrays]
        axes = sum(_get_weight_groups(term, row_arrays), ())
        return self._unflatten(_mosaic_gpu.sum_outer_products(*factors), axes)

    def _read_row_array(self, term: TrilinearTerm, row_array: RowArray) -> Array:
        groups = [term.batch_axes, term.row_axes, row_array.feature_axes]
        return self._read_operand(row_array.operand_index, groups)

    def _read_operand(self, operand_index: int, groups: Sequence[Axes]) -> Array:
        """Return an operand with one axis for each group of named axes."""
        transposed = self.operands[operand_index].align_axes(sum(groups, ()))
        return transposed.reshape(self._get_shape(groups)).astype(self.dtype)

    def _unflatten(self, array: Array, axes: Axes) -> NamedArray:
        return NamedArray(array.reshape([self.sizes[axis] for axis in axes]), axes)

    def _get_shape(self, groups: Sequence[Axes]) -> tuple[int, ...]:
        return tuple(count_elements(group, self.sizes) for group in groups)


def _list_row_contractions(term: TrilinearTerm) -> list[RowContraction]:
    """List the ways to assign the roles. The matmul contracts `k`, so that is not the result."""
    return [
        RowContraction((term,), s, n, k)
        for s, n, k in itertools.permutations(term.row_arrays)
        if k.operand_index != RESULT
    ]


def _list_joint_calls(terms: Sequence[TrilinearTerm], term: TrilinearTerm) -> list[RowContraction]:
    """List the calls that compute `terms` and `term` with one matmul."""
    if len(terms) > 1 or terms[0].weight_index != term.weight_index:
        return []
    return [
        RowContraction((*terms, term), over_s.s, over_n.n, over_s.k)
        for pair in ((terms[0], term), (term, terms[0]))
        for over_s, over_n in itertools.product(*map(_list_row_contractions, pair))
        if over_s.k == over_n.k
        and over_s.n == RowArray(RESULT, over_n.n.feature_axes)
        and over_n.s == RowArray(RESULT, over_s.s.feature_axes)
    ]


def _get_weight_groups(term: TrilinearTerm, row_arrays: Sequence[RowArray]) -> list[Axes]:
    return [term.batch_axes, *(row_array.feature_axes for row_array in row_arrays)]


def _get_result_features(term: TrilinearTerm) -> Axes:
    return next(array.feature_axes for array in term.row_arrays if array.operand_index == RESULT)
