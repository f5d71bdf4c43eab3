"""Planning a contraction for XLA, and looping over the tiles of the plan."""

import math
from collections.abc import Sequence

from jax import Array

from funcnn._contraction import hoisting, planner
from funcnn._contraction.cost import PlanningContext
from funcnn._contraction.evaluator import TileEvaluator
from funcnn._contraction.plan import Plan
from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Term
from funcnn._tiling import Axes, LoweringTarget, Sizes, is_static, loop

ASSUMED_SYMBOLIC_SIZE = 1024


def plan_and_run(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    """Compute the outputs of a contraction without selectors, with XLA's own operations."""
    sizes = spec.get_sizes(operands)
    static_axes = [axis for axis in sizes if is_static(sizes[axis])]
    if len(static_axes) < len(sizes):
        target = target._replace(device_count=None)
    context = make_planning_context(spec, operands, target)
    if hoisted := hoisting.hoist_subexpression(context):
        results = plan_and_run(hoisted.subexpression, operands, target)
        return plan_and_run(hoisted.remainder, [*operands, *results], target)
    plans = planner.make_plans(context, static_axes)
    shard_counts = {
        axis: math.gcd(sizes[axis], target.device_count or 1)
        for plan in plans
        for axis in plan.tile_sizes
    }
    if any(shard_count > 1 for shard_count in shard_counts.values()):
        return _run_with_shard_axes(spec, operands, shard_counts, target)
    return _run_plans(plans, context.spec, operands, target)


def make_planning_context(
    spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> PlanningContext:
    """Return the planner's input, without symbolic sizes or terms that have no elements."""
    sizes = spec.get_sizes(operands)
    known_sizes = {
        axis: size if is_static(size) else ASSUMED_SYMBOLIC_SIZE for axis, size in sizes.items()
    }

    def remove_empty_term(term: Term, output: ContractionOutput) -> list[Term]:
        return [term] if all(known_sizes[axis] for axis in spec.get_term_axes(term, output)) else []

    return PlanningContext(
        spec.rewrite_terms(remove_empty_term),
        {axis: max(size, 1) for axis, size in known_sizes.items()},
        tuple(operand.dtype for operand in operands),
        target.hardware,
    )


def _run_with_shard_axes(
    spec: ContractionSpec, operands: Sequence[Array], shard_counts: Sizes, target: LoweringTarget
) -> list[Array]:
    """Tile axes that XLA may still shard, on an auto mesh, without making it gather them.

    Each such axis is reshaped to `(shard, index within the shard)`, and only the second is tiled.
    So a tile takes a slice of every device's shard.
    """
    sizes = spec.get_sizes(operands)
    split_sizes = dict(sizes)
    for axis, shard_count in shard_counts.items():
        split_sizes[axis] //= shard_count
        split_sizes[f"{axis} shard"] = shard_count

    def split_axes(axes: Axes) -> Axes:
        groups = [(f"{axis} shard", axis) if axis in shard_counts else (axis,) for axis in axes]
        return sum(groups, ())

    split_spec = spec.replace(
        operand_axes=tuple(map(split_axes, spec.operand_axes)),
        outputs=tuple(output.replace(axes=split_axes(output.axes)) for output in spec.outputs),
        primal_spec=None,
        extra_sizes=tuple(split_sizes.items()),
    )
    operands = [
        operand.reshape([split_sizes[axis] for axis in axes])
        for operand, axes in zip(operands, split_spec.operand_axes, strict=True)
    ]
    context = make_planning_context(split_spec, operands, target)
    plans = planner.make_plans(context, shard_counts)
    results = _run_plans(plans, context.spec, operands, target)
    return [
        result.reshape([sizes[axis] for axis in output.axes])
        for result, output in zip(results, spec.outputs, strict=True)
    ]


def _run_plans(
    plans: list[Plan], spec: ContractionSpec, operands: Sequence[Array], target: LoweringTarget
) -> list[Array]:
    """Return the outputs of `spec` in order. Each plan computes some of them."""
    results: dict[ContractionOutput, Array] = {}
    for plan in plans:
        results.update(zip(plan.spec.outputs, run_plan(plan, operands, target), strict=True))
    return [results[output] for output in spec.outputs]


def run_plan(plan: Plan, operands: Sequence[Array], target: LoweringTarget) -> list[Array]:
    """Compute the outputs of a plan, one tile at a time."""
    outputs = plan.spec.outputs

    def accumulate_tile(slices: loop.TileSlices, accumulators: list[Array]) -> list[Array]:
        partial_results = TileEvaluator(plan, operands, slices, target).compute_outputs()
        return loop.write_tiles(outputs, accumulators, partial_results, slices)

    sizes = plan.spec.get_sizes(operands)
    return loop.compute_in_tiles(accumulate_tile, outputs, plan.tile_sizes, sizes)
