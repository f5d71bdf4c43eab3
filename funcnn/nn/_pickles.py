"""Pickling functions such as `jax.nn.relu`, which `pickle` cannot find by their own names."""

import operator
import pkgutil
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from funcnn.nn._base import ModuleBase
from funcnn.nn._traversal import build_container, get_children, iter_leaves

# A pickler keeps these alive while it runs, so a container that modules share stays shared.
_proxies = weakref.WeakValueDictionary[int, Any]()


def make_picklable(value: Any) -> Any:
    """Return `value`, or a proxy if it is such a function or a container that holds one."""
    if isinstance(value, ModuleBase):
        return value
    if _find_import_path(value) or any(_find_import_path(leaf) for _, leaf in iter_leaves(value)):
        return _proxies.setdefault(id(value), _PickleProxy(value=value))
    return value


class _PickleProxy(SimpleNamespace):
    """Pickles as its `value`, in which each function is stored by its import path."""

    __call__ = None  # `partial` and `MethodType` accept only callable objects

    def __reduce__(self) -> tuple:
        if (children := get_children(self.value)) is None:
            return pkgutil.resolve_name, (_find_import_path(self.value),)
        children = {key: make_picklable(child) for key, child in children.items()}
        return operator.getitem, ([build_container(type(self.value), children)], 0)


def _find_import_path(value: Any) -> str | None:
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        for package in ("jax.nn", "jax.numpy", "jax.lax", getattr(value, "__module__", "")):
            if getattr(sys.modules.get(package), "__dict__", {}).get(name) is value:
                return f"{package}:{name}"
    return None
