"""A plan: each term as a binary tree of products, and the tile sizes of the loops."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from funcnn._contraction.spec import ContractionOutput, ContractionSpec, Term
from funcnn._tiling import Axes, Sizes, count_elements, remove_axes


class OperandNode(NamedTuple):
    """A leaf of a tree: an operand, summed over those of its axes that are not in `axes`."""

    operand_index: int
    axes: Axes


class ProductNode(NamedTuple):
    """A batched matmul, `(batch, rows, contracted) @ (batch, contracted, columns)`.

    Without contracted axes, it is an elementwise product with broadcasting.
    """

    left: Node
    right: Node
    batch_axes: Axes
    row_axes: Axes = ()
    contracted_axes: Axes = ()
    column_axes: Axes = ()

    @property
    def axes(self) -> Axes:
        """The axes of the result, in their order in memory."""
        return self.batch_axes + self.row_axes + self.column_axes


type Node = OperandNode | ProductNode

# For each output, the tree of each of its terms. Equal subtrees are computed once.
type ContractionPath = tuple[tuple[Node, ...], ...]


class Plan(NamedTuple):
    """How to compute a contraction. There is a loop over each axis in `tile_sizes`."""

    spec: ContractionSpec
    path: ContractionPath
    tile_sizes: Sizes


def is_dot(node: Node) -> bool:
    """Return whether `node` is a product that contracts some axis."""
    return isinstance(node, ProductNode) and bool(node.contracted_axes)


def as_elementwise_product(node: Node) -> ProductNode | None:
    """Return `node` if it is a product that contracts no axis, and otherwise `None`."""
    return node if isinstance(node, ProductNode) and not node.contracted_axes else None


def enumerate_trees(
    spec: ContractionSpec,
    term: Term,
    output: ContractionOutput,
    sizes: Sizes,
    prune: Callable[[list[Node]], list[Node]] = list,
) -> list[Node]:
    """Return the trees that multiply the factors of `term`, two at a time.

    Args:
        spec: The contraction.
        term: A term of `output`.
        output: An output of `spec`.
        sizes: The size of each axis.
        prune: Selects, among the trees of each subset of the factors, those to extend.
    """

    @functools.cache
    def enumerate_subtrees(factors: Term) -> list[Node]:
        needed_axes = spec.get_term_axes(remove_factors(term, factors), output)
        if len(factors) == 1:
            axes = spec.operand_axes[factors[0]]
            return [OperandNode(factors[0], tuple(axis for axis in axes if axis in needed_axes))]
        trees: list[Node] = []
        for left_count in reversed(range(1, len(factors))):
            for left_factors in itertools.combinations(factors, left_count):
                left_trees = enumerate_subtrees(left_factors)
                right_trees = enumerate_subtrees(remove_factors(factors, left_factors))
                for left, right in itertools.product(left_trees, right_trees):
                    trees.append(_make_product(left, right, needed_axes, sizes))
        return prune(trees)

    return enumerate_subtrees(tuple(sorted(term)))


def _make_product(
    left: Node, right: Node, needed_axes: Collection[str], sizes: Sizes
) -> ProductNode:
    # Shared axes keep their order in the larger operand, which costs more to transpose.
    larger_axes = max(left.axes, right.axes, key=lambda axes: count_elements(axes, sizes))
    shared_axes = [axis for axis in larger_axes if axis in left.axes and axis in right.axes]
    contracted_axes = remove_axes(shared_axes, needed_axes)
    if not contracted_axes and {*left.axes, *right.axes} == set(larger_axes):
        return ProductNode(left, right, batch_axes=larger_axes)
    return ProductNode(
        left,
        right,
        batch_axes=remove_axes(shared_axes, contracted_axes),
        row_axes=remove_axes(left.axes, shared_axes),
        contracted_axes=contracted_axes,
        column_axes=remove_axes(right.axes, shared_axes),
    )


def remove_factors(term: Term, removed: Term) -> Term:
    """Return the factors of `term` that are not in `removed`."""
    return tuple(index for index in term if index not in removed)


@functools.lru_cache(maxsize=4096)
def list_subtrees(tree: Node) -> tuple[Node, ...]:
    """Return the nodes of `tree` in postorder, so each comes after its operands."""
    if isinstance(tree, OperandNode):
        return (tree,)
    return (*list_subtrees(tree.left), *list_subtrees(tree.right), tree)


def get_factors(tree: Node) -> Term:
    """Return the indices of the operands that `tree` multiplies."""
    leaves = [node for node in list_subtrees(tree) if isinstance(node, OperandNode)]
    return tuple(sorted(leaf.operand_index for leaf in leaves))


def list_nodes(path: ContractionPath) -> list[Node]:
    """Return the distinct nodes of `path` in postorder. A set's order would vary between runs."""
    nodes = (node for trees in path for tree in trees for node in list_subtrees(tree))
    return list(dict.fromkeys(nodes))


def has_same_layout(actual_axes: Axes, expected_axes: Axes, sizes: Sizes) -> bool:
    """Return whether transposing from `actual_axes` to `expected_axes` moves no data."""
    if actual_axes == expected_axes:
        return True
    actual_order = [axis for axis in actual_axes if sizes[axis] != 1]
    return actual_order == [axis for axis in expected_axes if axis in actual_order]
