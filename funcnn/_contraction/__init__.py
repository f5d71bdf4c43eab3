"""The operation under every two-input layer and `einsum`: a sum of products over named axes.

Each file imports only those listed below it:

    api.py        `contract`, the entry point that the layers call
    precision.py  the `precision` argument
    indexed.py    contractions in which an array of indices selects along an axis
    groups.py     grouping the rows that select the same matrix
    dispatch.py   choosing between the fused GPU kernels and XLA
    fused.py      calling those kernels
    trilinear.py  recognizing the terms that they compute
    execute.py    planning a contraction for XLA, and looping over the plan's tiles
    evaluator.py  computing one tile of a plan
    hoisting.py   computing a small subexpression before the loop
    planner.py    searching for the order of the products and the tile sizes
    cost.py       estimating a plan's time and memory
    dot_spec.py   how one product of two operands is computed
    plan.py       what a plan is
    spec.py       what is to be computed, and its derivatives
"""

from funcnn._contraction.api import contract
from funcnn._contraction.precision import (
    get_intermediate_dtype,
    make_hashable_precision,
    resolve_precision,
)
