"""`docs/api.md` lists exactly the public names, and `help` renders the layer functions."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest

import funcnn
from funcnn import biaffine, bilinear, grouped, lowrank, nn

ROOT = Path(__file__).parents[2]


def format_entry(name, value):
    """Return `name` with the signature of `value`, without `self` and the annotations."""
    if not callable(value) or value in (funcnn.Scores, nn.Module):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    signature = str(inspect.Signature(parameters))
    signature = signature.replace(repr(float), "float")
    signature = re.sub(r"activation=<.*?>(?=, precision)", "activation=jax.nn.relu", signature)
    return name + signature


def format_module_entries(module, prefix):
    """Yield an entry for each name in `module.__all__`, recursing into submodules."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            submodule_name = value.__name__.removeprefix("funcnn.")
            yield from format_module_entries(value, f"{submodule_name}.")
        else:
            yield format_entry(prefix + name, value)


def format_class_entries(cls, prefix, excluded_names=()):
    for name in dir(cls):
        if not name.startswith("_") and name not in excluded_names:
            yield format_entry(prefix + name, getattr(cls, name))


def test_api_reference_lists_every_public_name_with_its_signature():
    inherited_names = dir(nn.Module)
    expected_entries = {
        "funcnn.__version__",
        *format_module_entries(funcnn, "funcnn."),
        *format_class_entries(funcnn.Scores, "scores."),
        *format_class_entries(nn.Module, "module."),
        *format_class_entries(nn.Bilinear, "layer.", inherited_names),
        *format_class_entries(nn.Linear, "layer.", inherited_names),
    }
    page = (ROOT / "docs/api.md").read_text("utf-8")
    documented_entries = set(re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE))
    assert documented_entries == expected_entries


@pytest.mark.parametrize("layer", [bilinear, biaffine, lowrank, grouped])
@pytest.mark.parametrize("name", ["apply", "pairwise", "scores"])
def test_help_shows_the_signature_and_a_layer_specific_example(layer, name):
    function = getattr(layer, name)
    assert inspect.isroutine(function)
    help_text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "x1: ArrayLike," in help_text
    layer_name = layer.__name__.removeprefix("funcnn.")
    example = help_text.split("Example:")[1]
    assert f"{layer_name}.{name}(" in example


def test_changelog_starts_with_the_current_version():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    versions = re.findall(r"^## (.*)", changelog, re.MULTILINE)
    assert versions[0] == funcnn.__version__
