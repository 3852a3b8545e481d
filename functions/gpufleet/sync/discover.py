"""Finds each source's scopes, and remembers them.

A scope is never forgotten for dropping out of a source's list: it is synced as a failure, and so goes stale.
Nor is it forgotten when its source is edited, although the edit gives the source another fingerprint.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from pydantic import field_validator

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.discovery import PartlyDiscovered
from gpufleet.adapter.interface import Session
from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.scope import Scope
from gpufleet.store.formats import decode
from gpufleet.store.layout import DISCOVERY, discovery_key
from gpufleet.store.ledger import Ledger
from gpufleet.support.deadlines import remaining
from gpufleet.support.failures import CloudError, Gone, as_cloud_error
from gpufleet.support.secrets import read_secret
from gpufleet_schemas.base import Names, Time

DISCOVERY_INTERVAL = timedelta(hours=1)
# The rest of discovery's time is for the store.
_SHARE_FOR_THE_CLOUD = 0.9


class Discovery(Versioned):
    time: Time
    scopes: Names
    dropped: Names
    """Scopes that once held clusters and that the source no longer leads to."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    """The source's own, which tell after an edit whether a scope was left out or has dropped out."""
    replaces: Names | None = None
    """The fingerprints that the source may have had before it was edited."""
    is_partial: bool = False
    """Some place could not be searched, so the next sync searches again."""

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
    is_guess: bool = False
    """Its source was edited and has not worked since, so it only probably leads here."""

    @property
    def discovered(self) -> bool:
        return all(source.discovers for source in self.sources)

    def may_need(self, other: Source) -> bool:
        """Whether, without `other`, its sources' filters could remove clusters that `other` keeps."""
        return other.may_cover(self.scope) and all(source.narrowings for source in self.sources)


class Sessions:
    """Keeps each source's session, and replaces it when its secret has been rotated."""

    def __init__(self) -> None:
        self._sessions: dict[str, tuple[str | None, Session]] = {}
        self._lock = threading.Lock()

    def of(self, source: Source) -> Session:
        secret = (
            read_secret(source.credentials) if source.credentials and not source.uses_vm_identity else None
        )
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
    ledger: Ledger, sessions: Sessions, source: Source, configured: Sequence[Source], now: datetime
) -> tuple[list[Target], CloudError | None]:
    """The source's scopes; if they cannot all be found, the last known ones too, and the reason."""
    key = discovery_key(source.cloud, source.fingerprint)
    known = _load(ledger, key)
    is_whole = known and source.discovers and not known.is_partial
    if known and is_whole and timedelta(0) <= now - known.time < DISCOVERY_INTERVAL:
        return _targets([known], source), None
    is_new = known is None or known.replaces is None
    # Guard: an edited source remembers its scopes.
    earlier = _before_edits(ledger, source, configured) if is_new else {}
    last_known = _targets([known] if known else earlier.values(), source, is_guess=known is None)
    partly, is_guessed = None, False
    try:
        scopes, is_guessed = _scopes(sessions, source)
    except PartlyDiscovered as error:
        # A scope that is missing may be in a place that refused, so it stays, and its own sync tells.
        kept = (each.scope for each in last_known if not each.dropped)
        scopes, partly = set(map(str, (*error.scopes, *kept))), error
    except CloudError as error:
        return last_known, error
    # A scope that has been emptied is still synced, so that its last records go.
    if absent := [each.scope for each in last_known if str(each.scope) not in scopes]:
        with suppress(CloudError):
            emptied = filter(sessions.of(source).found_empty, absent)
            scopes |= {str(scope) for scope in emptied if _still_matters(ledger, scope)}

    if known:
        missing = {*known.scopes, *known.dropped} - scopes
    else:
        missing = {
            name for each in earlier for name in _dropped_since(sessions, source, scopes, each, earlier[each])
        }
    found = Discovery(
        format=FORMAT,
        time=now,
        scopes=tuple(scopes),
        dropped=tuple(name for name in missing if _still_matters(ledger, Scope.parse(name))),
        include=source.include,
        exclude=source.exclude,
        replaces=tuple(earlier) if is_new else known and known.replaces,
        is_partial=is_guessed or partly is not None,
    )
    if source.discovers or not known or found != known.model_copy(update={"time": now}):
        ledger.objects.put(key, found.model_dump_json().encode())
    return _targets([found], source), partly


