"""The SDK's clients for one identity: raw replies, no retries of their own, and errors sorted into kinds."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import oci
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from gpufleet.adapter.caller import CALL_TIMEOUT_SECONDS
from gpufleet.clouds.oci.profile import Profile
from gpufleet.support.failures import BadCredentials, CloudError, Denied, Malformed, Throttled, Unavailable

_REFUSED = (
    "Check the key's user and fingerprint, that the tenancy subscribes to this region, "
    "and that this machine's clock is right to five minutes; renew a session token."
)


class Clients:
    def __init__(self, profile: Profile, endpoint: str | None, connections: int) -> None:
        self.profile = profile
        self._endpoint = endpoint
        self._connections = connections
        # The SDK checks these beside a signer, and loads the key anew for each client that has none.
        self._config = {
            "tenancy": profile.tenancy,
            "user": profile.user,
            "fingerprint": profile.fingerprint,
            "key_content": profile.key,
        }
        self._signer = _signer(profile)
        self._built: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def get(self, name: str, region: str) -> Any:
        """The client such as `core.ComputeClient`, imported and built on first use."""
        with self._lock:
            if (name, region) not in self._built:
                self._built[name, region] = self._build(name, region)
            return self._built[name, region]

    def _build(self, name: str, region: str) -> Any:
        package, _, client_class = name.partition(".")
        try:
            client = getattr(import_module(f"oci.{package}"), client_class)(
                # Behind one `endpoint`, only the user agent says which region a request is for.
                {**self._config, "region": region, "additional_user_agent": f"gpufleet region/{region}"},
                signer=self._signer,
                service_endpoint=self._endpoint,
                skip_deserialization=True,
                timeout=CALL_TIMEOUT_SECONDS,
                retry_strategy=oci.retry.NoneRetryStrategy(),
                circuit_breaker_strategy=oci.circuit_breaker.NoCircuitBreakerStrategy(),
            )
        except oci.exceptions.InvalidConfig as error:
            raise BadCredentials(f"the OCI API key has a malformed {', '.join(error.errors)}") from None
        for adapter in client.base_client.session.adapters.values():
            adapter.init_poolmanager(1, self._connections)
        return client


def _signer(profile: Profile) -> Any:
    try:
        if profile.token:
            key = oci.signer.load_private_key(profile.key, profile.pass_phrase)
            signer = oci.auth.signers.SecurityTokenSigner(profile.token, key)
        else:
            signer = oci.Signer(
                profile.tenancy, profile.user, profile.fingerprint, None, profile.pass_phrase, profile.key
            )
    except oci.exceptions.InvalidPrivateKey as error:
        raise BadCredentials(f"the OCI key cannot be used: {error}") from None
    except UnicodeEncodeError:
        raise BadCredentials("the OCI key or its pass_phrase is not ASCII text") from None
    if not isinstance(signer.private_key, RSAPrivateKey):
        raise BadCredentials("the OCI key is not an RSA key")
    return signer


def send(operation: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The SDK's response, or a `CloudError`."""
    try:
        return operation(**arguments)
    except oci.exceptions.ServiceError as error:
        raise _sorted(error) from None
    except OSError as error:  # the SDK's own transport errors are among these
        reason = error.args[0] if error.args and isinstance(error.args[0], Exception) else error
        raise Unavailable(f"no answer from OCI ({type(reason).__name__})") from None


def _sorted(error: Any) -> CloudError:
    # With no code, the message is the raw body.
    cause = f"{error.status} {error.code}: {error.message}" if error.code else f"HTTP {error.status}"
    if error.status == 401:
        return BadCredentials(cause, advice=_REFUSED)
    if error.status in (403, 404):  # OCI answers 404 for "forbidden" too, so it never proves a deletion
        return Denied(cause)
    if error.status == 429:
        return Throttled(cause)
    return Unavailable(cause) if error.status >= 500 or error.status in (408, 409) else Malformed(cause)
