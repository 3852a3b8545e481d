"""Every stored object carries a format version, and one that cannot be trusted is refused."""

import gzip
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from io import BufferedReader, BufferedWriter, BytesIO
from typing import IO, Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from gpufleet.errors import DamageError, NewerFormatError
from gpufleet.model.change_set import FORMAT, ChangeSetHeader, Versioned
from gpufleet.model.evidence import Verdict
from gpufleet.model.head import FIRST_BUS, EndedIncident, Head, Health, NotReady, OpenAlert, OpenIncident
from gpufleet.model.reservations import Reserved
from gpufleet.store.layout import CommitName
from gpufleet_schemas.base import Model, Time

# Format 1 read a scope only if all of these answered.
_FORMAT_1_LISTINGS = (
    *("cluster_network", "compute_cluster", "gpu_memory_cluster"),
    *("hyperpod", "gpu_cluster", "cluster_director"),
)
_HEAD_PARTS = ("chain", "reads", "health")
_CHUNK_BYTES = 1 << 18


class Overflow(Versioned):
    """The fields of a head that grow with the size of the fleet."""

    missing: Mapping[str, Time]
    undescribed: tuple[str, ...]
    not_ready: Mapping[str, NotReady]
    incidents: tuple[OpenIncident, ...]
    alerts: tuple[OpenAlert, ...]
    verdicts: Mapping[str, Verdict]
    ended: tuple[EndedIncident, ...] = ()
    maintenance_since: Mapping[str, Time] = {}
    reservations: Mapping[str, Reserved] = {}


class _OverflowLine(Model):
    incident: OpenIncident | None = None
    alert: OpenAlert | None = None


V = TypeVar("V", bound=Versioned)


@contextmanager
def refusing_corruption(address: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, KeyError, gzip.BadGzipFile, zlib.error) as error:
        cause = " ".join(str(error).split("For further information")[0].split())[:200]
        raise DamageError(f"{address} is corrupt ({cause})") from error


def decode(model: type[V], document: bytes, address: str) -> V:
    with refusing_corruption(address):
        found = Versioned.model_validate_json(document).format
        if found > FORMAT:
            raise NewerFormatError(
                f"{address} is in format {found}, and this gpufleet reads up to {FORMAT}. Upgrade gpufleet."
            )
        return model.model_validate_json(document)


def encode_head(head: Head) -> bytes:
    """A head is stored flat, so that a subscriber finds its `snapshot` at the top."""
    if head.overflow:
        reads = replace(head.reads, missing={}, undescribed=())
        health = Health(short_seconds=head.health.short_seconds)
        head = replace(head, reads=reads, health=health, reservations={})
    fields = _head_adapter().dump_python(head, mode="json")
    parts = [fields.pop(name) for name in _HEAD_PARTS]
    return to_json({"format": FORMAT} | fields | {key: part[key] for part in parts for key in part})


def overflow_of(head: Head) -> Overflow:
    reads, health = head.reads, head.health
    return Overflow.model_construct(
        format=FORMAT,
        missing=reads.missing,
        undescribed=reads.undescribed,
        not_ready=health.not_ready,
        incidents=health.incidents,
        alerts=health.alerts,
        verdicts=health.verdicts,
        ended=health.ended,
        maintenance_since=health.maintenance_since,
        reservations=head.reservations,
    )


def pack_overflow(state: Overflow) -> bytes:
    """A line for each incident and alert, since parsing JSON takes several times its size."""
    lines = itertools.chain(
        (to_json({"incident": each}) for each in state.incidents),
        (to_json({"alert": each}) for each in state.alerts),
    )
    return pack(state.model_copy(update={"incidents": (), "alerts": ()}), lines)


def unpack_overflow(body: bytes, address: str) -> Overflow:
    state, lines = unpack(Overflow, body, address)
    incidents, alerts, known = [], [], {}
    with refusing_corruption(address):
        for line in map(_OverflowLine.model_validate_json, lines):
            if open := line.incident:
                incidents.append(open)
                known[open.incident.incident_id] = open.incident
            elif alert := line.alert:
                # An alert repeats its open incidents, and one copy of each is enough.
                shared = (same if (same := known.get(i.incident_id)) == i else i for i in alert.incidents)
                alerts.append(replace(alert, incidents=tuple(filter(None, shared))))
    return state.model_copy(update={"incidents": tuple(incidents), "alerts": tuple(alerts)})


