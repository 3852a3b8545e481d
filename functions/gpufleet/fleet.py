"""The Python API. Heavy parts (cloud SDKs, DuckDB) load when a method first needs them."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from datetime import UTC, datetime, timedelta
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, Unpack

from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.config import Config, find_config, load_config, parse_config
from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet.errors import BusError, ConfigError, StoreError, UsageError
from gpufleet.filters import RECORD_STATES, RESERVATION_STATES, Choice, Filter, FilterArguments
from gpufleet.inventory import listing
from gpufleet.inventory.alerts import AlertRow, read_alerts
from gpufleet.inventory.event_log import EventLog
from gpufleet.inventory.known_names import KnownNames
from gpufleet.inventory.reservations import ReservationRow, past_reservations, read_reservations
from gpufleet.inventory.status import Status, read_status
from gpufleet.model.head import Head
from gpufleet.model.snapshot import PackedCluster
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import open_objects
from gpufleet.store.silences import Silence, new_silence, save_silence, silences_in_force
from gpufleet.support.logs import logger
from gpufleet.support.threads import results_of, run_each, start_each
from gpufleet.support.times import When, parse_time, parse_window
from gpufleet.support.values import did_you_mean
from gpufleet_schemas import Event
from gpufleet_schemas.base import in_utc

if TYPE_CHECKING:
    from gpufleet.access.check import Finding
    from gpufleet.history.queries import History, Report, Rows
    from gpufleet.history.tables.compactor import Compacted
    from gpufleet.repair import Fault
    from gpufleet.sync.discover import Target
    from gpufleet.sync.engine import Engine
    from gpufleet.sync.result import SyncResult

R = TypeVar("R")
Clock = Callable[[], datetime]

_PARALLEL_SCOPES = 16
_HEAD_START_SHARE = 0.25


class Fleet:
    def __init__(
        self,
        config: Config,
        *,
        clock: Clock | None = None,
        path: Path | None = None,
        stack: str | None = None,
    ) -> None:
        """`stack` is something that only this deployment has, and stands in for `path` on Lambda."""
        self.config = config
        self.path = path
        self._origin = stack or (path and f"{platform.node()} {path.resolve()}")
        self._clock = clock or (lambda: datetime.now(UTC))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, *, clock: Clock | None = None) -> "Fleet":
        """Read a config file: `path`, else `GPUFLEET_CONFIG`, else `gpufleet.toml` if there is one."""
        file = find_config(path)
        return cls(load_config(file) if file else parse_config({}, Path.cwd()), clock=clock, path=file)

    def now(self) -> datetime:
        return in_utc(self._clock())

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(open_objects(self.config.store))

    @cached_property
    def engine(self) -> "Engine":
        from gpufleet.delivery.bus import Bus
        from gpufleet.sync.engine import Engine

        bus = Bus(self.config.bus) if self.config.bus else None
        writer = sha256(os.fsencode(self._origin)).hexdigest()[:16] if self._origin else None
        return Engine(self.config, self.ledger, bus, self.now, writer)

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """The config's sources; with no config file, the current AWS profile's region."""
        if self.config.sources:
            return self.config.sources
        if self.path:
            raise ConfigError(f"{self.path}: there is no [[source]] to read")
        if table := cloud_named("aws").detect():
            return parse_config({"source": [table]}, Path.cwd(), "the AWS profile").sources
        raise ConfigError("no gpufleet.toml here, and no AWS profile with a region; run `gpufleet init`")

    def sync(
        self,
        *,
        only_due: bool = False,
        take_over: bool = False,
        on_result: Callable[["SyncResult", int], None] | None = None,
    ) -> list["SyncResult"]:
        """Sync every scope. A failed scope gives a result with `errors`, and does not raise.

        `only_due` skips discovered scopes that have always been empty and were read not long ago.
        `take_over` lets this config replace that of a deployed stack which is gone.
        `on_result` gets each result as it comes, with the number to expect.
        """
        from gpufleet.sync.result import SyncResult

        sources, began = self.sources, time.monotonic()
        targets, failures = self.engine.targets(sources)
        unserved = self.engine.courier.unserved().items()
        failures += [SyncResult(f"subscription {name}", "failed", errors=(why,)) for name, why in unserved]
        seconds = self.config.deadline.total_seconds() - (time.monotonic() - began)

        def report(result: SyncResult) -> SyncResult:
            if on_result:
                on_result(result, len(targets) + len(failures))
            return result

        def sync_one(target: "Target") -> SyncResult:
            if only_due and not self.engine.is_due(target):
                if self.engine.courier.subscriptions:  # A silence may have ended, or a target come back.
                    return report(self.engine.resend(target.scope))
                return report(SyncResult(str(target.scope), "skipped"))
            return report(self.engine.sync(target, seconds=seconds, role="heir" if take_over else "guest"))

        results = [*map(report, failures), *map(report, self.engine.end_abandoned(targets, failures))]
        borrowers = [each for each in targets if cloud_named(each.scope.cloud).traits.borrows_machines]
        started = start_each(sync_one, [each for each in targets if each not in borrowers], _PARALLEL_SCOPES)
        if borrowers:  # They go last if they can, to learn which of their machines the clouds hold.
            wait(started, seconds * _HEAD_START_SHARE)
            seconds = self.config.deadline.total_seconds() - (time.monotonic() - began)
            started += start_each(sync_one, borrowers, _PARALLEL_SCOPES)
        results += results_of(started)
        self._tidy_store(self.config.deadline.total_seconds() - (time.monotonic() - began))
        return results

    def resend(self, *, give_up: bool = False) -> list["SyncResult"]:
        """Send every scope's waiting events now. `give_up` stops offering those that were refused."""
        if not (self.config.bus or self.config.subscriptions):
            raise UsageError("there is no `bus` and no subscription in the config to send events to")
        return run_each(lambda scope: self.engine.resend(scope, give_up=give_up), self.ledger.scopes())

    def check(self) -> list["Finding"]:
        """Try every call of every source, the store and the bus."""
        from gpufleet.access.check import check

        return check(
            self.engine, self.sources, lambda read: self.known_names(read).config_problems(self.config)
        )

    def retire(self, scope: str, *, undo: bool = False) -> "SyncResult":
        """End a scope: publish the removal of its records, keep its history, and stop syncing it."""
        known = {str(each): each for each in self.ledger.scopes()}
        if scope not in known:
            raise UsageError(
                f"the store has no scope {scope!r}" + (f"; {did_you_mean(scope, known)}" if known else "")
            )
        if undo and not self.ledger.head(known[scope]).head.retired:
            raise UsageError(f"{scope} is not retired")
        return self.engine.retire(known[scope], undo=undo)

    def status(self, **filters: Unpack[FilterArguments]) -> Status:
        return read_status(self.ledger, self.config, self.now(), Filter.of(filters), self.known_names())

    def alerts(self, **filters: Unpack[FilterArguments]) -> list[AlertRow]:
        """The open alerts, worst first."""
        return read_alerts(self.ledger, self.now(), Filter.of(filters))

    def clusters(
        self, at: When | None = None, **filters: Unpack[FilterArguments]
    ) -> list[listing.ClusterRow]:
        return self._listed(listing.list_clusters, at, filters)

    def groups(self, at: When | None = None, **filters: Unpack[FilterArguments]) -> list[listing.GroupRow]:
        return self._listed(listing.list_groups, at, filters)

    def nodes(self, at: When | None = None, **filters: Unpack[FilterArguments]) -> list[listing.NodeRow]:
        return self._listed(listing.list_nodes, at, filters)

    def reservations(
        self, at: When | None = None, **filters: Unpack[FilterArguments]
    ) -> list[ReservationRow]:
        wanted = Filter.of(filters, RESERVATION_STATES)
        if at is None:
            return read_reservations(self.ledger, self.now(), wanted)
        history, time = self.history(), parse_time(at, self.now(), self.config.zone)
        return history.gathered(lambda: past_reservations(history.contents_at(time), time, wanted))

    def events(
        self,
        since: When | None = None,
        until: When | None = None,
        *,
        matching: EventFilter | None = None,
        **filters: Unpack[FilterArguments],
    ) -> list[Event]:
        """Committed events, oldest first. `matching` is what a subscription would choose."""
        return self.event_log(since, until, **filters).read(matching)

    def event_log(
        self, since: When | None = None, until: When | None = None, **filters: Unpack[FilterArguments]
    ) -> EventLog:
        """For following events: each `read()` returns those that are new."""
        start, end = parse_window(since, until, self.now(), self.config.zone)
        wanted = Filter.of(filters, RECORD_STATES + RESERVATION_STATES)
        return EventLog(self.ledger, wanted, start, None if until is None else end)

    def send_test_event(self, matching: EventFilter, subscription: str | None = None) -> Event:
        """Send one labelled event that the filter matches, by the bus if there is one. It is not stored."""
        named = next((each for each in self.config.subscriptions if each.name == subscription), None)
        if (bus := self.engine.bus) is None or (named and not named.is_deployable):
            return self.engine.courier.send_test(matching, named)
        event = sample_event(matching, self.now())
        bus.verify()
        if code := bus.send([event.model_dump_json().encode()])[0]:
            raise BusError(f"the bus {bus.name} refused the test event: {code}")
        return event

    def silence(self, duration: str | timedelta, reason: str, **filters: Unpack[FilterArguments]) -> Silence:
        """Keep alerts from people for a time such as "4h". With no filter, it covers the whole fleet."""
        Filter.of(filters)
        silence = new_silence(duration, reason, filters, self.now())
        save_silence(self.ledger.objects, silence, self.now())
        return silence

    def silences(self) -> list[Silence]:
        """Those in force."""
        return silences_in_force(self.ledger.objects, self.now())

    def end_silence(self, id: str) -> Silence:
        """What it held back, and is still open, is delivered within an interval."""
        known = {each.id: each for each in self.silences()}
        if id not in known:
            raise UsageError(f"no silence in force has the id {id!r}; `gpufleet silence --list` shows them")
        ended = known[id].model_copy(update={"ends_at": self.now()})
        save_silence(self.ledger.objects, ended, self.now())
        return ended

    def diff(self, before: When, after: When = "now", **filters: Unpack[FilterArguments]) -> "Rows":
        return self.history().diff(before, after, Filter.of(filters, RECORD_STATES + RESERVATION_STATES))

    def find(self, text: str) -> "Rows":
        """A node's life, by any id, hostname or IP that it had."""
        return self.history().find(text)

    def report(
        self,
        name: str,
        since: When | None = None,
        until: When | None = None,
        by: Choice = None,
        *,
        month: str | None = None,
        below: str | float | None = None,
        **filters: Unpack[FilterArguments],
    ) -> "Report":
        """A list of rows. Its `notes` say what they leave out or only estimate."""
        from gpufleet.history.reports import report_name

        of_reservations = {"reservations": RESERVATION_STATES, "upcoming": RECORD_STATES + RESERVATION_STATES}
        wanted = Filter.of(filters, of_reservations.get(report_name(name), RECORD_STATES))
        return self.history().report(name, since, until, by or (), month=month, below=below, wanted=wanted)

    def sql(self, query: str) -> "Rows":
        return self.history().sql(query)

    def html_report(
        self,
        since: When | None = None,
        until: When | None = None,
        by: Choice = None,
        *,
        month: str | None = None,
        **filters: Unpack[FilterArguments],
    ) -> str:
        """One self-contained page."""
        from gpufleet.history.html.page import render_page

        history = self.history()
        return history.gathered(lambda: render_page(history, since, until, by or (), month, filters))

    def compact(self, *, rebuild: bool = False) -> "Compacted":
        """Bring the history tables up to date and clean the store, as the deployed stack does by itself."""
        from gpufleet.history.tables.compactor import compact

        for head in self.ledger.sound_heads(Damage()):  # The compaction reports any damage.
            self._refuse_other_retention(head)
        return compact(self.ledger, self.config, self.now(), seconds=float("inf"), rebuild=rebuild)

    def repair(self, apply: bool = False) -> list["Fault"]:
        """Verify the whole store, and say what mends it and what is lost. Only `apply` writes anything."""
        from gpufleet.repair import repair

        return repair(self.ledger, self.config, self.now(), apply=apply)

    def known_names(self, live: Sequence[PackedCluster] = ()) -> KnownNames:
        """For telling a mistyped filter from one that matches nothing just now."""
        return KnownNames(self.ledger, self.sql, self.config.owner_in, live)

    def history(self) -> "History":
        from gpufleet.history.queries import History

        return History(self.ledger, self.config, self.now())

    def _listed(
        self,
        rows_of: Callable[[list[listing.ClusterView], Filter], R],
        at: When | None,
        filters: FilterArguments,
    ) -> R:
        wanted, damage = Filter.of(filters), Damage()
        if at is None:
            return damage.checked(
                rows_of(listing.current_views(self.ledger, self.now(), wanted, damage), wanted)
            )
        history = self.history()
        return history.gathered(lambda: rows_of([listing.ClusterView(*v) for v in history.at(at)], wanted))

    def _refuse_other_retention(self, head: Head) -> None:
        from gpufleet.sync.stack_settings import refuse_other_settings, shared_settings

        refuse_other_settings(head, {"retention": shared_settings(self.config)["retention"]})

    def _tidy_store(self, seconds: float) -> None:
        """A failure costs only space and the speed of queries, so it fails no sync."""
        from gpufleet.history.tables.upkeep import after_sync

        try:
            after_sync(self.ledger, self.config, self.now(), seconds, self._refuse_other_retention)
        except StoreError as error:
            logger.warning("warning: the store was not compacted: %s", error)
