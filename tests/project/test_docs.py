"""The code examples in the documentation pages and in the docstrings run without errors."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from oracle import IN1, IN2, assert_close, make_inputs, sample_normal

import funcnn

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_DIRECTORY = Path(funcnn.__file__).parent
DOCTEST_PROMPT = ">>>"
SOURCES_WITH_EXAMPLES = [
    path.relative_to(SOURCE_DIRECTORY.parent).as_posix()
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    if DOCTEST_PROMPT in path.read_text("utf-8")
]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:|\.\.\.)([^)# ]*)(?:#([^)]+))?\)")
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)
OPTIONAL_IMPORT_PATTERN = re.compile(r"^(?:import|from) (torch|flax|equinox|faiss)", re.MULTILINE)


class PageResult(NamedTuple):
    namespace: dict
    missing_libraries: list


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_code_blocks(page):
    """Run a page's code blocks in one namespace. Skip those that need a missing library."""
    namespace = {"__name__": page.stem}
    missing_libraries = []
    for block in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        try:
            exec(compile(block, page.name, "exec"), namespace)
        except ImportError:
            optional_import = OPTIONAL_IMPORT_PATTERN.search(block)
            if not optional_import:
                raise
            missing_libraries.append(optional_import[1])
    return PageResult(namespace, missing_libraries)


def list_anchors(page):
    headings = HEADING_PATTERN.findall(page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"],
    ids=lambda page: page.name,
)
def test_links(page):
    prose = CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))
    for path, anchor in RELATIVE_LINK_PATTERN.findall(prose):
        linked_path = page.parent / path if path else page
        assert linked_path.exists()
        assert not anchor or anchor in list_anchors(linked_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page):
    if missing_libraries := run_code_blocks(page).missing_libraries:
        pytest.skip(f"ran all code blocks except those that import {missing_libraries}")


def train_with_adamw(model, compute_scores):
    """Return `model` after three steps that minimize the squares of `compute_scores(model)`."""
    optimizer = optax.adamw(0.1)

    def compute_loss(model):
        return jnp.sum(compute_scores(model) ** 2)

    @jax.jit
    def run_steps(model):
        optimizer_state = optimizer.init(model)
        for _ in range(3):
            gradients = jax.grad(compute_loss)(model)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, model)
            model = optax.apply_updates(model, updates)
        return model

    return run_steps(model)


@pytest.mark.parametrize("bias_x", [False, True])
@pytest.mark.parametrize("bias_y", [False, True])
def test_supar_conversion_recipe(bias_x, bias_y):
    recipe = run_code_blocks(ROOT / "docs/weights.md").namespace
    x, y = make_inputs((3,), (2,))

    def compute_supar_scores(weight):
        padded_x = jnp.pad(x, [(0, 0), (0, int(bias_x))], constant_values=1)
        padded_y = jnp.pad(y, [(0, 0), (0, int(bias_y))], constant_values=1)
        return jnp.einsum("xi,oij,yj->xyo", padded_x, weight, padded_y)

    weight = sample_normal((2, IN1 + bias_x, IN2 + bias_y))
    scorer = recipe["from_supar"](weight, bias_x, bias_y)
    assert_close(scorer.pairwise(x, y), compute_supar_scores(weight))

    trained_scorer = train_with_adamw(scorer, lambda scorer: scorer.pairwise(x, y))
    trained_weight = train_with_adamw(weight, compute_supar_scores)
    assert_close(recipe["to_supar"](trained_scorer), trained_weight, 1e-4)


def parse_doctests(source_path, source, namespace):
    """Yield a `DocTest` for each docstring in `source`.

    `doctest.DocTestFinder` would skip the objects whose `__module__` funcnn reassigns.
    """
    parser = doctest.DocTestParser()
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            continue
        if docstring := ast.get_docstring(node, clean=False):
            name = getattr(node, "name", source_path)
            line_index = node.body[0].lineno - 1
            yield parser.get_doctest(docstring, namespace, name, source_path, line_index)


@pytest.mark.parametrize("source_path", SOURCES_WITH_EXAMPLES)
def test_docstring_examples(source_path):
    source = (SOURCE_DIRECTORY.parent / source_path).read_text("utf-8")
    module_name = source_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    module = importlib.import_module(module_name)
    namespace = vars(module) | vars(funcnn) | {"jax": jax, "jnp": jnp, "funcnn": funcnn}
    runner = doctest.DocTestRunner(verbose=False)
    for test in parse_doctests(source_path, source, namespace):
        runner.run(test)
    results = runner.summarize()
    assert results.failed == 0
    assert results.skipped == 0
    assert results.attempted == source.count(DOCTEST_PROMPT)


def test_every_public_function_and_class_has_an_example():
    assert SOURCES_WITH_EXAMPLES
    exports = [getattr(funcnn, name) for name in funcnn.__all__]
    modules = [funcnn, funcnn.nn.init, *filter(inspect.ismodule, exports)]
    public_objects = [getattr(module, name) for module in modules for name in module.__all__]
    objects_without_example = [
        value
        for value in public_objects
        if not inspect.ismodule(value) and DOCTEST_PROMPT not in value.__doc__
    ]
    assert objects_without_example == []
