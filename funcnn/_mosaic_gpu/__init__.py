"""Mosaic GPU kernels for compute capability 9.0, as functions of plain arrays.

Operands are bfloat16, float16 or float32, which is multiplied as TF32. Sums are float32. Every
array has a leading batch axis. Nothing here imports from the rest of funcnn.

    row_contraction.py   the bilinear layer's output, and the gradients of its inputs
    outer_products.py    the gradient of its weight
    launch.py            tile sizes, shared memory layouts, and the grid
"""

from funcnn._mosaic_gpu.outer_products import estimate_outer_products_cost, sum_outer_products
from funcnn._mosaic_gpu.row_contraction import contract_rows, estimate_row_contraction_cost
