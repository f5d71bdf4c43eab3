"""What the layer classes share: initializing and validating params, and calling a pure layer."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
from jax import Array
from jax.typing import ArrayLike

from funcnn import _layer, _random
from funcnn._params import Initializer, Params
from funcnn._scores import Scores
from funcnn.nn._arrays import match_dtype_and_sharding
from funcnn.nn._base import ParameterWrapper, get_raw_attribute, record_read
from funcnn.nn._module import Module, wrap_parameter


def get_params(layer: Layer, is_read_recorded: bool = True) -> Params:
    """Return the params of the pure layer, without those that are disabled."""
    attributes = get_raw_attribute(layer, "__dict__")
    params = {}
    for name in type(layer)._pure_layer.LAYOUT:
        if is_read_recorded:
            record_read(layer, name)
        if name in attributes and (array := attributes[name].array) is not None:
            params[name] = array
    return params


def apply_layer(layer: Layer, *inputs: ArrayLike) -> Array:
    """Apply the pure layer. Only a traced call records its reads, which would slow a small one."""
    result = type(layer)._pure_layer.apply.jitted(get_params(layer, False), *inputs)
    if isinstance(result, jax.core.Tracer):
        get_params(layer)
    return result


class Layer(Module):
    """A class around a pure layer, which a subclass describes in the four attributes below."""

    _pure_layer: ClassVar[Any]  # its Python module
    _shape_names: ClassVar[tuple] = _layer.SIZE_NAMES  # the sizes in `shapes`
    _option_names: ClassVar[tuple] = ()  # further sizes that `init` takes
    _parameter_flags: ClassVar = {"bias": "bias"}  # each flag of `init`, and its parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if "bias" in kwargs and "use_bias" in vars(cls).get("_parameter_flags", ()):
            raise TypeError("Linear() got an unexpected keyword argument 'bias'; pass use_bias")
        return super().__new__(cls, **kwargs)

    def _initialize(
        self, shapes: tuple, device: Any, key: Array | None, **init_kwargs: Any
    ) -> None:
        """Create the parameters with the pure layer's `init`, which validates the arguments."""
        key = _random.resolve_key(key)
        params = self._pure_layer.init(key, shapes, **init_kwargs)
        arguments = dict(zip(self._shape_names, shapes, strict=True), **init_kwargs)
        for name in self._shape_names + self._option_names:
            vars(self)[name] = int(arguments[name])
        for name in self._pure_layer.LAYOUT:
            vars(self)[name] = ParameterWrapper(params.get(name), is_assigned=True)
        if self._is_overridden("reset_parameters", "_init_params"):
            weight_init = init_kwargs["weight_init"]
            with _random.use_key(key):  # an override need not take `weight_init`
                self.reset_parameters(**{"weight_init": weight_init} if weight_init else {})
        self.to(device, next(iter(params.values())).dtype)

    def _is_overridden(self, *method_names: str) -> bool:
        """Return whether a user's subclass overrides any of these methods."""
        base = next(cls for cls in type(self).__mro__ if "_pure_layer" in vars(cls))
        return any(getattr(type(self), name) is not getattr(base, name) for name in method_names)

    def reset_parameters(
        self, *, key: Array | None = None, weight_init: Initializer | None = None
    ) -> None:
        """Initialize the parameters again, in place, keeping their dtype and sharding."""
        previous = self._get_unstacked_params()
        with _random.use_key(_random.resolve_key(key)):
            if weight_init:
                self._sample_params(weight_init)
            else:
                self._init_params()
        for name, array in get_params(self).items():  # an override may have used another dtype
            setattr(self, name, match_dtype_and_sharding(previous.get(name, array), array))

    def _init_params(self) -> None:
        self._sample_params(None)

    def _sample_params(self, weight_init: Initializer | None) -> None:
        previous = self._get_unstacked_params()
        params = self._pure_layer.init(
            _random.resolve_key(None),
            [getattr(self, name) for name in self._shape_names],
            dtype=next(iter(previous.values())).dtype,
            weight_init=weight_init,
            **self._get_options(),
        )
        for name, array in params.items():
            setattr(self, name, match_dtype_and_sharding(previous[name], array))

    def _get_unstacked_params(self) -> Params:
        params = get_params(self)
        for name, array in params.items():
            if array.ndim > len(self._pure_layer.LAYOUT[name]):
                raise ValueError(
                    f"{name} has the shape {array.shape} of a stack of layers; initialize each "
                    "layer under jax.vmap, with a key of its own"
                )
        return params

    def _get_options(self) -> dict[str, Any]:
        options = {
            flag: getattr(self, name) is not None for flag, name in self._parameter_flags.items()
        }
        return options | {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        """Return the constructor's sizes and options."""
        arguments = {name: getattr(self, name) for name in self._shape_names} | self._get_options()
        return ", ".join(f"{name}={value}" for name, value in arguments.items())

    if not TYPE_CHECKING:  # or type checkers would accept any misspelled attribute

        def __getattr__(self, name):
            try:
                return get_raw_attribute(self, name)
            except AttributeError as error:
                parameter_names = ", ".join(type(self)._pure_layer.LAYOUT)
                raise AttributeError(f"{error}; its parameters are {parameter_names}") from error

    def _assign(self, name: str, value: Any) -> None:
        """Accept only parameters, of an unchanged shape. A subclass may add attributes."""
        layout = self._pure_layer.LAYOUT
        previous = getattr(self, name, None)
        size_names = self._shape_names + self._option_names
        is_resized = name in size_names and previous not in (None, value)
        if name in layout:
            value = wrap_parameter(value)
            # A stack of layers from `vmap` has further leading axes.
            expected_shape, shape = (
                getattr(array, "shape", ())[-len(layout[name]) :]
                for array in (previous, value.array)
            )
            if expected_shape and shape and shape != expected_shape:
                raise ValueError(
                    f"{name} must have shape {expected_shape}, got {value.array.shape}"
                )
        elif is_resized or (name != "training" and "_pure_layer" in vars(type(self))):
            raise AttributeError(
                f"cannot assign {name}: a {type(self).__name__}'s sizes are fixed, and its "
                f"parameters are {', '.join(layout)}. Other attributes need a subclass"
            )
        super()._assign(name, value)


class TwoInputLayer(Layer):
    """A class around a pure layer with two inputs."""

    in1_features: int
    in2_features: int
    out_features: int
    bias: Array | None

    def forward(self, x1: ArrayLike, x2: ArrayLike, *, output: ArrayLike | None = None) -> Array:
        """Score corresponding rows: `(*, in1)` and `(*, in2)` give `(*, out)`.

        `output` has an index for each row of `x1`, to compute only that output.
        """
        if output is None:
            return apply_layer(self, x1, x2)
        return self._pure_layer.apply(get_params(self), x1, x2, output=output)

    def pairwise(self, x1: ArrayLike, x2: ArrayLike, *, output: ArrayLike | None = None) -> Array:
        """Score all pairs: `(*, n, in1)` and `(*, m, in2)` give `(*, n, m, out)`.

        If a subclass overrides `forward`, this maps that method over the pairs.
        """
        if not self._is_overridden("forward", "__call__"):
            return self._pure_layer.pairwise(get_params(self), x1, x2, output=output)
        return _layer.map_over_pairs(self, x1, x2, output)

    def scores(self, x1: ArrayLike, x2: ArrayLike, *, output: ArrayLike | None = None) -> Scores:
        """Return what `pairwise` would, as `funcnn.Scores`, which never stores the scores."""
        if self._is_overridden("forward", "__call__") and not self._is_overridden("scores"):
            raise TypeError(
                f"{type(self).__name__} overrides forward, which scores would ignore; override "
                "scores too, as in `def scores(self, *xs): return super().scores(*xs)`"
            )
        return self._pure_layer.scores(get_params(self), x1, x2, output=output)

    if TYPE_CHECKING:
        __call__ = forward
