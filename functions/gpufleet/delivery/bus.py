"""PutEvents on a Classic EventBridge bus, within its limits and with every entry's result checked."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpufleet.errors import BusError
from gpufleet.support.aws import own_client, region_of
from gpufleet_schemas.events import EVENT_SOURCE, TYPE_PREFIX

if TYPE_CHECKING:
    from mypy_boto3_events import EventBridgeClient
    from mypy_boto3_events.type_defs import PutEventsRequestEntryTypeDef as BusEntry

MAX_EVENT_BYTES = 64_000
"""EventBridge bills in chunks of 64 KB."""
_MAX_ENTRIES = 10
_MAX_CALL_BYTES = 900_000
_MAX_LISTED = 100
_RETRIED = ("InternalFailure", "InternalException", "ThrottlingException")
_ATTEMPTS = 3


class Bus:
    def __init__(self, name: str) -> None:
        self.name = name
        self._client: EventBridgeClient | None = None

    def verify(self) -> None:
        """PutEvents accepts and drops events for a bus that does not exist."""
        with self._events("DescribeEventBus") as client:
            client.describe_event_bus(Name=self.name)

    def probe(self) -> None:
        """Try the permission to publish with an entry that the bus will refuse, so that no one gets it."""
        with self._events("PutEvents") as client:
            entry: BusEntry = {
                "EventBusName": self.name,
                "Source": EVENT_SOURCE,
                "DetailType": "check",
                "Detail": "?",
            }
            code = client.put_events(Entries=[entry])["Entries"][0].get("ErrorCode", "")
        if code.startswith(("AccessDenied", "NotAuthorized")):
            raise BusError(f"PutEvents on the bus {self.name} failed: {code}. Allow events:PutEvents.")

    def send(self, batch: Sequence[bytes]) -> dict[int, str]:
        """Send one of `batches`. Returns the error code of each event that was refused, by position."""
        entries = {position: self._entry(event) for position, event in enumerate(batch)}
        refused: dict[int, str] = {}
        for attempt in range(_ATTEMPTS):
            time.sleep(0.1 * attempt)
            with self._events("PutEvents") as client:
                results = client.put_events(Entries=list(entries.values())).get("Entries", [])
            if len(results) != len(entries):
                raise BusError(
                    f"PutEvents on {self.name} answered for {len(results)} of {len(entries)} events"
                )
            for position, result in zip(list(entries), results, strict=True):
                refused.pop(position, None)
                if result.get("ErrorCode") or not result.get("EventId"):
                    refused[position] = result.get("ErrorCode") or "no event id"
                if refused.get(position) not in _RETRIED:
                    del entries[position]
            if not entries:
                break
        return refused

    def _entry(self, event: bytes) -> "BusEntry":
        # Guard: a repeat keeps its id.
        return {
            "EventBusName": self.name,
            "Source": EVENT_SOURCE,
            "DetailType": json.loads(event)["type"].removeprefix(TYPE_PREFIX),
            "Detail": event.decode(),
        }

    @contextmanager
    def _events(self, call: str) -> Iterator["EventBridgeClient"]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            self._client = self._client or own_client("events", region_of(self.name))
            yield self._client
        except (BotoCoreError, ClientError) as error:
            raise BusError(
                f"{call} on the bus {self.name} failed: {str(error).rstrip('.')}. "
                f"Check that the bus exists and that events:{call} is allowed."
            ) from error


def batches(events: Sequence[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    for event in map(fitted, events):
        if len(batch) == _MAX_ENTRIES or (batch and sum(map(len, batch)) + len(event) > _MAX_CALL_BYTES):
            yield batch
            batch = []
        batch.append(event)
    if batch:
        yield batch


def fitted(event: bytes) -> bytes:
    """An event that is too large loses details, never a column, and says so."""
    if len(event) <= MAX_EVENT_BYTES:
        return event
    body = json.loads(event)
    data: dict[str, Any] = body["data"]
    if data["record"]:
        data["record"]["details"] = None
    data["changes"] = {path: c for path, c in data["changes"].items() if path.split(".")[0] != "details"}
    data["truncated"] = True
    if len(_encoded(body)) > MAX_EVENT_BYTES:
        data["incidents"], data["incident_ids"] = data["incidents"][:10], data["incident_ids"][:_MAX_LISTED]
    if len(_encoded(body)) > _MAX_CALL_BYTES:
        # These grow with the fleet, and an event that no call can carry would block all those behind it.
        data["incidents"], data["owners"], data["clusters"] = [], [], []
    return _encoded(body)


def _encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
