"""Encoding a dictionary's letters and phonemes as padded batches of token IDs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from readers.dictionary import Entry

LENGTH_BUCKET_BOUNDARIES = (6, 8, 11)
PADDING, START, END = range(3)


class Batch(NamedTuple):
    """Padded token IDs of shape `(batch, length)`. The phonemes include `START` and `END`."""

    letters: np.ndarray
    phonemes: np.ndarray


class Vocabulary(NamedTuple):
    """The letters and the phonemes, each indexed by token ID."""

    letters: list[str]
    phonemes: list[str]


def build_vocabulary(entries: list[Entry]) -> Vocabulary:
    """Return the special tokens, followed by the sorted tokens of `entries`."""
    letters = set()
    phonemes = set()
    for entry in entries:
        letters.update(entry.word)
        phonemes.update(entry.phonemes)
    return Vocabulary(
        letters=["<padding>", *sorted(letters)],
        phonemes=["<padding>", "<start>", "<end>", *sorted(phonemes)],
    )


def encode_sequences(sequences: Sequence[Sequence[str]], tokens: list[str]) -> np.ndarray:
    """Return padded indices into `tokens`. An out-of-vocabulary token becomes `PADDING`."""
    token_ids = {token: index for index, token in enumerate(tokens)}
    max_length = max(map(len, sequences))
    array = np.full((len(sequences), max_length), PADDING, np.int32)
    for row, sequence in zip(array, sequences, strict=True):
        row[: len(sequence)] = [token_ids.get(token, PADDING) for token in sequence]
    return array


def encode_length_buckets(entries: list[Entry], vocabulary: Vocabulary) -> list[Batch]:
    """Group `entries` into a few padded lengths, since each length is compiled separately."""
    buckets: dict[int, list[Entry]] = {}
    for entry in entries:
        length = max(len(entry.word), len(entry.phonemes) + 1)
        bucket_index = np.searchsorted(LENGTH_BUCKET_BOUNDARIES, length)
        buckets.setdefault(bucket_index, []).append(entry)
    return [encode_entries(bucket, vocabulary) for bucket in buckets.values()]


def encode_entries(entries: list[Entry], vocabulary: Vocabulary) -> Batch:
    """Return the token IDs of `entries` as one batch."""
    words = [entry.word for entry in entries]
    targets = [("<start>", *entry.phonemes, "<end>") for entry in entries]
    return Batch(
        letters=encode_sequences(words, vocabulary.letters),
        phonemes=encode_sequences(targets, vocabulary.phonemes),
    )


def generate_batches(buckets: list[Batch], max_batch_size: int, seed: int) -> Iterator[Batch]:
    """Yield shuffled batches indefinitely. Each has rows from one bucket only."""
    generator = np.random.default_rng(seed)
    while True:
        batches = []
        for bucket in buckets:
            row_count = len(bucket.letters)
            batch_size = min(max_batch_size, row_count)
            batch_count = row_count // batch_size
            row_indices = generator.permutation(row_count)[: batch_count * batch_size]
            for rows in row_indices.reshape(batch_count, batch_size):
                batches.append(Batch(bucket.letters[rows], bucket.phonemes[rows]))
        for index in generator.permutation(len(batches)):
            yield batches[index]
