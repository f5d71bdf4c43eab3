"""Interleaved timing of several functions, so that machine noise affects them equally."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping

MIN_ROUND_COUNT = 2
MAX_ROUND_COUNT = 5
TIME_LIMIT_SECONDS = 6.0  # no round beyond MIN_ROUND_COUNT starts after this
INTERVAL_SECONDS = 0.05  # the minimum time for which one function is measured in a round
COOLDOWN_SECONDS = 0.01  # lets the previous library's threads stop spin-waiting
SLOW_CALL_SECONDS = 1.0  # a function whose last call took this long is not measured again


def measure_median_times[Name: Hashable](
    functions: Mapping[Name, Callable[[], object]],
) -> dict[Name, float]:
    """Return each function's median time in seconds. Each must block until its result is ready."""
    samples: dict[Name, list[float]] = {name: [] for name in functions}
    start_time = time.perf_counter()
    for round_index in range(MAX_ROUND_COUNT):
        elapsed_seconds = time.perf_counter() - start_time
        if round_index >= MIN_ROUND_COUNT and elapsed_seconds > TIME_LIMIT_SECONDS:
            break
        for name, function in functions.items():
            if not samples[name] or samples[name][-1] < SLOW_CALL_SECONDS:
                samples[name] += _measure_interval(function)
    return {name: statistics.median(times) for name, times in samples.items()}


def _measure_interval(function: Callable[[], object]) -> list[float]:
    """Call `function` repeatedly for `INTERVAL_SECONDS`, and return the time of each call."""
    time.sleep(COOLDOWN_SECONDS)
    samples: list[float] = []
    elapsed_seconds = 0.0
    while elapsed_seconds < INTERVAL_SECONDS:
        start_time = time.perf_counter()
        function()
        samples.append(time.perf_counter() - start_time)
        elapsed_seconds += samples[-1]
    return samples[1:] or samples  # the first call warms the caches
