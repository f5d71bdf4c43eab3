"""A module stores lists, dicts and config objects by reference, and supports mutating them."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import operator
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from containers import (
    Container,
    PlainObject,
    SlottedObject,
    X,
    call_jitted,
    copy_with_jit,
    copy_with_pickle,
    make_linear,
)
from oracle import assert_close, assert_same

from funcnn import nn


class AttributeDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclasses.dataclass
class Config:
    scale: float

    @functools.cached_property
    def doubled_scale(self):
        return 2 * self.scale


class Scaled(Container):
    def forward(self, x):
        return x * self.held.scale


class Chain(Container):
    def forward(self, x):
        for layer in self.held:
            x = layer(x)
        return x


CONFIG_CLASSES = [
    argparse.Namespace,
    types.SimpleNamespace,
    Config,
    PlainObject,
    SlottedObject,
    AttributeDict,
]
COPY_FUNCTIONS = {
    "jit": copy_with_jit,
    "deepcopy": copy.deepcopy,
    "pickle": copy_with_pickle,
}


@pytest.mark.parametrize("config_class", CONFIG_CLASSES)
def test_config_mutation_affects_eager_and_jitted_calls(config_class):
    config = config_class(scale=2.0)
    model = Scaled(config)
    assert model.held is config
    assert_close(call_jitted(model), 2 * X)
    config.scale = 3.0
    assert_close(model(X), 3 * X)
    assert_close(call_jitted(model), 3 * X)


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
@pytest.mark.parametrize("config_class", CONFIG_CLASSES)
def test_copy_has_an_independent_config_shared_by_its_submodules(config_class, copy_name):
    config = config_class(scale=2.0)
    model = Chain([Scaled(config), Scaled(config)])
    model_copy = COPY_FUNCTIONS[copy_name](model)
    assert type(model_copy.held[0].held) is config_class
    assert jax.tree.structure(model_copy) == jax.tree.structure(model)
    model_copy.held[0].held.scale = 3.0
    assert_close(call_jitted(model), 4 * X)
    assert_close(call_jitted(model_copy), 9 * X)


@pytest.mark.parametrize("config_class", CONFIG_CLASSES)
def test_buffer_in_a_config_is_loaded(config_class):
    model = Scaled(config_class(scale=jnp.ones((1, 3))))
    jitted_model = jax.jit(model)
    jitted_model(X)
    model.load_state_dict({"held.scale": np.full((1, 3), 2)})
    assert_close(jitted_model(X), 2 * X)


def test_all_buffers_in_a_tuple_are_loaded():
    zeros = jnp.zeros(1)
    model = Container((zeros, zeros))
    model.load_state_dict({"held.0": jnp.ones(1), "held.1": jnp.full(1, 2.0)})
    assert [buffer.item() for buffer in model.held] == [1, 2]


def test_numpy_buffer_mutation_affects_a_jitted_call():
    model = Scaled(PlainObject(scale=np.ones((1, 3))))
    call_jitted(model)
    model.held.scale[:] = 2
    assert_close(call_jitted(model), 2 * X)


def test_layers_appended_and_replaced_in_place_are_trained():
    def compute_loss(model):
        return jnp.mean(call_jitted(model) ** 2)

    model = Chain([make_linear()])
    call_jitted(model)
    model.held.append(make_linear())
    model.held[0] = make_linear()

    optimizer = optax.sgd(0.1)
    optimizer_state = optimizer.init(model)
    trained_model = model
    for _ in range(3):
        gradients = jax.grad(compute_loss)(trained_model)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        trained_model = optax.apply_updates(trained_model, updates)
    assert list(trained_model.state_dict()) == ["held.0.W", "held.0.b", "held.1.W", "held.1.b"]
    for trained, initial in zip(trained_model.parameters(), model.parameters(), strict=True):
        assert not np.allclose(trained, initial)


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_copy_preserves_a_reference_cycle(copy_name):
    container = PlainObject(layer=make_linear())
    container.parent = container
    model_copy = COPY_FUNCTIONS[copy_name](Container(container))
    assert model_copy.held.parent is model_copy.held
    assert_same(model_copy.state_dict()["held.layer.W"], container.layer.W)


def test_cached_property_of_a_config_does_not_change_the_tree_structure():
    model = Container(Config(2.0))
    original_structure = jax.tree.structure(model)
    assert model.held.doubled_scale == 4
    assert jax.tree.structure(model) == original_structure


def test_jit_preserves_the_default_factory_of_a_defaultdict():
    model = Container(collections.defaultdict(list))
    assert copy_with_jit(model).held["absent"] == []


@pytest.mark.parametrize("copy_name", ["jit", "deepcopy"])
def test_sentinels_preserve_their_identity(copy_name):
    sentinels = [
        object(),
        dataclasses.MISSING,
        enum.Enum("Category", "a").a,
        pathlib.Path(copy_name),
    ]
    model_copy = COPY_FUNCTIONS[copy_name](Container(sentinels))
    assert all(map(operator.is_, model_copy.held, sentinels, strict=True))


def test_attributes_written_to_the_instance_dict_are_registered():
    model = nn.Module()
    vars(model).update(layer=make_linear(), scale=nn.Parameter(2.0))
    assert list(model.state_dict()) == ["scale", "layer.W", "layer.b"]
    assert model.scale == 2
