"""Mends one scope: its chain, then its head and its time."""

import os
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise

from gpufleet.config import Config
from gpufleet.errors import DamageError
from gpufleet.history.tables.manifest import HeadNote, Manifest
from gpufleet.model.change_set import FORMAT, ChangeSetHeader
from gpufleet.model.clock import Clock, Leap, Rewind, no_later_than
from gpufleet.model.head import FIRST_BUS, Chain, Cursor, Head, Health, Reads
from gpufleet.model.reservations import ANY_OPERATION, reserved_anyhow
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import Contents
from gpufleet.reconcile.clock import is_behind, rewound
from gpufleet.repair.chain import ChainRepair, last_event_of
from gpufleet.repair.draft import Fault
from gpufleet.repair.state import health_after, reads_at
from gpufleet.store.evidence import read_evidence
from gpufleet.store.formats import pack
from gpufleet.store.layout import CHANGES, CommitName, head_key
from gpufleet.store.ledger import Ledger
from gpufleet.support.times import midnight
from gpufleet.support.values import counted
from gpufleet.sync.commit import with_overflow_key

# Change sets that were lost with the head may have left no trace, so numbering skips far past them.
_SKIPPED_SEQUENCES = 1000
_SKIPPED_EVENTS = 1_000_000


def mend_scope(
    ledger: Ledger, scope: Scope, config: Config, manifest: Manifest, now: datetime
) -> tuple[list[Fault], bool]:
    """What was wrong, and whether the tables must be rebuilt. The ledger's objects are a draft."""
    found, problem = _what_is_left(ledger, scope)
    if not (found or problem):
        return [], False  # Its first sync has yet to commit.
    chain = ChainRepair(ledger, found or Head(str(scope)), config)
    chain.survey()
    newest = found.chain.change_set if found else chain.newest_commit()
    chain.mend(newest, midnight(manifest.kept_from) if manifest.kept_from else None)
    head, faults = found, chain.faults
    if head is None:
        head, lost = _rebuilt_head(chain, config, manifest.heads.get(str(scope)), now)
        faults.append(Fault(head.scope, problem, "rebuild the head from the chain", lost))
    elif problem:
        health = _health(chain, head.time or now)
        head = replace(head, health=replace(health, short_seconds=head.health.short_seconds))
        head = _with_reservations(head, _records(chain))
        ledger.objects.delete([head.overflow or ""])
        lost = "which removals were being held, and health evidence that is over two days old"
        faults.append(Fault(head.scope, problem, "rebuild open incidents and alerts from the chain", lost))
    if chain.needs_baseline:
        start = replace(head.chain, snapshot=None, baseline=None)
        head = replace(head, chain=start, reads=Reads(), health=Health(), reservations={})
    if head.time and is_behind(head, now, config.interval):
        faults.append(_clock_fault(chain, head, head.time, now))
        head = rewound(head, now, now, read_evidence(ledger.objects, scope))
    head = replace(head, cursors={bus: _within_chain(each, chain) for bus, each in head.cursors.items()})
    if head != found or problem:
        # With a new run id, a sync that is under way loses, rather than writing over the repair.
        head, overflow = with_overflow_key(
            replace(head, run_id=os.urandom(8).hex()), replace(head, overflow=None)
        )
        for key, body in overflow:
            ledger.objects.put(key, body)
        ledger.swap_head(head, None)
    return faults, chain.has_new_history


def _what_is_left(ledger: Ledger, scope: Scope) -> tuple[Head | None, str]:
    """The head, without its overflow if that is what is lost; and the problem, if there is one."""
    try:
        head, version = ledger.head_unless_lost(scope)
        return head if version else None, ""
    except DamageError as error:
        stored = ledger.objects.get(head_key(scope))
        try:
            return stored and ledger.bare_head(head_key(scope), stored), error.problem
        except DamageError:
            return None, error.problem


def _records(chain: ChainRepair) -> Contents:
    return (None if chain.needs_baseline else chain.records_after(len(chain.keys) - 1)) or Contents()


def _with_reservations(head: Head, contents: Contents) -> Head:
    """Which operation lists each is lost, so all count as read when the least lately read were."""
    reads = head.reads.reservation_reads
    if answered := sorted((each.read_at, name) for name, each in reads.items() if each.read_at):
        reads = {**reads, ANY_OPERATION: reads[answered[0][1]]}
    reservations = reserved_anyhow(contents.reservations)
    return replace(head, reads=replace(head.reads, reservation_reads=reads), reservations=reservations)


