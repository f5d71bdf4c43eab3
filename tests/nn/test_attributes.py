"""Every layer that a module references is trained and saved, or the module raises an error."""

import collections
import copy
import dataclasses
import functools
import logging
import weakref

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

import funcnn
from funcnn import nn

GLOBAL_LAYERS = None


class ListSubclass(list):
    pass


@pytest.mark.parametrize(
    "make_container",
    [
        lambda layer: ListSubclass([layer]),
        lambda layer: PlainObject(layer=layer),
        lambda layer: PlainObject(layer=layer).apply_layer,
        SlottedObject,
        lambda layer: collections.OrderedDict(a=[layer]),
        lambda layer: collections.defaultdict(list, a=layer),
        lambda layer: collections.UserList([layer]),
        lambda layer: functools.partial(layer),
        lambda layer: layer.forward,
    ],
)
def test_layer_in_a_container_is_trained_and_saved(make_container):
    model = Container(make_container(make_linear()))
    assert len(model.state_dict()) == 2
    doubled_model = jax.tree.map(lambda x: 2 * x, model)
    expected = [2 * parameter for parameter in model.parameters()]
    assert_same(list(doubled_model.state_dict().values()), expected)


def capture_in_nested_keyword_default(layer):
    def apply_layer(h, *, layers=({1: layer},)):
        return layers[0][1](h)

    return jax.jit(jax.grad(apply_layer))


def capture_in_closure_over_deque(layer):
    queue = collections.deque([layer])
    return lambda h: queue[0](h)


@pytest.mark.parametrize(
    "capture",
    [
        jax.checkpoint,
        jax.jit,
        jax.vmap,
        jax.custom_jvp,
        functools.cache,
        weakref.ref,
        lambda layer: functools.update_wrapper(lambda h: h, PlainObject(layer=layer), ()),
        lambda layer: lambda h: h + layer(h),
        lambda layer: lambda h, f=layer: f(h),
        capture_in_nested_keyword_default,
        lambda layer: collections.deque([layer]),
        lambda layer: {layer},
        lambda layer: frozenset([layer]),
        capture_in_closure_over_deque,
        lambda layer: {layer: 0.5},
        lambda layer: collections.defaultdict(lambda: layer),
    ],
)
class TestCapturedLayerRaises:
    def test_in_constructor(self, capture):
        layer = make_linear()
        with pytest.raises(TypeError, match=r"'held\.0.*' references a .*Linear.*inside forward"):
            Container([capture(layer)])

    def test_in_assignment(self, capture):
        layer = make_linear()
        model = Container(None)
        with pytest.raises(TypeError, match=r"'held.*' references a .*Linear"):
            model.held = capture(layer)
        assert model.held is None

    @pytest.mark.parametrize("traverse", [jax.tree.leaves, nn.Module.state_dict])
    def test_after_in_place_mutation(self, capture, traverse):
        layer = make_linear()
        model = Container([])
        traverse(model)
        model.held.append(capture(layer))
        with pytest.raises(TypeError, match=r"'held\.0.*' references a .*Linear"):
            traverse(model)


def test_layer_captured_after_assignment_raises_on_flatten():
    layers = []
    model = Container(lambda h: layers[0](h))
    layers.append(make_linear())
    with pytest.raises(TypeError, match="'held' references"):
        jax.tree.leaves(model)


def test_layer_captured_after_flatten_raises_in_state_dict():
    layers = []
    model = Container(lambda h: layers[0](h))
    jax.tree.leaves(model)
    layers.append(make_linear())
    with pytest.raises(TypeError, match="'held' references"):
        model.state_dict()


def test_attribute_name_in_a_method_is_not_treated_as_a_global(monkeypatch):
    monkeypatch.setitem(PlainObject.apply_layer.__globals__, "layer", make_linear())
    bound_method = PlainObject(layer=make_linear()).apply_layer
    assert len(Container(bound_method).state_dict()) == 2


