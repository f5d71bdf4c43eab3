"""The reductions of `Scores`, against JAX, PyTorch and FAISS."""

import dataclasses
import functools
from collections.abc import Callable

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

from funcnn import Scores, dot_scores, nn

type ScoreFunction = Callable[[jax.Array, jax.Array], Scores]


def make_funcnn_implementations(
    template: Implementation,
    feature_count: int,
    dtype: str,
) -> Implementations:
    """Return the "pure", "vmap" and "class" implementations of a reduction.

    `template.function` takes a `ScoreFunction`, followed by the arguments of `template`.
    """
    run_pure = functools.partial(template.function, dot_scores)

    def run_with_vmap(*arguments: jax.Array) -> jax.Array:
        in_axes = [0 if argument.ndim > 1 else None for argument in arguments]
        outputs = jax.vmap(run_pure, in_axes)(*arguments)
        is_loss = outputs.ndim == 1
        return outputs.mean() if is_loss else outputs

    # An identity weight gives the same scores as `dot_scores`, at negligible extra cost.
    layer = nn.GroupedBilinear(
        feature_count,
        feature_count,
        1,
        bias=False,
        groups=feature_count,
        weight_init=jax.nn.initializers.ones,
    )
    run_with_class = functools.partial(template.function, layer.to(dtype).scores)
    return {
        "pure": template.with_function(run_pure),
        "vmap": template.with_function(run_with_vmap),
        "class": template.with_function(run_with_class),
    }


