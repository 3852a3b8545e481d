"""Each scope's inbox for outside evidence.

Whoever learns something leaves it here before asking for a sync, and every sync reads all of it. So evidence
outlives a request that is merged with others or lost in a crash, and a repeat changes nothing.
"""

from collections.abc import Iterable
from datetime import datetime

from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.evidence import KEPT_FOR, Evidence
from gpufleet.model.scope import Scope
from gpufleet.store.documents import change_document, read_document
from gpufleet.store.layout import evidence_key
from gpufleet.store.objects import Objects


class Inbox(Versioned):
    evidence: tuple[Evidence, ...]


def read_evidence(objects: Objects, scope: Scope) -> tuple[Evidence, ...]:
    return read_document(objects, evidence_key(scope), Inbox(format=FORMAT, evidence=())).evidence


def add_evidence(objects: Objects, scope: Scope, new: Iterable[Evidence], now: datetime) -> None:
    """Keeps each machine's latest fault and its latest recovery, so that a short fault is still announced."""
    added = list(new)

    def with_added(found: Inbox) -> Inbox:
        in_order = sorted((*added, *found.evidence), key=lambda each: each.time)
        latest = {(each.instance_id, not each.fault): each for each in in_order if now - each.time < KEPT_FOR}
        is_same = set(latest.values()) == set(found.evidence)
        return found if is_same else Inbox(format=FORMAT, evidence=tuple(latest.values()))

    change_document(objects, evidence_key(scope), Inbox(format=FORMAT, evidence=()), with_added)
