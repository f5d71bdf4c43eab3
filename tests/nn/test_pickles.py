"""Pickles, and the files that earlier versions wrote."""

import pickle
import pickletools

import jax
import pytest
from oracle import assert_close, assert_same
from safetensors.flax import load_file
from saved_models import OPTIMIZER, SAVED_DIRECTORY, Everything, Functions, X, train_two_steps

import funcnn

VERSIONS = ["version1", "version2", "version3"]


def load_arrays(version, file_stem):
    return load_file(SAVED_DIRECTORY / version / f"{file_stem}.safetensors")


def load_pickle(version, file_stem):
    path = SAVED_DIRECTORY / version / f"{file_stem}.pickle"
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("layout, file_stem", [(None, "state"), ("torch", "torch")])
def test_legacy_state_dict_loads_every_key(version, layout, file_stem):
    model = Everything()
    saved_state = load_arrays(version, file_stem)
    buffer_keys = model.state_dict().keys() - dict(model.named_parameters()).keys()
    missing_keys, unexpected_keys = model.load_state_dict(saved_state, layout=layout)
    # Version 1 saved no buffers.
    assert set(missing_keys) == (buffer_keys if version == "version1" else set())
    assert unexpected_keys == []
    loaded_state = model.state_dict(layout=layout)
    assert loaded_state.keys() == saved_state.keys() | missing_keys
    for key in saved_state:
        assert_close(loaded_state[key], saved_state[key], 1e-7)


@pytest.mark.parametrize("version", ["version2", "version3"])
def test_legacy_state_dict_with_buffers_reproduces_the_output(version):
    model = Everything()
    model.load_state_dict(load_arrays(version, "state"))
    assert_close(model(X), load_arrays(version, "output")["output"], 1e-2)


@pytest.mark.parametrize("version", VERSIONS)
def test_legacy_pickle_restores_parameters_and_structure(version):
    model, _ = load_pickle(version, "training")
    saved_state = load_arrays(version, "state")
    expected_parameters = {name: saved_state[name] for name, _ in Everything().named_parameters()}
    assert_same(dict(model.named_parameters()), expected_parameters)
    assert_close(model(X), load_arrays(version, "output")["output"], 1e-2)
    assert model.encoder[0] is model.encoder[4]
    assert model.options.layer is model.scale.options.layer
    assert jax.tree.structure(model.encoder) == jax.tree.structure(Everything().encoder)


@pytest.mark.parametrize("version", VERSIONS)
def test_training_resumes_from_a_legacy_pickle(version):
    model, optimizer_state = load_pickle(version, "training")
    model, optimizer_state = train_two_steps(model, optimizer_state)
    assert optimizer_state[0].count == 4
    assert_close(model(X), load_arrays(version, "output")["later"], 1e-2)


def test_pickle_references_only_public_modules():
    opcodes = pickletools.genops(pickle.dumps(Everything()))
    strings = {argument for _, argument, _ in opcodes if isinstance(argument, str)}
    assert {string for string in strings if "funcnn" in string} == {"funcnn.nn"}
    assert "jax.nn:relu" in strings


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_pickle_preserves_shared_references(protocol):
    model = Everything()
    optimizer_state = OPTIMIZER.init(model)
    data = pickle.dumps((model, optimizer_state), protocol)
    model_copy, optimizer_state_copy = pickle.loads(data)
    assert model_copy.options is model_copy.scale.options
    assert model_copy.config is model_copy.scale.config
    assert_same(model_copy, model)
    assert_same(optimizer_state_copy, OPTIMIZER.init(model))


def test_legacy_pickle_of_funcnn_functions_loads():
    model, expected_output = load_pickle("version3", "functions")
    assert model.contract == funcnn.einsum
    assert model.make_scores == funcnn.dot_scores
    assert_close(model(X), expected_output)


def test_pickle_references_funcnn_functions_by_public_path():
    assert b"funcnn._" not in pickle.dumps(Functions())
