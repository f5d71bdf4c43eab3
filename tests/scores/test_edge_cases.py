"""Fully masked rows, invalid indices, ties, NaN, half precision and invalid arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, sample_normal

from funcnn import bilinear, dot_scores
from funcnn._tiling import target

X1 = sample_normal((3, 4))
X2 = sample_normal((7, 4))
LABELS = np.array([0, 6, 2])


@pytest.mark.parametrize("column_count", [7, 2, 0])
def test_a_fully_masked_row(column_count, any_tiling):
    def compute_reductions(x1, x2):
        scores = dot_scores(x1, x2) + x1[:, :1, None]
        scores = scores.mask(np.zeros((1, 1), bool))
        results = {"attend": scores.attend(x2), "logsumexp": scores.logsumexp()}
        if column_count:
            results["top_k"] = scores.top_k(2)[0]
        return results

    results, pull_back = jax.vjp(compute_reductions, X1, X2[:column_count])
    assert not results["attend"].any()
    assert np.isneginf(results["logsumexp"]).all()
    if column_count:
        assert np.isneginf(results["top_k"]).all()
    for gradient in pull_back(jax.tree.map(jnp.ones_like, results)):
        assert not gradient.any()


def test_attention_is_nan_if_every_dot_product_of_a_row_overflows(any_tiling):
    queries = X1.at[1].set(-1e30)
    keys = 1e30 * (1 + abs(X2))
    expected = jax.nn.softmax(queries @ keys.T) @ X2

    actual = dot_scores(queries, keys)[..., 0].attend(X2)

    assert np.isnan(actual[1]).all()
    assert_close(actual[::2], expected[::2])


def test_logsumexp_is_infinite_if_a_score_is(any_tiling):
    bias = np.zeros((3, 7))
    bias[1, 4] = np.inf
    expected = jax.nn.logsumexp(X1 @ X2.T, 1)

    actual = (dot_scores(X1, X2)[..., 0] + bias).logsumexp()

    assert np.isposinf(actual[1])
    assert_close(actual[::2], expected[::2])


def test_attention_to_a_single_masked_column():
    def attend(x1, x2):
        return dot_scores(x1, x2)[..., 0].mask(np.array([[True], [False], [True]])).attend(x2)

    output, pull_back = jax.vjp(attend, X1, X2[:1])
    assert_close(output, X2[:1] * np.array([[1], [0], [1]]))
    assert_close(pull_back(jnp.ones_like(output)), (0 * X1, np.full((1, 4), 2)))


def test_a_tiled_backward_pass_after_a_forward_pass_in_one_tile(monkeypatch):
    """A batch of cotangents exceeds the budget, so only the backward pass has column tiles."""
    queries, keys = sample_normal((2, 4)), sample_normal((300, 4))
    budget = {"untiled_budget_bytes": 20_000, "tile_budget_bytes": 4000}
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(target, name, getattr(target, name)._replace(**budget))

    def attend_lazy(keys):
        return dot_scores(queries, keys)[..., 0].attend(keys)

    def attend_dense(keys):
        return jax.nn.softmax(queries @ keys.T) @ keys

    compute_jacobian = jax.jit(jax.jacrev(attend_lazy))
    assert "while" not in jax.jit(attend_lazy).lower(keys).as_text()
    assert "while" in compute_jacobian.lower(keys).as_text()
    assert_close(compute_jacobian(keys), jax.jacrev(attend_dense)(keys))


def test_top_k_with_fewer_than_k_unmasked_columns(any_tiling):
    scores = dot_scores(X1, X2).mask(np.arange(7)[None] == 4)
    top_scores, top_columns = scores.top_k(2)
    assert top_columns[..., 0].tolist() == [[4, -1]] * 3
    assert np.isneginf(top_scores[:, 1]).all()


def test_unsigned_and_infinite_biases():
    scores = dot_scores(X1, X2)
    unsigned_bias = np.ones((1, 7, 1), "uint8")
    assert_close((scores - unsigned_bias).dense(), scores.dense() - 1)
    infinite_scores = scores - np.inf
    assert not infinite_scores.attend(X2).any()
    _, top_columns = infinite_scores.top_k(1)
    assert (top_columns == -1).all()


def test_a_label_is_never_masked(any_tiling):
    all_columns = np.tile(np.arange(7), (3, 1))
    scores = dot_scores(X1, X2).mask(exclude=all_columns)
    assert scores.cross_entropy(LABELS, label_smoothing=0.5) == 0
    assert (scores.rank(LABELS) == 1).all()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_of_weight_zero_are_ignored(reduction):
    def compute_loss(x2, x1, labels, weights):
        scores = dot_scores(x1, x2)
        return scores.cross_entropy(labels, weights=weights, reduction=reduction).sum()

    step = jax.value_and_grad(compute_loss)
    labels = np.array([0, -100, 7])
    expected = step(X2, X1[:1], labels[:1], None)
    assert_close(step(X2, X1, labels, labels == 0), expected)
    assert_close(step(X2, X1, labels, np.zeros(3)), (0, 0 * X2))


@pytest.mark.parametrize("invalid_index", [-2, 7, 2**32 + 1])
def test_an_out_of_range_index_returns_nan(invalid_index):
    scores = dot_scores(X1, X2)
    indices = np.array([0, invalid_index, 2])
    params = {"weight": sample_normal((3, 4, 4))}
    selected = bilinear.scores(params, X1, X2, output=indices)
    masked = scores.mask(exclude=indices[:, None])
    for result in (
        scores.cross_entropy(indices, reduction="none"),
        scores.binary_cross_entropy(indices, reduction="none"),
        scores.rank(indices),
        scores.at(indices, LABELS),
        scores.at(np.arange(3), indices),
        masked.logsumexp(),
        masked.map(lambda _: 1.0).sum(-2),
        selected.map(jnp.zeros_like).sum(-2),
    ):
        assert np.isnan(result[:, 0]).tolist() == [False, True, False]
    assert np.isnan(scores.cross_entropy(indices))
    assert np.isnan(scores.binary_cross_entropy(indices))


def test_duplicate_masked_and_missing_positives(any_tiling):
    labels = np.array(
        [
            [2, 2, -1],
            [6, 0, -1],
            [-1, -1, -1],
        ]
    )
    key_mask = np.arange(7) < 5
    scores = dot_scores(X1, X2).mask(key_mask[None])
    targets = np.any(labels[..., None] == np.arange(7), axis=1)
    losses = optax.sigmoid_binary_cross_entropy(X1 @ X2.T, targets)
    expected = losses.sum(1, where=targets | key_mask)
    row_losses = scores.binary_cross_entropy(labels, reduction="none")
    assert_close(row_losses[:, 0], expected)
    assert_close(scores.binary_cross_entropy(labels), expected.sum() / 16)


def test_large_scores_in_the_sigmoid_loss():
    def compute_loss(keys):
        scores = dot_scores(np.ones((1, 1)), keys)
        return scores.binary_cross_entropy(np.array([[0, 1]]))

    keys = jnp.array([1e4, -1e4, 1e4, -1e4, 0])[:, None]
    loss, gradient = jax.value_and_grad(compute_loss)(keys)
    assert_close(loss, (2e4 + np.log(2)) / 5)
    assert_close(gradient, np.array([0, -1, 1, 0, 0.5])[:, None] / 5)
    hessian = jax.hessian(compute_loss)(keys)
    assert_close(hessian.reshape(5, 5), np.diag([0, 0, 0, 0, 0.05]))


def test_identical_keys(any_tiling):
    keys = jnp.tile(X2[:1], (71, 1))
    scores = dot_scores(X1, keys) / 0.07
    ranks = scores.rank(np.array([0, 33, 70]))
    assert (ranks == 36).all()
    _, top_columns = scores.top_k(3)
    assert top_columns[..., 0].tolist() == [[0, 1, 2]] * 3
    assert_close(scores.cross_entropy(LABELS), np.log(71))


def test_a_nan_score(any_tiling):
    keys = jnp.tile(X2, (20, 1)).at[6].set(-np.nan)
    scores = dot_scores(X1, keys)
    assert np.isnan(scores.rank(LABELS)).all()
    assert np.isnan(scores.top_k(1)[0]).all()
    assert np.isnan(scores.cross_entropy(LABELS, reduction="none")).all()
    masked_ranks = scores.mask(np.arange(140)[None] != 6).rank(LABELS)
    assert np.isnan(masked_ranks[:, 0]).tolist() == [False, True, False]
    nan_scores = dot_scores(X1, X2) + np.nan
    assert np.isnan(nan_scores.rank(LABELS)).all()


def test_float16_does_not_overflow():
    x = jnp.full((5, 4), 16, "float16")
    params = {"weight": jnp.eye(4, dtype="float16")[None]}
    for unscaled in (dot_scores(x, x), bilinear.scores(params, x, x)):
        scores = unscaled / 0.01
        assert_close(scores.cross_entropy(np.arange(5)), np.log(5))
        output = scores.attend(x)
        assert output.dtype == "float16"
        assert (output == 16).all()


def test_bfloat16_has_no_false_ties(any_tiling):
    x1 = jnp.ones((1, 2), "bfloat16")
    x2 = jnp.array([[1024, column] for column in range(9)], "bfloat16")
    with jax.numpy_dtype_promotion("strict"):
        top_scores, top_columns = dot_scores(x1, x2).top_k(2)
    assert top_scores.ravel().tolist() == [1032, 1031]
    assert top_columns.ravel().tolist() == [8, 7]


def test_float64_inputs():
    with jax.enable_x64():
        x = sample_normal((5, 3), "float64")
        scores = dot_scores(x, x)
        expected = jax.nn.softmax(x @ x.T) @ x
        assert_close(scores.attend(x)[:, 0], expected, 1e-13)
        top_scores, _ = scores.top_k(1)
        assert top_scores.dtype == scores.rank(np.arange(5)).dtype


def test_int8_does_not_overflow():
    x = np.full((1, 2), 100, "int8")
    assert dot_scores(x, x).dense().item() == 20_000


SCORES = dot_scores(X1, X2)


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (lambda: SCORES.map(3), "f must be a function"),
        (lambda: SCORES.map(lambda score: score + X1[0]), "f must give one scalar.*pass an array"),
        (lambda: SCORES.map(lambda score: (score, score)), "f must give one scalar"),
        (lambda: SCORES.map(lambda score: None), "f must give one scalar"),
        (lambda: SCORES.map(lambda score: score > 0), "f must give a real number.*use mask"),
        (lambda: SCORES.map(lambda score: score * 1j), "f must give a real number"),
        (lambda: SCORES.map(jnp.add, np.ones(7)), r"arrays\[0\] must have shape"),
        (lambda: SCORES.map(jnp.add, [1, 2]), r"arrays\[0\] must be a JAX or NumPy array"),
        (lambda: SCORES.map(jnp.tanh).queries, "after map"),
        (lambda: (SCORES + np.ones((3, 7, 1))).keys, "a bias for each pair"),
        (lambda: SCORES.mask(jnp.add, 1.0, X1[:, :1]), "what where gives must be boolean"),
        (lambda: SCORES.mask(jnp.equal, 1, LABELS), r"arrays\[1\] must have shape"),
        (lambda: SCORES.mask(np.ones((1, 7), bool), True), "where must be a function"),
        (lambda: SCORES.mask(window=-1, offset=0), "window must be"),
        (lambda: SCORES.mask(window=(1, 2, 3), offset=0), "window must be"),
        (lambda: SCORES.mask(window=1.5, offset=0), "window must be an integer"),
        (lambda: SCORES.mask(offset=2), "offset requires causal=True or window"),
        (lambda: SCORES.mask(causal=True, offset=0.5), "offset must"),
        (lambda: SCORES.mask(causal=True, offset=LABELS), "offset must have shape"),
        (lambda: SCORES.sum(0), "axis must be None or -2"),
        (lambda: SCORES.contrastive_loss(), "contrastive_loss needs n == m"),
        (lambda: SCORES.binary_cross_entropy(np.ones((3, 7))), "labels must hold integer indices"),
        (lambda: SCORES.binary_cross_entropy(LABELS[:2]), "labels must have shape"),
        (lambda: SCORES.binary_cross_entropy(LABELS, pos_weight=X1), "pos_weight must have"),
        (lambda: SCORES.mask(np.ones((3, 7))), "where must be boolean"),
        (lambda: SCORES.mask(np.ones(7, bool)), r"where must have shape.*add each missing axis"),
        (lambda: SCORES.mask(np.ones((7, 3), bool)), r"which is \(3, 7\) here"),
        (lambda: SCORES.mask(causal=True), "causal and window need offset"),
        (lambda: SCORES.mask(exclude=LABELS), "exclude must have shape"),
        (lambda: SCORES.top_k(8), "k must be at most the 7 columns"),
        (lambda: SCORES.top_k(0), "k must be at least 1"),
        (lambda: SCORES.rank(LABELS * 1.0), "labels must hold integer indices"),
        (lambda: SCORES.cross_entropy(LABELS[:1]), "labels must have shape"),
        (lambda: SCORES.cross_entropy(LABELS, weights=np.ones((3, 1))), "weights must have shape"),
        (lambda: SCORES.cross_entropy(LABELS, label_smoothing=2), "label_smoothing must be"),
        (lambda: SCORES.cross_entropy(LABELS, reduction=None), "reduction must be"),
        (lambda: SCORES.attend(X1), "values must have shape"),
        (lambda: SCORES.attend(np.ones((7, 2, 4))), "values must have shape"),
        (lambda: SCORES.at(LABELS, LABELS[:2]), "columns must have shape"),
        (lambda: SCORES * np.ones(3), "must be a scalar"),
        (lambda: SCORES + np.ones(7), "added to Scores must have shape"),
        (lambda: SCORES + np.full((1, 7, 1), 1j), "must be real"),
        (lambda: SCORES + SCORES, "got Scores"),
        (lambda: jnp.exp(SCORES), r"dense\(\)"),
        (lambda: jnp.sum(SCORES), r"dense\(\)"),
        (lambda: jax.nn.softmax(SCORES), r"dense\(\)"),
        (lambda: np.asarray(SCORES), r"dense\(\)"),
        (lambda: optax.softmax_cross_entropy_with_integer_labels(SCORES, LABELS), r"dense\(\)"),
        (lambda: dot_scores(X1 * 1j, X2).logsumexp(), "needs real scores"),
        (lambda: dot_scores(X1, X2[:, :3]), "x2 must have 4 features"),
    ],
)
def test_invalid_arguments_raise_a_descriptive_error(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()
