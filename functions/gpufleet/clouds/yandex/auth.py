"""The IAM token of one source: given, borrowed, made from an authorized key, or federated from AWS."""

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
from gpufleet.adapter.source import USE_THE_VM
from gpufleet.clouds.yandex import yc
from gpufleet.clouds.yandex.api import Api, Rpc
from gpufleet.clouds.yandex.permissions import AWS_TOKEN_SECONDS, CREATE_TOKEN, EXCHANGE_TOKEN, GET_AWS_TOKEN
from gpufleet.clouds.yandex.source import KEY_FILE_VARIABLE, LOGIN_VARIABLES, TOKEN_VARIABLE, YandexSource
from gpufleet.support.aws import STS_IS_OFF, aws_errors, bad_certificate, explain
from gpufleet.support.borrowed_tokens import token_from_cli, token_from_vm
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
from gpufleet.support.pasted import json_object, mended_pem, unwrapped
from gpufleet.support.redaction import never_show, shown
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
    r"\A\{": f"JSON that lacks one of {', '.join(_KEY_FIELDS)}",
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
        key = None if self._source.service_account or self._source.uses_vm_identity else self._find_login()
        if isinstance(key, str):
            try:
                return work(key)
            except BadCredentials as error:
                error.advice = (
                    "An IAM token lasts 12 hours at most: make a new one, or use an authorized key."
                )
                raise
        issue = partial(self._issue, key, caller)
        token = self._tokens.get(issue, caller.remaining, identity=key)
        try:
            return work(token)
        except BadCredentials:
            self._tokens.drop(token)
        return work(self._tokens.get(issue, caller.remaining, identity=key))

    def _find_login(self) -> AuthorizedKey | yc.Profile | str:
        """The environment and the files are read each time, so that a rotated key is picked up."""
        if self._secret is not None:
            reference = self._source.credentials
            return _parse_secret(self._secret, shown_reference(reference) if reference else "the secret")
        for variable in () if self._source.profile else LOGIN_VARIABLES:
            if value := unwrapped(os.environ.get(variable, "")):
                # Terraform lets the key file's variable hold the key itself.
                is_path = variable == KEY_FILE_VARIABLE and not re.search(r"\A\{|PRIVATE KEY", value)
                return _parse_secret(read_file(value, f"{variable} file") if is_path else value, variable)
        if profile := yc.profile(self._source.profile):
            return _login_of(profile)
        raise BadCredentials(
            f"neither {TOKEN_VARIABLE} nor {KEY_FILE_VARIABLE} is set, and yc has no profile",
            advice=f"Run `yc init`, or set one of them or the source's `credentials`. {USE_THE_VM}",
        )

    def _issue(self, login: AuthorizedKey | yc.Profile | None, caller: Caller) -> tuple[str, float]:
        if isinstance(login, AuthorizedKey):
            return self._create(login, caller)
        if login:
            return token_from_cli(["yc", "iam", "create-token", "--profile", login.name], caller.timeout)
        if self._source.uses_vm_identity:
            return token_from_vm(os.environ.get("YC_METADATA_ADDR") or "169.254.169.254", caller.timeout)
        return self._federate(caller)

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


def _login_of(profile: yc.Profile) -> AuthorizedKey | yc.Profile:
    """A profile's key needs no `yc`. A person's sign-in, which only `yc` can renew, is left to it."""
    origin = f"the yc profile {shown(profile.name)}"
    if profile.is_for_a_vm:
        raise BadCredentials(f"{origin} uses the VM's service account", advice=USE_THE_VM)
    return _key_in(profile.settings.get("service-account-key")) or profile


def _key_in(document: object) -> AuthorizedKey | None:
    if isinstance(document, dict) and all(isinstance(document.get(name), str) for name in _KEY_FIELDS):
        return AuthorizedKey(
            document["id"], document["service_account_id"], mended_pem(document["private_key"])
        )
    return None


def _parse_secret(secret: str, origin: str) -> AuthorizedKey | str:
    """An authorized key, or an IAM token. A secret of another kind is never sent anywhere."""
    text = unwrapped(secret)
    if _IAM_TOKEN.fullmatch(text):
        return never_show(text)
    if text.startswith("{") and (key := _key_in(json_object(text, origin))):
        return key
    kinds = (kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, text))
    raise BadCredentials(f"{origin} holds {next(kinds, 'neither a key nor an IAM token')}", advice=_NEEDED)


def _aws_token(url: str | None, audience: str, timeout: float) -> str:
    from botocore import exceptions
    from botocore.config import Config
    from botocore.parsers import ResponseParserError

    from gpufleet.support.aws_login import LoginSession

    unusable: tuple[type[Exception], ...] = (*aws_errors(), ValueError, RuntimeError)
    config = Config(connect_timeout=timeout, read_timeout=timeout, retries={"max_attempts": 0})
    try:
        session: Any = LoginSession()
        if not session.get_config_variable("region"):  # STS's global endpoint does not have this operation.
            raise exceptions.NoRegionError
        reply = session.create_client("sts", endpoint_url=url, config=config).get_web_identity_token(
            Audience=[audience], SigningAlgorithm="RS256", DurationSeconds=AWS_TOKEN_SECONDS
        )
        return never_show(reply["WebIdentityToken"])
    except exceptions.ClientError as error:
        raise _sort_sts(error) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise bad_certificate(error) or Unavailable(explain(error)) from None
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
    if code == STS_IS_OFF:
        return Denied(explain(error), advice="Or set AWS_REGION to a region in which it is active.")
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
