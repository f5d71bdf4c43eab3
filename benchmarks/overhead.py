"""Time the per-call overhead of the classes, on inputs whose computation is negligible."""

import jax
from implementations import Runner, is_installed
from timing import measure_median_times

import funcnn
from funcnn import bilinear, nn

LAYER_COUNT = 8
FEATURE_COUNT = 16


def main() -> None:
    """Print each comparison whose baseline is installed."""
    # With asynchronous dispatch, the time of a small call is bimodal.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    compare_with_pure_function()
    if is_installed("equinox"):
        compare_with_equinox()


def compare_with_pure_function() -> None:
    """Time an eager call of a module against its pure function."""
    layer = nn.Bilinear(64, 64, 1)
    x = funcnn.randn(8, 64)
    params = layer.state_dict()
    print_comparison(
        name="an eager call through nn.Bilinear",
        runner=lambda: layer(x, x).block_until_ready(),
        baseline_name="a bare jitted call",
        baseline_runner=lambda: bilinear.apply(params, x, x).block_until_ready(),
    )


def compare_with_equinox() -> None:
    """Time passing a model to a jitted function, and returning it from one."""
    import equinox

    keys = jax.random.split(jax.random.key(0), LAYER_COUNT)
    x = funcnn.randn(FEATURE_COUNT)
    sizes = (FEATURE_COUNT, FEATURE_COUNT)
    funcnn_model = nn.Sequential(*(nn.Linear(*sizes, key=key) for key in keys))
    equinox_model = equinox.nn.Sequential([equinox.nn.Linear(*sizes, key=key) for key in keys])
    call_model = jax.jit(lambda model, x: model(x))
    update_model = jax.jit(lambda model: jax.tree.map(lambda leaf: leaf + 1, model))
    print_comparison(
        name=f"{LAYER_COUNT} layers into jit",
        runner=lambda: call_model(funcnn_model, x).block_until_ready(),
        baseline_name="Equinox",
        baseline_runner=lambda: call_model(equinox_model, x).block_until_ready(),
    )
    print_comparison(
        name=f"{LAYER_COUNT} layers into jit and out",
        runner=lambda: update_model(funcnn_model),
        baseline_name="Equinox",
        baseline_runner=lambda: update_model(equinox_model),
    )


def print_comparison(
    *,
    name: str,
    runner: Runner,
    baseline_name: str,
    baseline_runner: Runner,
) -> None:
    """Print the time of `runner`, and its ratio to the time of `baseline_runner`."""
    seconds = measure_median_times({name: runner, baseline_name: baseline_runner})
    ratio = seconds[name] / seconds[baseline_name]
    print(f"{name}: {seconds[name] * 1e6:.1f} µs, {ratio:.2f}x the time of {baseline_name}")


if __name__ == "__main__":
    main()
