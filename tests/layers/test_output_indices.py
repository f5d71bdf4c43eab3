"""`output=ids` is equivalent to computing all outputs and gathering `ids` from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import LAYERS, assert_close, make_step_function, sample_normal

from funcnn import biaffine, bilinear

IN1 = 12
IN2 = 14
OUT = 5
SIZES = (IN1, IN2, OUT)
ROW_COUNT = 41
GENERATOR = np.random.default_rng(0)
IDS = {
    "skewed": np.minimum(GENERATOR.zipf(2, ROW_COUNT) - 1, OUT - 1),
    "uniform": GENERATOR.integers(OUT, size=ROW_COUNT),
    "all equal": np.full(ROW_COUNT, 3),
    "some unused": GENERATOR.choice([1, 4], ROW_COUNT),
}


class Arguments(NamedTuple):
    params: dict
    x1: jax.Array
    x2: jax.Array


def make_arguments(name, batch_shape1=(ROW_COUNT,), batch_shape2=(ROW_COUNT,), dtype="float32"):
    return Arguments(
        params=LAYERS[name].params(SIZES, dtype),
        x1=sample_normal((*batch_shape1, IN1), dtype),
        x2=sample_normal((*batch_shape2, IN2), dtype),
    )


def gather_outputs(outputs, ids):
    indices = jnp.expand_dims(ids, range(ids.ndim, outputs.ndim))
    return jnp.take_along_axis(outputs, indices, axis=-1)


def make_indexed_function(function):
    """Return a function that passes its fourth argument as `output=`."""

    def apply_indexed(params, x1, x2, ids):
        return function(params, x1, x2, output=ids)

    return apply_indexed


def make_reference_function(function):
    """Return a function that computes all outputs and gathers with its fourth argument."""

    def apply_and_gather(params, x1, x2, ids):
        outputs = function(params, x1, x2)
        return gather_outputs(outputs, ids)

    return apply_and_gather


def make_indexed_step(function):
    return jax.jit(make_step_function(make_indexed_function(function)))


def make_reference_step(function):
    return jax.jit(make_step_function(make_reference_function(function)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("method", ["apply", "tiled apply", "pairwise", "scores"])
def test_values_and_gradients(name, method, request):
    if method == "tiled apply":
        request.getfixturevalue("force_tiling")
    layer = LAYERS[name]

    def materialize_scores(*arguments, **options):
        return layer.pure.scores(*arguments, **options).dense()

    functions = {
        "apply": layer.pure.apply,
        "tiled apply": layer.pure.apply,
        "pairwise": layer.pure.pairwise,
        "scores": materialize_scores,
    }
    indexed_step = make_indexed_step(functions[method])
    reference_step = make_reference_step(functions[method])
    arguments = make_arguments(name)
    for ids in IDS.values():
        assert_close(indexed_step(*arguments, ids), reference_step(*arguments, ids))
    if method == "apply":
        ids = IDS["some unused"]
        expected = gather_outputs(layer.expected(*arguments), ids)
        assert_close(layer.pure.apply(*arguments, output=ids), expected)


@pytest.mark.parametrize(
    "batch_shape1, batch_shape2",
    [
        ((), ()),
        ((), (3,)),
        ((3,), ()),
        ((2, 9), (2, 1)),
        ((2, 1), (2, 3)),
        ((0,), (0,)),
    ],
)
def test_broadcasting(batch_shape1, batch_shape2):
    arguments = make_arguments("biaffine", batch_shape1, batch_shape2)
    ids = GENERATOR.integers(OUT, size=batch_shape1)
    indexed_step = make_step_function(make_indexed_function(biaffine.apply))
    reference_step = make_step_function(make_reference_function(biaffine.apply))
    assert_close(indexed_step(*arguments, ids), reference_step(*arguments, ids))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_classes_with_out_of_range_and_invalid_ids(name):
    layer = LAYERS[name]
    model = layer.cls(*SIZES, **layer.options)
    _, x1, x2 = make_arguments(name, (4,), (4,))
    ids = np.array([-1, 2, 5, 2**32 + 1])
    output = model(x1, x2, output=ids)
    pairwise_output = model.pairwise(x1, x2, output=ids)
    scores = model.scores(x1, x2, output=ids)
    for result in (output, pairwise_output, scores.logsumexp(), scores.queries):
        is_nan_row = np.isnan(result).reshape(4, -1).all(axis=1)
        assert is_nan_row.tolist() == [True, False, True, True]
    assert_close(pairwise_output[1], model.pairwise(x1, x2)[1, :, 2:3])
    with pytest.raises(ValueError, match=r"leading shape of x1, \(4,\), got \(4, 1\)"):
        model(x1, x2, output=ids[:, None])
    with pytest.raises(TypeError, match="output must hold integer indices"):
        model.scores(x1, x2, output=ids * 1.0)


def stack_with_reversed(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), tree)


def vmap_over_rows(function, *arguments):
    step = jax.vmap(make_step_function(function), in_axes=(None, 0, 0, 0))
    return step(*arguments)


def vmap_over_all_arguments(function, *arguments):
    step = jax.vmap(make_step_function(function))
    return step(*stack_with_reversed(arguments))


def vmap_over_params(function, params, x1, x2, ids):
    step = jax.vmap(make_step_function(function), in_axes=(0, None, None, None))
    return step(stack_with_reversed(params), x1, x2, ids)


def vmap_over_ids(function, params, x1, x2, ids):
    step = jax.vmap(make_step_function(function), in_axes=(None, None, None, 0))
    return step(params, x1, x2, stack_with_reversed(ids))


def compute_jvp_of_checkpointed_step(function, params, x1, x2, ids):
    step = make_step_function(jax.checkpoint(function))
    primals = (params, x1, x2)
    return jax.jvp(lambda *arguments: step(*arguments, ids), primals, primals)


@pytest.mark.parametrize(
    "transform",
    [
        vmap_over_rows,
        vmap_over_all_arguments,
        vmap_over_params,
        vmap_over_ids,
        compute_jvp_of_checkpointed_step,
    ],
)
def test_transformations(transform):
    arguments = (*make_arguments("bilinear"), IDS["skewed"])
    run_transformed = jax.jit(transform, static_argnums=0)
    actual = run_transformed(make_indexed_function(bilinear.apply), *arguments)
    expected = run_transformed(make_reference_function(bilinear.apply), *arguments)
    assert_close(actual, expected)


@pytest.mark.slow
def test_bfloat16(force_tiling):
    arguments = (*make_arguments("biaffine", dtype="bfloat16"), IDS["skewed"])
    actual = make_indexed_step(biaffine.apply)(*arguments)
    expected = make_reference_step(biaffine.apply)(*arguments)
    assert_close(actual, expected, 2**-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    params, x1, x2 = make_arguments("bilinear", (40,), (40,))
    batch = (x1, x2, IDS["skewed"][:40])
    sharded_batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    actual = make_indexed_step(bilinear.apply)(params, *sharded_batch)
    expected = make_reference_step(bilinear.apply)(params, *batch)
    assert_close(actual, expected)


def test_export_with_symbolic_row_count():
    arguments = (*make_arguments("bilinear"), jnp.array(IDS["skewed"]))
    shapes = jax.export.symbolic_args_specs(arguments, (None, "n, _", "n, _", "n"))
    indexed_step = make_indexed_step(bilinear.apply)
    exported = jax.export.export(indexed_step, platforms=["cpu", "cuda", "tpu"])(*shapes)
    expected = make_reference_step(bilinear.apply)(*arguments)
    assert_close(exported.call(*arguments), expected)
