"""What the two-input layers share: contractions and `Scores` from a factorized formula."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from funcnn import _validation
from funcnn._contraction import contract, get_intermediate_dtype, resolve_precision
from funcnn._params import Params
from funcnn._scores import Scores, make_scores, replace_nonfinite, straight_through
from funcnn._tiling import (
    Axes,
    NamedArray,
    get_accumulation_dtype,
    name_batch_axes,
    squeeze_unit_axes,
)

SIZE_NAMES = ("in1_features", "in2_features", "out_features")

type Factors = Sequence[NamedArray]  # a term: the product of these arrays


class LayerInputs(NamedTuple):
    """A layer's validated params and inputs, with a name for every axis."""

    params: dict[str, NamedArray]
    x1: NamedArray
    x2: NamedArray
    dtype: np.dtype
    precision: PrecisionLike

    def contract(self, terms: Sequence[Factors], axes: Axes, **options: Any) -> NamedArray:
        """Sum `terms` in the layer's dtype. The options are those of `contract`."""
        return NamedArray(contract(terms, axes, self.dtype, self.precision, **options), axes)

    def project(self, terms: Sequence[Factors], axes: Axes, **options: Any) -> NamedArray:
        """Sum `terms` to an intermediate result, which goes into another matmul."""
        dtype = get_intermediate_dtype(self.dtype, self.precision)
        return self.contract(terms, axes, output_dtype=dtype, **options)


def make_layer_inputs(
    params: Params,
    layout: _validation.Layout,
    inputs: tuple[ArrayLike, ArrayLike],
    feature_counts: tuple[int, int],
    precision: PrecisionLike,
) -> LayerInputs:
    """Check that `x1` and `x2` have these numbers of features, and name every axis."""
    x1 = _validation.validate_features("x1", inputs[0], feature_counts[0])
    x2 = _validation.validate_features("x2", inputs[1], feature_counts[1])
    return LayerInputs(
        {key: NamedArray(jnp.asarray(value), layout[key]) for key, value in params.items()},
        NamedArray(x1, (*name_batch_axes(x1.ndim - 1), "in1")),
        NamedArray(x2, (*name_batch_axes(x2.ndim - 1), "in2")),
        jnp.result_type(x1, x2, *params.values()),
        precision,
    )


class QueryKeyFactorization(NamedTuple):
    """A layer's formula, as `sum(query_terms) · keys + sum(bias_terms) + params["bias"]`.

    Attributes:
        inputs: The layer's arguments.
        query_terms: Products that do not involve `x2`.
        keys: Has the leading axes of `x2`, and then the axes of the dot product.
        bias_terms: Products that involve neither `x2` nor the keys.
        projects_keys: Whether the keys are a projection of `x2`, and not its own features.
    """

    inputs: LayerInputs
    query_terms: Sequence[Factors]
    keys: NamedArray
    bias_terms: Sequence[Factors] = ()
    projects_keys: bool = False

    def apply(self, output: ArrayLike | None) -> Array:
        """Score corresponding rows, with every output or with the one that `output` selects."""
        inputs = self.inputs
        _validation.check_rows_broadcast(inputs.x1.array.shape, inputs.x2.array.shape)
        indices, is_valid = self._make_output_indices(output)
        axes = (*max(inputs.x1.axes[:-1], inputs.x2.axes[:-1], key=len), "out")
        x1_axes = {*squeeze_unit_axes(inputs.x1).axes, "in2"}
        is_x1_broadcast = not x1_axes.issuperset(squeeze_unit_axes(inputs.x2).axes)
        if indices and is_x1_broadcast:  # each row of `x1` is then projected only once
            queries, bias = self._project_queries(indices)
            terms = [[queries, self.keys], [bias]] if bias else [[queries, self.keys]]
            y = inputs.contract(terms, axes).array
        else:
            terms = [[*term, self.keys] for term in self.query_terms]
            y = inputs.contract([*terms, *self._get_bias_terms()], axes, indices=indices).array
        if is_valid is None:
            return y
        return _validation.fill_invalid_with_nan(y, is_valid.align_axes(axes))

    def compute_vectors(self, output: ArrayLike | None) -> _ScoreVectors:
        """Return the arrays from which `Scores` computes the score of every pair."""
        indices, is_valid = self._make_output_indices(output)
        queries, named_bias = self._project_queries(indices)
        bias = named_bias.array if named_bias else None
        if is_valid is not None:
            bias = jnp.zeros((), "float32") if bias is None else bias
            bias = _validation.fill_invalid_with_nan(bias, is_valid.array[..., None])
        shape = queries.array.shape
        rank = self.inputs.x1.array.ndim
        flat_queries = queries.array.reshape(*shape[:rank], math.prod(shape[rank:]))
        return _ScoreVectors(flat_queries, bias, self.keys.array if self.projects_keys else None)

    def _get_bias_terms(self) -> list[Factors]:
        params = self.inputs.params
        return [*self.bias_terms, [params["bias"]]] if "bias" in params else [*self.bias_terms]

    def _project_queries(
        self, indices: dict[str, NamedArray]
    ) -> tuple[NamedArray, NamedArray | None]:
        """Return the sum of the query terms, and that of the bias terms if there are any."""
        inputs = self.inputs
        row_axes = (*inputs.x1.axes[:-1], "out")
        feature_axes = self.keys.axes[inputs.x2.array.ndim - 1 :]
        queries = inputs.project(self.query_terms, row_axes + feature_axes, indices=indices)
        if not (bias_terms := self._get_bias_terms()):
            return queries, None
        dtype = get_accumulation_dtype(inputs.dtype)
        return queries, inputs.contract(bias_terms, row_axes, output_dtype=dtype, indices=indices)

    def _make_output_indices(
        self, output: ArrayLike | None
    ) -> tuple[dict[str, NamedArray], NamedArray | None]:
        """Return the `indices` argument of `contract`, and which rows have an index in range."""
        if output is None:
            return {}, None
        parameters = self.inputs.params.values()
        out_size = next(each.sizes["out"] for each in parameters if "out" in each.axes)
        indices = validate_output_indices(output, self.inputs.x1.array)
        row_axes = self.inputs.x1.axes[:-1]
        is_valid = _validation.is_in_range(indices, out_size)
        return {"out": NamedArray(indices, row_axes)}, NamedArray(is_valid, row_axes)


