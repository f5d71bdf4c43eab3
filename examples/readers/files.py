"""Downloading and reading the examples' data files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import pooch


class DataError(SystemExit):
    """Missing or invalid data. The program exits with the message, without a traceback."""


def download_files(dataset_name: str, base_url: str, hashes: Mapping[str, str]) -> Path:
    """Download files to the user's cache, and return their directory.

    `hashes` maps each file name under `base_url` to its expected SHA-256.
    """
    directory = Path(pooch.os_cache("funcnn")) / dataset_name
    for file_name, sha256 in hashes.items():
        try:
            pooch.retrieve(
                base_url + file_name,
                known_hash=f"sha256:{sha256}",
                fname=file_name,
                path=directory,
                progressbar=True,
            )
        except (OSError, ValueError) as error:
            raise DataError(
                f"could not download {file_name} from {base_url}: {error}\n"
                f"Put {', '.join(hashes)} in a directory, and pass --data DIRECTORY."
            ) from None
    return directory


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_text(path: Path) -> str:
    """Read a UTF-8 file with any line endings, and with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 ({error}); convert it to UTF-8") from None
    except OSError as error:
        raise DataError(
            f"cannot read {path}: {error.strerror}; check the directory passed to --data, "
            "or omit that option to download the default data"
        ) from None


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return `(line_number, stripped_line)` for each nonblank line. The first line is 1."""
    lines = [line.strip() for line in read_text(path).split("\n")]
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def split_fields(line: str, separator: str) -> list[str]:
    """Split `line` at `separator`, and strip and unquote each field."""
    return [_unquote_field(field.strip()) for field in line.split(separator)]


def _unquote_field(field: str) -> str:
    """Remove CSV quoting. Other quotes, as in `"Weird_Al"_Yankovic`, are preserved."""
    is_quoted = len(field) > 1 and field.startswith('"') and field.endswith('"')
    return field[1:-1].replace('""', '"') if is_quoted else field
