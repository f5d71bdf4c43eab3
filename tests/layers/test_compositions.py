"""Random compositions of three JAX transformations, against the same composition on `jnp`."""

import functools
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, sample_normal

import funcnn
from funcnn import biaffine, bilinear, grouped, linear, lowrank, mlp

SEED_COUNT = int(os.environ.get("SEED_COUNT", 3))
ROW_COUNT = 5
LABELS = np.array([0, 4, 1, 1, 3])
OUTPUT_IDS = LABELS % 3
IS_LABEL = LABELS[:, None] == np.arange(ROW_COUNT)
CAUSAL = np.tri(ROW_COUNT, dtype=bool)
INPUT_SHAPE = (ROW_COUNT, 4)
BILINEAR_SHAPES = [(3, 4, 4), INPUT_SHAPE, INPUT_SHAPE]


class Case(NamedTuple):
    """A funcnn function, its `jnp` equivalent, and the shapes of their three arguments."""

    function: Callable
    reference: Callable
    shapes: list


class Reduction(NamedTuple):
    """A reduction of `Scores`, and its equivalent on an array. Both take scores and values."""

    lazy: Callable
    dense: Callable


class Transformation(NamedTuple):
    """A JAX transformation with respect to the arguments at `indices`."""

    apply: Callable
    indices: tuple | list


def apply_bilinear(weight, x1, x2):
    return jnp.einsum("oij,bi,bj->bo", weight, x1, x2)


def apply_indexed_bilinear(weight, x1, x2):
    outputs = apply_bilinear(weight, x1, x2)
    return outputs[np.arange(ROW_COUNT), OUTPUT_IDS]


def apply_pairwise_bilinear(weight, x1, x2):
    return jnp.einsum("oij,ni,mj->nmo", weight, x1, x2)


def apply_pairwise_biaffine(weight, x1, x2):
    linear_term = x1 @ weight[:, 0].T
    return apply_pairwise_bilinear(weight, x1, x2) + linear_term[:, None]


def apply_lowrank(factors, x1, x2):
    projection1 = x1 @ factors[0]
    projection2 = x2 @ factors[1]
    return (projection1 * projection2) @ factors[2]


def apply_grouped(weight, x1, x2):
    groups1 = x1.reshape(-1, 2, 2)
    groups2 = x2.reshape(-1, 2, 2)
    return jnp.einsum("ogij,bgi,bgj->bo", weight, groups1, groups2)


def compute_rank(scores):
    label_scores = scores[np.arange(ROW_COUNT), LABELS]
    is_higher = scores > label_scores[:, None]
    return 1.0 + is_higher.sum(1)


def compute_contrastive_loss(scores):
    column_loss = -jnp.diag(jax.nn.log_softmax(scores, axis=0)).mean()
    row_loss = -jnp.diag(jax.nn.log_softmax(scores, axis=1)).mean()
    return (column_loss + row_loss) / 2


def make_reduction_case(reduction):
    """Reduce scaled dot products, with the first feature of `v` as a bias for each column."""

    def run_lazy(q, k, v):
        scores = funcnn.dot_scores(q, k) / 2 + v[None, :, :1]
        return reduction.lazy(scores, v)

    def run_dense(q, k, v):
        scores = q @ k.T / 2 + v.T[:1]
        return reduction.dense(scores, v)

    return Case(run_lazy, run_dense, [INPUT_SHAPE] * 3)


REDUCTIONS = {
    "causal attention": Reduction(
        lambda scores, values: scores.mask(causal=True).attend(values)[:, 0],
        lambda scores, values: jax.nn.softmax(scores, where=CAUSAL) @ values,
    ),
    "logsumexp": Reduction(
        lambda scores, _: scores.logsumexp()[:, 0],
        lambda scores, _: jax.nn.logsumexp(scores, 1),
    ),
    "sum": Reduction(
        lambda scores, _: scores.map(jnp.tanh).sum(),
        lambda scores, _: jnp.tanh(scores).sum(),
    ),
    "row sums": Reduction(
        lambda scores, _: scores.sum(-2)[:, 0],
        lambda scores, _: scores.sum(1),
    ),
    "cross_entropy": Reduction(
        lambda scores, _: scores.cross_entropy(LABELS),
        lambda scores, _: -jax.nn.log_softmax(scores).mean(where=IS_LABEL),
    ),
    "row losses": Reduction(
        lambda scores, _: scores.cross_entropy(LABELS, reduction="none")[:, 0],
        lambda scores, _: -jax.nn.log_softmax(scores).sum(1, where=IS_LABEL),
    ),
    "binary_cross_entropy": Reduction(
        lambda scores, _: scores.binary_cross_entropy(LABELS),
        lambda scores, _: jax.nn.softplus(jnp.where(IS_LABEL, -scores, scores)).mean(),
    ),
    "contrastive_loss": Reduction(
        lambda scores, _: scores.contrastive_loss(),
        lambda scores, _: compute_contrastive_loss(scores),
    ),
    "top_k": Reduction(
        lambda scores, _: scores.top_k(2)[0][..., 0],
        lambda scores, _: jax.lax.top_k(scores, 2)[0],
    ),
    "rank": Reduction(
        lambda scores, _: scores.rank(LABELS)[:, 0],
        lambda scores, _: compute_rank(scores),
    ),
    "at": Reduction(
        lambda scores, _: scores.at(LABELS, LABELS[::-1])[:, 0],
        lambda scores, _: scores[LABELS, LABELS[::-1]],
    ),
    "dense": Reduction(
        lambda scores, _: scores.dense()[..., 0],
        lambda scores, _: scores,
    ),
}

