"""Requests to an API server, the fields that are taken from its replies, and what its errors mean."""

import json
import ssl
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from gpufleet.clouds.kubernetes.kubeconfig import Server
from gpufleet.support.failures import BadCredentials, Gone, Malformed, error_for_status
from gpufleet.support.http import Http, checked_url
from gpufleet_schemas.base import Time

R = TypeVar("R", bound=BaseModel)


class _Reply(BaseModel):
    """An allow-list: images, heartbeats and messages are dropped as a page is parsed."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True, hide_input_in_errors=True)


class _Annotations(_Reply):
    google_instance_id: str = Field(default="", alias="container.googleapis.com/instance_id")


class Metadata(_Reply):
    name: str
    uid: str = Field(min_length=1)
    creation_timestamp: Time
    deletion_timestamp: Time | None = None
    labels: dict[str, str] = {}
    annotations: _Annotations = _Annotations()


class _Taint(_Reply):
    key: str


class _Spec(_Reply):
    provider_id: str = Field(default="", alias="providerID")
    unschedulable: bool = False
    taints: tuple[_Taint, ...] = ()


class Condition(_Reply):
    type: str
    status: str
    reason: str = ""
    last_transition_time: Time | None = None


class _Address(_Reply):
    type: str
    address: str


class _NodeInfo(_Reply):
    kubelet_version: str = ""
    system_uuid: str = Field(default="", alias="systemUUID")


class _Status(_Reply):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    addresses: tuple[_Address, ...] = ()
    node_info: _NodeInfo = _NodeInfo()


class RawNode(_Reply):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _Paging(_Reply):
    next: str | None = Field(default=None, alias="continue")


class NodeList(_Reply):
    kind: Literal["NodeList"]
    metadata: _Paging
    items: list[RawNode]


class Namespace(_Reply):
    kind: Literal["Namespace"]
    metadata: Metadata


class Identity(NamedTuple):
    token: str
    certificate: str
    key: str


class Connection:
    """One server, and one identity there."""

    def __init__(self, url: str, server: Server, authority: str, identity: Identity) -> None:
        try:
            self._url = checked_url(url if "://" in url else f"https://{url}")
        except ValueError as error:
            raise BadCredentials(f"the kubeconfig's server: {error}") from None
        if not (identity.token.isascii() and identity.token.isprintable()):
            raise BadCredentials("the kubeconfig's token has characters that no token has")
        self._headers = {"Accept": "application/json"}
        if identity.token:
            self._headers["Authorization"] = f"Bearer {identity.token}"
        secure = _Tls(server, _tls_context(authority, identity)) if self._url.startswith("https") else None
        self._http = Http(("the kubeconfig's `certificate-authority`", ""), secure)

    def get(self, path: str, model: type[R], timeout: float) -> R:
        advice = "Check that the cluster exists, and that its endpoint can be reached from here."
        reply = self._http.send(
            "GET", self._url + path, timeout=timeout, headers=self._headers, advice=advice
        )
        if reply.status != 200:
            raise error_for_status(reply.status, _cause(reply.status, reply.data), {410: Gone})
        try:
            return model.model_validate_json(reply.data)
        except ValidationError:
            raise Malformed(f"the reply is not a {model.__name__}") from None


def _cause(status: int, body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        found = json.loads(body)
        if found["kind"] == "Status":
            return f"HTTP {status}: {found['message']}"
    return f"HTTP {status}"


def _tls_context(authority: str, identity: Identity) -> ssl.SSLContext:
    # Python's default context is stricter than kubectl, and refuses the authorities of older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if authority:
            context.load_verify_locations(cadata=authority)
        else:
            context.load_default_certs()
            context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    except (ssl.SSLError, TypeError, ValueError):
        raise BadCredentials("the kubeconfig's certificate authority is not a PEM certificate") from None
    if identity.certificate:
        # Python loads a key only from a file. No other user can enter this folder.
        with TemporaryDirectory() as folder:
            file = Path(folder, "client.pem")
            file.write_text(f"{identity.certificate}\n{identity.key}\n", encoding="utf-8")
            try:
                context.load_cert_chain(file, password="")
            except ssl.SSLError:
                raise BadCredentials("the kubeconfig's client certificate and key are not a pair") from None
    return context


class _Tls(HTTPAdapter):
    """Connects with the kubeconfig's certificates, server name and proxy."""

    def __init__(self, server: Server, context: ssl.SSLContext) -> None:
        super().__init__()
        self._server, self._context = server, context

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, _ = super().build_connection_pool_key_attributes(request, True)
        return host, {"ssl_context": self._context, "server_hostname": self._server.tls_server_name or None}

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """The context verifies. Requests would add the public authorities to the cluster's own."""

    def send(self, request: Any, *arguments: Any, **options: Any) -> Any:
        if self._server.proxy_url:
            options["proxies"] = {"https": self._server.proxy_url}
        return super().send(request, *arguments, **options)
