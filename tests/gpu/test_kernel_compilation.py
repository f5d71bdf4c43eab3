"""The bilinear layer's two back ends under XLA's GPU compiler, Mosaic and ptxas. Nothing is run."""

import re

import h100
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from traffic import count_traffic_bytes
from workloads import MIB, Workload, make_abstract_array

import funcnn
from funcnn import bilinear

BENCHMARK_SHAPES = [
    (65_536, (64, 64, 64)),
    (32_768, (128, 128, 128)),
    (16_384, (256, 256, 64)),
    (8192, (148, 148, 97)),
    (65_536, (128, 128, 8)),
    (8192, (512, 512, 32)),
]
TRAFFIC_SHAPES = [
    (16_384, (256, 256, 64)),
    (8192, (148, 148, 97)),
    (30_000, (56, 27, 179)),
    (4475, (248, 151, 72)),
]
DTYPES = ["bfloat16", "float32"]


def make_workload(row_count, sizes, dtype="bfloat16", backend="mosaic_gpu"):
    def apply_layer(weight, bias, x1, x2):
        if backend == "jnp":
            return jnp.einsum("bi,oij,bj->bo", x1, weight, x2) + bias[None]
        with funcnn.use_backend(backend):
            return bilinear.apply({"weight": weight, "bias": bias}, x1, x2)

    in1, in2, out = sizes
    shapes = [(out, in1, in2), (out,), (row_count, in1), (row_count, in2)]
    return Workload(
        apply_layer, tuple(make_abstract_array(*shape, dtype=dtype) for shape in shapes)
    )


def compile_step(workload, compute_capability="9.0"):
    return h100.compile_function(workload.step, workload.arguments, compute_capability)


def count_kernels(compiled):
    return compiled.as_text().count('custom_call_target="mosaic_gpu')


@pytest.fixture(autouse=True)
def use_default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize("dtype", [*DTYPES, "float16"])
@pytest.mark.parametrize("row_count, sizes", BENCHMARK_SHAPES)
def test_no_kernel_spills_registers(row_count, sizes, dtype, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # Mosaic prints nothing for a cached kernel, so `row_count` differs from that of other tests.
    workload = make_workload(row_count + 1, sizes, dtype)
    kernel_count = count_kernels(compile_step(workload))
    report = "".join(capfd.readouterr())
    assert kernel_count >= 3
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert "Performance Loss" not in report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count, sizes", TRAFFIC_SHAPES)
@pytest.mark.parametrize("function_name", ["forward", "step"])
def test_memory_traffic_relative_to_einsum(function_name, row_count, sizes, dtype):
    def measure_traffic(backend):
        workload = make_workload(row_count, sizes, dtype, backend)
        function = getattr(workload, function_name)
        compiled = h100.compile_function(function, workload.arguments)
        return count_traffic_bytes(compiled)

    einsum_bytes = measure_traffic("jnp")
    assert einsum_bytes >= 0.9 * measure_traffic("xla")
    if min(sizes) >= 64:  # with fewer features, the inputs are a large part of the traffic
        assert einsum_bytes >= 3 * measure_traffic("mosaic_gpu")


@pytest.mark.parametrize("compute_capability", ["8.0", "8.9", "10.0", "12.0"])
def test_other_architectures_fall_back_to_xla(compute_capability):
    workload = make_workload(4096, (64, 64, 64))
    assert count_kernels(compile_step(workload, compute_capability)) == 0


def test_the_xla_back_end_launches_no_kernel():
    workload = make_workload(65_536, (64, 64, 64), backend="xla")
    assert count_kernels(compile_step(workload)) == 0


def test_plain_dots_launches_no_kernel():
    workload = make_workload(4096, (64, 64, 64))
    with funcnn.plain_dots():
        assert count_kernels(compile_step(workload)) == 0


def test_an_exported_program_has_no_kernel():
    workload = make_workload(4096, (64, 64, 64))
    device = jax.sharding.make_single_device_sharding(h100.get_devices()[0])
    arguments = [argument.update(sharding=device) for argument in workload.arguments]
    exported = jax.export.export(jax.jit(workload.step), platforms=["cuda"])(*arguments)
    assert "mosaic_gpu" not in exported.mlir_module()


def test_kernels_compile_in_64_bit_mode():
    workload = make_workload(4096, (64, 64, 64))
    with jax.enable_x64(True):
        assert count_kernels(compile_step(workload)) == 3


@pytest.mark.parametrize(
    "row_count, sizes",
    [(10_000_000, (8, 8, 2)), (9_000_000, (256, 256, 64)), (512, (900, 1100, 700))],
)
def test_huge_inputs_are_within_the_memory_bound(row_count, sizes):
    workload = make_workload(row_count, sizes)
    functions = (workload.forward, workload.step)
    bounds = workload.compute_memory_bounds(2048 * MIB)
    for function, bound in zip(functions, bounds, strict=True):
        compiled = h100.compile_function(function, workload.arguments)
        assert compiled.memory_analysis().temp_size_in_bytes <= bound
        assert count_kernels(compiled) > 0 or row_count == 512


@pytest.mark.parametrize(
    "axis_type, params_spec, rows_spec, kernel_count",
    [
        (AxisType.Explicit, jax.P(), jax.P(("data", "model")), 3),
        (AxisType.Explicit, jax.P("model"), jax.P("data"), 3),
        (AxisType.Explicit, jax.P(), jax.P("data"), 3),
        (AxisType.Explicit, jax.P(), jax.P(), 3),
        (AxisType.Auto, jax.P(), jax.P(("data", "model")), 0),
    ],
)
def test_a_step_on_four_devices(axis_type, params_spec, rows_spec, kernel_count):
    devices = h100.get_devices()
    device_grid = [devices[:2], devices[2:]]
    mesh = Mesh(device_grid, ("data", "model"), axis_types=(axis_type,) * 2)
    workload = make_workload(65_536, (64, 64, 128))
    specs = [params_spec, params_spec, rows_spec, rows_spec]
    arguments = [
        argument.update(sharding=NamedSharding(mesh, spec))
        for argument, spec in zip(workload.arguments, specs, strict=True)
    ]
    compiled = h100.compile_function(workload.step, arguments)
    assert count_kernels(compiled) == kernel_count
    assert "all-gather" not in compiled.as_text()


def test_an_unknown_back_end_is_an_error():
    with pytest.raises(ValueError, match=r"one of .*'mosaic_gpu'.*got 'triton'"):
        funcnn.use_backend("triton").__enter__()
