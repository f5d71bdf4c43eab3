"""Copying arrays into and out of a module, and converting their dtype and sharding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding, Sharding

from funcnn._validation import cast_checked

type Placement = jax.Device | Sharding | str


def is_foreign_array(value: object) -> bool:
    """Return whether `value` is a NumPy array or a PyTorch tensor."""
    return isinstance(value, np.ndarray | np.number) or hasattr(type(value), "detach")


def is_buffer(value: Any) -> bool:
    """Return whether `value` is an array of numbers. An array of strings is a static attribute."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUTMm" and not value.dtype.names
    return isinstance(value, Array)


def is_prng_key(array: Any) -> bool:
    """Return whether `array` holds typed random keys."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def get_key_data(array: Any) -> Any:
    """Return the integers in an array of random keys, or any other array unchanged."""
    return jax.random.key_data(array) if is_prng_key(array) else array


def copy_array(value: Any) -> Any:
    """Copy a JAX, NumPy or PyTorch array, into NumPy if its values are available."""
    if isinstance(value, Array):
        is_local = not isinstance(value, Tracer) and value.is_fully_addressable
        # NumPy copies synchronously. JAX might read the source after the caller has changed it.
        return np.array(value) if is_local and not is_prng_key(value) else jnp.copy(value)
    if not is_foreign_array(value):
        raise TypeError(f"expected a JAX, NumPy or PyTorch array, got {type(value).__name__}")
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj().contiguous()
        is_low_precision = value.element_size() < 4  # only JAX can read PyTorch's bfloat16
        value = jnp.from_dlpack(value) if is_low_precision else value.numpy()
    return np.array(value, order="C")


def copy_to_jax(value: Any) -> Array:
    """Return a new JAX array with the values of a JAX, NumPy or PyTorch array."""
    if isinstance(value, Array | float):
        return jnp.array(value, jnp.result_type(value))  # a weak type would cause a recompilation
    value = copy_array(value)
    return jnp.asarray(cast_checked(value, jax.dtypes.canonicalize_dtype(value.dtype)))


def match_dtype_and_sharding(template: Any, array: Any) -> Any:
    """Give `array` the array type, dtype and sharding of `template`, which may be abstract."""
    if is_prng_key(template):
        key_data = cast_checked(array, np.dtype("uint32"))
        array = jax.random.wrap_key_data(key_data, dtype=template.dtype)
    array = cast_checked(array, template.dtype)
    if isinstance(template, np.ndarray):
        return array
    array = jnp.asarray(array)
    if isinstance(template, Tracer) or isinstance(array, Tracer):
        return array
    sharding = template.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = sharding.spec
    # Committing an array that was not committed would cause a recompilation.
    must_move = getattr(template, "committed", False) or array.sharding != sharding
    return jax.device_put(array, sharding) if must_move else array


def export_array(array: Any) -> Any:
    """Return plain numbers in row-major order, which is how safetensors reads memory."""
    array = get_key_data(array)
    memory_format = None if isinstance(array, Tracer) else getattr(array, "format", None)
    layout = memory_format and memory_format.layout
    is_transposed = layout and list(layout.major_to_minor) != sorted(layout.major_to_minor)
    return array.copy() if isinstance(array, np.ndarray) or is_transposed else array


def resolve_device(device: Any) -> jax.Device | Sharding | None:
    """Convert a name such as `"cpu"` or `"cuda:1"` to a device of this process."""
    if isinstance(device, jax.Device | Sharding | None):
        return device
    platform, _, index = str(device).partition(":")
    try:
        return dict(enumerate(jax.local_devices(backend=platform or "none")))[int(index or 0)]
    except RuntimeError, KeyError, ValueError:
        names = ", ".join(map(str, jax.local_devices()))
        raise ValueError(f"device {device!r} is not present; the devices are {names}") from None


def convert_array(array: Any, device: Any, dtype: np.dtype | None) -> Array:
    """Move `array` to `device`, and cast it if it is floating-point. `None` changes nothing.

    One `NamedSharding` serves arrays of any rank: it applies to the leading axes that the array
    has, and an axis of size 1 is replicated.
    """
    if dtype is not None and jnp.issubdtype(array.dtype, jnp.inexact):
        array = cast_checked(array, dtype)
    if device is None:
        return array
    if isinstance(device, NamedSharding):
        spec = [None if size == 1 else axes for size, axes in zip(array.shape, device.spec)]  # noqa: B905
        if spec != list(device.spec):
            device = device.update(spec=jax.P(*spec))
    return jax.device_put(array if isinstance(array, Array) else copy_to_jax(array), device)
