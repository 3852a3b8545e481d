"""Google's token services: OAuth, workload identity federation from AWS, and impersonation."""

import hashlib
import hmac
import json
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from gpufleet_sim.http import Reply, Request
from gpufleet_sim.world import CANARY

ACCESS_TOKEN = f"ya29.{CANARY}"
REFRESH_TOKEN = f"1//{CANARY}"
SERVICE_ACCOUNT = "gpufleet@simulated-project.iam.gserviceaccount.com"
PROVIDER = "projects/123456789/locations/global/workloadIdentityPools/gpufleet/providers/aws"
_TOKEN_URI = "https://oauth2.googleapis.com/token"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_IMPERSONATION_SCOPE = "https://www.googleapis.com/auth/iam"


@cache
def _private_key() -> Any:
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, 2048)


def service_account_key() -> dict[str, str]:
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    return {
        "type": "service_account",
        "project_id": "simulated-project",
        "private_key_id": CANARY,
        "private_key": _private_key()
        .private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        .decode(),
        "client_email": SERVICE_ACCOUNT,
        "token_uri": _TOKEN_URI,
    }


def _refused(description: str) -> Reply:
    return Reply({"error": "invalid_grant", "error_description": description}, 400)


class TokenService:
    def __init__(self) -> None:
        self.principals = {ACCESS_TOKEN: "user"}
        """Who each valid token stands for. Remove one to revoke it."""
        self.lifetime = 3600
        self.aws_keys = {"simulated": "made-up-for-tests"}
        """The secret key of each AWS access key that the pool trusts."""
        self._serials = count(1)

    def principal(self, request: Request) -> str | None:
        return self.principals.get(request.headers.get("Authorization", "").removeprefix("Bearer "))

    def oauth(self, request: Request) -> Reply:
        import jwt

        form = dict(parse_qsl(request.body.decode()))
        if form.get("grant_type") == "refresh_token":
            return self._grant("user") if form["refresh_token"] == REFRESH_TOKEN else _refused("Bad Request")
        try:
            claims = jwt.decode(
                form["assertion"], _private_key().public_key(), ["RS256"], audience=_TOKEN_URI
            )
        except jwt.InvalidTokenError:
            return _refused("Invalid JWT Signature.")
        if (claims["iss"], claims["scope"]) != (SERVICE_ACCOUNT, _SCOPE):
            return _refused("Invalid grant: account not found")
        return self._grant(SERVICE_ACCOUNT)

    def exchange(self, request: Request) -> Reply:
        form = dict(parse_qsl(request.body.decode()))
        signed = json.loads(unquote(form["subject_token"]))
        headers = {header["key"].lower(): header["value"] for header in signed["headers"]}
        audience = f"//iam.googleapis.com/{PROVIDER}"
        if {form["audience"], headers.get("x-goog-cloud-target-resource")} != {audience}:
            return _refused("The audience does not name a provider.")
        if form.get("scope") not in (_SCOPE, _IMPERSONATION_SCOPE):
            return _refused("The scope is missing.")
        if not self._signed_by_aws(signed["method"], signed["url"], headers):
            return _refused("The AWS signature does not match.")
        return self._grant("federated")

    def impersonate(self, request: Request, account: str) -> Reply:
        if self.principal(request) is None or account != SERVICE_ACCOUNT:
            message = "Permission 'iam.serviceAccounts.getAccessToken' denied"
            return Reply({"error": {"code": 403, "message": message, "status": "PERMISSION_DENIED"}}, 403)
        expires = datetime.now(UTC) + timedelta(seconds=self.lifetime)
        return Reply({"accessToken": self._issue(account), "expireTime": f"{expires:%Y-%m-%dT%H:%M:%SZ}"})

    def _issue(self, principal: str) -> str:
        token = f"{ACCESS_TOKEN}.{next(self._serials)}"
        self.principals[token] = principal
        return token

    def _grant(self, principal: str) -> Reply:
        return Reply(
            {"access_token": self._issue(principal), "expires_in": self.lifetime, "token_type": "Bearer"}
        )

    def _signed_by_aws(self, method: str, url: str, headers: dict[str, str]) -> bool:
        """Signature Version 4 over a GetCallerIdentity request, checked as AWS would."""
        parts = dict(part.strip().split("=") for part in headers["authorization"].split(" ", 1)[1].split(","))
        key_id, _, scope = parts["Credential"].partition("/")
        address = urlsplit(url)
        if key_id not in self.aws_keys or "Action=GetCallerIdentity" not in address.query:
            return False
        canonical = [
            method,
            address.path or "/",
            "&".join(sorted(address.query.split("&"))),
            "".join(f"{name}:{headers[name]}\n" for name in parts["SignedHeaders"].split(";")),
            parts["SignedHeaders"],
            hashlib.sha256(b"").hexdigest(),
        ]
        hashed = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        key = f"AWS4{self.aws_keys[key_id]}".encode()
        for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{hashed}"):
            key = hmac.digest(key, text.encode(), "sha256")
        return key.hex() == parts["Signature"]
