"""Which keys sign for which account."""

import json
import threading
import time
from typing import Any, NamedTuple

from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.aws.api import Api, Json, SdkSession
from gpufleet.clouds.aws.failures import ClosedRegion
from gpufleet.clouds.aws.permissions import ASSUME_ROLE, GET_CALLER_IDENTITY
from gpufleet.clouds.aws.source import AwsSource
from gpufleet.support.failures import BadCredentials, Denied
from gpufleet.support.redaction import never_show

# The longest that a role may last when another role assumes it.
ROLE_SECONDS = 3600
RENEW_AFTER_SECONDS = 2700


class _Lease(NamedTuple):
    keys: Credentials
    renew_at: float


def _keys(key_id: str, secret: str, token: str | None) -> Credentials:
    return Credentials(key_id, never_show(secret), never_show(token) if token else None)


def keys_in(secret: str, name: str | None) -> Credentials:
    """Access keys as the AWS CLI prints them, or under the names of its credentials file."""
    try:
        found = json.loads(secret)
        found = found.get("AccessKey") or found.get("Credentials") or found
        fields = {key.lower().replace("_", "").removeprefix("aws"): value for key, value in found.items()}
        key_id, key = fields["accesskeyid"].strip(), fields["secretaccesskey"].strip()
        return _keys(key_id, key, fields.get("sessiontoken"))
    except (ValueError, KeyError, AttributeError):
        raise BadCredentials(
            f"{name} does not hold AWS access keys",
            advice='It must be JSON: {"AccessKeyId": "...", "SecretAccessKey": "..."}.',
        ) from None


class Auth:
    def __init__(self, source: AwsSource, secret: str | None) -> None:
        self._source = source
        self._secret = secret
        self._api = Api(source.profile, source.endpoint)
        self._provider: Any = None
        self._own: Credentials | None = None
        self._identity: tuple[str, str] | None = None
        self._leases: dict[str, _Lease] = {}
        self._locks: dict[str, threading.Lock] = {}

    def send(self, call: Operation, region: str, keys: Credentials, params: Json) -> Json:
        """One request. Keys that AWS refuses are dropped, so that the next request gets new ones."""
        try:
            return self._api.send(call, region, keys, params)
        except (BadCredentials, ClosedRegion):  # an opt-in region refuses bad keys as if it were closed
            self._provider = None
            for role, lease in list(self._leases.items()):
                if lease.keys is keys:
                    self._leases.pop(role, None)
            raise

    def keys_for(self, account: str, calls: Caller) -> Credentials:
        """Keys known to be the account's: another's would list other clusters, and so fake removals."""
        if role := self._source.role_in(account):
            keys, actual = self.assume(role, calls), role.split(":")[4]
        else:
            keys = self.own_keys()
            actual = self.account_of(keys, calls)
        if actual != account:
            raise BadCredentials(
                f"the credentials lead to account {actual}, not {account}",
                advice="Restore that account's credentials, or end the scope with `gpufleet retire`.",
            )
        return keys

    def own_keys(self) -> Credentials:
        with self._lock("keys"):
            try:
                provider = self._provider = self._provider or self._find_provider()
                now = provider.get_frozen_credentials()
            except (BotoCoreError, ClientError, RuntimeError, OSError, ValueError) as error:
                self._provider = None
                raise BadCredentials(
                    f"cannot load AWS credentials: {error}",
                    advice="Check the profile; if it uses single sign-on, run `aws sso login`.",
                ) from None
            if self._own is None or self._own.get_frozen_credentials()[:3] != now[:3]:
                self._own = _keys(*now[:3])
            return self._own

    def account_of(self, keys: Credentials, calls: Caller) -> str:
        """Asked once for each access key."""
        with self._lock("identity"):
            if self._identity is None or self._identity[0] != keys.access_key:
                account = calls.call(
                    GET_CALLER_IDENTITY, lambda: self._sts(GET_CALLER_IDENTITY, keys, {})["Account"]
                )
                self._identity = (keys.access_key, account)
            return self._identity[1]

    def assume(self, role: str, calls: Caller) -> Credentials:
        with self._lock(role):
            lease = self._leases.get(role)
            # Wall time, since the monotonic clock stands still while a laptop sleeps.
            if lease is None or time.time() >= lease.renew_at:
                own = self.own_keys()
                lease = self._leases[role] = calls.call(ASSUME_ROLE, lambda: self._lease(role, own))
            return lease.keys

    def _lease(self, role: str, own: Credentials) -> _Lease:
        params: Json = {"RoleArn": role, "RoleSessionName": "gpufleet", "DurationSeconds": ROLE_SECONDS}
        if self._source.external_id:
            params["ExternalId"] = self._source.external_id
        try:
            given = self._sts(ASSUME_ROLE, own, params)["Credentials"]
        except Denied as error:
            error.advice = f"Check that {role} exists and trusts the caller, and `external_id`; "
            error.advice += "`gpufleet policy` prints both sides."
            raise
        return _Lease(
            _keys(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]),
            min(time.time() + RENEW_AFTER_SECONDS, given["Expiration"].timestamp() - 300),
        )

    def _sts(self, call: Operation, keys: Credentials, params: Json) -> Json:
        return self.send(call, self._source.home_region, keys, params)

    def _find_provider(self) -> Credentials:
        if self._secret is not None:
            return keys_in(self._secret, self._source.credentials)
        # A new session reads the environment and the files again.
        session = SdkSession(self._source.profile, self._source.endpoint)
        session.set_config_variable(
            "region", session.get_config_variable("region") or self._source.home_region
        )
        provider = session.get_credentials()
        if provider is None:
            where = f"in the profile {session.profile}" if session.profile else "in the environment or ~/.aws"
            raise BadCredentials(
                f"no AWS credentials were found {where}",
                advice="Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or this source's `profile` or `credentials`.",
            )
        return provider

    def _lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())
