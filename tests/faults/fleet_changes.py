"""The rules that change the real fleet, and what is true of it."""

from datetime import timedelta

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from gpufleet.clouds import cloud_named
from gpufleet_sim.world import habits_of

PICK = st.integers(0, 11)
STATES = st.sampled_from(["failed", "ready", "terminating", "provisioning", "maintenance"])
LONE = "unclustered"
_MAX_CLUSTERS = 3
"""Of managed clusters, and of the other kinds together."""


def choose(items, pick):
    return items[pick % len(items)] if items else None


def kind_of(cluster):
    """The owner of its plain machines; None for a managed cluster."""
    return cluster.traits.get("kind")


class FleetChanges(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world, self.cloud, self.server, self.place = world, None, None, None
        self.machines, self.moved = {}, {}
        """Each instance id that there has been with its node, and when nodes first changed cluster."""
        self.maintained = set()
        """The machines that have been in maintenance."""
        self.used = set()
        """The clusters of which the store has held a node."""
        self.is_settled = False
        """The store is known to equal the truth."""
        self.steady_since = None
        """The scope's time at the first of the latest syncs, if no change or fault has come since."""
        self._named = 0

    def truth(self):
        """The clusters that the cloud can show, by name. One that is made from tags goes with its nodes."""
        return {
            each.name: each
            for each in self.world.in_scope(self.cloud, *self.place)
            if each.nodes
            or kind_of(each) in (None, *self.server.shown_while_unused)
            or (self.is_pool(each) and each in self.used)
        }

    def expect_fleet_in(self, records, otherwise):
        truth, here = self.truth(), self.world.in_scope(self.cloud, *self.place)
        stored = {record["name"]: {} for record in records if record["record_type"] == "cluster"}
        for node in (record for record in records if record["record_type"] == "node"):
            stored[node["cluster_name"]][node["instance_id"]] = node["state"]
        # A sync that was not clean may have seen a machine of a pool that has none now.
        truth |= {each.name: each for each in here if self.is_pool(each) and each.name in stored}
        assert stored.keys() == truth.keys(), f"{otherwise}: it has {[*stored]}, not {[*truth]}"
        for name, cluster in truth.items():
            states = {node.instance_id: self._states_shown(cluster, node) for node in cluster.nodes}
            is_alike = stored[name].keys() == states.keys() and all(
                s in states[id] for id, s in stored[name].items()
            )
            assert is_alike, f"{otherwise}: {name} has {stored[name]}, not {states}"
            if self.is_pool(cluster) and not cluster.traits.get("autoscaled"):
                sizes = [
                    r["desired_nodes"]
                    for r in records
                    if r["record_type"] == "group" and r["cluster_name"] == name
                ]
                is_emptied = (
                    cluster.state == "terminating" and kind_of(cluster) in self.server.emptied_while_deleted
                )
                size = 0 if is_emptied else cluster.groups[0].desired
                assert sizes == [size], f"{otherwise}: {name} wants {sizes}, not {size}"
        self.used |= {each for each in truth.values() if each.nodes}

    def _states_shown(self, cluster, node):
        states = {node.state, self.server.shown_as.get((kind_of(cluster), node.state), node.state)}
        # A machine that starts again after maintenance may count as in maintenance until it is up.
        is_restarting = node.state == "provisioning" and node.instance_id in self.maintained
        return states | {"maintenance"} if is_restarting else states

    def has_machines(self):
        return self.server and self.server.machine_kinds

    def is_pool(self, cluster):
        return kind_of(cluster) and kind_of(cluster) in (self.server.pool_kind, self.server.machine_kinds[0])

    def is_steady(self, cluster):
        """Whatever launches machines by tags alone, such as Slurm or Ray, may end them at will."""
        return kind_of(cluster) in (None, LONE) or self.is_pool(cluster)

    def can_move(self, source, target):
        traits = cloud_named(self.cloud).traits
        if kind_of(source) and kind_of(target):
            return True
        return traits.nodes_can_move and (traits.lists_managed_machines or kind_of(source) == kind_of(target))

    def nodes_can_move(self):
        return self.cloud and cloud_named(self.cloud).traits.nodes_can_move

    def clusters_come_and_go(self):
        return self.cloud and not habits_of(self.cloud).is_one_cluster

    def changed(self):
        self.is_settled, self.steady_since = False, None
        self.machines |= {node.instance_id: node for node in self.world.nodes()}
        self.maintained |= {node.instance_id for node in self.world.nodes() if node.state == "maintenance"}

    def add_cluster(self, nodes, kind=None, **traits):
        self._named += 1
        name = (
            LONE
            if kind == LONE
            else f"cluster-{self._named}"
            if self.clusters_come_and_go()
            else self.place[0]
        )
        cluster = self.world.add_cluster(
            self.cloud, name, nodes, **traits, **({"kind": kind} if kind else {})
        )
        self.changed()
        return cluster

    def sound_cluster(self, pick, size, *kinds):
        """A cluster, of one of these kinds if any are given, that is made to have this many ready nodes."""
        found = [c for c in self.world.clusters if (kind_of(c) in kinds if kinds else self.is_steady(c))]
        cluster = choose(found, pick) or self.add_cluster(size, choose(kinds, pick))
        cluster.state = "ready"
        self.world.resize(cluster, size)
        for node in cluster.nodes:
            self.world.recover(node)
        self.changed()
        return cluster

    def move(self, node, source, target):
        self.world.remove(source, node)
        target.groups[0].nodes.append(node)
        self.moved.setdefault(node, self.world.now)
        self.changed()

    def change_node(self, pick, change):
        if chosen := choose([(c, node) for c in self.world.clusters for node in c.nodes], pick):
            change(*chosen)
            self.changed()

    def change_cluster(self, pick, change):
        if cluster := choose(self.world.clusters, pick):
            change(cluster)
            self.changed()

    @rule(nodes=st.integers(0, 4))
    def create_cluster(self, nodes):
        most = _MAX_CLUSTERS if self.clusters_come_and_go() else 1
        if sum(not kind_of(each) for each in self.world.clusters) < most:
            self.add_cluster(nodes)

    @precondition(has_machines)
    @rule(pick=PICK, nodes=st.integers(0, 4))
    def create_machines(self, pick, nodes):
        kind, present = (
            choose(self.server.machine_kinds, pick),
            [*filter(None, map(kind_of, self.world.clusters))],
        )
        if len(present) < _MAX_CLUSTERS and not (kind == LONE and LONE in present):
            self.add_cluster(nodes, kind)

    @precondition(clusters_come_and_go)
    @rule(pick=PICK, announced=st.booleans())
    def delete_cluster(self, pick, announced):
        def delete(cluster):
            if announced and cluster.state != "terminating":
                cluster.state = "terminating"
            else:
                self.world.clusters.remove(cluster)

        self.change_cluster(pick, delete)

    @rule(pick=PICK, size=st.integers(0, 5), state=st.sampled_from(["ready", "provisioning"]))
    def resize(self, pick, size, state):
        self.change_cluster(pick, lambda cluster: self.world.resize(cluster, size, state=state))

    @rule(pick=PICK, team=st.sampled_from(["vision", "speech"]))
    def relabel(self, pick, team):
        self.change_cluster(pick, lambda cluster: cluster.labels.update(team=team))

    @rule(pick=PICK, state=STATES)
    def set_state(self, pick, state):
        self.change_node(pick, lambda cluster, node: setattr(node, "state", state))

    @rule(pick=PICK)
    def fail_node(self, pick):
        self.change_node(pick, lambda cluster, node: self.world.fail(node))

    @rule(pick=PICK, state=STATES)
    def replace_node(self, pick, state):
        self.change_node(pick, lambda cluster, node: self.world.replace(cluster, node, state))

    @rule(pick=PICK)
    def lose_node(self, pick):
        self.change_node(pick, self.world.remove)

    @rule(pick=PICK, to=PICK)
    def move_node(self, pick, to):
        def move(source, node):
            if target := choose([each for each in self.world.clusters if self.can_move(source, each)], to):
                self.move(node, source, target)

        self.change_node(pick, move)

    @rule(minutes=st.sampled_from([5, 1, 12, 16, 45]))
    def time_passes(self, minutes):
        self.world.now += timedelta(minutes=minutes)

    @rule(hours=st.sampled_from([3, 9, 26]))
    def hours_pass(self, hours):
        self.world.now += timedelta(hours=hours)

    @rule(minutes=st.sampled_from([10, 1, 90]))
    def clock_steps_back(self, minutes):
        self.world.now -= timedelta(minutes=minutes)
