"""The layers and their peers. Most of the listed shapes come from published models."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
from implementations import (
    AnyArray,
    Execution,
    Implementation,
    Implementations,
    Params,
    SizeScaler,
    TorchTensor,
    make_torch_implementations,
    sample_normal,
)
from output_baselines import make_output_implementations, sample_output_indices

import funcnn
from funcnn import nn

LAYER_CLASSES = {
    "bilinear": nn.Bilinear,
    "biaffine": nn.Biaffine,
    "grouped": nn.GroupedBilinear,
    "lowrank": nn.LowRankBilinear,
    "linear": nn.Linear,
}

# The limits on the cases of `sample_cases`.
MAX_BATCH_SIZE = 100_000
MAX_FEATURE_COUNT = 1024
MAX_MULTIPLY_ADD_COUNT = 4e9
MAX_ELEMENT_COUNT = 3e7


@dataclasses.dataclass(frozen=True)
class LayerCase:
    """One layer with fixed shapes."""

    group: str
    batch_shape: tuple[int, ...]  # (batch,), or (batch, n, m) for `pairwise`
    sizes: tuple[int, ...]  # (in1, in2, out), or (in, out) for `linear`
    layer: str = "bilinear"
    dtype: str = "float32"
    groups: int = 1
    rank: int = 0
    output_distribution: str = ""  # of the indices in `output=`: "zipf", "uniform" or "equal"
    has_step = True

    @property
    def is_pairwise(self) -> bool:
        """Whether the layer is applied to all pairs of rows."""
        return len(self.batch_shape) == 3

    @property
    def layer_options(self) -> dict[str, int]:
        """The keyword arguments that this layer's constructor requires."""
        if self.layer == "grouped":
            return {"groups": self.groups}
        if self.layer == "lowrank":
            return {"rank": self.rank}
        return {}

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each input array."""
        if self.is_pairwise:
            batch_size, row_count, column_count = self.batch_shape
            return [
                (batch_size, row_count, self.sizes[0]),
                (batch_size, column_count, self.sizes[1]),
            ]
        return [(*self.batch_shape, size) for size in self.sizes[:-1]]

    @property
    def multiply_add_count(self) -> float:
        """The minimum number of multiply-adds in the matmuls of a forward pass."""
        if self.is_pairwise:
            return self._count_pairwise_multiply_adds()
        (batch_size,) = self.batch_shape
        sizes = self.sizes[:2] if self.output_distribution else self.sizes
        if self.layer == "lowrank":
            return batch_size * self.rank * sum(sizes)
        return batch_size * math.prod(sizes) / self.groups

    def _count_pairwise_multiply_adds(self) -> int:
        batch_size, row_count, column_count = self.batch_shape
        in1, in2, out = self.sizes
        if self.layer == "lowrank":
            projection_cost = row_count * in1 + column_count * in2
            pair_cost = row_count * column_count * out
            return batch_size * self.rank * (projection_cost + pair_cost)
        x1_first_cost = row_count * in2 * (in1 + column_count)
        x2_first_cost = column_count * in1 * (in2 + row_count)
        return batch_size * out * min(x1_first_cost, x2_first_cost)

    def __str__(self) -> str:
        fields = [" x ".join(map(str, [*self.batch_shape, self.sizes]))]
        fields += [f"{name}={value}" for name, value in self.layer_options.items()]
        if self.output_distribution:
            fields.append(self.output_distribution)
        return " ".join(fields)

    def scale_sizes(self, scale: SizeScaler) -> LayerCase:
        """Return the same workload with each size passed through `scale`."""
        input_sizes = [scale(size, self.groups) for size in self.sizes[:-1]]
        output_size = scale(self.sizes[-1])
        return dataclasses.replace(
            self,
            batch_shape=tuple(map(scale, self.batch_shape)),
            sizes=(*input_sizes, output_size),
        )

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baseline and the implementations of `peers`."""
        params = self._sample_params()
        inputs = [
            sample_normal(shape, self.dtype, seed=seed)
            for seed, shape in enumerate(self.input_shapes, 1)
        ]
        layer_class = LAYER_CLASSES[self.layer]
        model = layer_class(*self.sizes, dtype=self.dtype, **self.layer_options)
        model.load_state_dict(params)
        layer_module = getattr(funcnn, self.layer)
        function = layer_module.pairwise if self.is_pairwise else layer_module.apply
        pure = Implementation(function, (params, *inputs), execution=Execution.EAGER)
        if self.output_distribution:
            indices = sample_output_indices(
                self.output_distribution, self.sizes[-1], self.batch_shape
            )
            return make_output_implementations(pure, model, indices, peers)

        method = layer_class.pairwise if self.is_pairwise else layer_class.__call__
        in_axes = (None, *[0] * len(inputs))
        return {
            "pure": pure,
            "vmap": pure.with_function(jax.vmap(function, in_axes)),
            "class": Implementation(method, (model, *inputs), execution=Execution.EAGER),
            "jnp": pure.with_function(functools.partial(self._apply_with_einsum, jnp.einsum)),
            **self._make_peer_implementations(pure, peers),
        }

    def _sample_params(self) -> Params:
        init = getattr(funcnn, self.layer).init
        specs = jax.eval_shape(lambda: init(jax.random.key(0), self.sizes, **self.layer_options))
        return {
            name: sample_normal(spec.shape, self.dtype, stddev=0.03) for name, spec in specs.items()
        }

    def _make_peer_implementations(self, pure: Implementation, peers: set[str]) -> Implementations:
        implementations = {}
        if self.layer == "linear" and "flax" in peers:
            implementations["Flax"] = self._make_flax_linear(*pure.differentiable_args)
        if self.layer == "linear" and "equinox" in peers:
            implementations["Equinox"] = self._make_equinox_linear(*pure.differentiable_args)
        if "torch" in peers:
            import torch

            function = functools.partial(self._apply_with_einsum, torch.einsum)
            implementations |= make_torch_implementations("torch.einsum", function, pure, peers)
            if self.layer == "bilinear" and not self.is_pairwise:
                implementations["torch.nn.Bilinear"] = _make_torch_bilinear(pure)
        return implementations

    def _apply_with_einsum(
        self,
        einsum: Callable[..., AnyArray],
        params: Params,
        *inputs: AnyArray,
    ) -> AnyArray:
        """Compute the layer with `jnp.einsum` or `torch.einsum`."""
        if self.layer == "linear":
            return einsum("bi,io->bo", *inputs, params["W"]) + params["b"]
        x1, x2 = inputs
        if self.layer == "grouped":
            x1 = x1.reshape(len(x1), self.groups, -1)
            x2 = x2.reshape(len(x2), self.groups, -1)
            y = einsum("bgi,ogij,bgj->bo", x1, params["weight"], x2)
        elif self.layer == "lowrank":
            x1 = x1 @ params["factor1"]
            x2 = x2 @ params["factor2"]
            subscripts = "bnr,ro,bmr->bnmo" if self.is_pairwise else "br,ro,br->bo"
            y = einsum(subscripts, x1, params["factor_out"], x2)
        else:
            subscripts = "bni,oij,bmj->bnmo" if self.is_pairwise else "bi,oij,bj->bo"
            y = einsum(subscripts, x1, params["weight"], x2)
        if self.layer == "biaffine":
            y = y + (x1 @ params["weight1"].T)[:, :, None]
            y = y + (x2 @ params["weight2"].T)[:, None]
        return y + params["bias"]

    def _make_flax_linear(self, params: Params, x: jax.Array) -> Implementation:
        from flax import nnx

        layer = nnx.Linear(*self.sizes, param_dtype=self.dtype, rngs=nnx.Rngs(0))
        layer.kernel[...] = params["W"]
        layer.bias[...] = params["b"][0]
        graph_def, state = nnx.split(layer)
        leaves, treedef = jax.tree.flatten(state)

        def apply(leaves: list[jax.Array], x: jax.Array) -> jax.Array:
            return nnx.merge(graph_def, treedef.unflatten(leaves))(x)

        return Implementation(apply, (leaves, x))

    def _make_equinox_linear(self, params: Params, x: jax.Array) -> Implementation:
        import equinox

        layer = equinox.tree_at(
            lambda layer: (layer.weight, layer.bias),
            equinox.nn.Linear(*self.sizes, key=jax.random.key(0)),
            (params["W"].T, params["b"][0]),
        )
        return Implementation(lambda layer, x: jax.vmap(layer)(x), (layer, x))


