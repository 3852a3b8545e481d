"""The rules that change the real fleet, and what is true of it."""

from datetime import timedelta

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from gpufleet.clouds import cloud_named
from gpufleet_sim.world import habits_of

PICK = st.integers(0, 11)
STATES = st.sampled_from(["failed", "ready", "terminating", "provisioning", "maintenance"])
_MAX_CLUSTERS = 3


def choose(items, pick):
    return items[pick % len(items)] if items else None


class FleetChanges(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world, self.cloud, self.place = world, None, None
        self.machines, self.moved = {}, {}
        """Each instance id that there has been with its node, and when nodes first changed cluster."""
        self.maintained = set()
        """The machines that have been in maintenance."""
        self.is_settled = False
        """The store is known to equal the truth."""
        self.steady_since = None
        """The scope's time at the first of the latest syncs, if no change or fault has come since."""
        self._named = 0

    def truth(self):
        clusters = self.world.in_scope(self.cloud, *self.place)
        return {c.name: {(node.instance_id, node.state) for node in c.nodes} for c in clusters}

    def nodes_can_move(self):
        return self.cloud and cloud_named(self.cloud).traits.nodes_can_move

    def clusters_come_and_go(self):
        return self.cloud and not habits_of(self.cloud).is_one_cluster

    def changed(self):
        self.is_settled, self.steady_since = False, None
        self.machines |= {node.instance_id: node for node in self.world.nodes()}
        self.maintained |= {node.instance_id for node in self.world.nodes() if node.state == "maintenance"}

    def sound_cluster(self, pick, size):
        """A cluster that is made to have this many nodes, all ready."""
        if not self.world.clusters:
            self.create_cluster(size)
        cluster = choose(self.world.clusters, pick)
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
        several = self.clusters_come_and_go()
        if len(self.world.clusters) < (_MAX_CLUSTERS if several else 1):
            self._named += 1
            self.world.add_cluster(self.cloud, f"cluster-{self._named}" if several else self.place[0], nodes)
            self.changed()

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

    @precondition(nodes_can_move)
    @rule(pick=PICK, to=PICK)
    def move_node(self, pick, to):
        self.change_node(
            pick, lambda cluster, node: self.move(node, cluster, choose(self.world.clusters, to))
        )

    @rule(minutes=st.sampled_from([5, 1, 12, 16, 45]))
    def time_passes(self, minutes):
        self.world.now += timedelta(minutes=minutes)

    @rule(hours=st.sampled_from([3, 9, 26]))
    def hours_pass(self, hours):
        self.world.now += timedelta(hours=hours)

    @rule(minutes=st.sampled_from([10, 1, 90]))
    def clock_steps_back(self, minutes):
        self.world.now -= timedelta(minutes=minutes)
