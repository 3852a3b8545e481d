"""Finds a source's credentials and turns them into tokens. No error quotes what was read."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from functools import partial
from math import inf
from typing import Any

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.source import USE_THE_VM
from gpufleet.clouds.gcp import gcloud
from gpufleet.clouds.gcp.source import PROJECT, GcpSource
from gpufleet.support.aws import aws_errors, explain
from gpufleet.support.borrowed_tokens import TOKEN, token_from_vm
from gpufleet.support.failures import BadCredentials, CloudError, Malformed
from gpufleet.support.http import Response
from gpufleet.support.pasted import json_object, mended_pem, unwrapped
from gpufleet.support.redaction import never_show, shown_path
from gpufleet.support.secrets import read_file, shown_reference
from gpufleet.support.tokens import TokenCache

_TOKEN_VARIABLE = "GOOGLE_OAUTH_ACCESS_TOKEN"
_GCLOUD_TOKEN_VARIABLE = "CLOUDSDK_AUTH_ACCESS_TOKEN"
_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
# The only scope that Cluster Director accepts; the grants are what keep access read-only.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TOKEN_URIS = ("https://oauth2.googleapis.com/token", "https://accounts.google.com/o/oauth2/token")
_AWS_TOKEN_TYPE = "urn:ietf:params:aws:token-type:aws4_request"
_NEEDED = "a service account key (JSON) or an access token"


Headers = dict[str, str]


class Tokens:
    """One source's access token, as the headers that carry it."""

    def __init__(self, source: GcpSource, secret: str | None, exchange: Callable[..., Response]) -> None:
        """`exchange` takes a timeout and then google-auth's request, and raises unless it succeeds."""
        self._source, self._secret, self._exchange = source, secret and unwrapped(secret), exchange
        self._cache = TokenCache[Headers]()

    def headers(self, caller: Caller) -> Headers:
        if token := self._given_token():
            return {"Authorization": f"Bearer {token}"}
        return self._cache.get(partial(self._issue, caller.timeout), caller.remaining)

    def drop(self, refused: Headers) -> None:
        self._cache.drop(refused)

    def _given_token(self) -> str | None:
        """An access token that needs no exchange. The variable is read anew each time."""
        if self._secret is not None:
            if self._secret.startswith("{"):
                return None
            if not TOKEN.fullmatch(self._secret):
                raise BadCredentials(f"{_place_of_secret(self._source)} does not hold {_NEEDED}")
            return never_show(self._secret)
        variable = _token_variable() if self._is_local else None
        token = unwrapped(os.environ[variable]) if variable else ""
        if token and not TOKEN.fullmatch(token):
            raise BadCredentials(f"{variable} does not hold an access token")
        return never_show(token)

    @property
    def _is_local(self) -> bool:
        source = self._source
        return self._secret is None and not (source.workload_identity_provider or source.uses_vm_identity)

    def _issue(self, timeout: float) -> tuple[Headers, float]:
        quota_project = None
        if self._source.uses_vm_identity:
            host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
            token, seconds = token_from_vm(host, timeout)
        elif self._is_local and _leaves_it_to_gcloud():
            token, seconds = gcloud.token(timeout)
            quota_project = gcloud.setting("billing", "quota_project")
        else:
            return self._exchange_credentials(timeout)
        # The property also takes words such as CURRENT_PROJECT, which are no ids.
        quota = (
            {"x-goog-user-project": quota_project}
            if quota_project and PROJECT.fullmatch(quota_project)
            else {}
        )
        return {"Authorization": f"Bearer {token}", **quota}, seconds

    def _exchange_credentials(self, timeout: float) -> tuple[Headers, float]:
        from google.auth.exceptions import GoogleAuthError

        credentials = credentials_of(self._source, self._secret)
        try:
            credentials.refresh(partial(self._exchange, timeout))
            never_show(credentials.token)
        except CloudError as error:
            error.operation = "Token"
            if isinstance(error, BadCredentials) and self._is_local and not os.environ.get(_FILE_VARIABLE):
                error.advice = "Run `gcloud auth application-default login` again."
            raise
        except (GoogleAuthError, OSError) as error:
            # Their texts quote the paths, commands and output of an external account's `credential_source`.
            origin = " with the `credential_source`" if _has_credential_source(credentials) else ""
            cause = f"no token could be obtained{origin} ({type(error).__name__})"
            raise BadCredentials(cause, operation="Token") from None
        except (ValueError, TypeError, AttributeError, KeyError):
            raise Malformed("the reply holds no token", operation="Token") from None
        headers: Headers = {}
        credentials.apply(headers)  # This adds the token, and the quota project of a user's credentials.
        expiry = credentials.expiry
        seconds = expiry.replace(tzinfo=UTC).timestamp() - time.time() if expiry else inf
        # A token in its last minutes, which google-auth deems invalid, serves this request only.
        return headers, seconds if credentials.valid else 0


def _token_variable() -> str | None:
    if os.environ.get(_TOKEN_VARIABLE, "").strip():
        return _TOKEN_VARIABLE
    # With impersonation, gcloud's token is only the first step.
    comes_later = os.environ.get(_FILE_VARIABLE) or gcloud.setting("auth", "impersonate_service_account")
    return _GCLOUD_TOKEN_VARIABLE if os.environ.get(_GCLOUD_TOKEN_VARIABLE) and not comes_later else None


