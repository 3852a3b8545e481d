"""Mends the subscriptions' cursors, and the silences."""

from dataclasses import replace
from datetime import datetime

from gpufleet.errors import DamageError
from gpufleet.model.change_set import PackedEvent
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.repair.draft import Fault
from gpufleet.store.chain import ChainReader
from gpufleet.store.cursors import Progress, cursor_keys, read_cursors, swap_cursors
from gpufleet.store.layout import SILENCES
from gpufleet.store.ledger import Ledger
from gpufleet.store.silences import silences_in_force
from gpufleet_schemas.events import RESOLUTIONS


def mend_cursors(draft: Ledger, scope: Scope) -> list[Fault]:
    """Call this once the scope's chain and head are sound."""
    objects, faults = draft.objects, []
    for key in cursor_keys(objects, scope):
        try:
            versions = read_cursors(objects, key)[0]
        except DamageError as error:
            swap_cursors(objects, key, {"": _owing_open_alerts(draft, draft.head(scope).head)}, None)
            remedy = "start it from now, with the open alerts sent again"
            faults.append(Fault(str(scope), error.problem, remedy, "any other event that was waiting"))
            continue
        if gone := {each for one in versions.values() for each in one.set_aside if not objects.get(each)}:
            mended = {
                name: replace(one, set_aside={k: bits for k, bits in one.set_aside.items() if k not in gone})
                for name, one in versions.items()
            }
            swap_cursors(objects, key, mended, None)
            problem = f"{objects.address(key)} waits for events that the store no longer has"
            faults.append(Fault(str(scope), problem, "stop waiting for them", "those events"))
    return faults


def _owing_open_alerts(draft: Ledger, head: Head) -> Progress:
    ids = tuple(alert.alert_id for alert in head.health.alerts)
    since = min((alert.raised_at for alert in head.health.alerts), default=None)
    waiting = {
        change_set.key: sum(
            1 << place
            for place, packed in enumerate(map(PackedEvent.of, change_set.events))
            if packed.name in RESOLUTIONS and packed.event().data.alert_id in ids
        )
        for change_set in (ChainReader(draft, head).newest_first(since=since) if since else ())
    }
    return Progress(head.chain.last_event, {key: bits for key, bits in waiting.items() if bits}, told=ids)


def mend_silences(now: datetime, draft: Ledger) -> list[Fault]:
    try:
        silences_in_force(draft.objects, now)
    except DamageError as error:
        draft.objects.delete([SILENCES])
        return [Fault("silences", error.problem, "move it aside", "the silences")]
    return []
