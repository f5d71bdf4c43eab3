"""Vectors for a search index, whose dot products rank the columns as the scores do."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from funcnn import _validation
from funcnn._scores.axis_names import (
    COLUMN,
    FEATURE,
    OUT,
    PAIR_AXES,
    ROW,
    BatchedArray,
    get_leading_axes,
)
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.score_mods import FunctionMod


def get_query_key_vectors(expression: ScoreExpression) -> tuple[Array, Array]:
    """Return queries, `(*, n, out, d)`, and keys. A bias for each column becomes more features."""
    *batch_shape, row_count, _, out_size = expression.shape
    dtype = expression.score_dtype
    axes = (*get_leading_axes(expression.keys), ROW, COLUMN, OUT, FEATURE)

    def align_array(array: BatchedArray) -> Array:
        return array.name_all_axes().align_axes(axes).astype(dtype)

    queries = align_array(expression.queries)
    keys = align_array(expression.keys)
    column_bias: Any = None
    for mod in expression.score_mods:
        if isinstance(mod, FunctionMod) or mod.operand.get_varying_pair_axes() == PAIR_AXES:
            raise ValueError(
                "after map or a bias for each pair, the scores are not dot products, and have no "
                "queries and keys; take those from the Scores before that call"
            )
        operand = align_array(mod.operand)
        if mod.is_scale:
            queries = mod.operator(queries, operand)
            column_bias = None if column_bias is None else mod.operator(column_bias, operand)
        elif operand.shape[-3] == 1:  # a row's bias is NaN if its output index is out of range
            queries = _validation.fill_invalid_with_nan(queries, ~jnp.isnan(operand))
        else:
            column_bias = mod.operator(
                jnp.zeros((), dtype) if column_bias is None else column_bias, operand
            )
    queries = jnp.broadcast_to(queries, (*batch_shape, row_count, 1, out_size, queries.shape[-1]))
    if column_bias is not None:
        finite_bias = jnp.maximum(column_bias, jnp.finfo(dtype).min)  # other heads multiply it by 0
        queries = _concatenate_features(queries, jnp.eye(column_bias.shape[-2], dtype=dtype))
        keys = _concatenate_features(keys, finite_bias.swapaxes(-1, -2))
    return queries.squeeze(-3), keys.squeeze(-4)


def _concatenate_features(first: Array, second: Array) -> Array:
    """Concatenate the last axes. Unlike `concatenate`, this broadcasts and takes any sharding."""
    second = jnp.expand_dims(second, range(first.ndim - second.ndim))
    no_padding = [(0, 0)] * (first.ndim - 1)
    padded_first = jnp.pad(first, [*no_padding, (0, second.shape[-1])])
    return padded_first + jnp.pad(second, [*no_padding, (first.shape[-1], 0)])
