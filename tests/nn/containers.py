"""Minimal modules and objects that store arbitrary values, and helpers to copy and call them."""

import pickle

import jax
from oracle import sample_normal

from funcnn import nn

X = sample_normal((2, 3))


@jax.jit
def call_jitted(model):
    """Call `model` on `X`, with `model` as an argument of the jitted function."""
    return model(X)


@jax.jit
def copy_with_jit(tree):
    return tree


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


def make_linear():
    return nn.Linear(3, 3)


class Container(nn.Module):
    """A module with one attribute, `held`."""

    def __init__(self, held):
        self.held = held


class PlainObject:
    """An object that is not a pytree, with its attributes in `__dict__`."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def apply_layer(self, x):
        return self.layer(x)


class SlottedObject:
    """An object that is not a pytree, with its attributes in `__slots__`."""

    __slots__ = ("layer", "scale")

    def __init__(self, layer=None, scale=None):
        self.layer = layer
        self.scale = scale
