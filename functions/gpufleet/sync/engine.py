"""The pipeline that the CLI, the Python API and the Lambda handler all run."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from math import inf

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Reader
from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.config import Config
from gpufleet.config.sync import Settings
from gpufleet.delivery.bus import Bus
from gpufleet.delivery.courier import Courier
from gpufleet.delivery.publish import give_up_set_aside, publish
from gpufleet.errors import GpufleetError, StoreError
from gpufleet.model.evidence import Evidence
from gpufleet.model.head import Head
from gpufleet.model.observation import Observation, Run
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Snapshot
from gpufleet.reconcile import Commit, reconcile, reconcile_faults, reconcile_handover
from gpufleet.reconcile.clock import with_clock_corrected
from gpufleet.reconcile.verdicts import news_in
from gpufleet.store.evidence import read_evidence
from gpufleet.store.layout import CHANGES, SNAPSHOTS, CommitName
from gpufleet.store.ledger import HeadAt, Ledger
from gpufleet.support.deadlines import deadline, remaining
from gpufleet.support.failures import CloudError, as_bug
from gpufleet.support.logs import logger
from gpufleet.support.memory import release_freed_memory
from gpufleet.support.threads import run_each
from gpufleet.support.values import counted
from gpufleet.sync.abandoned import abandoned_scopes, abandonment, is_unfinished
from gpufleet.sync.commit import write_commit
from gpufleet.sync.discover import Sessions, Target, discover, dropped_error, merge
from gpufleet.sync.lending import lend, withdraw_loans
from gpufleet.sync.observe import observe
from gpufleet.sync.result import SyncResult
from gpufleet.sync.stack_settings import ForeignSyncError, Role, with_stack_settings

_DISCOVERY_SHARE = 0.5
_MANY_NODES = 5000
_EARLY_PUBLISHING_SHARE = 0.1


def new_run(
    settings: Settings, head: Head, now: datetime, store_address: str, discovered: bool = False
) -> Run:
    cloud = cloud_named(head.where.cloud)
    # Guard: a scope's time never runs backwards.
    began = max(now, head.time or now)
    name = CommitName(head.where, head.chain.sequence + 1, began, os.urandom(8).hex())
    return Run(
        scope=name.scope,
        id=name.run_id,
        time=name.time,
        clock_time=now,
        interval=settings.interval,
        idle_interval=settings.idle_interval if discovered else settings.interval,
        shortfall_after=settings.shortfall_after,
        shortfall_tolerance=settings.shortfall_tolerance,
        critical_share=settings.critical_share,
        maintenance_after=settings.maintenance_after,
        warn_before=settings.warn_before,
        supplies={operation.name: operation.supplies for operation in cloud.operations},
        traits=cloud.traits,
        console_url=cloud.console_url,
        store_address=store_address,
        snapshot_key=name.key(SNAPSHOTS),
        change_set_key=name.key(CHANGES),
    )


class Engine:
    def __init__(
        self,
        settings: Config,
        ledger: Ledger,
        bus: Bus | None,
        clock: Callable[[], datetime],
        writer: str | None = None,
    ) -> None:
        """`writer` is what `Head.writer` says of the scopes that this syncs."""
        self.writer = writer
        self.settings, self.ledger, self.bus = settings, ledger, bus
        self.sessions = Sessions()
        self.now = clock
        self.courier = Courier(settings, ledger, clock)

    def targets(self, sources: Sequence[Source]) -> tuple[list[Target], list[SyncResult]]:
        """The scopes of these sources, and a failed result for each source or scope that must wait."""
        seconds = self.settings.deadline.total_seconds() * _DISCOVERY_SHARE

        def find(source: Source) -> tuple[list[Target], CloudError | StoreError | None]:
            try:
                with deadline(seconds, ends_stragglers=True):
                    return discover(self.ledger, self.sessions, source, sources, self.now())
            except StoreError as error:
                return [], error

        targets, failures, unknown = [], [], []
        for source, (found, error) in zip(sources, run_each(find, sources), strict=True):
            targets += found
            # A listed source's known scopes are about to report the same cause themselves.
            if error and (source.discovers or not found):
                failures.append(SyncResult(source.label, "failed", errors=(str(error),)))
            if error and all(target.is_guess for target in found):
                unknown.append(source)
        safe = []
        for target in merge(targets):
            if lacking := next(filter(target.may_need, unknown), None):
                reason = f"not synced until the scopes of the {lacking.label} are known."
                failures.append(SyncResult(str(target.scope), "failed", errors=(reason,)))
            else:
                safe.append(target)
        return safe, failures

    def is_due(self, target: Target) -> bool:
        """False for a scope that has never held a cluster and was read not long ago."""
        if not target.discovered:
            return True
        try:
            with deadline(self.settings.deadline.total_seconds() * _DISCOVERY_SHARE):
                head = self.ledger.head(target.scope).head
        except StoreError:
            return True  # Its sync will report this.
        if (
            head.reads.ever_held_clusters
            or head.left_out
            or head.unpublished(self.settings.bus)
            or head.reads.errors
            or head.reads.listing.read_at is None
        ):
            return True
        waited = self.now() - head.reads.listing.read_at
        return not timedelta(0) <= waited < self.settings.idle_interval - self.settings.interval / 2

    def sync(
        self,
        target: Target,
        *,
        requested_at: datetime | None = None,
        seconds: float = inf,
        role: Role = "guest",
    ) -> SyncResult:
        """Sync a scope, unless another sync began after `requested_at`. `seconds` cuts the deadline."""
        return self._reported(target.scope, partial(self._sync, target, requested_at, role), seconds)

    def resend(self, scope: Scope, *, give_up: bool = False) -> SyncResult:
        """Publish what is waiting without reading the cloud. `give_up` first drops what has been refused."""

        def work(start: HeadAt) -> tuple[HeadAt, SyncResult]:
            dropped = give_up_set_aside(self.ledger, self.bus, start) if give_up and self.bus else []
            notes = tuple(f"gave up publishing event {each.number} ({each.event.name})." for each in dropped)
            notes += tuple(self.courier.give_up(start.head) if give_up else ())
            at = self.ledger.head(scope) if dropped else start
            return at, SyncResult(str(scope), "skipped", warnings=notes)

        return self._reported(scope, work)

    def retire(self, scope: Scope, *, undo: bool = False) -> SyncResult:
        """Remove a scope's records and end its alerts, or let a retired one be synced again."""

        def work(start: HeadAt) -> tuple[HeadAt, SyncResult]:
            withdraw_loans(self.ledger, start.head)
            run, previous = self._run(start.head), self.ledger.snapshot(start.head)
            found = Observation(excluded={*previous, *start.head.reads.excluded}, is_retirement=True)
            at, result = self._commit(
                start, reconcile(run, replace(start.head, retired=not undo), previous, found)
            )
            if at.head.retired == undo:
                error = "a sync committed at the same moment, so nothing was changed. Run this again."
                result = SyncResult(at.head.scope, "failed", errors=(error,))
            return at, result

        return self._reported(scope, work)

    def end_abandoned(
        self, targets: Sequence[Target], failures: Sequence[SyncResult], cloud: str | None = None
    ) -> list[SyncResult]:
        """End the alerts of the scopes that this writer has synced, and that its config no longer leads to.

        The arguments are what `targets` found. A stack names its `cloud`, and also takes the scopes that
        were last synced before writers were noted.
        """
        ours, labels = {self.writer, *[None] * bool(cloud)}, {failure.scope for failure in failures}
        sources = self.settings.sources
        unsure = [source for source in sources if source.label in labels]
        synced = labels | {str(target.scope) for target in targets}

        def may_be_synced(scope: Scope) -> bool:
            is_unsure = any(source.may_cover(scope) for source in unsure)
            return cloud not in (None, scope.cloud) or str(scope) in synced or is_unsure

        def has_backlog(head: Head) -> bool:
            return bool(
                head.unpublished(self.bus.name) if self.bus else any(self.courier.waiting(head).values())
            )

        def work(start: HeadAt) -> tuple[HeadAt, SyncResult]:
            head = start.head
            if not (head.writer in ours and is_unfinished(self.ledger, sources, head)):
                return start, SyncResult(head.scope, "skipped")
            at, result = self._commit(start, abandonment(self.ledger, sources, self._run(head), head))
            if result.outcome == "synced":
                withdraw_loans(self.ledger, head)
            note = "it has left the config, so its alerts were ended. `gpufleet retire` ends its records."
            notes = () if at.head.left_out else (note,)
            return at, SyncResult(head.scope, "skipped", packed_events=result.packed_events, warnings=notes)

        with deadline(self.settings.deadline.total_seconds() * _EARLY_PUBLISHING_SHARE):
            scopes = (
                abandoned_scopes(self.ledger, sources, ours, may_be_synced, has_backlog)
                if self.writer
                else []
            )
        return run_each(lambda scope: self._reported(scope, work), scopes)

    def reader_of(self, target: Target, caller: Caller) -> Callable[[], Reader]:
        """A function that opens a fresh reader of the scope each time it is called."""
        catalogue = Catalogue(target.scope.cloud, self.settings.machine_types)
        session = cache(lambda: self.sessions.of(target.sources[0]))

        def open_reader() -> Reader:
            if target.dropped:
                raise dropped_error(target.scope)
            return session().reader(target.scope, caller, catalogue)

        return open_reader

    def _sync(
        self, target: Target, requested_at: datetime | None, role: Role, start: HeadAt
    ) -> tuple[HeadAt, SyncResult]:
        head, cloud = start.head, cloud_named(target.scope.cloud)
        if head.retired:
            is_named = not (target.discovered or target.dropped)
            note = ("it is retired; take it out of the config.",) if is_named else ()
            return start, SyncResult(head.scope, "skipped", warnings=note)
        evidence = read_evidence(self.ledger.objects, target.scope) if cloud.traits.takes_evidence else ()
        news = news_in(evidence, head.health.verdicts, self.now())
        # A sync that began after the request has answered it, even if it could not read everything.
        if requested_at and head.time and requested_at < head.time <= self.now() and not news:
            return start, SyncResult(head.scope, "skipped")
        head = replace(head, left_out=False)
        head = with_stack_settings(head, self.settings, target.sources, role, self.writer)
        head = with_clock_corrected(head, self.now(), self.settings.interval, evidence)
        known, first = None, SyncResult(head.scope, "synced")
        if faults := [each for each in news if each.fault]:
            start, first, known = self._announce_faults(start, head, faults)
            if first.outcome == "superseded":
                return start, first
            head = start.head
        run = self._run(head, target.discovered)
        previous, found = observe(self.ledger, self.settings, self.reader_of, target, run, head, known)
        found = replace(found, evidence=evidence)
        if cloud.traits.borrows_machines:
            found, handed, takers, since = lend(self.ledger, head, previous, found, run.time, run.interval)
            if handed:
                # As of when the cloud began to count them, so that history has no hour twice.
                earlier = self._run(head, at=min(since or run.time, run.time))
                commit = reconcile_handover(
                    replace(earlier, clock_time=run.clock_time), head, previous, handed, takers
                )
                start, first = self._commit(start, commit)
                if first.outcome == "superseded":
                    return start, first
                head, previous, run = start.head, commit.snapshot, self._run(start.head, at=run.clock_time)
        if sum(len(held.nodes) for held in found.read.values()) >= _MANY_NODES:
            release_freed_memory()  # A storm's events need the room that the cloud's replies took.
        # Guard: a sync builds on the head that it read before fetching.
        commit = reconcile(run, head, previous, found)
        at, result = self._commit(start, commit)
        if errors := commit.head.reads.errors:
            result = replace(result, outcome="failed" if found.error else "partial", errors=errors)
        events = [*first.packed_events, *result.packed_events]
        return at, replace(result, packed_events=events, published=first.published)

    def _announce_faults(
        self, start: HeadAt, head: Head, faults: Sequence[Evidence]
    ) -> tuple[HeadAt, SyncResult, Snapshot]:
        """Commits and publishes reported faults, as of the first of them, without waiting for the cloud."""
        run = replace(self._run(head, at=min(faults[0].time, self.now())), clock_time=self.now())
        commit = reconcile_faults(run, head, self.ledger.snapshot(head), faults)
        at, result = self._commit(start, commit)
        if result.packed_events:
            with deadline(remaining() * _EARLY_PUBLISHING_SHARE):
                result = replace(result, published=self._send(at, start.head.chain.last_event)[0])
        return at, result, commit.snapshot

    def _run(self, head: Head, discovered: bool = False, at: datetime | None = None) -> Run:
        address = self.ledger.objects.address("").rstrip("/")
        return new_run(self.settings, head, at or self.now(), address, discovered)

    def _commit(self, start: HeadAt, commit: Commit) -> tuple[HeadAt, SyncResult]:
        at = write_commit(self.ledger, start, commit, bus=self.settings.bus)
        if at.head.run_id != commit.head.run_id:
            note = "another sync committed first, so this one's read was discarded."
            return at, SyncResult(at.head.scope, "superseded", warnings=(note,))
        return at, SyncResult(
            at.head.scope,
            "synced",
            clusters=len(commit.snapshot),
            nodes=sum(len(held.nodes) for held in commit.snapshot.values()),
            packed_events=commit.events,
            warnings=(*at.head.reads.warnings, *map(str, at.head.reads.blind_spots)),
        )

    def _send(self, at: HeadAt, since: int) -> tuple[int, int, list[str]]:
        """To the bus, or else to the subscriptions: how many events went, how many wait, and the errors."""
        if not self.bus:
            return self.courier.deliver(at.head, since)
        sent, waiting, problem = publish(self.ledger, self.bus, at)
        unsent = f"{counted(waiting, 'event')} unpublished, to be retried by the next sync: {problem}"
        return sent, waiting, [unsent] if waiting else []

    def _reported(
        self, scope: Scope, work: Callable[[HeadAt], tuple[HeadAt, SyncResult]], seconds: float = inf
    ) -> SyncResult:
        """Read the head before anything else, do the work, and publish whatever came of it."""
        began, at, since = time.monotonic(), None, 0
        with deadline(min(seconds, self.settings.deadline.total_seconds()), ends_stragglers=True):
            try:
                at = self.ledger.head_unless_lost(scope)
                since = at.head.chain.last_event
                # Guard: a subscription is enrolled before the commit.
                self.courier.enrol(at.head)
                at, result = work(at)
            except ForeignSyncError as error:
                return SyncResult(str(scope), "failed", errors=(str(error),))
            except Exception as error:  # Whatever one scope meets must not stop the others.
                cause = error if isinstance(error, GpufleetError) else as_bug(error)
                result = SyncResult(str(scope), "failed", errors=(str(cause),))
            if at:
                if len(result.packed_events) >= _MANY_NODES:
                    release_freed_memory()
                sent, waiting, errors = self._send(at, since)
                result = replace(
                    result,
                    published=result.published + sent,
                    unpublished=waiting,
                    errors=(*result.errors, *errors),
                )
        stale = at is not None and any(alert.name == "sync.stale" for alert in at.head.health.alerts)
        result = replace(result, stale=stale, seconds=time.monotonic() - began)
        logger.debug("%s sync: %s in %.2f s", scope, result.outcome, result.seconds)
        return result
