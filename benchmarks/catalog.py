"""All listed benchmark cases.

`case.make_implementations(set())["pure"]` is funcnn's pure function with its arguments.
"""

import attention_cases
import einsum_cases
import layer_cases
import loss_cases
import score_cases
from implementations import Case

TIMING_CASES: list[Case] = [
    *layer_cases.TIMING_CASES,
    *score_cases.TIMING_CASES,
    *attention_cases.TIMING_CASES,
    *loss_cases.TIMING_CASES,
    *einsum_cases.TIMING_CASES,
]

# Sized so that the step of the "jnp" implementation needs at most about 8 GB.
MEMORY_CASES: list[Case] = [
    *layer_cases.MEMORY_CASES,
    *score_cases.MEMORY_CASES,
    *attention_cases.MEMORY_CASES,
    *loss_cases.MEMORY_CASES,
]
