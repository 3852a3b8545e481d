"""Fits tables and sentences to a terminal, and colours them. Only a terminal loads this module.

A table that is too wide first loses its spare columns, and then parts of its longest names, as far as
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

import typer
from rich.cells import cell_len, chop_cells, set_cell_size

from gpufleet.cli.shorten import ShortNames

_GAP = "  "
_INDENT = "    "
_PROSE = ("summary", "reason", "state_reason", "last_reason", "changes", "what")
_PROSE_WIDTHS = 36, 56
"""Prose needs the first beside other columns, and up to the second if it is long."""
_SHORTEST = 20
"""An EC2 instance id, an IPv4 address and a time are never shortened."""
_SHORTEST_OF = {"scope": 40, "call": 40, "private_ip": 40, "cluster": 16, "owner": 16}
_UUID = 36
"""An id up to this long is not shortened either, since it may have to be typed."""
_COMFORTABLE_NAME = 24
_CAVEATS = ("stale", "uncounted_node_hours", "unpriced_gpu_hours")
"""These make room for others only while they have nothing to say."""
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC|-")
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")
_NOT_ALL = re.compile(r"(.+)/(?!\1$)")
"""As in 2/3."""
_COLOURED = ("state", "severity", "outcome", "result")
_COLOURS = {
    **dict.fromkeys(("failed", "critical", "error"), "red"),
    **dict.fromkeys(("warning", "stale", "partial", "provisioning", "maintenance", "unknown"), "yellow"),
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
    prose = [column for column in columns if column.is_prose]
    fixed = [column for column in columns if column not in prose]
    beside = prose[0] if len(prose) == 1 and _fit(columns, room) else None
    if not (fixed or beside) or not _shrink(fixed, room - (beside.comfortable + len(_GAP) if beside else 0)):
        return list(_stacked(every, room)), []
    if beside:
        beside.width = min(beside.width, room - _span([column.width for column in fixed]) - len(_GAP))
        return list(_lines([*fixed, beside], [], room, header)), left_out
    return list(_lines(fixed, prose, room, header)), left_out


class _Column:
    def __init__(self, name: str, texts: Sequence[str], is_numeric: bool) -> None:
        self.name, self.is_numeric = name, is_numeric
        self.title, *self.cells = map(_encodable, texts)
        self.is_blank = set(self.cells) <= {"-", "no", "0"}
        if not self.is_blank and all(map(_TIME.fullmatch, self.cells)):
            self.title, self.cells = f"{self.title} (UTC)", [c.removesuffix(" UTC") for c in self.cells]
        self.is_prose = name in _PROSE and not self.is_blank
        self.distinct = set(self.cells)
        self.title_width = max(map(cell_len, self.title.split() or [""]))
        self.width = self.whole = max(self.title_width, *map(cell_len, self.distinct))
        """A title may take several lines, unless there is room to spare."""

    @cached_property
    def least(self) -> int:
        """The narrowest that it can be with no cell that could be taken for another."""
        is_typed = self.name.rpartition("_")[2] == "id" and self.whole <= _UUID
        start = max(_SHORTEST_OF.get(self.name, _SHORTEST), self.title_width)
        if self.is_numeric or is_typed or start >= self.whole:
            return self.whole
        return start + bisect_left(range(start, self.whole), True, key=lambda w: bool(self._short.within(w)))

    @cached_property
    def comfortable(self) -> int:
        if self.is_prose:  # Half of a name would read as another, so its longest word must fit.
            words = {word.strip() for cell in self.distinct for word in _WORD.findall(cell)}
            usual = min(self.whole, max(_PROSE_WIDTHS[0], self.whole // 2), _PROSE_WIDTHS[1])
            return max([usual, *map(cell_len, words)])
        return max(self.least, min(self.whole, _COMFORTABLE_NAME))

    def shorten(self) -> None:
        """Make the cells fit `width`, and give back what they then do not need."""
        if self.width < self.whole:
            short = self._short.within(self.width) or self._short.within(self.least) or {}
            self.cells = [short[cell] for cell in self.cells]
            self.width = max(self.title_width, *map(cell_len, short.values()))

    def lines(self) -> list[list[str]]:
        """Each row's text, in as many lines as it takes."""
        return [_folded(cell, self.width) if self.is_prose else [cell] for cell in self.cells]

    def padded(self, text: str, style: str = "") -> str:
        if self.name in _COLOURED:
            style = style or text.partition(",")[0]
        elif (self.name, text) == ("stale", "yes") or (self.name.endswith("_ready") and _NOT_ALL.match(text)):
            style = "warning"
        space, text = " " * (self.width - cell_len(text)), _styled(text, style)
        return space + text if self.is_numeric else text + space

    @cached_property
    def _short(self) -> ShortNames:
        return ShortNames(self.distinct, "…" if _encodable("…") == "…" else "*")


def _without_spare(every: list[_Column], spare: Sequence[str], room: int) -> tuple[list[_Column], list[str]]:
    """Also the names of those that were left out although they had something to say."""
    if _span([column.whole for column in every]) <= room:
        return every, []
    columns = [c for c in every if not (c.is_blank and c.name in (*spare, *_PROSE, *_CAVEATS))] or every
    # Prose is worth other columns only if every row has some, and if it then fits beside them.
    counted = [c for c in columns if not (c.is_prose and "-" in c.distinct)]
    if not _fit([c for c in counted if c.name not in spare], room):
        counted = [c for c in columns if not c.is_prose]
    left_out = [name for name in spare if any(column.name == name for column in columns)]
    for name in left_out[::-1]:
        if _fit([c for c in counted if c.name == name or c.name not in left_out], room):
            left_out.remove(name)
    return [column for column in columns if column.name not in left_out], left_out


def _fit(columns: Sequence[_Column], room: int) -> bool:
    return _span([column.comfortable for column in columns]) <= room


def _shrink(columns: list[_Column], room: int) -> bool:
    """Take from the widest until they fit. False if they cannot."""
    if _span([column.least for column in columns]) > room:
        return False
    while _span([column.width for column in columns]) > room:
        max((c for c in columns if c.width > c.least), key=lambda column: column.width).width -= 1
    for column in columns:
        column.shorten()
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
    return max(shutil.get_terminal_size().columns, _SHORTEST)


def _styled(text: str, style: str) -> str:
    is_styled = text and (style == "heading" or style in _COLOURS)
    if not is_styled or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return typer.style(text, fg=_COLOURS.get(style), bold=style == "heading" or None)


def _encodable(text: str) -> str:
    """What a console lacks is printed as an escape, which must be measured as such."""
    encoding = sys.stdout.encoding
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)
