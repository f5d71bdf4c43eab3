"""`funcnn.einsum` on the contractions of published models, against JAX's and PyTorch's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from implementations import (
    Implementation,
    Implementations,
    SizeScaler,
    make_torch_implementations,
    sample_normal,
)

import funcnn


@dataclasses.dataclass(frozen=True)
class EinsumCase:
    """One contraction. The first output axis is the batch axis, and leads each operand with it."""

    subscripts: str
    sizes: dict[str, int]
    group: str = "einsum"
    dtype: str = "float32"
    has_step = True

    @property
    def operand_subscripts(self) -> list[str]:
        """The axes of each operand."""
        return self.subscripts.split("->")[0].split(",")

    @property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each operand."""
        return [tuple(map(self.sizes.get, axes)) for axes in self.operand_subscripts]

    @property
    def multiply_add_count(self) -> float:
        """The number of multiply-adds on NumPy's optimal contraction path."""
        operands = [np.broadcast_to(0.0, shape) for shape in self.operand_shapes]
        _, report = np.einsum_path(self.subscripts, *operands, optimize=("optimal", 2**62))
        flop_count = report.split("Optimized FLOP count:")[1].split()[0]
        return float(flop_count) / 2

    def __str__(self) -> str:
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        return f"`{self.subscripts}` {sizes}"

    def scale_sizes(self, scale: SizeScaler) -> EinsumCase:
        """Return the same workload with each size passed through `scale`."""
        sizes = {axis: scale(size) for axis, size in self.sizes.items()}
        return dataclasses.replace(self, sizes=sizes)

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baseline and the implementations of `peers`."""
        operands = tuple(
            sample_normal(shape, self.dtype, seed=seed)
            for seed, shape in enumerate(self.operand_shapes)
        )
        batch_axis = self.subscripts.split("->")[1][0]
        in_axes = tuple(0 if axes[0] == batch_axis else None for axes in self.operand_subscripts)
        unbatched_einsum = functools.partial(funcnn.einsum, self.subscripts.replace(batch_axis, ""))
        pure = Implementation(functools.partial(funcnn.einsum, self.subscripts), operands)
        implementations = {
            "pure": pure,
            "vmap": pure.with_function(jax.vmap(unbatched_einsum, in_axes)),
            "jnp": pure.with_function(functools.partial(jnp.einsum, self.subscripts)),
        }
        if "torch" in peers:
            import torch

            function = functools.partial(torch.einsum, self.subscripts)
            implementations |= make_torch_implementations("torch.einsum", function, pure, peers)
        return implementations


def make_case(subscripts: str, group: str = "einsum", **sizes: int) -> EinsumCase:
    """Return a case whose axis sizes are the keyword arguments."""
    return EinsumCase(subscripts, sizes, group)


TIMING_CASES = [
    make_case("bi,bj,bk,oijk->bo", b=4096, i=32, j=32, k=32, o=8),  # triaffine
    make_case("bxi,bzk,ikj,byj->bzxy", b=16, x=48, y=48, z=48, i=100, j=100, k=100),  # a parser
    make_case("bi,br,rij,ej->be", b=2048, i=200, j=200, r=100, e=4096),  # TuckER
    make_case("bnk,bnmg,bmk->bgk", b=64, n=100, m=14, g=8, k=1024),  # bilinear attention pooling
    make_case("zui,zvj,ijk,uvw->zwk", z=8192, u=32, v=32, w=32, i=3, j=3, k=5),  # a tensor product
    make_case("bi,ij->bj", b=2048, i=512, j=512),
    make_case("bi,ij,bj->b", b=8, i=16, j=16),
    make_case("bnk,bnm,bmk->bk", "einsum (other)", b=96, n=80, m=40, k=768),
    make_case("bi,ir,bj,jr,ro->bo", "einsum (other)", b=8192, i=128, j=128, r=1024, o=8),
    make_case("bi,ip,pjq,bj,qo->bo", "einsum (other)", b=4096, i=64, j=64, p=32, q=64, o=16),
]
