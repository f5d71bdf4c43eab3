"""The implementations of `output=`. The baselines gather a matrix per row, or sort and loop."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from implementations import (
    AnyArray,
    Execution,
    Implementation,
    Implementations,
    Params,
    TorchTensor,
)

from funcnn import nn


def sample_output_indices(
    distribution: str,
    output_count: int,
    shape: tuple[int, ...],
) -> jax.Array:
    """Sample indices below `output_count`. `distribution` is "zipf", "uniform" or "equal"."""
    ranks = np.arange(1.0, output_count + 1)
    weights_by_distribution = {
        "zipf": 1 / ranks,
        "uniform": np.ones(output_count),
        "equal": ranks == 1,
    }
    weights = weights_by_distribution[distribution]
    generator = np.random.default_rng(0)
    return jnp.asarray(generator.choice(output_count, shape, p=weights / weights.sum()))


def make_output_implementations(
    layer: Implementation,
    model: nn.Module,
    indices: jax.Array,
    peers: set[str],
) -> Implementations:
    """Return the implementations of a layer that computes one output per row.

    Args:
        layer: The pure function, with the arguments `(params, x1, x2)`.
        model: The equivalent module.
        indices: The output index of each row, of shape `(batch,)`.
        peers: The optional peers to include.
    """
    params, x1, x2 = layer.differentiable_args

    def apply(params: Params, x1: jax.Array, x2: jax.Array, indices: jax.Array) -> jax.Array:
        return layer.function(params, x1, x2, output=indices)

    pure = Implementation(apply, (params, x1, x2), (indices,), Execution.EAGER)
    implementations = {
        "pure": pure,
        "vmap": pure.with_function(jax.vmap(apply, (None, 0, 0, 0))),
        "class": Implementation(_call_module, (model, x1, x2), (indices,), Execution.EAGER),
        "jnp": pure.with_function(functools.partial(_apply_with_gather, jnp.einsum)),
    }
    if "torch" in peers:
        import torch

        if "weight" in params:
            torch_function = _apply_with_sort
        else:
            torch_function = functools.partial(_apply_with_gather, torch.einsum)
        implementations["torch"] = pure.with_function(torch_function, Execution.TORCH)
    return implementations


def _call_module(model: nn.Module, x1: jax.Array, x2: jax.Array, indices: jax.Array) -> jax.Array:
    return model(x1, x2, output=indices)


def _apply_with_gather(
    einsum: Callable[..., AnyArray],
    params: Params,
    x1: AnyArray,
    x2: AnyArray,
    indices: AnyArray,
) -> AnyArray:
    """Gather the weights of each row's output, and contract them with that row."""
    if "weight" in params:
        weights = params["weight"][indices]
        weights = weights.reshape(len(indices), -1, *weights.shape[-2:])
        grouped_shape = (*weights.shape[:2], -1)
        x1 = x1.reshape(grouped_shape)
        x2 = x2.reshape(grouped_shape)
        y = einsum("bgi,bgij,bgj->b", x1, weights, x2)
    else:
        projected1 = x1 @ params["factor1"]
        projected2 = x2 @ params["factor2"]
        y = (projected1 * projected2 * params["factor_out"].T[indices]).sum(1)
    return (y + params["bias"][indices])[:, None]


def _apply_with_sort(
    params: Params,
    x1: TorchTensor,
    x2: TorchTensor,
    indices: TorchTensor,
) -> TorchTensor:
    """Sort the rows by output index, and run one matmul for each index that occurs."""
    import torch

    weight = params["weight"]
    order = indices.argsort()
    row_counts = torch.bincount(indices, minlength=len(weight)).tolist()
    segments = x1[order].split(row_counts)
    projections = []
    for segment, output_weight in zip(segments, weight.unbind(), strict=True):
        if not len(segment):
            continue
        if weight.ndim == 3:
            projections.append(segment @ output_weight)
        else:
            grouped_segment = segment.view(len(segment), len(output_weight), -1)
            projections.append(torch.einsum("bgi,gij->bgj", grouped_segment, output_weight))
    sorted_y = (torch.cat(projections).flatten(1) * x2[order]).sum(1)
    y = sorted_y[order.argsort()]
    return (y + params["bias"][indices])[:, None]
