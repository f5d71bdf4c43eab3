"""Check the planner by search: time its plan against other contraction paths and tile sizes.

A ratio near 1 means that the search found no faster plan.
"""

import argparse
import itertools

import jax
import layer_cases
import numpy as np
from implementations import Runner
from timing import measure_median_times

from funcnn._contraction import cost, execute, planner
from funcnn._contraction.plan import Plan
from funcnn._contraction.spec import ContractionOutput, ContractionSpec
from funcnn._tiling.target import ACCELERATOR, CPU, LoweringTarget

AXES = ("batch", "in1", "in2", "out")
OPERAND_AXES = (("batch", "in1"), ("out", "in1", "in2"), ("batch", "in2"))
FLOAT32 = np.dtype("float32")

# The search space, and the limit on a candidate's estimated memory relative to the budget.
PATH_COUNT = 3
MEMORY_SCALES = (0.4, 1.5)
TILED_AXIS_CHOICES = (["batch", "in1"], ["out", "in1"])
MAX_MEMORY_RATIO = 2


def main() -> None:
    """Search the plans of the bilinear layer's forward and backward passes, for each shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, metavar="N", help="search on N random shapes")
    case_count = parser.parse_args().random
    if case_count:
        cases = layer_cases.sample_cases(case_count, seed=0)
    else:
        cases = [case for case in layer_cases.TIMING_CASES if case.group in ("medium", "large")]

    forward_spec = make_forward_spec()
    backward_spec = derive_backward_spec(forward_spec)
    for case in cases:
        sizes = dict(zip(AXES, case.batch_shape + case.sizes, strict=True))
        forward_report = search_plans(forward_spec, sizes)
        backward_report = search_plans(backward_spec, sizes)
        print(f"{case}: forward {forward_report}; backward {backward_report}")


def make_forward_spec() -> ContractionSpec:
    """Return the contraction of a bilinear layer."""
    output = ContractionOutput(("batch", "out"), FLOAT32, ((0, 1, 2),))
    return ContractionSpec(OPERAND_AXES, (output,), dtype=FLOAT32)


def derive_backward_spec(forward_spec: ContractionSpec) -> ContractionSpec:
    """Return the contraction that computes the gradients of all three operands."""
    jvp_spec = forward_spec.derive_jvp([0, 1, 2]).replace(primal_spec=None)
    tangent_types = [np.empty([1] * len(axes), FLOAT32) for axes in OPERAND_AXES]
    return jvp_spec.derive_transpose(dict(enumerate(tangent_types, len(OPERAND_AXES))))


def search_plans(spec: ContractionSpec, sizes: dict[str, int]) -> str:
    """Time the candidate plans, and describe how the planner's compares with the fastest."""
    is_cpu = jax.default_backend() == "cpu"
    target = LoweringTarget(CPU if is_cpu else ACCELERATOR, is_cpu, device_count=1)
    dtypes = (FLOAT32,) * len(spec.operand_axes)
    context = cost.PlanningContext(spec, sizes, dtypes, target.hardware)
    plans = make_candidate_plans(context)
    operands = []
    for axes in spec.operand_axes:
        shape = [sizes[axis] for axis in axes]
        operands.append(jax.random.normal(jax.random.key(0), shape))

    def make_plan_runner(plan: Plan) -> Runner:
        run_plan = jax.jit(lambda operands: execute.run_plan(plan, operands, target))
        jax.block_until_ready(run_plan(operands))  # compile, and leave no work queued
        return lambda: jax.block_until_ready(run_plan(operands))

    runners = {index: make_plan_runner(plan) for index, plan in enumerate(plans)}
    seconds = measure_median_times(runners)
    fastest_index = min(seconds, key=seconds.__getitem__)
    return (
        f"{seconds[0] / seconds[fastest_index]:.2f}x the best of {len(plans)} "
        f"(tiles {plans[0].tile_sizes}, best {plans[fastest_index].tile_sizes})"
    )


def make_candidate_plans(context: cost.PlanningContext) -> list[Plan]:
    """Return the planner's plan, then its lowest-cost paths with other tile sizes and axes."""
    plans = planner.make_plans(context, context.sizes)[:1]
    paths = planner.find_fastest_paths(context)[:PATH_COUNT]
    search_space = itertools.product(paths, MEMORY_SCALES, TILED_AXIS_CHOICES)
    for path, memory_scale, tiled_axes in search_space:
        scaled_context = context.replace(hardware=context.hardware.scale_budgets(memory_scale))
        tile_sizes = planner.find_best_tile_sizes(scaled_context, path, tiled_axes)
        plan = Plan(context.spec, path, tile_sizes)
        memory_ratio = cost.estimate_cost(context, path, plan.tile_sizes).memory_ratio
        if memory_ratio < MAX_MEMORY_RATIO and plan not in plans:
            plans.append(plan)
    return plans


if __name__ == "__main__":
    main()
