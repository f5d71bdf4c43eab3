"""Large workloads, as functions and abstract arguments, for tests that only compile them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funcnn import bilinear, dot_scores

MIB = 2**20


class MemoryBounds(NamedTuple):
    """Upper bounds on temporary memory, in bytes."""

    forward: float
    step: float


class Workload(NamedTuple):
    forward: Callable
    arguments: tuple
    index_count: int = 0  # rows and columns of all batch elements, plus gathered indices
    projection_bytes: int = 0  # size of the queries that a layer computes

    @property
    def step(self):
        """A function that returns a loss and its gradient for each floating-point argument."""

        def compute_loss(*arguments):
            output = self.forward(*arguments)
            return jnp.sum(output.astype("float32") ** 2)

        return jax.value_and_grad(compute_loss, self.find_float_argnums())

    def find_float_argnums(self):
        return [
            argnum for argnum, argument in enumerate(self.arguments) if argument.dtype != "int32"
        ]

    def compute_memory_bounds(self, fixed_bytes, device_count=1):
        """Return the documented per-device bounds for the forward pass and for `step`."""
        output = jax.eval_shape(self.forward, *self.arguments)
        input_size = sum(self.arguments[argnum].size for argnum in self.find_float_argnums())
        float32_bytes = 4 * (input_size + output.size)
        index_bytes = 32 * self.index_count
        forward_bytes = index_bytes + count_bytes(output) + 2 * self.projection_bytes
        step_bytes = index_bytes + 4 * (float32_bytes + self.projection_bytes)
        return MemoryBounds(
            forward=fixed_bytes + forward_bytes / device_count,
            step=fixed_bytes + step_bytes / device_count,
        )


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure_temporary_bytes(function, arguments):
    """Compile `function` for the CPU, and return the size of its temporary buffers."""
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(function).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def make_abstract_array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_abstract_indices(*shape):
    return jax.ShapeDtypeStruct(shape, "int32")


def attend_with_soft_cap(scores, values, labels):
    capped = scores.map(lambda score: 30 * jnp.tanh(score / 30))
    return capped.attend(values)


def attend_with_relative_bias(scores, values, labels):
    *_, rows, columns, _ = jnp.indices(scores.shape, sparse=True)
    table = values.ravel()[:32]

    def add_bias(score, row, column):
        bucket = jnp.clip(column - row + 16, 0, 31)
        return score + table[bucket]

    return scores.map(add_bias, rows, columns).attend(values)


def attend_within_documents(scores, values, labels):
    columns = jnp.indices(scores.shape[:-1], sparse=True)[-1]
    masked = scores.mask(jnp.equal, labels[..., None], columns // 500)
    return masked.attend(values)


# Each takes the scores, the values and one label per row.
REDUCTIONS = {
    "attend": lambda scores, values, _: scores.attend(values),
    "causal": lambda scores, values, _: scores.mask(causal=True, offset=0).attend(values),
    "window": lambda scores, values, _: scores.mask(causal=True, window=512, offset=0).attend(
        values
    ),
    "documents": attend_within_documents,
    "soft cap": attend_with_soft_cap,
    "relative bias": attend_with_relative_bias,
    "logsumexp": lambda scores, *_: scores.logsumexp(),
    "sum": lambda scores, *_: scores.map(jax.nn.relu).sum(),
    "cross_entropy": lambda scores, _, labels: (scores / 0.07).cross_entropy(labels),
    "binary_cross_entropy": lambda scores, _, labels: (10 * scores - 10).binary_cross_entropy(
        labels
    ),
    "contrastive_loss": lambda scores, *_: (scores / 0.07).contrastive_loss(),
    "top_k": lambda scores, _, labels: scores.mask(exclude=labels[..., None]).top_k(10)[0],
    "rank": lambda scores, _, labels: scores.mask(exclude=labels[..., None] + 1).rank(labels),
    "at": lambda scores, _, labels: scores.at(labels, labels + 1),
    "dense": lambda scores, *_: scores.dense(),
}


def make_top_k_reduction(k):
    return lambda scores, *_: scores.top_k(k)[0]


def make_reduction_workload(reduction, *shape, value_size=1, dtype="float32"):
    """Return a workload that reduces `dot_scores`.

    `reduction` is a key of `REDUCTIONS`, or a function with the signature of its values.
    `shape` is `(*batch_shape, row_count, column_count, feature_count)`.
    """
    *batch_shape, row_count, column_count, feature_count = shape
    reduce_scores = REDUCTIONS.get(reduction, reduction)

    def forward(queries, keys, values, labels):
        return reduce_scores(dot_scores(queries, keys), values, labels)

    arguments = (
        make_abstract_array(*batch_shape, row_count, feature_count, dtype=dtype),
        make_abstract_array(*batch_shape, column_count, feature_count, dtype=dtype),
        make_abstract_array(*batch_shape, column_count, value_size, dtype=dtype),
        make_abstract_indices(*batch_shape, row_count),
    )
    index_count = math.prod(batch_shape) * (row_count + column_count)
    return Workload(forward, arguments, index_count=index_count)


def make_multihead_workload(length):
    def forward(weight, x, values):
        scores = bilinear.scores({"weight": weight}, x, x)
        return scores.mask(causal=True).attend(values)

    arguments = (
        make_abstract_array(8, 64, 64),
        make_abstract_array(length, 64),
        make_abstract_array(length, 8, 64),
    )
    return Workload(
        forward,
        arguments,
        index_count=16 * length,
        projection_bytes=length * 8 * 64 * 4,
    )


def make_span_workload(batch_size):
    def compute_span_loss(score, label, class_index):
        return jax.nn.softplus(score) - score * (label == class_index)

    def forward(weight, x, labels):
        *_, class_indices = jnp.indices((batch_size, 1024, 1024, 16), sparse=True)
        scores = bilinear.scores({"weight": weight}, x, x).mask(window=(0, 1024))
        return scores.map(compute_span_loss, labels, class_indices).sum()

    arguments = (
        make_abstract_array(16, 64, 64),
        make_abstract_array(batch_size, 1024, 64),
        make_abstract_indices(batch_size, 1024, 1024, 1),
    )
    return Workload(forward, arguments, projection_bytes=batch_size * 1024 * 16 * 64 * 4)


def make_edge_workload(edge_count):
    def forward(weight, nodes, rows, columns):
        scores = bilinear.scores({"weight": weight}, nodes, nodes) / 3
        return scores.at(rows, columns)

    weight = make_abstract_array(1, 128, 128)
    nodes = make_abstract_array(200_000, 128)
    indices = make_abstract_indices(edge_count)
    return Workload(
        forward,
        (weight, nodes, indices, indices),
        index_count=edge_count,
        projection_bytes=count_bytes(nodes),
    )


def make_relation_workload(row_count, relation_count=237, feature_count=200, dtype="float32"):
    def forward(weight, x1, x2, output):
        return bilinear.apply({"weight": weight}, x1, x2, output=output)

    weight = make_abstract_array(relation_count, feature_count, feature_count, dtype=dtype)
    x = make_abstract_array(row_count, feature_count, dtype=dtype)
    return Workload(forward, (weight, x, x, make_abstract_indices(row_count)))
