"""The decorator that jits each layer's `apply`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax

from funcnn import _validation
from funcnn._contraction import make_hashable_precision


def jit_layer[Function: Callable[..., Any]](function: Function) -> Function:
    """Jit `function`, so that its checks run once for each shape, and keep its signature."""
    return cast(Function, _JittedLayer(function))


class _JittedLayer:
    """A jitted function that validates its keyword arguments before `jit` does.

    `jit` would advise making an unknown argument static, and would wrap 64-bit ids around.
    On a plain function, `lower` and `trace` would be copied to whatever wraps it.
    """

    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.jitted = jax.jit(function, static_argnames="precision")
        self._parameter_names = set(inspect.signature(function).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self.jitted(*args)
        return self.jitted(*args, **self._prepare_keywords(kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.jitted.lower(*args, **self._prepare_keywords(kwargs))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self.jitted.trace(*args, **self._prepare_keywords(kwargs))

    def _prepare_keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if unknown_names := sorted(kwargs.keys() - self._parameter_names):
            raise TypeError(
                f"{self.__qualname__}() got an unexpected keyword argument {unknown_names[0]!r}"
            )
        if not isinstance(kwargs.get("output"), jax.ShapeDtypeStruct | None):
            kwargs["output"] = _validation.validate_indices("output", kwargs["output"])
        if "precision" in kwargs:
            kwargs["precision"] = make_hashable_precision(kwargs["precision"])
        return kwargs

    def __get__(self, *owner: Any) -> _JittedLayer:
        """Never bind to an instance. Having this method makes it a function to `help`."""
        return self

    def __reduce__(self) -> str:
        return self.__qualname__
