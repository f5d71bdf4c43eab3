"""The layer classes. Each holds the params of a pure layer and calls it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from funcnn import _random, biaffine, bilinear, grouped, linear, lowrank
from funcnn._params import Initializer
from funcnn.nn._arrays import Placement
from funcnn.nn._base_layers import Layer, TwoInputLayer, apply_layer


class Bilinear(TwoInputLayer):
    """`y[k] = x1 · weight[k] · x2 + bias[k]`, as in `funcnn.bilinear`.

    `device` is a `jax.Device`, a `Sharding` or a name such as `"cuda:1"`. Without `key`, the
    parameters use the global PRNG state, which `funcnn.manual_seed` resets.

    Example:
        >>> layer = nn.Bilinear(64, 64, 1)
        >>> layer(funcnn.randn(8, 64), funcnn.randn(8, 64)).shape
        (8, 1)
    """

    _pure_layer: ClassVar = bilinear

    weight: Array

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        *,
        key: Array | None = None,
        weight_init: Initializer | None = None,
    ) -> None:
        shapes = (in1_features, in2_features, out_features)
        self._initialize(shapes, device, key, bias=bias, dtype=dtype, weight_init=weight_init)


class Biaffine(TwoInputLayer):
    """A bilinear layer plus `weight1[k] · x1 + weight2[k] · x2`, as in `funcnn.biaffine`.

    It takes `Bilinear`'s arguments, and `linear1=False` or `linear2=False` to leave a term out.

    Example:
        >>> layer = nn.Biaffine(4, 6, 7, linear2=False)
        >>> layer.pairwise(funcnn.randn(2, 3, 4), funcnn.randn(2, 5, 6)).shape
        (2, 3, 5, 7)
    """

    _pure_layer: ClassVar = biaffine
    _parameter_flags: ClassVar = {"bias": "bias", "linear1": "weight1", "linear2": "weight2"}

    weight: Array
    weight1: Array | None
    weight2: Array | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        *,
        linear1: bool = True,
        linear2: bool = True,
        key: Array | None = None,
        weight_init: Initializer | None = None,
    ) -> None:
        shapes = (in1_features, in2_features, out_features)
        self._initialize(
            shapes,
            device,
            key,
            bias=bias,
            dtype=dtype,
            weight_init=weight_init,
            linear1=linear1,
            linear2=linear2,
        )


class LowRankBilinear(TwoInputLayer):
    """`((x1 @ factor1) * (x2 @ factor2)) @ factor_out + bias`, as in `funcnn.lowrank`.

    It takes `Bilinear`'s arguments, and needs `rank=`.

    Example:
        >>> nn.LowRankBilinear(30, 40, 5, rank=8).factor1.shape
        (30, 8)
    """

    _pure_layer: ClassVar = lowrank
    _option_names = ("rank",)

    rank: int
    factor1: Array
    factor2: Array
    factor_out: Array

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        *,
        rank: int,
        key: Array | None = None,
        weight_init: Initializer | None = None,
    ) -> None:
        shapes = (in1_features, in2_features, out_features)
        self._initialize(
            shapes, device, key, bias=bias, dtype=dtype, weight_init=weight_init, rank=rank
        )


class GroupedBilinear(TwoInputLayer):
    """A bilinear layer between matching slices of the inputs, as in `funcnn.grouped`.

    It takes `Bilinear`'s arguments, and needs `groups=`.

    Example:
        >>> nn.GroupedBilinear(30, 40, 5, groups=10).weight.shape
        (5, 10, 3, 4)
    """

    _pure_layer: ClassVar = grouped
    _option_names = ("groups",)

    groups: int
    weight: Array

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        *,
        groups: int,
        key: Array | None = None,
        weight_init: Initializer | None = None,
    ) -> None:
        shapes = (in1_features, in2_features, out_features)
        self._initialize(
            shapes, device, key, bias=bias, dtype=dtype, weight_init=weight_init, groups=groups
        )


class Linear(Layer):
    """`y = x @ W + b`, as in `funcnn.linear`.

    The keyword arguments are those of `Bilinear`.

    Example:
        >>> layer = nn.Linear(3, 4)
        >>> layer(funcnn.randn(8, 3)).shape, layer.W.shape, layer.b.shape
        ((8, 4), (3, 4), (1, 4))
    """

    _pure_layer: ClassVar = linear
    _shape_names = ("in_size", "out_size")
    _parameter_flags: ClassVar = {"use_bias": "b"}
    _torch_layout: ClassVar = {  # PyTorch's name, and the conversions to and from its form
        "W": ("weight", lambda weight: weight.mT, lambda weight: weight.mT),
        "b": ("bias", lambda b: b[..., 0, :], lambda bias: bias[..., None, :]),
    }

    in_size: int
    out_size: int
    W: Array
    b: Array | None

    def __init__(
        self,
        in_size: int,
        out_size: int,
        use_bias: bool = True,
        *,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        key: Array | None = None,
        weight_init: Initializer | None = None,
    ) -> None:
        shapes = (in_size, out_size)
        self._initialize(
            shapes, device, key, use_bias=use_bias, dtype=dtype, weight_init=weight_init
        )

    @property
    def use_bias(self) -> bool:
        """Whether the layer has a bias. Assign to `b` to enable or disable it."""
        return self.b is not None

    def forward(self, x: ArrayLike) -> Array:
        """Map rows: `(*, in_size)` gives `(*, out_size)`."""
        return apply_layer(self, x)

    if TYPE_CHECKING:
        __call__ = forward

    def _init_params(self, init_fn: Callable[[int, int], ArrayLike] | None = None) -> None:
        """Initialize the parameters again, with `W = init_fn(in_size, out_size)` and a zero bias.

        The default is `nn.init.glorot_uniform`. A subclass may override this method; the
        constructor and `reset_parameters` then call the override.
        """

        def weight_init(key: Array, shape: tuple, dtype: DTypeLike) -> Any:
            with _random.use_key(key):
                return init_fn and init_fn(*shape)

        self._sample_params(None if init_fn is None else weight_init)
