"""The error of bfloat16 layers, at sizes for which they round their intermediate results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import LAYERS, pull_back, sample_normal, to_float64

from funcnn import linear
from funcnn._tiling import target

ROW_COUNT = 400
IN1 = 48
IN2 = 56
OUT = 24
SIZES = (IN1, IN2, OUT)


def apply_reference(params, x1, x2):
    """Apply, with `jnp` operations, the layer that the keys and shapes of `params` identify."""
    if "W" in params:
        return x1 @ params["W"] + params["b"]
    if "factor1" in params:
        projection1 = x1 @ params["factor1"]
        projection2 = x2 @ params["factor2"]
        output = (projection1 * projection2) @ params["factor_out"]
    elif params["weight"].ndim == 4:
        groups1 = x1.reshape(ROW_COUNT, 2, -1)
        groups2 = x2.reshape(ROW_COUNT, 2, -1)
        output = jnp.einsum("ogij,bgi,bgj->bo", params["weight"], groups1, groups2)
    else:
        output = jnp.einsum("oij,bi,bj->bo", params["weight"], x1, x2)
    if "weight1" in params:
        output = output + x1 @ params["weight1"].T + x2 @ params["weight2"].T
    return output + params["bias"][None]


def apply_linear(params, x1, x2):
    return linear.apply(params, x1)


def compute_relative_error(actual, expected):
    """Return the root mean square of the relative errors of the nonzero leaves."""
    actual_leaves = jax.tree.leaves(to_float64(actual))
    expected_leaves = jax.tree.leaves(to_float64(expected))
    squared_errors = [
        np.sum((actual_leaf - expected_leaf) ** 2) / np.sum(expected_leaf**2)
        for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True)
        if expected_leaf.any()
    ]
    return np.sqrt(np.mean(squared_errors))


@pytest.mark.parametrize("name", [*LAYERS, "linear"])
@pytest.mark.parametrize("cost_model, max_ratio", [("CPU", 1), ("ACCELERATOR", 1.1)])
def test_error_does_not_exceed_einsum_error(name, cost_model, max_ratio, monkeypatch):
    monkeypatch.setattr(target, "CPU", getattr(target, cost_model))
    if name == "linear":
        params = {
            "W": sample_normal((IN1, OUT), "bfloat16"),
            "b": sample_normal((1, OUT), "bfloat16"),
        }
        apply = apply_linear
    else:
        options = {"rank": 256} if name == "lowrank" else {}
        params = LAYERS[name].params(SIZES, "bfloat16", **options)
        apply = LAYERS[name].pure.apply
    x1 = sample_normal((ROW_COUNT, IN1), "bfloat16")
    x2 = sample_normal((ROW_COUNT, IN2), "bfloat16")
    cotangent = sample_normal((ROW_COUNT, OUT), "bfloat16")
    arguments = (cotangent, params, x1, x2)
    float32_arguments = jax.tree.map(lambda x: x.astype("float32"), arguments)

    expected = pull_back(apply_reference, *float32_arguments)
    layer_error = compute_relative_error(pull_back(apply, *arguments), expected)
    einsum_error = compute_relative_error(pull_back(apply_reference, *arguments), expected)
    assert layer_error <= max_ratio * einsum_error
