"""Reading a Universal Dependencies treebank, and encoding sentences as padded arrays."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import conllu
import numpy as np

from readers.files import DataError, download_files, read_text

# UD English-Atis r2.17, annotated by Aslı Kuzgun, Neslihan Cesur and Olcay Taner Yıldız,
# under CC BY-SA 4.0.
BASE_URL = (
    "https://raw.githubusercontent.com/UniversalDependencies/UD_English-Atis/"
    "992bd2b4dd79e95e2948a776936237cd5961c07f/"
)
HASHES = {
    "en_atis-ud-train.conllu": "bf34cac75bf90593720fb7e06fcecb4f3fbaf325e7a2ceefbcca10771f56ac72",
    "en_atis-ud-dev.conllu": "ba9ed59a6cf862c695043b64053194277023270ac46ad7b5182b90baee7cfee0",
    "en_atis-ud-test.conllu": "5d076b73ee57d30170f8e43434e14012f472d3af323b4f04d49a57d44c38b59a",
}

SPECIAL_TOKEN_COUNT = 3
PADDING, UNKNOWN, ROOT = range(SPECIAL_TOKEN_COUNT)
UNKNOWN_LABEL = -1  # never equals a prediction
SUFFIX_LENGTH = 3


class Sentence(NamedTuple):
    """Words with their heads, which are 1-based indices (0 is the root), and their labels."""

    words: list[str]
    heads: list[int]
    labels: list[str]


class Batch(NamedTuple):
    """Integer arrays of shape `(sentence_count, length)`. Position 0 is the root."""

    words: np.ndarray
    suffixes: np.ndarray
    heads: np.ndarray
    labels: np.ndarray


class Vocabulary:
    """IDs for the lowercased words, the suffixes and the labels of the training sentences."""

    def __init__(self, sentences: list[Sentence]) -> None:
        words = []
        labels = set()
        for sentence in sentences:
            words += [word.lower() for word in sentence.words]
            labels.update(sentence.labels)
        self.word_ids = _assign_token_ids(words)
        self.suffix_ids = _assign_token_ids([word[-SUFFIX_LENGTH:] for word in words])
        self.label_ids = {label: index for index, label in enumerate(sorted(labels))}

    def encode_sentences(self, sentences: list[Sentence], length: int) -> Batch:
        """Return the IDs of `sentences`, padded to `length`, which includes the root."""
        batch = Batch(*np.full((4, len(sentences), length), PADDING, np.int32))
        batch.words[:, 0] = ROOT
        batch.suffixes[:, 0] = ROOT
        for row, sentence in enumerate(sentences):
            words = [word.lower() for word in sentence.words]
            suffixes = [word[-SUFFIX_LENGTH:] for word in words]
            span = (row, slice(1, len(words) + 1))
            batch.words[span] = _get_ids(words, self.word_ids, UNKNOWN)
            batch.suffixes[span] = _get_ids(suffixes, self.suffix_ids, UNKNOWN)
            batch.heads[span] = sentence.heads
            batch.labels[span] = _get_ids(sentence.labels, self.label_ids, UNKNOWN_LABEL)
        return batch


def _assign_token_ids(tokens: list[str]) -> dict[str, int]:
    """Return an ID for each token that occurs more than once."""
    repeated_tokens = [token for token, count in Counter(tokens).items() if count > 1]
    return {token: index for index, token in enumerate(repeated_tokens, SPECIAL_TOKEN_COUNT)}


def _get_ids(tokens: list[str], token_ids: dict[str, int], default_id: int) -> list[int]:
    return [token_ids.get(token, default_id) for token in tokens]


def bucket_by_length(sentences: list[Sentence]) -> dict[int, list[Sentence]]:
    """Group sentences by padded length (12, 18, 36, 72, ...), since each is compiled separately."""
    buckets: dict[int, list[Sentence]] = {}
    for sentence in sentences:
        length = 12
        while length <= len(sentence.words):
            length = 18 if length == 12 else length * 2
        buckets.setdefault(length, []).append(sentence)
    return buckets


def load_split(data_directory: Path | None, split: str) -> list[Sentence]:
    """Read "train", "dev" or "test" from `data_directory`. If that is `None`, download Atis."""
    data_directory = data_directory or download_files("en_atis", BASE_URL, HASHES)
    sentences = []
    for path in sorted(data_directory.glob("[!.]*.conllu")):
        if _infer_split(path) == split:
            sentences += read_sentences(path)
    if not sentences:
        raise DataError(
            f"{data_directory} has no file named like *-{split}.conllu; pass --data the directory "
            "of a Universal Dependencies treebank that has this split"
        )
    return sentences


def _infer_split(path: Path) -> str | None:
    """Return the last word of the file's name that is "train", "dev" or "test"."""
    for word in reversed(re.findall("[a-z]+", path.stem.lower())):
        if word in ("train", "dev", "test"):
            return word
    return None


def read_sentences(path: Path) -> list[Sentence]:
    """Read a CoNLL-U file. Multiword tokens and empty nodes are not words, and are skipped."""
    sentences: list[Sentence] = []
    try:
        for tokens in conllu.parse(read_text(path)):
            words = [token for token in tokens if not isinstance(token["id"], tuple)]
            if words:
                sentences.append(_make_sentence(words))
    except (conllu.exceptions.ParseException, ValueError) as error:
        location = str(path)
        if isinstance(error, ValueError):
            location += f", sentence {len(sentences) + 1}"
        raise DataError(f"{location}: {error}; the file must be valid CoNLL-U") from None
    if not sentences:
        raise DataError(f"{path} has no sentences; replace it with a CoNLL-U file")
    return sentences


def _make_sentence(words: list[conllu.Token]) -> Sentence:
    for position, word in enumerate(words, 1):
        _validate_word(word, position, len(words))
    return Sentence(
        words=[word["form"] for word in words],
        heads=[word["head"] for word in words],
        # The official metrics ignore subtypes, as in nmod:tmod.
        labels=[word["deprel"].split(":")[0] for word in words],
    )


def _validate_word(word: conllu.Token, position: int, word_count: int) -> None:
    if word["id"] != position:
        raise ValueError(f"expected word {position}, got {word['id']} (is a blank line misplaced?)")
    head = word.get("head")
    if head not in range(word_count + 1) or head == position:
        raise ValueError(f"word {position} requires another word or 0 as its head, got {head}")
    if word.get("deprel", "_") == "_":
        raise ValueError(f"word {position} has no dependency label")
