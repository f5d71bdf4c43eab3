"""Train one model on every device, with each batch sharded across them.

In one process (`--cpu-devices` emulates several devices on one CPU):

    python examples/data_parallel.py --cpu-devices 4

In two processes, each started in a separate terminal:

    python examples/data_parallel.py --cpu-devices 2 --processes 2 --process-id 0
    python examples/data_parallel.py --cpu-devices 2 --processes 2 --process-id 1

On several machines, pass each the address of process 0 with `--coordinator HOST:PORT`.
The losses do not depend on the sharding.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from funcnn import nn

BATCH_SIZE = 768
IN1_FEATURES = 24
IN2_FEATURES = 32
OUT_FEATURES = 8
LEARNING_RATE = 1e-2
TIMEOUT_SECONDS = 30  # for a process that has not started, or has stopped responding


class Batch(NamedTuple):
    """The inputs and regression targets of one step, each with `BATCH_SIZE` rows."""

    x1: Array
    x2: Array
    targets: Array


def compute_loss(model: nn.Bilinear, batch: Batch) -> Array:
    """Return the mean squared error."""
    return optax.squared_error(model(batch.x1, batch.x2), batch.targets).mean()


def shard_array(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Return `array` as a global array. Each process transfers only its addressable shards."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def generate_batches(batch_count: int, sharding: NamedSharding) -> Iterator[Batch]:
    """Yield batches from a random bilinear function, identical in every process."""
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((OUT_FEATURES, IN1_FEATURES, IN2_FEATURES), np.float32)
    weight /= (IN1_FEATURES * IN2_FEATURES) ** 0.5
    for _ in range(batch_count):
        x1 = generator.standard_normal((BATCH_SIZE, IN1_FEATURES), np.float32)
        x2 = generator.standard_normal((BATCH_SIZE, IN2_FEATURES), np.float32)
        targets = np.einsum("bi,oij,bj->bo", x1, weight, x2, optimize=True)
        yield Batch(
            x1=shard_array(x1, sharding),
            x2=shard_array(x2, sharding),
            targets=shard_array(targets, sharding),
        )


def train_model(step_count: int) -> None:
    """Train a replicated layer, and print the loss of each step."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    batch_sharding = NamedSharding(mesh, PartitionSpec("data"))
    model = nn.Bilinear(
        IN1_FEATURES,
        IN2_FEATURES,
        OUT_FEATURES,
        device=NamedSharding(mesh, PartitionSpec()),
        key=jax.random.key(0),
    )
    optimizer = optax.adam(LEARNING_RATE)

    @jax.jit
    def train_step(
        model: nn.Bilinear,
        optimizer_state: optax.OptState,
        batch: Batch,
    ) -> tuple[nn.Bilinear, optax.OptState, Array]:
        loss, grads = jax.value_and_grad(compute_loss)(model, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state, loss

    with jax.set_mesh(mesh):
        optimizer_state = optimizer.init(model)
        for step_index, batch in enumerate(generate_batches(step_count, batch_sharding)):
            model, optimizer_state, loss = train_step(model, optimizer_state, batch)
            print(f"step {step_index} loss: {loss:.6f}", flush=True)


def initialize_devices(arguments: argparse.Namespace) -> None:
    """Create the CPU devices and connect the processes, as the command line specifies."""
    if arguments.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)
    if arguments.processes > 1:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.process_id,
            coordinator_bind_address=arguments.coordinator,
            cluster_detection_method="deactivate",
            initialization_timeout=TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=TIMEOUT_SECONDS,
        )


def main() -> None:
    """Initialize the devices, and train on all of them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cpu-devices", type=int, help="use this many CPU devices per process")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    parser.add_argument("--coordinator", default="127.0.0.1:12355", metavar="HOST:PORT")
    arguments = parser.parse_args()

    initialize_devices(arguments)
    device_count = jax.device_count()
    if BATCH_SIZE % device_count:
        parser.error(f"the batch size {BATCH_SIZE} is not divisible by {device_count} devices")
    print(f"this process has {jax.local_device_count()} of {device_count} devices")
    train_model(arguments.steps)


if __name__ == "__main__":
    main()
