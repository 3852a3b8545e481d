"""A folder has no scheduled compactor, so a sync compacts it now and then. Queries never wait for one."""

from datetime import datetime, timedelta

from gpufleet.config.history import HistorySettings
from gpufleet.history.tables.manifest import load_manifest
from gpufleet.store.ledger import Ledger

PERIOD = timedelta(hours=6)
_SECONDS = 20


def after_sync(ledger: Ledger, settings: HistorySettings, now: datetime, seconds: float = _SECONDS) -> None:
    """Compact and clean if that is due, which costs one small read to learn. May raise `StoreError`."""
    manifest, version = load_manifest(ledger.objects)
    if version is None:
        # The first period starts now.
        manifest.model_copy(update={"finished_at": now}).save(ledger.objects, None)
    elif manifest.finished_at is None or abs(now - manifest.finished_at) >= PERIOD:
        from gpufleet.history.tables.compactor import compact

        compact(ledger, settings, now, seconds=min(seconds, _SECONDS))
