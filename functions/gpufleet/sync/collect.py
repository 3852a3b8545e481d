"""Reads a scope, and keeps apart what was read completely and what was not.

Guarantee 1: a cluster is in `read` only if every required call for it succeeded, and counts as absent only
if a complete listing lacked it.
Guarantee 2: pages are not a snapshot, so whatever is missing is listed again at once, and is absent only if
both reads missed it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cache, partial
from random import random
from typing import NamedTuple, TypeVar

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.interface import ClusterRead, FailedListing, Listed, Machine, Reader
from gpufleet.adapter.last_known import Elsewhere, Known
from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.config.sync import Settings
from gpufleet.model.head import BlindSpot, Reads
from gpufleet.model.kinds import MACHINE_KINDS, RESERVATION
from gpufleet.model.observation import ForeignCluster, Observation, Unread
from gpufleet.model.reservations import Reserved
from gpufleet.model.snapshot import Packed, PackedCluster, Snapshot, nodes_by_id, packed
from gpufleet.reconcile.identity import keep_first_ids
from gpufleet.support.failures import (
    CloudError,
    Denied,
    Gone,
    Malformed,
    SwitchedOff,
    as_cloud_error,
    is_lockout,
)
from gpufleet.support.threads import start_each
from gpufleet.sync.machines import read_machines
from gpufleet.sync.reservations import read_reservations
from gpufleet_schemas import Cluster, Group, Node, Reservation

R = TypeVar("R", Cluster, Group, Node)

MAX_RECORD_BYTES = 1_000_000
# An event may hold a record's columns three times (record, before, after), and must still fit the bus.
MAX_COLUMN_BYTES = 80_000
_MAX_NAME_CHARACTERS = 200
_OTHER_MACHINES = "GPU machines outside managed clusters"


class _Read(NamedTuple):
    held: PackedCluster
    dead_nodes: frozenset[str]


_Listing = tuple[Reader, list[Listed], list[FailedListing]]
_Started = list[tuple[Listed, Future[_Read | None]]]


class Collector:
    """Makes one observation of one scope."""

    def __init__(
        self,
        open_reader: Callable[[], Reader],
        sources: Sequence[Source],
        caller: Caller,
        settings: Settings,
        last: Reads,
        reserved: Mapping[str, Reserved] = {},
        elsewhere: Elsewhere | None = None,
    ) -> None:
        self._elsewhere = elsewhere
        self._open_reader, self._second_reader = open_reader, cache(open_reader)
        self._sources, self._caller, self._settings = sources, caller, settings
        self._last, self._cloud = last, cloud_named(sources[0].cloud)
        cloud, wanted = self._cloud, set[str]().union(*map(self._cloud.kinds_of, sources))
        self._unwanted = {*cloud.kinds, *cloud.machine_kinds} - wanted
        self._lists_machines = not wanted.isdisjoint(cloud.machine_kinds)
        # A managed cluster that is not wanted is still read if its nodes would pass for lone machines.
        needs_managed = self._lists_machines and cloud.traits.lists_managed_machines
        self._lists_clusters = needs_managed or not cloud.kinds or not wanted.isdisjoint(cloud.kinds)
        self._machines: Future[Sequence[Machine]] | None = None
        self._reserved, self._lists_reservations = reserved, RESERVATION in wanted
        self._reservations: Future[dict[str, Sequence[Reservation] | CloudError]] | None = None
        self._read: dict[str, PackedCluster] = {}
        self._unread: dict[str, Unread] = {}
        self._excluded: set[str] = set()
        self._dead: set[str] = set()
        self._declared: set[str] = set()
        self._providers: dict[str, str] = {}
        self._foreign: Sequence[ForeignCluster] = ()

    def collect(self, load_previous: Callable[[], Snapshot]) -> tuple[Snapshot, Observation]:
        """The last snapshot, which is loaded while the first listing is under way, and the observation."""
        first_listing = self._caller.start(self._list_first)
        try:
            previous = load_previous()
        finally:
            # A process that exits while a thread is inside an SDK's native code may abort.
            wait([first_listing], self._caller.remaining)
        return previous, self._with_reservations(self._observe(first_listing, previous))

    def _with_reservations(self, found: Observation) -> Observation:
        if self._reservations is None:
            return found
        # Each call is given up at half the time left, so this wait ends before the deadline.
        answers = self._reservations.result()
        errors = [each for each in answers.values() if isinstance(each, CloudError)]
        if len(errors) == len(answers) and not (self._lists_clusters or self._lists_machines):
            return Observation(error=errors[0])
        return found if found.error else replace(found, reservations=answers)

    def _observe(self, first_listing: Future[_Listing], previous: Snapshot) -> Observation:
        try:
            reader, listing, failures = self._caller.result(first_listing)
        except Exception as error:
            # Guard: a failed listing proves nothing.
            return Observation(error=as_cloud_error(error))
        # Clusters that failed last time go last in case they hang again, in an order that changes.
        failing = {id for id, status in self._last.clusters.items() if status.error}
        live = sorted(self._live(listing), key=lambda listed: (listed.id in failing) * random())
        started = self._start_reads(reader, live, previous)
        self._excluded |= {id for id, held in previous.items() if held.cluster.kind in self._unwanted}
        managed = {id for id, held in previous.items() if held.cluster.kind not in MACHINE_KINDS}
        unlisted = {
            id: previous[id].cluster.name for id in managed - self._excluded - {e.id for e in listing}
        }
        # No second listing waits for another cluster's read, which may hang until the deadline.
        started += self._list_again(self._provable(unlisted, failures, previous), previous)
        failures += self._read_machines(reader, started, previous)
        self._finish(started)

        vanished = [id for id, unread in self._unread.items() if isinstance(unread.error, Gone)]
        self._finish(self._list_again({id: self._unread.pop(id).name for id in vanished}, previous))
        # A listing that needs no call, as for a product that the region lacks, must not hide a lockout.
        for each in () if self._read else failures:
            if is_lockout(each.error, self._cloud.traits.sign_in_operations):
                return Observation(error=each.error)
        answered = {*self._cloud.kinds, *self._cloud.machine_kinds} - self._unwanted
        failures = [each for each in failures if not answered.isdisjoint(each.kinds)]
        if failures and not (answered := answered.difference(*(each.kinds for each in failures))):
            return Observation(error=failures[0].error)
        held_kinds = {held.cluster.kind for held in previous.values()}
        failures = [
            f for f in failures if not (isinstance(f.error, SwitchedOff) and held_kinds.isdisjoint(f.kinds))
        ]
        # A listing that is refused and has never answered may be for a product that the user does not have.
        seen = {*self._last.listed_kinds, *held_kinds}
        blind = [each for each in failures if isinstance(each.error, Denied) and seen.isdisjoint(each.kinds)]
        self._excluded |= {id for id, held in self._read.items() if held.cluster.kind in self._unwanted}
        wanted = {id: held for id, held in self._without_doubles().items() if id not in self._excluded}
        read = keep_first_ids(previous, wanted)
        return Observation(
            listed_kinds=answered,
            unwanted_kinds=self._unwanted,
            failed_listings={each.what: each.error for each in failures if each not in blind},
            blind_spots=tuple(blind_spot(f"{each.what} cannot be seen", each.error) for each in blind),
            foreign_clusters=self._foreign,
            read=read,
            unread={id: unread for id, unread in self._unread.items() if id not in self._excluded},
            excluded=self._excluded,
            dead=self._dead,
            declared=self._declared.copy(),
            providers={
                id: self._providers[n.alias_id or id]
                for id, n in nodes_by_id(read).items()
                if (n.alias_id or id) in self._providers
            }
            if self._providers
            else {},
        )

    def _list_first(self) -> _Listing:
        reader = self._open_reader()
        if self._lists_machines:
            self._machines = self._caller.start(reader.list_machines)
        if self._lists_reservations:
            operations, again = self._cloud.reservation_operations, self._second_reader
            self._reservations = self._caller.start(
                lambda: read_reservations(
                    operations, reader, again, self._reserved, self._caller, self._settings
                )
            )
        return self._list(reader) if self._lists_clusters else (reader, [], [])

    def _list(self, reader: Reader | None = None) -> _Listing:
        reader = reader or self._open_reader()
        try:
            found = reader.list_clusters()
        except CloudError as error:
            if not self._cloud.kinds:
                raise
            found = [FailedListing(self._cloud.kinds, self._cloud.clusters_in_words, error)]
        failures = [each for each in found if isinstance(each, FailedListing)]
        return reader, [each for each in found if isinstance(each, Listed)], failures

    def _read_machines(self, reader: Reader, started: _Started, previous: Snapshot) -> list[FailedListing]:
        """Reads all that no managed cluster holds, and returns the listing if it failed."""
        if self._machines is None:
            return []
        try:
            listing = self._caller.result(self._machines)
            managed = self._managed_machines(started, previous)
            work = partial(
                read_machines,
                reader,
                listing,
                self._second_reader,
                previous,
                managed,
                self._elsewhere,
                self._last.declared,
            )
            clusters, dead = self._caller.result(self._caller.start(work))
            if self._lists_clusters:
                self._foreign = reader.foreign_clusters(
                    {each.id for each, _ in started} | self._unread.keys()
                )
        except Exception as error:
            failed = [FailedListing(self._cloud.machine_kinds, _OTHER_MACHINES, as_cloud_error(error))]
            self._provable({id: held.cluster.name for id, held in previous.items()}, failed, previous)
            return failed
        self._dead |= dead
        for read in clusters:
            try:
                self._read[read.cluster.id] = self._packed(read).held
            except CloudError as error:
                self._fail(read.cluster.id, read.cluster.name, error)
        return []

    def _managed_machines(self, started: _Started, previous: Snapshot) -> set[str | None]:
        """The instance ids in managed clusters. One that has not been read keeps those that it had."""
        if self._cloud.traits.lists_managed_machines:
            wait([future for _, future in started], self._caller.remaining / 2)
        reads = {
            each.id: read for each, f in started if f.done() and not f.exception() and (read := f.result())
        }
        unread = ({each.id for each, _ in started} | self._unread.keys()) - reads.keys()
        nodes = [node for read in reads.values() for node in read.held.nodes.values()]
        for id, held in previous.items():
            if held.cluster.kind not in MACHINE_KINDS:
                # A machine that is being deleted may leave its cluster's list before it leaves the scope's.
                dead = reads[id].dead_nodes if id in reads else ()
                nodes += (
                    n for n in held.nodes.values() if id in unread or n.id in dead or n.state == "terminating"
                )
        return {node.instance_id for node in nodes}

    def _without_doubles(self) -> Snapshot:
        """A managed cluster that was read late may hold what was taken for a lone machine."""
        made = {id: held for id, held in self._read.items() if held.cluster.kind in MACHINE_KINDS}
        managed = (held for id, held in self._read.items() if made and id not in made)
        taken = {node.instance_id for held in managed for node in held.nodes.values()}
        return self._read | {
            id: replace(held, nodes={key: n for key, n in held.nodes.items() if n.instance_id not in taken})
            for id, held in made.items()
        }

    def _provable(
        self, names: Mapping[str, str | None], failures: Sequence[FailedListing], previous: Snapshot
    ) -> dict[str, str | None]:
        """Those of these unlisted clusters whose own listing answered. The others are unread."""
        errors, rest = {kind: each.error for each in failures for kind in each.kinds}, {}
        for id, name in names.items():
            # Guard: a listing proves absence only for its own clusters.
            if id in previous and (error := errors.get(previous[id].cluster.kind or "")):
                self._fail(id, name, error)
            else:
                rest[id] = name
        return rest

    def _live(self, listing: list[Listed]) -> list[Listed]:
        self._dead.update(listed.id for listed in listing if listed.dead)
        return list({listed.id: listed for listed in listing if not listed.dead}.values())

    def _list_again(self, names: Mapping[str, str | None], previous: Snapshot) -> _Started:
        """Starts reading those of these clusters, given by id, that a second listing has."""
        # Guard: a missing cluster is listed again.
        if not names:
            return []
        try:
            reader, listing, failures = self._caller.result(self._caller.start(self._list))
        except Exception as error:
            for id, name in names.items():
                self._fail(id, name, error)
            return []
        names = self._provable(names, failures, previous)
        back = [listed for listed in self._live(listing) if listed.id in names]
        return self._start_reads(reader, back, previous) if back else []

    def _start_reads(self, reader: Reader, clusters: list[Listed], previous: Snapshot) -> _Started:
        known = Known(previous)

        def read(listed: Listed) -> _Read | None:
            if not any(reader.selects(listed, source) for source in self._sources):
                return None
            before, first = previous.get(listed.id), self._read_once(reader, listed, known)
            # Guard: a missing node is listed again.
            if before is None or not _lacks_some(first, before):
                return first
            latest = Known({listed.id: _laid_over(before, first.held)}, behind=known)
            return _seen_in_either(first, self._read_once(self._second_reader(), listed, latest))

        return list(zip(clusters, start_each(read, clusters, self._caller.concurrency), strict=True))

    def _read_once(self, reader: Reader, listed: Listed, known: Known) -> _Read:
        return self._packed(reader.read_cluster(listed, known))

    def _packed(self, read: ClusterRead) -> _Read:
        size_of = partial(self._settings.declared_size, read.cluster)
        if read.undivided and size_of(read.undivided) is not None:
            place = {"group": read.undivided.name, "dynamic": False}
            nodes = [node.model_copy(update=place) for node in read.nodes]
            read = replace(read, groups=[read.undivided], nodes=nodes)
        self._declared.update([group.id for group in read.groups if size_of(group) is not None])
        self._providers |= read.providers
        return _Read(pack_cluster(read, self._settings), read.dead_nodes)

    def _finish(self, started: _Started) -> None:
        for listed, future in started:
            try:
                read = self._caller.result(future)
            except Exception as error:
                self._fail(listed.id, listed.name, error)
                continue
            if read is None:
                self._excluded.add(listed.id)
            else:
                self._read[listed.id] = read.held
                self._dead |= read.dead_nodes

    def _fail(self, id: str, name: object, error: Exception) -> None:
        # The name goes into the head, and may be the very thing that no record would accept.
        sound = name[:_MAX_NAME_CHARACTERS] if isinstance(name, str) and name.isprintable() else None
        self._unread[id] = Unread(sound, as_cloud_error(error))


def blind_spot(what: str, error: CloudError) -> BlindSpot:
    return BlindSpot(error.operation or "", what, error.advice)


def _lacks_some(read: _Read, before: PackedCluster) -> bool:
    id = before.cluster.id
    seen = keep_first_ids({id: before}, {id: read.held})[id].nodes.keys() | read.dead_nodes
    return not (before.nodes.keys() <= seen and before.groups.keys() <= read.held.groups.keys())


def _laid_over(older: PackedCluster, newer: PackedCluster) -> PackedCluster:
    return PackedCluster(newer.cluster, {**older.groups, **newer.groups}, {**older.nodes, **newer.nodes})


def _seen_in_either(first: _Read, second: _Read) -> _Read:
    dead = first.dead_nodes | second.dead_nodes
    machines = {node.instance_id for node in second.held.nodes.values() if node.instance_id}
    # Guard: a node that either read saw is kept.
    others = {id: n for id, n in first.held.nodes.items() if id not in dead and n.instance_id not in machines}
    return _Read(_laid_over(replace(first.held, nodes=others), second.held), dead)


def pack_cluster(read: ClusterRead, settings: Settings) -> PackedCluster:
    """What an adapter read, with what the config adds to it: owners and declared sizes."""
    cluster = read.cluster.model_copy(update={"owner": settings.owner_in(read.cluster.labels)})
    groups = {}
    for group in read.groups:
        if (size := settings.declared_size(cluster, group)) is not None:
            group = group.model_copy(update={"desired_nodes": size})
        groups[group.name] = _within_limits(group)
    nodes = {node.id: pack_node(node, cluster.owner, settings) for node in read.nodes}
    return PackedCluster(_within_limits(cluster), groups, nodes)


def pack_node(node: Node, cluster_owner: str | None, settings: Settings) -> Packed[Node]:
    owner = settings.owner_in(node.labels) or cluster_owner
    return _within_limits(node if owner == node.owner else node.model_copy(update={"owner": owner}))


def _within_limits(record: R) -> Packed[R]:
    result = packed(record)
    if len(result.line) > MAX_COLUMN_BYTES and (
        len(result.line) > MAX_RECORD_BYTES
        or len(record.model_dump_json(exclude={"details"}).encode()) > MAX_COLUMN_BYTES
    ):
        raise Malformed(
            f"{record.id[:200]} is {len(result.line):,} bytes; the limit is {MAX_COLUMN_BYTES:,}, "
            f"or {MAX_RECORD_BYTES:,} with details",
            advice="Shorten its labels.",
        )
    return result
