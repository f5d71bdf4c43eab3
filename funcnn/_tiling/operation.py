"""The description of an operation to tile: the axes of its operands and outputs."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from funcnn._tiling.axes import Axes, remove_axes


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """One output of an operation, to which each tile or device contributes a partial result.

    Attributes:
        axes: The output's axes.
        dtype: The dtype to which the output is rounded, once, after the last tile.
        init_value: Its value before the first tile: a number, or a tuple along the last axis.
        combine_fn: Combines two partial results. Only `operator.add` is differentiable.
    """

    axes: Axes
    dtype: np.dtype
    _: dataclasses.KW_ONLY
    init_value: float | tuple[float, ...] = 0
    combine_fn: Callable[[Array, Array], Array] = operator.add

    replace = dataclasses.replace


@dataclasses.dataclass(frozen=True)
class Operation[Output: OutputSpec]:
    """A computation over named axes: a `ContractionSpec` or a `TiledReduction`.

    It holds no arrays, so it can be the parameter of a primitive. Each JAX transformation derives
    another operation of the same class from it.

    Attributes:
        operand_axes: The axes of each operand.
        outputs: The specification of each output.
        extra_sizes: The name and size of each axis that no operand has.
        is_x64: The value of `jax_enable_x64` at tracing, which may differ at lowering.
    """

    operand_axes: tuple[Axes, ...]
    outputs: tuple[Output, ...]
    _: dataclasses.KW_ONLY
    extra_sizes: tuple[tuple[str, int], ...] = ()
    is_x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    replace = dataclasses.replace

    def get_sizes(self, operands: Sequence[Array | ShapedArray]) -> dict[str, int]:
        """Return the size of each axis, from the shapes of `operands`."""
        sizes = dict(self.extra_sizes)
        for axes, operand in zip(self.operand_axes, operands, strict=True):
            sizes.update(zip(axes, operand.shape, strict=True))
        return sizes

    def add_batch_axis(self, name: str, dimensions: Sequence[int | None]) -> Self:
        """Return the operation under `vmap`.

        Args:
            name: The new axis, which comes first in every output.
            dimensions: Its index in each operand, or `None` where the operand lacks it.
        """
        operand_axes = tuple(
            axes if dimension is None else (*axes[:dimension], name, *axes[dimension:])
            for axes, dimension in zip(self.operand_axes, dimensions, strict=False)
        )
        outputs = tuple(output.replace(axes=(name, *output.axes)) for output in self.outputs)
        return self.replace(operand_axes=operand_axes, outputs=outputs)

    def select_outputs(self, indices: Sequence[int]) -> Self:
        """Return the operation with only the outputs at `indices`."""
        return self.replace(outputs=tuple(self.outputs[index] for index in indices))

    def derive_transpose(self, linear_types: Mapping[int, Any]) -> Self:
        """Return the operation that computes the cotangents of the linear operands.

        Its operands are the other operands, followed by the cotangents of the outputs.

        Args:
            linear_types: The shape and dtype of each linear operand, by its index.
        """
        operand_axes = [
            self.operand_axes[index] for index in self.get_complement_indices(linear_types)
        ]
        operand_axes += [output.axes for output in self.outputs]
        output_class = type(self.outputs[0])
        outputs = []
        sizes = dict(self.extra_sizes)
        for index, linear_type in linear_types.items():
            outputs.append(output_class(self.operand_axes[index], linear_type.dtype))
            sizes.update(zip(self.operand_axes[index], linear_type.shape, strict=True))
        extra_axes = remove_axes(sizes, sum(operand_axes, ()))
        return self.replace(
            operand_axes=tuple(operand_axes),
            outputs=tuple(outputs),
            extra_sizes=tuple((axis, sizes[axis]) for axis in extra_axes),
        )

    def get_complement_indices(self, indices: Mapping[int, Any]) -> list[int]:
        """Return the indices of the operands that are not among `indices`."""
        return [index for index in range(len(self.operand_axes)) if index not in indices]

    def get_parallel_axes(self) -> Axes:
        """Return the axes to shard on an auto mesh, where JAX does not specify a sharding."""
        raise NotImplementedError

    def can_shard(self, axis: str) -> bool:
        """Return whether each device may take a slice of `axis` and compute a partial result."""
        return axis in self.get_parallel_axes()
