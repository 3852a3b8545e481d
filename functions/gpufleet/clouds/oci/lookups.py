"""The optional listings that fill in nodes and clusters. Each is made once per look, never per node."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import datetime
from typing import Any

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.nodes import Sightings
from gpufleet.clouds.oci.permissions import ATTACHMENTS, FABRICS, HOSTS, INSTANCES, MAINTENANCE, PRIVATE_IPS
from gpufleet.clouds.oci.rows import Row, state_of
from gpufleet_schemas import Node

Index = dict[str, Any]


def _by_id(rows: list[Row]) -> Index:
    return {row["id"]: row for row in rows}


def _by_instance(hosts: list[Row]) -> Index:
    """Where two hosts name one instance, as during a move, the occupied one has it."""
    in_order = sorted(hosts, key=lambda host: (state_of(host) == "OCCUPIED", host["id"]))
    return {host.get("instanceId") or "": host for host in in_order}


def _open_events(events: list[Row]) -> Index:
    found = defaultdict(list)
    for _, event in sorted(_by_id(events).items()):
        if state_of(event) not in ("SUCCEEDED", "FAILED", "CANCELED"):
            found[event["instanceId"]].append(event)
    return found


def _primary_attachments(attachments: list[Row]) -> Index:
    """Only a call per VNIC says which is primary. It is attached at launch, so it is the oldest."""

    def age(row: Row) -> tuple[datetime, int, str]:
        return datetime.fromisoformat(row["timeCreated"]), row.get("nicIndex") or 0, row["id"]

    return {row["instanceId"]: row for row in sorted(attachments, key=age, reverse=True)}


def _primary_addresses(addresses: list[Row]) -> Index:
    return {row["vnicId"]: row for row in addresses if row.get("isPrimary") and row.get("vnicId")}


_INDEXES: dict[Operation, Callable[[list[Row]], Index]] = {
    INSTANCES: _by_id,
    FABRICS: _by_id,
    HOSTS: _by_instance,
    MAINTENANCE: _open_events,
    ATTACHMENTS: _primary_attachments,
    PRIVATE_IPS: _primary_addresses,
}


class Lookups:
    def __init__(self, api: Api, calls: Caller, compartment: str) -> None:
        self._api = api
        self._calls = calls
        self._compartment = compartment
        self._shared = Shared(calls)

    def start(self, known: list[Node], *, with_instances: bool) -> None:
        """Begin what the members will most likely need, so that it overlaps their listing."""
        for subnet in {getattr(node.details, "subnet_id", None) for node in known} - {None}:
            self._start(PRIVATE_IPS, subnet_id=subnet)
        self._start_in(self._compartment, with_instances)
        self._hosts()

    def fabrics(self) -> Future[Index | None]:
        return self._start(FABRICS, compartment_id=self._api.tenancy)

    def sightings(self, members: list[Row], *, with_instances: bool) -> list[Sightings]:
        """What the listings say of each member. Without `with_instances`, members are whole instances."""
        homes = [member.get("compartmentId") or self._compartment for member in members]
        started = {home: self._start_in(home, with_instances) for home in set(homes)}
        attached = {home: self._calls.result(futures[ATTACHMENTS]) for home, futures in started.items()}
        vnics = [(attached[home] or {}).get(m["id"]) for m, home in zip(members, homes, strict=True)]
        subnets = self._subnets(vnic.get("subnetId") for vnic in vnics if vnic)
        hosts = self._calls.result(self._hosts())
        found = {
            home: {HOSTS: hosts} | {call: self._calls.result(future) for call, future in futures.items()}
            for home, futures in started.items()
        }
        return [
            _sightings(member, found[home], vnic, subnets)
            for member, home, vnic in zip(members, homes, vnics, strict=True)
        ]

    def _subnets(self, ids: Iterable[str | None]) -> dict[str, Index | None]:
        started = {id: self._start(PRIVATE_IPS, subnet_id=id) for id in set(ids) if id}
        return {id: self._calls.result(future) for id, future in started.items()}

    def _start_in(self, compartment: str, with_instances: bool) -> dict[Operation, Future[Index | None]]:
        wanted = (ATTACHMENTS, INSTANCES, MAINTENANCE) if with_instances else (ATTACHMENTS, MAINTENANCE)
        return {call: self._start(call, compartment_id=compartment) for call in wanted}

    def _hosts(self) -> Future[Index | None]:
        return self._start(HOSTS, compartment_id=self._api.tenancy, compute_host_in_subtree=True)

    def _start(self, call: Operation, **arguments: Any) -> Future[Index | None]:
        def fetch() -> Index | None:
            return self._calls.optional(call, lambda: _INDEXES[call](self._api.rows(call, **arguments)))

        return self._shared.start((call.name, *arguments.values()), fetch)


def _sightings(
    member: Row, found: dict[Operation, Index | None], vnic: Row | None, subnets: dict[str, Index | None]
) -> Sightings:
    id = member["id"]
    instance = (found[INSTANCES] or {}).get(id) if INSTANCES in found else member
    addresses = subnets.get(vnic.get("subnetId") or "", {}) if vnic else {}
    unanswered = [call for call in (HOSTS, MAINTENANCE, ATTACHMENTS) if found[call] is None]
    if instance is None:  # also when it was launched after the listing
        unanswered.append(INSTANCES)
    if addresses is None or found[ATTACHMENTS] is None:
        unanswered.append(PRIVATE_IPS)
    return Sightings(
        member=member,
        instance=instance or {},
        host=(found[HOSTS] or {}).get(id, {}),
        events=(found[MAINTENANCE] or {}).get(id, []),
        vnic=vnic or {},
        address=addresses.get(vnic.get("vnicId") or "", {}) if vnic and addresses else {},
        unanswered=unanswered,
    )
