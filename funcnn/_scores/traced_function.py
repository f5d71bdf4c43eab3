"""Tracing a user's function of one pair, as `map` and `mask` take it.

It is traced once, on scalars. Each array that it closes over becomes an operand of the reduction,
and so gets a gradient. `jaxpr_interpreter.py` evaluates the traced equations on a tile.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from funcnn import _validation
from funcnn._scores.axis_names import STATIC, BatchedArray, pytree_dataclass
from funcnn._tiling import get_accumulation_dtype
from funcnn._tracing import get_caching_trace, mark_trace_uncached

# For these primitives, a jaxpr's text determines its derivatives.
LAX_PRIMITIVES = {value for value in vars(lax).values() if isinstance(value, Primitive)}
# The result of each of these is NaN if any input is.
NAN_PROPAGATING_PRIMITIVES = {
    lax.abs_p,
    lax.add_p,
    lax.div_p,
    lax.exp_p,
    lax.log_p,
    lax.mul_p,
    lax.neg_p,
    lax.sqrt_p,
    lax.sub_p,
    lax.tanh_p,
}
EMPTY_MESH = jax.sharding.AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class HashableJaxpr:
    """A function's equations. Functions with equal traces have equal keys, and compile once.

    Attributes:
        cache_key: Equal only for functions with the same values and derivatives.
        temporaries_per_score: The temporary elements that the function may hold for each pair.
        propagates_nan: Whether the result is certain to be NaN if the first argument is.
        inputs: The closed-over arrays, then the score if it is an argument, then the others.
    """

    cache_key: Hashable
    temporaries_per_score: int
    propagates_nan: bool
    inputs: Sequence[Var] = dataclasses.field(compare=False)
    equations: Sequence[JaxprEqn] = dataclasses.field(compare=False)
    outputs: Sequence[Var | Literal] = dataclasses.field(compare=False)


@pytree_dataclass
class TracedFunction:
    """A function of scalars, the arrays that it closes over, and those of its arguments."""

    jaxpr: HashableJaxpr = dataclasses.field(metadata=STATIC)
    closed_over_arrays: tuple[BatchedArray, ...]
    argument_arrays: tuple[BatchedArray, ...]


def trace_function(
    function: Callable, argument_arrays: Sequence[BatchedArray], score_dtype: np.dtype | None
) -> tuple[TracedFunction, Any]:
    """Return the traced function, and the shape and dtype of its result.

    Args:
        function: Takes a score, if there is one, and an element of each of `argument_arrays`.
        argument_arrays: Arrays with the axes of the scores.
        score_dtype: The dtype of the score, or `None` for a mask's function, which takes none.
    """
    scalar_types = _get_scalar_types(argument_arrays, score_dtype)
    is_caller_cached = get_caching_trace() is not None

    # JAX would reuse an earlier trace of `function` itself, with the values that it closed over.
    def call_function(*arguments: Array) -> Any:
        with contextlib.nullcontext() if is_caller_cached else mark_trace_uncached():
            return function(*arguments)

    # A tile function runs outside the mesh. Disabling `jit` inlines the functions of `jnp`.
    mesh = jax.sharding.get_abstract_mesh()
    with (
        jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else EMPTY_MESH),
        jax.disable_jit(),
    ):
        closed_jaxpr, result_type = jax.make_jaxpr(call_function, return_shape=True)(*scalar_types)
        cache_key = _make_cache_key(closed_jaxpr, scalar_types)
    jaxpr = closed_jaxpr.jaxpr
    constants = {
        variable: _validation.validate_constant("a closed-over array", value)
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True)
    }
    equations = _hoist_collectives(jaxpr, constants)
    inputs = [*constants, *jaxpr.invars]
    hashable = HashableJaxpr(
        cache_key, _count_elements(jaxpr), _propagates_nan(jaxpr), inputs, equations, jaxpr.outvars
    )
    closed_over_arrays = tuple(map(_name_closed_over_axes, constants.values()))
    return TracedFunction(hashable, closed_over_arrays, tuple(argument_arrays)), result_type


def _get_scalar_types(
    argument_arrays: Sequence[BatchedArray], score_dtype: np.dtype | None
) -> list[jax.ShapeDtypeStruct]:
    scalar_types = [] if score_dtype is None else [jax.ShapeDtypeStruct((), score_dtype)]
    for argument in argument_arrays:
        array_type = jax.typeof(argument.array)
        dtype = (
            array_type.dtype if score_dtype is None else get_accumulation_dtype(array_type.dtype)
        )
        scalar_types.append(jax.ShapeDtypeStruct((), dtype, weak_type=array_type.weak_type))
    return scalar_types


def _name_closed_over_axes(value: Any) -> BatchedArray:
    """Name the axes so that they are never tiled, and have one size wherever they occur."""
    array = jnp.asarray(value)
    return BatchedArray(array, tuple(f"axis {i} of {size}" for i, size in enumerate(array.shape)))


def _hoist_collectives(jaxpr: Jaxpr, constants: dict[Var, Any]) -> list[JaxprEqn]:
    """Evaluate operations over named axes now, since those names are unbound at lowering.

    Their results are added to `constants`, and the remaining equations are returned.
    """
    if not _uses_named_axis(jaxpr):
        return jaxpr.eqns
    remaining_equations = []
    for equation in jaxpr.eqns:
        if all(isinstance(atom, Literal) or atom in constants for atom in equation.invars):
            inputs = [x.val if isinstance(x, Literal) else constants[x] for x in equation.invars]
            constants.update(zip(equation.outvars, bind_equation(equation, inputs), strict=True))
        elif _uses_named_axis(equation) and equation.primitive.name != "pvary":
            raise TypeError(
                f"{equation.primitive} uses a named axis and depends on the pair; compute "
                "collectives and lax.axis_index outside the function, and close over the result"
            )
        else:
            remaining_equations.append(equation)
    return remaining_equations


def _uses_named_axis(code: Jaxpr | JaxprEqn) -> bool:
    return any(type(effect).__name__ == "NamedAxisEffect" for effect in code.effects)


def bind_equation(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Array]:
    """Apply the primitive of `equation` to `inputs`, and return its results."""
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def has_nested_jaxpr(equation: JaxprEqn) -> bool:
    """Return whether `equation` contains other equations, as `cond` and `scan` do."""
    return bool(list(jaxprs_in_params(equation.params)))


def _count_elements(jaxpr: Jaxpr) -> int:
    """Count the result, and the elements of each non-scalar that depends on the arguments."""
    dependent = set(jaxpr.invars)
    element_count = 1
    for equation in jaxpr.eqns:
        variables = [atom for atom in equation.invars if isinstance(atom, Var)]
        if dependent.isdisjoint(variables):
            continue
        dependent.update(equation.outvars)
        if has_nested_jaxpr(equation):  # each pair gets a copy of what such an equation reads
            dependent.update(variables)
            element_count += sum(map(_count_elements, jaxprs_in_params(equation.params)))
    types: list[Any] = [variable.aval for variable in dependent]
    return element_count + sum(aval.size for aval in types if aval.ndim)


def _propagates_nan(jaxpr: Jaxpr) -> bool:
    """Return whether NaN in the first argument is certain to reach the result."""
    nan_variables = list(jaxpr.invars[:1])
    for equation in jaxpr.eqns:
        has_nan_input = any(atom in nan_variables for atom in equation.invars)
        if has_nan_input and equation.primitive in NAN_PROPAGATING_PRIMITIVES:
            nan_variables += equation.outvars
    return any(atom in nan_variables for atom in jaxpr.outvars)


def _make_cache_key(closed_jaxpr: Any, scalar_types: list[jax.ShapeDtypeStruct]) -> Hashable:
    """Return the text of the function and, if it may have a custom derivative, of its gradient."""
    text = _format_jaxpr(closed_jaxpr)
    equations = closed_jaxpr.eqns
    if all(each.primitive in LAX_PRIMITIVES and not has_nested_jaxpr(each) for each in equations):
        return text

    def compute_scalar(constants: list[Array], scalars: list[Array]) -> Array:
        result = jax.core.eval_jaxpr(closed_jaxpr.jaxpr, constants, *scalars)[0]
        return jnp.array(result, float).sum()

    compute_gradient = jax.grad(compute_scalar, (0, 1), allow_int=True)
    try:
        gradient_jaxpr = jax.make_jaxpr(compute_gradient)(closed_jaxpr.consts, scalar_types)
    except ValueError, NotImplementedError:  # some operation has no derivative
        return object()
    if any(isinstance(constant, jax.core.Tracer) for constant in gradient_jaxpr.consts):
        raise TypeError(
            "a custom_jvp or custom_vjp inside the function closes over a traced value; "
            "pass that value to it as an argument"
        )
    if "callback" in text:  # whose Python function the text does not identify
        return object()
    return text + _format_jaxpr(gradient_jaxpr, *gradient_jaxpr.consts)


def _format_jaxpr(closed_jaxpr: Any, *constants: Any) -> str:
    """Return the text of a jaxpr, and the bytes of its literals, which the text may abbreviate."""
    atoms = [atom for equation in closed_jaxpr.eqns for atom in equation.invars]
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    return f"{closed_jaxpr} {[np.asarray(value).tobytes() for value in (*literals, *constants)]}"
