"""Each operation of `Scores` on a dense `(*, n, m, out)` array, in float64 NumPy.

`mask` has shape `(*, n, m)`, and is `False` for a masked pair.
"""

from typing import NamedTuple

import numpy as np


class SigmoidLosses(NamedTuple):
    row_sums: np.ndarray
    pair_counts: np.ndarray


def apply_mask(scores, mask):
    return np.where(mask[..., None], scores, -np.inf)


def gather_labels(scores, labels):
    gathered = np.take_along_axis(scores, labels[..., None, None], axis=-2)
    return gathered[..., 0, :]


def unmask_labels(mask, labels):
    columns = np.arange(mask.shape[-1])
    return mask | (columns == labels[..., None])


def compute_logsumexp(scores, mask):
    return np.logaddexp.reduce(apply_mask(scores, mask), axis=-2)


def compute_attention(scores, mask, values):
    log_denominator = np.nan_to_num(compute_logsumexp(scores, mask), neginf=0)
    weights = np.exp(apply_mask(scores, mask) - log_denominator[..., None, :])
    return np.einsum("...nmo,...mov->...nov", weights, values)


def compute_cross_entropy(scores, mask, labels, label_smoothing=0.0):
    mask = unmask_labels(mask, labels)
    negative_log_probs = compute_logsumexp(scores, mask)[..., None, :] - scores
    label_loss = gather_labels(negative_log_probs, labels)
    uniform_loss = np.mean(negative_log_probs, axis=-2, where=mask[..., None])
    return (1 - label_smoothing) * label_loss + label_smoothing * uniform_loss


def compute_top_k(scores, mask, k):
    scores = apply_mask(scores, mask)
    sorted_columns = np.argsort(-scores, axis=-2, stable=True)
    top_columns = sorted_columns[..., :k, :]
    top_scores = np.take_along_axis(scores, top_columns, axis=-2)
    return top_scores, np.where(top_scores == -np.inf, -1, top_columns)


def compute_rank(scores, mask, labels):
    label_scores = gather_labels(scores, labels)[..., None, :]
    scores = apply_mask(scores, unmask_labels(mask, labels))
    higher_count = np.sum(scores > label_scores, axis=-2)
    tie_count = np.sum(scores == label_scores, axis=-2)
    return higher_count + (tie_count + 1) / 2


def compute_sigmoid_losses(scores, mask, labels, pos_weight=1.0):
    columns = np.arange(scores.shape[-2])
    is_positive = np.any(labels[..., None] == columns, axis=-2)
    positive_losses = pos_weight * np.logaddexp(0, -scores)
    negative_losses = np.logaddexp(0, scores)
    losses = np.where(is_positive[..., None], positive_losses, negative_losses)
    is_included = (mask | is_positive)[..., None]
    return SigmoidLosses(
        row_sums=losses.sum(axis=-2, where=is_included),
        pair_counts=np.broadcast_to(is_included, losses.shape).sum(axis=-2),
    )


def compute_contrastive_loss(scores, mask):
    labels = np.broadcast_to(np.arange(scores.shape[-2]), scores.shape[:-2])
    row_losses = compute_cross_entropy(scores, mask, labels)
    column_losses = compute_cross_entropy(scores.swapaxes(-2, -3), mask.mT, labels)
    return (row_losses.mean() + column_losses.mean()) / 2