@dataclasses.dataclass(frozen=True)
class ScoreCase:
    """One reduction of scores of shape `(batch_size, query_count, key_count)`.

    Each implementation takes `(queries, keys, *operands)`. The operands are the values for
    attention, the labels for cross-entropy, or the row and column indices for `at`. A padding
    mask of shape `(batch_size, 1, key_count)` comes last.
    """

    group: str
    batch_size: int
    query_count: int
    key_count: int
    feature_count: int
    mask: str = ""  # "causal" or "padding"
    k: int = 0  # the argument of `top_k`, or the number of pairs that `at` gathers
    dtype: str = "float32"

    @property
    def reduction(self) -> str:
        """One of "attention", "cross-entropy", "top_k" and "at"."""
        return self.group.split()[0]

    @property
    def is_causal(self) -> bool:
        """Whether the scores have a causal mask."""
        return self.mask == "causal"

    @property
    def has_step(self) -> bool:
        """Whether the gradients are measured too."""
        return self.reduction != "top_k"

    @property
    def multiply_add_count(self) -> float:
        """The minimum number of multiply-adds in the matmuls of a forward pass."""
        pair_count = self.k if self.reduction == "at" else self.query_count * self.key_count
        if self.is_causal:
            pair_count /= 2
        matmul_count = 2 if self.reduction == "attention" else 1
        return self.batch_size * pair_count * self.feature_count * matmul_count

    def __str__(self) -> str:
        sizes = [self.query_count, self.key_count, self.feature_count]
        if self.batch_size != 1:
            sizes.insert(0, self.batch_size)
        fields = [" x ".join(map(str, sizes))]
        if self.mask:
            fields.append(self.mask)
        if self.k:
            fields.append(f"k={self.k}")
        if self.dtype != "float32":
            fields.append(self.dtype)
        return " ".join(fields)

    def scale_sizes(self, scale: SizeScaler) -> ScoreCase:
        """Return the same workload with other sizes. Square scores remain square."""
        is_square = self.key_count == self.query_count
        query_count = scale(self.query_count)
        return dataclasses.replace(
            self,
            query_count=query_count,
            key_count=query_count if is_square else scale(self.key_count),
            feature_count=scale(self.feature_count),
        )

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baselines and the implementations of `peers`."""
        template = Implementation(
            self._run_funcnn,
            self._sample_differentiable_args(),
            self._sample_constant_args(),
        )
        implementations = make_funcnn_implementations(template, self.feature_count, self.dtype)
        implementations["jnp"] = template.with_function(self._run_jnp)
        if self.reduction == "attention":
            implementations["jax.nn"] = template.with_function(self._run_jax_nn)
            if jax.default_backend() == "gpu" and self.dtype != "float32":
                run_cudnn = functools.partial(self._run_jax_nn, implementation="cudnn")
                implementations["cuDNN"] = template.with_function(run_cudnn)
        if self.reduction == "top_k" and self.dtype == "float32" and "faiss" in peers:
            implementations["FAISS"] = template.with_function(self._run_faiss, Execution.NUMPY)
        if "torch" in peers:
            implementations |= make_torch_implementations("torch", self._run_torch, template, peers)
            if self.reduction == "cross-entropy" and not self.mask:
                implementations["linear_cross_entropy"] = template.with_function(
                    _run_linear_cross_entropy, Execution.TORCH
                )
        return implementations

    def _sample_differentiable_args(self) -> tuple[jax.Array, ...]:
        query_shape = (self.batch_size, self.query_count, self.feature_count)
        key_shape = (self.batch_size, self.key_count, self.feature_count)
        queries = sample_normal(query_shape, self.dtype, stddev=self.feature_count**-0.5)
        keys = sample_normal(key_shape, self.dtype, seed=1)
        if self.reduction != "attention":
            return queries, keys
        values = sample_normal(key_shape, self.dtype, seed=2)
        return queries, keys, values

    def _sample_constant_args(self) -> tuple[jax.Array, ...]:
        generator = np.random.default_rng(0)
        min_length = self.key_count // 2  # keys below this index are never padding
        arrays = []
        if self.reduction == "cross-entropy":
            labels = generator.integers(min_length, size=(self.batch_size, self.query_count))
            arrays.append(labels)
        if self.reduction == "at":
            for axis_size in (self.query_count, self.key_count):
                arrays.append(generator.integers(axis_size, size=(self.batch_size, self.k)))
        if self.mask == "padding":
            lengths = generator.integers(min_length, self.key_count, size=(self.batch_size, 1, 1))
            arrays.append(np.arange(self.key_count) < lengths)
        return tuple(map(jnp.asarray, arrays))

    def _get_padding_mask(self, operands: tuple[AnyArray, ...]) -> AnyArray | None:
        return operands[-1] if self.mask == "padding" else None

    def _run_funcnn(
        self,
        make_scores: ScoreFunction,
        queries: jax.Array,
        keys: jax.Array,
        *operands: jax.Array,
    ) -> jax.Array:
        scores = make_scores(queries, keys)[..., 0]
        if self.reduction == "at":
            return scores.at(*operands)
        scores = scores.mask(self._get_padding_mask(operands), causal=self.is_causal)
        if self.reduction == "top_k":
            top_scores, _ = scores.top_k(self.k)
            return top_scores
        if self.reduction == "attention":
            values = operands[0]
            return scores.attend(values)
        labels = operands[0]
        return scores.cross_entropy(labels)

    def _run_jnp(self, queries: jax.Array, keys: jax.Array, *operands: jax.Array) -> jax.Array:
        if self.reduction == "at":
            return _score_indexed_pairs(queries, keys, *operands)
        scores = jnp.matmul(queries, keys.mT, preferred_element_type="float32")
        if self.is_causal:
            scores = jnp.where(jnp.tri(self.query_count, dtype=bool), scores, -jnp.inf)
        elif self.mask:
            scores = jnp.where(self._get_padding_mask(operands), scores, -jnp.inf)
        if self.reduction == "top_k":
            top_scores, _ = jax.lax.top_k(scores, self.k)
            return top_scores
        if self.reduction == "attention":
            values = operands[0]
            return jax.nn.softmax(scores).astype(self.dtype) @ values
        labels = operands[0]
        label_scores = jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]
        return jnp.mean(jax.nn.logsumexp(scores, -1) - label_scores)

    def _run_jax_nn(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        padding_mask: jax.Array | None = None,
        implementation: str | None = None,
    ) -> jax.Array:
        # `jax.nn` requires a head axis.
        output = jax.nn.dot_product_attention(
            queries[:, :, None],
            keys[:, :, None],
            values[:, :, None],
            mask=None if padding_mask is None else padding_mask[:, None],
            scale=1,
            is_causal=self.is_causal,
            implementation=implementation,
        )
        return output[:, :, 0]

    def _run_faiss(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        import faiss

        top_scores, _ = faiss.knn(queries[0], keys[0], self.k, faiss.METRIC_INNER_PRODUCT)
        return top_scores[None]

    def _run_torch(
        self,
        queries: TorchTensor,
        keys: TorchTensor,
        *operands: TorchTensor,
    ) -> TorchTensor:
        from torch.nn import functional

        if self.reduction == "at":
            return _score_indexed_pairs(queries, keys, *operands)
        if self.reduction == "attention":
            # The fused kernel requires a head axis.
            arguments = [array[:, None] for array in (queries, keys, *operands)]
            output = functional.scaled_dot_product_attention(
                *arguments, is_causal=self.is_causal, scale=1
            )
            return output[:, 0]
        scores = queries @ keys.mT
        if self.reduction == "top_k":
            return scores.topk(self.k).values
        if self.mask:
            scores = scores.masked_fill(~self._get_padding_mask(operands), -np.inf)
        labels = operands[0]
        return functional.cross_entropy(scores[0].float(), labels[0])


def _score_indexed_pairs(
    queries: AnyArray,
    keys: AnyArray,
    row_indices: AnyArray,
    column_indices: AnyArray,
) -> AnyArray:
    return (queries[0, row_indices] * keys[0, column_indices]).sum(-1)


def _run_linear_cross_entropy(
    queries: TorchTensor,
    keys: TorchTensor,
    labels: TorchTensor,
) -> TorchTensor:
    """Run PyTorch's chunked cross-entropy."""
    import torch

    options = torch.nn.LinearCrossEntropyOptions()
    return torch.nn.functional.linear_cross_entropy(queries[0], keys[0], labels[0], options=options)


