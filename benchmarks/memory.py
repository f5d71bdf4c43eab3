"""Measure the peak temporary memory of funcnn and of plain jnp on a CPU. Requires Linux.

XLA's `memory_analysis()` omits what a fused library call allocates, so each pass runs once in a
new process. Its temporary memory is the peak resident size during the call, less the resident
size before the call and the size of the results.
"""

import argparse
import ctypes
import gc
import os
import subprocess
import sys
from collections.abc import Container
from pathlib import Path

import jax
from catalog import MEMORY_CASES
from implementations import Implementation, Pass, compile_pass, get_passes
from tables import print_header, print_row

GROUPS = [case.group for case in MEMORY_CASES]
IMPLEMENTATION_NAMES = ("pure", "jnp")
STATUS_PATH = Path("/proc/self/status")
CLEAR_REFS_PATH = Path("/proc/self/clear_refs")
RESET_PEAK_COMMAND = "5"  # see proc_pid_clear_refs(5)


def main() -> None:
    """Print the table or, in a worker process, one measurement in bytes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.worker:
        print_memory_table(arguments.groups)
        return
    case_index, implementation_name, pass_name = arguments.worker
    implementations = MEMORY_CASES[int(case_index)].make_implementations(set())
    print(measure_temporary_bytes(implementations[implementation_name], Pass(pass_name)))


def print_memory_table(groups: Container[str] = GROUPS) -> None:
    """Measure the memory cases in `groups`, and print a row for each."""
    if not CLEAR_REFS_PATH.exists():
        print(f"\nSkipping the memory table, which requires Linux's {CLEAR_REFS_PATH}.")
        return
    print_header("case", "funcnn's temporary MiB, forward / step", "jnp's")
    for case_index, case in enumerate(MEMORY_CASES):
        if case.group in groups:
            cells = [measure_cell(case_index, name) for name in IMPLEMENTATION_NAMES]
            print_row(f"{case.group}, {case}", *cells)


def measure_cell(case_index: int, implementation_name: str) -> str:
    """Return one implementation's temporary MiB, formatted as "forward / step"."""
    byte_counts = [
        run_worker(case_index, implementation_name, pass_)
        for pass_ in get_passes(MEMORY_CASES[case_index])
    ]
    return " / ".join(f"{byte_count / 2**20:,.0f}" for byte_count in byte_counts)


def run_worker(case_index: int, implementation_name: str, pass_: Pass) -> int:
    """Return the temporary bytes of one pass of `MEMORY_CASES[case_index]`, in a new process."""
    worker = subprocess.run(
        [sys.executable, __file__, "--worker", str(case_index), implementation_name, pass_],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return int(worker.stdout)


def measure_temporary_bytes(implementation: Implementation, pass_: Pass) -> int:
    """Run `pass_` once, and return the peak increase in resident bytes less its results' bytes."""
    compiled = compile_pass(implementation, pass_)
    arguments = (implementation.differentiable_args, implementation.constant_args)
    jax.block_until_ready(arguments)
    release_free_memory()

    CLEAR_REFS_PATH.write_text(RESET_PEAK_COMMAND)
    initial_bytes = read_status_bytes("VmRSS")
    results = jax.block_until_ready(compiled(*arguments))
    peak_bytes = read_status_bytes("VmHWM")

    result_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(results))
    # The difference is negative if a result reuses pages that were already resident.
    return max(0, peak_bytes - initial_bytes - result_bytes)


def release_free_memory() -> None:
    """Return freed heap pages to the kernel, since reusing them would not raise the peak."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc only
        libc.malloc_trim(0)


def read_status_bytes(field_name: str) -> int:
    """Return a size from /proc/self/status, such as "VmRSS", in bytes."""
    for line in STATUS_PATH.read_text().splitlines():
        if line.startswith(f"{field_name}:"):
            return int(line.split()[1]) * 1024
    raise LookupError(f"{STATUS_PATH} has no field {field_name!r}")


if __name__ == "__main__":
    main()
