"""Small functions on values, for records and for messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


def only(values: Iterable[T]) -> T | None:
    """The one value that they all have; None if they differ, or there are none."""
    different = set(values)
    return different.pop() if len(different) == 1 else None


def distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted({name for name in names if name}))


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def percentage(share: float, decimals: int = 1) -> str:
    """What falls short of the whole by more than a rounding error is never shown as 100%."""
    most = 1 - 10.0 ** -(decimals + 2) if share < 1 - 1e-6 else share
    return f"{min(share, most):.{decimals}%}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, else all of them."""
    names = sorted(choices)
    near = get_close_matches(word.lower(), names, n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}"
