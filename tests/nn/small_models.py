"""Models that several test files use."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from oracle import sample_normal

from funcnn import nn

KEY = jax.random.key(0)
X = sample_normal((3, 4))
Pair = collections.namedtuple("Pair", "first second")


class CustomLinear(nn.Module):
    """A user-defined layer with the parameter `W` and the buffer `spare`."""

    def __init__(self, in_size, out_size, buffer_value=0.0):
        super().__init__()
        self.W = nn.init.glorot_uniform(in_size, out_size)
        self.new_param("W", self.W)
        self.spare = jnp.full((1, out_size), buffer_value)

    def forward(self, x):
        return x @ self.W + self.spare


class Nested(nn.Module):
    """Submodules in a list, a tuple, a dict and a named tuple, and function attributes."""

    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4), (nn.Linear(4, 4, use_bias=False),)]
        self.scale = nn.Parameter(np.float32(2))
        self.heads = {"z": nn.Linear(4, 2, use_bias=False), "a": nn.Linear(4, 1, use_bias=False)}
        self.pair = Pair(nn.Linear(4, 4, use_bias=False), "text")
        self.activation = jax.nn.relu
        self.leaky_relu = functools.partial(jax.nn.leaky_relu, negative_slope=0.3)
        self.method = self.compute_hidden

    def compute_hidden(self, x):
        x = self.activation(self.layers[0](x))
        return self.leaky_relu(self.layers[1][0](x))

    def forward(self, x):
        x = self.scale * self.pair.first(self.method(x))
        return jnp.concatenate([head(x) for head in self.heads.values()], axis=-1)


def compute_gradients(model):
    return jax.grad(lambda model: model(X).sum())(model)


def run_sgd_step(model):
    optimizer = optax.sgd(0.1)
    updates, _ = optimizer.update(compute_gradients(model), optimizer.init(model))
    return optax.apply_updates(model, updates)
