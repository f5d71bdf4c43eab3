"""Execution on several devices, and lowering for platforms that are not available."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import IN1, IN2, LAYERS, assert_close, make_inputs, make_step_function, sample_normal
from workloads import MIB, make_abstract_array

import funcnn
from funcnn import bilinear, linear, nn


class Partitioning(NamedTuple):
    """The mesh axes over which the batch axis and the output axis are sharded."""

    batch: str | tuple | None
    out: str | tuple | None


CPUS = jax.devices("cpu")
AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
PARTITIONINGS = {
    "batch": Partitioning(batch=("x", "y"), out=None),
    "out": Partitioning(batch=None, out=("x", "y")),
    "both": Partitioning(batch="x", out="y"),
}
SIZES = (IN1, IN2, 12)


def make_mesh(axis_type):
    axis_types = (AXIS_TYPES[axis_type],) * 2
    return jax.make_mesh((2, 2), ("x", "y"), axis_types, devices=CPUS)


def make_specs(layer, partitioning):
    """Return the partition specs of `params`, `x1` and `x2`."""
    mesh_axes = PARTITIONINGS[partitioning]
    params_specs = {
        key: P(*(mesh_axes.out if axis == "out" else None for axis in axes))
        for key, axes in layer.pure.LAYOUT.items()
    }
    return params_specs, P(mesh_axes.batch), P(mesh_axes.batch)


def make_arguments(layer, leading_shape=(8, 3)):
    return layer.params(SIZES), *make_inputs(leading_shape)


def shard_arguments(mesh, arguments, specs):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.device_put(arguments, shardings)


def make_forward(layer):
    """Return a function that calls both `pairwise` and `apply`."""

    def forward(*arguments):
        return layer.pure.pairwise(*arguments) + layer.pure.apply(*arguments)[:, None]

    return forward


def jit_step(function):
    return jax.jit(make_step_function(function))


def lower_to_text(jitted_function, arguments, platform):
    traced = jitted_function.trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@functools.cache
def run_on_single_device(name):
    layer = LAYERS[name]
    step = jit_step(make_forward(layer))
    return step(*make_arguments(layer))


@pytest.mark.parametrize("partitioning", PARTITIONINGS)
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_sharded_matches_single_device_without_all_gather(
    name, axis_type, partitioning, force_tiling
):
    layer = LAYERS[name]
    specs = make_specs(layer, partitioning)
    sharded = shard_arguments(make_mesh(axis_type), make_arguments(layer), specs)
    compiled = jit_step(make_forward(layer)).lower(*sharded).compile()
    assert "while" in compiled.as_text()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*sharded), run_on_single_device(name))


@pytest.mark.parametrize("name", LAYERS)
def test_inside_shard_map(name, force_tiling):
    layer = LAYERS[name]
    mesh = make_mesh("explicit")
    arguments = make_arguments(layer)
    specs = make_specs(layer, "both")
    sharded_forward = jax.shard_map(
        make_forward(layer),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("x", None, None, "y"),
    )
    with jax.set_mesh(mesh):
        sharded = shard_arguments(mesh, arguments, specs)
        actual = jit_step(sharded_forward)(*sharded)
    assert_close(actual, run_on_single_device(name))


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    "weight_spec, x1_spec, x2_spec",
    [
        (P(), P("x"), P()),
        (P(), P("x"), P("x")),
        (P("x"), P("x"), P("y")),
        (P(None, "x"), P(None, "x"), P(None, "y")),
    ],
)
def test_results_are_independent_of_the_sharding(axis_type, weight_spec, x1_spec, x2_spec):
    arguments = make_arguments(LAYERS["bilinear"], (8,))
    params_specs = {"weight": weight_spec, "bias": P()}
    specs = (params_specs, x1_spec, x2_spec)
    sharded = shard_arguments(make_mesh(axis_type), arguments, specs)
    step = jit_step(bilinear.pairwise)
    assert_close(step(*sharded), step(*arguments))


@pytest.mark.parametrize("partitioning", ["batch", "both"])
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_vmap_over_a_sharded_axis(axis_type, partitioning, force_tiling):
    layer = LAYERS["bilinear"]
    mesh = make_mesh(axis_type)
    arguments = make_arguments(layer, (8,))
    in_axes = (None, 0, 0)
    for function in (
        make_step_function(jax.vmap(bilinear.apply, in_axes)),
        jax.vmap(make_step_function(bilinear.apply), in_axes),
    ):
        with jax.set_mesh(mesh):
            sharded = shard_arguments(mesh, arguments, make_specs(layer, partitioning))
            compiled = jax.jit(function).lower(*sharded).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*sharded), jax.jit(function)(*arguments))


def test_a_large_bfloat16_step_on_an_auto_mesh():
    layer = LAYERS["bilinear"]
    arguments = (
        layer.params((12, 42, 128), "bfloat16"),
        sample_normal((3480, 12), "bfloat16"),
        sample_normal((3480, 42), "bfloat16"),
    )
    sharded = shard_arguments(make_mesh("auto"), arguments, make_specs(layer, "batch"))
    step = jit_step(bilinear.apply)
    assert_close(step(*sharded), step(*arguments), 2**-6)


def test_a_mesh_with_auto_and_explicit_axes(force_tiling):
    layer = LAYERS["bilinear"]
    axis_types = (AxisType.Auto, AxisType.Explicit)
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types, devices=CPUS)
    sharded = shard_arguments(mesh, make_arguments(layer), make_specs(layer, "both"))
    step = jit_step(make_forward(layer))
    assert_close(step(*sharded), run_on_single_device("bilinear"))


@pytest.mark.parametrize("spec", [P("y"), P(None, "y")])
def test_a_sharded_output_is_a_valid_input_to_the_next_layer(spec):
    mesh = make_mesh("explicit")
    x = sample_normal((8, 4))
    model = nn.Sequential(
        nn.Bilinear(4, 4, 6),
        nn.Linear(6, 4),
        nn.Linear(4, 2),
    )

    def compute_loss(model, x):
        return model(x, x).sum()

    step = jax.jit(jax.value_and_grad(compute_loss))
    expected = step(model, x)
    sharded_model = model.to(NamedSharding(mesh, spec))
    sharded_x = shard_arguments(mesh, x, P("x"))
    assert_close(step(sharded_model, sharded_x), expected)


@pytest.mark.parametrize("partitioning", PARTITIONINGS)
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_sharded_linear_layer(axis_type, partitioning):
    def compute_loss(params, x):
        return jnp.sum(linear.apply(params, x) ** 2)

    params = {"W": sample_normal((4, 12)), "b": sample_normal((1, 12))}
    x = sample_normal((8, 4))
    mesh = make_mesh(axis_type)
    mesh_axes = PARTITIONINGS[partitioning]
    specs = (P(None, mesh_axes.out), P(mesh_axes.batch))
    step = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))
    with jax.set_mesh(mesh):
        actual = step(*shard_arguments(mesh, (params, x), specs))
    assert_close(actual, step(params, x))


@pytest.mark.parametrize("partitioning", PARTITIONINGS)
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("row_count", [72_000, 720_000])
def test_memory_bound_per_device(axis_type, partitioning, row_count):
    layer = LAYERS["bilinear"]
    mesh = make_mesh(axis_type)
    x = make_abstract_array(row_count, 148)
    arguments = jax.tree.map(
        lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)),
        (layer.shapes((148, 148, 96)), x, x),
        make_specs(layer, partitioning),
    )

    def measure_bytes(function):
        compiled = jax.jit(function).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    output_bytes = row_count * 96 * 4 / len(CPUS)
    assert measure_bytes(bilinear.apply) <= 64 * MIB + output_bytes
    # If the output axis is sharded, each device computes partial input gradients for its rows.
    # The all-reduce requires a separate buffer for them.
    row_fraction = {"batch": 0, "out": 1, "both": 1 / 2}[partitioning]
    partial_gradient_bytes = row_fraction * row_count * (148 + 148) * 4
    step_bound = 64 * MIB + 3 * output_bytes + partial_gradient_bytes
    assert measure_bytes(make_step_function(bilinear.apply)) <= step_bound


def get_shardings(model):
    return [param.sharding for param in model.parameters()]


@pytest.mark.parametrize(
    "device, expected_devices",
    [
        ("cpu:2", {CPUS[2]}),
        (CPUS[3], {CPUS[3]}),
        (NamedSharding(make_mesh("explicit"), P("x", None, None)), set(CPUS)),
    ],
)
def test_reset_and_load_preserve_the_sharding(device, expected_devices):
    for model in (
        nn.Bilinear(2, 3, 4, device=device),
        nn.Linear(2, 4).to(device),
    ):
        initial_shardings = get_shardings(model)
        for sharding in initial_shardings:
            assert sharding.device_set == expected_devices
        model.reset_parameters()
        assert get_shardings(model) == initial_shardings
        model.load_state_dict(jax.device_get(model.state_dict()))
        assert get_shardings(model) == initial_shardings


@pytest.mark.parametrize("name", ["cpu:4", "tpu:99", "cpu:-1", "cdua", ""])
def test_the_error_for_an_unknown_device_lists_the_available_devices(name):
    with pytest.raises(ValueError, match="cpu:0, cpu:1, cpu:2, cpu:3"):
        nn.Linear(2, 3, device=name)


def test_a_failed_transfer_does_not_modify_the_module():
    model = nn.Sequential(nn.Bilinear(2, 3, 4), nn.Bilinear(2, 3, 5))
    with pytest.raises(ValueError, match="divi"):
        model.to(NamedSharding(make_mesh("auto"), P("x")))
    assert len(model[0].weight.devices()) == 1


@pytest.mark.parametrize("name", LAYERS)
def test_export_with_a_symbolic_batch(name, force_tiling):
    layer = LAYERS[name]
    forward = make_forward(layer)
    (batch_size,) = jax.export.symbolic_shape("batch")
    export = jax.export.export(jax.jit(forward), platforms=["cpu", "cuda", "tpu"])
    exported = export(
        layer.params(SIZES),
        make_abstract_array(batch_size, 3, IN1),
        make_abstract_array(batch_size, 3, IN2),
    )
    step = make_step_function(exported.call)
    assert_close(step(*make_arguments(layer)), run_on_single_device(name))
    arguments = make_arguments(layer, (1, 3))
    assert_close(exported.call(*arguments), forward(*arguments))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_accelerators_tile_only_large_inputs(name, platform):
    layer = LAYERS[name]
    params = layer.shapes((148, 148, 97), dtype="bfloat16")

    def lower_step(row_count):
        x = make_abstract_array(row_count, 148, dtype="bfloat16")
        return lower_to_text(jit_step(layer.pure.apply), (params, x, x), platform)

    small_step_text = lower_step(4096)
    assert "dot_general" in small_step_text
    assert "while" not in small_step_text
    assert "while" in lower_step(10_000_000)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_linear_layers_lower_for_accelerators(platform):
    model = nn.Sequential(nn.Linear(3, 4), jax.nn.relu, nn.Linear(4, 5))
    step = jax.jit(jax.grad(lambda model, x: model(x).sum()))
    x = np.ones((2, 3))
    assert "dot_general" in lower_to_text(step, (model, x), platform)


def test_memory_bound_of_a_biaffine_step_on_an_auto_mesh():
    layer = LAYERS["biaffine"]
    params = layer.shapes((768, 768, 4))
    sharding = NamedSharding(make_mesh("auto"), P(("x", "y")))
    x = jax.ShapeDtypeStruct((720_000, 768), "float32", sharding=sharding)
    compiled = jit_step(layer.pure.apply).lower(params, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 105 * MIB


@pytest.mark.parametrize("module, sizes", [(bilinear, SIZES), (linear, (IN1, 12))])
def test_weights_marked_as_reduced(module, sizes):
    params = module.init(jax.random.key(0), sizes)
    input_count = len(sizes) - 1
    inputs = make_inputs((8,))[:input_count]

    def compute_loss(params, inputs, params_spec=None):
        if params_spec is not None:
            params = jax.reshard(params, params_spec)
        return jnp.sum(module.apply(params, *inputs) ** 2)

    step = jax.value_and_grad(compute_loss, (0, 1))
    expected = step(params, inputs)
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        sharded = shard_arguments(mesh, (params, inputs), (P(), P("x")))
        actual = jax.jit(step, static_argnums=2)(*sharded, P(reduced={"x"}))
    assert_close(actual, expected)


def test_batch_and_output_axes_sharded_over_the_same_mesh_axis():
    def compute_loss(model, x):
        return jnp.sum(model(x) ** 2)

    mesh = make_mesh("explicit")
    model = nn.Linear(8, 4)
    x = sample_normal((8, 8))
    step = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))
    expected = step(model, x)
    model.to(NamedSharding(mesh, P(None, "x")))
    actual = step(model, shard_arguments(mesh, x, P("x")))
    assert_close(actual, expected)


def test_features_sharded_over_more_devices_than_groups():
    layer = LAYERS["grouped"]
    x = sample_normal((8, 8))
    arguments = (layer.params((8, 8, 3)), x, x)
    input_spec = P(None, ("x", "y"))
    specs = (P(), input_spec, input_spec)
    sharded = shard_arguments(make_mesh("explicit"), arguments, specs)
    step = jit_step(layer.pure.apply)
    assert_close(step(*sharded), step(*arguments))


def sum_all_operations(module, params, x1, x2):
    indices = np.zeros(x1.shape[:-1], "int32")
    scores = module.scores(params, x1, x2) / 8
    results = [
        module.apply(params, x1, x2),
        module.pairwise(params, x1[:, :9], x2[:, :7]),
        module.apply(params, x1, x2, output=indices),
        scores.at(indices, indices),
        scores.top_k(2)[0],
        scores.mask(causal=True).attend(x2),
        scores.cross_entropy(indices),
    ]
    return sum(result.sum(dtype="float32") for result in results)


def generate_bfloat16_cases():
    """Yield each function of `(params, x1, x2)` with its abstract `params`."""

    def apply_linear(params, x1, x2):
        return linear.apply(params, x1)

    def apply_einsum(weight, x1, x2):
        return funcnn.einsum("abi,abj,abk,ijk->ab", x1, x2, x1, weight)

    params = jax.eval_shape(lambda: linear.init(jax.random.key(0), (128, 8), dtype="bfloat16"))
    yield apply_linear, params
    yield apply_einsum, make_abstract_array(128, 128, 128, dtype="bfloat16")
    for layer in LAYERS.values():
        params = layer.shapes((128, 128, 100), dtype="bfloat16")
        yield functools.partial(sum_all_operations, layer.pure), params


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_programs_have_only_bfloat16_matmuls(platform):
    x = make_abstract_array(2, 40_000, 128, dtype="bfloat16")
    for function, params in generate_bfloat16_cases():
        text = lower_to_text(jit_step(function), (params, x, x), platform)
        assert "bitcast" not in text
        matmul_signatures = re.findall(r"dot_general.*: \((.*)\) -> (.*)", text)
        assert matmul_signatures
        for operand_types, result_type in matmul_signatures:
            assert operand_types.count("bf16") == 2
            assert result_type.endswith(("xbf16>", "xf32>"))  # an intermediate result is bfloat16
