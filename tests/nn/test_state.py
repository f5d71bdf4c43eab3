"""State dicts: their format, loading them, and converting a module's arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from oracle import assert_close, assert_same
from safetensors.flax import save_file

import funcnn
from funcnn import nn

# The storage format. Saved weights must remain loadable, so a change here needs a migration.
FORMAT = [
    (lambda: nn.Linear(2, 3), {"W": (2, 3), "b": (1, 3)}),
    (lambda: nn.Linear(2, 3, use_bias=False), {"W": (2, 3)}),
    (lambda: nn.Bilinear(2, 3, 4), {"weight": (4, 2, 3), "bias": (4,)}),
    (lambda: nn.Bilinear(2, 3, 4, bias=False), {"weight": (4, 2, 3)}),
    (
        lambda: nn.Biaffine(2, 3, 4),
        {"weight": (4, 2, 3), "bias": (4,), "weight1": (4, 2), "weight2": (4, 3)},
    ),
    (
        lambda: nn.LowRankBilinear(2, 3, 4, rank=5),
        {"factor1": (2, 5), "factor2": (3, 5), "factor_out": (5, 4), "bias": (4,)},
    ),
    (lambda: nn.GroupedBilinear(6, 10, 4, groups=2), {"weight": (4, 2, 3, 5), "bias": (4,)}),
    (
        lambda: nn.Sequential(nn.Bilinear(2, 3, 4), jnp.tanh, nn.Sequential(nn.Linear(4, 5))),
        {"0.weight": (4, 2, 3), "0.bias": (4,), "2.0.W": (4, 5), "2.0.b": (1, 5)},
    ),
]


@pytest.mark.parametrize("make_model, expected_shapes", FORMAT)
def test_state_dict_format(make_model, expected_shapes):
    state = make_model().state_dict()
    assert {key: value.shape for key, value in state.items()} == expected_shapes
    for layout in (None, "torch"):
        source = make_model()
        target = make_model()
        target.load_state_dict(source.state_dict(layout=layout), layout=layout)
        assert_same(target, source)


def test_torch_layout():
    layer = nn.Linear(2, 3)
    layer.b = np.array([[1.0, 2, 3]])
    assert_same(layer.state_dict(layout="torch"), {"weight": layer.W.T, "bias": layer.b[0]})
    with pytest.raises(ValueError, match='pass layout="torch"'):
        layer.load_state_dict(layer.state_dict(layout="torch"))
    with pytest.raises(ValueError, match="layout must be"):
        layer.state_dict(layout="pytorch")


def test_failed_load_reports_all_errors_and_leaves_the_model_unchanged():
    model = nn.Sequential(nn.Linear(2, 2), nn.Bilinear(4, 3, 5))
    original_state = model.state_dict()
    state = {
        "0.W": np.ones((2, 2)),
        "1.weight": np.ones((5, 3, 4)),
        "1.bias": "x",
        "extra": 1,
    }
    with pytest.raises(ValueError) as exception_info:
        model.load_state_dict(state)
    for substring in ("missing key '0.b'", "(5, 4, 3), got (5, 3, 4)", "'1.bias'", "key 'extra'"):
        assert substring in str(exception_info.value)
    assert_same(model.state_dict(), original_state)


def test_loading_copies_arrays_and_preserves_the_dtype():
    layer = nn.Linear(64, 64, use_bias=False)
    source = np.ones((64, 64), np.float32)
    layer.load_state_dict({"W": source})
    source[:] = 7
    assert (layer.W == 1).all()
    layer.to(dtype="bfloat16").load_state_dict({"W": source})
    assert_same(layer.W, jnp.full((64, 64), 7, "bfloat16"))
    jax_source = jnp.ones((64, 64), "bfloat16")
    layer.load_state_dict({"W": jax_source})
    jax_source.delete()
    assert (layer.W == 1).all()
    with pytest.raises(ValueError, match="imaginary"):
        layer.load_state_dict({"W": source * 1j})


def test_shared_module_is_loaded_from_any_of_its_keys():
    layer = nn.Linear(2, 2, use_bias=False)
    model = nn.Sequential(layer, layer)
    ones = np.ones((2, 2))
    assert list(model.state_dict()) == ["0.W"]
    assert list(model.state_dict(layout="torch")) == ["0.weight", "1.weight"]
    model.load_state_dict({"1.W": ones})
    with pytest.raises(ValueError, match="one shared parameter"):
        model.load_state_dict({"0.W": 2 * ones, "1.W": 3 * ones})
    assert (layer.W == 1).all()


def test_key_collision_raises():
    model = nn.Module()
    model.heads = {1: nn.Linear(2, 2), "1": nn.Linear(2, 2)}
    with pytest.raises(ValueError, match=r"both named 'heads\.1\.W'"):
        model.state_dict()


class LinearSubclass(nn.Linear):
    pass


def make_model_with_buffers(seed):
    model = LinearSubclass(3, 3)
    model.projection = funcnn.randn(3, 3, key=jax.random.key(seed))
    model.tables = {"int64": np.array([2**40 + seed]), "transposed": np.eye(2, 3, seed).T}
    model.key = jax.random.key(seed)
    model.names = np.array(["text", "is a static attribute"])
    return model


def test_buffers_are_saved_and_loaded(tmp_path):
    source = make_model_with_buffers(0)
    target = make_model_with_buffers(1)
    assert list(dict(source.named_parameters())) == ["W", "b"]
    save_file(source.state_dict(), tmp_path / "weights")
    target.load_state_dict(safetensors.numpy.load_file(tmp_path / "weights"))
    assert_same(target, source)  # buffers are part of the structure
    assert_same(target.projection, source.projection)
    assert target.key == source.key
    assert target.tables["int64"].tolist() == [2**40]


def test_to_casts_buffers_inside_jit_and_transfers_them_to_a_device():
    model = LinearSubclass(3, 3)
    device = jax.devices("cpu")[1]
    model.tables = [jnp.ones(3), np.ones(3), jnp.arange(3)]
    cast_model = jax.jit(lambda model: model.to("bfloat16"))(model)
    assert [table.dtype for table in cast_model.tables] == ["bfloat16", "bfloat16", "int32"]
    assert all(table.devices() == {device} for table in model.to(device).tables)


@pytest.mark.parametrize("dtype, value", [("float16", 1e5), ("int32", 2**32 + 5), ("int32", 0.5)])
def test_unrepresentable_value_raises(dtype, value):
    model = nn.Module()
    model.x = nn.Parameter(jnp.zeros(1, dtype))
    with pytest.raises(ValueError, match=f"'x': {dtype} cannot hold"):
        model.load_state_dict({"x": np.array([value])})
    assert model.x == 0


def test_overflowing_cast_raises_and_leaves_the_model_unchanged():
    model = nn.Linear(2, 2)
    model.b += 1e5
    with pytest.raises(ValueError, match="'b': float16 cannot hold"):
        model.to("float16")
    assert model.W.dtype == "float32"


def make_two_layer_model():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, use_bias=False))


def test_non_strict_loading():
    model = make_two_layer_model()
    ones = np.ones((2, 2))
    result = model.load_state_dict({"1.W": ones, "extra": ones}, strict=False)
    assert result.missing_keys == ["0.W", "0.b"]
    assert result.unexpected_keys == ["extra"]
    assert (model[1].W == 1).all()
    with pytest.raises(ValueError, match=r"unexpected key 'model\.1\.W'"):
        model.load_state_dict({"model.1.W": ones}, strict=False)
    with pytest.raises(ValueError, match="must have shape"):
        model.load_state_dict({"1.W": ones[0]}, strict=False)


def test_with_parameters():
    model = make_two_layer_model()
    x = jnp.ones((1, 2))
    original_state = model.state_dict()

    def compute_loss(parameters):
        return model.with_parameters(parameters)(x).sum()

    gradients = jax.jit(jax.grad(compute_loss))({"1.W": model[1].W})
    assert_close(gradients, {"1.W": model[0](x).T @ x})
    updated_model = model.with_parameters({"0.b": np.ones((1, 2))})
    assert (updated_model[0].b == 1).all()
    assert_same(model.state_dict(), original_state)
    with pytest.raises(ValueError, match="'W' is not among the parameters"):
        model.with_parameters({"W": x})
    with pytest.raises(ValueError, match=r"'0\.W' must be an array of shape \(2, 2\)"):
        model.with_parameters({"0.W": x})
