"""The losses over all pairs of two batches of embeddings: CLIP's and SigLIP's."""

import dataclasses

import jax
import jax.numpy as jnp
from implementations import (
    Implementation,
    Implementations,
    SizeScaler,
    TorchTensor,
    make_torch_implementations,
    sample_normal,
)
from score_cases import ScoreFunction, make_funcnn_implementations

LOGIT_SCALE = 10.0
LOGIT_BIAS = -10.0


@dataclasses.dataclass(frozen=True)
class LossCase:
    """A loss over `pair_count` queries and keys, whose positives are on the diagonal."""

    group: str
    pair_count: int
    feature_count: int
    dtype: str = "float32"
    has_step = True

    @property
    def multiply_add_count(self) -> float:
        """The minimum number of multiply-adds in the matmuls of a forward pass."""
        return self.pair_count**2 * self.feature_count

    def __str__(self) -> str:
        return f"{self.pair_count} x {self.feature_count}"

    def scale_sizes(self, scale: SizeScaler) -> LossCase:
        """Return the same workload with each size passed through `scale`."""
        return dataclasses.replace(
            self,
            pair_count=scale(self.pair_count),
            feature_count=scale(self.feature_count),
        )

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baseline and the implementations of `peers`."""
        shape = (1, self.pair_count, self.feature_count)
        stddev = self.feature_count**-0.5
        queries = sample_normal(shape, self.dtype, stddev=stddev, seed=0)
        keys = sample_normal(shape, self.dtype, stddev=stddev, seed=1)
        template = Implementation(self._run_funcnn, (queries, keys))
        implementations = make_funcnn_implementations(template, self.feature_count, self.dtype)
        implementations["jnp"] = template.with_function(self._run_jnp)
        if "torch" in peers:
            implementations |= make_torch_implementations("torch", self._run_torch, template, peers)
        return implementations

    def _run_funcnn(
        self,
        make_scores: ScoreFunction,
        queries: jax.Array,
        keys: jax.Array,
    ) -> jax.Array:
        scores = LOGIT_SCALE * make_scores(queries, keys)
        if self.group == "contrastive loss":
            return scores.contrastive_loss()
        labels = jnp.arange(self.pair_count).reshape(queries.shape[:-1])
        logits = scores + LOGIT_BIAS
        return logits.binary_cross_entropy(labels, reduction="sum") / self.pair_count

    def _run_jnp(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        scores = jnp.matmul(LOGIT_SCALE * queries[0], keys[0].T, preferred_element_type="float32")
        if self.group == "contrastive loss":
            logsumexp_sum = jax.nn.logsumexp(scores, 0) + jax.nn.logsumexp(scores, 1)
            return jnp.mean(logsumexp_sum / 2 - jnp.diagonal(scores))
        signs = 2 * jnp.eye(self.pair_count) - 1
        logits = scores + LOGIT_BIAS
        return -jax.nn.log_sigmoid(signs * logits).sum() / self.pair_count

    def _run_torch(self, queries: TorchTensor, keys: TorchTensor) -> TorchTensor:
        import torch
        from torch.nn import functional

        scores = (LOGIT_SCALE * queries[0] @ keys[0].T).float()
        if self.group == "contrastive loss":
            labels = torch.arange(self.pair_count, device=queries.device)
            row_loss = functional.cross_entropy(scores, labels)
            column_loss = functional.cross_entropy(scores.T, labels)
            return (row_loss + column_loss) / 2
        targets = torch.eye(self.pair_count, device=queries.device)
        logits = scores + LOGIT_BIAS
        return functional.binary_cross_entropy_with_logits(logits, targets) * self.pair_count


TIMING_CASES = [
    LossCase("contrastive loss", 2048, 512),
    LossCase("contrastive loss", 8192, 128),
    LossCase("contrastive loss", 8192, 512),
    LossCase("sigmoid loss", 2048, 512),
    LossCase("sigmoid loss", 8192, 128),
]

MEMORY_CASES = [LossCase("sigmoid loss", 16_384, 256)]