def _make_torch_bilinear(template: Implementation) -> Implementation:
    """Return the function that `torch.nn.Bilinear` calls, on the arguments of `template`."""
    from torch.nn.functional import bilinear

    def apply(params: Params, x1: TorchTensor, x2: TorchTensor) -> TorchTensor:
        return bilinear(x1, x2, params["weight"], params["bias"])

    return template.with_function(apply, Execution.TORCH)


def sample_cases(case_count: int, seed: int) -> list[LayerCase]:
    """Return bilinear cases with log-uniform sizes, within the `MAX_*` limits."""
    generator = random.Random(seed)

    def sample_size(max_size: int) -> int:
        return round(max_size ** generator.random())

    cases: list[LayerCase] = []
    while len(cases) < case_count:
        batch_size = sample_size(MAX_BATCH_SIZE)
        sizes = tuple(sample_size(MAX_FEATURE_COUNT) for _ in range(3))
        case = LayerCase("random", (batch_size,), sizes)
        element_count = max(math.prod(sizes), batch_size * max(sizes))
        if case.multiply_add_count <= MAX_MULTIPLY_ADD_COUNT and element_count <= MAX_ELEMENT_COUNT:
            cases.append(case)
    return cases


# Each entry is (batch_shape, sizes).
PAIRWISE_SHAPES = [
    ((32, 50, 50), (500, 500, 1)),
    ((48, 40, 40), (400, 400, 1)),
    ((32, 50, 50), (100, 100, 38)),
    ((16, 128, 128), (150, 150, 8)),
    ((1, 1024, 1024), (128, 128, 1)),
]
LINEAR_SHAPES = [((8,), (64, 64)), ((256,), (784, 256)), ((2048,), (1024, 1024))]

