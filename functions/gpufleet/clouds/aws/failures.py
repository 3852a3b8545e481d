"""Sorts botocore's errors into the shared kinds."""

import re
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from gpufleet.clouds.aws.regions import ALWAYS_ENABLED
from gpufleet.support.failures import (
    BadCredentials,
    CloudError,
    Denied,
    Gone,
    Malformed,
    Throttled,
    Unavailable,
)

_THROTTLED = {"Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded"}
_UNKNOWN_KEY = {"UnrecognizedClientException", "InvalidClientTokenId"}
_REFUSED = {
    *_UNKNOWN_KEY,
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired", "MissingAuthenticationTokenException"),
    *("InvalidSignatureException", "SignatureDoesNotMatch", "IncompleteSignatureException"),
}
_NOT_FOUND = re.compile(r"could not find|not found|does not exist", re.IGNORECASE)


class ClosedRegion(Denied):
    """HyperPod is not offered in the region, or the account may not use it. This proves no absence."""


def sort_refusal(error: ClientError, region: str, params: Mapping[str, Any]) -> CloudError:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    found = error.response.get("Error", {})
    code, message = str(found.get("Code") or ""), str(found.get("Message") or "")
    if not code.isalpha():
        # Not AWS's own error: botocore has put the raw body in the message.
        code, message = f"HTTP {status}", ""
    cause = f"{code}: {message}" if message else code
    if code in _THROTTLED or status == 429:
        return Throttled(cause)
    if closed := _closed_region(code, message, region, error.operation_name):
        return closed
    if code in _REFUSED:
        # The message of a signature error repeats the request's headers.
        return BadCredentials(
            f"AWS refused the credentials ({code})",
            advice="Renew them (`aws sso login`, or new keys), and check this machine's clock.",
        )
    if code.startswith("AccessDenied") or status in (401, 403):
        return Denied(cause)
    if code == "AWSOrganizationsNotInUseException":
        return Denied(cause, advice="This account is in no organization; use `accounts` instead.")
    if _names_the_missing(code, message, params):
        return Gone(cause)
    return Unavailable(cause) if status >= 500 or status == 408 else Malformed(cause)


def _closed_region(code: str, message: str, region: str, operation: str) -> ClosedRegion | None:
    if operation != "ListClusters":
        return None
    if code == "UnknownOperationException":
        return ClosedRegion(f"HyperPod is not offered in {region}", advice="Remove it from `regions`.")
    if code in _UNKNOWN_KEY and region not in ALWAYS_ENABLED:
        return ClosedRegion(
            f"{region} does not know these credentials ({code})",
            advice="Enable the region for this account or remove it from `regions`; else renew them.",
        )
    if code.startswith("AccessDenied") and "service control policy" in message:
        return ClosedRegion(message, advice=f"Allow {region} in that policy, or remove it from `regions`.")
    return None


def _names_the_missing(code: str, message: str, params: Mapping[str, Any]) -> bool:
    asked = params.get("NodeId") or params.get("ClusterName")
    if not asked:
        return False
    if code == "ValidationException":
        return bool(_NOT_FOUND.search(message)) and asked.rpartition("/")[2] in message
    return code == "ResourceNotFound"
