"""Fits tables and sentences to a terminal, and colours them. Only a terminal loads this module.

A table that is too wide first loses its spare columns, and then the middles of its longest names, as far as
they stay distinct. Prose wraps in its own column, or below its row. What still does not fit is printed
as one field on each line.
"""

import os
import re
import shutil
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import typer
from rich.cells import cell_len, chop_cells, set_cell_size

_GAP = "  "
_INDENT = "    "
_PROSE = ("summary", "reason", "state_reason", "last_reason", "changes", "what")
_NARROWEST_PROSE = 36
_SHORTEST_NAME = 20
"""An EC2 instance id, an IPv4 address and a time are never shortened."""
_COMFORTABLE_NAME = 28
_SHORTEST_ID = 40
"""Nor is a UUID, which may have to be typed."""
_HEAD_SHARES = (0.5, 0.25, 0.75, 0.1, 0.9)
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC|-")
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")
_COLOURED = ("state", "severity", "outcome", "result")
_STYLES: dict[str, dict[str, Any]] = {
    "heading": {"bold": True},
    **dict.fromkeys(("failed", "critical", "error"), {"fg": "red", "bold": True}),  # noqa: RUF024
    **dict.fromkeys(  # noqa: RUF024
        ("warning", "stale", "partial", "provisioning", "maintenance", "unknown"), {"fg": "yellow"}
    ),
}


def sentences(line: str, style: str = "") -> list[str]:
    """A path, or a command in backticks, stays on one line, where it can be copied."""
    indent = " " * (len(line) - len(line.lstrip(" ")) + 2)
    first, *rest = _wrapped(line, _terminal_width(), indent)
    if style:
        return [_styled(each, style) for each in (first, *rest)]
    word, colon, after = first.partition(": ")
    return [_styled(word, word) + colon + after if colon else first, *rest]


def fitted(
    cells: Mapping[str, Sequence[str]], numeric: Collection[str], spare: Sequence[str], header: bool
) -> tuple[list[str], list[str]]:
    """The lines of a table, and the columns that it leaves out. Each column's cells begin with its title."""
    room = _terminal_width()
    every = [_Column(name, texts, name in numeric) for name, texts in cells.items()]
    columns, left_out = _without_spare(every, spare, room)
    prose = [column for column in columns if column.is_prose and len(columns) > 1]
    fixed = [column for column in columns if column not in prose] or [prose.pop(0)]
    beside = prose[0] if len(prose) == 1 and _fits_beside(fixed, prose[0], room) else None
    if not _shrink(fixed, room - (len(_GAP) + min(beside.width, _NARROWEST_PROSE) if beside else 0)):
        return list(_stacked(every, room)), []
    if beside:
        beside.width = min(beside.width, room - _span([column.width for column in fixed]) - len(_GAP))
        return list(_lines([*fixed, beside], [], room, header)), left_out
    return list(_lines(fixed, prose, room, header)), left_out


class _Column:
    def __init__(self, name: str, texts: Sequence[str], is_numeric: bool) -> None:
        self.name, self.is_numeric = name, is_numeric
        self.title, *self.cells = map(_encodable, texts)
        self.is_blank = set(self.cells) <= {"-", "no"}
        if not self.is_blank and all(map(_TIME.fullmatch, self.cells)):
            self.title, self.cells = f"{self.title} (UTC)", [c.removesuffix(" UTC") for c in self.cells]
        self.is_prose = name in _PROSE and not self.is_blank
        self.distinct = set(self.cells)
        self.title_width = max(map(cell_len, self.title.split() or [""]))
        self.width = max(self.title_width, *map(cell_len, self.distinct))
        """A title may take several lines, unless there is room to spare."""

    @cached_property
    def least(self) -> int:
        """The narrowest that it can be with no cell that could be taken for another."""
        is_id = self.name in ("id", "scope") or self.name.endswith("_id")
        start = max(_SHORTEST_ID if is_id else _SHORTEST_NAME, self.title_width)
        if self.is_numeric or start >= self.width:
            return self.width
        return start + bisect_left(range(start, self.width), True, key=lambda w: bool(self._shortened(w)))

    @cached_property
    def comfortable(self) -> int:
        return max(self.least, min(self.width, _COMFORTABLE_NAME))

    def lines(self) -> list[list[str]]:
        """Each row's text, in as many lines as it takes."""
        if self.is_prose:
            return [_folded(cell, self.width) for cell in self.cells]
        short = self._shortened(self.width) or {}
        return [[short.get(cell, cell)] for cell in self.cells]

    def padded(self, text: str, style: str = "") -> str:
        if self.name in _COLOURED:
            style = style or text.partition(",")[0]
        elif self.name == "stale" and text == "yes":
            style = "stale"
        space, text = " " * (self.width - cell_len(text)), _styled(text, style)
        return space + text if self.is_numeric else text + space

    def _shortened(self, width: int) -> dict[str, str] | None:
        """Each cell at this width, if what is left of each matches no other."""
        mark = "…" if _encodable("…") == "…" else "*"
        for share in _HEAD_SHARES:
            head = int((width - 1) * share)
            ends = {
                cell: set_cell_size(cell, head) + mark + set_cell_size(cell[::-1], width - 1 - head)[::-1]
                for cell in self.distinct
                if cell_len(cell) >= width - 1
            }
            if len(set(ends.values())) == len(ends):
                return {cell: ends[cell] if cell_len(cell) > width else cell for cell in self.distinct}
        return None


