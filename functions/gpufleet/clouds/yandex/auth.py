"""The IAM token of one source: given, made from an authorized key, or federated from an AWS role."""

import threading
import time
from functools import partial
from typing import NamedTuple

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex.credentials import NEEDED, AuthorizedKey, local_secret, parse_secret
from gpufleet.clouds.yandex.permissions import CREATE_TOKEN
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.clouds.yandex.transport import Meanings, Rpc, Transport
from gpufleet.support.failures import BadCredentials, Denied, Malformed, OutOfTime
from gpufleet.support.redaction import never_show

# A token lasts up to 12 hours, but Yandex advises a new one every hour.
MAX_TOKEN_AGE_SECONDS = 3600
_KEY_ADVICE = (
    "Check that the key still exists, that `installation` is the key's own, and this machine's clock."
)
_KEY_REFUSALS: Meanings = {
    **dict.fromkeys(
        ("UNAUTHENTICATED", "INVALID_ARGUMENT", "NOT_FOUND"), partial(BadCredentials, advice=_KEY_ADVICE)
    ),
    "PERMISSION_DENIED": partial(Denied, advice="Check that the service account is not suspended."),
}


class _Issued(NamedTuple):
    token: str
    key: AuthorizedKey | None
    renew_at: float


class Tokens:
    """Safe to share between threads and scopes: one of them renews while the others wait."""

    def __init__(self, source: YandexSource, secret: str | None, transport: Transport) -> None:
        self._source = source
        self._secret = secret
        self._transport = transport
        self._issued: _Issued | None = None
        self._renewing = threading.Lock()

    def get(self, calls: Caller) -> str:
        """Call this outside `calls.call`, since it may need one of its slots."""
        key = None if self._source.service_account else self._read_secret()
        if isinstance(key, str):
            return key
        if not self._renewing.acquire(timeout=calls.remaining):
            raise OutOfTime("no IAM token came in time")
        try:
            issued = self._issued
            # The wall clock, since the monotonic one stops while a laptop sleeps.
            if issued is None or issued.key != key or time.time() >= issued.renew_at:
                # On a thread of its own, so that a reply that drips cannot hold the lock past the deadline.
                token, seconds = calls.result(calls.start(partial(self._issue, key, calls)))
                use_for = min(MAX_TOKEN_AGE_SECONDS, seconds / 2)
                issued = self._issued = _Issued(token, key, time.time() + use_for)
            return issued.token
        finally:
            self._renewing.release()

    def drop(self, token: str) -> bool:
        """Forget a token that was refused, and say whether another can be made."""
        issued = self._issued
        if issued is not None and issued.token == token:
            self._issued = issued._replace(renew_at=0)
        return issued is not None

    def _read_secret(self) -> AuthorizedKey | str:
        if self._secret is None:
            return parse_secret(*local_secret())
        return parse_secret(self._secret, self._source.credentials or "the secret")

    def _issue(self, key: AuthorizedKey | None, calls: Caller) -> tuple[str, float]:
        """A token, and how many seconds it lasts."""
        if key is None:
            from gpufleet.clouds.yandex.federation import federate

            return federate(self._source, calls)
        return calls.call(CREATE_TOKEN, partial(self._create, self._assertion(key), calls))

    def _assertion(self, key: AuthorizedKey) -> str:
        import jwt

        now = int(time.time())
        audience = f"{self._source.public_url('iam')}/iam/v1/tokens"
        claims = {"iss": key.service_account_id, "aud": audience, "iat": now, "exp": now + 600}
        try:
            return never_show(jwt.encode(claims, key.private_key, "PS256", headers={"kid": key.id}))
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise BadCredentials("the key's private_key is not an RSA private key", advice=NEEDED) from None

    def _create(self, assertion: str, calls: Caller) -> tuple[str, float]:
        from yandex.cloud.iam.v1.iam_token_service_pb2 import CreateIamTokenRequest
        from yandex.cloud.iam.v1.iam_token_service_pb2_grpc import IamTokenServiceStub

        rpc = Rpc("iam", IamTokenServiceStub, "Create", _KEY_REFUSALS)
        reply = self._transport.send(rpc, CreateIamTokenRequest(jwt=assertion), calls.timeout)
        if not reply.iam_token or not reply.HasField("expires_at"):
            raise Malformed("the reply has no token")
        return never_show(reply.iam_token), reply.expires_at.seconds - time.time()
