"""Time funcnn's back ends and their peers on a GPU, and print a Markdown table.

Times are in microseconds. Calls are queued without synchronizing, as in a training loop. Both JAX
and PyTorch multiply float32 as TF32.
"""

import argparse
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from attention_cases import AttentionCase
from implementations import (
    FUNCNN_INTERFACES,
    Case,
    Execution,
    Implementation,
    Implementations,
    Pass,
    PyTree,
    Runner,
    extract_checked_arrays,
    find_available_peers,
    get_passes,
    make_runner,
)
from layer_cases import LayerCase
from loss_cases import LossCase
from score_cases import ScoreCase
from tables import print_header, print_row
from timing import measure_median_times

import funcnn

BACKENDS = ("auto", "xla", "mosaic_gpu")
QUEUED_CALL_COUNT = 10
COMPILE_THREAD_COUNT = 12
MAX_RELATIVE_ERROR = 0.03

LAYER_SHAPES = [
    ("bfloat16", 65_536, (64, 64, 64)),
    ("bfloat16", 32_768, (128, 128, 128)),
    ("bfloat16", 16_384, (256, 256, 64)),
    ("bfloat16", 8192, (148, 148, 97)),
    ("float32", 32_768, (128, 128, 128)),
    ("float32", 8192, (148, 148, 97)),
    ("float16", 32_768, (128, 128, 128)),
    ("bfloat16", 65_536, (128, 128, 8)),
    ("bfloat16", 8192, (512, 512, 32)),
    ("bfloat16", 2048, (128, 128, 64)),
    ("bfloat16", 256, (64, 64, 16)),
]
LAYER_CASES = [
    LayerCase("bilinear", (row_count,), sizes, dtype=dtype)
    for dtype, row_count, sizes in LAYER_SHAPES
]
SCORE_CASES = [
    ScoreCase("attention", 8, 4096, 4096, 128, dtype="bfloat16"),
    ScoreCase("attention", 8, 4096, 4096, 128, "causal", dtype="bfloat16"),
    ScoreCase("attention", 96, 512, 512, 64, "causal", dtype="bfloat16"),
    ScoreCase("attention", 96, 512, 512, 64, "padding"),
    AttentionCase("window", 8, 8192, 64, 512, "bfloat16"),
    AttentionCase("documents", 8, 8192, 64, 16, "bfloat16"),
    AttentionCase("soft cap", 8, 2048, 128, dtype="bfloat16"),
    AttentionCase("relative bias", 8, 2048, 64),
    AttentionCase("dropout", 8, 4096, 64, dtype="bfloat16"),
    ScoreCase("cross-entropy", 1, 8192, 16_384, 256, dtype="bfloat16"),
    ScoreCase("cross-entropy", 1, 4096, 128_000, 1024, dtype="bfloat16"),
    LossCase("contrastive loss", 16_384, 256, "bfloat16"),
    LossCase("sigmoid loss", 16_384, 256, "bfloat16"),
    ScoreCase("top_k", 1, 1024, 1_000_000, 128, k=10, dtype="bfloat16"),
]
CASES: list[Case] = [*LAYER_CASES, *SCORE_CASES]


def main() -> None:
    """Time the selected cases."""
    arguments = parse_arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    peers = find_available_peers([*arguments.skip, "flax", "equinox", "faiss"])
    if "torch" in peers:
        import torch

        torch.set_float32_matmul_precision("high")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; peers: {sorted(peers)}")
    print_header("group", "case", "dtype", "pass", *BACKENDS, "peers", "fastest peer / auto")
    for case in CASES:
        if case.group in arguments.groups:
            time_case(case, peers)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    groups = list(dict.fromkeys(case.group for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--skip", nargs="+", choices=["torch", "torch.compile"], default=[])
    return parser.parse_args()


def bind_backend(implementation: Implementation, backend: str) -> Implementation:
    """Return `implementation`, jitted and traced under `backend`."""

    def call_with_backend(*arguments: PyTree) -> jax.Array:
        with funcnn.use_backend(backend):
            return implementation.function(*arguments)

    return implementation.with_function(call_with_backend, Execution.JIT)


def make_gpu_implementations(case: Case, peers: set[str]) -> Implementations:
    """Return the pure function under each back end, followed by the peers."""
    implementations = case.make_implementations(peers)
    backends = {backend: bind_backend(implementations["pure"], backend) for backend in BACKENDS}
    baselines = {
        name: implementation
        for name, implementation in implementations.items()
        if name not in FUNCNN_INTERFACES
    }
    return backends | baselines


def time_case(case: Case, peers: set[str]) -> None:
    """Check and time the forward pass and the step of one case, and print a row for each."""
    runners_by_pass: dict[Pass, dict[str, Runner]] = {pass_: {} for pass_ in get_passes(case)}
    jitted_runners = []
    for name, implementation in make_gpu_implementations(case, peers).items():
        for pass_, runners in runners_by_pass.items():
            if pass_ is Pass.STEP and not implementation.has_step:
                continue
            runners[name] = make_runner(implementation, pass_, QUEUED_CALL_COUNT)
            if implementation.execution is Execution.JIT:
                jitted_runners.append(runners[name])
    compile_in_parallel(jitted_runners)
    for pass_, runners in runners_by_pass.items():
        check_agreement(case, runners)
        print_times(case, pass_, measure_median_times(runners))


def compile_in_parallel(runners: Sequence[Runner]) -> None:
    """Call each runner once in a thread pool, which fills JAX's compilation cache."""
    with ThreadPoolExecutor(COMPILE_THREAD_COUNT) as executor:
        list(executor.map(lambda runner: runner(), runners))


def check_agreement(case: Case, runners: dict[str, Runner]) -> None:
    """Print the name of each implementation whose results differ from the XLA back end's."""
    expected_arrays = extract_checked_arrays(case, runners["xla"]())
    for name, runner in runners.items():
        actual_arrays = extract_checked_arrays(case, runner())
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            if not error <= MAX_RELATIVE_ERROR:  # also true for NaN
                print(f"WRONG RESULT: {name} has a relative error of {error:.2g}")


def print_times(case: Case, pass_: Pass, seconds: dict[str, float]) -> None:
    """Print one row. `seconds` has each implementation's time for `QUEUED_CALL_COUNT` calls."""
    microseconds = {name: seconds[name] / QUEUED_CALL_COUNT * 1e6 for name in seconds}
    peer_times = {name: time for name, time in microseconds.items() if name not in BACKENDS}
    speedup = min(peer_times.values()) / microseconds["auto"]
    print_row(
        case.group,
        case,
        case.dtype,
        pass_,
        *(f"{microseconds[backend]:.0f}" for backend in BACKENDS),
        ", ".join(f"{name} {time:.0f}" for name, time in peer_times.items()),
        f"{speedup:.2f}",
    )


if __name__ == "__main__":
    main()
