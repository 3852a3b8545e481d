"""What a report is asked: over which window, about what, split by what, and through which config."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import NamedTuple

from gpufleet.config.history import HistorySettings
from gpufleet.errors import UsageError
from gpufleet.filters import Filter
from gpufleet.history.reports.dialect import encodable, label_value, listed, matching, node_names, quoted
from gpufleet.history.tables import PARTITION, text, timestamp
from gpufleet.model.names import Patterns
from gpufleet.support.values import did_you_mean

PERIODS = ("day", "week", "month")
PLACES = ("cloud", "account", "region", "cluster")
_OF_A_CLUSTER = (*PLACES, "kind", *PERIODS)
_OF_A_MEMBER = ("group", "node", "gpu_model", "machine_type", "purchase_option")
_INHERITED = ("zone", "owner")
DIMENSIONS = (*_OF_A_CLUSTER, *_OF_A_MEMBER, *_INHERITED)
LABEL = "label:"
FIRST, LAST = "TIMESTAMP '1970-01-01 00:00:00.000'", "TIMESTAMP '9999-01-01 00:00:00.000'"
NO_TEXT = "CAST(NULL AS varchar)"
_MAX_DIMENSIONS = 16


class Window(NamedTuple):
    """Half-open."""

    since: datetime
    until: datetime
    began: datetime | None
    """Where history begins, if there is any."""
    horizon: datetime
    """Where history ends. Later time is neither observed nor a gap."""
    later_days: tuple[date, ...] = ()
    """Days after the window, with the first rows of clusters that may have existed in it."""

    @property
    def has_history(self) -> bool:
        return self.began is not None and self.began < self.until and self.since <= self.horizon

    def needs(self, day: date) -> bool:
        return self.since.date() <= day <= self.until.date() or day in self.later_days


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
    """The pieces of SQL that depend on the question. With no window, it is about all compacted history.

    Wherever keys or filters are used, `m` is a member of a cluster with `traits`, and `s` is its cluster.
    """

    def __init__(
        self,
        settings: HistorySettings,
        window: Window | None = None,
        by: tuple[str, ...] = (),
        wanted: Filter | None = None,
        also: Iterable[str] = (),
    ) -> None:
        """`also` names traits that the report needs for itself."""
        self.settings, self.window, self.by, self.wanted = settings, window, by, wanted or Filter.of({})
        self.keys = [f"key_{n}" for n in range(len(by))]
        """What `by` is called inside the SQL."""
        self.periods = [name for name in PERIODS if name in by]
        labels = dict.fromkeys([*(LABEL + key for key in self.wanted.labels), *by])
        self._labels = {name: f"label_{n}" for n, name in enumerate(labels) if name.startswith(LABEL)}
        filtered = {"gpu_model": self.wanted.gpu_models, "owner": self.wanted.owners}
        asked = {*by, *also, *(name for name, patterns in filtered.items() if patterns)}
        self._inherited = [name for name in _INHERITED if name in asked] + [*self._labels.values()]
        self.trait_names = [name for name in _OF_A_MEMBER if name in asked or name == "group"]
        self.trait_names += [*self._inherited, "state", "gpu_count", *["named"] * bool(self.wanted.nodes)]
        if window:
            since, until, began, horizon, later_days = window
            self.since, self.until, self.horizon = map(timestamp, (since, until, horizon))
            self.start = timestamp(max(since, began or since))
            """As `since`, but no earlier than history."""
            self.end = timestamp(min(until, horizon) if window.has_history or began is None else since)
            """As `until`, but no later than history."""
            later = "".join(f" OR {PARTITION} = {text(day)}" for day in later_days)
            self.days = f"({PARTITION} BETWEEN {text(since.date())} AND {text(until.date())}{later})"
        else:
            self.since = self.start = f"(SELECT coalesce(min(known_from), {LAST}) FROM baselines)"
            self.end = self.horizon = "(SELECT max(as_of) FROM scopes)"
            self.until, self.days = LAST, "true"

    def needing(self, *traits: str) -> "Question":
        return Question(self.settings, self.window, self.by, self.wanted, traits)

    @property
    def is_about_clusters(self) -> bool:
        """Whether it neither splits nor narrows any cluster."""
        narrows = self.wanted.looks_at_members or self.wanted.states or self.wanted.owners or self._labels
        return not narrows and all(name in _OF_A_CLUSTER for name in self.by)

    @property
    def shown_keys(self) -> str:
        """A label's key is the user's text, so it names no column."""
        names = (self._labels.get(name, name) for name in self.by)
        return listed(f'{key} AS "{name}"' for key, name in zip(self.keys, names, strict=True))

    def trait_columns(self, alias: str = "") -> str:
        return listed(f'{alias}"{name}"' for name in self.trait_names)

    def traits(self, id: str = "id", /, **own: str) -> str:
        """What is asked about, from a row with a node's columns. `own` is for the columns that it lacks."""
        values = self._own_values() | {"node": id, "gpu_model": self.gpu_model, "gpu_count": self.gpus()}
        values |= {"named": self.is_named(id)} | own
        return listed(
            f'{values[name]} AS "{name}"' if name in values else f'"{name}"' for name in self.trait_names
        )

    def is_named(self, id: str = "id") -> str:
        """Whether `--node` names the node of a row."""
        return matching(self.wanted.nodes, *node_names(id)) if self.wanted.nodes else "false"

    def group_traits(self, named: str) -> str:
        """A group has its cluster's zone, owner and labels."""
        lacking = dict.fromkeys([*self._inherited, "node"], NO_TEXT)
        return self.traits(**lacking, gpu_count=self.gpus("gpus_per_node"), named=named)

    def cluster_traits(self) -> dict[str, str]:
        """By name, from a row of a cluster."""
        values = self._own_values()
        return (
            {name: name for name in ("scope", "cloud", "account", "region", "kind", "native_id")}
            | {"cluster_id": "id", "cluster": "coalesce(name, id)", "cluster_state": "state"}
            | {name: values.get(name, name) for name in self._inherited}
        )

    def values(self, **own: str) -> dict[str, str]:
        """What can be split or filtered by, of `m` and `s`."""
        return (
            {name: f's."{name}"' for name in (*_OF_A_CLUSTER, "cluster_id", "native_id")}
            | {name: f'm."{name}"' for name in (*_OF_A_MEMBER, "state", "named")}
            | {name: f"coalesce(m.{name}, s.{name})" for name in self._inherited}
            | own
        )

    def key_columns(self, **own: str) -> str:
        values = self.values(**own)
        return listed(f"{values[self._labels.get(name, name)]} AS key_{n}" for n, name in enumerate(self.by))

    def tests(self, **own: str) -> dict[str, str]:
        """The condition of each filter that was given, as `Filter.allows` has it."""
        wanted, of = self.wanted, self.values(**own)
        compared: dict[str, tuple[Patterns, *tuple[str, ...]]] = {
            "cloud": (wanted.clouds, of["cloud"]),
            "account": (wanted.accounts, of["account"]),
            "region": (wanted.regions, f"lower({of['region']})"),
            "cluster": (wanted.clusters, of["cluster"], of["cluster_id"], of["native_id"]),
            "kind": (wanted.kinds, of["kind"]),
            "group": (wanted.groups, of["group"]),
            "state": (wanted.states, of["state"]),
            "gpu_model": (wanted.gpu_models, f"lower({of['gpu_model']})"),
            "owner": (wanted.owners, of.get("owner", "")),
        }
        tests = {name: matching(*each) for name, each in compared.items() if each[0]}
        for key, patterns in wanted.labels.items():
            tests[LABEL + key] = matching(patterns, of[self._labels[LABEL + key]])
        return tests | ({"node": of["named"]} if wanted.nodes else {})

    def allows(self, **own: str) -> str:
        return " AND ".join(self.tests(**own).values()) or "true"

    def gpus(self, column: str = "gpu_count") -> str:
        """The count of a row with a `machine_type`, as the config now has it."""
        types = self.settings.machine_types.items()
        counts = {name: f"{each.gpu_count:.17e}" for name, each in types if each.gpu_count is not None}
        return _looked_up("machine_type", counts, column)

    @property
    def gpu_model(self) -> str:
        models = {
            name: NO_TEXT if each.gpu_count == 0 else quoted(each.gpu_model or "")
            for name, each in self.settings.machine_types.items()
            if each.gpu_model or each.gpu_count == 0
        }
        return _looked_up("machine_type", models, "gpu_model")

    @property
    def owner(self) -> str:
        """`Settings.owner_in`, of the column `labels`."""
        found = [f"nullif({label_value(quoted(key))}, '')" for key in self.settings.owner_labels]
        owner = f"coalesce({listed(found or [NO_TEXT])}{NO_TEXT})"
        return _looked_up(owner, {old: quoted(new) for old, new in self.settings.owners.items()}, owner)

    def _own_values(self) -> dict[str, str]:
        keys = {column: quoted(name.removeprefix(LABEL)) for name, column in self._labels.items()}
        return {"owner": self.owner} | {column: label_value(key) for column, key in keys.items()}


def _looked_up(value: str, results: Mapping[str, str], otherwise: str) -> str:
    cases = " ".join(f"WHEN {quoted(key)} THEN {result}" for key, result in results.items())
    return f"CASE {value} {cases} ELSE {otherwise} END" if cases else otherwise
