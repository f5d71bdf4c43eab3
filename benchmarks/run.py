"""Time funcnn and its peers, and print Markdown tables.

A ratio is the peer's time divided by funcnn's, so above 1 funcnn is faster. A step is the sum of
squared outputs, with its gradients for the params and every input.
"""

import argparse
import functools
import itertools
import random
import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import layer_cases
from catalog import TIMING_CASES
from implementations import (
    FUNCNN_INTERFACES,
    PEER_MODULES,
    Case,
    Implementation,
    Implementations,
    Pass,
    Runner,
    compile_pass,
    extract_checked_arrays,
    find_available_peers,
    get_passes,
    make_runner,
)
from memory import print_memory_table
from tables import print_header, print_row
from timing import measure_median_times

RESULT_COLUMNS = (
    "group",
    "case",
    "pass",
    "ms",
    "fastest peer",
    "ratio",
    "vmap",
    "class",
    "over jnp",
    "matmul utilization",
    "temp MiB",
    "compile s",
)
SUMMARY_COLUMNS = (
    "group",
    "over the fastest peer, forward / step",
    "over jnp",
    "matmul utilization",
    "worst",
)
MATMULS_PER_STEP = 3  # for each forward matmul: itself, and one for each operand's gradient


class CompilationStats(NamedTuple):
    """The temporary memory in XLA's analysis, and the time to trace and compile."""

    temporary_mib: float
    seconds: float


class Result(NamedTuple):
    """The measurements of one pass of one case."""

    case: Case
    pass_: Pass
    seconds: dict[str, float]  # the median time of each implementation
    matmul_throughput: float  # multiply-adds per second of a large matmul
    compilation: CompilationStats

    @property
    def throughput_fraction(self) -> float:
        """The throughput of the pure function, as a fraction of `matmul_throughput`."""
        multiply_add_count = self.case.multiply_add_count
        if self.pass_ is Pass.STEP:
            multiply_add_count *= MATMULS_PER_STEP
        return multiply_add_count / self.seconds["pure"] / self.matmul_throughput

    @property
    def fastest_peer(self) -> str:
        """The name of the fastest implementation that is not funcnn's."""
        peer_names = self.seconds.keys() - FUNCNN_INTERFACES
        return min(peer_names, key=self.seconds.__getitem__)

    def compute_speedup(self, baseline: str | None = None, interface: str = "pure") -> float:
        """Return the time of `baseline` (default: the fastest peer) over that of `interface`."""
        return self.seconds[baseline or self.fastest_peer] / self.seconds[interface]


