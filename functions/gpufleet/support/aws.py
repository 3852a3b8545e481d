"""boto3 clients for gpufleet's own account: the store, the bus, queues and secrets."""

import re
import threading
import time
from functools import partial
from typing import Any

from gpufleet.support.certificates import BadCertificate, certificate_error
from gpufleet.support.deadlines import remaining
from gpufleet.support.logs import log_call
from gpufleet.support.redaction import HIDDEN, shown_path

STS_IS_OFF = "RegionDisabledException"
_creating = threading.Lock()
# The values in botocore's messages that botocore chose itself, and that no user or server supplied.
_SAFE_VALUES = ("provider", "cred_var", "env_var", "method_name", "operation_name", "service_name")

HYPERPOD_SOURCE = "aws.sagemaker"
HYPERPOD_DETAIL_TYPES = (
    "SageMaker HyperPod Cluster State Change",
    "SageMaker HyperPod Cluster Node Health Event",
    "SageMaker HyperPod Cluster Event",
)


def own_client(service: str, region: str | None = None, attempts: int = 3) -> Any:
    """A new client with the AWS CLI's identity and region. Its endpoint follows `AWS_ENDPOINT_URL`."""
    from botocore.config import Config

    from gpufleet.support.aws_login import LoginSession

    config = Config(
        connect_timeout=5,
        read_timeout=15,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=32,
    )
    with _creating:
        session: Any = LoginSession()
        client = session.create_client(service, region_name=region, config=config)
    client.meta.events.register("provide-client-params", _note_key)
    client.meta.events.register("request-created", _note_start)
    client.meta.events.register_first("needs-retry", partial(_log_attempt, service))
    client.meta.events.register_first("needs-retry", _stop_at_deadline)
    return client


def region_of(name_or_arn: str) -> str | None:
    parts = name_or_arn.split(":")
    return parts[3] if parts[0] == "arn" and len(parts) > 4 else None


def aws_errors() -> tuple[type[Exception], ...]:
    """What a boto3 call may raise. Its credential providers let the errors of their files through."""
    from botocore.exceptions import BotoCoreError, ClientError

    return BotoCoreError, ClientError, OSError


def is_refusal(error: Exception) -> bool:
    """Whether the service itself answered, so that advice on its resources and grants may apply."""
    from botocore.exceptions import ClientError

    return isinstance(error, ClientError) and not error.operation_name.startswith("AssumeRole")


def bad_certificate(error: Exception) -> BadCertificate | None:
    from botocore.exceptions import SSLError

    return certificate_error(error, "AWS", "AWS_CA_BUNDLE") if isinstance(error, SSLError) else None


def explain(error: Exception) -> str:
    """What boto3 raised, without the profile names, paths and command output that its own text quotes."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        return _explain_refusal(error)
    if isinstance(error, exceptions.LoginTokenLoadError):
        return "the session of `aws login` is missing or damaged; run `aws login`"
    if isinstance(error, exceptions.SSOTokenLoadError | exceptions.TokenRetrievalError):
        return "the single sign-on session is missing or has ended; run `aws sso login`"
    if refused := bad_certificate(error):
        return f"{refused.cause}. {refused.advice}".rstrip(".")
    if isinstance(error, TimeoutError) or not remaining():
        return "no answer came before the deadline"
    if isinstance(error, exceptions.ProfileNotFound):
        return "the AWS profile that is asked for does not exist (see AWS_PROFILE)"
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return f"no answer came ({type(error).__name__})"
    if isinstance(error, exceptions.BotoCoreError):
        values = {name: value if name in _SAFE_VALUES else HIDDEN for name, value in error.kwargs.items()}
        if "path" in values:
            values["path"] = shown_path(error.kwargs["path"])
        return error.fmt.format(**values).rstrip(".")
    if isinstance(error, OSError) and error.filename:
        return f"{shown_path(error.filename)}: {error.strerror}"
    return type(error).__name__


def _explain_refusal(error: Any) -> str:
    found = error.response.get("Error", {})
    code, message = found.get("Code", ""), found.get("Message")
    if not code.isalpha():  # Without a code of AWS's own, the message is the raw body.
        return f"HTTP {error.response.get('ResponseMetadata', {}).get('HTTPStatusCode')}"
    if code == STS_IS_OFF:
        return f"{code}: STS is switched off in this region; activate it under IAM's account settings"
    if is_refusal(error):
        return f"{code}: {message}".rstrip(".")
    # STS repeats the role that a variable or profile names, and a secret may have been pasted there.
    is_about_mfa = re.search("MultiFactorAuthentication|tokenCode", str(message))
    return f"{error.operation_name}: {code}" + (" (the MFA code was refused)" if is_about_mfa else "")


def _note_key(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    context["gpufleet_key"] = params.get("Key") or params.get("Prefix")


def _note_start(request: Any, **_: Any) -> None:
    request.context["gpufleet_began"] = time.monotonic()


def _stop_at_deadline(response: Any, attempts: int, **_: Any) -> None:
    """botocore would sleep for up to this long before its next attempt."""
    has_failed = response is None or response[0].status_code >= 500
    if has_failed and remaining() < 2 ** (attempts - 1):
        raise TimeoutError


def _log_attempt(
    service: str, operation: Any, attempts: int, response: Any, request_dict: dict[str, Any], **rest: Any
) -> None:
    context = request_dict["context"]
    outcome = f"HTTP {response[0].status_code}" if response else type(rest["caught_exception"]).__name__
    name = " ".join(filter(None, (operation.name, context["gpufleet_key"])))
    log_call(service, name, context["gpufleet_began"], attempts, outcome)
