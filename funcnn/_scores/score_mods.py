"""Score modifiers: the scales, biases and functions between a dot product and a score."""

from collections.abc import Callable, Sequence
from dataclasses import field

import jax.numpy as jnp
from jax import Array, lax

from funcnn._scores.axis_names import PAIR_AXES, STATIC, BatchedArray, pytree_dataclass
from funcnn._scores.derivatives import stop_gradient_unless, straight_through
from funcnn._scores.jaxpr_interpreter import evaluate_on_tile
from funcnn._scores.traced_function import TracedFunction


@pytree_dataclass
class ArithmeticMod:
    """Replaces the scores with `operator(scores, operand)`."""

    operator: Callable[[Array, Array], Array] = field(metadata=STATIC)
    operand: BatchedArray

    @property
    def is_scale(self) -> bool:
        """Whether it multiplies the scores by a scalar."""
        return self.operator in (jnp.multiply, multiply_by_reciprocal)

    def apply(self, scores: Array, mask: Array | None = None) -> Array:
        """Modify one tile. Where `mask` is false, the operand gets no gradient."""
        operand = self.operand.align_axes(PAIR_AXES).astype(scores.dtype)
        if mask is not None:
            operand = stop_gradient_unless(operand, mask)
        return jnp.broadcast_to(self.operator(scores, operand), scores.shape)


@pytree_dataclass
class FunctionMod:
    """Replaces the scores with a user's function of them, as `Scores.map` does."""

    function: TracedFunction
    is_scale = False

    def apply(self, scores: Array, mask: Array | None = None) -> Array:
        """Modify one tile. Where `mask` is false, the function's arrays get no gradient."""
        result = evaluate_on_tile(self.function, scores, mask)
        result = jnp.broadcast_to(result, scores.shape).astype(scores.dtype)
        if self.function.jaxpr.propagates_nan:
            return result
        return jnp.where(jnp.isnan(scores), scores, result)  # NaN may mark an invalid index


type ScoreMod = ArithmeticMod | FunctionMod


def multiply_by_reciprocal(scores: Array, divisor: Array) -> Array:
    """Return `scores / divisor`, with one division and not one for each pair."""
    return scores * (1 / divisor)


def apply_score_mods(dots: Array, score_mods: Sequence[ScoreMod], mask: Array | bool) -> Array:
    """Return one tile's scores from its dot products, with -inf where `mask` is false.

    A pair whose score is -inf contributes exactly 0 to every gradient. Which pairs those are is
    known only after the last modifier, so the derivative comes from a second, masked evaluation.
    """
    scores = jnp.where(mask, _apply_in_order(dots, score_mods, None), -jnp.inf)
    if not score_mods:
        return scores
    has_gradient = scores != -jnp.inf
    surrogate = _apply_in_order(dots, score_mods, has_gradient)
    return straight_through(scores, stop_gradient_unless(surrogate, has_gradient))


def _apply_in_order(scores: Array, score_mods: Sequence[ScoreMod], mask: Array | None) -> Array:
    for score_mod in score_mods:
        result = score_mod.apply(scores, mask)
        scores = straight_through(_prevent_multiply_add_fusion(result), result)
    return scores


def _prevent_multiply_add_fusion(scores: Array) -> Array:
    """Return `scores`, without a derivative, through an operation that XLA cannot remove.

    XLA would fuse a product and the next sum into one rounding, for only some uses of a score.
    """
    if jnp.iscomplexobj(scores):  # no softmax takes them
        return scores

    def select_nonzero(scores: Array) -> Array:  # faster on a CPU
        return jnp.where(scores == 0, 0, scores)

    def clamp_to_infinity(scores: Array) -> Array:  # reads them once, so a GPU's softmax fuses it
        return jnp.minimum(scores, lax.optimization_barrier(jnp.array(jnp.inf, scores.dtype)))

    constants = lax.stop_gradient(scores)
    return lax.platform_dependent(constants, cpu=select_nonzero, default=clamp_to_infinity)