TIMING_CASES = [
    LayerCase("small", (8,), (64, 64, 1)),
    LayerCase("small", (3,), (1, 328, 20)),
    LayerCase("small", (4,), (128, 256, 32)),
    LayerCase("small", (128,), (20, 30, 40)),
    LayerCase("medium", (512,), (128, 256, 32)),
    LayerCase("medium", (1024,), (64, 64, 64)),
    LayerCase("medium", (8192,), (128, 128, 1)),
    LayerCase("medium", (256,), (32, 32, 1024)),
    LayerCase("medium", (4096,), (384, 384, 2)),
    LayerCase("large", (2048,), (100, 100, 50)),
    LayerCase("large", (128,), (200, 200, 200)),
    LayerCase("large", (65536,), (16, 16, 16)),
    LayerCase("large", (8192,), (148, 148, 97)),
    *(LayerCase("pairs", *shape) for shape in PAIRWISE_SHAPES),
    LayerCase("one-to-many", (64, 1, 200), (256, 256, 4)),
    *(LayerCase("biaffine", *shape, "biaffine") for shape in PAIRWISE_SHAPES),
    LayerCase("grouped", (1310,), (768, 768, 97), "grouped", groups=12),
    LayerCase("low-rank", (64, 36, 14), (2048, 1280, 8), "lowrank", rank=1024),
    LayerCase("low-rank", (16384,), (256, 256, 16), "lowrank", rank=512),
    LayerCase("bfloat16", (2048,), (128, 128, 64), dtype="bfloat16"),
    LayerCase("bfloat16", (4096,), (384, 384, 2), dtype="bfloat16"),
    LayerCase("bfloat16", (16, 128, 128), (150, 150, 8), "biaffine", "bfloat16"),
    LayerCase("bfloat16", (64, 36, 14), (2048, 1280, 8), "lowrank", "bfloat16", rank=1024),
    *(
        LayerCase("output", (4096,), (200, 200, 237), output_distribution=name)
        for name in ("zipf", "uniform", "equal")
    ),
    LayerCase("output", (32768,), (64, 64, 40), output_distribution="zipf"),
    LayerCase(
        "output (other)", (4096,), (512, 512, 237), "grouped", groups=8, output_distribution="zipf"
    ),
    LayerCase(
        "output (other)", (4096,), (200, 200, 237), "lowrank", rank=256, output_distribution="zipf"
    ),
    *(LayerCase("linear", *shape, "linear") for shape in LINEAR_SHAPES),
    *(LayerCase("linear-bfloat16", *shape, "linear", "bfloat16") for shape in LINEAR_SHAPES),
]

MEMORY_CASES = [
    LayerCase("bilinear", (24_000,), (148, 148, 97)),
    LayerCase("output", (4096,), (200, 200, 237), output_distribution="zipf"),
]
