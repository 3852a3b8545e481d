"""Where no stack compacts a store, a sync does so now and then. Queries never wait for a compaction."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from math import inf

from gpufleet.config.history import HistorySettings
from gpufleet.errors import StoreError
from gpufleet.history.tables import PREFIX
from gpufleet.history.tables.manifest import KEY, load_manifest
from gpufleet.model.head import Head
from gpufleet.store.damage import Damage
from gpufleet.store.ledger import Ledger
from gpufleet.support.deadlines import deadline, remaining

PERIOD = timedelta(hours=6)
_SECONDS = 20
# The step that is under way when a compaction's seconds run out still has to finish.
_SHARE_OF_TIME = 0.5
_STACK_SILENT_FOR = timedelta(hours=1)


def after_sync(
    ledger: Ledger,
    settings: HistorySettings,
    now: datetime,
    seconds: float = inf,
    check_settings: Callable[[Head], None] = lambda head: None,
) -> None:
    """Compact and clean if that is due, which costs one small read to learn. May raise `StoreError`.

    `check_settings` raises for a head whose stack keeps more or less history than `settings` would.
    """
    if seconds <= 0:
        return
    with deadline(seconds, ends_stragglers=True):
        manifest, version = load_manifest(ledger.objects)
        if version is None:
            _start_period(ledger, now)
        elif manifest.finished_at is None or abs(now - manifest.finished_at) >= PERIOD:
            heads = ledger.sound_heads(Damage())  # The compaction reports any damage.
            if any(head.stack_settings for head in heads) and _was_claimed_lately(ledger, now):
                return
            for head in heads:
                check_settings(head)
            _compact(ledger, settings, now)


def _was_claimed_lately(ledger: Ledger, now: datetime) -> bool:
    """A stack's compactor writes the manifest on every run, even while it is behind or failing."""
    found = ledger.objects.entries(PREFIX, after=KEY[:-1], before=f"{KEY}0")
    return any(now - entry.modified < _STACK_SILENT_FOR for entry in found)


def _compact(ledger: Ledger, settings: HistorySettings, now: datetime) -> None:
    from gpufleet.history.tables.compactor import compact

    try:
        compact(ledger, settings, now, seconds=min(remaining() * _SHARE_OF_TIME, _SECONDS))
    except StoreError:
        # A cause such as a missing grant lasts, and must not make every sync compact again.
        with suppress(StoreError):
            _start_period(ledger, now)
        raise


def _start_period(ledger: Ledger, now: datetime) -> None:
    manifest, version = load_manifest(ledger.objects)
    manifest.model_copy(update={"finished_at": now}).save(ledger.objects, version)
