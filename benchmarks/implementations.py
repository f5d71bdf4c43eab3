"""The interface of a benchmark case, and how to run one of its implementations."""

import enum
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Aliases are evaluated lazily, so `jax.jit` can read a signature without importing PyTorch.
type TorchTensor = Tensor
type AnyArray = jax.Array | Tensor
type PyTree = Any
type Params = dict[str, AnyArray]
type Runner = Callable[[], PyTree]

FUNCNN_INTERFACES = ("pure", "vmap", "class")

# The module that must be importable for each optional peer.
PEER_MODULES = {
    "torch": "torch",
    "torch.compile": "torch",
    "flax": "flax.nnx",
    "equinox": "equinox",
    "faiss": "faiss",
}


class Pass(enum.StrEnum):
    """The computation to measure."""

    FORWARD = "forward"
    STEP = "step"  # the sum of squared outputs, and its gradients


class Execution(enum.Enum):
    """How an implementation is called."""

    JIT = enum.auto()
    EAGER = enum.auto()  # the forward pass runs without `jax.jit`; the step is jitted
    TORCH = enum.auto()
    NUMPY = enum.auto()


class Implementation(NamedTuple):
    """A function with its arguments: `function(*differentiable_args, *constant_args)`.

    The arguments hold JAX arrays, which `make_runner` converts for PyTorch and NumPy.
    """

    function: Callable[..., AnyArray]
    differentiable_args: tuple[PyTree, ...]
    constant_args: tuple[jax.Array, ...] = ()
    execution: Execution = Execution.JIT
    has_step: bool = True

    def with_function(
        self,
        function: Callable[..., AnyArray],
        execution: Execution = Execution.JIT,
    ) -> Implementation:
        """Return an implementation that calls `function` on the same arguments."""
        return self._replace(function=function, execution=execution)


type Implementations = dict[str, Implementation]


class SizeScaler(Protocol):
    """A function that randomizes the size of an axis."""

    def __call__(self, size: int, multiple: int = 1) -> int:
        """Return a size near `size` that is divisible by `multiple`."""


class Case(Protocol):
    """One workload with fixed shapes."""

    group: str
    dtype: str
    has_step: bool

    @property
    def multiply_add_count(self) -> float:
        """The minimum number of multiply-adds in the matmuls of a forward pass."""

    def scale_sizes(self, scale: SizeScaler) -> Case:
        """Return the same workload with each size passed through `scale`."""

    def make_implementations(self, peers: set[str]) -> Implementations:
        """Return funcnn's interfaces, the JAX baselines and the implementations of `peers`.

        The keys always include "pure" (funcnn's pure function) and "jnp".
        """


def get_passes(case: Case) -> list[Pass]:
    """Return the passes that `case` supports."""
    return [Pass.FORWARD, Pass.STEP] if case.has_step else [Pass.FORWARD]


def is_installed(module_name: str) -> bool:
    """Return whether `module_name` can be imported."""
    try:
        importlib.import_module(module_name)
    except ImportError:  # not installed, or incompatible with this JAX version
        return False
    return True


def find_available_peers(skipped_peers: Iterable[str]) -> set[str]:
    """Return the peers that are installed and support JAX's device, except `skipped_peers`."""
    requested_peers = PEER_MODULES.keys() - set(skipped_peers)
    peers = {
        peer
        for peer, module_name in PEER_MODULES.items()
        if peer in requested_peers and is_installed(module_name)
    }
    if "torch" in peers and jax.default_backend() != "cpu":
        import torch

        if not torch.cuda.is_available():
            peers.remove("torch")
    if "torch" not in peers:
        peers.discard("torch.compile")
    return peers


def sample_normal(
    shape: tuple[int, ...],
    dtype: str,
    *,
    stddev: float = 1,
    seed: int = 0,
) -> jax.Array:
    """Return normally distributed values that are determined by `seed` and `shape`."""
    generator = np.random.default_rng([seed, *shape])
    values = generator.standard_normal(shape, np.float32)
    return jnp.asarray(stddev * values, dtype)


