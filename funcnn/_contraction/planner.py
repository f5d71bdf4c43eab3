"""Finding a fast plan: a beam search for the path, then a local search for the tile sizes."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from funcnn._contraction import plan
from funcnn._contraction.cost import PlanningContext, estimate_cost
from funcnn._contraction.plan import ContractionPath, Node, Plan, ProductNode
from funcnn._contraction.spec import ContractionOutput
from funcnn._tiling import Sizes, count_elements, loop

MAX_TREE_COUNT = 12  # for each subset of a term's factors
MAX_LAYOUTS_PER_PAIRING = 2
BEAM_WIDTH = 20
TILED_PATH_COUNT = 8  # the fastest paths, for which tile sizes are searched
# Loop fission gives outputs separate loops. It is used if it takes at most this fraction of the
# time of one loop, or if one loop needs at least this multiple of the memory budget.
MAX_LOOP_FISSION_TIME_RATIO = 0.8
LOOP_FISSION_MEMORY_RATIO = 2

type CandidateIndices = Mapping[str, int]  # for each axis, an index into its candidate tile sizes


def make_plans(context: PlanningContext, tileable_axes: Collection[str]) -> list[Plan]:
    """Return one plan for all outputs or, if that is slower or too large, one for each group."""
    context = _mark_primal_nodes(context, tileable_axes)
    outputs = context.spec.outputs
    joint_plan = _find_best_plan(context, tileable_axes)
    joint_cost = estimate_cost(context, joint_plan.path, joint_plan.tile_sizes)
    if len(outputs) == 1 or (joint_cost.memory_ratio <= 1 and not joint_plan.tile_sizes):
        return [joint_plan]
    if joint_cost.memory_ratio >= LOOP_FISSION_MEMORY_RATIO:
        return [_find_best_plan(context.select_outputs(each), tileable_axes) for each in outputs]
    groups = [[output] for output in outputs if _is_independent(context, output)]
    if not groups:
        return [joint_plan]
    if dependent_outputs := [output for output in outputs if [output] not in groups]:
        groups.append(dependent_outputs)
    plans = [_find_best_plan(context.select_outputs(*group), tileable_axes) for group in groups]
    time_ns = sum(_compute_penalized_time(context, each) for each in plans)
    return plans if time_ns < MAX_LOOP_FISSION_TIME_RATIO * joint_cost.time_ns else [joint_plan]


def _is_independent(context: PlanningContext, output: ContractionOutput) -> bool:
    """Return whether `output` has no product to share, or can reuse one from the primal pass."""
    if output.terms and all(len(term) == 2 for term in output.terms):
        return True
    primal_spec = context.spec.primal_spec
    if not context.primal_nodes or primal_spec is None:
        return False
    context = context.select_outputs(output)
    path = find_fastest_paths(context)[0]
    if not any(map(plan.is_dot, context.primal_nodes.intersection(plan.list_nodes(path)))):
        return False
    # A backward pass also holds the primal outputs and their cotangents.
    primal_bytes = sum(
        count_elements(primal.axes, context.sizes) * primal.dtype.itemsize
        for primal in primal_spec.outputs
    )
    primal_ratio = 2 * primal_bytes / context.hardware.untiled_budget_bytes
    return estimate_cost(context, path, {}).memory_ratio + primal_ratio <= 1


def _mark_primal_nodes(context: PlanningContext, tileable_axes: Collection[str]) -> PlanningContext:
    """Record the products of an untiled primal pass, which XLA shares with an equal operation."""
    if context.spec.primal_spec is None:
        return context
    primal_plan = _find_best_plan(context.replace(spec=context.spec.primal_spec), tileable_axes)
    if primal_plan.tile_sizes:
        return context
    return context.replace(primal_nodes=frozenset(plan.list_nodes(primal_plan.path)))


def _find_best_plan(context: PlanningContext, tileable_axes: Collection[str]) -> Plan:
    paths = find_fastest_paths(context)
    if estimate_cost(context, paths[0], {}).memory_ratio <= 1:
        return Plan(context.spec, paths[0], {})
    if context.primal_nodes:  # a tiled plan cannot reuse them, so other paths may be faster
        other_paths = find_fastest_paths(context.replace(primal_nodes=frozenset()))
        paths = list(dict.fromkeys([paths[0], *other_paths]))
    plans = [
        Plan(context.spec, path, find_best_tile_sizes(context, path, tileable_axes))
        for path in paths[:TILED_PATH_COUNT]
    ]
    return min(plans, key=functools.partial(_compute_penalized_time, context))


@functools.lru_cache(maxsize=128)  # a primal pass is searched again for each of its derivatives
def find_fastest_paths(context: PlanningContext) -> list[ContractionPath]:
    """Return paths for all the terms, fastest first. Terms may share an intermediate result."""
    beam: list[ContractionPath] = [()]
    prune = functools.partial(_prune_trees, context)
    for output in context.spec.outputs:
        beam = [(*path, ()) for path in beam]
        for term in output.terms:
            trees = plan.enumerate_trees(context.spec, term, output, context.sizes, prune)
            paths = [(*path[:-1], (*path[-1], tree)) for path in beam for tree in trees]
            paths.sort(key=lambda path: estimate_cost(context, path, {}).time_ns)
            beam = _deduplicate_pairings(paths, _get_intermediate_products)[:BEAM_WIDTH]
    return beam


def _prune_trees(context: PlanningContext, trees: list[Node]) -> list[Node]:
    """Keep the `MAX_TREE_COUNT` fastest trees."""
    if len(trees) <= MAX_TREE_COUNT:
        return trees
    context = context.select_outputs()  # a subtree is not written to an output
    trees.sort(key=lambda tree: estimate_cost(context, ((tree,),), {}).time_ns)
    return _deduplicate_pairings(trees, lambda tree: frozenset([tree]))[:MAX_TREE_COUNT]


def _deduplicate_pairings[Candidate](
    candidates: list[Candidate], get_products: Callable[[Candidate], frozenset[Node]]
) -> list[Candidate]:
    """Keep the first few of the candidates that multiply the same pairs of operands.

    Those differ only in layout, that is, in which operand is on the left. Keeping all of them would
    displace another pairing that may be faster when it is tiled.
    """
    layouts_by_pairing: dict[Hashable, list[frozenset[Node]]] = {}
    kept = []
    for candidate in candidates:
        layout = get_products(candidate)
        layouts = layouts_by_pairing.setdefault(frozenset(map(_get_pairing, layout)), [])
        if layout not in layouts and len(layouts) < MAX_LAYOUTS_PER_PAIRING:
            layouts.append(layout)
            kept.append(candidate)
    return kept


def _get_pairing(tree: Node) -> Hashable:
    """Return `tree` without the order of each product's operands."""
    if isinstance(tree, ProductNode):
        return frozenset([_get_pairing(tree.left), _get_pairing(tree.right)])
    return tree


