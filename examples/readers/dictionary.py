"""Reading a pronouncing dictionary, in which each line is a word and then its phonemes."""

import re
from pathlib import Path
from typing import NamedTuple

from readers.files import (
    DataError,
    compute_sha256,
    download_files,
    read_numbered_lines,
    split_fields,
)

# The CMU Pronouncing Dictionary 0.7b without stress marks, by Carnegie Mellon University, under
# the BSD license, as Microsoft's CNTK splits it.
BASE_URL = (
    "https://raw.githubusercontent.com/microsoft/CNTK/0ba41da07b9cef9e25c80777f48dbf0c041bbeee/"
    "Examples/SequenceToSequence/CMUDict/Data/"
)
FILE_NAMES = {
    "train": "cmudict-0.7b.train-dev-20-21",
    "valid": "cmudict-0.7b.train-dev-1-21",
    "test": "cmudict-0.7b.test",
}
HASHES = {
    FILE_NAMES["train"]: "61faa823e4a4bc64401522eb68db9543d33ee6f10dcacf5be65b1ef5fe08b6f3",
    FILE_NAMES["valid"]: "c8bbfb8d57d8e0c1d2ce6fbc8891325fc4570ac2b9ae068088bc59e804a9c295",
    FILE_NAMES["test"]: "ece787fd3d88c7b130d43e7c2307ac11e6dfb4c052d661c37808ec7ed1df8574",
}
PUBLISHED_RESULTS = (
    "Phonetisaurus 0.756, a three-layer Transformer 0.794 (github.com/cmusphinx/g2p-seq2seq), "
    "on a split that may differ"
)

COMMENT_LINE = re.compile(r";;;|#+(\s|$)")  # a word may start with one ; or #
TRAILING_COMMENT = re.compile(r"\s(#|;;;).*")
VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d+\)$")
MAX_PHONEME_LENGTH = 4  # a longer token that occurs only in the first entry indicates a header

type Phonemes = tuple[str, ...]
type Dictionary = dict[str, list[Phonemes]]


class Entry(NamedTuple):
    """A word with one of its pronunciations."""

    word: str
    phonemes: Phonemes


def find_split(data_directory: Path | None, split: str) -> Path:
    """Return the path of "train", "valid" or "test": CMUdict's file, or else `{split}.txt`.

    If `data_directory` is `None`, CMUdict is downloaded.
    """
    data_directory = data_directory or download_files("cmudict", BASE_URL, HASHES)
    cmudict_path = data_directory / FILE_NAMES[split]
    return cmudict_path if cmudict_path.exists() else data_directory / f"{split}.txt"


def is_cmudict(path: Path) -> bool:
    """Return whether the file is a split of CMUdict, to which `PUBLISHED_RESULTS` applies."""
    return compute_sha256(path) in HASHES.values()


def read_dictionary(path: Path) -> Dictionary:
    """Return the distinct pronunciations of each uppercased word. `WORD(1)` is read as `WORD`."""
    entries = [
        _parse_entry(line, f"{path}, line {line_number}")
        for line_number, line in read_numbered_lines(path)
        if not COMMENT_LINE.match(line)
    ]
    if not entries:
        raise DataError(f"{path} has no words; each line should be a word and its phonemes")
    if _starts_with_header(entries):
        raise DataError(f"{path} starts with a header or a title; delete it, or prefix it with ;;;")
    dictionary: Dictionary = {}
    for entry in dict.fromkeys(entries):
        dictionary.setdefault(entry.word, []).append(entry.phonemes)
    return dictionary


def list_entries(dictionary: Dictionary) -> list[Entry]:
    """Return one entry for each pronunciation of each word."""
    entries = []
    for word, pronunciations in dictionary.items():
        entries += [Entry(word, phonemes) for phonemes in pronunciations]
    return entries


def _starts_with_header(entries: list[Entry]) -> bool:
    unique_tokens = set(entries[0].phonemes)
    for entry in entries[1:]:
        unique_tokens.difference_update(entry.phonemes)
    return any(len(token) > MAX_PHONEME_LENGTH for token in unique_tokens)


def _parse_entry(line: str, location: str) -> Entry:
    line = TRAILING_COMMENT.sub("", line)
    has_tab = "\t" in line
    word, *phoneme_fields = split_fields(line, "\t" if has_tab else " ")
    phonemes = tuple(" ".join(phoneme_fields).split())
    checked_text = "".join(phonemes)
    if not has_tab:
        # Unless a tab delimits the word, a comma or semicolon in it is probably a separator.
        checked_text += word[1:]
    if not phonemes or re.search("[,;]", checked_text):
        raise DataError(
            f"{location}: expected a word and its phonemes, separated by spaces, got {line!r}"
        )
    return Entry(VARIANT_SUFFIX.sub("", word).upper(), phonemes)
