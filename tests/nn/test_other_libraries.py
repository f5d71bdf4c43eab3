"""Interoperability with safetensors, Orbax, PyTorch, Equinox and Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, assert_same, make_inputs

from funcnn import nn


def make_model(dtype=None):
    model = nn.Sequential(
        nn.Bilinear(4, 6, 5),
        jax.nn.relu,
        nn.Linear(5, 5),
        nn.Linear(5, 2, use_bias=False),
    )
    model[2].b = np.arange(5.0)[None]
    return model.to(dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_safetensors(dtype, tmp_path):
    safetensors = pytest.importorskip("safetensors.flax")
    source = make_model(dtype)
    target = make_model(dtype)
    safetensors.save_file(source.state_dict(), tmp_path / "weights")
    target.load_state_dict(safetensors.load_file(tmp_path / "weights"))
    assert_same(target, source)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    source = make_model()
    target = make_model()
    source.mean = jnp.ones(3)  # a buffer
    target.mean = jnp.zeros(3)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", source.state_dict())
        checkpointer.wait_until_finished()
        restored_state = checkpointer.restore(tmp_path / "weights", target.state_dict())
    target.load_state_dict(restored_state)
    assert_same(target, source)
    assert_same(target.mean, source.mean)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def make_torch_model(torch):
    return torch.nn.Sequential(
        torch.nn.Bilinear(4, 6, 5),
        torch.nn.ReLU(),
        torch.nn.Linear(5, 5),
        torch.nn.Linear(5, 2, bias=False),
    )


@pytest.mark.parametrize("direction", ["import", "export"])
def test_outputs_and_gradients_match_pytorch(torch, direction):
    model = make_model()
    torch_model = make_torch_model(torch)
    torch_parameters = dict(torch_model.named_parameters())
    if direction == "import":
        model.load_state_dict(torch_parameters, layout="torch")
    else:
        state = model.state_dict(layout="torch")
        torch_model.load_state_dict({key: torch.from_dlpack(value) for key, value in state.items()})

    inputs = make_inputs((3,))
    torch_inputs = [torch.tensor(np.asarray(x)) for x in inputs]
    torch_hidden = torch_model[0](*torch_inputs)
    torch_output = torch_model[1:](torch_hidden)
    assert_close(model(*inputs), torch_output.detach().numpy())

    torch_output.square().sum().backward()
    expected_gradients = {key: value.grad.numpy() for key, value in torch_parameters.items()}
    gradients = jax.grad(lambda model: jnp.sum(model(*inputs) ** 2))(model)
    assert_close(gradients.state_dict(layout="torch"), expected_gradients)


def test_square_pytorch_weight_requires_an_explicit_layout(torch):
    model = nn.Linear(4, 4)
    torch_model = torch.nn.Linear(4, 4)
    with pytest.raises(ValueError, match='layout="torch"'):
        model.load_state_dict(torch_model.state_dict())
    model.load_state_dict(torch_model.state_dict(), layout="torch")
    expected = torch_model(torch.eye(4)).detach().numpy()
    torch_model.bias.data.zero_()  # the loaded bias must not share memory with this one
    assert_close(model(np.eye(4)), expected)


def test_bfloat16_import_from_pytorch_is_bit_exact(torch):
    model = nn.Bilinear(4, 6, 5, dtype="bfloat16")
    torch_model = torch.nn.Bilinear(4, 6, 5).bfloat16()
    model.load_state_dict(torch_model.state_dict())
    expected_bits = torch_model.weight.detach().view(torch.int16).numpy()
    assert_same(model.weight.view("int16"), expected_bits)


def test_transposed_tensor_round_trips_through_safetensors(torch, tmp_path):
    safetensors = pytest.importorskip("safetensors.flax")
    layer = nn.Linear(2, 3)
    weight = torch.arange(6.0).reshape(3, 2)
    layer.W = jnp.from_dlpack(weight.T)
    safetensors.save_file(layer.state_dict(), tmp_path / "weights")
    loaded_state = safetensors.load_file(tmp_path / "weights")
    assert_same(loaded_state["W"], weight.T.numpy())


def test_integer_overflow_from_pytorch_raises(torch):
    model = nn.Module()
    model.count = jnp.zeros(1, "int32")
    with pytest.raises(ValueError, match="'count': int32 cannot hold"):
        model.load_state_dict({"count": torch.tensor([2**32 + 5])})


@pytest.mark.parametrize("library_name", ["torch", "equinox", "flax.nnx"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_layer_from_another_library_raises(library_name):
    library = pytest.importorskip(library_name, exc_type=ImportError)
    constructors = {
        "torch": lambda: library.nn.Linear(2, 2),
        "equinox": lambda: library.nn.Linear(2, 2, key=jax.random.key(0)),
        "flax.nnx": lambda: library.Linear(2, 2, rngs=library.Rngs(0)),
    }
    layer = constructors[library_name]()
    for foreign_callable in (layer, lambda x: layer(x)):
        with pytest.raises(TypeError, match=r"'1' references a .* neither trained nor saved"):
            nn.Sequential(nn.Linear(2, 2), foreign_callable)
