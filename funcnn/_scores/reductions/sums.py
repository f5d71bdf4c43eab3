"""Sums over the unmasked pairs: of the scores, or of any other function of a tile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcnn._scores.axis_names import ArraysByName
from funcnn._scores.expression import ScoreExpression
from funcnn._scores.masks import TileMask
from funcnn._scores.primitive import reduce_tiles
from funcnn._tiling import OutputSpec


@functools.partial(jax.jit, static_argnames="is_per_row")
def sum_scores(expression: ScoreExpression, is_per_row: bool) -> Array:
    """Return the sum of the unmasked scores: each row's, `(*, n, out)`, or else a scalar."""

    def sum_columns(tile_mask: TileMask, expression: ScoreExpression) -> Array:
        return jnp.where(tile_mask.evaluate(), expression.compute_scores(tile_mask), 0).sum(1)

    return sum_tiles(sum_columns, expression, is_per_row=is_per_row)


def sum_tiles(
    compute_row_sums: Callable[..., Array],
    expression: ScoreExpression,
    *arguments: Any,
    is_per_row: bool,
    temporaries_per_score: float = 3,
    can_tile_columns: bool = True,
) -> Array:
    """Sum `compute_row_sums(tile_mask, expression, *arguments)`, one number for each row.

    Without `is_per_row` the result is a scalar. Its gradients are then computed in the same pass,
    which takes three matmuls and not four.
    """

    def compute_tile(*tile_arguments: Any) -> ArraysByName:
        return {"sum": compute_row_sums(*tile_arguments)}

    output = expression.make_row_output() if is_per_row else OutputSpec((), expression.score_dtype)
    requirements = expression.get_tile_requirements(
        temporaries_per_score, can_tile_columns=can_tile_columns
    )
    arguments = (expression, *arguments)
    return reduce_tiles(compute_tile, expression.masks, arguments, {"sum": output}, requirements)[
        "sum"
    ]
