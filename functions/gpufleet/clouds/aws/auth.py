"""Finds a source's keys, and knows which of them sign for which account."""

import re
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.credentials import Credentials
from botocore.parsers import ResponseParserError

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.aws.api import Api, Json, SdkSession, StsIsOff, unusable_profile
from gpufleet.clouds.aws.permissions import ASSUME_ROLE, GET_CALLER_IDENTITY
from gpufleet.clouds.aws.source import AwsSource
from gpufleet.support.aws import aws_errors
from gpufleet.support.failures import BadCredentials, Denied, Malformed, Unavailable
from gpufleet.support.pasted import json_object, unwrapped
from gpufleet.support.redaction import never_show, redact, shown
from gpufleet.support.secrets import shown_reference
from gpufleet.support.tokens import TokenCache

# This is the longest that a role may last when another role assumes it.
_ROLE_SECONDS = 3600
# No account can switch STS off here, and the keys that it issues work in every region.
_STS_ALWAYS_ON = {"aws": "us-east-1"}
# Credential providers let through whatever a bad file, URL, reply or helper's output makes them raise.
_PROVIDER_ERRORS: tuple[type[Exception], ...] = (
    *aws_errors(),
    ResponseParserError,
    RuntimeError,
    ValueError,
    KeyError,
    AttributeError,
)


class Auth:
    def __init__(self, source: AwsSource, secret: str | None) -> None:
        self.api = Api(source, on_refused=self._drop)
        self._source = source
        self._secret = secret
        self._provider: Any = None
        self._own: Credentials | None = None
        self._finding = threading.Lock()
        self._identity: tuple[str, str] | None = None
        self._identifying = threading.Lock()
        self._roles: dict[str, TokenCache[Credentials]] = {}
        # STS repeats these in its refusals, and a secret may have been pasted in either.
        for value in (source.role, source.external_id):
            if value and not value.startswith("arn:") and shown(value) != value:
                never_show(value)

    def keys_for(self, account: str, caller: Caller) -> Credentials:
        """Keys known to be the account's: another's would list other clusters, and so fake removals."""
        if role := self._source.role_in(account):
            keys, actual = self.assume(role, caller), role.split(":")[4]
        else:
            keys = self.own_keys()
            actual = self.account_of(keys, caller)
        if actual != account:
            raise BadCredentials(
                f"the credentials lead to account {actual}, not {account}",
                advice="Restore that account's credentials, or end the scope with `gpufleet retire`.",
            )
        return keys

    def own_keys(self) -> Credentials:
        with self._finding:
            try:
                provider = self._provider = self._provider or self._find_provider()
                now = provider.get_frozen_credentials()
            except _PROVIDER_ERRORS as error:
                self._provider = None
                raise unusable_profile(error) from None
            if self._own is None or self._own.get_frozen_credentials()[:3] != now[:3]:
                self._own = _keys(*now[:3])
            return self._own

    def account_of(self, keys: Credentials, caller: Caller) -> str:
        """STS is asked once for each access key."""
        with self._identifying:
            if self._identity is None or self._identity[0] != keys.access_key:
                self._identity = (
                    keys.access_key,
                    self._sts(GET_CALLER_IDENTITY, "Account", keys, caller, {}),
                )
            return self._identity[1]

    def assume(self, role: str, caller: Caller) -> Credentials:
        cache = self._roles.get(role) or self._roles.setdefault(role, TokenCache())
        return cache.get(partial(self._lease, role, caller), caller.remaining)

    def _lease(self, role: str, caller: Caller) -> tuple[Credentials, float]:
        params: Json = {"RoleArn": role, "RoleSessionName": "gpufleet", "DurationSeconds": _ROLE_SECONDS}
        if self._source.external_id:
            params["ExternalId"] = self._source.external_id
        try:
            given = self._sts(ASSUME_ROLE, "Credentials", self.own_keys(), caller, params)
        except StsIsOff:
            raise
        except Denied as error:
            error.advice = redact(
                f"Check that {role} exists and trusts the caller, and `external_id`; "
                "`gpufleet policy` prints both sides."
            )
            raise
        keys = _keys(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"])
        return keys, given["Expiration"].timestamp() - time.time()

    def _sts(self, operation: Operation, field: str, keys: Credentials, caller: Caller, params: Json) -> Any:
        def request(region: str) -> Any:
            reply = self.api.send(operation, region, keys, params)
            if not reply.get(field):
                raise Malformed(f"the reply has no {field}")
            return reply[field]

        def here_or_elsewhere() -> Any:
            try:
                return request(self._source.home_region)
            except StsIsOff:
                if elsewhere := _STS_ALWAYS_ON.get(self._source.partition):
                    with suppress(Denied, Unavailable):  # A policy or a firewall may close that region.
                        return request(elsewhere)
                raise

        return caller.call(operation, here_or_elsewhere)

    def _drop(self, refused: Credentials) -> None:
        """Makes the next request find new keys."""
        self._provider = None
        for cache in list(self._roles.values()):
            cache.drop(refused)

    def _find_provider(self) -> Credentials:
        if self._secret is not None:
            return _keys_in(self._secret, self._source)
        # A new session reads the environment and the files again.
        session = SdkSession(self._source)
        session.set_config_variable(
            "region", session.get_config_variable("region") or self._source.home_region
        )
        provider = session.get_credentials()
        if provider is None:
            where = (
                f"in the profile {shown(session.profile)}"
                if session.profile
                else "in the environment or ~/.aws"
            )
            raise BadCredentials(
                f"no AWS credentials were found {where}",
                advice="Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or this source's `profile` or `credentials`.",
            )
        found: Credentials = provider
        return found


def _keys(key_id: str, secret: str, token: str | None) -> Credentials:
    return Credentials(key_id, never_show(secret), never_show(token) if token else None)


def _keys_in(secret: str, source: AwsSource) -> Credentials:
    """Access keys as the AWS CLI prints them: JSON, `export` lines, or one profile of a credentials file."""
    origin = shown_reference(source.credentials) if source.credentials else "the secret"
    text = unwrapped(secret)
    lines = re.findall(r"""(?im)\b(aws_\w+) *= *["']?([^\s"']+)""", text)
    found = json_object(text, origin) if text.startswith("{") else dict(lines)
    if not text.startswith("{") and len(found) < len(lines):
        raise BadCredentials(f"{origin} holds several profiles", advice="Keep one, or use `profile` instead.")
    try:
        found = found.get("AccessKey") or found.get("Credentials") or found
        fields = {key.lower().replace("_", "").removeprefix("aws"): value for key, value in found.items()}
        key_id, key = fields["accesskeyid"].strip(), fields["secretaccesskey"].strip()
        return _keys(key_id, key, fields.get("sessiontoken"))
    except (KeyError, AttributeError):
        raise BadCredentials(
            f"{origin} does not hold AWS access keys",
            advice='Give JSON such as {"AccessKeyId": "...", "SecretAccessKey": "..."}.',
        ) from None
