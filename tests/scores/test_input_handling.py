"""Inputs that could be misread silently, and valid inputs in unusual tracing contexts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import LAYERS, assert_close, assert_same, sample_normal, to_float64
from workloads import MIB, REDUCTIONS

import funcnn
from funcnn import bilinear, dot_scores, linear, mlp

Q = sample_normal((6, 4))
K = sample_normal((6, 4), seed=1)
SCORES = dot_scores(Q, K)
LABELS = np.arange(6, dtype="int32")
LARGE_IDS = np.array([0, 0, 0, 2**32, 2**32, 2**32])


def get_mask(scores):
    return np.isfinite(scores.dense()[..., 0])


@pytest.mark.parametrize("leading_shape", [(), (1,), (3,)])
def test_an_integer_matrix_is_not_read_as_indices(leading_shape):
    new_axes = (None,) * len(leading_shape)
    queries = jnp.broadcast_to(Q, (*leading_shape, 6, 4))
    scores = dot_scores(queries, K[new_axes])
    with pytest.raises(ValueError, match="for targets pass labels == 1"):
        scores.binary_cross_entropy(np.eye(6, dtype=int)[new_axes])


@pytest.mark.parametrize(
    "make_call",
    [
        lambda: SCORES.mask(jnp.equal, LARGE_IDS[:, None], LARGE_IDS[None]),
        lambda: SCORES.mask(jnp.equal, LABELS[:, None], LARGE_IDS[-1]),
        lambda: SCORES.mask(jnp.equal, LABELS[:, None], 2**32),
        lambda: SCORES.map(jnp.add, LARGE_IDS.astype("uint64")[:, None, None]),
        lambda: SCORES + LARGE_IDS[:, None, None],
        lambda: SCORES * LARGE_IDS[-1],
        lambda: SCORES.cross_entropy(LABELS, weights=LARGE_IDS),
        lambda: SCORES.attend(LARGE_IDS[:, None]),
        lambda: dot_scores(LARGE_IDS[:, None], Q[:, :1]),
    ],
)
def test_a_64_bit_integer_does_not_overflow(make_call):
    with pytest.raises(ValueError, match="up to 4294967296 in magnitude"):
        make_call()


@pytest.mark.parametrize(
    "convert, size",
    [
        *itertools.product([int, np.int64, jnp.int32], [2**29 + 100, 2**30 + 7, 2**31 - 4]),
        (jnp.uint32, 2**32 - 4),
        (np.int64, 2**40),
        (int, 2**70),
    ],
)
def test_a_window_with_a_large_offset_is_exact(convert, size):
    distances = np.arange(6)[None] - np.arange(6)[:, None]
    scores = SCORES.mask(window=(size, 0), offset=convert(size + 2))
    assert_same(get_mask(scores), distances >= 2)
    assert_same(get_mask(scores.T), distances.T >= 2)
    assert get_mask(SCORES.mask(window=size, offset=convert(0))).all()
    assert not get_mask(SCORES.mask(window=3, offset=convert(size))).any()
    if convert is not jnp.uint32:
        scores = SCORES.mask(window=(0, size), offset=convert(-size - 2))
        assert_same(get_mask(scores), distances <= -2)


def make_custom_jvp(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity


def make_custom_vjp(slope):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
    return identity


@pytest.mark.parametrize(
    "flag, make_identity",
    [("jax_custom_jvp3", make_custom_jvp), ("jax_custom_vjp3", make_custom_vjp)],
)
def test_custom_derivatives_remain_distinct_under_a_future_default(flag, make_identity, request):
    request.addfinalizer(functools.partial(jax.config.update, flag, jax.config.values[flag]))
    jax.config.update(flag, True)
    for slope in (2.0, -1.0):
        gradient = jax.grad(lambda q, f=make_identity(slope): dot_scores(q, K).map(f).sum())(Q)  # noqa: B008
        assert_close(gradient, slope * np.ones((6, 6)) @ to_float64(K))


@pytest.mark.parametrize(
    "shape, make_scores",
    [
        ((), lambda array: SCORES * array),
        ((), lambda array: SCORES - array),
        ((), lambda array: SCORES.map(jnp.multiply, array)),
        ((), lambda array: SCORES.map(lambda score: score * array)),
        ((64,), lambda array: SCORES.map(lambda score: score * jnp.sum(array))),
        ((6, 6, 1), lambda array: SCORES + array),
        ((6, 4), lambda array: dot_scores(Q, array)),
    ],
)
def test_scores_do_not_alias_a_numpy_array(shape, make_scores):
    memory = np.ones(1024, "float32")
    start = -memory.ctypes.data % 64 // 4  # JAX uses aligned memory without a copy
    array = memory[start : start + np.prod(shape, dtype=int)].reshape(shape)
    expected = np.array(make_scores(array.copy()).dense())
    scores = make_scores(array)
    array[...] = 2
    assert_same(scores.dense(), expected)


FLOAT32_PRECISIONS = [
    "F32_F32_F32",
    lax.DotAlgorithmPreset.F32_F32_F32,
    ["highest", "highest"],
    (lax.Precision.DEFAULT, lax.Precision.HIGHEST),
]


@pytest.mark.parametrize("precision", FLOAT32_PRECISIONS, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_form_of_float32_precision_prevents_intermediate_rounding(name, precision):
    layer = LAYERS[name].pure
    x = sample_normal((200, 64), "bfloat16")
    params = LAYERS[name].params((64, 64, 8), "bfloat16")
    for function in (
        layer.pairwise,
        lambda *arrays, **options: layer.scores(*arrays, **options).dense(),
    ):
        expected = function(params, x, x, precision="highest")
        actual = function(params, x, x, precision=precision)
        is_close = np.isclose(to_float64(actual), to_float64(expected), rtol=1e-4)
        assert is_close.mean() > 0.99  # another order of summation may round a result differently


def test_a_list_of_precisions_is_accepted_everywhere():
    precision = ["highest", "highest"]
    expected = to_float64(Q) @ to_float64(K).T
    assert_close(funcnn.einsum("ni,mi->nm", Q, K, precision=precision), expected)
    assert_close(dot_scores(Q, K, precision=precision).dense()[..., 0], expected)
    assert_close(linear.apply({"W": K.T}, Q, precision=precision), expected)
    assert_close(mlp.apply([{"W": K.T}], Q, precision=precision), expected)


@pytest.mark.parametrize(
    "precision",
    [
        "F16_F16_F32",
        lax.DotAlgorithmPreset.F16_F16_F16,
        lax.DotAlgorithm("float16", "float16", "float32"),
    ],
    ids=str,
)
@pytest.mark.parametrize("values", [(2**-10, 256), (256, 2**-10)])
def test_a_float16_algorithm_does_not_overflow(values, precision):
    x1, x2 = (jnp.full((5, 8), value, "float16") for value in values)
    params = {"weight": jnp.full((3, 8, 8), 128, "float16")}
    assert (bilinear.pairwise(params, x1, x2, precision=precision) == 2048).all()
    assert (bilinear.scores(params, x1, x2, precision=precision).dense() == 2048).all()


def reduce_scores(name, x):
    keys = jnp.concatenate([x, jnp.cos(x)]) if name == "top_k" else x
    return REDUCTIONS[name](dot_scores(x, keys), x, LABELS % 5)


X64_FUNCTIONS = {
    "layer": lambda x: bilinear.apply({"weight": x[:, :, None] * x[:, None]}, x, x),
    "output": lambda x: bilinear.apply({"weight": x[:, :, None] * x[:, None]}, x, x, output=LABELS),
    "einsum": lambda x: funcnn.einsum("bi,bj,bk->ijk", x, x, x),
    **{name: functools.partial(reduce_scores, name) for name in REDUCTIONS},
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", X64_FUNCTIONS)
def test_64_bit_mode_inside_jit(name, dtype, any_tiling):
    def compute_loss(x):
        return jnp.sin(X64_FUNCTIONS[name](x)).sum()

    @jax.jit
    def run_step(x):
        with jax.enable_x64(True):
            results = jax.value_and_grad(compute_loss)(x.astype(dtype))
            return jax.tree.map(lambda result: result.astype("float32"), results)

    assert_close(run_step(Q / 4), jax.jit(jax.value_and_grad(compute_loss))(Q / 4), 1e-3)


def test_lenient_promotion_inside_a_strict_jit():
    @jax.jit
    def compute_output(x):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return dot_scores(x, K).map(jnp.add, LABELS[:, None, None]).attend(K.astype("float16"))

    with jax.numpy_dtype_promotion("strict"):
        assert_close(compute_output(Q), SCORES.attend(K), 1e-3)


@pytest.mark.parametrize("transformation", ["vmap", "shard_map"])
def test_axis_index_inside_map_and_mask(transformation, any_tiling):
    def reduce_block(q):
        scores = dot_scores(q, K).map(lambda score: score * (1 + lax.axis_index("blocks")))
        return scores.mask(lambda column: column > lax.axis_index("blocks"), LABELS[None]).sum(-2)

    def compute_output(q):
        if transformation == "vmap":
            return jax.vmap(reduce_block, axis_name="blocks")(q.reshape(2, 3, 4)).reshape(6, 1)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("blocks",))
        return jax.shard_map(
            reduce_block, mesh=mesh, in_specs=jax.P("blocks"), out_specs=jax.P("blocks")
        )(q)

    block_indices = np.arange(6)[:, None] // 3
    factors = (1 + block_indices) * (block_indices < LABELS)
    result, gradient = jax.jit(jax.value_and_grad(lambda q: compute_output(q).sum()))(Q)
    dense_scores = to_float64(Q) @ to_float64(K).T
    assert_close(result, np.sum(dense_scores * factors))
    assert_close(gradient, factors @ to_float64(K))


def test_a_collective_of_the_score_is_an_error():
    def compute_output(q):
        return dot_scores(q, K).map(lambda score: lax.psum(score, "blocks")).sum()

    with pytest.raises(TypeError, match="psum uses a named axis and depends on the pair"):
        jax.vmap(compute_output, axis_name="blocks")(Q.reshape(2, 3, 4))


@pytest.mark.parametrize(
    "modify",
    [
        lambda scores, size: scores.mask(causal=True, offset=size - 3),
        lambda scores, size: scores.mask(window=2, offset=size - 3),
        lambda scores, size: scores / size,
        lambda scores, size: size * scores - size,
        lambda scores, size: scores.map(jnp.divide, size),
        lambda scores, size: scores.map(lambda score: score / size),
        lambda scores, size: scores.mask(jnp.less, jnp.arange(size)[None], size - 2),
    ],
)
def test_a_symbolic_size_is_a_number(modify):
    @jax.jit
    def compute_output(k):
        return modify(dot_scores(Q[:2], k), k.shape[0]).attend(k)

    keys = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 4"), "float32")
    assert_close(jax.export.export(compute_output)(keys).call(K), compute_output(K))


@pytest.mark.parametrize(
    "nest",
    [
        lambda f, score: lax.cond(score > 0, f, jnp.sin, score),
        lambda f, score: lax.fori_loop(0, 2, lambda _, x: f(x), score),
        lambda f, score: jax.checkpoint(lambda x: lax.cond(x > 0, f, jnp.sin, x))(score),
    ],
)
def test_a_vector_inside_nested_code_is_within_the_memory_bound(nest):
    def expand_and_reduce(score):
        return jnp.tanh(score * jnp.arange(64.0)).sum()

    def compute_output(x):
        return dot_scores(x, x).map(functools.partial(nest, expand_and_reduce)).sum(-2)

    compiled = jax.jit(compute_output).lower(jax.ShapeDtypeStruct((8192, 32), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 65 * MIB


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (
            lambda: SCORES.at(LABELS[:, None], LABELS[None]),
            r"rows must have shape \(\*, e\).*flatten",
        ),
        (lambda: SCORES - SCORES, "use map"),
        (lambda: SCORES * SCORES, "use map"),
        (lambda: SCORES / np.ones((6, 1, 1)), r"map\(jnp\.divide"),
    ],
)
def test_an_error_suggests_the_correct_call(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        invalid_call()
    assert "(any)" not in str(error.value)
