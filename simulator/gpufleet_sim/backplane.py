"""gpufleet's own AWS services on one loopback port: S3, EventBridge and Secrets Manager.

Unlike the general emulators it has the faults that matter to a commit protocol: writes that land but report
failure, S3's 409 and 403, partly refused PutEvents, and a missing bus that swallows events.
"""

import json
import re
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import md5
from typing import Any, Literal
from xml.sax.saxutils import escape, unescape

from gpufleet_sim.http import HttpServer, Reply, Request
from gpufleet_sim.weather import Refusal

WriteFault = Literal["conflict", "denied", "lost", "landed"]
"""`lost` fails before the write and `landed` after it; the client sees the same 500."""

_PAGE = 1000
_MAX_PUT_EVENTS_BYTES = 1_000_000


class Backplane(HttpServer):
    bucket = "fleet-bucket"

    def __init__(self, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        super().__init__()
        self.objects: dict[str, bytes] = {}
        self.buses = {"gpufleet"}
        self.delivered: list[dict[str, Any]] = []
        """The PutEvents entries that reached a bus, with `Detail` decoded."""
        self.secrets: dict[str, str] = {}
        self.on_write: Callable[[str], WriteFault | None] = lambda key: None
        self.on_entry: Callable[[dict[str, Any]], str | None] = lambda event: None
        """Returns an error code to refuse an event."""
        self._clock = clock
        self._modified: dict[str, datetime] = {}
        self._lock = threading.Lock()

    def answer(self, request: Request) -> Reply:
        if target := request.headers.get("X-Amz-Target"):
            call = target.rpartition(".")[2]
            self.admit(call)
            answer = {
                "PutEvents": self._put_events,
                "DescribeEventBus": self._bus,
                "GetSecretValue": self._secret,
            }
            return answer[call](json.loads(request.body))
        bucket, _, key = request.path.lstrip("/").partition("/")
        call = {"PUT": "PutObject", "POST": "DeleteObjects"}.get(
            request.method, "GetObject" if key else "ListObjects"
        )
        self.admit(call)
        if bucket != self.bucket:
            return _s3_error(404, "NoSuchBucket")
        if call == "PutObject":
            return self._put(key, request)
        if call == "ListObjects":
            return self._list(request.query)
        if call == "DeleteObjects":
            for doomed in re.findall(r"<Key>(.*?)</Key>", request.body.decode()):
                self.objects.pop(unescape(doomed), None)
            return Reply(b"<DeleteResult/>")
        body = self.objects.get(key)
        return _s3_error(404, "NoSuchKey") if body is None else Reply(body, headers={"ETag": _etag(body)})

    def refusal(self, kind: Refusal, call: str) -> Reply:
        status, code = {"throttled": (503, "SlowDown"), "unavailable": (500, "InternalError")}.get(
            kind, (403, "AccessDenied")
        )
        return _s3_error(status, code) if "Object" in call else _json_error(status, f"{code}Exception")

    def _put(self, key: str, request: Request) -> Reply:
        fault = self.on_write(key)
        if fault in _WRITE_REFUSALS:
            return _s3_error(*_WRITE_REFUSALS[fault])
        with self._lock:
            current, expected = self.objects.get(key), request.headers.get("If-Match")
            if expected and current is None:
                return _s3_error(404, "NoSuchKey")
            if current is not None and (
                "If-None-Match" in request.headers or expected not in (None, _etag(current))
            ):
                return _s3_error(412, "PreconditionFailed")
            self.objects[key], self._modified[key] = request.body, self._clock()
        return _s3_error(500, "InternalError") if fault else Reply(b"", headers={"ETag": _etag(request.body)})

    def _list(self, query: dict[str, str]) -> Reply:
        after = query.get("continuation-token") or query.get("start-after", "")
        objects, prefix = self.objects.copy(), query.get("prefix", "")
        keys = sorted(key for key in objects if key.startswith(prefix) and key > after)
        if query.get("delimiter") == "/":
            below = (key.removeprefix(prefix).partition("/") for key in keys)
            folders = sorted({f"{prefix}{name}/" for name, slash, _ in below if slash})
            body = "".join(f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders)
            return Reply(f"<ListBucketResult>{body}</ListBucketResult>".encode())
        more = len(keys) > _PAGE
        body = f"<IsTruncated>{str(more).lower()}</IsTruncated>"
        body += f"<NextContinuationToken>{escape(keys[_PAGE - 1])}</NextContinuationToken>" if more else ""
        for key in keys[:_PAGE]:
            modified = self._modified.get(key, self._clock()).isoformat()
            body += f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            body += f"<LastModified>{modified}</LastModified></Contents>"
        return Reply(f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def _put_events(self, body: dict[str, Any]) -> Reply:
        entries = body["Entries"]
        size = sum(
            len(entry[part].encode()) for entry in entries for part in ("Source", "DetailType", "Detail")
        )
        if not 1 <= len(entries) <= 10 or size >= _MAX_PUT_EVENTS_BYTES:
            return _json_error(400, "ValidationException")
        results = []
        for entry in entries:
            event = json.loads(entry["Detail"]) if entry["Detail"].startswith("{") else None
            if code := "MalformedDetail" if event is None else self.on_entry(event):
                results.append({"ErrorCode": code, "ErrorMessage": "refused"})
                continue
            if entry["EventBusName"].rpartition("/")[2] in self.buses:
                self.delivered.append(entry | {"Detail": event})
            results.append({"EventId": f"accepted-{len(self.delivered)}"})
        return Reply(
            {"FailedEntryCount": sum("ErrorCode" in result for result in results), "Entries": results}
        )

    def _bus(self, body: dict[str, Any]) -> Reply:
        if body["Name"].rpartition("/")[2] not in self.buses:
            return _json_error(400, "ResourceNotFoundException")
        is_arn = body["Name"].startswith("arn:")
        arn = body["Name"] if is_arn else f"arn:aws:events:us-east-1:111122223333:event-bus/{body['Name']}"
        return Reply({"Name": arn.rpartition("/")[2], "Arn": arn})

    def _secret(self, body: dict[str, Any]) -> Reply:
        if body["SecretId"] not in self.secrets:
            return _json_error(400, "ResourceNotFoundException")
        return Reply({"SecretString": self.secrets[body["SecretId"]]})


_WRITE_REFUSALS: dict[WriteFault | None, tuple[int, str]] = {
    "conflict": (409, "ConditionalRequestConflict"),
    "denied": (403, "AccessDenied"),
    "lost": (500, "InternalError"),
}


def _etag(body: bytes) -> str:
    return f'"{md5(body, usedforsecurity=False).hexdigest()}"'


def _s3_error(status: int, code: str) -> Reply:
    return Reply(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), status)


def _json_error(status: int, code: str) -> Reply:
    return Reply({"__type": code, "message": code}, status)
