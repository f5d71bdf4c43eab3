"""The examples' readers parse valid files, and report the location of each error."""

import functools
import hashlib
import http.server
import threading

import pytest
from readers import dictionary, files, treebank, triples
from samples import DICTIONARY_TEXT, TREEBANK_TEXT, TRIPLES_TEXT, write_files

TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n\n", "\n \n\n") + "\n\t\t\n",
    "no final newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_triples_ignore_whitespace_and_bom(variant, tmp_path):
    text = "ann\tknows\tbo b\nbo b\tlikes\tann\n"
    write_files(tmp_path, ["triples"], TEXT_VARIANTS[variant](text))
    assert triples.read_table(tmp_path / "triples").triples == [
        ("ann", "knows", "bo b"),
        ("bo b", "likes", "ann"),
    ]


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_dictionary_ignores_whitespace_and_bom(variant, tmp_path):
    write_files(tmp_path, ["words"], TEXT_VARIANTS[variant](DICTIONARY_TEXT))
    assert dictionary.read_dictionary(tmp_path / "words") == {
        "AB": [("AE", "B"), ("EY", "B", "IY")],
        "#$\\FRAC{$": [("HH", "AE", "SH")],
        "BA": [("B", "AA")],
    }


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_treebank_ignores_whitespace_and_bom(variant, tmp_path):
    write_files(tmp_path, ["trees"], TEXT_VARIANTS[variant](TREEBANK_TEXT))
    assert treebank.read_sentences(tmp_path / "trees") == [
        (["vamos", "nos", "$\\frac{$"], [0, 1, 1], ["root", "obj", "obl"]),
        (["vamos"], [0], ["root"]),
    ]


def test_tab_delimited_word_may_contain_punctuation(tmp_path):
    write_files(tmp_path, ["words"], "ja\tj a\nhej,\th ɛ j\nnå;\tn o\n")
    words = dictionary.read_dictionary(tmp_path / "words")
    assert words == {"JA": [("j", "a")], "HEJ,": [("h", "ɛ", "j")], "NÅ;": [("n", "o")]}


def test_header_and_csv_quotes_are_removed(tmp_path):
    write_files(tmp_path, ["triples"], 'Head\tRelation\tTail\n"a ""b"""\t"c"\t"d"_e\n')
    assert triples.read_table(tmp_path / "triples").triples == [('a "b"', "c", '"d"_e')]


@pytest.mark.parametrize(
    "read_file, content, message",
    [
        (triples.read_table, None, "cannot read .*bad"),
        (triples.read_table, b"", "bad has no triples"),
        (triples.read_table, b"a\tb\tc\na,b,c\n", "bad, line 2"),
        (triples.read_table, "é\tb\tc".encode("latin-1"), "bad is not UTF-8"),
        (dictionary.read_dictionary, b";;; nothing", "bad has no words"),
        (dictionary.read_dictionary, b"AB  AE B\nBA\n", "bad, line 2"),
        (dictionary.read_dictionary, b"AB,AE B\n", "bad, line 1"),
        (dictionary.read_dictionary, b"word\tphonemes\nAB\tAE B\n", "starts with a header"),
        (treebank.read_sentences, b"# nothing\n", "bad has no sentences"),
        (treebank.read_sentences, b"plain text\n", "bad.*CoNLL-U"),
        (
            treebank.read_sentences,
            TREEBANK_TEXT.replace("\t1\tobj", "\t9\tobj").encode(),
            "sentence 1: word 2",
        ),
        (treebank.read_sentences, TREEBANK_TEXT.replace("\n\n", "\n").encode(), "expected word 4"),
        (functools.partial(treebank.load_split, split="train"), None, "no file named like .*train"),
    ],
)
def test_invalid_file_error_reports_location(read_file, content, message, tmp_path):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_file(tmp_path / "bad")


def test_download_verifies_hash_and_reports_failures(tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_files(tmp_path, ["train.txt"], TRIPLES_TEXT)
    correct_hash = hashlib.sha256(TRIPLES_TEXT.encode()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            for name, sha256 in (("train.txt", "0" * 64), ("absent.txt", correct_hash)):
                with pytest.raises(SystemExit, match=f"(?s)could not download {name}.*--data"):
                    files.download_files("graph", url, {name: sha256})
            directory = files.download_files("graph", url, {"train.txt": correct_hash})
        finally:
            server.shutdown()
    assert (directory / "train.txt").read_text() == TRIPLES_TEXT


@pytest.mark.parametrize(
    "text",
    [
        "subject\trelation\tobject\na\tlikes\tb",
        "# facts\n#head\trelation\ttail\na\tlikes\tb",
        "head\ttail\trelation\na\tb\tlikes",
        "Tail ID\thead_entity\tRelation\nb\ta\tlikes",
    ],
)
def test_header_sets_column_order(text, tmp_path):
    write_files(tmp_path, ["triples"], text)
    assert triples.read_table(tmp_path / "triples").triples == [("a", "likes", "b")]


@pytest.mark.parametrize(
    "header, message",
    [("Kopf\tEnde\tArt", "is probably a header"), ("head\ttail\trelation", "has no header")],
)
def test_ambiguous_header_raises(header, message, tmp_path):
    text = "".join(f"e{index}\tnext\te{index + 1}\n" for index in range(12))
    write_files(tmp_path, triples.FILE_NAMES, text)
    write_files(tmp_path, ["train.txt"], f"{header}\n{text}")
    with pytest.raises(SystemExit, match=message):
        triples.load_graph(tmp_path)


def test_split_is_last_split_name_in_file_name(tmp_path):
    write_files(tmp_path, ["my-test-corpus-train.conllu"], TREEBANK_TEXT * 2)
    write_files(tmp_path, ["my-test-corpus-test.conllu"], TREEBANK_TEXT)
    assert len(treebank.load_split(tmp_path, "train")) == 4
    assert len(treebank.load_split(tmp_path, "test")) == 2
