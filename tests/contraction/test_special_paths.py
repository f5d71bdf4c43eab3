"""Each XLA workaround and each special path has its intended effect on the case that motivates it.

A test that disables a path also verifies that its workload lacks the property without the path.
"""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from workloads import (
    MIB,
    Workload,
    make_abstract_array,
    make_reduction_workload,
    make_top_k_reduction,
    measure_temporary_bytes,
)

import funcnn
from funcnn._contraction import hoisting, plan, planner
from funcnn._scores import jaxpr_interpreter
from funcnn._tiling import workarounds

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these paths are CPU-only")


def make_einsum_workload(subscripts, **sizes):
    def forward(*operands):
        return funcnn.einsum(subscripts, *operands)

    input_subscripts, _ = subscripts.split("->")
    arguments = [
        make_abstract_array(*(sizes[axis] for axis in axes)) for axes in input_subscripts.split(",")
    ]
    return Workload(forward, arguments)


BILINEAR = make_einsum_workload("bi,oij,bj->bo", b=2048, i=100, j=100, o=50)
PAIRWISE = make_einsum_workload("bni,ij,bmj->bnm", b=32, n=50, m=50, i=500, j=500)
TUCKER = make_einsum_workload("bi,br,rij,ej->be", b=2048, i=200, j=200, r=100, e=4096)
POOLING = make_einsum_workload("bnk,bnmg,bmk->bgk", b=64, n=100, m=14, g=8, k=1024)
CROSS_ATTENTION = make_reduction_workload("attend", 100_000, 77, 64, value_size=64)


def clear_caches():
    jax.clear_caches()
    planner.find_fastest_paths.cache_clear()


@pytest.fixture
def disable_path(monkeypatch):
    """Return a function that replaces a library attribute, and invalidates cached programs."""

    def replace_attribute(module, name, replacement):
        monkeypatch.setattr(module, name, replacement)
        clear_caches()

    clear_caches()
    yield replace_attribute
    clear_caches()


def lower_forward(workload):
    return jax.jit(workload.forward).lower(*workload.arguments).as_text()


def lower_step(workload):
    return jax.jit(workload.step).lower(*workload.arguments).as_text()


def find_matmul_shapes(workload):
    """Return the result shape of each matmul in the compiled step, such as "2048,200"."""
    compiled = jax.jit(workload.step).lower(*workload.arguments).compile()
    return re.findall(r"\[([\d,]*)\]\S* dot\(", compiled.as_text())


def test_copied_matmul_operands_are_materialized_in_row_major_layout(disable_path):
    """Each of the two copied operands has one barrier and one layout constraint."""
    text = lower_step(BILINEAR)
    assert text.count("optimization_barrier") == 2
    assert text.count("LayoutConstraint") == 2
    disable_path(workarounds, "prevent_fusion", lambda array, _: array)
    assert "optimization_barrier" not in lower_step(BILINEAR)


def test_a_short_broadcast_inner_product_is_unrolled(disable_path):
    def reduce_product(left, right, axes, _):
        return (left * right).sum(axes)

    assert lower_step(POOLING).count("stablehlo.reduce") == 1  # the sum in the loss
    disable_path(workarounds, "unroll_inner_product", reduce_product)
    assert lower_step(POOLING).count("stablehlo.reduce") > 1


def test_a_layout_constraint_avoids_a_copy_of_the_attention_output(disable_path):
    workload = CROSS_ATTENTION
    assert measure_temporary_bytes(workload.step, workload.arguments) <= 64 * MIB
    disable_path(workarounds, "MIN_LAYOUT_CONSTRAINT_ELEMENT_COUNT", 2**62)
    assert measure_temporary_bytes(workload.step, workload.arguments) > 64 * MIB


def test_a_small_subexpression_is_hoisted_out_of_the_loop(disable_path):
    """The `(b, j)` subexpression is complete before one untiled matmul computes the output."""
    assert "2048,4096" in find_matmul_shapes(TUCKER)
    disable_path(hoisting, "hoist_subexpression", lambda _: None)
    assert "2048,4096" not in find_matmul_shapes(TUCKER)


def test_loop_fission_leaves_an_independent_gradient_untiled(disable_path):
    """The `(e, j)` gradient shares no intermediate with the other gradients."""
    assert "4096,200" in find_matmul_shapes(TUCKER)
    disable_path(planner, "MAX_LOOP_FISSION_TIME_RATIO", 0)
    assert "4096,200" not in find_matmul_shapes(TUCKER)


