"""Classes that hold parameters and call the pure layers."""

from funcnn.nn import _old_pickles, init  # noqa: F401
from funcnn.nn._layers import Biaffine, Bilinear, GroupedBilinear, Linear, LowRankBilinear
from funcnn.nn._module import Module, Parameter
from funcnn.nn._sequential import Sequential

__all__ = [
    "Biaffine",
    "Bilinear",
    "GroupedBilinear",
    "Linear",
    "LowRankBilinear",
    "Module",
    "Parameter",
    "Sequential",
    "init",
]

# A pickle stores the name of a class, so let that be the public one.
for _name in set(__all__) - {"init"}:
    globals()[_name].__module__ = __name__
