"""The layer classes: initialization, subclassing and attribute assignment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from containers import copy_with_pickle
from oracle import LAYERS, SIZES, assert_close, assert_same, make_inputs, sample_normal

import funcnn
from funcnn import linear, nn

KEY = jax.random.key(0)
X = sample_normal((3, 4))


def test_manual_seed_determines_the_global_prng_state():
    def sample_arrays():
        return {
            "linear": nn.Linear(3, 3).W,
            "randn": funcnn.randn(3, 3),
            "glorot": nn.init.glorot_uniform(3, 3),
        }

    samples = sample_arrays()
    assert not np.array_equal(samples["linear"], samples["glorot"])
    funcnn.manual_seed(1)
    assert not np.array_equal(sample_arrays()["linear"], samples["linear"])
    funcnn.manual_seed(0)
    nn.Linear(3, 3, key=KEY)  # an explicit key must not advance the global state
    assert_same(sample_arrays(), samples)
    with pytest.raises(TypeError, match="seed must be an integer"):
        funcnn.manual_seed(0.5)


def test_distinct_seeds_give_distinct_reproducible_samples():
    seeds = [7, -7, 7 + 2**32, 7 - 2**32, -1, 2**32 - 1, 2**32, 2**63, -(2**63), 2**200]
    samples = set()
    for seed in seeds * 2:
        funcnn.manual_seed(seed)
        samples.add(funcnn.randn(4).tobytes())
    assert len(samples) == len(seeds)


@pytest.mark.parametrize("seed", [0, 7, 2**31, 2**32 - 1])
def test_32_bit_seed_matches_jax_random_key(seed):
    funcnn.manual_seed(seed)
    first_key = jax.random.fold_in(jax.random.key(seed), 0)
    assert_same(funcnn.randn(4), jax.random.normal(first_key, [4]))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
@pytest.mark.parametrize(
    "sample_array", [lambda: nn.Bilinear(2, 2, 2).weight, lambda: funcnn.randn(2)]
)
def test_sampling_without_a_key_under_a_transformation_raises(transform, sample_array):
    with pytest.raises(RuntimeError, match="pass key="):
        transform(lambda x: sample_array())(X)
    sample_after_error = sample_array()
    funcnn.manual_seed(0)
    assert_same(sample_after_error, sample_array())


def test_init_params():
    layer = nn.Linear(4, 2, dtype="bfloat16", key=KEY)
    assert_same(layer.state_dict(), linear.init(KEY, (4, 2), dtype="bfloat16"))
    layer._init_params(lambda rows, columns: np.ones((rows, columns)))
    with pytest.raises(ValueError, match=r"must return shape \(4, 2\), got \(2, 4\)"):
        layer._init_params(lambda rows, columns: np.zeros((columns, rows)))
    assert_same(layer.W, jnp.ones((4, 2), "bfloat16"))


def test_subclass_can_override_initialization():
    class NormalLinear(nn.Linear):
        def _init_params(self, init_fn=None):
            super()._init_params(init_fn or funcnn.randn)

    class ZeroBilinear(nn.Bilinear):
        def reset_parameters(self):
            self.weight = jnp.zeros(self.weight.shape)

    layer = NormalLinear(4, 2, key=KEY)
    assert_same(layer.W, funcnn.randn(4, 2, key=KEY))
    layer.reset_parameters(key=jax.random.key(1))
    assert_same(layer.W, funcnn.randn(4, 2, key=jax.random.key(1)))
    zero_layer = ZeroBilinear(2, 3, 4, dtype="float16")
    assert_same(zero_layer.weight, jnp.zeros((4, 2, 3), "float16"))


def test_subclass_can_add_parameters():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.scale = nn.Parameter(3.0)

        def forward(self, x):
            return self.scale * super().forward(x)

    model = Scaled()
    model.reset_parameters()
    assert list(model.state_dict()) == ["W", "b", "scale"]
    assert_close(model(X), 3 * X @ model.W)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_weight_init(layer):
    options = layer.options | {"weight_init": jax.nn.initializers.normal()}
    expected = layer.pure.init(KEY, SIZES, **options)
    model = layer.cls(*SIZES, key=KEY, **options)
    assert_same(copy_with_pickle(model).state_dict(), expected)
    model = layer.cls(*SIZES, **layer.options)
    model.reset_parameters(key=KEY, weight_init=options["weight_init"])
    assert_same(model.state_dict(), expected)


def test_weight_init_is_passed_to_overridden_reset_parameters():
    class Shifted(nn.Linear):
        def reset_parameters(self, **options):
            super().reset_parameters(**options)
            self.W += 1

    layer = Shifted(2, 3, weight_init=jax.nn.initializers.ones)
    assert (layer.W == 2).all()


def test_pairwise_uses_overridden_forward():
    class ResidualBilinear(nn.Bilinear):
        def forward(self, x1, x2):
            residual = jnp.concatenate([x1, x2], axis=-1)  # does not broadcast
            return jnp.tanh(super().forward(x1, x2)) + residual[..., 2:7]

    layer = ResidualBilinear(*SIZES)
    x1, x2 = make_inputs((2, 3), (2, 7))
    output = layer.pairwise(x1, x2)
    for row, column in np.ndindex(3, 7):
        expected = layer(x1[:, row], x2[:, column])
        assert_close(output[:, row, column], expected)


def test_forward_can_call_the_pairwise_function_but_not_the_method():
    class ArcScorer(nn.Bilinear):
        def forward(self, x1, x2):
            return funcnn.bilinear.pairwise({"weight": self.weight, "bias": self.bias}, x1, x2)

    class Recursive(nn.Bilinear):
        def forward(self, x1, x2):
            return self.pairwise(x1, x2)

    x1, x2 = make_inputs((3,), (7,))
    actual = ArcScorer(*SIZES, key=KEY)(x1, x2)
    expected = nn.Bilinear(*SIZES, key=KEY).pairwise(x1, x2)
    assert_close(actual, expected)
    with pytest.raises(ValueError, match=r"forward cannot call it.*funcnn\.bilinear\.pairwise"):
        Recursive(*SIZES)(x1, x2)


class LinearSubclass(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "make_layer, name, value, message",
    [
        (lambda: nn.Linear(3, 3), "weight", np.eye(3), "its parameters are W, b"),
        (lambda: nn.Linear(3, 3), "requires_grad", False, "need a subclass"),
        (lambda: nn.Biaffine(3, 3, 2), "linear1", False, "cannot assign linear1"),
        (lambda: LinearSubclass(3, 3), "use_bias", False, "use_bias"),
        (lambda: LinearSubclass(3, 3), "in_size", 4, "sizes are fixed"),
        (lambda: LinearSubclass(3, 3), "W", np.eye(4), r"shape \(3, 3\)"),
        (lambda: nn.Bilinear(3, 3, 2, False), "weight", np.ones((5, 3, 3)), r"shape \(2, 3, 3\)"),
        (lambda: nn.Bilinear(3, 3, 2), "out_features", 5, "sizes are fixed"),
    ],
)
def test_invalid_assignment_raises_and_leaves_the_layer_unchanged(make_layer, name, value, message):
    layer = make_layer()
    original_repr = repr(layer)
    original_state = layer.state_dict()
    with pytest.raises((AttributeError, ValueError), match=message):
        setattr(layer, name, value)
    assert repr(layer) == original_repr
    assert_same(layer.state_dict(), original_state)


def test_use_bias_is_false_after_removing_the_bias():
    layer = nn.Linear(3, 3)
    layer.b = None
    assert not layer.use_bias
    assert "use_bias=False" in repr(layer)
