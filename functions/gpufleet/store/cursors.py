"""How far each subscription has got in a scope's events: one object for each scope and subscription."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.head import Cursor
from gpufleet.model.scope import Scope
from gpufleet.store.formats import decode
from gpufleet.store.layout import CURSORS
from gpufleet.store.objects import Objects
from gpufleet_schemas.base import Time


@dataclass(frozen=True)
class Progress(Cursor):
    """What is set aside has yet to be taken, is silenced, or is an open alert that must be repeated."""

    began_after: int = 0
    told: tuple[str, ...] = ()
    """The alerts that it has or is about to get, until it has their resolutions."""
    failures: Mapping[int, int] = field(default_factory=dict)
    """How often sending has failed, by event number."""
    claimed_until: Time | None = None
    """Someone is sending. Others wait, so that nothing goes twice or after its resolution."""
    claim: str = ""
    """Random, so that a sender can tell its own write from a rival's."""
    overtaken_at: Time | None = None
    """Since when only another version of the subscription has been in use."""


Versions = Mapping[str, Progress]
"""By a fingerprint of the subscription's filter and target. The one that was used last comes last."""


class _Stored(Versioned):
    versions: Versions


def read_cursors(objects: Objects, key: str) -> tuple[Versions, str | None]:
    if stored := objects.get(key):
        return decode(_Stored, stored.body, objects.address(key)).versions, stored.version
    return {}, None


def swap_cursors(objects: Objects, key: str, versions: Versions, version: str | None) -> str | None:
    """The object's new version, or None if someone else has written it."""
    body = _Stored(format=FORMAT, versions=versions).model_dump_json().encode()
    if new := objects.swap(key, body, version):
        return new
    found = objects.get(key)  # The write may have landed unacknowledged.
    return found.version if found and found.body == body else None


def cursor_keys(objects: Objects, scope: Scope) -> list[str]:
    prefix = f"{CURSORS}{scope}/"
    names = (entry.key.removeprefix(prefix) for entry in objects.entries(prefix))
    return [prefix + name for name in names if name.endswith(".json") and "/" not in name]
