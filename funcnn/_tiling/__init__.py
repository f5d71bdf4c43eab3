"""What the contraction and `Scores` share: operations that are tiled at lowering.

Each file imports only those listed below it:

    loop.py         looping over tiles, and reading and writing them
    workarounds.py  layout constraints and barriers where XLA's own choices are slow
    primitive.py    an operation as a JAX primitive, with a rule for each transformation
    sharding.py     running an operation on each device's shard of the operands
    backend.py      the switch between XLA and the fused GPU kernels
    target.py       the device's cost model and memory budget
    operation.py    the axes of an operation's operands and outputs
    axes.py         arrays with named axes
"""

from funcnn._tiling import loop, workarounds
from funcnn._tiling.axes import (
    Axes,
    NamedArray,
    Sizes,
    count_elements,
    get_accumulation_dtype,
    is_static,
    name_batch_axes,
    remove_axes,
)
from funcnn._tiling.backend import Backend, current_backend, use_backend
from funcnn._tiling.operation import Operation, OutputSpec
from funcnn._tiling.primitive import TiledPrimitive, plain_dots
from funcnn._tiling.sharding import is_explicitly_sharded, replicate_dimension
from funcnn._tiling.target import (
    ACCELERATOR,
    CPU,
    PLAIN_DOTS_TARGET,
    HardwareCostModel,
    LoweringTarget,
)
from funcnn._tiling.workarounds import constrain_unit_axis_layout, squeeze_unit_axes
