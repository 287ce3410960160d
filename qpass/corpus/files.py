"""A file's items, each with its place for error messages."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qpass.corpus.conversations import are_turns
from qpass.corpus.records import Fields
from qpass.corpus.tables import table_rows

Placed = tuple[str, Any]


def items_in(path: Path, fields: Fields, columns: Sequence[str] | None) -> Iterator[Placed]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Pass its files, such as sorted(Path(folder).glob('*.txt'))")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {str(path)[:200]!r}. Texts go in a list")
    match path.suffix.casefold():
        case ".parquet":
            items = _parquet_rows(path)
        case ".jsonl" | ".ndjson" | ".json":
            items = _json_items(_text_of(path))
        case ".csv" | ".tsv":
            items = table_rows(_text_of(path), fields, columns)
        case _:
            items = iter([("line 1", _text_of(path))])
    try:
        for place, item in items:
            yield f"{path.name}, {place}", item
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _text_of(path: Path) -> str:
    remedy = "Save it as UTF-8, unpacked"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 text: {error.reason} at byte {error.start}. {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{path.name} is not UTF-8 text: it has zero bytes, as UTF-16 and binary files do. {remedy}")
    return text


def _json_items(text: str) -> Iterator[Placed]:
    values = list(_json_values(text))
    if len(values) == 1 and (listed := _listed(values[0][1])) is not None:
        values = [(f"item {number}", item) for number, item in enumerate(listed, 1)]
    for place, item in values:
        if not (isinstance(item, str | dict) or are_turns(item)):
            raise ValueError(f"{place} is not a text, a record or a conversation: {json.dumps(item)[:60]}")
        yield place, item


def _json_values(text: str) -> Iterator[Placed]:
    """One value or many, on a line each or not: people give either form either suffix."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (following := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}") from None
        yield f"line {line}", value


def _listed(value: Any) -> list[Any] | None:
    """The items of an array, also of one in a wrapper such as {"data": [...]}."""
    if isinstance(value, dict) and not Fields().has_content(value):
        arrays = [each for each in value.values() if isinstance(each, list)]
        value = arrays[0] if len(arrays) == 1 and all(isinstance(item, dict) for item in arrays[0]) else None
    return value if isinstance(value, list) and not are_turns(value) else None


def _parquet_rows(path: Path) -> Iterator[Placed]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError(f"Reading {path.name} needs pyarrow: pip install pyarrow") from None
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
