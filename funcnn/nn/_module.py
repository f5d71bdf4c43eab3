"""`Module`, the base class of layers and models."""

import copy
import copyreg
import reprlib
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from funcnn import _trace_cache, _validation
from funcnn._tracing import get_caching_trace, is_eager
from funcnn.nn import _state
from funcnn.nn._arrays import (
    Placement,
    convert_array,
    copy_to_jax,
    export_array,
    is_foreign_array,
    resolve_device,
)
from funcnn.nn._attribute_checks import (
    check_class_body,
    check_replaced_fields,
    find_referenced_arrays,
)
from funcnn.nn._base import (
    ModuleBase,
    ParameterWrapper,
    allocate_module,
    check_no_lost_updates,
    get_metadata,
    get_raw_attribute,
    invalidate_traces,
    make_lost_update_error,
)
from funcnn.nn._buffers import BufferHistory
from funcnn.nn._pickles import make_picklable
from funcnn.nn._pytree import FlattenedModule, register_module_class
from funcnn.nn._traversal import format_path, iter_leaves, iter_modules, update_children


def Parameter(array: ArrayLike) -> Array:  # noqa: N802
    """Mark an array, so that assigning it to a module's attribute registers a copy of it.

    Example:
        >>> model = nn.Module()
        >>> model.scale = nn.Parameter(jnp.ones(3))
        >>> list(model.state_dict())
        ['scale']
    """
    array_copy = None if array is None else copy_to_jax(array)
    return cast(Array, ParameterWrapper(array_copy, is_assigned=True))


def _reduce_parameter(wrapper: ParameterWrapper) -> tuple:
    """Pickle a parameter through its public constructor."""
    return Parameter, (None,), (None, {"array": wrapper.array, "is_assigned": False})


copyreg.pickle(ParameterWrapper, _reduce_parameter)


