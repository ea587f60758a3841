"""File I/O with atomic writes, a format version, and no pickle."""

import json
import math
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import MaddpgError

Arrays = dict[str, Any]

FORMAT_VERSION = 5
MAX_UNPACKED_BYTES = 256 * 2**20  # for a compressed archive
MAX_EMPTY_COLUMNS = 10**6  # for an array with no rows


@contextmanager
def wrap_os_errors(verb: str, path: Path | str) -> Iterator[None]:
    """Convert an OSError to a MaddpgError, which has it as __cause__."""
    try:
        yield
    except OSError as error:
        raise MaddpgError(f"cannot {verb} {path}: {error.strerror or error}") from error


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` on success. On failure, `path` is unchanged."""
    partial = path.with_name(path.name + ".partial")
    with wrap_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # Do not write through an existing symlink.
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT_VERSION} | content, indent=2).encode() + b"\n")


def write_arrays(path: Path, arrays: Arrays) -> None:
    versioned: Arrays = arrays | {"format": FORMAT_VERSION}
    with open_atomic(path) as file:
        np.savez(file, **versioned)


def read_json(path: Path) -> dict[str, Any]:
    def make_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise MaddpgError(f"{path} has {key!r:.80} twice")
        return dict(pairs)

    with wrap_parse_errors(path):
        try:
            content = json.loads(path.read_bytes(), object_pairs_hook=make_unique_dict)
        except json.JSONDecodeError as error:
            has_trailing_comma = error.doc[: error.pos + 1].rstrip("]} \t\r\n").endswith(",")
            hint = "; JSON allows no comma before a closing bracket" if has_trailing_comma else ""
            raise MaddpgError(f"{path} is not valid JSON: {error}{hint}") from None
        return check_format_version(path, {**content})


def read_arrays(path: Path) -> Arrays:
    with wrap_parse_errors(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > (limit := max(MAX_UNPACKED_BYTES, path.stat().st_size)):
            raise MaddpgError(f"{path} would unpack to {size:,} bytes; the limit is {limit:,}")
        with np.load(path, allow_pickle=False) as loaded:
            arrays = dict(loaded)
        for name, array in arrays.items():  # An empty array can declare any shape.
            if math.prod(length or 1 for length in np.shape(array)) > max(size, MAX_EMPTY_COLUMNS):
                raise ValueError(f"{name} declares the shape {array.shape}, but holds no data")
        return check_format_version(path, arrays)


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert the errors from reading or using the content of `path` to a MaddpgError."""
    with wrap_os_errors("read", path):
        if path.exists() and not path.is_file():  # Reading a device or a FIFO may never end.
            raise MaddpgError(f"{path} is not a regular file")
        try:
            yield
        except KeyError as error:
            raise MaddpgError(
                f"{path} is damaged or of the wrong type: it lacks {error}"
            ) from error
        except (
            zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, MemoryError,
            RuntimeError, SyntaxError, IndexError, OverflowError,
        ) as error:  # fmt: skip
            raise MaddpgError(f"{path} is damaged or of the wrong type: {error}") from error


def check_format_version(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` with an integer "format", which is 1 in files from other programs."""
    version = int(content.get("format", 1))
    if version > FORMAT_VERSION:
        raise MaddpgError(
            f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}"
        )
    return content | {"format": version}
