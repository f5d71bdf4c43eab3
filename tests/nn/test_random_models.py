"""Randomly built and mutated models give the same output eagerly, jitted, copied and reloaded."""

import argparse
import collections
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from containers import X, call_jitted, copy_with_pickle
from oracle import assert_close

import funcnn
from funcnn import nn

Pair = collections.namedtuple("Pair", "first second")
CONTAINER_FACTORIES = [
    list,
    tuple,
    Pair._make,
    lambda modules: dict(zip("za", modules, strict=True)),
]
ACTIVATIONS = [
    jnp.tanh,
    jax.nn.relu,
    functools.partial(jax.nn.leaky_relu, negative_slope=0.5),
]


class Block(nn.Module):
    def __init__(self, branches, activation, make_array):
        self.branches = branches
        self.activation = activation
        buffer = make_array(funcnn.randn(1, 3))
        self.config = argparse.Namespace(scale=1.0, buffers=[buffer])
        self.gain = nn.Parameter(funcnn.randn(1, 3))

    def forward(self, x):
        is_dict = isinstance(self.branches, dict)
        first_branch, *other_branches = self.branches.values() if is_dict else self.branches
        y = self.activation(first_branch(x)) * self.gain
        y += sum(branch(x) for branch in other_branches) * self.config.scale
        return jnp.tanh(y + self.config.buffers[0])


def choose_element(generator, elements):
    return elements[generator.integers(len(elements))]


def build_random_module(generator, existing_modules, depth):
    """Return one of `existing_modules`, or a new module, which is appended to that list."""
    if existing_modules and generator.random() < 0.2:
        return choose_element(generator, existing_modules)
    if depth == 0:
        module = nn.Linear(3, 3, use_bias=generator.random() < 0.5)
    else:
        branches = [
            build_random_module(generator, existing_modules, generator.integers(depth))
            for _ in range(2)
        ]
        make_container = choose_element(generator, CONTAINER_FACTORIES)
        activation = choose_element(generator, ACTIVATIONS)
        make_array = choose_element(generator, [np.array, jnp.array])
        module = Block(make_container(branches), activation, make_array)
    if generator.random() < 0.2:
        module = nn.Sequential(module, jnp.sin)
    existing_modules.append(module)
    return module


def assign_attribute(generator, module):
    """Assign an attribute that `generator` selects. New arrays use the global PRNG state."""
    if isinstance(module, nn.Sequential):
        module[1] = choose_element(generator, ACTIVATIONS)
    elif isinstance(module, nn.Linear):
        module.reset_parameters()
    else:
        buffers = [funcnn.randn(1, 3)]
        new_values = {
            "branches": [nn.Linear(3, 3)] * 2,
            "activation": choose_element(generator, ACTIVATIONS),
            "config": argparse.Namespace(scale=generator.random(), buffers=buffers),
            "gain": funcnn.randn(1, 3),
        }
        name = choose_element(generator, list(new_values))
        setattr(module, name, new_values[name])


def mutate_containers(generator, module):
    """Mutate the config and the branches of a `Block` in place."""
    if not isinstance(module, Block):
        return
    module.config.scale = generator.random()
    module.config.buffers[0] = np.array(funcnn.randn(1, 3))
    module.config.buffers[0] *= 2
    if isinstance(module.branches, dict):
        key = choose_element(generator, "zab")  # "b" is a new key
        module.branches[key] = nn.Linear(3, 3)
    elif isinstance(module.branches, list) and generator.random() < 0.5:
        module.branches.append(nn.Linear(3, 3))
    elif isinstance(module.branches, list):
        module.branches[0] = nn.Linear(3, 3)


def generate_model_revisions(seed, mutations):
    """Yield one model three times, and apply `mutations` to random submodules in between."""
    generator = np.random.default_rng(seed)
    model = build_random_module(generator, existing_modules=[], depth=3)
    for _ in range(3):
        yield model
        for mutate in mutations * 3:
            module = choose_element(generator, list(model.modules()))
            mutate(generator, module)


def copy_with_state_dict(model, target):
    target.load_state_dict(model.state_dict())
    return target


COPY_FUNCTIONS = {
    "identity": lambda model, target: model,
    "deepcopy": lambda model, target: copy.deepcopy(model),
    "pickle": lambda model, target: copy_with_pickle(model),
    "state dict": copy_with_state_dict,
}


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
@pytest.mark.parametrize("seed", range(8))
def test_copy_matches_the_model_after_mutations(seed, copy_name):
    mutations = [assign_attribute, mutate_containers]
    models = generate_model_revisions(seed, mutations)
    # Each target has the structure of its model, but different parameters and buffers.
    targets = generate_model_revisions(seed, mutations)
    for model, target in zip(models, targets, strict=True):
        model_copy = COPY_FUNCTIONS[copy_name](model, target)
        assert jax.tree.structure(model_copy) == jax.tree.structure(model)
        assert_close(model_copy(X), model(X))
        assert_close(call_jitted(model_copy), model(X))


@pytest.mark.parametrize("seed", range(4))
def test_every_assignment_invalidates_a_jitted_closure(seed):
    jitted_model = None
    for model in generate_model_revisions(seed, [assign_attribute]):
        if jitted_model is None:
            jitted_model = jax.jit(model)
        assert_close(jitted_model(X), model(X))