def _health(chain: ChainRepair, time: datetime) -> Health:
    return health_after(chain.change_sets(), _records(chain), time)


def _rebuilt_head(
    chain: ChainRepair, config: Config, note: HeadNote | None, now: datetime
) -> tuple[Head, str]:
    """The head, and what is lost. Its own change set has no events, and only moves the numbering on."""
    scope, last = chain.head.where, chain.chain_after(len(chain.keys) - 1)
    headers = [chain.headers[key] for key in chain.keys]
    time = headers[-1].time if headers else now
    if note and note.complete_at and note.sequence <= last.sequence:
        time = max(time, min(note.complete_at, now))
    # A commit that is later than the one after it must have been rewound.
    rewinds = {Rewind(a.sequence, b.time) for a, b in pairwise(headers) if a.time > b.time}
    rewinds |= set(note.clock.rewinds if note else ())
    clock = Clock(Leap(None, time), rewinds=tuple(sorted(rewinds, key=lambda each: each.sequence)))
    time = min(time, clock.latest_time_of(last.sequence) or time)

    sequence = max([last.sequence, note.sequence if note else 0]) + _SKIPPED_SEQUENCES
    numbered = [
        *map(last_event_of, chain.headers.values()),
        *(s.last_event for s in chain.snapshots.values()),
    ]
    last_event = max([*numbered, note.last_event if note else 0]) + _SKIPPED_EVENTS
    key = CommitName(scope, sequence, time, os.urandom(8).hex()).key(CHANGES)
    header = ChangeSetHeader(
        format=FORMAT,
        scope=str(scope),
        sequence=sequence,
        time=time,
        parent=last.change_set,
        snapshot=None if chain.needs_baseline else last.snapshot,
        baseline=False,
        first_event=last_event + 1,
        events=0,
        gaps=(),
        incidents=(),
    )
    chain.ledger.objects.put(key, pack(header, ()))

    known = note.cursors if note else {}
    if config.bus and not known:
        known = {FIRST_BUS: Cursor(note.last_event if note else 0)}
    health = no_later_than(time, _health(chain, time))
    head = Head(
        str(scope),
        time=time,
        retired=bool(note and note.retired and note.sequence == last.sequence),
        chain=Chain(sequence, key, last.snapshot, last.baseline, last_event),
        reads=reads_at(time, _records(chain), health, str(scope), config.interval),
        health=health,
        reservations=reserved_anyhow(_records(chain).reservations),
        clock=clock,
        cursors={bus: _resending(cursor, chain, last_event) for bus, cursor in known.items()},
    )
    repeats = (
        f"{counted(head.unpublished(), 'event')} will be sent, perhaps again" if known else "no bus is known"
    )
    return (
        head,
        f"the reads after {time:%Y-%m-%d %H:%M} UTC, which become a gap; health evidence that is "
        f"over two days old; and what was published: {repeats}",
    )


def _resending(cursor: Cursor, chain: ChainRepair, last_event: int) -> Cursor:
    """Every event that the bus is not known to have is set aside, so the skipped numbers are no backlog."""
    waiting = dict(cursor.set_aside)
    for key in chain.keys:
        header = chain.headers[key]
        sent = max(0, cursor.through + 1 - header.first_event)
        if sent < header.events:
            waiting[key] = waiting.get(key, 0) | (1 << header.events) - (1 << sent)
    return replace(cursor, through=last_event, set_aside=waiting)


def _within_chain(cursor: Cursor, chain: ChainRepair) -> Cursor:
    """A bridge may hold fewer events than were set aside."""
    held = {key: (1 << chain.headers[key].events) - 1 for key in cursor.set_aside if key in chain.headers}
    waiting = {key: bits & held.get(key, 0) for key, bits in cursor.set_aside.items()}
    return replace(cursor, set_aside={key: bits for key, bits in waiting.items() if bits})


def _clock_fault(chain: ChainRepair, head: Head, time: datetime, now: datetime) -> Fault:
    headers = (chain.headers[key] for key in chain.keys)
    times = [t for h in headers if (t := min(h.time, head.clock.latest_time_of(h.sequence) or h.time)) > now]
    span = timedelta(seconds=round((time - min([time, *times])).total_seconds()))
    return Fault(
        head.scope,
        f"its time is {time:%Y-%m-%d %H:%M} UTC, and this clock says {now:%Y-%m-%d %H:%M} UTC",
        "rewind it to this clock, which must be right",
        f"the times of {counted(len(times), 'change set')}: {span} of history is squashed into this moment",
    )
