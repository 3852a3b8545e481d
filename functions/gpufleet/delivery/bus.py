"""PutEvents on a Classic EventBridge bus, within its limits and with every entry's result checked."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpufleet.errors import BusError
from gpufleet.model.change_set import PackedEvent
from gpufleet.support.aws import aws_errors, explain, is_refusal, own_client, region_of
from gpufleet_schemas.events import EVENT_SOURCE

if TYPE_CHECKING:
    from mypy_boto3_events import EventBridgeClient
    from mypy_boto3_events.type_defs import PutEventsRequestEntryTypeDef as BusEntry

MAX_EVENT_BYTES = 64_000
"""EventBridge bills in chunks of 64 KB."""
_MAX_ENTRIES = 10
_MAX_CALL_BYTES = 900_000
_MAX_LISTED = 100
TRANSIENT = ("InternalFailure", "InternalException", "ThrottlingException")
"""The error codes of an entry that is worth sending again at once."""


class Bus:
    def __init__(self, name: str) -> None:
        self.name = name
        self._arn: str | None = None
        self._client: EventBridgeClient | None = None

    def verify(self) -> None:
        """PutEvents accepts and drops events for a bus that does not exist."""
        with self._events("DescribeEventBus") as client:
            self._arn = client.describe_event_bus(Name=self.name).get("Arn", self.name)

    def arn(self) -> str:
        """One name means another bus in each account and region, so only this tells buses apart."""
        if self._arn is None:
            self.verify()
        return str(self._arn)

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

    def send(self, batch: Sequence[bytes]) -> list[str | None]:
        """Each event's error code, or None if it was accepted. The events must be `fitted`."""
        with self._events("PutEvents") as client:
            try:
                results = client.put_events(Entries=list(map(self._entry, batch))).get("Entries", [])
            except client.exceptions.ClientError as error:
                if (code := error.response["Error"].get("Code")) != "ValidationException":
                    raise
                # One bad entry fails the whole call, and must not take the others with it.
                return [self.send([event])[0] for event in batch] if len(batch) > 1 else [code]
        if len(results) != len(batch):
            raise BusError(f"PutEvents on {self.name} answered for {len(results)} of {len(batch)} events")
        return [each.get("ErrorCode") or (None if each.get("EventId") else "no event id") for each in results]

    def _entry(self, event: bytes) -> "BusEntry":
        # Guard: a repeat keeps its id.
        return {
            "EventBusName": self.name,
            "Source": EVENT_SOURCE,
            "DetailType": PackedEvent.of(event).name,
            "Detail": event.decode(),
        }

    @contextmanager
    def _events(self, call: str) -> Iterator["EventBridgeClient"]:
        try:
            self._client = self._client or own_client("events", region_of(self.name))
            yield self._client
        except aws_errors() as error:
            advice = (
                f" Check that the bus exists and that events:{call} is allowed." if is_refusal(error) else ""
            )
            raise BusError(f"{call} on the bus {self.name} failed: {explain(error)}.{advice}") from None


def has_room(batch: Sequence[bytes], event: bytes) -> bool:
    """Whether one call can carry this event too."""
    return not batch or (len(batch) < _MAX_ENTRIES and sum(map(len, batch)) + len(event) <= _MAX_CALL_BYTES)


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
