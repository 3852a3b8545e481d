"""The Parquet tables: names, keys and columns. Column types come from the pydantic models."""

from collections.abc import Collection, Iterator
from datetime import date, datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel

from gpufleet.store.layout import HISTORY_TABLES
from gpufleet_schemas import Cluster, EventData, Group, Incident, Node, Reservation

PREFIX = HISTORY_TABLES
PARTITION = "dt"
"""The UTC day, as a string such as 2027-01-02."""


class Type(NamedTuple):
    duckdb: str
    glue: str
    trino: str
    """As a view's definition spells it."""


TEXT = Type("VARCHAR", "string", "varchar")
JSON = Type("JSON", "string", "varchar")
"""Stored as text."""
INTEGER = Type("BIGINT", "bigint", "bigint")
NUMBER = Type("DOUBLE", "double", "double")
MONEY = Type("DECIMAL(18,2)", "decimal(18,2)", "decimal(18,2)")
FLAG = Type("BOOLEAN", "boolean", "boolean")
TIME = Type("TIMESTAMP", "timestamp", "timestamp")
"""UTC, in whole milliseconds, which is all that Athena keeps."""
LABELS = Type("MAP(VARCHAR, VARCHAR)", "map<string,string>", "map(varchar, varchar)")
NAMES = Type("VARCHAR[]", "array<string>", "array(varchar)")

Columns = dict[str, Type]

_TYPES: dict[frozenset[Any], Type] = {
    frozenset({str}): TEXT,
    frozenset({int}): INTEGER,
    frozenset({float}): NUMBER,
    frozenset({int, float}): NUMBER,
    frozenset({bool}): FLAG,
    frozenset({datetime}): TIME,
    frozenset({dict[str, str]}): LABELS,
    frozenset({tuple[str, ...]}): NAMES,
}


class Table(NamedTuple):
    name: str
    description: str
    columns: Columns
    """Without the partition."""
    daily: bool = False
    """Partitioned by `dt`, with one object a day; otherwise it is one object."""

    @property
    def prefix(self) -> str:
        return f"{PREFIX}{self.name}/"

    def key(self, day: date | None = None) -> str:
        return f"{self.prefix}{f'{PARTITION}={day}/' if day else ''}data.parquet"


def columns_of(model: type[BaseModel], without: Collection[str] = ()) -> Columns:
    """A field with no plain type, such as `details`, is JSON."""
    return {
        name: _TYPES.get(frozenset(_alternatives(field.annotation)), JSON)
        for name, field in model.model_fields.items()
        if name not in without
    }


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    elif origin is Literal:
        yield from map(type, arguments)
    elif annotation is not NoneType:
        yield annotation


def _record_tables(kind: str, model: type[BaseModel]) -> tuple[Table, Table]:
    version = {"scope": TEXT, "change_set": INTEGER, "event": TEXT, "changed_at": TIME}
    columns = columns_of(model, without={"record_type"}) | version
    return (
        Table(f"{kind}s", f"Each {kind} as last known.", columns | {"stale": FLAG}),
        Table(
            f"{kind}_history",
            f"Each version of each {kind}, cut at midnight UTC.",
            columns | {"valid_from": TIME, "valid_to": TIME},
            daily=True,
        ),
    )


CLUSTERS, CLUSTER_HISTORY = _record_tables("cluster", Cluster)
GROUPS, GROUP_HISTORY = _record_tables("group", Group)
NODES, NODE_HISTORY = _record_tables("node", Node)
RESERVATIONS, RESERVATION_HISTORY = _record_tables("reservation", Reservation)
HISTORY_OF = {"cluster": CLUSTER_HISTORY, "group": GROUP_HISTORY, "node": NODE_HISTORY}
"""By `record_type`."""

_PLACE = {"scope": TEXT, "cloud": TEXT, "account": TEXT, "region": TEXT}

EVENTS = Table(
    "events",
    "Every committed event.",
    {"id": TEXT, "name": TEXT, "time": TIME, "subject": TEXT, "sequence": TEXT}
    | columns_of(EventData, without={"record", "reservation", "incidents", "truncated", "test"})
    | {"scope": TEXT, "change_set": INTEGER},
    daily=True,
)
LOST_MACHINE = {
    **dict.fromkeys(("name", "alias_id", "state", "zone", "machine_type", "purchase_option"), TEXT),
    "physical_host_id": TEXT,
    "labels": LABELS,
}
"""What an incident keeps of its node, beyond its own fields."""
INCIDENTS = Table(
    "incidents",
    "Each incident as it now stands.",
    columns_of(Incident)
    | _PLACE
    | LOST_MACHINE
    | {"successor_ids": NAMES, "first_node_id": TEXT, "change_set": INTEGER},
)
ALERTS = Table(
    "alerts",
    "Each alert, with when it was raised and resolved.",
    {"alert_id": TEXT, "name": TEXT, "severity": TEXT, "raised_at": TIME, "resolved_at": TIME}
    | {"summary": TEXT, "subject": TEXT, "clusters": NAMES, "owners": NAMES, "due_at": TIME}
    | {"cluster_id": TEXT, "cluster_name": TEXT, "group": TEXT, "owner": TEXT, "gpus_affected": NUMBER}
    | _PLACE,
)
GAPS = Table(
    "gaps",
    "Time in which a cluster, a reservation or a scope's list of clusters was not observed.",
    {"scope": TEXT, "cluster_id": TEXT, "started_at": TIME, "ended_at": TIME, "change_set": INTEGER},
)
BASELINES = Table(
    "baselines",
    "The clusters, and each scope's list of them, that existed before they were first read.",
    _PLACE
    | {"cluster_id": TEXT, "cluster_name": TEXT, "listed_from": TIME, "known_from": TIME}
    | {"listed_until": TIME, "handed_on": FLAG},
)
SCOPES = Table(
    "scopes",
    "Each scope's freshness, and the time up to which the tables are complete.",
    _PLACE | {"synced_at": TIME, "complete_at": TIME, "error": TEXT, "retired": FLAG, "as_of": TIME},
)

TABLES = {
    table.name: table
    for table in (
        CLUSTERS,
        GROUPS,
        NODES,
        RESERVATIONS,
        *HISTORY_OF.values(),
        RESERVATION_HISTORY,
        EVENTS,
        INCIDENTS,
        ALERTS,
        GAPS,
        BASELINES,
        SCOPES,
    )
}


def text(value: object) -> str:
    """An SQL literal. Athena and DuckDB read it alike, as they do `timestamp`'s."""
    return "'" + str(value).replace("'", "''") + "'"


def timestamp(moment: datetime) -> str:
    return f"TIMESTAMP '{moment.replace(tzinfo=None).isoformat(' ', 'milliseconds')}'"
