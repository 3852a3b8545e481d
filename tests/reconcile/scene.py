"""Feeds `reconcile` observations that are written as short strings, with no cloud or store."""

import re
from datetime import UTC, datetime, timedelta

from gpufleet.config.sync import Settings
from gpufleet.model.head import Head
from gpufleet.model.observation import Observation, Unread
from gpufleet.model.snapshot import PackedCluster, packed
from gpufleet.reconcile import reconcile
from gpufleet.support.failures import Denied
from gpufleet.sync.engine import new_run
from gpufleet_schemas import Cluster, Group, Node

START = datetime(2027, 1, 1, tzinfo=UTC)
PLACE = {"cloud": "aws", "account": "111122223333", "region": "us-east-1"}
_NODE = re.compile(r"(?P<id>\w+)(?:@(?P<machine>[\w-]+))?(?::(?P<state>\w+))?(?:\+(?P<trait>\w+))?")


def node(text, cluster_id="c"):
    """`a` is a ready node on the machine `a`. In full: `id@machine:state+spot`; `@-` is no machine."""
    id, machine, state, trait = _NODE.fullmatch(text).groups()
    return Node(
        id=id,
        name=id,
        cluster_id=cluster_id,
        cluster_name=cluster_id,
        group="g",
        instance_id=None if machine == "-" else machine or id,
        state=state or "ready",
        gpu_count=8,
        dynamic=trait == "dynamic",
        purchase_option="spot" if trait == "spot" else "on_demand",
        **PLACE,
    )


def cluster(nodes, desired=None, state="ready", id="c"):
    """A cluster with one group. `nodes` are as `node` reads them, with spaces between."""
    record = Cluster(id=id, name=id, kind="hyperpod", native_id=id, state=state, **PLACE)
    group = Group(id=f"{id}/g", name="g", cluster_id=id, cluster_name=id, desired_nodes=desired, **PLACE)
    members = [node(text, id) for text in nodes.split()]
    return PackedCluster(packed(record), {"g": packed(group)}, {each.id: packed(each) for each in members})


def snapshot(*clusters):
    return {each.cluster.id: each for each in clusters}


def seen(*clusters, unread=(), dead=(), excluded=()):
    failures = {id: Unread(id, Denied("no")) for id in unread}
    return Observation(read=snapshot(*clusters), unread=failures, dead=set(dead), excluded=set(excluded))


def unlisted():
    return Observation(error=Denied("no"))


def events_of(commit):
    return [each.event() for each in commit.events]


class Scene:
    def __init__(self):
        self.head = Head("/".join(PLACE.values()))
        self.snapshot, self.now, self.incidents = {}, START, {}

    def sync(self, observation, minutes=5):
        self.now += timedelta(minutes=minutes)
        run = new_run(Settings(), self.head, self.now, "store")
        given = self.head, self.snapshot, observation
        before = repr(given)
        commit = reconcile(run, *given)
        assert repr(given) == before, "reconcile changed an argument"
        self.head, self.snapshot = commit.head, commit.snapshot
        if commit.change_set:
            self.incidents |= {incident.incident_id: incident for incident in commit.change_set.incidents}
        return commit

    def events(self, observation, minutes=5):
        return [f"{event.name} {event.subject}" for event in events_of(self.sync(observation, minutes))]
