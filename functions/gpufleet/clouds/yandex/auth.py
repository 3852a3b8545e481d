"""The IAM token of one source: given, made from an authorized key, or federated from an AWS role."""

import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode, urljoin

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex.api import Api, Rpc
from gpufleet.clouds.yandex.permissions import AWS_TOKEN_SECONDS, CREATE_TOKEN, EXCHANGE_TOKEN, GET_AWS_TOKEN
from gpufleet.clouds.yandex.source import KEY_FILE_VARIABLE, TOKEN_VARIABLE, YandexSource
from gpufleet.support.aws import aws_errors, explain
from gpufleet.support.failures import (
    BadCredentials,
    CloudError,
    Denied,
    Malformed,
    Meaning,
    Unavailable,
    error_for_status,
)
from gpufleet.support.http import Http
from gpufleet.support.redaction import never_show
from gpufleet.support.secrets import read_file, shown_reference
from gpufleet.support.tokens import TokenCache

T = TypeVar("T")

_NEEDED = (
    "Yandex Cloud needs a service account's authorized key (`yc iam key create --output key.json`) "
    "or an IAM token (`yc iam create-token`)."
)
_IAM_TOKEN = re.compile(r"t\d+\.[!-~]+")
_KEY_FIELDS = ("id", "service_account_id", "private_key")
_OTHER_KINDS = {
    r"\A(y\d_|AQAAAA)": "an OAuth token, which Yandex Cloud has retired",
    r"\AAQVN": "an API key",
    r"\b(AKIA|ASIA)[A-Z0-9]{16}\b|aws_access_key_id|AccessKeyId": "an AWS access key",
    r"\bYC[A-Z][\w-]{22}": "an S3-style static access key",
    r'\Aya29\.|"type"\s*:\s*"(\w+_account|authorized_user)"': "a Google Cloud credential",
    r"ocid1\.": "an OCI key",
    r"\A(-----BEGIN|PLEASE DO NOT REMOVE)": "a bare private key, without the JSON around it",
    r"\A\{": f"JSON that is broken or lacks one of {', '.join(_KEY_FIELDS)}",
}
_KEY_ADVICE = (
    "Check that the key still exists, that `installation` is the key's own, and this machine's clock."
)
_KEY_REFUSALS: dict[int, Meaning] = {
    **dict.fromkeys((400, 401, 404), partial(BadCredentials, advice=_KEY_ADVICE)),
    403: partial(Denied, advice="Check that the service account is not suspended."),
}


@dataclass(frozen=True)
class AuthorizedKey:
    id: str
    service_account_id: str
    private_key: str = field(repr=False)


class Auth:
    def __init__(self, source: YandexSource, secret: str | None, api: Api) -> None:
        self._source = source
        self._secret = secret
        self._api = api
        self._tokens = TokenCache[str]()

    def with_token(self, caller: Caller, work: Callable[[str], T]) -> T:
        """Run `work` with an IAM token. One that is refused is replaced once, where it can be.

        Call this outside `caller.call`, since making a token needs one of the caller's slots.
        """
        key = None if self._source.service_account else self._find_secret()
        if isinstance(key, str):
            try:
                return work(key)
            except BadCredentials as error:
                error.advice = (
                    "An IAM token lasts 12 hours at most: make a new one, or use an authorized key."
                )
                raise
        issue = partial(self._create, key, caller) if key else partial(self._federate, caller)
        token = self._tokens.get(issue, caller.remaining, identity=key)
        try:
            return work(token)
        except BadCredentials:
            self._tokens.drop(token)
        return work(self._tokens.get(issue, caller.remaining, identity=key))

    def _find_secret(self) -> AuthorizedKey | str:
        """The environment and the key file are read each time, so that a rotated key is picked up."""
        if self._secret is not None:
            reference = self._source.credentials
            return _parse_secret(self._secret, shown_reference(reference) if reference else "the secret")
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            return _parse_secret(token, TOKEN_VARIABLE)
        if place := os.environ.get(KEY_FILE_VARIABLE, "").strip():
            # Terraform lets this variable hold the key itself.
            inline = place.startswith("{") or "PRIVATE KEY" in place
            return _parse_secret(
                place if inline else read_file(place, f"{KEY_FILE_VARIABLE} file"), KEY_FILE_VARIABLE
            )
        raise BadCredentials(
            f"neither {TOKEN_VARIABLE} nor {KEY_FILE_VARIABLE} is set",
            advice=f"Set one, or the source's `credentials`. {_NEEDED}",
        )

    def _create(self, key: AuthorizedKey, caller: Caller) -> tuple[str, float]:
        import jwt
        from yandex.cloud.iam.v1.iam_token_service_pb2 import CreateIamTokenRequest
        from yandex.cloud.iam.v1.iam_token_service_pb2_grpc import IamTokenServiceStub

        now = int(time.time())
        audience = f"{self._source.public_url('iam')}/iam/v1/tokens"
        claims = {"iss": key.service_account_id, "aud": audience, "iat": now, "exp": now + 600}
        try:
            assertion = never_show(jwt.encode(claims, key.private_key, "PS256", headers={"kid": key.id}))
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise BadCredentials("the key's private_key is not an RSA private key", advice=_NEEDED) from None

        def request() -> tuple[str, float]:
            rpc = Rpc(CREATE_TOKEN, "iam", IamTokenServiceStub, CreateIamTokenRequest, _KEY_REFUSALS)
            reply = self._api.send(rpc, {"jwt": assertion}, caller.timeout)
            if not reply.iam_token or not reply.HasField("expires_at"):
                raise Malformed("the reply has no token")
            return never_show(reply.iam_token), reply.expires_at.seconds - time.time()

        return caller.call(CREATE_TOKEN, request)

    def _federate(self, caller: Caller) -> tuple[str, float]:
        """AWS signs a token that names this process's role, and Yandex trades it for its own."""
        url, account = str(self._source.exchange_url), str(self._source.service_account)
        sts_url = urljoin(url, "/") if self._source.endpoint else None
        proof = caller.call(GET_AWS_TOKEN, lambda: _aws_token(sts_url, account, caller.timeout))
        return caller.call(EXCHANGE_TOKEN, lambda: _exchange(url, account, proof, caller.timeout))


