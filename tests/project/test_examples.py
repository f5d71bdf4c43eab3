"""Each example runs for a few steps on a tiny input."""

import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from g2p import transformer
from readers import triples
from samples import DICTIONARY_TEXT, TREEBANK_TEXT, TRIPLES_TEXT, write_files

from examples import attention, classifier, parser, relations, similarity


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that calls an example's `main` in `tmp_path`, and returns its stdout."""

    def call_main(example, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    return call_main


def parse_metric(name, output):
    """Return the value in the line `name: value` of `output`."""
    match = re.search(rf"^{name}: ([\d.]+)$", output, re.MULTILINE)
    return float(match[1])


def test_similarity(run_example):
    output = run_example(similarity, "--steps", 100)
    baseline_recall = parse_metric("dot-product baseline", output)
    assert parse_metric("test recall@10", output) > 5 * baseline_recall
    assert Path("similarity.png").stat().st_size


def test_classifier(run_example):
    output = run_example(classifier, "--steps", 100)
    accuracy = parse_metric("test accuracy", output)
    assert accuracy > 0.7
    assert parse_metric("loaded from classifier.safetensors", output) == accuracy


def test_relations(run_example, tmp_path):
    write_files(tmp_path, triples.FILE_NAMES, TRIPLES_TEXT)
    output = run_example(relations, "--data", tmp_path, "--features", 16)
    assert parse_metric("test MRR", output) > 0.8
    assert "published" not in output
    assert Path("relations.png").stat().st_size


def test_ranks_are_filtered_and_ties_count_half():
    id_triples = np.array([[0, 0, 1], [0, 0, 2]])
    graph = triples.Graph(
        entities=list("abcd"),
        relations=["r"],
        train=id_triples[1:],
        valid=id_triples[1:],
        test=id_triples[:1],
    )
    entities = np.array([[1.0], [2], [3], [2]])
    params = {"entities": entities, "relations": {"weight": np.ones((2, 1, 1, 1))}}
    # As a tail, b ties with d, and c is filtered as a true tail. As a head, a ranks last.
    queries = relations.make_ranking_queries(graph, graph.test)
    assert relations.compute_filtered_ranks(params, queries).tolist() == [1.5, 4]


@pytest.mark.slow
def test_attention(run_example, tmp_path, monkeypatch):
    for name in ("ENCODER_BLOCK_COUNT", "DECODER_BLOCK_COUNT"):
        monkeypatch.setattr(transformer, name, 1)
    write_files(tmp_path, ["train.txt", "test.txt"], DICTIONARY_TEXT.replace("FRAC", "F"))
    output = run_example(attention, "--data", tmp_path, "--steps", 60, "#$\\f{$", "ba")
    assert parse_metric("test word accuracy", output) == 1
    assert "BA  B AA" in output
    assert "published" not in output
    assert Path("attention.png").stat().st_size
    with pytest.raises(SystemExit, match="cannot pronounce 'É'"):
        run_example(attention, "--data", tmp_path, "é")


@pytest.mark.slow
def test_parser(run_example, tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "BLOCK_COUNT", 1)
    write_files(tmp_path, ["es-ud-train.conllu", "es-ud-test.conllu"], TREEBANK_TEXT * 2)
    output = run_example(parser, "--data", tmp_path, "--steps", 40)
    assert parse_metric("test UAS", output) == 100
    assert parse_metric("test LAS", output) == 100
    assert Path("parser.png").stat().st_size


def test_decoded_tree_has_one_root_and_no_cycle():
    two_roots = np.log([[1, 1, 1], [0.9, 1e-9, 0.1], [0.8, 0.2, 1e-9]])
    assert parser.decode_tree(two_roots) == [0, 1]
    cycle = np.log([[1, 1, 1], [0.1, 1e-9, 0.9], [0.2, 0.8, 1e-9]])
    assert parser.decode_tree(cycle) == [2, 0]


def collect_data_parallel_losses(*option_lists):
    """Start one process for each list of options, concurrently, and return each one's losses."""
    script = Path(similarity.__file__).with_name("data_parallel.py")
    with contextlib.ExitStack() as stack:
        processes = []
        for options in option_lists:
            command = [sys.executable, script, "--steps", "5", *options]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)  # terminates every process if one fails
            processes.append(process)
        outputs = [process.communicate(timeout=90)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
    return [parse_losses(output) for output in outputs]


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"loss: (\S+)", output)]


@pytest.mark.slow
def test_two_processes_match_single_process_losses():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = ["--cpu-devices", "2", "--processes", "2", "--coordinator", address]
    (expected,) = collect_data_parallel_losses(["--cpu-devices", "1"])
    assert expected[4] < expected[0]
    actual = collect_data_parallel_losses(
        [*options, "--process-id", "0"],
        [*options, "--process-id", "1"],
    )
    np.testing.assert_allclose(actual, [expected, expected], rtol=1e-5)
