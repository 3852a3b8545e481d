"""Shorter forms of long names, which keep the parts that tell them apart."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import groupby

from rich.cells import cell_len

# A word with the punctuation after it. A very long word, as in an OCID, comes apart in fours.
_PART = re.compile(r"[^\W_]{4}(?=[^\W_]{9})|[^\W_]+[\W_]*|[\W_]+")
_NUMBER = re.compile(r"^\d|\d\d")
_MAX_COMPARED = 300
"""With more names, comparing each pair would be slow, and it is enough that no two forms are equal."""


class ShortNames:
    """A column's names. Parts that many of them share are the first to go, and numbers the last."""

    def __init__(self, names: Collection[str], mark: str) -> None:
        parts = {name: _PART.findall(name) for name in names}
        uses = Counter(part for each in parts.values() for part in set(each))
        self._mark = mark
        self._forms = {name: _forms(each, uses, mark) for name, each in parts.items()}

    def within(self, width: int) -> dict[str, str] | None:
        """The longest form of each name that fits. None if one has none, or could be read as another."""
        fitting = {
            name: next((form for length, form in forms if length <= width), "")
            for name, forms in self._forms.items()
        }
        if len(set(fitting.values()) - {""}) < len(fitting):
            return None
        cut = (
            [form for name, form in fitting.items() if form != name] if len(fitting) <= _MAX_COMPARED else []
        )
        patterns = (re.compile(".*".join(map(re.escape, form.split(self._mark)))) for form in cut)
        return None if any(len(list(filter(each.fullmatch, fitting))) > 1 for each in patterns) else fitting


def _forms(parts: list[str], uses: Counter[str], mark: str) -> list[tuple[int, str]]:
    """Ever shorter, each with its width. The first and last parts stay."""

    def worth(place: int) -> tuple[bool, bool, int, int]:
        part = parts[place]
        is_word = not part.isalnum()
        return is_word, is_word and bool(_NUMBER.search(part)), -uses[part], place

    kept, forms = list(parts), ["".join(parts)]
    for place in sorted(range(1, len(parts) - 1), key=worth):
        kept[place] = ""
        forms.append("".join("".join(run) or mark for _, run in groupby(kept, bool)))
    return [(cell_len(form), form) for form in forms]
