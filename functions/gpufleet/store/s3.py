"""Objects in S3, with its conditional writes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from gpufleet.errors import NoSuchStoreError, StoreError
from gpufleet.store.objects import Entry, Objects, Stored, bucket_and_prefix
from gpufleet.support.aws import aws_errors, explain, own_client

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_REFUSED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_ADVICE = {
    # S3 answers 403 for a missing key unless the caller may list, so a 403 never means "first run".
    "AccessDenied": (
        " Reading needs s3:GetObject and s3:ListBucket; syncing also needs s3:PutObject, "
        "and compacting s3:DeleteObject."
    ),
    "NoSuchBucket": " Create the bucket, or correct `store`.",
}
_DELETE_BATCH = 1000


class S3Objects(Objects):
    def __init__(self, url: str) -> None:
        self._bucket, self._prefix = bucket_and_prefix(url)
        self._client: S3Client | None = None
        self._opening = threading.Lock()

    def get(self, key: str) -> Stored | None:
        with self._explained("read", key):
            try:
                reply = self._s3.get_object(Bucket=self._bucket, Key=self._prefix + key)
            except ClientError as error:
                if _code(error) == "NoSuchKey":
                    return None
                raise
            return Stored(reply["Body"].read(), reply["ETag"])

    def put(self, key: str, body: bytes) -> None:
        with self._explained("write", key):
            self._s3.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=body)

    def swap(self, key: str, body: bytes, version: str | None) -> str | None:
        put, bucket, full_key = self._s3.put_object, self._bucket, self._prefix + key
        with self._explained("write", key):
            try:
                if version is None:
                    # Guard: a first head is written only if absent.
                    return put(Bucket=bucket, Key=full_key, Body=body, IfNoneMatch="*")["ETag"]
                # Guard: the head swap is conditional.
                return put(Bucket=bucket, Key=full_key, Body=body, IfMatch=version)["ETag"]
            except ClientError as error:
                if _code(error) in _REFUSED:
                    return None
                raise

    def entries(self, prefix: str, after: str = "", before: str | None = None) -> list[Entry]:
        found: list[Entry] = []
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + prefix, StartAfter=self._prefix + (after or prefix)
        )
        with self._explained("list", prefix):
            for page in pages:
                for item in page.get("Contents", ()):
                    key = item["Key"].removeprefix(self._prefix)
                    if before is not None and key >= before:
                        return found
                    found.append(Entry(key, item["Size"], item["LastModified"]))
        return found

    def folders(self, prefix: str) -> list[str]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + prefix, Delimiter="/"
        )
        with self._explained("list", prefix):
            found = [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", ())]
        return [each.removeprefix(self._prefix) for each in found]

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _DELETE_BATCH):
            batch = keys[start : start + _DELETE_BATCH]
            with self._explained("delete", batch[0]):
                reply = self._s3.delete_objects(
                    Bucket=self._bucket,
                    Delete={"Objects": [{"Key": self._prefix + key} for key in batch], "Quiet": True},
                )
            for error in reply.get("Errors", ()):
                code = error["Code"]
                raise StoreError(
                    f"cannot delete s3://{self._bucket}/{error['Key']}: {code}.{_ADVICE.get(code, '')}"
                )

    def address(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}"

    @property
    def _s3(self) -> "S3Client":
        """Built on first use, and only once however many threads ask."""
        with self._opening:
            if self._client is None:
                with self._explained("open", ""):
                    self._client = own_client("s3")
            return self._client

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except aws_errors() as error:
            code = _code(error) if isinstance(error, ClientError) else ""
            kind = NoSuchStoreError if code == "NoSuchBucket" else StoreError
            raise kind(
                f"cannot {verb} {self.address(key)}: {explain(error)}.{_ADVICE.get(code, '')}"
            ) from None


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
