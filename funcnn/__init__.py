"""Functional bilinear and linear layers for JAX."""

from funcnn import biaffine, bilinear, grouped, linear, lowrank, mlp, nn
from funcnn._einsum import einsum
from funcnn._random import manual_seed, randn
from funcnn._scores import Scores, dot_scores
from funcnn._tiling import plain_dots, use_backend

__version__ = "0.4.0"

__all__ = [
    "Scores",
    "biaffine",
    "bilinear",
    "dot_scores",
    "einsum",
    "grouped",
    "linear",
    "lowrank",
    "manual_seed",
    "mlp",
    "nn",
    "plain_dots",
    "randn",
    "use_backend",
]

# A pickle stores the import path of a function, which should be the public one.
for _function in (dot_scores, einsum, manual_seed, plain_dots, randn, use_backend):
    _function.__module__ = __name__
