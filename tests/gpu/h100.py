"""Compiling for an H100 without one, through the CUDA plugin of JAX."""

import functools
import importlib.util
import os
import re

import jax
import pytest
from jax.experimental import topologies

FIXED_BYTES = 2**31  # the constant term of the documented memory bound on a GPU
MATMUL_PATTERN = re.compile(r" dot\((.*?)\)| custom-call\((.*?)\), custom_call_target=.__cublas")

# XLA's `GpuTargetConfigProto`, with the specifications of the SXM card.
TARGET_CONFIG = """
gpu_device_info {
  cuda_compute_capability { major: MAJOR minor: MINOR }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
  device_memory_size: 85029158912
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def get_devices(compute_capability="9.0"):
    """Return four devices to compile for. Without the plugin, skip the test or, in CI, fail it."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        abort_test = pytest.fail if os.environ.get("REQUIRE_CUDA_PLUGIN") else pytest.skip
        abort_test('this test requires the CUDA plugin: pip install ".[cuda-compiler]"')
    major, minor = compute_capability.split(".")
    target_config = TARGET_CONFIG.replace("MAJOR", major).replace("MINOR", minor)
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=target_config, topology="1x1x4"
    )
    return topology.devices


def compile_function(function, arguments, compute_capability="9.0"):
    """Compile `function`. An argument without a sharding is assigned to the first device."""
    first_device = get_devices(compute_capability)[0]
    default_sharding = jax.sharding.make_single_device_sharding(first_device)
    sharded_arguments = [
        argument.update(sharding=argument.sharding or default_sharding) for argument in arguments
    ]
    return jax.jit(function).lower(*sharded_arguments).compile()