def _without_spare(every: list[_Column], spare: Sequence[str], room: int) -> tuple[list[_Column], list[str]]:
    def is_too_wide(columns: list[_Column]) -> bool:
        widths = [column.comfortable for column in columns if not column.is_prose]
        # Prose that only a few rows have is better below them than in place of other columns.
        widths += [min(c.width, _NARROWEST_PROSE) for c in columns if c.is_prose and "-" not in c.distinct]
        return _span(widths) > room

    columns, left_out = every, []
    if is_too_wide(columns):
        blank = [c for c in columns if c.is_blank and (c.name in (*spare, *_PROSE) or c.name == "stale")]
        columns = [column for column in columns if column not in blank] or columns
    for name in spare:
        if is_too_wide(columns) and any(column.name == name for column in columns):
            columns = [column for column in columns if column.name != name]
            left_out.append(name)
    return columns, left_out


def _fits_beside(fixed: list[_Column], prose: _Column, room: int) -> bool:
    return _span([*(column.comfortable for column in fixed), min(prose.width, _NARROWEST_PROSE)]) <= room


def _shrink(columns: list[_Column], room: int) -> bool:
    """Take from the widest until they fit. False if they cannot."""
    if _span([column.least for column in columns]) > room:
        return False
    while _span([column.width for column in columns]) > room:
        max((c for c in columns if c.width > c.least), key=lambda column: column.width).width -= 1
    titled = [max(column.width, cell_len(column.title)) for column in columns]
    if _span(titled) <= room:
        for column, width in zip(columns, titled, strict=True):
            column.width = width
    return True


def _lines(columns: list[_Column], below: list[_Column], room: int, header: bool) -> Iterator[str]:
    def joined(texts: Sequence[list[str]], style: str = "") -> Iterator[str]:
        for n in range(max(map(len, texts))):
            parts = (c.padded(t[n] if n < len(t) else "", style) for c, t in zip(columns, texts, strict=True))
            yield _GAP.join(parts).rstrip()

    if header:
        titles = [_wrapped(column.title, column.width) for column in columns]
        height = max(map(len, titles))
        yield from joined([[""] * (height - len(title)) + title for title in titles], "heading")
    for row, texts in enumerate(zip(*(column.lines() for column in columns), strict=True)):
        yield from joined(texts)
        for text in (column.cells[row] for column in below if column.cells[row] != "-"):
            yield from (_INDENT + line for line in _folded(text, room - len(_INDENT)))


def _stacked(columns: list[_Column], room: int) -> Iterator[str]:
    indent = min(max(cell_len(column.title) for column in columns) + len(_GAP), room // 2)
    for row in range(len(columns[0].cells)):
        for column in columns:
            title = _styled(set_cell_size(column.title, indent - 1), "heading") + " "
            for line in _folded(column.cells[row], room - indent):
                yield title + line
                title = " " * indent
        yield ""


def _folded(text: str, width: int) -> list[str]:
    """Wrapped, and with any word that is too long broken."""
    return [part for line in _wrapped(text, width) for part in chop_cells(line, width) or [""]]


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    lines = [""]
    for word in _WORD.findall(text):
        if lines[-1] and cell_len(lines[-1] + word) > width:
            lines.append(indent + word.lstrip(" "))
        else:
            lines[-1] += word
    return lines


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, _SHORTEST_NAME)


def _styled(text: str, style: str) -> str:
    if not text or style not in _STYLES or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return typer.style(text, **_STYLES[style])


def _encodable(text: str) -> str:
    """What a console lacks is printed as an escape, which must be measured as such."""
    encoding = sys.stdout.encoding
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)
