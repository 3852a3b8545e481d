"""Scopes that have left the config. No alert outlives its scope, and a stray sync ends none."""

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from gpufleet.adapter.source import Source
from gpufleet.errors import StoreError
from gpufleet.model.head import Head
from gpufleet.model.observation import Run
from gpufleet.model.scope import Scope
from gpufleet.reconcile import Commit, reconcile_abandonment
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.store.loans import read_loans
from gpufleet.sync.discover import dropped_error


def abandoned_scopes(
    ledger: Ledger,
    sources: Sequence[Source],
    writers: Set[str | None],
    may_be_synced: Callable[[Scope], bool],
    has_backlog: Callable[[Head], bool],
) -> list[Scope]:
    """Those that one of these writers synced last, and that have something left to end or to send."""
    with suppress(StoreError):  # The syncs report a store that fails, and the next of them tries this again.
        heads = ledger.heads_of((scope for scope in ledger.scopes() if not may_be_synced(scope)), Damage())
        own = (head for head in heads if head.writer in writers)
        return [head.where for head in own if is_unfinished(ledger, sources, head) or has_backlog(head)]
    return []


def is_unfinished(ledger: Ledger, sources: Sequence[Source], head: Head) -> bool:
    return _has_dropped_out_empty(sources, head) or bool(
        head.health.alerts or head.reads.left_to or read_loans(ledger.objects, head.where)
    )


def _has_dropped_out_empty(sources: Sequence[Source], head: Head) -> bool:
    is_covered = any(source.discovers and source.may_cover(head.where) for source in sources)
    return is_covered and not (head.reads.ever_held_clusters or head.is_over)


def abandonment(ledger: Ledger, sources: Sequence[Source], run: Run, head: Head) -> Commit:
    head = replace(head, left_out=head.left_out or _has_dropped_out_empty(sources, head))
    released = {id for loan in read_loans(ledger.objects, head.where).values() for id in loan.clusters}
    return reconcile_abandonment(run, head, ledger.snapshot(head), released, dropped_error(head.where))
