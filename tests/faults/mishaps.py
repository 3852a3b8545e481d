"""State machines that add what people and other machines do: wrong clocks, stray syncs, edits and moves."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests.faults.auditor import INTERVAL
from tests.faults.fleet_changes import PICK
from tests.faults.pools import Pools

_YEAR = timedelta(days=365)
# Only OCI's sources can leave out some of a scope's clusters.
_FILTER = {"display_name": "cluster-1"}
_EXCLUDE = {"subcompartments": True, "exclude": ["unrelated"]}


class Mishaps(Pools):
    @rule(pick=PICK)
    def sync_a_year_ahead(self, pick):
        true_time = self.world.now = self.latest_time()
        self.fail_node(pick)
        self.world.now += _YEAR
        self.sync()
        self.while_the_clock_is_ahead()
        self.world.now = true_time
        warnings = [warning for _ in range(3) for warning in self.clean_sync(minutes=5).warnings]
        assert any("clock" in warning for warning in warnings), "no warning named the clock"
        assert self.auditor.time == self.world.now, "a wrong clock froze the scope's time"
        self.tally["wrong clocks"] += 1

    def while_the_clock_is_ahead(self):
        """The history machine compacts here."""

    @rule(pick=PICK, on_a_stack=st.booleans())
    def stray_sync_to_another_bus(self, pick, on_a_stack):
        self.bus_recovers()
        self.clean_sync(role="stack" if on_a_stack else "heir")
        self.replace_node(pick, "failed")
        self.backplane.buses.add("laptop")
        assert self._sync(fleet=self.rig.variant(self.cloud, bus="laptop")).ok, "a stray sync was refused"
        self.sync()
        self.tally["strays"] += 1

    @rule(is_narrower=st.booleans(), on_a_stack=st.booleans())
    def stray_sync_with_other_settings(self, is_narrower, on_a_stack):
        """It has a filter or a long interval, and an outage follows."""
        self.clean_sync(role="stack" if on_a_stack else "heir")
        is_narrower &= self._source_has(_FILTER)
        keys = {"source": _FILTER} if is_narrower else {"interval": "1d"}
        fleet = self.rig.variant(self.cloud, **keys)
        target, before = replace(self.target, sources=fleet.sources), dict(self.backplane.objects)
        result = self._sync(fleet=fleet, target=target)
        if on_a_stack:
            assert self.backplane.objects == before, "a stray sync changed a stack's store"
            assert ("filters" if is_narrower else "interval") in result.errors[0], "a refusal did not say why"
        else:
            assert result.outcome == "synced", "an edit of one's own config was refused"
        self.clean_sync(minutes=180)
        self.tally["strays"] += 1

    @rule()
    def retire_and_undo(self):
        if not self.auditor.time:  # Only a scope that has a head can be retired.
            self.weather.inject("denied")
            self._sync()
        self.changed()
        self.used.clear()
        for undo in (False, True):
            self.world.now += timedelta(minutes=1)
            self.fleet.retire(str(self.target.scope), undo=undo)
            self._audit(is_narrowed=True)
            kept = self.auditor.records or self.auditor.reservations or self.auditor.open_alerts
            assert not kept, "a retired scope kept something"
            if not undo:
                assert self._sync().outcome == "skipped", "a retired scope was synced"
        self.sync()
        self.tally["retirements"] += 1

    def _source_has(self, keys):
        return keys.keys() <= type(self.target.sources[0]).model_fields.keys()


class TwoScopes(Mishaps):
    """The source is edited, and at times leads to a second scope."""

    @rule(is_mistyped=st.booleans())
    def edit_the_source(self, is_mistyped):
        """With mistyped credentials the scope must go stale, and recover once they are corrected."""
        self.fleet.engine.targets(self.fleet.sources)
        self.settle()
        secret = self.rig.harnesses[self.cloud].folder / "copied"
        secret.write_text(self.server.secret(), encoding="utf-8")
        edits = {"credentials": f"file:{secret}{'-mistyped' * is_mistyped}"}
        fleet = self.rig.variant(self.cloud, edits | (_EXCLUDE if self._source_has(_EXCLUDE) else {}))
        for _ in range(2):
            targets, _ = fleet.engine.targets(fleet.sources)
            # A source that cannot be read may also lead to the second scope, so that one is remembered too.
            targets = [each for each in targets if each.scope == self.target.scope or not each.is_guess]
            assert [each.scope for each in targets] == [self.target.scope], "an edit forgot the scope"
            self._sync(minutes=16, fleet=fleet, target=targets[0])
        stale = ("sync.stale", str(self.target.scope))
        assert (stale in self.auditor.open_alerts.values()) == is_mistyped, "staleness was misjudged"
        self.sync()
        assert stale not in self.auditor.open_alerts.values(), "a corrected source stayed stale"
        self.tally["edits"] += 1

    @precondition(Pools.clusters_come_and_go)
    @rule(pick=PICK, home_first=st.booleans())
    def move_a_cluster_to_another_scope_and_back(self, pick, home_first):
        """On clouds whose ids name the scope, that is one cluster going and another coming."""
        cluster, source = self.sound_cluster(pick, 2), self.server.source()
        self.settle()
        field, key, here = next(
            (field, key, value)
            for field, value in zip(("account", "region"), self.place, strict=True)
            for key in source
            if source[key] == [value]
        )
        there = f"{here[:-1]}2"
        fleet = self.rig.variant(self.cloud, {key: [here, there]})
        targets = sorted(
            fleet.engine.targets(fleet.sources)[0], key=lambda each: each.scope == self.target.scope
        )
        first, second = targets[::-1] if home_first else targets
        for place in (there, here):
            setattr(cluster, field, place)
            self.changed()
            for _ in range(2):
                self.world.now += INTERVAL
                for target, other in ((first, second), (second, first)):
                    self._sync(minutes=0, fleet=fleet, target=target)
                    self.auditors[str(target.scope)].expect_removals_to_name(self.auditors[str(other.scope)])
                    counts = Counter(node.id for node in fleet.nodes())
                    assert max(counts.values()) == 1, "a node that moved was counted twice"
        assert not self.auditors[str(targets[0].scope)].records, "a cluster stayed in the scope that it left"
        self.sync()
        self.tally["moved clusters"] += 1