def make_torch_implementations(
    name: str,
    function: Callable[..., TorchTensor],
    template: Implementation,
    peers: set[str],
) -> Implementations:
    """Return `function` on the arguments of `template`, eager and, if in `peers`, compiled."""
    import torch

    implementations = {name: template.with_function(function, Execution.TORCH)}
    if "torch.compile" in peers:
        torch.compiler.reset()  # avoids the recompilation limit
        compiled = torch.compile(function, dynamic=False)
        implementations["torch.compile"] = template.with_function(compiled, Execution.TORCH)
    return implementations


def jit_pass(function: Callable[..., jax.Array], pass_: Pass) -> jax.stages.Wrapped:
    """Return `pass_` of `function`, jitted, taking `(differentiable_args, constant_args)`."""

    def forward(differentiable_args: PyTree, constant_args: PyTree) -> jax.Array:
        return function(*differentiable_args, *constant_args)

    def compute_loss(differentiable_args: PyTree, constant_args: PyTree) -> jax.Array:
        output = forward(differentiable_args, constant_args)
        return jnp.square(output.astype("float32")).sum()

    if pass_ is Pass.STEP:
        return jax.jit(jax.value_and_grad(compute_loss))
    return jax.jit(forward)


def compile_pass(implementation: Implementation, pass_: Pass) -> jax.stages.Compiled:
    """Compile `jit_pass` of a JAX implementation for its arguments, without running it."""
    lowered = jit_pass(implementation.function, pass_).lower(
        implementation.differentiable_args,
        implementation.constant_args,
    )
    return lowered.compile()


def make_runner(implementation: Implementation, pass_: Pass, call_count: int = 1) -> Runner:
    """Return a function that makes `call_count` calls, and then synchronizes the device.

    It returns the output of a forward pass, or `(loss, gradients)` of a step.
    """
    call = _bind_arguments(implementation, pass_)
    is_torch = implementation.execution is Execution.TORCH
    synchronize = _synchronize_torch if is_torch else jax.block_until_ready

    def run() -> PyTree:
        for _ in range(call_count - 1):
            call()
        return synchronize(call())

    return run


def extract_checked_arrays(case: Case, result: PyTree) -> list[np.ndarray]:
    """Return the first and last leaves of a runner's result, as float32 NumPy arrays.

    For a step, these are the loss and the gradient of the last differentiable argument. Each
    implementation of dropout has its own random pattern, so only the norms are comparable.
    """
    leaves = jax.tree.leaves(result)
    arrays = [_to_numpy(leaves[0]), _to_numpy(leaves[-1])]
    if case.group == "dropout":
        return [np.asarray(np.linalg.norm(array.ravel())) for array in arrays]
    return arrays


def _to_numpy(array: AnyArray) -> np.ndarray:
    if hasattr(array, "detach"):
        array = array.detach().float().cpu()
    return np.asarray(array).astype(np.float32)


def _bind_arguments(implementation: Implementation, pass_: Pass) -> Runner:
    function = implementation.function
    arguments = implementation.differentiable_args + implementation.constant_args
    match implementation.execution:
        case Execution.TORCH:
            return _bind_torch_arguments(implementation, pass_)
        case Execution.NUMPY:
            return functools.partial(function, *map(np.array, arguments))
        case Execution.EAGER if pass_ is Pass.FORWARD:
            return functools.partial(function, *arguments)
    return functools.partial(
        jit_pass(function, pass_),
        implementation.differentiable_args,
        implementation.constant_args,
    )


def _bind_torch_arguments(implementation: Implementation, pass_: Pass) -> Runner:
    import torch

    is_step = pass_ is Pass.STEP

    def convert_differentiable(array: jax.Array) -> TorchTensor:
        return torch.from_dlpack(array).clone().requires_grad_(is_step)

    def convert_constant(array: jax.Array) -> TorchTensor:
        tensor = torch.from_dlpack(array).clone()
        return tensor.long() if tensor.dtype == torch.int32 else tensor

    differentiable_args = jax.tree.map(convert_differentiable, implementation.differentiable_args)
    constant_args = [convert_constant(array) for array in implementation.constant_args]
    leaves = jax.tree.leaves(differentiable_args)

    def call() -> PyTree:
        output = implementation.function(*differentiable_args, *constant_args)
        if not is_step:
            return output
        loss = output.float().square().sum()
        return loss, torch.autograd.grad(loss, leaves)

    return call


def _synchronize_torch(result: PyTree) -> PyTree:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result
