"""An update, a buffer or a parameter is never lost without an error."""

import collections
import copy
import dataclasses
import functools
import random
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from containers import (
    Container,
    PlainObject,
    X,
    call_jitted,
    copy_with_jit,
    copy_with_pickle,
    make_linear,
)
from oracle import assert_close, assert_same

import funcnn
from funcnn import nn
from funcnn.nn._buffers import MAX_WRITEABLE_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")


def make_model_with_buffers():
    model = nn.Sequential(
        make_linear(), Container(PlainObject(mean=jnp.zeros(3), count=np.zeros(1)))
    )
    model.scale = jnp.ones(3)
    return model


def save_with_orbax(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, tree)


BUFFER_CHANGES = {
    "assignment": lambda model: setattr(model, "scale", jnp.zeros(3)),
    "config mutation": lambda model: setattr(model[1].held, "mean", jnp.ones(3)),
    "array mutation": lambda model: model[1].held.count.fill(2),
    "load": lambda model: model.load_state_dict({"1.held.mean": np.ones(3)}, strict=False),
}
COPY_FUNCTIONS = {
    "identity": lambda model: model,
    "jit": copy_with_jit,
    "tree.map": functools.partial(jax.tree.map, jnp.copy),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": copy_with_pickle,
    "cast": lambda model: model.to("bfloat16"),
}


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
@pytest.mark.parametrize("change_name", BUFFER_CHANGES)
def test_orbax_rejects_a_module_whose_buffer_changed(change_name, copy_name, tmp_path):
    model = make_model_with_buffers()
    BUFFER_CHANGES[change_name](model)
    model = COPY_FUNCTIONS[copy_name](model)
    with pytest.raises(ValueError, match="SaveItsStateDict"):
        save_with_orbax({"model": model}, tmp_path / "module")
    first_path, _ = jax.tree.leaves_with_path(model)[0]
    assert jax.tree_util.keystr(first_path) == ".0.W"


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_orbax_saves_a_module_whose_buffers_never_changed(copy_name, tmp_path):
    model = make_model_with_buffers()
    model.load_state_dict(make_model_with_buffers().state_dict())
    model = COPY_FUNCTIONS[copy_name](model)
    tree = {"model": model, "state": optax.adam(0.1).init(model)}
    assert_same(save_with_orbax(tree, tmp_path / "module"), tree)


class BufferUpdater(nn.Module):
    def __init__(self, update):
        self.layer = make_linear()
        self.mean = jnp.zeros(3)
        self.key = jax.random.key(0)
        self.count = np.zeros(1)
        self.statistics = {"mean": jnp.zeros(3)}
        self.update = update

    def forward(self, x):
        self.update(self, x)
        return self.layer(x).sum()


