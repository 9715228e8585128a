"""Reads Hugging Face's parquet files, one row group at a time.

Each row is given a virtual path, ``<file>/row <number>/<stored name>``, so that plans and error
messages can treat it like an image file in a folder.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from avalanche_sd.data.decoding import Labelled
from avalanche_sd.data.files import DAMAGE, Files, open_files
from avalanche_sd.errors import InputError, abridge

SHARD = r"(train|val|test)(?:id|idation)?(?:-(\d+)-of-(\d+))?(?:-.*)?\.parquet"
_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("fine_label", "label", "class", "wnid")


def is_shard(path: PurePosixPath) -> bool:
    return bool(re.fullmatch(SHARD, path.name, re.IGNORECASE))


def read_labels(source: Path, paths: Iterable[PurePosixPath]) -> dict[str, Labelled]:
    """Return the class of each row, grouped by split, without reading any images."""
    shards = _one_copy(source, paths)
    labelled = {}
    for shard, file in open_files(source, shards):
        with _opened(file, source / shard) as table:
            image, label = _columns(table, source / shard)
            labels = table.read([label]).column(0).to_pylist()
            rows = _rows(table, shard, image)
        if None in labels:
            raise InputError(f"{source / rows[labels.index(None)]} has no class. Get a fresh copy.")
        labelled[shard] = dict(zip(rows, map(str, labels), strict=True))
    splits: dict[str, dict[PurePosixPath, str]] = defaultdict(dict)
    for shard, split in shards.items():
        splits[split] |= labelled[shard]
    return dict(splits)


def read_images(source: Path, wanted: Collection[PurePosixPath]) -> Files:
    """Yield the virtual path and the encoded image of each wanted row."""
    for shard, file in open_files(source, {row.parents[1] for row in wanted}):
        with _opened(file, source / shard) as table:
            image, _ = _columns(table, source / shard)
            cells = (
                cell
                for group in range(table.num_row_groups)
                for batch in table.iter_batches(100, [group], [image], use_threads=False)
                for cell in batch.column(0).to_pylist()
            )
            for row, cell in zip(_rows(table, shard, image), cells, strict=True):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise InputError(
                        f"{source / row} holds no image. Get a copy that embeds its images."
                    )
                if row in wanted:
                    yield row, content


def _one_copy(source: Path, paths: Iterable[PurePosixPath]) -> dict[PurePosixPath, str]:
    """Choose the folder with the most shards, and map each of its shards to its split.

    A choice is needed because the Hugging Face cache may hold several revisions of a data set.
    """
    folders: dict[PurePosixPath, dict[PurePosixPath, re.Match[str]]] = defaultdict(dict)
    for path in sorted(paths, key=lambda path: (len(path.parts), path)):
        if match := re.fullmatch(SHARD, path.name.lower()):
            folders[path.parent][path] = match
    shards = max(folders.values(), key=len, default={})
    for shard, match in shards.items():
        found = sum(other[1] == match[1] for other in shards.values())
        if match[3] and found != int(match[3]):
            raise InputError(
                f"{source / shard.parent} has {found} parquet files for {match[1]}, but "
                f"{shard.name} is one of {int(match[3])}. Get a complete copy."
            )
    return {shard: match[1] for shard, match in shards.items()}


@contextmanager
def _opened(file: IO[bytes], name: Path) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(
            f"Reading {name} needs pyarrow. Install it: pip install 'avalanche-sd[parquet]'"
        ) from error
    try:
        yield parquet.ParquetFile(file, pre_buffer=False)
    except InputError:
        raise
    except (*DAMAGE, ArrowException, ValueError) as error:
        raise InputError(
            f"{name} is truncated or damaged ({' '.join(str(error).split())}). "
            "Get a fresh copy; in a clone, run git lfs pull."
        ) from error


def _columns(table: Any, name: Path) -> tuple[str, str]:
    found = table.schema_arrow.names
    image, label = (
        next((column for column in usual if column in found), None)
        for usual in (_IMAGE_COLUMNS, _LABEL_COLUMNS)
    )
    if image is None or label is None:
        raise InputError(
            f"{name} has the columns {abridge(found)}. It needs one of "
            f"{', '.join(_IMAGE_COLUMNS)}, and one of {', '.join(_LABEL_COLUMNS)}."
        )
    return image, label


def _rows(table: Any, shard: PurePosixPath, image: str) -> list[PurePosixPath]:
    """Return the virtual path of each row in a shard."""
    stored = [None] * table.metadata.num_rows
    if any(column.path == f"{image}.path" for column in table.schema):
        stored = table.read([f"{image}.path"]).flatten().column(0).to_pylist()
    return [
        shard / f"row {row}" / (PurePosixPath(str(path or "")).name or image)
        for row, path in enumerate(stored)
    ]
