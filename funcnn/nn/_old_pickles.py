"""Loading the pickles of version 0.1.0. `Module.__setstate__` loads those of later versions."""

import functools
import pkgutil
import sys
import types
from typing import Any

from jax.tree_util import GetAttrKey

from funcnn.nn._traversal import build_container


def _unflatten(treedef: tuple, leaves: list) -> Any:
    """Build a module from nested tuples, each of which starts with a tag."""
    remaining_leaves = iter(leaves)
    modules = []

    def build_node(node: Any) -> Any:
        match node:
            case ("module", cls, parameter_names, names, _, children):
                modules.append(module := cls.__new__(cls))
                parameters = {name: next(remaining_leaves) for name in parameter_names}
                attributes = dict(zip(names, map(build_node, children), strict=True))
                if isinstance(getattr(cls, "use_bias", None), property):
                    attributes.pop("use_bias", None)
                module.__setstate__({"parameters": parameters, "attributes": attributes})
                return module
            case ("container", make_container, keys, _, children):
                return make_container(keys, list(map(build_node, children)))
            case ("repeat", index):
                return modules[index]
            case ("constant", value):
                return frozenset(value) if type(value) is set else value
        return node

    return build_node(treedef)


class _ContainerFactory(types.SimpleNamespace):
    """Has the treedef of a third-party pytree in `structure`, or a plain class in `kind`."""

    def __call__(self, keys: tuple, items: list) -> Any:
        if hasattr(self, "structure"):
            return self.structure.unflatten(items)
        return build_container(self.kind, dict(zip(map(GetAttrKey, keys), items, strict=True)))


# Those pickles import these names from three Python modules that no longer exist.
_legacy_module = types.ModuleType("funcnn.nn._graph")
vars(_legacy_module).update(
    unflatten=_unflatten,
    Constant=lambda value: value,
    _import_constant=pkgutil.resolve_name,
    _list=lambda keys, items: items,
    _tuple=lambda keys, items: tuple(items),
    _dict=lambda keys, items: dict(zip(keys, items, strict=True)),
    _method=lambda keys, items: types.MethodType(*items),
    _partial=lambda keys, items: functools.partial(items[0], *items[1], **items[2]),
    _Record=_ContainerFactory,
    _OtherPytree=_ContainerFactory,
)
for _name in ("_graph", "_containers", "_constant"):
    sys.modules[f"funcnn.nn.{_name}"] = _legacy_module