UPDATES = {
    "mean": lambda self, x: setattr(self, "mean", 0.9 * self.mean + 0.1 * x.mean(0)),
    "key": lambda self, x: setattr(self, "key", jax.random.split(self.key)[0]),
    "count": lambda self, x: setattr(self, "count", self.count + 1),
    "statistics.mean": lambda self, x: self.statistics.update(mean=x.mean(0)),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("transform", [jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_buffer_update_inside_a_transformation_raises(transform, name):
    model = BufferUpdater(UPDATES[name])
    with pytest.raises(TypeError, match=f"cannot update '{name}'.*Return the value"):
        transform(lambda model: model(X))(model)
    original_value = model.state_dict()[name]
    jax.tree.map(jnp.copy, model)(X)
    model(X)
    assert not np.array_equal(model.state_dict()[name], original_value)


def test_buffer_update_outside_forward_raises_under_grad():
    with pytest.raises(TypeError, match="cannot update 'mean'"):
        jax.grad(lambda model: model.forward(X))(BufferUpdater(UPDATES["mean"]))


class Block(nn.Module):
    def __init__(self):
        self.layer = make_linear()

    def forward(self, x):
        return self.layer(x) + (0 if self.training else 100)

    def run_cell(self, x, _):
        return self(x), None


NESTED_CALLS = {
    "checkpoint": lambda block, x: jax.checkpoint(block)(x),
    "jit": lambda block, x: jax.jit(block)(x),
    "scan": lambda block, x: jax.lax.scan(block.run_cell, x, length=1)[0],
    "map": lambda block, x: jax.lax.map(block, x),
}


class Wrapper(Container):
    def forward(self, name):
        return NESTED_CALLS[name](self.held, X)


@pytest.mark.parametrize("name", NESTED_CALLS)
@pytest.mark.parametrize("is_argument", [True, False])
def test_mutation_inside_jit_invalidates_a_nested_trace(name, is_argument):
    model = Wrapper(Block())
    expected = model.held(X)
    traces = []

    @jax.jit
    def run(argument):
        traces.append(None)
        wrapper = argument if is_argument else model
        outputs = [wrapper.train(mode)(name) for mode in (True, False)]
        if is_argument:
            wrapper.held.layer.b += 1
            outputs.append(wrapper(name) - 1)
        return outputs

    for _ in range(3):
        training_output, *other_outputs = run(model if is_argument else None)
        assert_close(training_output, expected)
        assert_close(other_outputs, [expected + 100] * len(other_outputs))
    assert len(traces) == 1


@pytest.mark.parametrize("name", NESTED_CALLS)
def test_mutation_after_a_nested_trace_outside_forward_raises(name):
    def run(block):
        return [NESTED_CALLS[name](block.train(mode), X) for mode in (True, False)]

    with pytest.raises(TypeError, match=r"cannot assign 'training'.*inside forward"):
        jax.jit(run)(Block())


@pytest.mark.parametrize(
    "capture",
    [
        lambda layers: frozendict(layers),
        types.MappingProxyType,
        dict.values,
        dict.items,
        lambda layers: layers.get,
        lambda layers: layers.__getitem__,
        lambda layers: collections.deque(layers.values()).copy,
        lambda layers: staticmethod(layers["head"]),
    ],
)
def test_layer_in_a_builtin_object_raises(capture):
    with pytest.raises(TypeError, match=r"'held' references a .*Linear"):
        Container(capture({"head": make_linear()}))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("replace", [dataclasses.replace, copy.replace])
def test_replace_does_not_convert_a_parameter_to_a_buffer(replace, is_frozen):
    @dataclasses.dataclass(eq=False, frozen=is_frozen)
    class Scaled(nn.Module):
        scale: jax.Array
        layer: nn.Linear

    model = jax.tree.map(jnp.copy, Scaled(nn.Parameter(X), make_linear()))
    for changes in ({"layer": make_linear()}, {"scale": 2 * X}):
        with pytest.raises(TypeError, match=r"scale=nn\.Parameter\(model\.scale\)"):
            replace(model, **changes)
    assert len(jax.tree.leaves(replace(model, scale=nn.Parameter(model.scale)))) == 3
    assert len(jax.tree.leaves(Scaled(scale=X, layer=make_linear()))) == 2


@pytest.mark.parametrize(
    "make_config",
    [
        lambda table: PlainObject(table=table),
        lambda table: [table],
        lambda table: {"a": ([table],)},
        lambda table: functools.partial(print, [table]),
    ],
)
@pytest.mark.parametrize("operation", ["load", "cast"])
def test_mutating_a_model_does_not_affect_another_that_shares_its_config(operation, make_config):
    config = make_config(jnp.zeros(3))
    changed_model = Container([Container(config), Container(config)])
    other_model = Container(config)
    original_state = other_model.state_dict()
    if operation == "load":
        changed_model.load_state_dict(jax.tree.map(lambda x: x + 1, changed_model.state_dict()))
        assert all((table == 1).all() for table in changed_model.state_dict().values())
    else:
        cast_state = changed_model.to("float16").state_dict()
        assert {x.dtype.name for x in cast_state.values()} == {"float16"}
    assert_same(other_model.state_dict(), original_state)
    if not isinstance(config, functools.partial):
        assert changed_model.held[0].held is changed_model.held[1].held


@pytest.mark.parametrize(
    "make_layer", [functools.partial(nn.Linear, 3, 3), functools.partial(nn.Biaffine, 3, 3, 2)]
)
def test_resetting_a_stack_of_layers_raises(make_layer):
    keys = jax.random.split(jax.random.key(0), 4)
    stack = jax.vmap(lambda key: make_layer(key=key))(keys)
    original_state = stack.state_dict()
    for reset in (stack.reset_parameters, stack._init_params):
        with pytest.raises(ValueError, match=r"stack of layers.*jax\.vmap"):
            reset()
    assert_same(stack.state_dict(), original_state)


@pytest.mark.parametrize(
    "make_generator", [np.random.default_rng, np.random.RandomState, random.Random]
)
def test_deepcopy_copies_a_random_generator(make_generator):
    model = Container({"generator": make_generator(0)})
    model_copy = copy.deepcopy(model)
    assert model.held["generator"].random() == model_copy.held["generator"].random()


def test_slice_preserves_the_training_mode():
    model = nn.Sequential(make_linear(), make_linear())
    assert model[:1].training
    assert not model.eval()[:1].training


@pytest.mark.parametrize("layout", [None, "torch"])
def test_loading_into_an_abstract_module(layout):
    def make_model(key):
        model = nn.Sequential(nn.Linear(3, 4, key=key, dtype="bfloat16"))
        model.table = np.arange(3.0)
        model.key = key
        return model

    source = make_model(jax.random.key(1))
    model = jax.eval_shape(make_model, jax.random.key(0))
    model.load_state_dict(source.state_dict(layout=layout), layout=layout)
    assert_same(model, source)
    assert_same(call_jitted(model), call_jitted(source))


def test_loading_into_an_abstract_module_preserves_its_sharding():
    state = nn.Bilinear(3, 3, 4).state_dict()
    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])):
        model = jax.eval_shape(
            lambda: jax.reshard(nn.Bilinear(3, 3, 4, key=jax.random.key(0)), jax.P("model"))
        )
        model.load_state_dict(state)
    assert model.weight.sharding.spec[0] == "model"
    assert_same(model.state_dict(), state)


