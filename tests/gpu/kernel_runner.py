"""Running a function on the fused kernels: on an H100 or H200, or else interpreted."""

import contextlib
import functools
import io
from unittest import mock

import jax
from jax.pallas import mosaic_gpu as plgpu

import funcnn
from funcnn._contraction.api import contraction_primitive
from funcnn._mosaic_gpu import launch
from funcnn._tiling import target

ROWS_KERNEL = "contract_rows_kernel"
WEIGHT_KERNEL = "sum_outer_products_kernel"


def has_hopper_gpu():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


@contextlib.contextmanager
def record_kernels():
    """Yield a list that receives the name of each kernel that is launched or lowered."""
    kernel_names = []
    launch_kernel = launch.launch_kernel

    def record_launch(kernel, *arguments):
        kernel_names.append(kernel.__name__)
        return launch_kernel(kernel, *arguments)

    with mock.patch.object(launch, "launch_kernel", record_launch):
        yield kernel_names


@contextlib.contextmanager
def interpret_kernels():
    """Run each contraction as it would be lowered for an H100, and fail on a data race.

    The interpreter's effects cannot arise at lowering. So `jit` is off, and the primitive's eager
    implementation calls the back end directly.
    """
    h100 = target.LoweringTarget(
        target.ACCELERATOR, False, 1, compute_capabilities=frozenset({"9.0"})
    )
    interpreter = plgpu.InterpretGPUParams(detect_races=True)

    @functools.cache
    def jit_operation(operation):
        return jax.jit(
            lambda operands: contraction_primitive.implementation(operation, operands, h100)
        )

    def run_operation(*operands, operation):
        with jax.disable_jit(False), plgpu.force_gpu_interpret_mode(interpreter):
            return jax.block_until_ready(jit_operation(operation)(operands))

    with (
        mock.patch.object(contraction_primitive.primitive, "impl", run_operation),
        jax.disable_jit(),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        yield
    assert "RACE DETECTED" not in stdout.getvalue()


def run_on_kernels(function, *arguments):
    """Return the result of `function` under "mosaic_gpu", and the sorted names of its kernels."""
    device_context = contextlib.nullcontext() if has_hopper_gpu() else interpret_kernels()
    with (
        funcnn.use_backend("mosaic_gpu"),
        jax.default_matmul_precision(None),
        record_kernels() as kernel_names,
        device_context,
    ):
        uncached_function = jax.jit(lambda *operands: function(*operands))
        result = jax.block_until_ready(uncached_function(*arguments))
    return result, sorted(kernel_names)
