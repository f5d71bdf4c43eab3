"""`Sequential`, a chain of modules and functions."""

from collections.abc import Callable, Iterator
from typing import Any

from funcnn.nn._base import get_raw_attribute
from funcnn.nn._module import Module


class Sequential(Module):
    """Modules and plain functions, each applied to the result of the previous one.

    The first layer may take several inputs. Layers are numbered from 0, functions included,
    and can be read and replaced by index.

    Example:
        >>> model = nn.Sequential(nn.Bilinear(3, 4, 5), jax.nn.relu, nn.Linear(5, 2))
        >>> model(jnp.ones((8, 3)), jnp.ones((8, 4))).shape
        (8, 2)
        >>> list(model.state_dict())
        ['0.weight', '0.bias', '2.W', '2.b']
    """

    def __init__(self, *layers: Callable) -> None:
        for index, layer in enumerate(layers):
            self._set_layer(str(index), layer)

    def forward(self, *inputs: Any) -> Any:
        """Apply the layers in order."""
        for layer in self:
            inputs = (layer(*inputs),)
        return inputs[0]

    def __iter__(self) -> Iterator[Callable]:
        return (getattr(self, name) for name in self._get_layer_names())

    def __len__(self) -> int:
        return len(self._get_layer_names())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._get_layer_names()[index])
        sliced = Sequential(*list(self)[index])
        sliced.training = self.training
        return sliced

    def __setitem__(self, index: int, layer: Callable) -> None:
        self._set_layer(self._get_layer_names()[index], layer)

    def _get_layer_names(self) -> list[str]:
        return list(filter(str.isdigit, get_raw_attribute(self, "__dict__")))

    def _set_layer(self, name: str, layer: Callable) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(f"Sequential(*layers) takes modules and functions, got {layer!r}")
        setattr(self, name, layer)

    def _get_repr_children(self) -> list:
        return list(zip(self._get_layer_names(), self, strict=True))
