"""Turns a source's settings into google-auth credentials. None of this calls Google."""

import json
import os
import re
from typing import Any

from gpufleet.clouds.gcp.local import TOKEN_VARIABLE, default_credentials_file
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.support.failures import BadCredentials
from gpufleet.support.redaction import never_show
from gpufleet.support.secrets import read_secret

# The only scope that Cluster Director accepts; the grants are what keep access read-only.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TOKEN_URIS = ("https://oauth2.googleapis.com/token", "https://accounts.google.com/o/oauth2/token")
_AWS_TOKEN_TYPE = "urn:ietf:params:aws:token-type:aws4_request"
_ACCESS_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")
_NEEDED = "a service account key (JSON) or an access token"


def identity_of(source: GcpSource, secret: str | None) -> Any:
    """An access token, or credentials that can fetch one. Local ones are read anew each time."""
    if source.workload_identity_provider:
        return _federated(source.workload_identity_provider, source.service_account)
    if secret is not None:
        place = source.credentials or "the secret"
        if not secret.startswith("{"):
            return _access_token(secret, place, _NEEDED)
        info = _json(secret, place)
        if info.get("type") != "service_account":
            raise BadCredentials(f"{place} is JSON whose `type` is not service_account; it must be {_NEEDED}")
        return _from_json(info, place, source)
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _access_token(token, TOKEN_VARIABLE, "an access token")
    if file := default_credentials_file():
        return _from_json(_json(read_secret(f"file:{file}"), str(file)), str(file), source)
    raise BadCredentials(
        f"{TOKEN_VARIABLE} is not set, and there are no application default credentials",
        advice="Run `gcloud auth application-default login`, "
        "or set `credentials` or `workload_identity_provider`.",
    )


def _access_token(text: str, place: str, needed: str) -> str:
    if not _ACCESS_TOKEN.fullmatch(text):
        raise BadCredentials(f"{place} does not hold {needed}")
    return never_show(text)


def _json(text: str, place: str) -> dict[str, Any]:
    try:
        info = dict(json.loads(text))
    except (ValueError, TypeError):
        raise BadCredentials(f"{place} is not a valid JSON object; it must be {_NEEDED}") from None
    for key in ("private_key", "refresh_token", "client_secret"):
        never_show(str(info.get(key) or info.get("source_credentials", {}).get(key, "")))
    return info


def _from_json(info: dict[str, Any], place: str, source: GcpSource) -> Any:
    kind = info.get("type")
    # The signed assertion is sent there, unless `endpoint` takes every call.
    if kind == "service_account" and not source.endpoint and info.get("token_uri") not in _TOKEN_URIS:
        raise BadCredentials(f"the `token_uri` of {place} is not Google's", advice="Download a new key.")
    from google.auth.exceptions import GoogleAuthError

    try:
        return _loader(info, place)(info, scopes=_SCOPES)
    except (GoogleAuthError, ValueError, TypeError, KeyError):
        raise BadCredentials(f"{place} is an incomplete or damaged {kind} file") from None


def _loader(info: dict[str, Any], place: str) -> Any:
    from google.auth import aws, identity_pool, impersonated_credentials, pluggable
    from google.oauth2 import credentials, service_account

    match info:
        case {"type": "service_account"}:
            return service_account.Credentials.from_service_account_info
        case {"type": "authorized_user"}:
            return credentials.Credentials.from_authorized_user_info
        case {"type": "impersonated_service_account"}:
            return impersonated_credentials.Credentials.from_impersonated_service_account_info
        case {"type": "external_account", "credential_source": {"environment_id": _}}:
            return aws.Credentials.from_info
        case {"type": "external_account", "credential_source": {"executable": _}}:
            return pluggable.Credentials.from_info
        case {"type": "external_account"}:
            return identity_pool.Credentials.from_info
    raise BadCredentials(f"{place} is not a user's, a service account's or an external account's credentials")


def _federated(provider: str, service_account: str | None) -> Any:
    from google.auth import aws

    accounts = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts"
    credentials: Any = aws.Credentials
    return credentials(
        audience=f"//iam.googleapis.com/{provider}",
        subject_token_type=_AWS_TOKEN_TYPE,
        aws_security_credentials_supplier=_Boto3Supplier(),
        service_account_impersonation_url=service_account
        and f"{accounts}/{service_account}:generateAccessToken",
        scopes=_SCOPES,
    )


class _Boto3Supplier:
    """google-auth's own AWS look-up knows only environment variables and EC2; boto3's knows the rest."""

    def __init__(self) -> None:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            session = boto3.Session()
            found = session.get_credentials()
            self._keys: Any = found and found.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise BadCredentials(f"`workload_identity_provider` needs AWS credentials: {error}") from None
        if not self._keys:
            raise BadCredentials("`workload_identity_provider` needs AWS credentials, and boto3 found none")
        self._region = session.region_name or "us-east-1"

    def get_aws_region(self, context: object, request: object) -> str:
        return self._region

    def get_aws_security_credentials(self, context: object, request: object) -> Any:
        from google.auth.aws import AwsSecurityCredentials

        keys = self._keys
        return AwsSecurityCredentials(
            keys.access_key, never_show(keys.secret_key), keys.token and never_show(keys.token)
        )
