"""The optional listings that fill in a scope's records, and the sharing of those that span a tenancy."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gpufleet.adapter.caller import Caller, Operation, Shared
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.normalize import Index, Json, by_id
from gpufleet.clouds.oci.normalize.nodes import INDEXES, Sightings, sightings_of
from gpufleet.clouds.oci.permissions import (
    ATTACHMENTS,
    FABRICS,
    HOSTS,
    INSTANCES,
    MAINTENANCE,
    PRIVATE_IPS,
)
from gpufleet.support.failures import CloudError, Denied
from gpufleet.support.threads import start
from gpufleet_schemas import Node

# Half of the shortest interval that Lambda allows.
ROUND_SECONDS = 30


class Round:
    """One sync of each of a region's compartments, which share the listings that span the tenancy.

    It ends when a compartment comes again, so no scope gets one answer twice, and soon in any case.
    """

    def __init__(self, compartment: str, caller: Caller) -> None:
        self._ends_at = time.monotonic() + ROUND_SECONDS
        self._syncs = {compartment: caller}
        self._answers: dict[Operation, Future[Index]] = {}
        self._lock = threading.Lock()

    def admit(self, compartment: str, caller: Caller) -> bool:
        """Whether this sync, which is known by its caller, may take part."""
        return time.monotonic() < self._ends_at and self._syncs.setdefault(compartment, caller) is caller

    def answer(self, operation: Operation, fetch: Callable[[], Index]) -> Index:
        with self._lock:
            if is_first := operation not in self._answers:
                self._answers[operation] = start(fetch)
        try:
            return self._answers[operation].result()
        except CloudError as error:
            if is_first or isinstance(error, Denied):
                raise
        # Only a refusal holds for all. Another scope's bad luck or deadline must not blind this one.
        return fetch()


class Lookups:
    """The optional listings that fill in nodes and clusters. Each is made once per read, never per node."""

    def __init__(self, api: Api, caller: Caller, compartment: str, round: Round) -> None:
        self._round = round
        self._api = api
        self._caller = caller
        self._compartment = compartment
        self._shared = Shared(caller)

    def start(self, known: list[Node], *, with_instances: bool) -> None:
        """Begin what the members will most likely need, so that it overlaps their listing."""
        for subnet in {getattr(node.details, "subnet_id", None) for node in known} - {None}:
            self._start(PRIVATE_IPS, subnet_id=subnet)
        self._start_in(self._compartment, with_instances)
        self._hosts()

    def fabrics(self) -> Future[Index | None]:
        return self._start(FABRICS, compartment_id=self._api.tenancy)

    def instances(self, compartment: str) -> Index:
        """Or a `CloudError`. The managed clusters can do without it, and the other machines cannot."""
        fetch = partial(self._api.listing, INSTANCES, compartment_id=compartment)
        return self._shared.get(compartment, lambda: by_id(fetch()))

    def sightings(
        self, members: list[Json], *, with_instances: bool, with_addresses: bool = True
    ) -> list[Sightings]:
        """What the listings say of each member. Without `with_instances`, members are whole instances."""
        if not members:
            return []
        homes = [member.get("compartmentId") or self._compartment for member in members]
        self._hosts()
        started = {home: self._start_in(home, with_instances, with_addresses) for home in set(homes)}
        attached = {h: self._caller.result(f[ATTACHMENTS]) for h, f in started.items() if with_addresses}
        vnics = [(attached.get(home) or {}).get(m["id"]) for m, home in zip(members, homes, strict=True)]
        subnets = self._subnets(vnic.get("subnetId") for vnic in vnics if vnic)
        hosts = self._caller.result(self._hosts())
        found = {
            home: {HOSTS: hosts, ATTACHMENTS: None}
            | {operation: self._caller.result(future) for operation, future in futures.items()}
            for home, futures in started.items()
        }
        return [
            sightings_of(member, found[home], vnic, subnets)
            for member, home, vnic in zip(members, homes, vnics, strict=True)
        ]

    def _subnets(self, ids: Iterable[str | None]) -> dict[str, Index | None]:
        started = {id: self._start(PRIVATE_IPS, subnet_id=id) for id in set(ids) if id}
        return {id: self._caller.result(future) for id, future in started.items()}

    def _start_in(
        self, compartment: str, with_instances: bool, with_addresses: bool = True
    ) -> dict[Operation, Future[Index | None]]:
        wanted = [MAINTENANCE, *[ATTACHMENTS] * with_addresses, *[INSTANCES] * with_instances]
        return {operation: self._start(operation, compartment_id=compartment) for operation in wanted}

    def _hosts(self) -> Future[Index | None]:
        return self._start(HOSTS, compartment_id=self._api.tenancy, compute_host_in_subtree=True)

    def _start(self, operation: Operation, **arguments: Any) -> Future[Index | None]:
        def listed() -> Index:
            if operation is INSTANCES:
                return self.instances(arguments["compartment_id"])
            return INDEXES[operation](self._api.listing(operation, **arguments))

        fetch = partial(self._round.answer, operation, listed) if operation in (HOSTS, FABRICS) else listed
        key = (operation.name, *arguments.values())
        return self._shared.start(key, partial(self._caller.optional, operation, fetch))
