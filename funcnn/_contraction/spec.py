"""What a contraction computes: outputs that are sums of products over named axes.

A contraction is linear in each factor of each term. Its JVP, its transpose and its batched form are
therefore contractions too, and this file derives them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax.lax import PrecisionLike

from funcnn._tiling import Axes, Backend, Operation, OutputSpec, get_accumulation_dtype

# The indices of some operands. Their product is summed over the axes that the output lacks, and
# broadcast along the axes that only the output has.
type Term = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ContractionOutput(OutputSpec):
    """An output that is the sum of `terms`."""

    terms: tuple[Term, ...] = ()


class Selector(NamedTuple):
    """An operand of indices. At each of its elements, `axis` takes only the index stored there."""

    operand_index: int
    axis: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContractionSpec(Operation[ContractionOutput]):
    """The axes of each operand, and the outputs to compute from them.

    Attributes:
        dtype: The dtype to which the operands promote.
        precision: As in `lax.dot_general`.
        allows_bfloat16: Whether intermediate results may be rounded to bfloat16.
        selectors: The operands that index an axis, as for `output=`.
        primal_spec: The contraction of which this one is a derivative, if any. Its operands come
            first here, so the planner can reuse one of its intermediate results.
        backend: The value of `use_backend` at tracing.
    """

    dtype: np.dtype
    precision: PrecisionLike = None
    allows_bfloat16: bool = False
    selectors: tuple[Selector, ...] = ()
    primal_spec: ContractionSpec | None = None
    backend: Backend = "xla"

    @property
    def accumulation_dtype(self) -> np.dtype:
        """The dtype of the sums."""
        return get_accumulation_dtype(self.dtype)

    def get_term_axes(self, term: Term, output: OutputSpec | None = None) -> set[str]:
        """Return the axes of the factors of `term`, and those of `output` if it is passed."""
        axes = {axis for index in term for axis in self.operand_axes[index]}
        return axes.union(output.axes) if output else axes

    def get_parallel_axes(self) -> Axes:
        """Return the axes of the selectors' indices."""
        axes = (self.operand_axes[selector.operand_index] for selector in self.selectors)
        return tuple(dict.fromkeys(sum(axes, ())))

    def can_shard(self, axis: str) -> bool:
        """Return whether every term has `axis`. Any other term would be added on every device."""
        if any(axis == selector.axis for selector in self.selectors):
            return False
        return all(
            axis in self.get_term_axes(term, output)
            for output in self.outputs
            for term in output.terms
        )

    def rewrite_terms(self, rewrite: Callable[[Term, ContractionOutput], Iterable[Term]]) -> Self:
        """Replace each term with the terms that `rewrite` returns for it."""
        outputs = []
        for output in self.outputs:
            terms = [new_term for term in output.terms for new_term in rewrite(term, output)]
            outputs.append(output.replace(terms=tuple(terms)))
        return self.replace(outputs=tuple(outputs))

    def derive_jvp(self, primal_indices: Sequence[int]) -> Self:
        """Return the outputs' tangents. Those of the operands at `primal_indices` are appended."""
        tangent_indices = {
            primal_index: tangent_index
            for tangent_index, primal_index in enumerate(primal_indices, len(self.operand_axes))
        }

        def apply_product_rule(term: Term, _: ContractionOutput) -> list[Term]:
            return [
                _replace_factor(term, index, tangent_indices[index])
                for index in term
                if index in tangent_indices
            ]

        tangent_axes = tuple(self.operand_axes[index] for index in primal_indices)
        return self.rewrite_terms(apply_product_rule).replace(
            operand_axes=self.operand_axes + tangent_axes,
            primal_spec=self.replace(primal_spec=None),
        )

    def derive_transpose(self, linear_types: Mapping[int, Any]) -> Self:
        """Return the gradients. In each term, the output's cotangent replaces the linear factor."""
        transpose = super().derive_transpose(linear_types)
        known_indices = self.get_complement_indices(linear_types)
        new_indices = {old: new for new, old in enumerate(known_indices)}
        gradients = []
        for gradient, linear_index in zip(transpose.outputs, linear_types, strict=True):
            terms = [
                tuple(new_indices.get(index, cotangent_index) for index in term)
                for cotangent_index, output in enumerate(self.outputs, len(known_indices))
                for term in output.terms
                if linear_index in term
            ]
            gradients.append(gradient.replace(terms=tuple(terms)))
        selectors = tuple(Selector(new_indices[index], axis) for index, axis in self.selectors)
        return transpose.replace(outputs=tuple(gradients), selectors=selectors)

    def add_batch_axis(self, name: str, dimensions: Sequence[int | None]) -> Self:
        """Add the axis to this contraction and to its primal."""
        primal_spec = self.primal_spec and self.primal_spec.add_batch_axis(name, dimensions)
        return super().add_batch_axis(name, dimensions).replace(primal_spec=primal_spec)


def _replace_factor(term: Term, old_index: int, new_index: int) -> Term:
    return tuple(new_index if index == old_index else index for index in term)
