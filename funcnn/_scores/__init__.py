"""`Scores`: the scores of all pairs of rows, which are reduced tile by tile and never stored.

A batch element is one index along the leading axes and `out`, such as one head of one sequence. It
has a matrix of scores, with a row for each query and a column for each key.

Each file imports only those listed below it:

    scores.py           the public class
    validation.py       validating its arguments
    reductions/         each reduction, as a function of one tile of one batch element
    dropout.py          dropout of attention weights
    search_vectors.py   the `queries` and `keys` properties
    primitive.py        `reduce_tiles`, which turns such a function into a JAX primitive
    xla_backend.py      the loops over the tiles, at lowering
    tile_sizes.py       choosing the sizes of those tiles
    expression.py       what a `Scores` holds, and computing the scores of one tile
    score_mods.py       scales, biases and functions that modify the scores
    masks.py            the kinds of mask
    jaxpr_interpreter.py  running a traced function on a tile
    traced_function.py  tracing the functions that `map` and `mask` take
    tiled_reduction.py  the primitive's parameter, and its derivatives
    derivatives.py      specifying a derivative separately from a value
    axis_names.py       the names of the axes, and arrays that carry them
"""

from funcnn._scores.derivatives import replace_nonfinite, straight_through
from funcnn._scores.scores import Scores, dot_scores, make_scores