def with_overflow(head: Head, more: Overflow) -> Head:
    return replace(
        head,
        reads=replace(head.reads, missing=more.missing, undescribed=more.undescribed),
        health=replace(
            head.health,
            not_ready=more.not_ready,
            incidents=more.incidents,
            alerts=more.alerts,
            verdicts=more.verdicts,
            ended=more.ended,
            maintenance_since=more.maintenance_since,
        ),
        reservations=more.reservations,
    )


def decode_head(document: bytes, address: str) -> Head:
    """Without its overflow, if it has one."""
    format = decode(Versioned, document, address).format
    with refusing_corruption(address):
        fields = from_json(document)
        fields = _from_format_1(fields) if format == 1 else fields
        head = _head_adapter().validate_python(fields | dict.fromkeys(_HEAD_PARTS, fields))
        # A head has no checksum, and one that lost a field could pass for a first run's.
        chain = head.chain
        keys = (chain.change_set, chain.snapshot, chain.baseline)
        last, snapshot, baseline = (CommitName.parse(key).sequence if key else 0 for key in keys)
        if not (
            chain.sequence == last >= snapshot >= baseline
            and bool(snapshot) == bool(baseline)
            and bool(chain.sequence) >= bool(chain.last_event) >= bool(baseline)
            and all(cursor.through <= chain.last_event for cursor in head.cursors.values())
        ):
            raise ValueError("its keys and counters contradict each other")
    return head


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one cursor, whatever the bus, and did not note which nodes a hold was for."""
    try:
        through = fields.get("published_through")
        held = {
            id: each["held_since"] for id, each in fields.get("clusters", {}).items() if each["held_since"]
        }
    except (AttributeError, TypeError):
        raise ValueError("its clusters are not what a head's are") from None
    return fields | {
        "cursors": {} if through is None else {FIRST_BUS: {"through": through}},
        "missing": held,
        "by_format_1": True,
        "listed_kinds": _FORMAT_1_LISTINGS if fields.get("snapshot") else (),
    }


@cache
def _head_adapter() -> TypeAdapter[Head]:
    return TypeAdapter(Head)


def pack(header: Versioned, lines: Iterable[bytes]) -> bytes:
    """Gzipped JSON Lines, the header first."""
    body = BytesIO()
    # Line by line, so that a storm's events are not in memory twice.
    with BufferedWriter(
        gzip.GzipFile(fileobj=body, mode="wb", compresslevel=3, mtime=0), _CHUNK_BYTES
    ) as file:
        for line in itertools.chain([header.__pydantic_serializer__.to_json(header)], lines):
            file.writelines((line, b"\n"))
    return body.getvalue()


def unpack(model: type[V], body: bytes, address: str) -> tuple[V, list[bytes]]:
    with refusing_corruption(address):
        first, *lines = [line.rstrip() for line in _opened(body)] or [b""]
    return decode(model, first, address), lines


@dataclass(frozen=True)
class PackedLines:
    """The lines after a sound object's header. They stay compressed, and are unpacked one at a time."""

    body: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[bytes]:
        file = _opened(self.body)
        _start_of_line(file)
        return map(bytes.rstrip, file)

    def __contains__(self, line: object) -> bool:
        return any(each == line for each in self)


def skim(body: bytes, address: str) -> tuple[ChangeSetHeader, PackedLines]:
    """Like `unpack`, in little memory even for a storm's change set. The header lacks its incidents."""
    with refusing_corruption(address):
        file = _opened(body)
        first, count = _start_of_line(file, before=b',"incidents":['), sum(1 for _ in file)
    header = first if first.endswith(b"\n") else first + b',"incidents":[]}'
    return decode(ChangeSetHeader, header, address), PackedLines(body, count)


def _opened(body: bytes) -> IO[bytes]:
    return BufferedReader(gzip.GzipFile(fileobj=BytesIO(body)), _CHUNK_BYTES)


def _start_of_line(file: IO[bytes], before: bytes = b"{") -> bytes:
    """Read past a line, keeping only what comes before a mark."""
    start = b""
    while chunk := file.readline(_CHUNK_BYTES):
        start += b"" if before in start else chunk
        if chunk.endswith(b"\n"):
            break
    return start.partition(before)[0]
