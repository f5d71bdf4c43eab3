"""JAX and Hypothesis configuration, shared fixtures, and the selection of slow tests."""

import collections
import gc
import os
import random

import jax
import pytest
from hypothesis import settings

import funcnn
from funcnn._tiling import target

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test workers share a GPU
# Compilation dominates the run time. This flag affects neither HLO passes nor buffer assignment.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_traceback_in_locations_limit", 0)  # recording them slows lowering
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "float32")

gc.set_threshold(100_000)  # tracing allocates many objects, so frequent collection is slow

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def reset_global_seed():
    funcnn.manual_seed(0)


# Part of JAX's cache keys, so tiled and untiled compilations get separate cache entries.
is_tiling_forced = jax.make_user_context(default_value=False)


@pytest.fixture
def force_tiling(monkeypatch):
    """Reduce the memory budget so that even the smallest contraction is tiled."""
    for name in ("CPU", "ACCELERATOR"):
        hardware = getattr(target, name)._replace(untiled_budget_bytes=100, tile_budget_bytes=300)
        monkeypatch.setattr(target, name, hardware)
    with is_tiling_forced(True):
        yield


@pytest.fixture(params=["one tile", "many tiles"])
def any_tiling(request):
    if request.param == "many tiles":
        request.getfixturevalue("force_tiling")


def pytest_collection_modifyitems(items):
    """Mark as slow all but one case of each test of the library. CI runs them all."""
    cases_by_test = collections.defaultdict(list)
    for item in items:
        if item.path.parent.name != "project":
            cases_by_test[item.path, item.originalname].append(item)
    for (_, test_name), cases in cases_by_test.items():
        fast_case = random.Random(test_name).choice(cases)
        for case in set(cases) - {fast_case}:
            case.add_marker("slow")
