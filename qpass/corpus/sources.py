"""From whatever a corpus is made of to its records."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from torch import Tensor

from qpass.corpus.conversations import are_turns
from qpass.corpus.files import Placed, items_in
from qpass.corpus.records import Batch, Fields, Record, record_of, rows_in


def names_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value))


def paths_in(source: Any) -> list[Path]:
    """The files, if that is what the source is. A list of their names is never meant as text."""
    if isinstance(source, str | os.PathLike):
        return [Path(source).expanduser()]
    is_files = isinstance(source, list | tuple) and all(map(names_file, source))
    return [Path(each).expanduser() for each in source] if is_files else []


def read(source: Any, fields: Fields, columns: Sequence[str] | None) -> list[Record]:
    """Blank records are left out."""
    if paths := paths_in(source):
        parts = [items_in(path, fields, columns) for path in paths]
    else:
        parts = [_items_of(source, fields, columns)]
    return [record for part in parts for record in _records(part, fields)]


def _items_of(source: Any, fields: Fields, columns: Sequence[str] | None) -> Iterator[Placed]:
    if isinstance(source, Tensor | Mapping) or are_turns(source):
        source = [source]
    elif hasattr(source, "iterrows"):  # A data frame iterates over its columns' names.
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise TypeError(f"Data is a path, or an iterable of texts, records or batches, not a {type(source).__name__}")
    for index, item in enumerate(source):
        if isinstance(item, os.PathLike):
            yield from items_in(Path(item), fields, columns)
        else:
            yield from ((f"Item {index}", row) for row in rows_in(item, fields))


def _records(items: Iterator[Placed], fields: Fields) -> list[Record]:
    records = []
    first: dict[type, tuple[str, Any]] = {}  # The place of each type of label, and the label there.
    for place, item in items:
        try:
            record = record_of(item, fields)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if isinstance(record.content, str) and not record.content.strip():
            continue
        if fields.slice_by and record.slice is None:
            raise ValueError(f"{place}: slice_by={fields.slice_by!r} needs records with columns")
        if not isinstance(record.content, Batch):
            first.setdefault(type(record.label), (place, record.label))
        records.append(record)
    if NoneType in first and (len(first) > 1 or fields.label):
        raise ValueError(f"{first[NoneType][0]}: the record has no label. Give every record one, or none")
    if len(first) > 1:
        place, name = first[str]
        raise ValueError(f"{place}: the label {name!r} is not a number, as others are")
    return records
