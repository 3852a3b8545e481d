"""Each scope's inbox for outside evidence.

Whoever learns something leaves it here before asking for a sync, and every sync reads all of it. So evidence
outlives a request that is merged with others or lost in a crash, and a repeat changes nothing.
"""

from collections.abc import Iterable
from datetime import datetime

from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.evidence import KEPT_FOR, Evidence
from gpufleet.model.scope import Scope
from gpufleet.store.formats import decode
from gpufleet.store.layout import evidence_key
from gpufleet.store.objects import Objects

_ATTEMPTS = 8


class Inbox(Versioned):
    evidence: tuple[Evidence, ...]


def read_evidence(objects: Objects, scope: Scope) -> tuple[Evidence, ...]:
    return _read(objects, evidence_key(scope))[0]


def add_evidence(objects: Objects, scope: Scope, new: Iterable[Evidence], now: datetime) -> None:
    """Keeps each machine's latest fault and its latest recovery, so that a short fault is still announced."""
    key, added = evidence_key(scope), list(new)
    for _ in range(_ATTEMPTS):
        found, version = _read(objects, key)
        in_order = sorted((*added, *found), key=lambda each: each.time)
        latest = {(each.instance_id, not each.fault): each for each in in_order if now - each.time < KEPT_FOR}
        inbox = Inbox(format=FORMAT, evidence=tuple(latest.values()))
        if set(inbox.evidence) == set(found) or objects.swap(key, inbox.model_dump_json().encode(), version):
            return
    raise StoreError(f"{objects.address(key)} refused {_ATTEMPTS} writes in a row")


def _read(objects: Objects, key: str) -> tuple[tuple[Evidence, ...], str | None]:
    stored = objects.get(key)
    return (
        (decode(Inbox, stored.body, objects.address(key)).evidence, stored.version) if stored else ((), None)
    )
