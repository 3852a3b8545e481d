"""The state machine that adds what befalls only the machines outside managed clusters."""

from contextlib import contextmanager

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from tests.faults.auditor import RESOLUTIONS, is_record_event, name_of
from tests.faults.fleet_changes import LONE, PICK, choose
from tests.faults.machine import Syncs

_FAULTS = st.sampled_from(["denied", "html"])


class Pools(Syncs):
    @initialize()
    def start(self):
        super().start()
        if self.has_machines():
            self.add_cluster(3, self.server.pool_kind)
            self.add_cluster(1, LONE)

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, fault=_FAULTS, sizes=st.lists(st.sampled_from([4, 0, 1, 6]), min_size=1, max_size=2))
    def resize_while_the_sizes_call_fails(self, pick, fault, sizes):
        pool = self._sound_pool(pick, 5)
        self.settle()
        with self._quietly(pool):
            for size in sorted(sizes, reverse=True):  # Down and up again may look like a replacement.
                self.world.resize(pool, size)
                self.changed()
                for _ in range(1 if size > 3 else 2):  # A steep fall is held at first.
                    self._sync_without_sizes(fault)
            self.settle()
        self.tally["unseen resizes"] += 1

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, lost=st.sampled_from([1, 2]), is_unsized=st.booleans())
    def lose_machines_of_a_pool(self, pick, lost, is_unsized):
        """Perhaps all of them. With no size to tell a loss from a scale-down, it must still be seen short."""
        pool = self._sound_pool(pick, 2)
        self.settle()
        before = len(self._incidents_of(pool))
        del pool.groups[0].nodes[:lost]
        self.changed()
        if is_unsized:
            self._sync_without_sizes("denied")
        self.settle()
        assert is_unsized or len(self._incidents_of(pool)) == before + lost, "a loss opened no incident"
        self.tally["losses"] += 1

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, is_spot=st.booleans(), is_unsized=st.booleans())
    def churn(self, pick, is_spot, is_unsized):
        """A spot or autoscaled pool comes, has its machines taken away and replaced, shrinks and goes."""
        kind = self.server.pool_kind if is_spot and pick % 2 else self.server.machine_kinds[0]
        pool = self.add_cluster(4, kind, autoscaled=not is_spot)
        pool.groups[0].purchase_option = "spot" if is_spot else "on_demand"
        self.settle()
        with self._quietly(pool):
            for change in (
                lambda: self.world.replace(pool, pool.nodes[0], "provisioning"),
                lambda: self.world.remove(pool, pool.nodes[1]),
                lambda: self.world.resize(pool, 1),
            ):
                change()
                self.changed()
                self._sync_without_sizes("denied") if is_unsized else self.clean_sync(minutes=8)
            self.world.clusters.remove(pool)
            self.changed()
            self.settle()
        self.tally["churns"] += 1

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, joins=st.booleans())
    def change_the_owner_of_a_failed_machine(self, pick, joins):
        """A lone machine joins a pool, or the reverse."""
        source, target = (self.sound_cluster(0, 1, LONE), self._sound_pool(pick, 2))[:: 1 if joins else -1]
        self.settle()
        self.world.fail(node := source.nodes[0])
        self.changed()
        self.settle()
        self.move(node, source, target)
        source.groups[0].desired -= 1
        target.groups[0].desired += 1
        self.sync()
        told = [e for e in self.auditor.new_events if is_record_event(e) and name_of(e).startswith("node.")]
        assert [name_of(event) for event in told] == ["node.changed"], "a change of owner was no move"
        its = [id for id, each in self.auditor.incidents.items() if each["instance_id"] == node.instance_id]
        [open] = [id for id in its if not self.auditor.incidents[id]["closed_at"]]
        self.world.recover(node)
        self.changed()
        self.sync()
        assert self.auditor.incidents[open]["repair_minutes"] is not None, "an incident did not follow a move"
        self.tally["changes of owner"] += 1

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, look=st.sampled_from([1, 2]))
    def sync_while_the_pages_of_machines_shift(self, pick, look):
        """One look misses every other machine. There is a second only if one is really gone."""
        pool = self._sound_pool(pick, 3)
        self.settle()
        if look == 2:
            self.world.resize(pool, 2)
            self.changed()
        self.weather.omit(self.server.machines_call, None, range(pick % 2, 99, 2), [look])
        self._sync()
        assert not self.auditor.is_holding, "what only one look missed was held"
        self.tally["missed machines"] += 1

    @precondition(Syncs.has_machines)
    @rule(pick=PICK, fault=_FAULTS | st.just("omitted"), size=st.sampled_from([2, 0]))
    def sync_while_the_pages_of_pools_fail(self, pick, fault, size):
        """A page after the first is lost, or one look misses the pools."""
        pool = self._sound_pool(pick, 2)
        for each in (2, size):
            self.world.resize(pool, each)
            self.changed()
            self.settle()
        if fault == "omitted":
            self.weather.omit(self.server.sizes_call, None, range(len(self.world.clusters)), [1])
        else:
            self.weather.empty_pages = True
            self.weather.inject(fault, self.server.sizes_call, skip=1)
        assert self._sync().outcome == "synced", "the sizes failed a sync"
        self.tally["missed pools"] += 1

    def _sound_pool(self, pick, size):
        return self.sound_cluster(
            pick, size, choose([self.server.pool_kind, self.server.machine_kinds[0]], pick)
        )

    def _sync_without_sizes(self, fault):
        self.weather.inject(fault, self.server.sizes_call)
        assert self._sync(minutes=8).outcome == "synced", "the sizes failed a sync"

    def _incidents_of(self, cluster):
        return {id for id, each in self.auditor.incidents.items() if each["cluster_name"] == cluster.name}

    @contextmanager
    def _quietly(self, cluster):
        incidents, first = self._incidents_of(cluster), len(self.auditor.events)
        yield
        assert self._incidents_of(cluster) == incidents, "a planned change opened an incident"
        for event in self.auditor.events[first:]:
            data = event["data"]
            is_loud = name_of(event) in RESOLUTIONS.values() or data["severity"] != "info"
            is_raised = is_loud and name_of(event) not in RESOLUTIONS and cluster.name in data["clusters"]
            assert not is_raised, f"a planned change raised something: {data['summary']}"
