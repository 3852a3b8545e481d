"""Turns Google's JSON into records, with no I/O. This file reads the conventions that all of it shares."""

import re
from hashlib import sha256
from typing import Any

from pydantic.alias_generators import to_snake

Json = dict[str, Any]

SHUTTING_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING")
"""The statuses that come before both a VM's stop and its deletion."""


def last(path: str | None) -> str:
    """The name at the end of a resource path or URL."""
    return (path or "").rpartition("/")[2]


def zone_in(path: str | None) -> str | None:
    match = re.search(r"(?:^|/)zones/([^/]+)", path or "")
    return match[1] if match else None


def region_of(location: str) -> str:
    """A zone's region, or the region itself."""
    return location if location[-1:].isdigit() else location.rpartition("-")[0]


def relative(url: str) -> str:
    """A resource's path, from `projects/` on."""
    return url[max(0, url.find("projects/")) :]


def reservation_id(url: str) -> str:
    return f"gcp:{relative(url)}"


def digest(script: str | None) -> str | None:
    return sha256(script.encode(errors="replace")).hexdigest() if script else None


def snake_keys(value: Any) -> Any:
    """Field names as the details models spell them. Label keys are the user's, and stay."""
    if isinstance(value, list):
        return [snake_keys(item) for item in value]
    if isinstance(value, dict):
        return {to_snake(key): item if key == "labels" else snake_keys(item) for key, item in value.items()}
    return value


def accelerators(attached: list[Json] | None) -> tuple[int | None, str | None]:
    """The count and type in a VM's or a reservation's `guestAccelerators`."""
    if not attached:
        return None, None
    return sum(int(a.get("acceleratorCount", 0)) for a in attached), last(attached[0].get("acceleratorType"))


def number_of(vm_name: str) -> int | None:
    number = vm_name.rpartition("-")[2]
    return int(number) if number.isdecimal() else None
