"""Histories made quickly: the real `reconcile` and commit, fed records directly."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

import duckdb

from gpufleet.adapter.interface import ClusterRead
from gpufleet.config.history import HistorySettings
from gpufleet.config.sync import Settings
from gpufleet.history.queries import History
from gpufleet.history.tables import TABLES
from gpufleet.history.tables.compactor import compact
from gpufleet.model.observation import Observation, Unread
from gpufleet.model.scope import Scope
from gpufleet.reconcile import reconcile
from gpufleet.store.folder import FolderObjects
from gpufleet.store.ledger import Ledger
from gpufleet.support.failures import Unavailable
from gpufleet.sync.collect import pack_cluster
from gpufleet.sync.commit import write_commit
from gpufleet.sync.engine import new_run
from gpufleet_schemas import Cluster, Group, Node, Reservation

START = datetime(2027, 1, 1, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


class Crash(Exception):
    pass


class Watched(FolderObjects):
    """A folder that tells a test of each read and write before it happens."""

    def __init__(self, root, before):
        super().__init__(root)
        self.before = before

    def get(self, key):
        self.before("get", key)
        return super().get(key)

    def swap(self, key, body, version):
        self.before("swap", key)
        return FolderObjects(self.root).swap(key, body, version)

    def delete(self, keys):
        for key in keys:
            self.before("delete", key)
            super().delete([key])


class Seen(NamedTuple):
    time: datetime
    interval: timedelta
    records: dict
    read: set
    """The clusters whose read was accepted."""
    listed: set | None
    """The clusters that are known to exist, read or not. None if the listing failed."""
    reservations: dict


@dataclass
class Site:
    """One scope: what its cloud holds, and what each sync made of it."""

    ledger: Ledger
    scope: Scope
    now: datetime = START
    interval: timedelta = HOUR
    records: dict = field(default_factory=dict)
    reservations: dict = field(default_factory=dict)
    seen: list = field(default_factory=list)
    incidents: dict = field(default_factory=dict)
    opened_in: dict = field(default_factory=dict)
    """For each incident, the place in `seen` of the sync that opened it."""
    successors: dict = field(default_factory=dict)
    """For each incident, the ids of the other nodes that have stood in its node's place."""
    events: list = field(default_factory=list)
    serials: count = field(default_factory=count)

    def of(self, model, **having):
        found = [record for record in self.records.values() if isinstance(record, model)]
        return [record for record in found if having.items() <= dict(record).items()]

    def add(self, model, **fields):
        id = f"{self.scope}:{model.__name__.lower()}-{next(self.serials)}"
        self.records[id] = model(id=id, **self.scope._asdict(), **fields)
        return id

    def add_cluster(self, name, nodes=2, **fields):
        id = self.add(Cluster, name=name, native_id=name, state="ready", **{"kind": "hyperpod"} | fields)
        return id, self.add_group(id, "workers", nodes)

    def add_group(self, cluster_id, name, nodes, gpu_model="H100", gpus=8, **fields):
        inside = {"cluster_id": cluster_id, "cluster_name": self.records[cluster_id].name}
        machine = {
            "machine_type": f"{gpu_model}-{gpus}".lower(),
            "gpu_model": gpu_model,
            "gpus_per_node": gpus,
        }
        id = self.add(Group, name=name, **{"desired_nodes": nodes} | machine | inside | fields)
        return [self.add_node(id) for _ in range(nodes)]

    def add_node(self, group_id, state="ready"):
        group, serial = self.records[group_id], next(self.serials)
        return self.add(
            Node,
            **group.model_dump(
                include={"cluster_id", "cluster_name", "gpu_model", "machine_type", "purchase_option"}
            ),
            group=group.name,
            gpu_count=group.gpus_per_node,
            state=state,
            instance_id=f"i-{self.scope.account}-{serial}",
            hostname=f"host-{serial}",
            private_ip=f"10.0.0.{serial}",
        )

    def reserve(self, name, nodes, used=0, **fields):
        id = f"{self.scope}:reservation-{next(self.serials)}"
        usual = {"kind": "reservation", "state": "active", "gpu_model": "H100", "gpus_per_node": 8}
        given = {"id": id, "name": name, "native_id": name, "reserved_nodes": nodes, "used_nodes": used}
        self.reservations[id] = Reservation(**self.scope._asdict() | usual | given | fields)
        return id

    def change(self, id, **fields):
        held = self.reservations if id in self.reservations else self.records
        held[id] = held[id].model_copy(update=fields)

    def prepare(self, unread=(), unlisted=False, unread_reservations=False):
        """A sync that has read the head and the cloud, and has yet to write."""
        start, settings = self.ledger.head(self.scope), Settings(interval=self.interval)
        read, failed = {}, {}
        for cluster in self.of(Cluster):
            if cluster.id in unread:
                failed[cluster.id] = Unread(cluster.name, Unavailable("down"))
            else:
                members = (self.of(model, cluster_id=cluster.id) for model in (Group, Node))
                read[cluster.id] = pack_cluster(ClusterRead(cluster, *members), settings)
        is_down = unlisted and (read or failed)
        answer = Unavailable("down") if unread_reservations else list(self.reservations.values())
        found = Observation(None, read, failed, reservations={"ListReservations": answer})
        found = Observation(Unavailable("down")) if is_down else found
        run = new_run(settings, start.head, self.now, "")
        return start, reconcile(run, start.head, self.ledger.snapshot(start.head), found)

    def sync(self, after=HOUR, bus=None, **troubles):
        """Let time pass, unless this is the first sync, and sync."""
        self.now += after * bool(self.seen)
        start, commit = self.prepare(**troubles)
        write_commit(self.ledger, start, commit, bus=bus)
        records = {row.id: row.record() for rows in commit.snapshot.values() for row in rows}
        read = {
            id for id, watch in commit.head.reads.clusters.items() if not (watch.error or watch.held_since)
        }
        listed = None if commit.head.reads.listing.error else set(commit.head.reads.clusters)
        read = set() if listed is None else read
        self.seen.append(Seen(self.now, self.interval, records, read, listed, commit.head.known_reservations))
        self.events += [each.event() for each in commit.events]
        for incident in commit.change_set.incidents if commit.change_set else ():
            self.incidents[incident.incident_id] = incident
            self.opened_in.setdefault(incident.incident_id, len(self.seen) - 1)
            others = {incident.replacement_node_id} - {None, incident.node_id}
            self.successors.setdefault(incident.incident_id, set()).update(others)
        return commit

    def flap(self, node, syncs, after=HOUR, **options):
        for _ in range(syncs):
            self.change(node, state="ready" if self.records[node].state == "failed" else "failed")
            self.sync(after, **options)


