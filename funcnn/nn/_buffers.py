"""Buffers, which are part of a module's treedef: comparing them, and tracking their changes."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from funcnn.nn._arrays import get_key_data

# A larger NumPy buffer is made read-only, since finding an edit would slow every jitted call.
MAX_WRITEABLE_BYTES = 2**16


class HashableArray:
    """A buffer or a float in a treedef. It is compared by identity, and then by a digest."""

    def __init__(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            is_mutable = value.flags.writeable or not value.flags.owndata
            if is_mutable and value.nbytes <= MAX_WRITEABLE_BYTES:
                value = value.copy()
            view: Any = value
            while isinstance(view, np.ndarray):
                view.flags.writeable = False
                view = view.base
        self.value = value

    @functools.cached_property
    def fingerprint(self) -> tuple[Any, ...]:
        """The dtype, the shape and a digest of the values, and then the type and the sharding."""
        value = self.value
        if isinstance(value, jax.core.Tracer) or not (
            getattr(value, "is_fully_addressable", True) or value.is_fully_replicated
        ):
            return (id(value),)
        with jax.core.eval_context():
            data = np.asarray(get_key_data(value))
        digest = hashlib.sha256(data.tobytes()).hexdigest()
        sharding = value.sharding if getattr(value, "committed", False) else None
        return (data.dtype, data.shape, digest), type(value), sharding

    def __eq__(self, other: Any) -> bool:
        if type(other) is not HashableArray:
            return False
        return self.value is other.value or self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"buffer {self.value.shape} of values #{hash(self.fingerprint) % 10**4}"


@dataclasses.dataclass(frozen=True)
class BufferHistory:
    """A module's buffers as last seen, and whether one has changed since its first assignment.

    All histories are equal, so that they do not distinguish two treedefs.
    """

    latest: Mapping[str, HashableArray] = dataclasses.field(compare=False)
    is_modified: bool = dataclasses.field(compare=False)

    def record(self, name: str, array: Any, is_conversion: bool = False) -> BufferHistory:
        """Return the history in which `name` holds `array`. A cast or a move is no modification."""
        previous = self.latest.get(name)
        if previous and previous.value is array:
            return self
        current = HashableArray(array)
        is_changed = (
            previous and not is_conversion and previous.fingerprint[0] != current.fingerprint[0]
        )
        return BufferHistory({**self.latest, name: current}, self.is_modified or bool(is_changed))


EMPTY_HISTORY = BufferHistory({}, is_modified=False)


@dataclasses.dataclass(frozen=True)
class ModuleHasModifiedBuffersSoSaveItsStateDict:
    """The key of each leaf of a module whose buffers a checkpoint of its leaves would lose.

    Orbax rejects a key of an unknown type, and prints this name. JAX and Optax accept it.
    """

    name: str

    def __str__(self) -> str:
        return f".{self.name}"
