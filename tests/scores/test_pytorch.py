"""Values and gradients, compared with PyTorch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, sample_normal

from funcnn import dot_scores

torch = pytest.importorskip("torch")
functional = torch.nn.functional

BATCH_SIZE = 2
LENGTH = 11
GENERATOR = np.random.default_rng(0)
LABELS = GENERATOR.integers(LENGTH, size=(BATCH_SIZE, LENGTH))
WEIGHTS = GENERATOR.random((BATCH_SIZE, LENGTH), "float32")


def assert_matches_torch(reduce_scores, torch_function):
    """Compare `reduce_scores(scores, values)` with `torch_function(queries, keys, values)`."""

    def compute_loss(queries, keys, values):
        scores = dot_scores(queries, keys) / 2
        return jnp.sum(reduce_scores(scores, values) ** 2)

    arrays = [sample_normal((BATCH_SIZE, LENGTH, 4), seed=seed) for seed in range(3)]
    step = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))
    loss, gradients = step(*arrays)

    tensors = [torch.tensor(np.array(array), requires_grad=True) for array in arrays]
    torch_loss = torch_function(*tensors).square().sum()
    torch_gradients = torch.autograd.grad(torch_loss, tensors, materialize_grads=True)
    assert_close(loss, torch_loss.item())
    assert_close(gradients, tuple(gradient.numpy() for gradient in torch_gradients))


def test_masked_attention(force_tiling):
    document_ids = np.sort(LABELS // 4)
    row_ids = document_ids[:, :, None]
    column_ids = document_ids[:, None]
    window_mask = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-3, dtype=bool)
    mask = torch.tensor((row_ids == column_ids) & window_mask)

    def compute_actual(scores, values):
        masked = scores.mask(jnp.equal, row_ids, column_ids, causal=True, window=2)
        return masked.attend(values)

    def compute_expected(queries, keys, values):
        return functional.scaled_dot_product_attention(queries, keys, values, mask)

    assert_matches_torch(compute_actual, compute_expected)


def test_cross_entropy(force_tiling):
    labels = np.where(WEIGHTS < 0.3, -100, LABELS)

    def compute_actual(scores, values):
        return scores.cross_entropy(labels, weights=labels >= 0, label_smoothing=0.2)

    def compute_expected(queries, keys, values):
        logits = keys @ queries.mT / 2
        return functional.cross_entropy(logits, torch.tensor(labels), label_smoothing=0.2)

    assert_matches_torch(compute_actual, compute_expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_binary_cross_entropy(reduction, force_tiling):
    weights = WEIGHTS / WEIGHTS.mean()  # PyTorch's mean divides by the unweighted pair count

    def compute_actual(scores, values):
        return scores.binary_cross_entropy(
            LABELS,
            weights=weights,
            pos_weight=2.5,
            reduction=reduction,
        )

    def compute_expected(queries, keys, values):
        logits = queries @ keys.mT / 2
        targets = functional.one_hot(torch.tensor(LABELS), LENGTH).float()
        return functional.binary_cross_entropy_with_logits(
            logits,
            targets,
            weight=torch.tensor(weights[..., None]),
            pos_weight=torch.tensor(2.5),
            reduction=reduction,
        )

    assert_matches_torch(compute_actual, compute_expected)