class Story:
    def __init__(self, folder):
        self.folder, self.ledger, self.sites = folder, Ledger(FolderObjects(folder)), []
        self.configure()

    def configure(self, **settings):
        self.settings = HistorySettings(**settings)

    def site(self, cloud="aws", **fields):
        self.sites.append(Site(self.ledger, Scope(cloud, f"account{len(self.sites)}", "north"), **fields))
        return self.sites[-1]

    @property
    def now(self):
        return max(site.now for site in self.sites)

    def history(self, now=None):
        return History(self.ledger, self.settings, now or self.now)

    def compact(self, now=None, before=None, **options):
        ledger = Ledger(Watched(self.folder, before)) if before else self.ledger
        return compact(ledger, self.settings, now or self.now, **options)

    def crash_compacting(self, writes, **options):
        """Die before a write or a deletion, after so many. Returns whether it came to that."""
        done = count()

        def before(verb, key):
            if verb != "get" and next(done) >= writes:
                raise Crash

        try:
            self.compact(before=before, **options)
        except Crash:
            return True
        return False

    def stored(self, prefix=""):
        return [entry.key for entry in self.ledger.objects.entries(prefix)]

    def files(self):
        """The tables as Athena reads them: every object under each prefix, whatever the manifest says."""
        with duckdb.connect() as connection:
            return {
                name: sorted(map(repr, connection.read_parquet(paths, hive_partitioning=False).fetchall()))
                for name, table in TABLES.items()
                if (paths := [str(self.folder / key) for key in self.stored(table.prefix)])
            }

    def rebuilt_files(self):
        self.ledger.objects.delete(self.stored("tables/"))
        self.compact()
        return self.files()