CASES = {
    "attend": Case(
        lambda q, k, v: funcnn.dot_scores(q, k).attend(v)[:, 0],
        lambda q, k, v: jax.nn.softmax(q @ k.T) @ v,
        [(5, 8), (6, 8), (6, 3)],
    ),
    **{name: make_reduction_case(reduction) for name, reduction in REDUCTIONS.items()},
    "bilinear": Case(
        lambda w, x1, x2: bilinear.apply({"weight": w}, x1, x2),
        apply_bilinear,
        BILINEAR_SHAPES,
    ),
    "output": Case(
        lambda w, x1, x2: bilinear.apply({"weight": w}, x1, x2, output=OUTPUT_IDS)[:, 0],
        apply_indexed_bilinear,
        BILINEAR_SHAPES,
    ),
    "layer scores": Case(
        lambda w, x1, x2: bilinear.scores({"weight": w}, x1, x2).logsumexp(),
        lambda w, x1, x2: jax.nn.logsumexp(apply_pairwise_bilinear(w, x1, x2), 1),
        BILINEAR_SHAPES,
    ),
    "biaffine": Case(
        lambda w, x1, x2: biaffine.pairwise({"weight": w, "weight1": w[:, 0]}, x1, x2),
        apply_pairwise_biaffine,
        BILINEAR_SHAPES,
    ),
    "lowrank": Case(
        lambda w, x1, x2: lowrank.apply(dict(zip(lowrank.LAYOUT, w, strict=False)), x1, x2),
        apply_lowrank,
        BILINEAR_SHAPES,
    ),
    "grouped": Case(
        lambda w, x1, x2: grouped.apply({"weight": w}, x1, x2),
        apply_grouped,
        [(3, 2, 2, 2), INPUT_SHAPE, INPUT_SHAPE],
    ),
    "linear": Case(
        lambda w, b, x: linear.apply({"W": w, "b": b}, x),
        lambda w, b, x: x @ w + b,
        [(4, 3), (1, 3), INPUT_SHAPE],
    ),
    "mlp": Case(
        lambda w1, w2, x: mlp.apply([{"W": w1}, {"W": w2}], x),
        lambda w1, w2, x: jax.nn.relu(x @ w1) @ w2,
        [(4, 3), (3, 2), INPUT_SHAPE],
    ),
    "einsum": Case(
        functools.partial(funcnn.einsum, "oij,bi,bj->bo"),
        apply_bilinear,
        BILINEAR_SHAPES,
    ),
}


def bind_other_arguments(function, indices, arguments):
    """Return `function` as a function of the arguments at `indices`, and those arguments."""

    def call_with_selected(*selected):
        replacements = dict(zip(indices, selected, strict=True))
        merged = [replacements.get(index, x) for index, x in enumerate(arguments)]
        return function(*merged)

    return call_with_selected, [arguments[index] for index in indices]


# Each of these transforms `function` with respect to the arguments at `indices`, and calls it.
def apply_vmap(function, indices, *arguments):
    bound_function, selected = bind_other_arguments(function, indices, arguments)
    batched = [jnp.stack([x, jnp.cos(3 * x)]) for x in selected]
    return jax.vmap(bound_function)(*batched)


def apply_jvp(function, indices, *arguments):
    bound_function, selected = bind_other_arguments(function, indices, arguments)
    tangents = [jnp.cos(x) for x in selected]
    _, output_tangent = jax.jvp(bound_function, selected, tangents)
    return output_tangent


def apply_grad(function, indices, *arguments):
    bound_function, selected = bind_other_arguments(function, indices, arguments)

    def compute_loss(selected):
        output = bound_function(*selected)
        return jnp.sin(output).sum()

    gradients = jax.grad(compute_loss)(selected)
    return jnp.concatenate([gradient.ravel() for gradient in gradients])


def apply_jit(function, indices, *arguments):
    bound_function, selected = bind_other_arguments(function, indices, arguments)
    return jax.jit(bound_function)(*selected)


def apply_checkpoint(function, indices, *arguments):
    bound_function, selected = bind_other_arguments(function, indices, arguments)
    return jax.checkpoint(bound_function)(*selected)


TRANSFORMATIONS = [apply_vmap, apply_jvp, apply_grad] * 2 + [apply_jit, apply_checkpoint]


def run_composition(function, transformations, arguments):
    for transformation in transformations:
        function = functools.partial(transformation.apply, function, transformation.indices)
    return jax.jit(function)(*arguments)


def check_composition(case, transformations):
    arguments = [sample_normal(shape, seed=seed) / 2 for seed, shape in enumerate(case.shapes)]
    actual = run_composition(case.function, transformations, arguments)
    expected = run_composition(case.reference, transformations, arguments)
    assert_close(actual, expected, 5e-4)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("name", CASES)
def test_random_composition(name, seed):
    generator = random.Random(f"{name} {seed}")
    transformations = []
    for apply in generator.choices(TRANSFORMATIONS, k=3):
        index_count = generator.randint(1, 3)
        indices = generator.sample(range(3), index_count)
        transformations.append(Transformation(apply, indices))
    check_composition(CASES[name], transformations)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("batched_indices", [(0, 1), (2,)])
def test_hessian_vector_product_through_vmap(name, batched_indices):
    all_indices = (0, 1, 2)
    transformations = [
        Transformation(apply_vmap, batched_indices),
        Transformation(apply_grad, all_indices),
        Transformation(apply_jvp, all_indices),
    ]
    check_composition(CASES[name], transformations)
