"""Keeps a sync with other settings out of a store that a deployed stack writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Literal

from gpufleet.adapter.source import Source
from gpufleet.config import Config
from gpufleet.errors import StoreError
from gpufleet.model.head import Head

Role = Literal["stack", "guest", "heir"]
"""Who syncs: the deployed stack, anyone else, or someone who takes a scope over from a stack that is gone."""

# The keys that decide what a sync records, alerts on or deletes.
_SHARED_KEYS = {
    *("interval", "shortfall_after", "shortfall_tolerance", "critical_share"),
    *("maintenance_after", "warn_before"),
    *("owner_labels", "owners", "machine_types", "groups", "retention"),
}
_MAX_VALUE_CHARACTERS = 200


class ForeignSyncError(StoreError):
    """A deployed stack writes this store, with other settings."""


def with_stack_settings(
    head: Head, config: Config, sources: Sequence[Source], role: Role, writer: str | None
) -> Head:
    """The head to build on. Guarantee 10: a stray sync cannot hurt the stack's."""
    filters = sorted({source.narrowings for source in sources})
    own = shared_settings(config) | {"cluster filters": _brief(filters if all(filters) else [])}
    if role == "guest":
        # Guard: a sync whose settings differ from the stack's is refused.
        refuse_other_settings(head, own)
        return head if head.stack_settings else replace(head, writer=writer)
    return replace(head, stack_settings=own if role == "stack" else None, writer=writer)


def shared_settings(config: Config) -> dict[str, str]:
    values = config.model_dump(mode="json", by_alias=True, include=_SHARED_KEYS)
    return {key: _brief(value) for key, value in values.items()}


def refuse_other_settings(head: Head, own: Mapping[str, str]) -> None:
    stack = head.stack_settings or {}
    if differences := [
        f"{key} is {own[key]} here and {stack[key]} there"
        for key in own
        if stack.get(key, own[key]) != own[key]
    ]:
        raise ForeignSyncError(
            f"a deployed stack syncs {head.scope} into this store with other settings: "
            f"{'; '.join(differences)}. Nothing was changed. "
            "Use the stack's config, deploy yours, or use another `store`. "
            "If the stack is gone, run `gpufleet sync --take-over`."
        )


def _brief(value: object) -> str:
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    if len(text) <= _MAX_VALUE_CHARACTERS:
        return text
    return f"{text[:_MAX_VALUE_CHARACTERS]}... ({sha256(text.encode()).hexdigest()[:12]})"
