"""Attention with a window, documents, a soft cap, a relative bias or dropout."""

import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from implementations import (
    AnyArray,
    Execution,
    Implementation,
    Implementations,
    SizeScaler,
    TorchTensor,
    make_torch_implementations,
    sample_normal,
)
from score_cases import ScoreFunction, make_funcnn_implementations

SOFT_CAP = 30
BUCKET_COUNT = 32
DROPOUT_RATE = 0.1


def compute_bucket_indices(xp: ModuleType, offsets: AnyArray) -> AnyArray:
    """Return T5's bucket for each key position minus query position. `xp` is `jnp` or `torch`.

    Each direction has one bucket per distance up to 8, and logarithmic buckets up to 128.
    """
    distances = abs(offsets)
    clipped_distances = xp.clip(distances, 8, 127)
    log_indices = xp.floor(8 + 2 * xp.log2(clipped_distances / 8 + 1e-4))
    indices = xp.where(distances < 8, distances, log_indices)
    indices = indices + BUCKET_COUNT // 2 * (offsets > 0)
    return indices.astype("int32") if xp is jnp else indices.int()


def apply_soft_cap(xp: ModuleType, scores: AnyArray) -> AnyArray:
    """Bound the magnitude of `scores` by `SOFT_CAP`. `xp` is `jnp` or `torch`."""
    return SOFT_CAP * xp.tanh(scores / SOFT_CAP)


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    """Self-attention with the mask, score modifier or dropout that `group` names.

    Each implementation takes `(queries, keys, values, *operands)`. The operands are the bias
    table of shape `(head_count, BUCKET_COUNT)`, for "relative bias" only, and then the document
    ID of each position.
    """

    group: str
    head_count: int
    length: int
    feature_count: int
    mask_size: int = 0  # the size of the causal window, or the number of causal documents
    dtype: str = "float32"
    has_step = True

    @property
    def multiply_add_count(self) -> float:
        """The minimum number of multiply-adds in the matmuls of a forward pass."""
        if self.group == "window":
            keys_per_query = self.mask_size
        elif self.group == "documents":
            keys_per_query = self.length / (2 * self.mask_size)
        else:
            keys_per_query = self.length
        return 2 * self.head_count * self.length * keys_per_query * self.feature_count

    def __str__(self) -> str:
        shape = f"{self.head_count} x {self.length} x {self.feature_count}"
        return f"{shape}, {self.mask_size}" if self.mask_size else shape

    def scale_sizes(self, scale: SizeScaler) -> AttentionCase:
        """Return the same workload with each size but `head_count` passed through `scale`."""
        return dataclasses.replace(
            self,
            length=scale(self.length),
            feature_count=scale(self.feature_count),
            mask_size=scale(self.mask_size) if self.mask_size else 0,
        )

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baselines and the implementations of `peers`."""
        document_ids = self._sample_document_ids()
        template = Implementation(
            self._run_funcnn,
            self._sample_differentiable_args(),
            (document_ids,),
        )
        implementations = make_funcnn_implementations(template, self.feature_count, self.dtype)
        implementations["jnp"] = template.with_function(self._run_jnp)
        if self.group not in ("soft cap", "dropout"):
            implementations["jax.nn"] = template.with_function(self._run_jax_nn)
        if "torch" in peers:
            implementations |= make_torch_implementations("torch", self._run_torch, template, peers)
        if "torch.compile" in peers and self.group != "dropout":
            implementations["FlexAttention"] = template._replace(
                function=self._compile_flex_attention(document_ids),
                execution=Execution.TORCH,
                has_step=jax.default_backend() != "cpu",  # it has no backward pass on a CPU
            )
        return implementations

    def _sample_differentiable_args(self) -> tuple[jax.Array, ...]:
        shape = (self.head_count, self.length, self.feature_count)
        queries = sample_normal(shape, self.dtype, stddev=self.feature_count**-0.5)
        keys = sample_normal(shape, self.dtype, seed=1)
        values = sample_normal(shape, self.dtype, seed=2)
        if self.group != "relative bias":
            return queries, keys, values
        bias_table = sample_normal((self.head_count, BUCKET_COUNT), self.dtype)
        return queries, keys, values, bias_table

    def _sample_document_ids(self) -> jax.Array:
        boundary_count = max(self.mask_size - 1, 0)
        boundaries = np.random.default_rng(0).integers(self.length, size=boundary_count)
        return jnp.searchsorted(np.sort(boundaries), np.arange(self.length))

    def _run_funcnn(
        self,
        make_scores: ScoreFunction,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        *operands: jax.Array,
    ) -> jax.Array:
        scores = make_scores(queries, keys)[..., 0]
        if self.group == "dropout":
            return scores.attend(values, dropout_rate=DROPOUT_RATE, key=jax.random.key(0))
        if self.group == "window":
            scores = scores.mask(causal=True, window=self.mask_size)
        elif self.group == "documents":
            batch_shape = [1] * (queries.ndim - 2)
            document_ids = operands[-1].reshape(*batch_shape, -1)
            query_documents = document_ids[..., :, None]
            key_documents = document_ids[..., None, :]
            scores = scores.mask(jnp.equal, query_documents, key_documents, causal=True)
        elif self.group == "soft cap":
            scores = scores.map(lambda score: apply_soft_cap(jnp, score))
        else:
            bias_table = operands[0]

            def add_bias(
                score: jax.Array,
                row: jax.Array,
                column: jax.Array,
                *head: jax.Array,
            ) -> jax.Array:
                return score + bias_table[*head, compute_bucket_indices(jnp, column - row)]

            # Under `jax.vmap` there is no head axis, and `heads` is empty.
            *heads, rows, columns = jnp.indices(scores.shape, sparse=True)
            scores = scores.map(add_bias, rows, columns, *heads)
        return scores.attend(values)

    def _is_unmasked(self, row: AnyArray, column: AnyArray, document_ids: AnyArray) -> AnyArray:
        if self.group == "window":
            is_in_range = row - column <= self.mask_size
        else:
            is_in_range = document_ids[row] == document_ids[column]
        return (column <= row) & is_in_range

    def _make_dense_mask(self, xp: ModuleType, document_ids: AnyArray) -> AnyArray | None:
        """Return the mask of shape `(length, length)`, if this case has one."""
        if not self.mask_size:
            return None
        rows = xp.arange(self.length)[:, None]
        columns = xp.arange(self.length)[None]
        return self._is_unmasked(rows, columns, document_ids)

    def _make_dense_bias(self, xp: ModuleType, bias_table: AnyArray) -> AnyArray | None:
        """Return the bias of shape `(head_count, length, length)`, if this case has one."""
        if self.group != "relative bias":
            return None
        rows = xp.arange(self.length)[:, None]
        columns = xp.arange(self.length)[None]
        return bias_table[:, compute_bucket_indices(xp, columns - rows)]

    def _run_jnp(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        *operands: jax.Array,
    ) -> jax.Array:
        scores = jnp.matmul(queries, keys.mT, preferred_element_type="float32")
        if self.group == "soft cap":
            scores = apply_soft_cap(jnp, scores)
        elif self.group == "relative bias":
            scores = scores + self._make_dense_bias(jnp, operands[0])
        elif self.mask_size:
            scores = jnp.where(self._make_dense_mask(jnp, operands[-1]), scores, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if self.group == "dropout":
            is_kept = jax.random.bernoulli(jax.random.key(0), 1 - DROPOUT_RATE, weights.shape)
            weights = jnp.where(is_kept, weights / (1 - DROPOUT_RATE), 0)
        return weights.astype(self.dtype) @ values

    def _run_jax_nn(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        *operands: jax.Array,
    ) -> jax.Array:
        # `jax.nn` requires the position axis before the head axis.
        output = jax.nn.dot_product_attention(
            queries.swapaxes(0, 1),
            keys.swapaxes(0, 1),
            values.swapaxes(0, 1),
            bias=self._make_dense_bias(jnp, operands[0]),
            mask=self._make_dense_mask(jnp, operands[-1]),
            scale=1,
        )
        return output.swapaxes(0, 1)

    def _run_torch(
        self,
        queries: TorchTensor,
        keys: TorchTensor,
        values: TorchTensor,
        *operands: TorchTensor,
    ) -> TorchTensor:
        import torch

        if self.group == "soft cap":
            return apply_soft_cap(torch, queries @ keys.mT).softmax(-1) @ values
        with torch.device(queries.device):
            mask = self._make_dense_mask(torch, operands[-1])
            bias = self._make_dense_bias(torch, operands[0])
        output = torch.nn.functional.scaled_dot_product_attention(
            queries[None],
            keys[None],
            values[None],
            attn_mask=mask if bias is None else bias[None],
            dropout_p=DROPOUT_RATE if self.group == "dropout" else 0,
            scale=1,
        )
        return output[0]

    def _compile_flex_attention(self, document_ids: jax.Array) -> Callable[..., TorchTensor]:
        """Return compiled FlexAttention. Its block mask is precomputed, and is not timed."""
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch_ids = torch.from_dlpack(document_ids).clone()
        block_mask = None
        if self.mask_size:
            block_mask = create_block_mask(
                lambda batch, head, row, column: self._is_unmasked(row, column, torch_ids),
                B=None,
                H=None,
                Q_LEN=self.length,
                KV_LEN=self.length,
                device=torch_ids.device,
            )

        def attend(
            queries: TorchTensor,
            keys: TorchTensor,
            values: TorchTensor,
            *operands: TorchTensor,
        ) -> TorchTensor:
            score_mods = {
                "soft cap": lambda score, batch, head, row, column: apply_soft_cap(torch, score),
                "relative bias": lambda score, batch, head, row, column: (
                    score + operands[0][head, compute_bucket_indices(torch, column - row)]
                ),
            }
            score_mod = score_mods.get(self.group)
            return flex_attention(queries, keys, values, score_mod, block_mask, scale=1)

        compiled_attend = torch.compile(attend, dynamic=False)

        def attend_unbatched(
            queries: TorchTensor,
            keys: TorchTensor,
            values: TorchTensor,
            *operands: TorchTensor,
        ) -> TorchTensor:
            return compiled_attend(queries[None], keys[None], values[None], *operands)[0]

        return attend_unbatched


TIMING_CASES = [
    AttentionCase("window", 4, 4096, 64, 256),
    AttentionCase("window", 8, 2048, 128, 100),
    AttentionCase("window", 2, 8192, 64, 1024),
    AttentionCase("documents", 4, 4096, 64, 12),
    AttentionCase("documents", 2, 8192, 128, 30),
    AttentionCase("soft cap", 4, 4096, 64),
    AttentionCase("soft cap", 16, 1024, 128),
    AttentionCase("relative bias", 4, 4096, 64),
    AttentionCase("relative bias", 16, 1024, 128),
    AttentionCase("dropout", 4, 2048, 64),
    AttentionCase("dropout", 48, 256, 64),
]

MEMORY_CASES = [
    AttentionCase("window", 4, 8192, 64, 512),
    AttentionCase("relative bias", 8, 4096, 64),
    AttentionCase("dropout", 8, 4096, 64),
]