TIMING_CASES = [
    ScoreCase("cross-entropy", 1, 8192, 8192, 64),
    ScoreCase("cross-entropy", 1, 8192, 8192, 256),
    ScoreCase("cross-entropy", 1, 1024, 16384, 200),
    ScoreCase("cross-entropy", 1, 2048, 65536, 128),
    ScoreCase("cross-entropy (other)", 1, 32, 64, 64),
    ScoreCase("cross-entropy (other)", 1, 256, 256, 128),
    ScoreCase("cross-entropy (other)", 1, 4096, 4096, 64, "padding"),
    ScoreCase("cross-entropy (other)", 1, 4096, 4096, 128, dtype="bfloat16"),
    ScoreCase("attention", 4, 4096, 4096, 64),
    ScoreCase("attention", 4, 4096, 4096, 64, "causal"),
    ScoreCase("attention", 16, 1024, 1024, 128),
    ScoreCase("attention (other)", 32, 64, 64, 64),
    ScoreCase("attention (other)", 64, 128, 128, 64, "causal"),
    ScoreCase("attention (other)", 16, 512, 512, 64, "padding"),
    ScoreCase("attention (other)", 4, 2048, 2048, 64, dtype="bfloat16"),
    ScoreCase("top_k", 1, 1024, 131072, 128, k=10),
    ScoreCase("top_k", 1, 256, 524288, 64, k=10),
    ScoreCase("top_k", 1, 1024, 65536, 384, k=100),
    ScoreCase("top_k (other)", 1, 32, 64, 64, k=10),
    ScoreCase("top_k (other)", 1, 512, 65536, 128, k=10, dtype="bfloat16"),
    ScoreCase("at", 1, 200_000, 200_000, 128, k=500_000),
]

MEMORY_CASES = [
    ScoreCase("attention", 4, 8192, 8192, 64, "causal"),
    ScoreCase("cross-entropy", 1, 16_384, 16_384, 256),
    ScoreCase("top_k", 1, 1000, 250_000, 128, k=10),
    ScoreCase("at", 1, 200_000, 200_000, 128, k=2_000_000),
]
