"""Finds places in a scope's chain without walking it from the head.

A listing may hold orphans, so it only suggests where to look. What settles it: every change set, even an
orphan, was built on a committed head, so its parent is committed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from gpufleet.model.change_set import ChangeSet, ChangeSetHeader
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.store.formats import unpack
from gpufleet.store.layout import CHANGES, CommitName, sequence_prefix
from gpufleet.store.ledger import Ledger

_PAGE = 5000


def sequence_of(key: str | None) -> int:
    return CommitName.parse(key).sequence if key else 0


def listed(
    ledger: Ledger, prefix: str, scope: Scope, first: int = 0, end: int | None = None
) -> dict[str, CommitName]:
    """A scope's snapshots or change sets from one sequence to before another, orphans included."""
    bound = None if end is None else sequence_prefix(prefix, scope, end)
    names = {}
    for entry in ledger.objects.entries(f"{prefix}{scope}/", sequence_prefix(prefix, scope, first), bound):
        with suppress(ValueError):  # a file that is not gpufleet's
            if (name := CommitName.parse(entry.key)).scope == scope:
                names[entry.key] = name
    return names


def by_sequence(names: dict[str, CommitName]) -> dict[int, list[str]]:
    rivals = defaultdict(list)
    for key, name in names.items():
        rivals[name.sequence].append(key)
    return dict(rivals)


def parent_of(ledger: Ledger, rivals: list[str]) -> str | None:
    """The committed change set before those of one sequence; None if they are all gone."""
    for key in rivals:
        if stored := ledger.objects.get(key):
            return unpack(ChangeSetHeader, stored.body, ledger.objects.address(key))[0].parent
    return None


def chain_through(
    ledger: Ledger, head: Head, time: datetime, *, after: int = 0, search_from: int = 0
) -> Iterator[ChangeSet]:
    """Committed change sets up to and including `time`, newest first, back to just after a sequence.

    `search_from` is a sequence that is known not to be later than `time`.
    """
    start = _start_for(ledger, head, time, max(after, search_from))
    chain = ledger.chain(replace(head, chain=replace(head.chain, change_set=start)), after=after)
    return (change_set for change_set in chain if change_set.header.time <= time)


def _start_for(ledger: Ledger, head: Head, time: datetime, search_from: int) -> str | None:
    """A committed change set after which all are later than `time`."""
    if head.chain.change_set and CommitName.parse(head.chain.change_set).time > time:
        for first in range(search_from + 1, head.chain.sequence + 1, _PAGE):
            names = listed(ledger, CHANGES, head.where, first, min(first + _PAGE, head.chain.sequence + 1))
            for sequence, rivals in by_sequence(names).items():
                if all(names[key].time > time for key in rivals):
                    return None if sequence == 1 else parent_of(ledger, rivals) or head.chain.change_set
    return head.chain.change_set