def main() -> None:
    """Run the selected cases, and print their results, summary and memory use."""
    arguments = parse_arguments()
    # With asynchronous dispatch, the time of a small call is bimodal.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    peers = find_available_peers(arguments.skip)
    cases = select_cases(arguments)
    dtypes = sorted({case.dtype for case in cases})
    throughputs = {dtype: measure_matmul_throughput(dtype) for dtype in dtypes}
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; peers: {sorted(peers)}")
    for dtype, throughput in throughputs.items():
        print(f"A large {dtype} matrix product runs at {2 * throughput / 1e9:.0f} GFLOP/s.")

    print_header(*RESULT_COLUMNS)
    results = []
    for case in cases:
        results += run_case(case, peers, throughputs[case.dtype])
    print_summary(results)
    if not arguments.random_layers and is_selected("memory", arguments.groups):
        print_memory_table()


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    groups = [*dict.fromkeys(case.group for case in TIMING_CASES), "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, help="default: all")
    parser.add_argument("--randomize", action="store_true", help="scale the listed sizes at random")
    parser.add_argument(
        "--random-layers", type=int, metavar="N", help="time N random layers instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", nargs="+", choices=PEER_MODULES, default=[], help="peers to omit")
    return parser.parse_args()


def is_selected(group: str, selected_groups: list[str] | None) -> bool:
    """Return whether `--groups` includes `group`. `None` selects every group."""
    return selected_groups is None or group in selected_groups


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    """Return the cases that `--random-layers`, `--randomize`, `--seed` and `--groups` specify."""
    if arguments.random_layers:
        return layer_cases.sample_cases(arguments.random_layers, arguments.seed)
    generator = random.Random(arguments.seed)

    def scale_size(size: int, multiple: int = 1) -> int:
        factor = 0.75 ** generator.uniform(-1, 1)
        return multiple * max(1, round(size / multiple * factor))

    cases = TIMING_CASES
    if arguments.randomize:
        # Scaling before filtering makes the sizes independent of `--groups`.
        cases = [case.scale_sizes(scale_size) for case in cases]
    return [case for case in cases if is_selected(case.group, arguments.groups)]


def measure_matmul_throughput(dtype: str) -> float:
    """Return the multiply-adds per second of a large square matmul."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    dot = jax.jit(functools.partial(jnp.dot, preferred_element_type="float32"))
    runners = {"dot": lambda: dot(matrix, matrix).block_until_ready()}
    # Use the minimum, since one slow measurement would inflate every throughput fraction.
    seconds = min(measure_median_times(runners)["dot"] for _ in range(5))
    return size**3 / seconds


def run_case(case: Case, peers: set[str], matmul_throughput: float) -> list[Result]:
    """Measure each pass of `case`, and print a row for each."""
    results = []
    # On a GPU, this matches PyTorch's precision.
    precision = "float32" if case.dtype == "float32" else None
    with jax.default_matmul_precision(precision):
        implementations = case.make_implementations(peers)
        for pass_ in get_passes(case):
            compilation = measure_compilation(implementations["pure"], pass_)
            seconds = measure_pass(case, pass_, implementations)
            result = Result(case, pass_, seconds, matmul_throughput, compilation)
            print_result(result)
            results.append(result)
    return results


def measure_compilation(implementation: Implementation, pass_: Pass) -> CompilationStats:
    """Trace and compile `pass_` with empty caches."""
    jax.clear_caches()
    start_time = time.perf_counter()
    analysis = compile_pass(implementation, pass_).memory_analysis()
    return CompilationStats(
        temporary_mib=analysis.temp_size_in_bytes / 2**20,
        seconds=time.perf_counter() - start_time,
    )


def measure_pass(case: Case, pass_: Pass, implementations: Implementations) -> dict[str, float]:
    """Check that the implementations of `pass_` agree, and return their median seconds."""
    runners = {
        name: make_runner(implementation, pass_)
        for name, implementation in implementations.items()
        if pass_ is Pass.FORWARD or implementation.has_step
    }
    # The peers accumulate millions of terms sequentially into the gradient of the relative bias
    # table, with an error of up to 0.2%.
    is_precise = case.dtype == "float32" and case.group not in ("relative bias", "dropout")
    assert_results_agree(case, runners, tolerance=1e-3 if is_precise else 5e-2)
    return measure_median_times(runners)


def assert_results_agree(case: Case, runners: dict[str, Runner], tolerance: float) -> None:
    """Compare each result with the pure function's, relative to the largest magnitude."""
    expected_arrays = extract_checked_arrays(case, runners["pure"]())
    for name, runner in runners.items():
        actual_arrays = extract_checked_arrays(case, runner())
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            assert actual.shape == expected.shape, name
            max_error = abs(actual - expected).max()
            assert max_error <= tolerance * abs(expected).max(), name


def print_result(result: Result) -> None:
    """Print one row of `RESULT_COLUMNS`."""
    speedups = [
        f"{result.compute_speedup(interface=name):.2f}" if name in result.seconds else ""
        for name in FUNCNN_INTERFACES
    ]
    print_row(
        result.case.group,
        result.case,
        result.pass_,
        f"{result.seconds['pure'] * 1e3:.3g}",
        result.fastest_peer,
        *speedups,
        f"{result.compute_speedup('jnp'):.2f}",
        f"{result.throughput_fraction:.0%}",
        f"{result.compilation.temporary_mib:.0f}",
        f"{result.compilation.seconds:.1f}",
    )


def print_summary(results: list[Result]) -> None:
    """Print each group's mean speedups, mean throughput fraction and lowest speedup."""
    print_header(*SUMMARY_COLUMNS)
    for group, group_results in itertools.groupby(results, lambda result: result.case.group):
        print_group_summary(group, list(group_results))


def print_group_summary(group: str, results: list[Result]) -> None:
    """Print one row of `SUMMARY_COLUMNS`."""
    results_by_pass: dict[Pass, list[Result]] = {}
    for result in results:
        results_by_pass.setdefault(result.pass_, []).append(result)
    subsets = results_by_pass.values()
    min_speedup = min(result.compute_speedup() for result in results)
    print_row(
        group,
        " / ".join(format_mean_speedup(subset) for subset in subsets),
        " / ".join(format_mean_speedup(subset, "jnp") for subset in subsets),
        " / ".join(format_mean_throughput(subset) for subset in subsets),
        f"{min_speedup:.2f}",
    )


def format_mean_speedup(results: list[Result], baseline: str | None = None) -> str:
    """Format the geometric mean speedup over `baseline` (default: each case's fastest peer)."""
    speedups = [result.compute_speedup(baseline) for result in results]
    return f"{statistics.geometric_mean(speedups):.2f}"


def format_mean_throughput(results: list[Result]) -> str:
    """Format the arithmetic mean of the throughput fractions as a percentage."""
    fractions = [result.throughput_fraction for result in results]
    return f"{statistics.mean(fractions):.0%}"


if __name__ == "__main__":
    main()