def _get_intermediate_products(path: ContractionPath) -> frozenset[Node]:
    """Return the products that are not terms themselves, which are those that terms can share."""
    products = frozenset(node for node in plan.list_nodes(path) if isinstance(node, ProductNode))
    return products.difference(*path)


def find_best_tile_sizes(
    context: PlanningContext, path: ContractionPath, tileable_axes: Collection[str]
) -> Sizes:
    """Start without tiling, and move to the best neighboring tile sizes until none is better."""
    spec = context.spec
    used_axes = {
        axis
        for output in spec.outputs
        for term in output.terms
        for axis in spec.get_term_axes(term, output)
    }
    candidates = {
        axis: loop.list_tile_sizes(context.sizes[axis])
        for axis in tileable_axes
        if axis in used_axes
    }

    def get_tile_sizes(indices: CandidateIndices) -> Sizes:
        return {axis: candidates[axis][index] for axis, index in indices.items() if index}

    def compute_time(indices: CandidateIndices) -> float:
        return _compute_penalized_time(context, Plan(spec, path, get_tile_sizes(indices)))

    current: CandidateIndices = dict.fromkeys(candidates, 0)
    while True:
        best = min([current, *_iter_neighbors(current, candidates)], key=compute_time)
        if best == current:
            return get_tile_sizes(current)
        current = best


def _iter_neighbors(
    indices: CandidateIndices, candidates: Mapping[str, list[int]]
) -> Iterator[CandidateIndices]:
    """Yield the choices that shrink the tile along one axis, enlarge it along one, or do both."""
    moves = [{axis: distance} for axis in indices for distance in (-1, 1, 2, 4)]
    for shrunk_axis, enlarged_axis in itertools.permutations(indices, 2):
        moves += [{shrunk_axis: distance, enlarged_axis: -distance} for distance in (1, 2, 4)]
    for move in moves:
        neighbor = {axis: index + move.get(axis, 0) for axis, index in indices.items()}
        if all(0 <= neighbor[axis] < len(candidates[axis]) for axis in neighbor):
            yield neighbor


def _compute_penalized_time(context: PlanningContext, candidate: Plan) -> float:
    """Return a plan's time, multiplied by a steep penalty for exceeding the memory budget."""
    if candidate.spec is not context.spec:
        context = context.replace(spec=candidate.spec)
    cost = estimate_cost(context, candidate.path, candidate.tile_sizes)
    return cost.time_ns * max(1, cost.memory_ratio) ** 4