def leads_to(ledger: Ledger, source: Source, scope: Scope) -> bool:
    """Whether the source has the scope, as far as its last discovery knows."""
    if not (source.may_cover(scope) and source.discovers):
        return source.may_cover(scope)
    known = _load(ledger, discovery_key(source.cloud, source.fingerprint))
    return known is not None and str(scope) in known.scopes


def merge(targets: list[Target]) -> list[Target]:
    """Sources that overlap count a scope once."""
    merged: dict[Scope, Target] = {}

    def rank(target: Target) -> tuple[bool, ...]:
        return target.dropped, target.is_guess, not target.sources[0].sees_all_of(target.scope)

    for target in sorted(targets, key=rank):
        if target.scope not in merged:
            merged[target.scope] = target
        elif not (target.dropped or target.is_guess):
            first = merged[target.scope]
            merged[target.scope] = replace(first, sources=first.sources + target.sources)
    return list(merged.values())


def _scopes(sessions: Sessions, source: Source) -> tuple[set[str], bool]:
    """The scopes, and whether some are a guess because their account could not be entered."""
    caller = Caller(remaining() * _SHARE_FOR_THE_CLOUD, label=source.label)
    try:
        scopes = caller.result(caller.start(lambda: sessions.of(source).scopes(caller)))
    except Exception as error:
        raise as_cloud_error(error) from None
    signing_in = cloud_named(source.cloud).traits.sign_in_operations
    return set(map(str, scopes)), not caller.failures.keys().isdisjoint(signing_in)


def _load(ledger: Ledger, key: str) -> Discovery | None:
    stored = ledger.objects.get(key)
    return decode(Discovery, stored.body, ledger.objects.address(key)) if stored else None


def _before_edits(ledger: Ledger, source: Source, configured: Sequence[Source]) -> dict[str, Discovery]:
    """By fingerprint, the last discoveries of sources that have left the config and that this one may be."""
    found = {}
    for entry in ledger.objects.entries(f"{DISCOVERY}{source.cloud}/"):
        with suppress(StoreError):  # Another source's damage is not this one's.
            if discovery := _load(ledger, entry.key):
                found[PurePosixPath(entry.key).stem] = discovery
    taken = {each.fingerprint for each in configured} | {
        n for each in found.values() for n in each.replaces or ()
    }
    return {
        name: each
        for name, each in found.items()
        if name not in taken and _targets([each], source, is_guess=True)
    }


def _dropped_since(
    sessions: Sessions, source: Source, scopes: set[str], fingerprint: str, before: Discovery
) -> set[str]:
    """The scopes that an edited source has lost, other than those that the edit itself took out."""
    lost = {str(target.scope) for target in _targets([before], source, is_guess=True)} - scopes
    unedited = source.model_copy(update={"include": before.include, "exclude": before.exclude})
    if lost.issubset(before.dropped) or unedited.fingerprint != fingerprint:
        return lost.intersection(before.dropped)
    # Only the globs were edited. They match names too, so only the old ones can show what they leave out.
    with suppress(CloudError):
        return lost - _scopes(sessions, unedited)[0]
    return lost.intersection(before.dropped)


def _still_matters(ledger: Ledger, scope: Scope) -> bool:
    try:
        head = ledger.head(scope).head
    except StoreError:
        return True  # Its sync will report this, and the source's other scopes go on.
    return head.reads.ever_held_clusters and (not head.retired or head.unpublished() > 0)


def _targets(discoveries: Iterable[Discovery], source: Source, is_guess: bool = False) -> list[Target]:
    targets = [
        Target(Scope.parse(name), (source,), name in discovery.dropped, is_guess)
        for discovery in discoveries
        for name in (*discovery.scopes, *discovery.dropped)
    ]
    return [
        each
        for each in targets
        if not is_guess or (source.may_cover(each.scope) and not source.excludes(each.scope.account))
    ]
