"""`einsum`: NumPy's notation for the tiled contraction."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from funcnn import _validation
from funcnn._contraction import contract, make_hashable_precision
from funcnn._tiling import Axes, NamedArray, remove_axes

MAX_OPERAND_COUNT = 5  # the search for the best order grows faster than exponentially
ELLIPSIS = "..."


def einsum(subscripts: str, *operands: ArrayLike, precision: PrecisionLike = None) -> Array:
    """Sum a product of arrays over some axes, in a fast order and with bounded memory.

    Args:
        subscripts: As in `numpy.einsum`. An axis with a letter must have the same size
            everywhere. Only the axes under `...` broadcast.
        operands: One to five arrays.
        precision: As in `jax.lax.dot_general`.

    Returns:
        The result, whose dtype is JAX's promotion of the operands'.

    Example:
        >>> x, weight = jnp.ones((8, 3)), jnp.ones((2, 3, 3, 3))
        >>> funcnn.einsum("...i,...j,...k,oijk->...o", x, x, x, weight).shape
        (8, 2)
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string, such as 'ij,jk->ik', got {subscripts!r}")
    if not 1 <= len(operands) <= MAX_OPERAND_COUNT:
        raise ValueError(
            f"einsum takes 1 to {MAX_OPERAND_COUNT} operands, got {len(operands)}; "
            "split a longer product into several calls"
        )
    return _einsum(subscripts, operands, make_hashable_precision(precision))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _einsum(subscripts: str, operands: Sequence[ArrayLike], precision: PrecisionLike) -> Array:
    input_text, arrow, output_text = subscripts.replace(" ", "").partition("->")
    input_symbols = [_parse_symbols(text) for text in input_text.split(",")]
    if len(input_symbols) != len(operands):
        raise ValueError(
            f"{subscripts!r} names {len(input_symbols)} operands, but got {len(operands)}"
        )
    named_operands = [
        _name_axes(f"operand {index}", operand, input_symbols[index])
        for index, operand in enumerate(operands)
    ]
    _check_sizes(named_operands)
    output_axes = _get_output_axes(_parse_symbols(output_text) if arrow else None, named_operands)
    factors = list(map(_take_diagonals, named_operands))
    return contract([factors], output_axes, jnp.result_type(*operands), precision)


def _parse_symbols(text: str) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(f"subscripts must be letters and at most one '...', got {text!r}")
    return re.findall(r"\.\.\.|.", text)


def _name_axes(name: str, operand: ArrayLike, symbols: list[str]) -> NamedArray:
    """Name each axis by its letter. Those under the ellipsis are numbered from the right."""
    array = _validation.validate_array(name, operand)
    ellipsis_rank = array.ndim - len(symbols) + (ELLIPSIS in symbols)
    if ellipsis_rank < 0 or (ellipsis_rank and ELLIPSIS not in symbols):
        raise ValueError(f"{name} has shape {array.shape}, which does not fit {''.join(symbols)!r}")
    ellipsis_axes = [f"{ELLIPSIS}{number}" for number in range(ellipsis_rank, 0, -1)]
    return NamedArray(array, _expand_ellipsis(symbols, ellipsis_axes))


def _expand_ellipsis(symbols: Sequence[str], ellipsis_axes: Sequence[str]) -> Axes:
    groups = [ellipsis_axes if symbol == ELLIPSIS else [symbol] for symbol in symbols]
    return tuple(axis for group in groups for axis in group)


def _check_sizes(operands: Sequence[NamedArray]) -> None:
    first_uses: dict[str, tuple[int, int]] = {}
    for index, operand in enumerate(operands):
        for axis, size in zip(operand.axes, operand.array.shape, strict=True):
            is_under_ellipsis = axis.startswith(ELLIPSIS)
            if is_under_ellipsis and size == 1:
                continue
            first_index, first_size = first_uses.setdefault(axis, (index, size))
            if size != first_size:
                name = "an axis under '...'" if is_under_ellipsis else f"axis {axis!r}"
                raise ValueError(
                    f"{name} has size {first_size} in operand {first_index}, but {size} in operand "
                    f"{index}; only axes of size 1 under '...' broadcast"
                )


def _get_output_axes(symbols: list[str] | None, operands: Sequence[NamedArray]) -> Axes:
    """Return the axes that `symbols` name or, without any, the letters that occur only once."""
    use_counts = Counter(axis for operand in operands for axis in operand.axes)
    ellipsis_rank = sum(axis.startswith(ELLIPSIS) for axis in use_counts)
    ellipsis_axes = [f"{ELLIPSIS}{number}" for number in range(ellipsis_rank, 0, -1)]
    if symbols is None:
        letters = remove_axes(use_counts, ellipsis_axes)
        return (*ellipsis_axes, *sorted(letter for letter in letters if use_counts[letter] == 1))
    for symbol in symbols:
        if symbol != ELLIPSIS and (symbol not in use_counts or symbols.count(symbol) > 1):
            raise ValueError(
                f"the output must have {symbol!r} only once, and only if an operand does"
            )
    if ellipsis_axes and ELLIPSIS not in symbols:
        raise ValueError("the output needs '...', since the operands have axes under it")
    return _expand_ellipsis(symbols, ellipsis_axes)


def _take_diagonals(operand: NamedArray) -> NamedArray:
    """Take the diagonal of the axes that have the same letter."""
    sizes = operand.sizes
    if len(sizes) == len(operand.axes):
        return operand
    indices = dict(zip(sizes, jnp.indices(list(sizes.values()), sparse=True), strict=True))
    return NamedArray(operand.array[tuple(map(indices.get, operand.axes))], tuple(sizes))
