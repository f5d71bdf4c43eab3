"""The model in `saved/`, where `version1` to `version3` are from funcnn 0.1.0 to 0.3.0.

To write such a directory, run this in `tests/nn` with that release of funcnn:

    python -c "import saved_models; saved_models.write_fixtures('version2')"
"""

import collections
import dataclasses
import functools
import pickle
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.flax import save_file

import funcnn
from funcnn import nn

SAVED_DIRECTORY = Path(__file__).parent / "saved"
OPTIMIZER = optax.adamw(0.01)
X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)

Pair = collections.namedtuple("Pair", "layer scale")


@dataclasses.dataclass
class Options:
    scale: float
    layer: nn.Module
    activation: object


class Config:
    def __init__(self):
        self.shift = 0.25
        self.offsets = [funcnn.randn(1, 2)]


@dataclasses.dataclass(eq=False)
class Scale(nn.Module):
    gain: jax.Array
    options: Options

    def forward(self, x):
        return self.options.layer(x) * self.gain


class Everything(nn.Module):
    """Every layer class, and every attribute type that has a distinct pickle encoding."""

    def __init__(self):
        super().__init__()
        shared = nn.Linear(4, 4)
        self.encoder = nn.Sequential(shared, jax.nn.relu, nn.Linear(4, 4, False), jnp.tanh, shared)
        self.scorers = {
            "plain": nn.Bilinear(4, 4, 2),
            "affine": nn.Biaffine(4, 4, 2, linear1=False),
            "others": [
                nn.LowRankBilinear(4, 4, 2, rank=3),
                (nn.GroupedBilinear(4, 4, 2, groups=2),),
            ],
        }
        self.pair = Pair(nn.Linear(2, 2, dtype="bfloat16"), 1.5)
        self.options = Options(0.5, nn.Linear(2, 2), jax.nn.softplus)
        self.ordered = collections.OrderedDict(last=nn.Linear(2, 2))
        self.space = types.SimpleNamespace(layer=nn.Linear(2, 2), name="space")
        self.config = Config()
        self.scale = Scale(nn.Parameter(funcnn.randn(1, 2)), self.options)
        self.scale.config = self.config
        self.leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.3)
        self.method = self.score
        self.gain = nn.Parameter(funcnn.randn(1, 2))
        self.twin = nn.Parameter(funcnn.randn(1, 2))
        self.offset = funcnn.randn(1, 2)
        self.table = np.arange(2.0)[None]

    def score(self, h):
        lowrank, (grouped,) = self.scorers["others"]
        layers = (self.scorers["plain"], self.scorers["affine"], lowrank, grouped)
        return sum(layer(h, h) for layer in layers)

    def forward(self, x):
        y = self.leaky(self.method(self.encoder(x)))
        for layer in (self.pair.layer, self.options.layer, self.ordered["last"], self.space.layer):
            y = layer(y)
        y = y * self.pair.scale * self.options.scale * self.gain + self.twin
        y = self.options.activation(self.scale(y)) + self.scale.config.offsets[0]
        return y + self.offset + self.table + self.config.shift


@jax.jit
def run_training_step(model, optimizer_state):
    gradients = jax.grad(lambda model: jnp.mean(model(X) ** 2))(model)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, model)
    return optax.apply_updates(model, updates), optimizer_state


def train_two_steps(model, optimizer_state):
    for _ in range(2):
        model, optimizer_state = run_training_step(model, optimizer_state)
    return model, optimizer_state


def add_noise(array):
    return array + funcnn.randn(*array.shape, dtype=array.dtype) / 4


def write_fixtures(version):
    directory = SAVED_DIRECTORY / version
    directory.mkdir(exist_ok=True)
    funcnn.manual_seed(0)
    model = jax.tree.map(add_noise, Everything())
    model, optimizer_state = train_two_steps(model, OPTIMIZER.init(model))
    if version == "version1":
        model.twin = model.gain  # version 0.1.0 treated an aliased array as two parameters
    resumed_model, _ = train_two_steps(model, optimizer_state)
    outputs = {"output": model(X), "later": resumed_model(X)}
    save_file(model.state_dict(), directory / "state.safetensors")
    save_file(model.state_dict(layout="torch"), directory / "torch.safetensors")
    save_file(outputs, directory / "output.safetensors")
    (directory / "training.pickle").write_bytes(pickle.dumps((model, optimizer_state)))


class Functions(nn.Module):
    """Stores the funcnn functions that a version 3 pickle references by private module path."""

    def __init__(self):
        self.layer = nn.Bilinear(4, 4, 2)
        self.contract = funcnn.einsum
        self.make_scores = funcnn.dot_scores
        self.sample = funcnn.randn
        self.apply_layer = funcnn.bilinear.apply
        self.squares = functools.partial(funcnn.einsum, "bi,bi->b")

    def forward(self, x):
        y = self.apply_layer(dict(self.layer.named_parameters()), x, x)
        y += self.make_scores(x, x).logsumexp() + self.contract("bi,ci->bc", x, x)
        return y + self.squares(x, x)[:, None] + self.sample(2, 2, key=jax.random.key(0))


def write_functions_fixture(version):
    model = Functions()
    path = SAVED_DIRECTORY / version / "functions.pickle"
    path.write_bytes(pickle.dumps((model, model(X))))
