"""The few kinds that every failed call to another service is sorted into."""

import traceback
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import ClassVar

from pydantic import ValidationError

from gpufleet.errors import GpufleetError
from gpufleet.support.logs import logger
from gpufleet.support.redaction import redact, shown

MAX_CAUSE_CHARACTERS = 500
_PACKAGE = Path(__file__).parents[1]


class CloudError(GpufleetError):
    """Its text is stored and published.

    So `cause` holds only our own words, ids, values that have passed `shown`, and the code and message of
    a cloud's structured error. It never holds a reply's body or the text of a library's exception.
    """

    kind: ClassVar[str]
    default_advice: ClassVar[str]

    def __init__(self, cause: str, *, advice: str | None = None, operation: str | None = None) -> None:
        self.cause = " ".join(redact(cause).encode(errors="replace").decode().split())[:MAX_CAUSE_CHARACTERS]
        self.advice = redact(advice) if advice else self.default_advice
        self.operation = operation
        super().__init__(self.cause)

    def __str__(self) -> str:
        where = f"{self.operation}: " if self.operation else ""
        return f"{where}{self.kind}: {self.cause.rstrip('.')}. {self.advice}"


class BadCredentials(CloudError):
    """Missing, of the wrong kind, expired or refused."""

    kind = "credentials"
    default_advice = "Check this source's credentials."


class Denied(CloudError):
    kind = "denied"
    default_advice = "Grant the access that `gpufleet policy` prints."


class SwitchedOff(Denied):
    """The product's API is not enabled in the account, so nothing can be made with it."""


class Throttled(CloudError):
    kind = "throttled"
    default_advice = "If this lasts, raise `interval` or the API's quota."


class Gone(CloudError):
    """The cloud says, unambiguously, that the resource does not exist."""

    kind = "gone"
    default_advice = "The next sync looks again."


class Unavailable(CloudError):
    kind = "unavailable"
    default_advice = "Check the network and the cloud's status page; the next sync tries again."


class OutOfTime(CloudError):
    kind = "out of time"
    default_advice = "If this lasts, raise `deadline`."


class Malformed(CloudError):
    kind = "malformed"
    default_advice = "Check `endpoint` and any proxy; if they are right, report this as a bug."


class Bug(CloudError):
    """Something that gpufleet's code did not foresee."""

    kind = "bug in gpufleet"
    default_advice = "Please report it, with what `-v` prints; that holds no reply or secret."


Meaning = Callable[[str], CloudError]
"""Makes an error from its cause."""

_BY_STATUS: dict[int, Meaning] = {401: BadCredentials, 403: Denied, 408: Unavailable, 429: Throttled}


def error_for_status(status: int, cause: str, special: Mapping[int, Meaning] | None = None) -> CloudError:
    """The error that an HTTP status stands for. `special` has the statuses that a service uses otherwise."""
    return {**_BY_STATUS, **(special or {})}.get(status, Unavailable if status >= 500 else Malformed)(cause)


def as_cloud_error(error: Exception) -> CloudError:
    return error if isinstance(error, CloudError) else as_bug(error)


def as_bug(error: Exception) -> Bug:
    """Says what was raised and where, and logs the stack. The error's own text may quote anything."""
    frames = traceback.extract_tb(error.__traceback__)
    what = type(error).__name__ + _safe_detail(error)
    logger.debug("unexpected %s\n%s", what, "".join(traceback.format_list(frames)).rstrip())
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
    if not ours:
        return Bug(what)
    file = Path(ours[-1].filename).relative_to(_PACKAGE.parent).as_posix()
    return Bug(f"{what} at {file}:{ours[-1].lineno} in {ours[-1].name}")


def _safe_detail(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        return f" ({error.title}.{'.'.join(shown(str(part)) for part in first['loc'])}: {first['type']})"
    if isinstance(error, AttributeError) and error.name:
        return f" ({type(error.obj).__name__} has no {shown(error.name)})"
    return f" ({shown(str(error.args[0]))})" if isinstance(error, KeyError) and error.args else ""


def is_lockout(error: CloudError, sign_in_operations: Container[str | None]) -> bool:
    """Whether the account could not be entered at all, whichever call was being made."""
    is_refused = isinstance(error, Denied) and error.operation in sign_in_operations
    return is_refused or isinstance(error, BadCredentials)
