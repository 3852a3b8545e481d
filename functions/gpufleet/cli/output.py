"""Rows as a table, JSON or CSV. A cloud's text stays text in each."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from itertools import chain, islice, repeat
from typing import Any, TypeVar

T = TypeVar("T")
ValuesByColumn = Mapping[str, Any]

# Control characters, and those that reorder text, could redraw a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_SHARES = ("availability", "coverage")
_WIDEST_PADDED = 80
_PAGE_ROWS = 1000


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    """Everything that is not data goes to stderr."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


@contextmanager
def showing_debug_lines() -> Iterator[None]:
    """Only gpufleet's own logger is turned on, since a library's debug lines hold bodies and tokens."""
    # Imported here so that `--help` stays quick.
    import logging

    from gpufleet.support.logs import logger

    class Say(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            say(f"{time.removesuffix('+00:00')}Z {record.getMessage()}")

    handler, level = Say(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def as_json(value: Any, indent: int | None = None) -> str:
    from pydantic_core import to_json

    return to_json(
        value, indent=indent, by_alias=False, ensure_ascii=True, inf_nan_mode="null", fallback=str
    ).decode()


def peek(items: Iterable[T]) -> tuple[T | None, Iterable[T]]:
    """The first item if there is one, and all of them. What fails at once thus fails before any output."""
    if isinstance(items, Sequence):
        return items[0] if items else None, items
    rest = iter(items)
    first = next(rest, None)
    return first, () if first is None else chain([first], rest)


def print_rows(
    rows: Iterable[ValuesByColumn], format: Format, columns: Sequence[str] = (), brief: Sequence[str] = ()
) -> None:
    """`columns` heads a CSV file even when there are no rows; `brief` picks a table's columns."""
    first, rows = peek(rows)
    columns = columns if first is None else list(first)
    if format is Format.json:
        starts = chain(["[\n"], repeat(",\n"))
        sys.stdout.writelines(start + as_json(row) for start, row in zip(starts, rows, strict=False))
        print("[]" if first is None else "\n]")
    elif format is Format.csv:
        print_csv(rows, columns)
    elif first is None:
        say("Nothing to show.")
    else:
        print_table(rows, brief or columns)


def print_csv(rows: Iterable[ValuesByColumn], columns: Sequence[str], header: bool = True) -> None:
    writer = csv.writer(sys.stdout)
    if header and columns:
        writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row[column]) for column in columns] for row in rows)


def print_table(rows: Iterable[ValuesByColumn], columns: Sequence[str], header: bool = True) -> None:
    """A list is one page. A stream is printed page by page, and a later page may widen a column."""
    # Padded by hand: a table library takes seconds over ten thousand rows.
    page_size = len(rows) if isinstance(rows, Sequence) else _PAGE_ROWS
    shown = ([row[column] for column in columns] for row in rows)
    widths, numeric = dict.fromkeys(columns, 0), set()
    while page := list(islice(shown, page_size)):
        padded = []
        for column, values in zip(columns, zip(*page, strict=True), strict=True):
            cells = [printable(column.replace("_", " ").upper())] * header
            cells += [_table_cell(column, value) for value in values]
            width = widths[column] = min(max(widths[column], *map(len, cells)), _WIDEST_PADDED)
            if any(type(value) in (int, float) for value in values):
                numeric.add(column)
            padded.append([cell.rjust(width) if column in numeric else cell.ljust(width) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        if header and sys.stdout.isatty():
            lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
        print("\n".join(lines))
        header = False


def _table_cell(column: str, value: Any) -> str:
    match value:
        case None | "" | [] | ():
            return "-"
        case str():
            return printable(value)
        case bool():
            return "yes" if value else "no"
        case float() if column in _SHARES:
            return f"{value:.1%}"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}".rstrip("0").rstrip(".")
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S} UTC"
        case list() | tuple() if all(isinstance(item, str) for item in value):
            return printable(", ".join(value))
    return as_json(value).strip('"')


def _csv_cell(value: Any) -> Any:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case int():
            return value
        case str() if value.isprintable() and not _FORMULA.match(value):
            return value
        case str():
            text = _UNPRINTABLE.sub(
                lambda match: match[0] if match[0] == "\n" else printable(match[0]), value
            )
            return f"'{text}" if _FORMULA.match(value) else text
    return as_json(value).strip('"')
