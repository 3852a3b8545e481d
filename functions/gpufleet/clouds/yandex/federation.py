"""Keyless access: AWS signs a token that names this process's role, and Yandex trades it for its own."""

import json
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPRedirectHandler, ProxyHandler, build_opener

import boto3
from botocore import exceptions as aws
from botocore.config import Config

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.yandex.permissions import AWS_TOKEN_SECONDS, EXCHANGE_TOKEN, GET_AWS_TOKEN
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Malformed, Throttled, Unavailable
from gpufleet.support.redaction import never_show

_MAX_REPLY_BYTES = 1 << 20


def federate(source: YandexSource, calls: Caller) -> tuple[str, float]:
    """An IAM token, and how many seconds it lasts."""
    url, account = str(source.exchange_url), str(source.service_account)
    sts_url = urljoin(url, "/") if source.endpoint else None
    proof = calls.call(GET_AWS_TOKEN, partial(_aws_token, sts_url, account, calls))
    return calls.call(EXCHANGE_TOKEN, partial(_exchange, url, account, proof, calls))


def _aws_token(url: str | None, audience: str, calls: Caller) -> str:
    config = Config(connect_timeout=calls.timeout, read_timeout=calls.timeout, retries={"max_attempts": 0})
    try:
        session = boto3.Session()
        if not session.region_name:  # STS's global endpoint does not have this call
            raise aws.NoRegionError
        reply = session.client("sts", endpoint_url=url, config=config).get_web_identity_token(
            Audience=[audience], SigningAlgorithm="RS256", DurationSeconds=AWS_TOKEN_SECONDS
        )
    except aws.ClientError as error:
        raise _sort_sts(error.response) from None
    except (aws.ConnectionError, aws.HTTPClientError) as error:
        raise Unavailable(str(error)) from None
    except KeyError:
        raise Malformed("the reply is not STS's") from None
    except aws.BotoCoreError as error:
        raise BadCredentials(
            str(error), advice="Keyless access needs AWS credentials and a region."
        ) from None
    return never_show(reply["WebIdentityToken"])


def _sort_sts(reply: Any) -> CloudError:
    code, status = reply["Error"].get("Code", ""), reply["ResponseMetadata"]["HTTPStatusCode"]
    if status >= 500:
        return Unavailable(f"HTTP {status}")
    cause = f"{code}: {reply['Error'].get('Message')}"
    if code.startswith("OutboundWebIdentityFederationDisabled"):
        return Denied(cause, advice="Run `aws iam enable-outbound-web-identity-federation` once.")
    if code.startswith("AccessDenied"):
        return Denied(cause, advice=f"Allow the AWS role {GET_AWS_TOKEN.grant} for this audience.")
    if code.startswith("Throttling"):
        return Throttled(cause)
    return BadCredentials(cause, advice="Check this process's AWS credentials.")


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _exchange(url: str, account: str, proof: str, calls: Caller) -> tuple[str, float]:
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": proof,
        "audience": account,
    }
    # Plain HTTP is for loopback, and a proxy must not see it.
    opener = build_opener(_NoRedirects, ProxyHandler({} if url.startswith("http:") else None))
    try:
        with opener.open(url, urlencode(form).encode(), calls.timeout) as response:
            reply = json.loads(response.read(_MAX_REPLY_BYTES))
    except HTTPError as error:
        error.close()
        raise _sort_exchange(error.code) from None
    except ValueError:
        raise Malformed("the reply is not JSON") from None
    except (OSError, HTTPException) as error:
        raise Unavailable(
            f"no answer from {url} ({type(getattr(error, 'reason', error)).__name__})"
        ) from None
    return never_show(reply["access_token"]), float(reply["expires_in"])


def _sort_exchange(status: int) -> CloudError:
    if status in (400, 401, 403):
        return BadCredentials(
            f"the AWS role's token was refused (HTTP {status})",
            advice="Check the federation's issuer and audience, and that the federated credential's subject "
            "is the role's ARN; `gpufleet policy` prints the commands.",
        )
    if status == 429:
        return Throttled("HTTP 429")
    if status >= 500:
        return Unavailable(f"HTTP {status}")
    return Malformed(f"HTTP {status}", advice="Check `token_url`.")
