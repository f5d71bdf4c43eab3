"""Windows, offsets and mask functions, and the skipping of fully masked tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, sample_normal

from funcnn import dot_scores
from funcnn._scores.axis_names import ROW
from funcnn._scores.primitive import reduce_tiles
from funcnn._tiling import OutputSpec

QUERIES = sample_normal((3, 9, 4))
KEYS = sample_normal((3, 9, 4), seed=1)
DOCUMENT_IDS = np.array(
    [
        [0] * 9,
        [0] * 4 + [1] * 5,
        range(9),
    ]
)

REDUCTIONS = {
    "sum": lambda scores: scores.sum(),
    "row sums": lambda scores: scores.sum(-2),
    "attend": lambda scores: scores.attend(KEYS),
    "sigmoid loss": lambda scores: scores.binary_cross_entropy(np.full((3, 9), -1)),
    "contrastive loss": lambda scores: scores.contrastive_loss(),
}


@pytest.mark.parametrize("window", [0, 2, (3, 1), (20, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_window_matches_dot_product_attention(window, causal):
    expected = jax.nn.dot_product_attention(
        query=QUERIES[:, :, None],
        key=KEYS[:, :, None],
        value=KEYS[:, :, None],
        is_causal=causal,
        local_window_size=window,
    )
    scores = dot_scores(QUERIES, KEYS) / 2
    actual = scores.mask(causal=causal, window=window).attend(KEYS)
    assert_close(actual, expected)


def test_decoding_with_an_offset_per_batch_element(any_tiling):
    offsets = np.array([0, 7, 3])
    batch_indices = np.arange(3)[:, None]
    query_positions = offsets[:, None] + np.arange(2)
    is_unwritten = np.arange(9) > query_positions[:, -1:]
    cache = jnp.where(is_unwritten[..., None], np.nan, KEYS)

    @jax.jit
    def decode_tokens(offset):
        scores = dot_scores(QUERIES[batch_indices, query_positions], cache)
        return scores.mask(causal=True, offset=offset).attend(cache)

    full_output = dot_scores(QUERIES, KEYS).mask(causal=True).attend(KEYS)
    assert_close(decode_tokens(offsets), full_output[batch_indices, query_positions])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_fully_masked_scores(name, any_tiling):
    def compute_loss(queries):
        scores = dot_scores(queries, KEYS)
        scores = scores.mask(lambda document_id: document_id > 9, DOCUMENT_IDS[:, None])
        return REDUCTIONS[name](scores).sum()

    actual = jax.value_and_grad(compute_loss)(QUERIES)
    assert_close(actual, (0, 0 * QUERIES), 1e-3)


def test_a_mask_per_batch_element_with_and_without_vmap(any_tiling):
    def compute_row_sums(queries, keys, document_ids):
        row_ids = document_ids[..., :, None]
        column_ids = document_ids[..., None, :]
        scores = dot_scores(queries, keys).mask(jnp.equal, row_ids, column_ids)
        return scores.sum(-2)[..., 0]

    mask = DOCUMENT_IDS[:, :, None] == DOCUMENT_IDS[:, None]
    expected = (QUERIES @ KEYS.mT).sum(-1, where=mask)
    assert_close(compute_row_sums(QUERIES, KEYS, DOCUMENT_IDS), expected)
    assert_close(jax.vmap(compute_row_sums)(QUERIES, KEYS, DOCUMENT_IDS), expected)
    map_over_masks = jax.vmap(compute_row_sums, (None, None, 0))
    row_sums = map_over_masks(QUERIES[1], KEYS[1], DOCUMENT_IDS)
    assert_close(row_sums[1], expected[1])


def test_an_offset_does_not_overflow():
    offset = jnp.uint32(2**31)
    scores = dot_scores(QUERIES, KEYS).mask(causal=True, offset=offset)
    assert_close(scores.sum(), (QUERIES @ KEYS.mT).sum())


def count_visited_pairs(scores):
    """Count the pairs in the tiles that a reduction visits."""
    expression = scores._expression

    def count_tile_pairs(tile, expression):
        return {"pairs": jnp.float32(tile.evaluate().size)}

    outputs = {"pairs": OutputSpec((), expression.score_dtype)}
    results = reduce_tiles(
        count_tile_pairs,
        expression.masks,
        (expression,),
        outputs,
        expression.get_tile_requirements(temporaries_per_score=3),
    )
    return results["pairs"]


def make_zero_scores(row_count, column_count):
    queries = jnp.zeros((row_count, 8))
    keys = jnp.zeros((column_count, 8))
    return dot_scores(queries, keys)


@pytest.mark.parametrize("mask_name", ["window", "function", "array", "padding"])
def test_fully_masked_tiles_are_skipped(mask_name):
    length = 16_384
    rows, columns = np.indices((length, length), sparse=True)
    mask_functions = {
        "window": lambda scores: scores.mask(window=100),
        "function": lambda scores: scores.mask(jnp.equal, rows // 300, columns // 300),
        "array": lambda scores: scores.mask(rows < 500),
        "padding": lambda scores: scores.mask(columns > 16_000),
    }
    scores = mask_functions[mask_name](make_zero_scores(length, length))
    assert count_visited_pairs(scores) < length**2 / 5


def test_the_cost_of_a_window_is_linear_in_the_length():
    def count_pairs(length):
        scores = make_zero_scores(length, length)
        return count_visited_pairs(scores.mask(causal=True, window=256))

    assert 9 < count_pairs(200_000) / count_pairs(20_000) < 11


def test_the_cost_of_decoding_is_linear_in_the_offset():
    scores = make_zero_scores(1, 1_000_000)

    def count_pairs(offset):
        return count_visited_pairs(scores.mask(causal=True, offset=offset))

    assert 7 < count_pairs(500_000) / count_pairs(50_000) < 11


def test_a_reduction_that_is_not_a_sum_has_no_derivative():
    def find_tile_minimum(tile_mask, expression):
        return {"minimum": expression.compute_scores(tile_mask).min(1)}

    def compute_loss(queries):
        expression = dot_scores(queries, KEYS)._expression
        output = OutputSpec(
            (ROW,), expression.score_dtype, init_value=np.inf, combine_fn=jnp.minimum
        )
        requirements = expression.get_tile_requirements(temporaries_per_score=1)
        outputs = {"minimum": output}
        results = reduce_tiles(find_tile_minimum, (), (expression,), outputs, requirements)
        return results["minimum"].sum()

    assert_close(compute_loss(QUERIES), (QUERIES @ KEYS.mT).min(-1).sum())
    with pytest.raises(NotImplementedError, match="only a sum over tiles is differentiable"):
        jax.grad(compute_loss)(QUERIES)
