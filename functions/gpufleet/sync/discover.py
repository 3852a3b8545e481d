"""Finds each source's scopes, and remembers them.

A scope is never forgotten for dropping out of a source's list: it is synced as a failure, and so goes stale.
"""

import threading
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from pydantic import field_validator

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.interface import Session
from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.scope import Scope
from gpufleet.store.formats import decode
from gpufleet.store.layout import discovery_key
from gpufleet.store.ledger import Ledger
from gpufleet.support.failures import CloudError, Gone, as_cloud_error
from gpufleet.support.secrets import read_secret
from gpufleet_schemas.base import Names, Time

DISCOVERY_INTERVAL = timedelta(hours=1)


class Discovery(Versioned):
    time: Time
    scopes: Names
    dropped: Names
    """Scopes that once held clusters and that the source no longer leads to."""

    @field_validator("scopes", "dropped")
    @classmethod
    def _name_scopes(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(Scope.parse(name)) for name in names)


@dataclass(frozen=True)
class Target:
    """A scope to sync, and the sources that lead to it. The first one's credentials are used."""

    scope: Scope
    sources: tuple[Source, ...]
    dropped: bool = False

    @property
    def discovered(self) -> bool:
        return all(source.discovers for source in self.sources)

    def may_need(self, other: Source) -> bool:
        """Whether, without `other`, its sources' filters could remove clusters that `other` keeps."""
        return other.may_cover(self.scope) and all(source.filters_clusters for source in self.sources)


class Sessions:
    """Keeps each source's session, and replaces it when its secret has been rotated."""

    def __init__(self) -> None:
        self._sessions: dict[str, tuple[str | None, Session]] = {}
        self._lock = threading.Lock()

    def of(self, source: Source) -> Session:
        secret = read_secret(source.credentials) if source.credentials else None
        key = source.fingerprint
        with self._lock:
            if key not in self._sessions or self._sessions[key][0] != secret:
                self._sessions[key] = secret, cloud_named(source.cloud).connect(source, secret)
            return self._sessions[key][1]


def dropped_error(scope: Scope) -> CloudError:
    return Gone(
        "this source no longer leads to the scope; its records are kept",
        operation="discovery",
        advice=f"Restore the access, or end the scope with `gpufleet retire {scope}`.",
    )


def discover(
    ledger: Ledger, sessions: Sessions, source: Source, now: datetime, seconds: float
) -> tuple[list[Target], CloudError | None]:
    """The source's scopes; if they cannot be found, the last known ones and the reason."""
    key = discovery_key(source.cloud, source.fingerprint)
    stored = ledger.objects.get(key)
    known = decode(Discovery, stored.body, ledger.objects.address(key)) if stored else None
    if known and source.discovers and timedelta(0) <= now - known.time < DISCOVERY_INTERVAL:
        return _targets(known, source), None
    caller = Caller(seconds, label=source.label)
    try:
        scopes = {
            str(scope) for scope in caller.result(caller.start(lambda: sessions.of(source).scopes(caller)))
        }
    except Exception as error:
        return _targets(known, source) if known else [], as_cloud_error(error)

    missing = {*known.scopes, *known.dropped} - scopes if known else set()
    dropped = tuple(name for name in missing if _still_matters(ledger, Scope.parse(name)))
    found = Discovery(format=FORMAT, time=now, scopes=tuple(scopes), dropped=dropped)
    if source.discovers or not known or (found.scopes, found.dropped) != (known.scopes, known.dropped):
        ledger.objects.put(key, found.model_dump_json().encode())
    return _targets(found, source), None


def merge(targets: list[Target]) -> list[Target]:
    """Sources that overlap count a scope once."""
    merged: dict[Scope, Target] = {}
    for target in sorted(targets, key=lambda target: target.dropped):
        if target.scope not in merged:
            merged[target.scope] = target
        elif not target.dropped:
            first = merged[target.scope]
            merged[target.scope] = replace(first, sources=first.sources + target.sources)
    return list(merged.values())


def _still_matters(ledger: Ledger, scope: Scope) -> bool:
    try:
        head = ledger.head(scope).head
    except StoreError:
        return True  # its sync will report this, and the source's other scopes go on
    return head.reads.ever_held_clusters and (not head.retired or head.unpublished > 0)


def _targets(discovery: Discovery, source: Source) -> list[Target]:
    return [
        Target(Scope.parse(name), (source,), dropped=name in discovery.dropped)
        for name in (*discovery.scopes, *discovery.dropped)
    ]