class Module(ModuleBase):
    """A pytree whose leaves are its parameters. Subclass it and write `forward`.

    Parameters are the arrays registered with `nn.Parameter` or `new_param`. Any other array is
    a buffer, which is saved but not trained. Lists, dicts and configs may hold submodules.

    Example:
        >>> class Scale(nn.Module):
        ...     def __init__(self, size):
        ...         self.scale = nn.Parameter(jnp.ones(size))
        ...
        ...     def forward(self, x):
        ...         return self.scale * x
        >>> jax.grad(lambda model: model(jnp.array([3.0, 4.0])).sum())(Scale(2)).scale.tolist()
        [3.0, 4.0]
    """

    training: bool

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_class_body(cls)
        register_module_class(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        check_replaced_fields(cls, kwargs)
        # It is set here, so that `eval()` followed by `train()` restores the treedef.
        training = getattr(cls, "training", True) is not False
        return update_children(allocate_module(cls), {"training": training})

    def __init__(self) -> None:
        """Start with no parameters. A subclass need not call this."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_traced_copy = get_raw_attribute(self, "_metadata").is_traced_copy
        if not is_traced_copy and (not _trace_cache.version or is_eager()):
            return get_raw_attribute(self, "forward")(*args, **kwargs)
        buffers = _state.get_buffers(self) if is_traced_copy else {}
        with _trace_cache.versioned_scope():
            result = self.forward(*args, **kwargs)
        for key, buffer in _state.get_buffers(self).items() if buffers else ():
            if buffers.get(key, buffer) is not buffer:
                raise make_lost_update_error(key)
        return result

    def new_param(self, name: str, array: ArrayLike | None) -> None:
        """Register a copy of `array` as the parameter `name`. `None` is a disabled parameter."""
        if not isinstance(name, str) or not name or "." in name or hasattr(Module, name):
            raise ValueError(f"a parameter cannot be named {name!r}")
        self._assign(name, wrap_parameter(array))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Yield each module once, with its dotted name. This one comes first, named `""`."""
        return ((prefix[:-1], module) for prefix, module in iter_modules(self))

    def modules(self) -> Iterator[Module]:
        """Yield each module once, starting with this one."""
        return (module for _, module in iter_modules(self))

    def train(self, mode: bool = True) -> Self:
        """Set `training` on every module, in place, and return this one."""
        mode = _validation.validate_flag("mode", mode)
        for _, module in iter_modules(self):
            if module.training != mode:
                module._assign("training", mode)
        return self

    def eval(self) -> Self:
        """Set `training` to false on every module, in place, and return this one."""
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        """Yield each parameter once, with its dotted name."""
        entries = _state.list_entries(self)
        return ((entry.keys[0], entry.array) for entry in entries if not entry.is_buffer)

    def parameters(self) -> Iterator[Array]:
        """Yield each parameter once."""
        return (array for _, array in self.named_parameters())

    def with_parameters(
        self, parameters: Mapping[str, Any], buffers: Mapping[str, Any] | None = None
    ) -> Self:
        """Return a copy with these parameters and buffers, by dotted name. They may be traced."""
        result = jax.tree.map(lambda leaf: leaf, self)
        entries = _state.list_entries(result)
        _state.substitute_arrays(entries, parameters, is_buffer=False)
        _state.substitute_arrays(entries, buffers or {}, is_buffer=True)
        return result

    def state_dict(self, *, layout: _state.Layout = None) -> dict[str, Array]:
        """Return the parameters and buffers as a flat dict with dotted names.

        With `layout="torch"`, a `Linear` is `weight (out, in)` and `bias (out,)`, and a shared
        submodule appears under each of its names.
        """
        return {
            key: export_array(entry.to_layout(entry.array))
            for entry in _state.list_entries(self, layout, lambda prefix: layout is not None)
            for key in entry.keys
        }

    def load_state_dict(
        self, state: Mapping[str, Any], strict: bool = True, *, layout: _state.Layout = None
    ) -> _state.UnmatchedKeys:
        """Copy in JAX, NumPy or PyTorch arrays, keeping this module's dtypes and sharding.

        One exception lists every error, and the module is then unchanged. A buffer may be missing.
        With `strict=False`, one matching key suffices. Returns the missing and unexpected keys.
        """
        return _state.load_state(self, state, layout, _validation.validate_flag("strict", strict))

    def to(
        self, device: Placement | DTypeLike | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """Move the parameters and buffers and cast the floating-point ones, in place.

        `device` is a `jax.Device`, a `Sharding`, or a name such as `"cpu"` or `"cuda:1"`.
        A dtype may come first, as in `to("bfloat16")`. Returns the module.
        """
        if dtype is None and (isinstance(device, type | np.dtype) or device in np.sctypeDict):
            dtype = cast(DTypeLike, device)
            device = None
        placement = resolve_device(device)
        new_dtype = None if dtype is None else _validation.resolve_parameter_dtype(dtype)
        updates = _state.compute_updates(
            _state.list_entries(self),
            lambda entry: convert_array(entry.array, placement, new_dtype),
        )
        _state.apply_updates(self, updates, is_conversion=True)
        return self

    def extra_repr(self) -> str:
        """Return the configuration that `repr` shows."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        body = self.extra_repr()
        if children := self._get_repr_children():
            lines = [f"({name}): {getattr(child, '__name__', child)!s}" for name, child in children]
            indented = textwrap.indent("\n".join([body, *lines]).lstrip(), "  ")
            body = f"\n{indented}\n"
        return f"{type(self).__name__}({body})"

    def _get_repr_children(self) -> list:
        return [
            (format_path(*path), leaf)
            for path, leaf in iter_leaves(self)
            if isinstance(leaf, Module)
        ]

    if not TYPE_CHECKING:  # or type checkers would accept any misspelled attribute

        def __setattr__(self, name, value):
            if isinstance(vars(self).get(name), ParameterWrapper):
                if isinstance(value, Module | list | dict):
                    raise TypeError(f"{name} is a parameter and takes an array, got {value!r}")
                if isinstance(value, ParameterWrapper) or is_foreign_array(value):
                    value = wrap_parameter(value)
                else:  # it need not be an array: an Optax mask has booleans there
                    value = ParameterWrapper(value, is_assigned=True)
            self._assign(name, value)

    def _assign(self, name: str, value: Any) -> None:
        """Validate and store an attribute. A parameter comes in its wrapper."""
        flattened = FlattenedModule(update_children(Module(), {name: value}))
        find_referenced_arrays.cache_clear()  # a closure may change later
        check_no_lost_updates(self, flattened.parameters + flattened.constants)
        # Under an eager `grad` or `vmap`, a buffer is concrete, but would still be discarded.
        if (
            get_metadata(self).is_traced_copy
            and isinstance(value, Array)
            and not get_caching_trace()
        ):
            raise make_lost_update_error(name)
        invalidate_traces(self, name)
        object.__setattr__(self, name, value)
        _state.record_buffers(self, {name: value})

    def __delattr__(self, name: str) -> None:
        invalidate_traces(self, name)
        object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        _state.record_buffers(self, vars(self))
        state = dict(vars(self))
        if get_metadata(self).history.is_modified:
            state["_has_modified_buffers"] = True
        return state

    def __reduce__(self) -> tuple:
        state = make_picklable(self.__getstate__())
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.keys() == {"parameters", "attributes"}:  # the format of versions 0.2 and 0.3
            parameters = state["parameters"]
            wrappers = {name: ParameterWrapper(parameters[name]) for name in parameters}
            state = wrappers | state["attributes"]
        get_metadata(self).history = BufferHistory({}, state.pop("_has_modified_buffers", False))
        update_children(self, state)
        _state.record_buffers(self, state)

    def __copy__(self) -> Self:
        return update_children(allocate_module(type(self), get_metadata(self).history), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy of a function or a sentinel would differ from it, so only state is copied.
        for _, leaf in iter_leaves(self):
            has_state = hasattr(type(leaf), "__setstate__") and not callable(leaf)
            if not has_state and not isinstance(leaf, ParameterWrapper | Module | Array):
                memo[id(leaf)] = leaf
        result = memo[id(self)] = allocate_module(type(self), get_metadata(self).history)
        return update_children(result, copy.deepcopy(vars(self), memo))


def wrap_parameter(value: Any) -> Any:
    """Return `value` as `nn.Parameter` does, unless it is already wrapped."""
    return value if isinstance(value, ParameterWrapper) else Parameter(value)


register_module_class(Module)
