"""Rows as a table, JSON or CSV. A cloud's text stays text in each."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from enum import StrEnum
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TextIO, TypeVar

from gpufleet.errors import UsageError
from gpufleet.support.values import percentage

T = TypeVar("T")
ValuesByColumn = Mapping[str, Any]

# Control characters, and those that reorder text, could redraw a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_SHARES = ("availability", "coverage")
_MONEY = ("cost", "estimated_cost", "priced_cost", "unused_cost", "idle_cost")
_WIDEST_PADDED = 80
_PAGE_ROWS = 1000


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


class Layout(NamedTuple):
    """What `--columns` and `--wide` ask for."""

    columns: Sequence[str] = ()
    wide: bool = False


_AS_USUAL = Layout()
_layout = ContextVar("layout", default=_AS_USUAL)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    """Everything that is not data goes to stderr."""
    print_text(text, sys.stderr)


def some_of(names: Sequence[str]) -> str:
    """For a message that may hold for every region of an organisation."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def print_text(text: str, stream: TextIO | None = None, style: str = "") -> None:
    """Sentences, which a terminal gets wrapped between words. `style` is a word such as `critical`."""
    stream = stream or sys.stdout
    lines = [printable(line) for line in text.split("\n")]
    if stream.isatty():
        from gpufleet.cli.terminal import sentences

        lines = [each for line in lines for each in sentences(line, style)]
    print("\n".join(lines), file=stream)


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


@contextmanager
def laid_out(layout: Layout) -> Iterator[None]:
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def asked_layout() -> Layout:
    return _layout.get()


def asked_columns(columns: Sequence[str]) -> list[str]:
    return [_column(word, columns) for word in asked_layout().columns]


def print_rows(
    rows: Iterable[ValuesByColumn],
    format: Format,
    columns: Sequence[str] = (),
    brief: Sequence[str] = (),
    *,
    spare: Sequence[str] = (),
    nothing: str = "Nothing to show.",
    header: bool = True,
) -> None:
    """Print a command's answer, as `--columns` and `--wide` ask.

    `columns` heads a CSV file even when there are no rows. `brief` picks a table's columns, of which a narrow
    terminal may lose the `spare` ones, the first of them first. `nothing` says what was looked for in vain.
    """
    first, rows = peek(rows)
    columns = columns if first is None else list(first)
    picked = asked_columns(columns) if columns and (first is not None or format is not Format.table) else []
    if format is Format.json:
        rows = ({column: row[column] for column in picked} for row in rows) if picked else rows
        starts = chain(["[\n"], repeat(",\n"))
        sys.stdout.writelines(start + as_json(row) for start, row in zip(starts, rows, strict=False))
        print("[]" if first is None else "\n]")
    elif format is Format.csv:
        print_csv(rows, picked or columns, header)
    elif first is None:
        if nothing:
            say(nothing)
    elif picked or asked_layout().wide:
        print_table(rows, picked or [column for column in columns if column != "details"], header)
    else:
        left_out = print_table(rows, brief or columns, header, spare)
        if left_out and header:
            say(f"Left out to fit: {', '.join(left_out)}. See --wide and --columns.")


def _column(word: str, columns: Sequence[str]) -> str:
    """A column may be typed as a table heads it."""
    for column in columns:
        if column == word or column.lower() == re.sub("[ -]", "_", word.lower()):
            return column
    raise UsageError(f"there is no column {word!r}; choose from {', '.join(columns)}")


def print_csv(rows: Iterable[ValuesByColumn], columns: Sequence[str], header: bool = True) -> None:
    writer = csv.writer(sys.stdout)
    if header and columns:
        writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row[column], column) for column in columns] for row in rows)


def mark_as_unicode(rows: Sequence[ValuesByColumn]) -> None:
    """Excel reads a CSV file as UTF-8 only after a byte order mark. Plain ASCII goes without, for scripts."""
    if not all(str(value).isascii() for row in rows for pair in row.items() for value in pair):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
        sys.stdout.write("\ufeff")


def is_fitting() -> bool:
    """Whether tables are fitted to a terminal. Otherwise they are whole."""
    return sys.stdout.isatty() and not asked_layout().wide


def print_table(
    rows: Iterable[ValuesByColumn], columns: Sequence[str], header: bool = True, spare: Sequence[str] = ()
) -> list[str]:
    """Returns the columns that were left out to fit a terminal.

    A list is one page. A stream is printed page by page, and a later page may widen a column.
    """
    # Padded by hand: a table library takes seconds over ten thousand rows.
    page_size = len(rows) if isinstance(rows, Sequence) else _PAGE_ROWS
    shown = ([row[column] for column in columns] for row in rows)
    widths, numeric, is_first = dict.fromkeys(columns, 0), set(), header
    left_out: list[str] = []
    while page := list(islice(shown, page_size)):
        cells = {}
        for column, values in zip(columns, zip(*page, strict=True), strict=True):
            cells[column] = [printable(column.replace("_", " ").upper())]
            cells[column] += [_table_cell(column, value) for value in values]
            if any(type(value) in (int, float) for value in values):
                numeric.add(column)
        if is_fitting():
            from gpufleet.cli.terminal import fitted

            lines, left_out = fitted(cells, numeric, spare, header)
            print("\n".join(lines))
        else:
            padded = []
            for column, texts in cells.items():
                texts = texts if is_first else texts[1:]
                width = widths[column] = min(max(widths[column], *map(len, texts)), _WIDEST_PADDED)
                padded.append(
                    [text.rjust(width) if column in numeric else text.ljust(width) for text in texts]
                )
            print("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))
        is_first = False
    return left_out


def _table_cell(column: str, value: Any) -> str:
    match value:
        case None | "" | [] | ():
            return "-"
        case str():
            return printable(value)
        case bool():
            return "yes" if value else "no"
        case float() if column in _SHARES:
            return percentage(value)
        case float() if column == "uptime":
            return percentage(value, 3)
        case float() if _is_money(column, value):
            return f"{value:,.2f}"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}".rstrip("0").rstrip(".")
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S} UTC"
        case list() | tuple() if all(isinstance(item, str) for item in value):
            return printable(", ".join(value))
    return as_json(value).strip('"')


def _is_money(column: str, value: float) -> bool:
    """A query's own column of such a name may hold more than cents, and keeps them."""
    return column in _MONEY and value == round(value, 2)


def _csv_cell(value: Any, column: str = "") -> Any:
    match value:
        case float() if _is_money(column, value):
            return f"{value:.2f}"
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
