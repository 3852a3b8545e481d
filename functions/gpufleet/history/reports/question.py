"""What a report is asked: over which window, split by what, at which prices."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from gpufleet.config.history import Rate
from gpufleet.errors import UsageError
from gpufleet.history.tables import PARTITION, text, timestamp
from gpufleet.support.values import did_you_mean

CLUSTER_DIMENSIONS = ("cloud", "account", "region", "cluster", "day")
DIMENSIONS = (*CLUSTER_DIMENSIONS, "group", "gpu_model", "owner")
LABEL = "label:"
_MAX_DIMENSIONS = 16
# Tags are typed by hand, so this is the rule of `model.names.label_in`.
_LABEL_VALUE = """trim(coalesce(element_at(labels, {key}), element_at(labels,
    element_at(filter(map_keys(labels), typed -> lower(trim(typed)) = lower(trim({key}))), 1))))"""


class Window(NamedTuple):
    """Half-open."""

    since: datetime
    until: datetime
    horizon: datetime
    """Where history ends. Later time is neither observed nor a gap."""


def encodable(words: str) -> str:
    """A command line can carry bytes that are not text."""
    try:
        words.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{words!a} is not valid UTF-8") from None
    return words


def parse_dimensions(by: Iterable[str] | str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(_dimension, [by] if isinstance(by, str) else by)))
    if len(names) > _MAX_DIMENSIONS:
        raise UsageError(f"a report can be split by at most {_MAX_DIMENSIONS} things, not {len(names)}")
    return names


def _dimension(word: str) -> str:
    if word.startswith(LABEL) and word != LABEL:
        return encodable(word)
    if (name := word.strip().lower().replace("-", "_")) not in DIMENSIONS:
        raise UsageError(
            f"cannot split a report by {word!r}; {did_you_mean(name, [*DIMENSIONS, 'label:KEY'])}"
        )
    return name


class Question:
    """The pieces of SQL that depend on the question. With no window, it is about all compacted history."""

    def __init__(self, by: tuple[str, ...], window: Window | None, rates: Iterable[Rate]) -> None:
        self.by, self.rates = by, tuple(rates)
        self.keys = [f"key_{n}" for n in range(len(by))]
        """What `by` is called inside the SQL."""
        self.labels = {f"label_{n}": name.removeprefix(LABEL) for n, name in enumerate(by) if LABEL in name}
        if window:
            since, until, horizon = window
            self.since, self.until, self.horizon = map(timestamp, window)
            self.end = timestamp(max(since, min(until, horizon)))
            self.days = f"{PARTITION} BETWEEN {text(since.date())} AND {text(until.date())}"
        else:
            self.since, self.until = "TIMESTAMP '1970-01-01 00:00:00'", "TIMESTAMP '9999-01-01 00:00:00'"
            self.horizon = self.end = "(SELECT max(as_of) FROM scopes)"
            self.days = "true"

    @property
    def by_cluster_alone(self) -> bool:
        return all(name in CLUSTER_DIMENSIONS for name in self.by)

    @property
    def names(self) -> list[str]:
        """What `by` is called in the result. A label's key is the user's text, so it names no column."""
        return [name if name in DIMENSIONS else f"label_{n}" for n, name in enumerate(self.by)]

    @property
    def shown_keys(self) -> str:
        return "".join(f'{key} AS "{name}", ' for key, name in zip(self.keys, self.names, strict=True))

    def label_columns(self) -> str:
        """A column, with a comma after it, for each label asked for. Its key is a bound parameter."""
        return "".join(f"{_LABEL_VALUE.format(key=f'<{column}>')} AS {column}, " for column in self.labels)

    def key_columns(self, cluster: str, member: str | None = None, /, **special: str) -> str:
        """A column, with a comma after it, for each of `by`, from a cluster's row and maybe a member's."""
        columns = ""
        for number, name in enumerate(self.by):
            if name in special:
                value = special[name]
            elif name in CLUSTER_DIMENSIONS:
                value = f'{cluster}."{name}"'
            elif name in DIMENSIONS:
                value = f'{member}."{name}"'
            else:
                value = f"coalesce({member}.label_{number}, {cluster}.label_{number})"
            if name == "owner":  # Older rows kept the spaces around an owner.
                value = f"nullif(trim({value}), '')"
            columns += f"{value} AS key_{number}, "
        return columns

    @property
    def rate(self) -> str:
        """A node's price per GPU-hour, or null."""
        ranked = sorted(self.rates, key=lambda rate: (rate.cloud is None, rate.purchase_option is None))
        cases = []
        for rate in ranked:
            fits = (f"lower({column}) = {text(value)}" for column, value in rate.conditions.items())
            cases.append(f"WHEN {' AND '.join(fits)} THEN {rate.per_gpu_hour:.17e}")
        return f"CASE {' '.join(cases)} END"
