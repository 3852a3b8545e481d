"""Tells a name that the store has never held, which is a typo, from one that matches nothing just now."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from gpufleet.config import Config
from gpufleet.errors import PartialAnswerError
from gpufleet.filters import FilterArguments, choices
from gpufleet.model.head import Head
from gpufleet.model.kinds import RESERVATION
from gpufleet.model.names import Patterns, label_as_compared, names_of
from gpufleet.model.snapshot import PackedCluster
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet_schemas import Node

_Row = Mapping[str, Any]

_MAX_LISTED = 8
_WHERE = {
    "account": ("cluster", "account"),
    "region": ("cluster reservation", "region"),
    "kind": ("cluster reservation", "kind"),
    "cluster": ("cluster", "name id native_id"),
    "cluster_name": ("cluster", "name"),
    "group": ("group", "name"),
    "node": ("node", "id alias_id name instance_id hostname private_ip"),
    "gpu_model": ("group node reservation", "gpu_model"),
    "owner": ("cluster node reservation", "owner"),
    "label": ("cluster node reservation", "labels"),
}
"""For each kind of name, the records and the fields that hold it."""


class Unknown(NamedTuple):
    filter: str
    problem: str


class KnownNames:
    """Looks in the heads, then the snapshots, then history, and stops as soon as it finds a name.

    `sql` asks history. `live` are clusters that were just read, and may not be in the store.
    """

    def __init__(
        self,
        ledger: Ledger,
        sql: Callable[[str], Sequence[_Row]],
        owner_in: Callable[[dict[str, str]], str | None],
        live: Sequence[PackedCluster] = (),
    ) -> None:
        self._ledger, self._sql, self._live, self._damage = ledger, sql, live, Damage()
        self._owner_in = owner_in
        self._past: dict[str, list[str]] = {}

    def unknown_in(self, filters: FilterArguments) -> Iterator[Unknown]:
        given: dict[str, Any] = dict(filters)
        given["label"] = [label_as_compared(*pair) for pair in (filters.get("label") or {}).items()]
        for name, choice in given.items():
            for value in choices(choice) if name in _WHERE else ():
                if problem := self._problem(name, value, Patterns.typed(name, [value]).allow):
                    yield Unknown(name, problem)

    def config_problems(self, config: Config) -> Iterator[tuple[str, str]]:
        """Each table that names what does not exist, and so does nothing; and what is wrong with it."""
        for each in config.subscriptions:
            named = [("cluster_name", name) for name in each.clusters]
            for kind, name in named + [("owner", name) for name in each.owners]:
                if problem := self._problem(kind, name, name.__eq__):
                    yield f"subscription {each.name}", problem
        for declared in config.groups:
            table, named_cluster = f"[[group]] {declared.cluster}", declared.cluster.__eq__
            if problem := self._problem("cluster", declared.cluster, named_cluster):
                yield table, problem
                continue
            pairs = [(held.cluster.record(), name) for held in self._current for name in held.groups]
            pairs = [(c, name) for c, name in pairs if declared.cluster in (c.name, c.id, c.native_id)]
            if pairs and not any(declared.is_for(cluster, name) for cluster, name in pairs):
                has = ", ".join(sorted({f"{name!r} on {cluster.cloud}" for cluster, name in pairs}))
                on = f" on {declared.cloud}" if declared.cloud else ""
                yield table, f"the cluster has no group {declared.name!r}{on}; it has {has}"

    def _problem(self, kind: str, value: str, is_it: Callable[[str], bool]) -> str | None:
        seen = set()
        for name in self._names(kind):
            if name not in seen and is_it(name):
                return None
            seen.add(name)
        if self._damage.found:  # It may be in the damaged scope, which the command itself reports.
            return None
        seen = {name for name in seen if kind != "node" or not name.endswith(".")}
        what = kind.removesuffix("_name").replace("gpu_model", "GPU model")
        listed = seen if kind != "cluster" else set(self._names("cluster_name"))
        return f"the store has never held the {what} {value!r}{_suggestion(value, seen, listed)}"

    def _names(self, kind: str) -> Iterator[str]:
        types, fields = (words.split() for words in _WHERE[kind])
        yield from _names_in(kind, self._rows_of_heads(kind))
        if "reservation" in types:
            reserved = [each for head in self._heads for each in head.known_reservations.values()]
            yield from _names_in(
                kind, ({field: getattr(each, field) for field in fields} for each in reserved)
            )
            yield from [RESERVATION] * (kind == "kind" and bool(reserved))
        rows = (
            {field: getattr(source, field) for field in fields}
            for held in self._current
            for packed in held
            if packed.record_type in types
            for source in [packed if all(hasattr(packed, field) for field in fields) else packed.record()]
        )
        yield from _names_in(kind, rows)
        if kind not in self._past:
            selects = (f"SELECT DISTINCT {', '.join(fields)} FROM {type}_history" for type in types)
            self._past[kind] = list(_names_in(kind, self._asked(" UNION ".join(selects))))
        yield from self._past[kind]
        if kind == "owner":  # Today's config may find one in labels that gave none when they were read.
            labels = (label.partition("=") for label in self._names("label"))
            yield from filter(None, (self._owner_in({key: value}) for key, _, value in labels))

    def _rows_of_heads(self, kind: str) -> Iterator[_Row]:
        """They also know a scope with no clusters, and a cluster that is listed but has never been read."""
        for head in self._heads:
            if kind in ("account", "region"):
                yield {kind: getattr(head.where, kind)}
            elif kind.startswith("cluster"):
                for id, status in head.reads.clusters.items():
                    yield {"name": status.name, "id": id if kind == "cluster" else None}

    def _asked(self, query: str) -> Sequence[_Row]:
        try:
            return self._sql(query) if self._heads and not self._damage.found else []
        except PartialAnswerError as error:
            rows: Sequence[_Row] = error.partial
            return rows

    @cached_property
    def _heads(self) -> list[Head]:
        return self._ledger.sound_heads(self._damage)

    @cached_property
    def _current(self) -> list[PackedCluster]:
        snapshots = self._damage.each(self._ledger.snapshot, self._heads)
        return [*self._live, *(held for snapshot in snapshots for held in snapshot.values())]


def _names_in(kind: str, rows: Iterable[_Row]) -> Iterator[str]:
    """As filters compare them."""
    for row in rows:
        if kind == "node":
            yield from names_of(Node.model_construct(**row))
        elif kind == "label":
            yield from (label_as_compared(*pair) for pair in (row["labels"] or {}).items())
        else:
            yield from Patterns.of(kind, filter(None, row.values()))


def _suggestion(value: str, names: set[str], listed: set[str]) -> str:
    by_folded = {name.lower(): name for name in sorted(names)}
    if near := get_close_matches(value.lower(), by_folded, n=1):
        return f"; did you mean {by_folded[near[0]]!r}?"
    more = f" and {len(listed) - _MAX_LISTED:,} more" if len(listed) > _MAX_LISTED else ""
    return f"; it has {', '.join(sorted(listed)[:_MAX_LISTED])}{more}" if listed else ""
