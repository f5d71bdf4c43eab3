"""Shapes large enough to enable the CPU workarounds, when exported and when sharded."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from oracle import assert_close, make_step_function, sample_normal

from funcnn import bilinear, grouped


class Case(NamedTuple):
    function: Callable
    reference: Callable
    weight_shape: tuple
    x1_shape: tuple
    x2_shape: tuple


def compute_grouped_reference(params, x1, x2):
    x1 = x1.reshape(len(x1), 4, -1)
    x2 = x2.reshape(len(x2), 4, -1)
    return jnp.einsum("bgi,ogij,bgj->bo", x1, params["weight"], x2)


def compute_pairwise_reference(params, x1, x2):
    return jnp.einsum("bni,oij,bmj->bnmo", x1, params["weight"], x2)


CASES = {
    "grouped": Case(
        function=grouped.apply,
        reference=compute_grouped_reference,
        weight_shape=(7, 4, 58, 37),
        x1_shape=(1024, 232),
        x2_shape=(1024, 148),
    ),
    "one row": Case(
        function=bilinear.pairwise,
        reference=compute_pairwise_reference,
        weight_shape=(1, 1024, 1024),
        x1_shape=(4, 1, 1024),
        x2_shape=(4, 9, 1024),
    ),
    "pairs": Case(
        function=bilinear.pairwise,
        reference=compute_pairwise_reference,
        weight_shape=(1, 100, 100),
        x1_shape=(128, 40, 100),
        x2_shape=(128, 40, 100),
    ),
}


def run_exported(step, *arguments):
    exported = jax.export.export(step, platforms=["cpu", "cuda"])(*arguments)
    return exported.call(*arguments)


def run_sharded(axis_type, step, params, *inputs):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    sharded_inputs = jax.device_put(inputs, NamedSharding(mesh, jax.P("data")))
    return step(params, *sharded_inputs)


RUNNERS = {
    "exported": run_exported,
    "auto": functools.partial(run_sharded, AxisType.Auto),
    "explicit": functools.partial(run_sharded, AxisType.Explicit),
}


@pytest.mark.parametrize("runner_name", RUNNERS)
@pytest.mark.parametrize("case_name", CASES)
def test_a_step_matches_einsum(case_name, runner_name):
    case = CASES[case_name]
    params = {"weight": sample_normal(case.weight_shape)}
    x1 = sample_normal(case.x1_shape, seed=0)
    x2 = sample_normal(case.x2_shape, seed=1)
    step = jax.jit(make_step_function(case.function))
    reference_step = jax.jit(make_step_function(case.reference))
    actual = RUNNERS[runner_name](step, params, x1, x2)
    assert_close(actual, reference_step(params, x1, x2), 1e-4)