def count_candidate_pairings(workload):
    """Count the candidate paths of the backward pass that differ in more than axis order."""
    with mock.patch.object(planner, "find_fastest_paths", wraps=planner.find_fastest_paths) as spy:
        lower_step(workload)
    pairings = set()
    for path in planner.find_fastest_paths(*spy.call_args.args):
        axis_sets = {frozenset(node.axes) for node in plan.list_nodes(path)}
        pairings.add(frozenset(axis_sets))
    return len(pairings)


def test_the_beam_search_retains_distinct_pairings(disable_path):
    assert count_candidate_pairings(BILINEAR) >= 7
    disable_path(planner, "_deduplicate_pairings", lambda candidates, _: candidates)
    assert count_candidate_pairings(BILINEAR) < 7


def test_the_backward_pass_reuses_an_untiled_forward_intermediate(disable_path):
    """Each of the two forward matmuls has two gradients, and nothing is recomputed."""
    assert len(find_matmul_shapes(PAIRWISE)) == 6
    disable_path(planner, "_mark_primal_nodes", lambda context, _: context)
    assert len(find_matmul_shapes(PAIRWISE)) > 6


@pytest.mark.parametrize(
    "name, matmul_count",
    [
        ("cross_entropy", 3),
        ("binary_cross_entropy", 3),
        ("sum", 3),
        ("contrastive_loss", 4),
    ],
)
def test_matmul_count_of_a_scalar_loss(name, matmul_count):
    workload = make_reduction_workload(name, 8192, 8192, 64)
    assert len(find_matmul_shapes(workload)) == matmul_count


@pytest.mark.parametrize("name, has_branch", [("attend", False), ("causal", True)])
def test_a_fully_unmasked_tile_skips_the_mask(name, has_branch):
    workload = make_reduction_workload(name, 4096, 4096, 8)
    assert ("stablehlo.case" in lower_forward(workload)) == has_branch


@pytest.mark.parametrize("name, has_barrier", [("soft cap", False), ("relative bias", True)])
def test_gather_indices_are_materialized(name, has_barrier):
    workload = make_reduction_workload(name, 4096, 4096, 8)
    barriers = re.findall(r"optimization_barrier .*xi32>", lower_forward(workload))
    assert bool(barriers) == has_barrier


def test_heads_share_the_tiles_of_a_relative_bias():
    workload = make_reduction_workload("relative bias", 8, 4096, 4096, 64)
    assert "8x256x256xf32" in lower_forward(workload)


def test_heads_share_the_gather_of_a_relative_bias(disable_path):
    def attend(x, table):
        def add_bias(score, head, row, column):
            return score + table[head, (column - row) % 32]

        scores = funcnn.dot_scores(x, x)[..., 0]
        return scores.map(add_bias, *jnp.indices(scores.shape, sparse=True)).attend(x)

    workload = Workload(attend, [make_abstract_array(8, 4096, 64), make_abstract_array(8, 32)])
    slice_of_all_heads = "slice_sizes = array<i64: 8, 1, 1>"
    assert slice_of_all_heads in lower_forward(workload)
    disable_path(jaxpr_interpreter, "MAX_SLICED_TABLE_SIZE", 0)
    assert slice_of_all_heads not in lower_forward(workload)


@pytest.mark.parametrize("k, column_count", [(100_000, 1_000_000), (10, 64)])
def test_a_large_k_is_selected_from_entire_rows(k, column_count):
    """No carry is appended to the rows."""
    workload = make_reduction_workload(make_top_k_reduction(k), 4, column_count, 32)
    operand_widths = re.findall(r"top_k\(.*: tensor<\w*?(\d+)xf32> ->", lower_forward(workload))
    assert operand_widths == [str(column_count)]


def test_unmasked_attention_in_one_tile_is_one_library_call():
    workload = make_reduction_workload("attend", 32, 64, 64, 64, value_size=64)
    compiled = jax.jit(workload.forward).lower(*workload.arguments).compile()
    assert compiled.as_text().count("__ynn_fusion") == 1


@pytest.mark.parametrize("name", ["attend", "logsumexp", "contrastive_loss"])
def test_the_value_of_a_surrogate_is_not_lowered(name):
    """A step has the loops of the forward pass, and as many for the backward pass."""
    workload = make_reduction_workload(name, 16_384, 16_384, 8)
    forward_loop_count = lower_forward(workload).count("stablehlo.while")
    assert forward_loop_count > 0
    assert lower_step(workload).count("stablehlo.while") == 2 * forward_loop_count
