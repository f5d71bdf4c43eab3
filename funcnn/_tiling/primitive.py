"""JAX primitives whose loops are planned at lowering: the contraction's, and that of `Scores`.

A primitive's only parameter is an `Operation`. Each transformation derives another operation from
it and binds the primitive again. Loops are created at lowering, when the final shapes and the
platform are known and nothing is left to differentiate, so they never store residuals.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from funcnn._tiling import sharding, target
from funcnn._tiling.operation import Operation
from funcnn._tiling.target import PLAIN_DOTS_TARGET, LoweringTarget

type Arrays = Sequence[Array]

is_plain_dots_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def plain_dots() -> Iterator[None]:
    """Make funcnn emit ordinary JAX operations, with no tiling and no memory bound.

    This is for tools that cannot see inside funcnn's primitives, such as `jax.experimental.jet`
    and converters that search for `dot_general`.

    Example:
        >>> params, x = bilinear.init(jax.random.key(0), (3, 3, 2)), jnp.ones(3)
        >>> with funcnn.plain_dots():
        ...     "dot_general" in str(jax.make_jaxpr(bilinear.apply)(params, x, x))
        True
    """
    with is_plain_dots_enabled(True):
        yield


@dataclasses.dataclass
class TiledPrimitive[Op: Operation]:
    """A JAX primitive for one class of operations. Calling it computes an operation's outputs.

    Attributes:
        name: The primitive's name in a jaxpr.
        implementation: Computes an operation with ordinary JAX operations. It runs at lowering.
        jvp_rule: Takes an operation, its operands, and their nonzero tangents by operand index.
            Returns the outputs and their tangents.
    """

    name: str
    implementation: Callable[[Op, Arrays, LoweringTarget], list[Array]]
    jvp_rule: Callable[[Op, Arrays, dict[int, Array]], tuple[Arrays, Arrays]]

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(self.name)
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(_infer_output_types)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        partial_eval.dce_rules[primitive] = _remove_unused_outputs
        mlir.register_lowering(primitive, functools.partial(self._lower, is_cpu=False))
        mlir.register_lowering(primitive, functools.partial(self._lower, is_cpu=True), "cpu")

    def __call__(self, operation: Op, operands: Arrays) -> list[Array]:
        operands = sharding.reshard_operands(operation, operands)
        if not is_plain_dots_enabled.value:
            return self._bind(operation, operands)
        shardings = sharding.get_explicit_shardings(operation, list(map(jax.typeof, operands)))
        return sharding.run_with_shard_map(self._run_untiled, operation, operands, shardings)

    def _bind(self, operation: Operation, operands: Arrays) -> list[Array]:
        return self.primitive.bind(*operands, operation=operation)

    def _run_untiled(self, operation: Any, operands: Arrays) -> list[Array]:
        return self.implementation(operation, operands, PLAIN_DOTS_TARGET)

    def _jvp(self, primals: Arrays, tangents: Arrays, *, operation: Op) -> tuple[Arrays, Arrays]:
        return self.jvp_rule(operation, primals, _select_nonzero(tangents))

    def _transpose(self, cotangents: Arrays, *operands: Any, operation: Op) -> list[Array | None]:
        gradients: list[Array | None] = [None] * len(operands)
        nonzero_cotangents = _select_nonzero(cotangents)
        if not nonzero_cotangents:
            return gradients
        linear_types = {
            index: operand.aval
            for index, operand in enumerate(operands)
            if ad.is_undefined_primal(operand)
        }
        known_operands = [
            operands[index] for index in operation.get_complement_indices(linear_types)
        ]
        transpose = operation.select_outputs(list(nonzero_cotangents)).derive_transpose(
            linear_types
        )
        results = self(transpose, [*known_operands, *nonzero_cotangents.values()])
        for index, result in zip(linear_types, results, strict=True):
            expected_sharding = linear_types[index].sharding
            if jax.typeof(result).sharding.spec != expected_sharding.spec:
                result = jax.reshard(result, expected_sharding)
            gradients[index] = result
        return gradients

    def _batch(
        self, _: object, operands: Arrays, dimensions: Sequence[int | None], *, operation: Op
    ) -> tuple[Arrays, Sequence[int | None]]:
        if all(dimension is None for dimension in dimensions):
            return self._bind(operation, operands), [None] * len(operation.outputs)
        used_names = sum(operation.operand_axes, ())
        names = (f"vmap{number}" for number in itertools.count())
        name = next(name for name in names if name not in used_names)
        batched = operation.add_batch_axis(name, dimensions)
        return self(batched, operands), [output.axes.index(name) for output in batched.outputs]

    def _lower(self, context: Any, *ir_operands: Any, operation: Op, is_cpu: bool) -> Any:
        types = context.avals_in

        def compute_outputs(*operands: Array) -> list[Array]:
            # Under `shard_map` the primitive is lowered again, with the shapes of one shard.
            if shardings := sharding.choose_shardings(operation, types):
                return sharding.run_with_shard_map(self._bind, operation, operands, shardings)
            return self.implementation(operation, operands, get_lowering_target(context, is_cpu))

        # An operand that was created outside the mesh must get it too. The axes along which an
        # operand varies inside `shard_map` matter only to derivatives, so they are dropped.
        mesh = sharding.get_mesh(types)
        types_on_mesh = [
            ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding.update(mesh=mesh))
            for aval in types
        ]
        context_on_mesh = context.replace(avals_in=types_on_mesh)
        with jax.sharding.use_abstract_mesh(mesh), _override_jax_config(operation, types):
            return mlir.lower_fun(compute_outputs)(context_on_mesh, *ir_operands)


def _select_nonzero(tangents: Arrays) -> dict[int, Array]:
    """Return the tangents or cotangents that are not symbolic zeros, by their index."""
    return {index: each for index, each in enumerate(tangents) if type(each) is not ad.Zero}


def _infer_output_types(*types: ShapedArray, operation: Operation) -> list[ShapedArray]:
    sizes = operation.get_sizes(types)
    return [
        types[0].update(
            shape=tuple(sizes[axis] for axis in output.axes),
            dtype=output.dtype,
            weak_type=False,
            sharding=sharding.get_sharding(output.axes, operation, types),
        )
        for output in operation.outputs
    ]


def _remove_unused_outputs(
    is_used: list[bool], _: object, equation: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    """Eliminate dead outputs. XLA cannot do so once they share a loop with the others."""
    used_indices = list(itertools.compress(itertools.count(), is_used))
    if not used_indices:
        return [False] * len(equation.invars), None
    operation = equation.params["operation"].select_outputs(used_indices)
    if len(operation.outputs) < len(is_used):
        outvars = [equation.outvars[index] for index in used_indices]
        equation = equation.replace(params={"operation": operation}, outvars=outvars)
    return [True] * len(equation.invars), equation


@contextlib.contextmanager
def _override_jax_config(operation: Operation, types: Sequence[ShapedArray]) -> Iterator[None]:
    """Trace an operation's implementation independently of JAX's options at lowering."""
    has_x64_operand = any(
        jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) != aval.dtype
        for aval in types
    )
    with (
        jax.enable_x64(operation.is_x64 or has_x64_operand or jax.enable_x64.value),
        jax.default_matmul_precision(None),  # the operation holds the default at tracing
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def get_lowering_target(context: Any, is_cpu: bool) -> LoweringTarget:
    """Return where the primitive with this lowering context will run."""
    module_context = context.module_context
    device_count = sharding.count_auto_devices(context.avals_in, module_context.axis_context)
    # Unlike CPU devices, each accelerator has memory of its own.
    hardware = target.CPU if is_cpu else target.ACCELERATOR.scale_budgets(device_count or 1)
    # JAX does not specify which of the back end's devices will run the program.
    devices = module_context.backend.devices() if module_context.backend else []
    capabilities = frozenset(getattr(device, "compute_capability", None) for device in devices)
    is_exported = module_context.lowering_parameters.for_export
    return LoweringTarget(hardware, is_cpu, device_count, is_exported, capabilities)
