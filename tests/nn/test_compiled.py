"""Which changes to a module cause JAX to retrace, and which do not."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close
from small_models import KEY, CustomLinear, Nested, X, run_sgd_step

from funcnn import nn


class TraceCounter:
    """Calls a model as an argument of a jitted function, and counts the trace_count."""

    def __init__(self):
        self.trace_count = 0

        @jax.jit
        def call_jitted(model, *inputs):
            self.trace_count += 1
            return model(*inputs)

        self.call_jitted = call_jitted


def make_model_with_closure(slope):
    return nn.Sequential(nn.Linear(4, 2), lambda x: slope * x)


@pytest.mark.parametrize("make_model", [Nested, functools.partial(CustomLinear, 4, 2)])
def test_instances_with_equal_structure_share_one_trace(make_model):
    counter = TraceCounter()
    models = [
        make_model(),
        make_model(),
        copy.deepcopy(make_model()),
        run_sgd_step(make_model()),
    ]
    for model in models:
        assert_close(counter.call_jitted(model, X), model(X))
    assert counter.trace_count == 1


def test_layers_with_different_keys_share_one_trace():
    counter = TraceCounter()
    for key in jax.random.split(KEY, 10):
        counter.call_jitted(nn.Bilinear(4, 4, 2, key=key), X, X)
    assert counter.trace_count == 1


def test_different_buffers_and_closures_retrace():
    counter = TraceCounter()
    models = [
        CustomLinear(4, 2),
        CustomLinear(4, 2, buffer_value=1.0),
        make_model_with_closure(slope=1.0),
        make_model_with_closure(slope=2.0),
    ]
    for model in models:
        assert_close(counter.call_jitted(model, X), model(X))


def test_equal_static_values_of_different_types_have_different_structures():
    structures = set()
    for value in (1, 1.0, True):
        module = nn.Module()
        module.value = value
        structures.add(jax.tree.structure(module))
    assert len(structures) == 3


def test_assignment_changes_the_tree_structure():
    layer = CustomLinear(4, 2)
    layer.factor = 1
    model = nn.Module()
    model.layers = [layer]

    previous_structure = jax.tree.structure(model)
    layer.factor = 2
    assert jax.tree.structure(model) != previous_structure

    previous_structure = jax.tree.structure(model)
    model.layers = []
    assert jax.tree.structure(model) != previous_structure


def test_forward_that_assigns_retraces_only_after_an_external_mutation():
    class CountingSequential(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            self.trace_count += 1
            return y

    model = CountingSequential(nn.Linear(4, 2))
    model.trace_count = 0
    jitted_model = jax.jit(model)
    jitted_model(X)
    jitted_model(X)
    assert model.trace_count == 1
    model[0].reset_parameters()
    assert_close(jitted_model(X), X @ model[0].W)


MUTATIONS = {
    "assign": lambda model: setattr(model.layers[0], "W", model.layers[0].W + 1),
    "assign a static attribute": lambda model: setattr(model, "activation", jnp.tanh),
    "register": lambda model: model.new_param("scale", 5.0),
    "add a bias": lambda model: setattr(model.heads["a"], "b", np.ones((1, 1))),
    "replace in a list": lambda model: setattr(model, "layers", [nn.Linear(4, 4), model.layers[1]]),
    "replace in a dict": lambda model: setattr(
        model, "heads", model.heads | {"z": nn.Linear(4, 2)}
    ),
    "load": lambda model: model.load_state_dict(Nested().state_dict()),
    "reset": lambda model: model.heads["z"].reset_parameters(),
    "cast": lambda model: model.to(dtype="bfloat16"),
}


@pytest.mark.parametrize("mutation_name", MUTATIONS)
def test_mutation_invalidates_jit_caches(mutation_name):
    model = Nested()
    jitted_model = jax.jit(model)
    # This reads the model only through the cache of `jitted_model`.
    jitted_caller = jax.jit(lambda x: jitted_model(x))
    original_output = jitted_model(X)
    assert_close(jitted_caller(X), original_output)

    MUTATIONS[mutation_name](model)
    updated_output = jitted_caller(X)
    assert not np.allclose(updated_output, original_output, rtol=1e-4)
    assert_close(updated_output, model(X))
    assert_close(jitted_model(X), model(X))


@pytest.mark.parametrize(
    "apply_model",
    [
        lambda model, x: x @ model.W,
        lambda model, x: x @ model.state_dict()["W"],
        lambda model, x: jax.jit(lambda model: model(x))(model),
    ],
)
def test_mutation_invalidates_closures_for_every_access_path(apply_model):
    model = nn.Linear(4, 2, use_bias=False)
    closure = jax.jit(lambda x: apply_model(model, x))
    for _ in range(2):
        closure(X)
        model.W = model.W * 2
        assert_close(closure(X), X @ model.W)


def test_parameter_updates_do_not_retrace_a_module_argument():
    counter = TraceCounter()
    model = nn.Linear(4, 2)

    @jax.jit
    def double_weight(model):
        model.W = model.W * 2
        return model

    for _ in range(2):
        counter.call_jitted(model, X)
        jax.grad(lambda x: model(x).sum())(X)
        double_weight(model)
        model.W = model.W + 1
        model.load_state_dict(nn.Linear(4, 2).state_dict())
        model.reset_parameters()
        model.to(dtype="float32")
    assert counter.trace_count == 1


def test_structure_mismatch_error_names_the_buffer():
    with pytest.raises(ValueError, match=r"spare=buffer \(1, 500\) of values") as exception_info:
        jax.tree.map(jnp.add, CustomLinear(4, 500), CustomLinear(4, 500, buffer_value=1.0))
    assert len(str(exception_info.value)) < 1500


def test_structure_mismatch_error_names_the_submodule():
    first = nn.Sequential(*(Nested() for _ in range(12)))
    second = nn.Sequential(*(Nested() for _ in range(12)))
    second[7].leaky_relu = functools.partial(jax.nn.leaky_relu, negative_slope=0.7)
    with pytest.raises(
        ValueError, match=r"1 module\(s\), first named '7': Nested.*negative_slope=0\.7"
    ) as exception_info:
        jax.tree.map(jnp.add, first, second)
    assert len(str(exception_info.value)) < 4000


def test_eval_and_new_attribute_invalidate_a_closure():
    class Scale(nn.Module):
        factor = 2.0

        def forward(self, x):
            return x * self.factor * (1 if self.training else -1)

    model = Scale()
    jitted_model = jax.jit(model)
    assert_close(jitted_model(X), 2 * X)
    model.factor = 3.0
    assert_close(jitted_model(X), 3 * X)
    model.eval()
    assert_close(jitted_model(X), -3 * X)
