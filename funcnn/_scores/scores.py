"""`Scores`, the public class that represents the scores of all pairs without storing them."""

import dataclasses
from collections.abc import Callable
from types import EllipsisType
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from funcnn import _validation
from funcnn._contraction import resolve_precision
from funcnn._scores import masks, validation
from funcnn._scores.axis_names import (
    COLUMN,
    FEATURE,
    OUT,
    ROW,
    STATIC,
    VALUE,
    BatchedArray,
    pytree_dataclass,
)
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.reductions import contrastive, gather, losses, ranking, softmax, sums
from funcnn._scores.reductions.losses import Reduction
from funcnn._scores.score_mods import ArithmeticMod, FunctionMod, ScoreMod, multiply_by_reciprocal
from funcnn._scores.search_vectors import get_query_key_vectors
from funcnn._tiling import get_accumulation_dtype


@pytree_dataclass
class Scores:
    """The `(*, n, m, out)` scores of n rows against m columns, computed when they are reduced.

    A layer's `scores` and `dot_scores` make one. It is an immutable pytree. Modify it with
    `*`, `/`, `+`, `-`, `map` and `mask`, and then reduce it with another method. Indexing with
    `[..., k]` selects one output, and removes the `out` axis from every argument and result.

    Example:
        >>> x = jnp.eye(3)
        >>> scores = funcnn.dot_scores(x, x)[..., 0] / 0.1
        >>> scores.shape, scores.top_k(1)[1].tolist()
        ((3, 3), [[0], [1], [2]])
    """

    _expression: ScoreExpression
    _has_out_axis: bool = dataclasses.field(default=True, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(*, n, m, out)`, or `(*, n, m)` after `[..., k]`."""
        return self._expression.shape if self._has_out_axis else self._expression.shape[:-1]

    @property
    def T(self) -> Scores:  # noqa: N802
        """The scores with rows and columns swapped."""
        return self._replace_expression(self._expression.transpose())

    @property
    def queries(self) -> Array:
        """`(*, n, out, d)`. `queries · keys` equals the scores minus a constant for each row."""
        return self._squeeze_out_axis(get_query_key_vectors(self._expression)[0], -2)

    @property
    def keys(self) -> Array:
        """`(*, m, 1, d)`, or `(*, m, out, d)` after `.T`. See `queries`."""
        return self._squeeze_out_axis(get_query_key_vectors(self._expression)[1], -2)

    def __getitem__(self, index: tuple[EllipsisType, int]) -> Scores:
        """Return the `(*, n, m)` scores of output `k`, for `[..., k]`, with no `out` axis."""
        if not self._has_out_axis:
            raise TypeError(
                f"these Scores of shape {self.shape} have no out axis to index; "
                "use at(rows, columns) for listed pairs, or call dense() to get the array"
            )
        output_index = validation.validate_output_index(index, self.shape[-1])
        return Scores(self._expression.select_output(output_index), _has_out_axis=False)

    def __mul__(self, factor: ArrayLike) -> Scores:
        operand = validation.validate_real("a factor of Scores", factor)
        return self._append_score_mod(ArithmeticMod(jnp.multiply, operand))

    def __truediv__(self, divisor: ArrayLike) -> Scores:
        operand = validation.validate_real("a divisor of Scores", divisor)
        return self._append_score_mod(ArithmeticMod(multiply_by_reciprocal, operand))

    def __add__(self, bias: ArrayLike) -> Scores:
        operand = self._validate_broadcastable("a bias added to Scores", bias)
        return self._append_score_mod(ArithmeticMod(jnp.add, operand))

    def __sub__(self, bias: ArrayLike) -> Scores:
        operand = self._validate_broadcastable("a bias subtracted from Scores", bias)
        return self._append_score_mod(ArithmeticMod(jnp.subtract, operand))

    def __rsub__(self, bias: Any) -> Scores:
        return -self + bias

    def __neg__(self) -> Scores:
        return self * -1

    __rmul__ = __mul__
    __radd__ = __add__
    __array_ufunc__ = None  # so that a NumPy number times Scores comes to `__rmul__`

    def map(self, f: Callable[..., ArrayLike], *arrays: ArrayLike) -> Scores:
        """Return the scores `f(score, *elements)`. Masked pairs stay masked, and NaN stays NaN.

        Args:
            f: Takes scalars and gives one. Arrays that it closes over get gradients too.
            arrays: Each is a scalar, or has the rank of the scores and broadcasts to their shape.

        Example:
            >>> scores = funcnn.dot_scores(jnp.ones((2, 3)), jnp.ones((2, 3)))[..., 0]
            >>> i, j = jnp.indices(scores.shape, sparse=True)
            >>> scores.map(lambda score, i, j: score - abs(i - j), i, j).dense().tolist()
            [[3.0, 2.0], [2.0, 3.0]]
        """
        operands = validation.validate_function_operands(arrays, self._expression.shape, self._axes)
        function = validation.validate_function("f", f, operands, self._expression.score_dtype)
        return self._append_score_mod(FunctionMod(function))

    def mask(
        self,
        where: ArrayLike | Callable[..., ArrayLike] | None = None,
        *arrays: ArrayLike,
        causal: bool = False,
        window: int | tuple[int, int] | None = None,
        offset: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Scores:
        """Return the scores with more pairs masked. Masks are combined with logical AND.

        Args:
            where: A boolean array that broadcasts to `(*, n, m)`, true for the pairs to keep. Or
                a function that gives such a boolean from scalars, one from each of `arrays`.
            arrays: Each is a scalar, or has the rank of `(*, n, m)` and broadcasts to it.
            causal: Whether to mask the columns after each row.
            window: How many columns to keep `(before, after)` column `i + offset`. An integer sets
                both.
            offset: Row `i` has the position of column `i + offset`. It is a scalar or `(*)`, and
                `causal` and `window` need it unless `n == m`.
            exclude: `(*, n, e)` indices of the columns to mask in each row, padded with -1.
        """
        expression = self._expression
        shape = expression.shape
        if _validation.validate_flag("causal", causal) or window is not None or offset is not None:
            window_mask = validation.validate_window(causal, window, offset, shape)
            expression = expression.append_mask(window_mask)
        if where is not None or arrays:
            expression = expression.append_mask(validation.validate_where(where, arrays, shape))
        if exclude is not None:
            axes = (ROW, f"excluded {len(expression.masks)}")  # each list has its own length
            indices = validation.validate_indices("exclude", exclude, shape, axes)
            bias = validation.make_invalid_index_bias(indices.array, expression.column_count)
            expression = expression.append_score_mod(ArithmeticMod(jnp.add, bias))
            expression = expression.append_mask(masks.ExcludedIndicesMask(indices))
        return self._replace_expression(expression)

    def dense(self) -> Array:
        """Return all the scores as an array of this `shape`, with -inf for the masked pairs."""
        return self._squeeze_out_axis(gather.compute_dense(self._expression))

    def sum(self, axis: int | None = None) -> Array:
        """Return the sum of the unmasked scores or, along the columns' axis, each row's sum.

        That axis is -2, which gives `(*, n, out)`. After `[..., k]` it is -1, which gives `(*, n)`.
        """
        column_axis = -2 if self._has_out_axis else -1
        if axis not in (None, column_axis, len(self.shape) + column_axis):
            raise ValueError(
                f"axis must be None or {column_axis}, got {axis}; "
                f"for each column's sum, use .T.sum({column_axis})"
            )
        expression = self._validate_real_dtype("sum")
        return self._squeeze_out_axis(sums.sum_scores(expression, is_per_row=axis is not None))

    def logsumexp(self) -> Array:
        """Return the log of each row's sum of exponentials, `(*, n, out)`."""
        expression = self._validate_real_dtype("logsumexp")
        return self._squeeze_out_axis(softmax.compute_logsumexp(expression))

    def cross_entropy(
        self,
        labels: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        label_smoothing: ArrayLike = 0.0,
        reduction: Reduction = "mean",
    ) -> Array:
        """Return the softmax cross-entropy of each row against its label, which is never masked.

        Args:
            labels: `(*, n)` column indices.
            weights: `(*, n)`. A row with weight 0 is ignored, whatever its label.
            label_smoothing: The probability mass that is spread uniformly over the unmasked
                columns.
            reduction: `"none"` gives the weighted losses, `(*, n, out)`. `"sum"` adds them, and
                `"mean"` divides that by the sum of the weights times `out`.
        """
        validation.validate_reduction(reduction)
        shape = self._expression.shape
        loss = losses.compute_cross_entropy(
            self._validate_real_dtype("cross_entropy"),
            validation.validate_indices("labels", labels, shape, (ROW,)).array,
            validation.validate_weights(weights, shape),
            validation.validate_probability("label_smoothing", label_smoothing),
            reduction,
        )
        return self._squeeze_out_axis(loss)

    def binary_cross_entropy(
        self,
        labels: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        pos_weight: ArrayLike = 1.0,
        label_smoothing: ArrayLike = 0.0,
        reduction: Reduction = "mean",
    ) -> Array:
        """Return the sigmoid cross-entropy of every unmasked pair.

        Args:
            labels: Boolean targets, `(*, n, m)`. Or the indices of each row's positive columns,
                `(*, n)` or `(*, n, e)` padded with -1, which are never masked.
            weights: `(*, n)`. A row with weight 0 is ignored, whatever its labels.
            pos_weight: Multiplies the positive terms. It is a scalar, or broadcasts to `shape`.
            label_smoothing: With `e`, the targets are `1 - e/2` and `e/2`.
            reduction: `"none"` gives each row's weighted sum, `(*, n, out)`. `"sum"` adds them, and
                `"mean"` divides that by the weighted number of pairs.
        """
        validation.validate_reduction(reduction)
        shape = self._expression.shape
        loss = losses.compute_binary_cross_entropy(
            self._validate_real_dtype("binary_cross_entropy"),
            validation.validate_binary_labels(labels, shape),
            validation.validate_weights(weights, shape),
            self._validate_broadcastable("pos_weight", pos_weight),
            validation.validate_probability("label_smoothing", label_smoothing),
            reduction,
        )
        return self._squeeze_out_axis(loss)

    def contrastive_loss(self, *, weights: ArrayLike | None = None) -> Array:
        """Return the mean of `cross_entropy(arange(n))` along the rows and along the columns.

        Masks apply in both directions, and never to the diagonal.

        Args:
            weights: `(*, n)`, for a weighted mean. An example of weight 0 is padding: it is masked
                as a row and as a column.
        """
        expression = self._validate_real_dtype("contrastive_loss")
        if expression.row_count != expression.column_count:
            raise ValueError(f"contrastive_loss needs n == m, got scores of shape {self.shape}")
        row_weights = validation.validate_weights(weights, expression.shape)
        return contrastive.compute_contrastive_loss(expression, row_weights)

    def attend(
        self, values: ArrayLike, *, dropout_rate: ArrayLike = 0.0, key: Array | None = None
    ) -> Array:
        """Return `softmax(scores) @ values`, `(*, n, out, v)`. A fully masked row gives 0.

        Args:
            values: `(*, m, v)`, or `(*, m, out, v)` with one set for each head.
            dropout_rate: The probability of zeroing each softmax weight. The others are divided by
                `1 - dropout_rate`.
            key: A random key for dropout. The pattern depends only on it and on the scores' shape.
        """
        expression = self._validate_real_dtype("attend")
        has_heads = self._has_out_axis and np.ndim(values) == len(self.shape)
        axes = (COLUMN, OUT, VALUE) if has_heads else (COLUMN, VALUE)
        named_values = validation.validate_shape("values", values, expression.shape, axes, [OUT])
        rate = validation.validate_dropout(dropout_rate, key)
        output = softmax.compute_attention(expression, named_values, rate, key)
        return self._squeeze_out_axis(output, -2)

    def top_k(self, k: int) -> tuple[Array, Array]:
        """Return each row's highest scores and their columns, each `(*, n, k, out)`, highest first.

        Of equal scores the lower column comes first. A row with fewer than `k` unmasked pairs is
        padded with -inf and -1.
        """
        expression = self._validate_real_dtype("top_k")
        k = _validation.validate_size("k", k)
        if k > expression.column_count:
            raise ValueError(f"k must be at most the {expression.column_count} columns, got {k}")
        values, columns = ranking.compute_top_k(expression, k)
        return self._squeeze_out_axis(values), self._squeeze_out_axis(columns)

    def rank(self, labels: ArrayLike) -> Array:
        """Return the rank of each row's label: 1 + the higher scores + half of the other ties.

        `labels` is `(*, n)` column indices, and the result is `(*, n, out)`.
        """
        expression = self._validate_real_dtype("rank")
        indices = validation.validate_indices("labels", labels, expression.shape, (ROW,)).array
        return self._squeeze_out_axis(ranking.compute_rank(expression, indices))

    def at(self, rows: ArrayLike, columns: ArrayLike) -> Array:
        """Return the scores of listed pairs: indices of shape `(*, e)` give `(*, e, out)`."""
        shape = self._expression.shape
        axes = (validation.LISTED_PAIR,)
        row_indices = validation.validate_indices("rows", rows, shape, axes).array
        column_indices = validation.validate_indices("columns", columns, shape, axes).array
        if row_indices.shape[-1] != column_indices.shape[-1]:
            raise ValueError(
                f"columns must have shape (*, e) with e = {row_indices.shape[-1]} as in rows, "
                f"got {column_indices.shape}"
            )
        scores = gather.gather_scores(self._expression, row_indices, column_indices)
        return self._squeeze_out_axis(scores)

    @property
    def _axes(self) -> tuple[str, ...]:
        return (ROW, COLUMN, OUT) if self._has_out_axis else (ROW, COLUMN)

    def _validate_broadcastable(self, name: str, value: ArrayLike) -> BatchedArray:
        return validation.validate_real(name, value, self._expression.shape, self._axes)

    def _squeeze_out_axis(self, result: Array, dimension: int = -1) -> Array:
        """Remove the `out` axis from a result that is not a scalar, if `[..., k]` was applied."""
        return result if self._has_out_axis or not result.ndim else result.squeeze(dimension)

    def _replace_expression(self, expression: ScoreExpression) -> Scores:
        return Scores(expression, self._has_out_axis)

    def _append_score_mod(self, score_mod: ScoreMod) -> Scores:
        return self._replace_expression(self._expression.append_score_mod(score_mod))

    def _validate_real_dtype(self, method: str) -> ScoreExpression:
        """Return the expression, or raise if the scores are complex."""
        if jnp.issubdtype(self._expression.compute_dtype, jnp.complexfloating):
            raise TypeError(
                f"{method} needs real scores, got {self._expression.compute_dtype}; for the real "
                "part, concatenate [q.real, -q.imag] and [k.real, k.imag], and use dot_scores"
            )
        return self._expression

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Scores is not an array, since it never stores its values; use a method such as "
            "cross_entropy, attend or top_k, or call dense() to get the array"
        )

    def __jax_array__(self) -> Scores:
        """Make JAX show the `repr` when it rejects this. Raising would break `array * scores`."""
        return self

    def __repr__(self) -> str:
        shape = f" of shape {self.shape}" if hasattr(self._expression.keys.array, "shape") else ""
        return f"<Scores{shape}, not stored: dense() gives the array>"


def dot_scores(x1: ArrayLike, x2: ArrayLike, *, precision: PrecisionLike = None) -> Scores:
    """Score every row of `x1` against every row of `x2` by their dot product.

    Args:
        x1: Shape `(*, n, d)`.
        x2: Shape `(*, m, d)`, of the same rank. The leading axes broadcast.
        precision: As in `jax.lax.dot_general`.

    Returns:
        `Scores` of shape `(*, n, m, 1)`. Index it with `[..., 0]` to remove the last axis.

    Example:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> funcnn.dot_scores(x, x)[..., 0].dense().tolist()
        [[5.0, 11.0], [11.0, 25.0]]
    """
    x1, x2 = _validation.validate_pair_inputs(x1, x2)
    _validation.validate_features("x2", x2, x1.shape[-1])
    return make_scores(x1, x2, None, jnp.promote_types(x1.dtype, x2.dtype), precision)


def make_scores(
    queries: Array, keys: Array, bias: Array | None, dtype: np.dtype, precision: PrecisionLike
) -> Scores:
    """Return the scores `queries · keys + bias`.

    Args:
        queries: Shape `(*, n, d)` or `(*, n, out, d)`.
        keys: Shape `(*, m, d)`.
        bias: Broadcasts to `(*, n, out)`.
        dtype: The dtype that the layer computes in.
        precision: As in `lax.dot_general`.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    query_axes = (ROW, OUT, FEATURE) if queries.ndim > keys.ndim else (ROW, FEATURE)
    expression = ScoreExpression(
        BatchedArray(queries, query_axes),
        BatchedArray(keys, (COLUMN, FEATURE)),
        compute_dtype=dtype,
        vector_dtype=queries.dtype
        if queries.dtype == keys.dtype
        else get_accumulation_dtype(dtype),
        precision=resolve_precision(precision),
    )
    if bias is not None:
        expression = expression.append_score_mod(
            ArithmeticMod(jnp.add, BatchedArray(bias, (ROW, OUT)))
        )
    return Scores(expression)
