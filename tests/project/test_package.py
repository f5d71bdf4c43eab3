"""The side effects of importing funcnn, its internal dependencies, and its type annotations."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import funcnn

SOURCE_DIRECTORY = Path(funcnn.__file__).parent
SOURCE_PATHS = sorted(SOURCE_DIRECTORY.rglob("*.py"))

# A module may import from its component and from the components after it in this list.
COMPONENT_ORDER = [
    "root",
    "nn",
    "layers",
    "_scores",
    "_contraction",
    "_mosaic_gpu",
    "utilities",
    "_tiling",
]
PRIVATE_LAYER_MODULES = {"_jit", "_einsum", "_layer"}

IMPORT_SCRIPT = """
import sys, jax
original_config = dict(jax.config.values)
import funcnn
funcnn.manual_seed(1)
assert jax.config.values == original_config
assert not {"optax", "torch", "flax", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises if a back end has started
assert len(jax.devices("cpu")) == 3
"""

LOWERING_SCRIPT = """
import jax, funcnn
x = jax.ShapeDtypeStruct((4096, 128), "float32")
ids = jax.ShapeDtypeStruct((4096,), "int32")

def compute_loss(x1, x2, weight, ids):
    scores = funcnn.bilinear.scores({"weight": weight}, x1, x2, output=ids) + x1[:, :1, None]
    y = funcnn.einsum("bi,bj,oij->bo", x1, x2, weight)
    return (y**2).sum() + scores.mask(causal=True).attend(x2).sum() + scores.at(ids, ids).sum()

step = jax.jit(jax.grad(compute_loss, (0, 1, 2)))
print(step.lower(x, x, x.update(shape=(128, 128, 128)), ids).as_text())
"""

TYPE_CHECK_SCRIPT = """
import jax
import funcnn
from funcnn import bilinear, nn

x = funcnn.randn(3)
reveal_type(bilinear.apply(bilinear.init(jax.random.key(0), (3, 3, 1)), x, x))
reveal_type(bilinear.pairwise({}, x, x))
reveal_type(nn.Bilinear(3, 3, 1)(x, x))
nn.Bilinear(3, 3, 1).wieght
bilinear.apply({}, x)
"""


def list_imports(path):
    """Return the absolute dotted name of everything that `path` imports, at any nesting depth."""
    package = ".".join(path.parent.relative_to(SOURCE_DIRECTORY.parent).parts)
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative_name = "." * node.level + (node.module or "")
            module_name = importlib.util.resolve_name(relative_name, package)
            names += [f"{module_name}.{alias.name}" for alias in node.names]
    return names


def get_component(top_level_name):
    """Return the component of the package, module or attribute `funcnn.<top_level_name>`."""
    if (SOURCE_DIRECTORY / top_level_name / "__init__.py").exists():
        return top_level_name
    is_module = (SOURCE_DIRECTORY / f"{top_level_name}.py").exists()
    if not is_module or top_level_name == "__init__":
        return "root"
    if top_level_name in PRIVATE_LAYER_MODULES or not top_level_name.startswith("_"):
        return "layers"
    return "utilities"


def get_source_component(path):
    top_level_path = path.relative_to(SOURCE_DIRECTORY).parts[0]
    return get_component(top_level_path.removesuffix(".py"))


def get_allowed_dependencies(component):
    if component == "_mosaic_gpu":
        return [component]
    assert component in COMPONENT_ORDER, f"add the package {component} to COMPONENT_ORDER"
    return COMPONENT_ORDER[COMPONENT_ORDER.index(component) :]


def test_import_initializes_no_backend_and_changes_no_config():
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], timeout=120, check=True)


def test_imports_follow_the_component_order():
    violations = []
    for path in SOURCE_PATHS:
        allowed_components = get_allowed_dependencies(get_source_component(path))
        for imported_name in list_imports(path):
            package, _, qualified_name = imported_name.partition(".")
            top_level_name, _, _ = qualified_name.partition(".")
            if package == "funcnn" and get_component(top_level_name) not in allowed_components:
                violations.append(f"{path.relative_to(SOURCE_DIRECTORY)} imports {imported_name}")
    assert violations == []


def test_jax_internals_are_restricted():
    for path in SOURCE_PATHS:
        # The source text includes attribute accesses; the imports include `from jax import ...`.
        references = "\n".join([path.read_text("utf-8"), *list_imports(path)])
        assert "jax._src" not in references, path
        if get_source_component(path) != "_tiling":
            assert "jax.interpreters" not in references, path


def test_private_packages_are_imported_only_through_their_init():
    submodule_import = re.compile(r"^from funcnn\.(_tiling|_contraction|_scores)\.", re.MULTILINE)
    for path in SOURCE_PATHS:
        packages = set(submodule_import.findall(path.read_text("utf-8")))
        assert packages <= {get_source_component(path)}, path


@pytest.mark.slow
def test_lowering_does_not_depend_on_the_hash_seed():
    def lower_in_subprocess(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-c", LOWERING_SCRIPT]
        return subprocess.check_output(command, env=environment, timeout=120)

    programs = {lower_in_subprocess(hash_seed) for hash_seed in range(3)}
    assert len(programs) == 1


@pytest.mark.slow
def test_mypy_infers_array_types_and_reports_misuse(monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(SOURCE_DIRECTORY.parent)
    report, _, _ = mypy.run(["--config-file=", "-c", TYPE_CHECK_SCRIPT])
    assert len(re.findall(r'Revealed type is "jax\S*\.Array"', report)) == 3
    assert 'has no attribute "wieght"' in report
    assert 'Missing positional argument "x2"' in report