def test_layer_in_a_global_raises(monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL_LAYERS", PlainObject(nested={"a": [make_linear()]}))
    with pytest.raises(TypeError, match=r"'1' references a .*Linear"):
        nn.Sequential(make_linear(), lambda h: h + GLOBAL_LAYERS.nested["a"][0](h))


class Tied(nn.Module):
    def __init__(self, make_alias):
        self.encoder = make_linear()
        self.other = make_alias(self)


@pytest.mark.parametrize(
    "make_alias",
    [
        lambda self: nn.Sequential(lambda h: self.encoder(h)),
        lambda self: functools.partial(jnp.dot, b=self.encoder.W),
        lambda self: nn.Sequential(lambda h, weight=self.encoder.W: h @ weight),
        lambda self: self.encoder.W,
        lambda self: Container({"W": self.encoder.W}),
    ],
)
def test_aliased_parameter_raises(make_alias):
    with pytest.raises(
        (TypeError, ValueError), match=r"references a .*Tied|'encoder\.W' are one array"
    ):
        jax.tree.leaves(Tied(make_alias))


def test_one_array_in_two_parameters_raises_until_registered():
    model = nn.Sequential(make_linear(), jnp.tanh, make_linear())
    model = copy_with_jit(model)
    model[2].W = model[0].W
    for traverse in (call_jitted, nn.Module.state_dict):
        with pytest.raises(ValueError, match=r"'0\.W' and '2\.W' are one array"):
            traverse(model)
    model[2].W = nn.Parameter(model[0].W)
    assert len(jax.tree.leaves(model)) == 4
    assert len(jax.tree.leaves(jax.tree.map(lambda _: X, model))) == 4


def test_common_static_attributes_are_accepted():
    scale = jnp.sqrt(2.0)
    mask = jnp.ones(3)
    mesh = jax.make_mesh((1,), ("a",))
    static_values = [
        jax.nn.gelu,
        jax.jit(jnp.tanh),
        lambda x: x / scale,
        jnp.float32,
        slice(1),
        frozenset([1, 2]),
        np.dtype("int8"),
        len,
        range(3),
        optax.sgd(0.1),
        mesh,
        jax.NamedSharding(mesh, jax.P("a")),
        jax.devices()[0],
        logging.getLogger(),
    ]
    initializer = jax.nn.initializers.lecun_normal()
    model = Container([static_values, Container(mask), Container(mask), initializer])
    assert model.held[0] == static_values
    assert jax.tree.structure(copy.deepcopy(model)) == jax.tree.structure(model)


@pytest.mark.parametrize("value", [iter([1]), collections.deque([1]), {1}, np.array([None])])
def test_untracked_mutable_value_raises(value):
    with pytest.raises(TypeError, match=f"'held' is a {type(value).__name__}; store"):
        Container(value)


def test_slots_and_cached_properties_raise():
    with pytest.raises(TypeError, match=r"Cached\.gram would store"):

        class Cached(nn.Linear):
            gram = functools.cached_property(lambda self: self.W @ self.W.T)

    with pytest.raises(TypeError, match="without slots"):

        @dataclasses.dataclass(slots=True)
        class WithSlots(nn.Module):
            layer: nn.Linear


@pytest.mark.parametrize("make_member", [make_linear, lambda: functools.cache(lambda self: self)])
def test_layer_or_cache_as_class_attribute_raises(make_member):
    with pytest.raises(TypeError, match=r"Body\.member would store"):
        type("Body", (nn.Module,), {"member": make_member()})


def test_functions_are_compared_by_identity():
    # The functions have equal code and no closure, and read `slope` from the same globals.
    namespace = {}
    for slope in (1.0, 2.0):
        namespace["slope"] = slope
        function = eval("lambda x: slope * x", namespace)
        assert_close(call_jitted(nn.Sequential(function)), slope * X)


@pytest.mark.parametrize("frozen", [False, True])
def test_dataclass_modules(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Power(nn.Module):
        W: jax.Array
        layers: list
        exponent: int

    model = Power(nn.Parameter(X), [make_linear()], 1)
    assert list(dict(model.named_parameters())) == ["W", "layers.0.W", "layers.0.b"]
    replaced_model = dataclasses.replace(model, W=nn.Parameter(model.W), exponent=2)
    assert len(jax.tree.leaves(replaced_model)) == 3


def test_copies_preserve_shared_references():
    model = Container(make_linear())
    for make_copy in (copy.deepcopy, copy_with_pickle):
        model_copy, layer_copy = make_copy((model, model.held))
        assert model_copy.held is layer_copy
        assert layer_copy is not model.held
    assert copy.copy(model).held is model.held


class RunningMean(nn.Module):
    def __init__(self):
        self.mean = jnp.zeros(3)

    def forward(self, x):
        self.mean = x.mean(0)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda model, key: model.held[0].reset_parameters(key=key),
        lambda model, key: model.held[1](funcnn.randn(2, 3, key=key)),
        lambda model, key: jax.jit(lambda module, x: module(x))(model.held[1], X),
        lambda model, key: setattr(model, "held", nn.Linear(3, 3, key=key)),
        lambda model, key: model.to("bfloat16"),
        lambda model, key: model.load_state_dict(
            {"held.0.b": np.ones((1, 3)), "held.0.W": funcnn.randn(3, 3, key=key)}, strict=False
        ),
    ],
)
def test_tracer_cannot_leak_into_a_module(mutate):
    model = Container([make_linear(), RunningMean()])
    original_state = model.state_dict()
    with pytest.raises(TypeError, match="Return the value"):
        jax.jit(lambda key: mutate(model, key))(jax.random.key(0))
    assert_same(model.state_dict(), original_state)


def test_each_shared_module_is_visited_once():
    blocks = []
    for _ in range(60):  # there are 2**59 paths to blocks[0]
        blocks.append(Container([make_linear(), *blocks]))
    model = copy.deepcopy(blocks[-1]).to("float32")
    model.load_state_dict(blocks[-1].state_dict())
    assert len(jax.tree.leaves_with_path(model)) == 120
    assert len(model.state_dict()) == 120
