"""Computing a small subexpression of a long product before the loop, as in TuckER.

Inside one loop, the subexpression would be recomputed for each tile of the other axes.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from funcnn._contraction import plan, planner
from funcnn._contraction.cost import PlanningContext
from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Term
from funcnn._tiling import count_elements

MIN_FACTOR_COUNT = 4
MAX_BUDGET_FRACTION = 1 / 4  # that a hoisted result may take


class HoistedContraction(NamedTuple):
    """A subexpression, and the remainder, which takes its result as a last operand."""

    subexpression: ContractionSpec
    remainder: ContractionSpec


def hoist_subexpression(context: PlanningContext) -> HoistedContraction | None:
    """Split the contraction in two, if it has a long product with a small subexpression."""
    spec = context.spec
    if not _has_long_term(spec):
        return None
    # A derivative prefers its primal's subexpression, which XLA then computes only once.
    for source in (spec.primal_spec, spec):
        if source is None or not _has_long_term(source):
            continue
        for result in _iter_small_subexpressions(context.replace(spec=source)):
            remainder = spec.rewrite_terms(functools.partial(_substitute_result, spec, result))
            if remainder != spec:
                return HoistedContraction(
                    spec.replace(outputs=(result,), primal_spec=None),
                    remainder.replace(operand_axes=(*spec.operand_axes, result.axes)),
                )
    return None


def _has_long_term(spec: ContractionSpec) -> bool:
    return any(len(term) >= MIN_FACTOR_COUNT for output in spec.outputs for term in output.terms)


def _iter_small_subexpressions(context: PlanningContext) -> Iterator[ContractionOutput]:
    """Yield the small matmuls in the fastest path of each long term, outermost first."""
    dtype = context.spec.accumulation_dtype
    budget = context.hardware.get_max_element_count(dtype, is_tiled=False)
    for tree in sum(planner.find_fastest_paths(context)[0], ()):
        if len(plan.get_factors(tree)) < MIN_FACTOR_COUNT:
            continue
        for node in filter(plan.is_dot, reversed(plan.list_subtrees(tree)[:-1])):
            if count_elements(node.axes, context.sizes) <= budget * MAX_BUDGET_FRACTION:
                yield ContractionOutput(node.axes, dtype, (plan.get_factors(node),))


def _substitute_result(
    spec: ContractionSpec, result: ContractionOutput, term: Term, output: ContractionOutput
) -> list[Term]:
    """Replace the factors of `result` in `term`, unless the term needs an axis it contracts."""
    (factors,) = result.terms
    other_factors = plan.remove_factors(term, factors)
    contracted_axes = spec.get_term_axes(factors).difference(result.axes)
    needed_axes = spec.get_term_axes(other_factors, output)
    if set(factors) <= set(term) and contracted_axes.isdisjoint(needed_axes):
        return [(*other_factors, len(spec.operand_axes))]
    return [term]