class DropsLock(nn.Module):
    def __init__(self):
        self.scale = nn.Parameter(X)
        self.activation = jax.nn.relu
        self.lock = threading.Lock()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class RestoresLock(DropsLock):
    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class UsesSuper(DropsLock):
    def __getstate__(self):
        return nn.Module.__getstate__(self) | {"lock": None}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


@pytest.mark.parametrize("cls", [DropsLock, RestoresLock, UsesSuper])
def test_pickle_uses_getstate(cls):
    model = copy_with_pickle(cls())
    assert_same(dict(model.named_parameters()), {"scale": X})
    assert model.activation is jax.nn.relu
    assert hasattr(model, "lock") == (cls is not DropsLock)


class Validated(nn.Module):
    def __init__(self, run):
        self.encoder = nn.Sequential(make_linear(), jnp.tanh)
        self.temperature = nn.Parameter(2.0)
        self.run = run

    def forward(self, x):
        return self.run(self, x).sum()


def map_scores(self, x):
    scores = funcnn.dot_scores(x, x)
    return scores.map(lambda score: score / self.temperature * (1 + self.training)).attend(x)


@pytest.mark.parametrize(
    "run, trace_count",
    [
        (map_scores, 1),
        (lambda self, x: jax.lax.map(self.encoder, x), 1),
        (lambda self, x: jax.checkpoint(lambda x: self.encoder(x) / self.temperature)(x), 1),
        (lambda self, x: jax.lax.map(lambda x: self.encoder(x) * self.training, x), 5),
    ],
)
def test_validation_does_not_retrace_the_training_step(run, trace_count):
    traces = []

    @jax.jit
    def run_step(model):
        traces.append(None)
        gradients = jax.grad(lambda model: model(X))(model)
        return jax.tree.map(lambda x, gradient: x - 0.1 * gradient, model, gradients)

    model = Validated(run)
    for _ in range(5):
        model = run_step(model)
        model.eval()(X)
        model.train()
    assert len(traces) == trace_count


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_large_buffer_is_hashed_once_after_loading(convert, monkeypatch):
    model = nn.Sequential(make_linear())
    model.table = convert(np.zeros(MAX_WRITEABLE_BYTES, "float32"))
    expected = call_jitted(model)
    model.load_state_dict(model.state_dict())
    call_jitted(model)
    monkeypatch.setattr("hashlib.sha256", None)
    assert_same(call_jitted(model), expected)


def test_large_numpy_buffer_is_read_only():
    table = np.zeros((2, MAX_WRITEABLE_BYTES))
    model = Container(table[0])
    for array in (model.held, table):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_with_parameters_accepts_traced_buffers():
    model = make_model_with_buffers()

    @jax.jit
    def get_mean(mean):
        updated_model = model.with_parameters({}, {"1.held.mean": mean})
        return updated_model[1].held.mean

    assert_same(get_mean(X[0]), X[0])
    assert_same(model[1].held.mean, jnp.zeros(3))
    with pytest.raises(ValueError, match="'scale' is not among the parameters"):
        model.with_parameters({"scale": X[0]})


def test_pytorch_names_raise_with_the_funcnn_equivalent():
    with pytest.raises(TypeError, match=r"Linear\(\) got .* 'bias'; pass use_bias"):
        nn.Linear(3, 4, bias=False)
    with pytest.raises(AttributeError, match=r"'Linear' .* 'weight'; its parameters are W, b"):
        _ = make_linear().weight
