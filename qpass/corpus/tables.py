"""CSV and TSV as spreadsheets and data sets write them: any usual delimiter, a title above the header, or no header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from qpass.corpus.records import Fields, folded, number_in

Row = tuple[int, list[str]]  # The line where it starts, and its cells.

_DELIMITERS = "\t,;|"
_HEADER_LINES = 20
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def table_rows(text: str, fields: Fields, columns: Sequence[str] | None) -> Iterator[tuple[str, dict[str, str]]]:
    if not text.strip():
        return
    names, rows = _with_header(text, fields) if columns is None else (list(columns), _of_width(text, len(columns)))
    named = [folded(name) for name in names if name]
    if len(set(named)) < len(named):
        raise ValueError(f"the header {names} names a column twice")
    if rows and len(rows[-1][1]) > 1 and folded(rows[-1][1][0]).rstrip(":") in ("total", "sum"):
        raise ValueError(f"line {rows[-1][0]} is a spreadsheet's row of totals, not a record. Remove it")
    for line, cells in rows:
        if len(cells) > len(names):
            raise ValueError(f"line {line} has {len(cells)} cells for the columns {names}. Quote text with delimiters")
        if [folded(cell) for cell in cells if cell] != named:  # Joined files repeat their header.
            yield (
                f"line {line}",
                {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name},
            )


def _with_header(text: str, fields: Fields) -> tuple[list[str], list[Row]]:
    lines = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    for skipped, line in enumerate(lines):
        splits = {each: next(csv.reader([line[:4096]], delimiter=each, skipinitialspace=True), []) for each in ",\t;|"}
        delimiter = max(splits, key=lambda each: (fields.has_content(splits[each]), len(splits[each])))
        names = [name.strip() for name in splits[delimiter]]
        if fields.has_content(names) and not any(name.isdigit() for name in names):
            return names, list(_rows(text.split("\n", skipped)[-1], delimiter, skipped))[1:]
    if fields == Fields() and (guessed := _text_and_label(text)):
        return guessed
    first = text.strip().partition("\n")[0]
    wanted = f"the column {fields.text!r}" if fields.text else "a column that is known to hold the text"
    raise ValueError(
        f"no header has {wanted}; the first line is {first[:200]!r}. "
        "Name the column with text=, or all of them with columns= if there is no header"
    )


def _text_and_label(text: str) -> tuple[list[str], list[Row]] | None:
    """Two columns, one of which has a class's number even in the first row, so that it is no header."""
    try:
        rows = _of_width(text, 2)
    except ValueError:
        return None
    for index, names in ((1, ["text", "label"]), (0, ["label", "text"])):
        numbers = [number_in([*cells, ""][index]) for _, cells in rows]
        classes = [number for number in numbers if number is not None and number.is_integer()]
        # Numbers that never repeat are ids. A stray cell among classes is reported later, by its line.
        if classes[:1] == numbers[:1] and len(classes) > len(rows) / 2 and len(set(classes)) < max(len(classes), 3):
            return names, rows
    return None


def _of_width(text: str, width: int) -> list[Row]:
    """The rows under the delimiter that gives the most of them so many cells."""
    readings, errors = [], []
    for delimiter in _DELIMITERS:
        try:
            readings.append(list(_rows(text, delimiter)))
        except ValueError as error:
            errors.append(error)
    best = max(readings, key=lambda rows: sum(len(cells) == width for _, cells in rows), default=[])
    if not any(len(cells) == width for _, cells in best):
        raise errors[0] if errors else ValueError(f"no row has the {width} cells that columns= names")
    return best


def _rows(text: str, delimiter: str, skipped: int = 0) -> Iterator[Row]:
    for line, cells in (
        _plain_tabs(text) if delimiter == "\t" and _is_row_a_line(text) else _quoted(text, delimiter, skipped)
    ):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line + skipped, cells


def _is_row_a_line(text: str) -> bool:
    counts = {line.count("\t") for line in text.split("\n") if line.strip()}
    return len(counts) == 1 and counts != {0}


def _plain_tabs(text: str) -> Iterator[Row]:
    """Most TSV files do not escape quotation marks, and a lone one must not swallow the rows after it."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = [(cell, _QUOTED.fullmatch(cell.strip())) for cell in line.split("\t")]
        yield number, [quoted[1].replace('""', '"') if quoted else cell for cell, quoted in cells]


def _quoted(text: str, delimiter: str, skipped: int) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line + skipped} has a stray or unclosed quotation mark: {error}") from None
