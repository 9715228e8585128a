"""Reads CSV and similar text tables that give the class of each image."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from avalanche_sd.data.classes import composed
from avalanche_sd.data.decoding import is_photo
from avalanche_sd.errors import InputError
from avalanche_sd.utils.text import decode_text

_LABEL_COLUMNS = ("label", "class", "wnid")


class Album:
    """An index of image paths by file name, which ignores their folders and letter case."""

    def __init__(self, photos: Iterable[PurePosixPath]) -> None:
        self._by_name = defaultdict(list)
        for path in sorted(photos, key=lambda path: (len(path.parts), path)):
            self._by_name[composed(path.name).lower()].append(path)

    def labelled(self, table: Path, content: bytes) -> dict[PurePosixPath, str]:
        """Map the path of each image that the table lists to its class.

        If several images have the same file name, one in a folder named after the class is
        preferred, and otherwise the least deeply nested.
        """
        classes: dict[PurePosixPath, str] = {}
        for line, name, label in _rows(table, content):
            paths = self._by_name.get(name.name.lower())
            if not paths:
                raise InputError(
                    f"{table} names {name.name!r} at line {line}, but there is no such image. "
                    "Get a complete copy."
                )
            path = next((path for path in paths if label in map(composed, path.parts)), paths[0])
            if classes.setdefault(path, label) != label:
                raise InputError(
                    f"{table} gives {name.name!r} a second class at line {line}. Get a fresh copy."
                )
        if not classes:
            raise InputError(f"{table} names no image. It needs the columns filename and label.")
        return classes


def _rows(table: Path, content: bytes) -> Iterator[tuple[int, PurePosixPath, str]]:
    """Yield the line number, file name and class of each row.

    The class is in the column that the header names, or else in the one after the file name.
    """
    text = composed(decode_text(content))
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t|", key=text.count), skipinitialspace=True
    )
    label_column = file_column = None
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            paths = [PurePosixPath(cell.replace("\\", "/")) for cell in cells]
            column = next((at for at, path in enumerate(paths) if is_photo(path)), None)
            words = [re.sub(r"\W", "", cell.lower()) for cell in cells]
            if column is None:
                if header := [at for at, word in enumerate(words) if word in _LABEL_COLUMNS]:
                    label_column = header[0]
                elif file_column is not None and _cell(cells, file_column, label_column):
                    raise InputError(
                        f"{table} has a class but no image at line {reader.line_num}. Correct that."
                    )
                continue
            file_column = column
            if not (label := _cell(cells, column, label_column)):
                raise InputError(
                    f"{table} has no class at line {reader.line_num}. Fill in its label column."
                )
            yield reader.line_num, paths[column], label
    except csv.Error as error:
        raise InputError(
            f"{table} is damaged at line {reader.line_num} ({error}). Get a fresh copy."
        ) from error


def _cell(cells: list[str], file_column: int, label_column: int | None) -> str:
    column = file_column + 1 if label_column is None else label_column
    return cells[column] if column < len(cells) else ""