class _ScoreVectors(NamedTuple):
    queries: Array  # (*, n, out, d)
    bias: Array | None  # broadcasts to (*, n, out)
    keys: Array | None  # (*, m, d), or `None` if they are `x2` itself, which is then not copied


# Takes the params, `x1`, `x2` and the precision.
type Factorize = Callable[[Params, ArrayLike, ArrayLike, PrecisionLike], QueryKeyFactorization]


def apply_pairwise(
    factorize: Factorize,
    params: Params,
    x1: ArrayLike,
    x2: ArrayLike,
    output: ArrayLike | None,
    precision: PrecisionLike,
) -> Array:
    """Apply a layer to all pairs of rows, by broadcasting `x1` against `x2`."""
    x1, x2 = _validation.validate_pair_inputs(x1, x2)
    if output is not None:
        output = validate_output_indices(output, x1)[..., None]
    try:
        return factorize(params, x1[..., None, :], x2[..., None, :, :], precision).apply(output)
    except ValueError as error:
        error.add_note(f"pairwise got x1 {x1.shape} and x2 {x2.shape}, and added an axis to each.")
        raise


def map_over_pairs(
    function: Callable[..., Array], x1: ArrayLike, x2: ArrayLike, output: ArrayLike | None
) -> Array:
    """Apply a function of one row of `x1` and one of `x2` to all pairs of rows."""
    try:
        x1, x2 = _validation.validate_pair_inputs(x1, x2)
    except ValueError as error:
        error.add_note(
            "pairwise maps an overridden forward over the pairs, so forward cannot call it; "
            "call the pure layer's pairwise there, such as funcnn.bilinear.pairwise."
        )
        raise
    keywords = {} if output is None else {"output": validate_output_indices(output, x1)}
    row_axis = x1.ndim - 2

    def apply_to_pair(row1: Array, row2: Array, keywords: dict[str, Array]) -> Array:
        return function(row1, row2, **keywords)

    apply_to_row = jax.vmap(apply_to_pair, (None, row_axis, None), row_axis)
    return jax.vmap(apply_to_row, (row_axis, None, row_axis), row_axis)(x1, x2, keywords)


def make_layer_scores(
    factorize: Factorize,
    params: Params,
    x1: ArrayLike,
    x2: ArrayLike,
    output: ArrayLike | None,
    precision: PrecisionLike,
) -> Scores:
    """Return a layer's `Scores` for all pairs of rows."""
    x1, x2 = _validation.validate_pair_inputs(x1, x2)
    if output is not None:
        output = validate_output_indices(output, x1)
    precision = resolve_precision(precision)
    vectors = _compute_nan_safe_vectors(factorize, params, x1, x2, output, precision)
    keys = x2 if vectors.keys is None else vectors.keys
    dtype = jnp.result_type(x1, x2, *params.values())
    return make_scores(vectors.queries, keys, vectors.bias, dtype, precision)


@functools.partial(jax.jit, static_argnames=("factorize", "precision"))
def _compute_nan_safe_vectors(
    factorize: Factorize,
    params: Params,
    x1: Array,
    x2: Array,
    output: Array | None,
    precision: PrecisionLike,
) -> _ScoreVectors:
    """Project the inputs, so that NaN in a row that is masked later reaches no gradient."""
    exact = factorize(params, x1, x2, precision)
    sanitized = factorize(params, replace_nonfinite(x1), replace_nonfinite(x2), precision)
    vectors = exact.compute_vectors(output)
    return jax.tree.map(straight_through, vectors, sanitized.compute_vectors(output))


def validate_output_indices(output: ArrayLike, x1: Array) -> Array:
    """Return the argument `output`, which must have an index for each row of `x1`."""
    indices = _validation.validate_indices("output", output)
    if indices.shape != x1.shape[:-1]:
        raise ValueError(
            f"output must have the leading shape of x1, {x1.shape[:-1]}, got {indices.shape}"
        )
    return indices
