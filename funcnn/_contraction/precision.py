"""Interpreting the `precision` argument of `lax.dot_general`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, PrecisionLike

from funcnn._tiling import get_accumulation_dtype

BFLOAT16_ALGORITHMS = (
    DotAlgorithmPreset.DEFAULT,
    DotAlgorithmPreset.BF16_BF16_BF16,
    DotAlgorithmPreset.BF16_BF16_F32,
)


def make_hashable_precision(precision: Any) -> PrecisionLike:
    """Return `precision` in a form that `jit` accepts as a static argument."""
    return tuple(precision) if isinstance(precision, list) else precision


def resolve_precision(precision: PrecisionLike) -> PrecisionLike:
    """Return `precision`, or else the default, whose context may have ended at lowering."""
    if precision is None:
        precision = jax.default_matmul_precision.value
    if isinstance(precision, str):
        precision = DotAlgorithmPreset.__members__.get(precision, precision)
    if jnp.dtype("float16") in _get_operand_dtypes(precision):
        return lax.Precision.HIGH  # as accurate, and an intermediate result cannot overflow
    return make_hashable_precision(precision)


def get_intermediate_dtype(dtype: np.dtype, precision: PrecisionLike) -> np.dtype:
    """Return the dtype of a result that goes into another matmul. float16 could overflow."""
    if dtype == jnp.bfloat16 and _allows_bfloat16(resolve_precision(precision)):
        return dtype
    return get_accumulation_dtype(dtype)


def _allows_bfloat16(precision: Any) -> bool:
    if isinstance(precision, DotAlgorithmPreset):
        return precision in BFLOAT16_ALGORITHMS
    if isinstance(precision, DotAlgorithm):
        is_single_pass = precision.num_primitive_operations == 1
        return is_single_pass and _get_operand_dtypes(precision) == {jnp.dtype(jnp.bfloat16)}
    sides = precision if isinstance(precision, tuple) else [precision]
    return all(lax.Precision(side) != lax.Precision.HIGHEST for side in sides)


def _get_operand_dtypes(precision: Any) -> set[np.dtype]:
    """Return the dtypes to which an algorithm rounds its operands."""
    if isinstance(precision, DotAlgorithm):
        return {jnp.dtype(precision.lhs_precision_type), jnp.dtype(precision.rhs_precision_type)}
    if precision in (DotAlgorithmPreset.F16_F16_F16, DotAlgorithmPreset.F16_F16_F32):
        return {jnp.dtype("float16")}
    return set()
