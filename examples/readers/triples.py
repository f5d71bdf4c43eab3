"""Reading a knowledge graph from train.txt, valid.txt and test.txt."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from readers.files import (
    DataError,
    compute_sha256,
    download_files,
    read_numbered_lines,
    split_fields,
)

FILE_NAMES = ("train.txt", "valid.txt", "test.txt")


class Dataset(NamedTuple):
    """A downloadable knowledge graph."""

    base_url: str
    hashes: tuple[str, ...]  # SHA-256, in the order of FILE_NAMES
    published_results: str  # filtered test MRR


DATASETS = {
    # From Wikidata, by Tara Safavi and Danai Koutra, under the MIT license.
    "codex-s": Dataset(
        "https://raw.githubusercontent.com/tsafavi/codex/"
        "3132e426c2a6b643b70bad679905a3a6270be440/data/triples/codex-s/",
        (
            "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
            "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
            "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
        ),
        "RESCAL 0.404, TuckER 0.444, ComplEx 0.465 (github.com/tsafavi/codex); ComplEx with "
        "relation prediction 0.473 (github.com/facebookresearch/ssl-relation-prediction)",
    ),
    # Kin terms among 104 Alyawarra people, collected by Denham, in the splits that PyKEEN uses.
    "kinships": Dataset(
        "https://raw.githubusercontent.com/ZhenfengLei/KGDatasets/"
        "3f8c12defd62c94cc512a693228906b019ff73b9/Kinship/",
        (
            "738612111a6acf0e39662bde24c7e72a4d1edf20931beea077da367dda689731",
            "c56f8630a583178b1e569f11a64aa535ae1ce0b0912d8b1e24716be2b37f04da",
            "05e5733265761d55be9c05bfaff5a8d0808df46f9c1e9d66cc3f2fe114e43d88",
        ),
        "RESCAL 0.847, ComplEx 0.882 (github.com/ZhuYuqicheng/CP4KGE); "
        "TuckER 0.867 (github.com/pykeen/benchmarking)",
    ),
}

# The accepted header names of the head, relation and tail columns.
COLUMN_NAMES = (
    {"head", "subject", "source", "from", "h", "s"},
    {"relation", "predicate", "property", "relationship", "rel", "r", "p"},
    {"tail", "object", "target", "to", "t", "o"},
)

DEFAULT_COLUMN_ORDER = [0, 1, 2]
MIN_TRIPLES_FOR_HEADER_CHECK = 10


class Triple(NamedTuple):
    """The names in one line of a file."""

    head: str
    relation: str
    tail: str


class Graph(NamedTuple):
    """Names indexed by ID, and each split as an array of (head, relation, tail) ID rows."""

    entities: list[str]
    relations: list[str]
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    published_results: str | None = None


class Table(NamedTuple):
    """The contents of one file."""

    triples: list[Triple]
    column_order: list[int] | None  # the indices of head, relation and tail, if there is a header


def load_graph(data_directory: Path | None, dataset_name: str = "codex-s") -> Graph:
    """Read the graph in `data_directory`. If that is `None`, download `dataset_name`."""
    if data_directory is None:
        dataset = DATASETS[dataset_name]
        hashes = dict(zip(FILE_NAMES, dataset.hashes, strict=True))
        data_directory = download_files(dataset_name, dataset.base_url, hashes)
    paths = [data_directory / file_name for file_name in FILE_NAMES]
    tables = {path: read_table(path) for path in paths}
    _validate_headers(tables)

    entities = set()
    relations = set()
    for table in tables.values():
        for triple in table.triples:
            entities.update((triple.head, triple.tail))
            relations.add(triple.relation)
    entity_ids = _assign_ids(entities)
    relation_ids = _assign_ids(relations)
    splits = [_encode_table(table, entity_ids, relation_ids) for table in tables.values()]
    return Graph(list(entity_ids), list(relation_ids), *splits, _find_published_results(paths))


def read_table(path: Path) -> Table:
    """Read `head TAB relation TAB tail` lines. A header may specify another column order."""
    triples = []
    column_order = None
    for line_number, line in read_numbered_lines(path):
        fields = split_fields(line, "\t")
        is_comment = line.startswith("#") and len(fields) == 1
        if header_order := _parse_header(fields):
            column_order = header_order
        elif len(fields) == 3 and all(fields):
            names = [fields[index] for index in column_order or DEFAULT_COLUMN_ORDER]
            triples.append(Triple(*names))
        elif not is_comment:
            raise DataError(
                f"{path}, line {line_number}: expected head, relation and tail separated by "
                f"single tabs, got {line!r}"
            )
    if not triples:
        raise DataError(f"{path} has no triples; each line should be head TAB relation TAB tail")
    return Table(triples, column_order)


def _parse_header(fields: list[str]) -> list[int] | None:
    """Return the indices of the head, relation and tail columns, if `fields` is a header."""
    if len(fields) != 3:
        return None
    field_words = [_tokenize_column_name(field) for field in fields]
    column_order = []
    for names in COLUMN_NAMES:
        indices = [index for index, words in enumerate(field_words) if words and words <= names]
        if len(indices) != 1:
            return None
        column_order += indices
    return column_order


def _tokenize_column_name(field: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", field.lower())) - {"id", "entity"}


def _validate_headers(tables: dict[Path, Table]) -> None:
    """Raise `DataError` for an ambiguous column order, or a probable unrecognized header."""
    body_triples = set()
    for table in tables.values():
        body_triples.update(table.triples[1:])
    body_names = set().union(*body_triples)
    can_detect_header = len(body_triples) >= MIN_TRIPLES_FOR_HEADER_CHECK
    is_reordered = any(
        table.column_order not in (None, DEFAULT_COLUMN_ORDER) for table in tables.values()
    )
    for path, table in tables.items():
        if table.column_order:
            continue
        if is_reordered:
            raise DataError(
                f"{path} has no header, but another file's reorders the columns; add one"
            )
        first_triple = tuple(table.triples[0])
        if can_detect_header and body_names.isdisjoint(first_triple):
            raise DataError(
                f"{path} starts with {first_triple}, which is probably a header, since no other "
                "triple has these names; replace it with the line head TAB relation TAB tail, in "
                "the order of your columns, or insert that line above it if it is a triple"
            )


def _assign_ids(names: set[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(sorted(names))}


def _encode_table(
    table: Table,
    entity_ids: dict[str, int],
    relation_ids: dict[str, int],
) -> np.ndarray:
    rows = [
        (entity_ids[head], relation_ids[relation], entity_ids[tail])
        for head, relation, tail in table.triples
    ]
    return np.array(rows)


def _find_published_results(paths: list[Path]) -> str | None:
    """Return the published results of the dataset whose files are identical to `paths`."""
    hashes = tuple(map(compute_sha256, paths))
    for dataset in DATASETS.values():
        if dataset.hashes == hashes:
            return dataset.published_results
    return None