def _leaves_it_to_gcloud() -> bool:
    if os.environ.get(_FILE_VARIABLE):
        return False
    return gcloud.overrides_its_account() or (not _default_credentials() and gcloud.is_signed_in())


def _has_credential_source(credentials: Any) -> bool:
    return "credential_source" in getattr(credentials, "info", ())


def credentials_of(source: GcpSource, secret: str | None) -> Any:
    """google-auth credentials that can fetch a token. Local ones are read anew each time."""
    if source.workload_identity_provider:
        return _federated(source.workload_identity_provider, source.service_account)
    if secret is not None:
        place = _place_of_secret(source)
        info = _json(secret, place)
        if info.get("type") != "service_account":
            raise BadCredentials(f"{place} is JSON whose `type` is not service_account; it must be {_NEEDED}")
        return _from_json(info, place, source)
    if found := _default_credentials():
        path, what = found
        place = f"the {what} {shown_path(path)}"
        info = _json(never_show(read_file(path, what)), place)
        return _from_json(info, place, source).with_quota_project_from_environment()
    raise BadCredentials(
        f"{_TOKEN_VARIABLE} is not set, there are no application default credentials, "
        "and gcloud is not signed in",
        advice=f"Run `gcloud auth login`, or set `credentials` or `workload_identity_provider`. {USE_THE_VM}",
    )


def local_project() -> str | None:
    """The project that Google's own tools would use here, if they have credentials."""
    if not (_default_credentials() or _token_variable() or _leaves_it_to_gcloud()):
        return None
    named = os.environ.get("GOOGLE_CLOUD_PROJECT") or gcloud.setting("core", "project")
    project = str(named or _project_of_credentials() or "")
    # It will be written to the config, so it must be an id and nothing else.
    return project if PROJECT.fullmatch(project) else None


def _default_credentials() -> tuple[str, str] | None:
    """The path of the application default credentials, and what to call them. A named file may not exist."""
    if named := os.environ.get(_FILE_VARIABLE):
        return named, f"{_FILE_VARIABLE} file"
    usual = gcloud.folder() / "application_default_credentials.json"
    with suppress(OSError):  # A secret in CLOUDSDK_CONFIG is too long for a file name.
        if usual.is_file():
            return str(usual), "credentials file"
    return None


def _project_of_credentials() -> object:
    with suppress(BadCredentials):
        if found := _default_credentials():
            info = _json(read_file(*found), found[1])
            return info.get("project_id") or info.get("quota_project_id")
    return None


def _place_of_secret(source: GcpSource) -> str:
    return shown_reference(source.credentials) if source.credentials else "the secret"


def _json(text: str, place: str) -> dict[str, Any]:
    info = json_object(text, place)
    for holder in (info, info.get("source_credentials")):
        if isinstance(holder, dict):
            for key in ("private_key", "refresh_token", "client_secret"):
                never_show(str(holder.get(key, "")))
            if isinstance(holder.get("private_key"), str):
                holder["private_key"] = mended_pem(holder["private_key"])
    return info


def _from_json(info: dict[str, Any], place: str, source: GcpSource) -> Any:
    kind = info.get("type")
    # The signed assertion is sent there, unless `endpoint` takes every call.
    if kind == "service_account" and not source.endpoint and info.get("token_uri") not in _TOKEN_URIS:
        raise BadCredentials(f"the `token_uri` of {place} is not Google's", advice="Download a new key.")
    from google.auth.exceptions import GoogleAuthError

    try:
        return _loader(info, place)(info, scopes=_SCOPES)
    except (GoogleAuthError, ValueError, TypeError, KeyError, AttributeError):
        raise BadCredentials(f"{place} is an incomplete or damaged {kind} file") from None


def _loader(info: dict[str, Any], place: str) -> Any:
    from google.auth import (
        aws,
        external_account_authorized_user,
        identity_pool,
        impersonated_credentials,
        pluggable,
    )
    from google.oauth2 import credentials, service_account

    match info:
        case {"type": "service_account"}:
            return service_account.Credentials.from_service_account_info
        case {"type": "authorized_user"}:
            return credentials.Credentials.from_authorized_user_info
        case {"type": "external_account_authorized_user"}:
            workforce: Any = external_account_authorized_user.Credentials
            return lambda info, scopes: workforce.from_info(info)  # The sign-in has fixed its scopes.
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
        from gpufleet.support.aws_login import LoginSession

        try:
            session = LoginSession()
            found = session.get_credentials()
            self._keys: Any = found and found.get_frozen_credentials()
        except aws_errors() as error:
            cause = f"`workload_identity_provider` needs AWS credentials: {explain(error)}"
            raise BadCredentials(cause) from None
        if not self._keys:
            raise BadCredentials("`workload_identity_provider` needs AWS credentials, and boto3 found none")
        self._region = session.get_config_variable("region") or "us-east-1"

    def get_aws_region(self, context: object, request: object) -> str:
        return self._region

    def get_aws_security_credentials(self, context: object, request: object) -> Any:
        from google.auth.aws import AwsSecurityCredentials

        keys = self._keys
        return AwsSecurityCredentials(
            keys.access_key, never_show(keys.secret_key), keys.token and never_show(keys.token)
        )
