"""`Module` as a pytree: parameters, buffers and shared submodules."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from containers import copy_with_pickle
from oracle import assert_close, assert_same
from small_models import KEY, CustomLinear, Nested, X, compute_gradients, run_sgd_step

import funcnn
from funcnn import nn


def test_documented_calls():
    scorer = nn.Bilinear(64, 64, 1)
    assert scorer(funcnn.randn(8, 64), funcnn.randn(8, 64)).shape == (8, 1)

    layer = nn.Bilinear(128, 256, 32)
    x1 = funcnn.randn(4, 128)
    x2 = funcnn.randn(4, 256)
    output = layer(x1, x2)
    assert output.shape == (4, 32)
    assert_same(layer.forward(x1, x2), output)
    assert layer.in1_features == 128
    assert layer.in2_features == 256
    assert layer.out_features == 32
    assert layer.extra_repr() == "in1_features=128, in2_features=256, out_features=32, bias=True"


def test_repr_indents_submodules():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3, use_bias=False)), jax.nn.relu)
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Sequential(",
        "    (0): Linear(in_size=2, out_size=3, use_bias=False)",
        "  )",
        "  (1): relu",
        ")",
    ]


def test_only_registered_arrays_are_trained():
    model = CustomLinear(4, 2, buffer_value=1.0)
    trained_model = jax.jit(run_sgd_step)(model)
    assert list(trained_model.state_dict()) == ["W", "spare"]
    assert_close(trained_model.W, model.W - 0.1 * X.T @ np.ones((3, 2)))
    assert_same(trained_model.spare, model.spare)


def test_submodules_in_containers_are_traversed_in_order():
    model = Nested()
    expected_names = [
        "scale",
        "layers.0.W",
        "layers.0.b",
        "layers.1.0.W",
        "heads.z.W",
        "heads.a.W",
        "pair.first.W",
    ]
    assert [name for name, _ in model.named_parameters()] == expected_names
    paths, leaves = zip(*jax.tree.leaves_with_path(model), strict=True)
    path_strings = [jax.tree_util.keystr(path) for path in paths]
    assert path_strings == [f".{name}" for name in expected_names]
    assert_same(leaves, tuple(model.parameters()))
    jitted_output = jax.jit(lambda model: model(X))(model)
    assert_close(jitted_output, model(X))
    for gradient in compute_gradients(model).parameters():
        assert np.any(gradient)


def test_shared_submodule_remains_shared_after_training():
    layer = nn.Linear(4, 4, use_bias=False)
    model = nn.Sequential(nn.Sequential(layer), jnp.tanh, layer)
    assert len(jax.tree.leaves(model)) == 1
    assert len(list(model.parameters())) == 1
    gradient = jax.grad(lambda weight: (jnp.tanh(X @ weight) @ weight).sum())(layer.W)
    for trained_model in (jax.jit(run_sgd_step)(model), copy.deepcopy(run_sgd_step(model))):
        assert trained_model[0][0] is trained_model[2]
        assert_close(trained_model[2].W, layer.W - 0.1 * gradient)


def test_submodule_can_reference_its_parent():
    model = nn.Sequential(CustomLinear(4, 2))
    model[0].parent = model
    trained_model = run_sgd_step(model)
    assert trained_model[0].parent is trained_model
    assert list(trained_model.state_dict(layout="torch")) == ["0.W", "0.spare"]
    assert "(parent): ..." in repr(trained_model)


def test_pickle_and_deepcopy_make_independent_copies():
    model = Nested()
    expected = model(X)
    for model_copy in (copy_with_pickle(model), copy.deepcopy(model)):
        assert jax.tree.structure(model_copy) == jax.tree.structure(model)
        assert_same(model_copy(X), expected)
        model_copy.layers[0].reset_parameters()
        assert_same(model(X), expected)


def test_training_resumes_from_a_pickle():
    optimizer = optax.adamw(0.1)

    @jax.jit
    def run_step(model, optimizer_state):
        gradients = compute_gradients(model)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state

    model = CustomLinear(4, 2, buffer_value=1.0)
    expected = run_step(model, optimizer.init(model))
    actual = copy_with_pickle(expected)
    for _ in range(2):
        actual = run_step(*actual)
        expected = run_step(*expected)
    assert_same(actual, expected)


def test_leaves_can_be_stacked_arrays_or_other_objects():
    def make_layer(key):
        return nn.Bilinear(4, 4, 2, key=key)

    keys = jax.random.split(KEY, 3)
    ensemble = jax.vmap(make_layer)(keys)
    shapes = jax.tree.map(jnp.shape, ensemble)
    assert shapes.weight == (3, 2, 4, 4)
    assert repr(shapes) == repr(ensemble) == repr(nn.Bilinear(4, 4, 2))

    expected = np.stack([make_layer(key)(X, X) for key in keys])
    vmap_outputs = jax.vmap(lambda model: model(X, X))(ensemble)
    assert_close(vmap_outputs, expected)
    _, scan_outputs = jax.lax.scan(lambda x, model: (x, model(x, x)), X, ensemble)
    assert_close(scan_outputs, expected)


def test_to_casts_floating_arrays_only():
    model = CustomLinear(4, 2)
    model.count = nn.Parameter(np.arange(3))
    assert model.to("bfloat16") is model
    assert model.W.dtype == "bfloat16"
    assert model.count.dtype == "int32"
    assert model.spare.dtype == "bfloat16"
    model.phase = nn.Parameter(np.array([1j]))
    with pytest.raises(ValueError, match=r"'phase': .* imaginary"):
        model.to(dtype="float32")
    assert model.W.dtype == "bfloat16"


def test_deleting_a_parameter():
    model = nn.Linear(4, 2)
    del model.b
    assert len(jax.tree.leaves(model)) == 1
    model.b = np.ones((1, 2))
    assert [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)] == [True, True]


@pytest.mark.parametrize(
    "run_invalid_operation, error, message",
    [
        (
            lambda model: setattr(model, "W", [nn.Parameter(X)]),
            TypeError,
            r"'W\.0' references.*nn\.Parameter",
        ),
        (lambda model: nn.Parameter({"W": X}), TypeError, "array, got dict"),
        (lambda model: setattr(model[0], "W", nn.Linear(4, 2)), TypeError, "W is a parameter"),
        (lambda model: nn.Sequential([model]), TypeError, r"Sequential\(\*layers\)"),
        (lambda model: model.new_param("a.b", X), ValueError, "cannot be named"),
        (lambda model: nn.Module()(X), NotImplementedError, "must define forward"),
        (lambda model: model.to("abacus:1"), ValueError, "'abacus:1' is not present"),
        (lambda model: nn.Module(3), TypeError, "takes 1 positional argument"),
        (lambda model: model.train("no"), TypeError, "mode"),
        (
            lambda model: nn.Linear(4, 2, bias=False),
            TypeError,
            "unexpected keyword argument 'bias'",
        ),
        (
            lambda model: nn.Bilinear(4, 4, 2, rank=2),
            TypeError,
            "unexpected keyword argument 'rank'",
        ),
        (lambda model: nn.LowRankBilinear(4, 4, 2), TypeError, "missing.*'rank'"),
    ],
)
def test_invalid_operation_raises_and_leaves_the_model_unchanged(
    run_invalid_operation, error, message
):
    model = nn.Sequential(nn.Linear(4, 2))
    original_model = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        run_invalid_operation(model)
    assert_same(model, original_model)


def test_named_modules_yields_each_module_once():
    model = Nested()
    model.alias = model.layers[0]
    names = ["", "layers.0", "layers.1.0", "heads.z", "heads.a", "pair.first"]
    assert [name for name, _ in model.named_modules()] == names
    assert list(model.modules())[:2] == [model, model.alias]


def test_train_and_eval_apply_to_every_submodule():
    model = Nested()
    assert all(module.training for module in model.modules())
    assert model.eval() is model
    assert not any(module.training for module in model.modules())
    assert model.train() is model
    assert all(module.training for module in model.modules())


class ShiftedInEvalMode(CustomLinear):
    def forward(self, x):
        return super().forward(x) + (0 if self.training else 100)


def test_optimizer_state_remains_compatible_after_eval_and_train():
    optimizer = optax.adam(0.1)

    def compute_loss(model):
        return jnp.mean(model(X) ** 2)

    @jax.jit
    def run_step(model, optimizer_state):
        gradients = jax.grad(compute_loss)(model)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state

    model = nn.Sequential(ShiftedInEvalMode(4, 2))
    initial_loss = compute_loss(model)
    optimizer_state = optimizer.init(model)
    for _ in range(10):
        model, optimizer_state = run_step(model.train(), optimizer_state)
        assert jax.jit(compute_loss)(model.eval()) > 1000
    assert compute_loss(model.train()) < initial_loss / 2


def test_module_as_optax_partition_labels():
    model = nn.Linear(4, 2)
    labels = jax.tree.map(lambda _: "frozen", model)
    labels.b = "trained"
    transforms = {"trained": optax.sgd(1.0), "frozen": optax.set_to_zero()}
    optimizer = optax.partition(transforms, lambda _: labels)
    gradients = jax.tree.map(jnp.ones_like, model)
    updates, _ = optimizer.update(gradients, optimizer.init(model))
    assert not updates.W.any()
    assert (updates.b == -1).all()


def test_module_as_optax_mask():
    model = nn.Linear(4, 2)
    model.b += 1
    mask = jax.tree.map(lambda _: False, model)
    mask.W = True
    decay = optax.add_decayed_weights(1.0, mask)
    gradients = jax.tree.map(jnp.zeros_like, model)
    updates, _ = decay.update(gradients, decay.init(model), model)
    assert_same(updates.W, model.W)
    assert_same(updates.b, 0 * model.b)
