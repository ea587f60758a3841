"""Reading and writing the CSV files of a run."""

import csv
import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MaddpgError
from .files import wrap_os_errors, wrap_parse_errors, write_bytes

Table = dict[str, np.ndarray]  # columns by name


def encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    cells = ([cell if isinstance(cell, str) else f"{cell:.12g}" for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()


def to_rows(table: Table) -> list[list[float]]:
    return np.column_stack(list(table.values())).tolist()


def write_csv(path: Path, table: Table) -> None:
    write_bytes(path, encode_csv([table, *to_rows(table)]))


def read_csv(path: Path) -> Table:
    with wrap_parse_errors(path):
        columns, *rows = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))
        values = np.array([row for row in rows if row], float).reshape(-1, len(columns))
        if "steps" not in columns:
            raise KeyError("steps")
        return dict(zip(columns, values.T, strict=True))


class CsvLogger:
    """Append the new rows of a growing table to a file. `get_table(i)` returns the rows from i."""

    def __init__(self, path: Path, get_table: Callable[[int], Table]) -> None:
        self.path = path
        self.get_table = get_table
        self.row_count: int | None = None  # None until the first flush has rewritten the file.

    def flush(self) -> bool:
        """Return False if the file is locked, as a spreadsheet does on Windows; retry later."""
        table = self.get_table(self.row_count or 0)
        rows = to_rows(table)
        try:
            if self.row_count is None:
                write_csv(self.path, table)
            elif rows:
                with wrap_os_errors("write", self.path), self.path.open("ab") as file:
                    file.write(encode_csv(rows))
        except MaddpgError as error:
            if isinstance(error.__cause__, PermissionError):
                return False
            raise
        self.row_count = (self.row_count or 0) + len(rows)
        return True

    def finish(self) -> Path | None:
        """Flush. If the file is still locked, write a complete copy and return its path."""
        if self.flush():
            return None
        copy_path = self.path.with_stem(f"{self.path.stem}-complete")
        write_csv(copy_path, self.get_table(0))
        return copy_path