def _parse_secret(text: str, origin: str) -> AuthorizedKey | str:
    """An authorized key, or an IAM token. A secret of another kind is never sent anywhere."""
    if _IAM_TOKEN.fullmatch(text):
        return never_show(text)
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    if isinstance(document, dict) and all(isinstance(document.get(name), str) for name in _KEY_FIELDS):
        never_show(document["private_key"])
        return AuthorizedKey(*(document[name] for name in _KEY_FIELDS))
    kinds = (kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, text))
    raise BadCredentials(f"{origin} holds {next(kinds, 'neither a key nor an IAM token')}", advice=_NEEDED)


def _aws_token(url: str | None, audience: str, timeout: float) -> str:
    import boto3
    from botocore import exceptions
    from botocore.config import Config
    from botocore.parsers import ResponseParserError

    unusable: tuple[type[Exception], ...] = (*aws_errors(), ValueError, RuntimeError)
    config = Config(connect_timeout=timeout, read_timeout=timeout, retries={"max_attempts": 0})
    try:
        session = boto3.Session()
        if not session.region_name:  # STS's global endpoint does not have this operation.
            raise exceptions.NoRegionError
        reply = session.client("sts", endpoint_url=url, config=config).get_web_identity_token(
            Audience=[audience], SigningAlgorithm="RS256", DurationSeconds=AWS_TOKEN_SECONDS
        )
        return never_show(reply["WebIdentityToken"])
    except exceptions.ClientError as error:
        raise _sort_sts(error) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Unavailable(explain(error)) from None
    except (KeyError, ResponseParserError):
        raise Malformed("the reply is not STS's") from None
    except unusable as error:
        raise BadCredentials(
            explain(error), advice="Keyless access needs AWS credentials and a region."
        ) from None


def _sort_sts(error: Any) -> CloudError:
    code = explain(error).partition(":")[0]
    # A credential provider's refusal may repeat whatever was written in place of a role's ARN.
    cause = explain(error) if error.operation_name == GET_AWS_TOKEN.name else code
    if code.startswith("OutboundWebIdentityFederationDisabled"):
        return Denied(cause, advice="Run `aws iam enable-outbound-web-identity-federation` once.")
    if code.startswith("AccessDenied"):
        return Denied(cause, advice=f"Allow the AWS role {GET_AWS_TOKEN.grant} for this audience.")
    status = 429 if code.startswith("Throttling") else error.response["ResponseMetadata"]["HTTPStatusCode"]
    refused = partial(BadCredentials, advice="Check this process's AWS credentials.")
    return error_for_status(status, cause, dict.fromkeys((400, 401, 403), refused))


def _exchange(url: str, account: str, proof: str, timeout: float) -> tuple[str, float]:
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": proof,
        "audience": account,
    }
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    status, _, data = Http().send(
        "POST", url, timeout=timeout, headers=headers, body=urlencode(form).encode()
    )
    if status in (400, 401, 403):
        raise BadCredentials(
            f"the AWS role's token was refused (HTTP {status})",
            advice="Check the federation's issuer and audience, and that the federated credential's subject "
            "is the role's ARN; `gpufleet policy` prints the commands.",
        )
    if status >= 300:
        error = error_for_status(status, f"HTTP {status}")
        if isinstance(error, Malformed):
            error.advice = "Check `token_url`."
        raise error
    try:
        reply = json.loads(data)
        return never_show(reply["access_token"]), float(reply["expires_in"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Malformed("the reply has no token") from None
