"""Access keys, Signature Version 4 and STS."""

import hmac
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from itertools import count
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from gpufleet_sim.aws.errors import XML_TYPE, refuse
from gpufleet_sim.http import Reply, Request
from gpufleet_sim.world import CANARY, habits_of

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
)


@dataclass
class Key:
    id: str
    secret: str
    account: str
    token: str | None = None
    expired: bool = False


class Caller(NamedTuple):
    account: str
    region: str


class Identities:
    def __init__(self) -> None:
        # The sealed environment's keys belong to the usual account.
        self.keys = {"simulated": Key("simulated", "made-up-for-tests", habits_of("aws").account)}
        self.external_id: str | None = None
        """What every role demands."""
        self.untrusting: set[str] = set()
        """Accounts whose roles refuse to be assumed."""
        self.mfa_code: str | None = None
        """What every role demands."""
        self.regions_off: set[str] = set()
        """Those in which STS has been deactivated."""
        self.role_lifetime = timedelta(hours=1)
        self.assumed: list[str] = []
        self._serials = count(1)

    def issue(self, account: str, temporary: bool = False) -> Key:
        serial = next(self._serials)
        token = f"{CANARY}-token-{serial}" if temporary else None
        key = Key(f"SIMULATED{serial:011d}", f"{CANARY}-key-{serial}", account, token)
        self.keys[key.id] = key
        return key

    def caller(self, call: str, request: Request) -> Caller:
        signed = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
        key = self.keys.get(signed[1]) if signed else None
        if not signed or not key or request.headers.get("X-Amz-Security-Token") != key.token:
            raise refuse(call, "UnrecognizedClientException", "The security token is invalid.")
        if signed[4] != _signature(request, key.secret, signed[2], signed[3]):
            raise refuse(call, "InvalidSignatureException", f"The signature does not match {request.headers}")
        if key.expired:
            raise refuse(call, "ExpiredTokenException", "The security token has expired.")
        return Caller(key.account, signed[2].split("/")[1])

    def has_presigned(self, url: str, headers: dict[str, str]) -> bool:
        """Whether STS would accept this GetCallerIdentity URL, sent with these headers."""
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        signature, (key_id, scope) = query.pop("X-Amz-Signature"), query["X-Amz-Credential"].split("/", 1)
        sent = dict(sorted({"host": parts.netloc, **headers}.items()))
        canonical = [
            *("GET", parts.path, urlencode(sorted(query.items()), quote_via=quote)),
            *("".join(f"{name}:{value}\n" for name, value in sent.items()), ";".join(sent)),
            sha256().hexdigest(),
        ]
        expected = _signed("\n".join(canonical), query["X-Amz-Date"], self.keys[key_id].secret, scope)
        return (query["Action"], scope.split("/")[2], signature) == ("GetCallerIdentity", "sts", expected)

    def answer(self, call: str, caller: Caller, params: dict[str, str]) -> Reply:
        if call == "AssumeRole":
            if caller.region in self.regions_off:
                raise refuse(call, "RegionDisabledException", "STS is not activated in this region")
            result = f"<Credentials>{self._assume(params)}</Credentials>"
        else:
            arn = f"arn:aws:iam::{caller.account}:user/simulated"
            result = _elements(Arn=arn, UserId="SIMULATED", Account=caller.account)
        body = f"<{call}Response><{call}Result>{result}</{call}Result></{call}Response>"
        return Reply(body.encode(), headers=XML_TYPE)

    def _assume(self, params: dict[str, str]) -> str:
        role = params["RoleArn"]
        account = role.split(":")[4]
        if account in self.untrusting or self.external_id not in (None, params.get("ExternalId")):
            raise refuse("AssumeRole", "AccessDeniedException", f"Not authorized to assume {role}")
        if self.mfa_code not in (None, params.get("TokenCode")):
            raise refuse("AssumeRole", "AccessDeniedException", "MultiFactorAuthentication failed")
        self.assumed.append(role)
        key = self.issue(account, temporary=True)
        return _elements(
            AccessKeyId=key.id,
            SecretAccessKey=key.secret,
            SessionToken=key.token,
            Expiration=(datetime.now(UTC) + self.role_lifetime).isoformat(),
        )


def _elements(**values: object) -> str:
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def _signature(request: Request, secret: str, scope: str, names: str) -> str:
    headers = "".join(
        f"{name}:{' '.join(request.headers.get(name, '').split())}\n" for name in names.split(";")
    )
    canonical = "\n".join(
        [request.method, request.path, "", headers, names, sha256(request.body).hexdigest()]
    )
    return _signed(canonical, request.headers.get("X-Amz-Date", ""), secret, scope)


def _signed(canonical: str, date: str, secret: str, scope: str) -> str:
    text = "\n".join(["AWS4-HMAC-SHA256", date, scope, sha256(canonical.encode()).hexdigest()])
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
