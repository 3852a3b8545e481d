"""Signs in: by a kubeconfig's token, certificate or plugin, a pod's service account, or an AWS identity."""

import json
import re
import time
from base64 import b64decode, b64encode, urlsafe_b64encode
from math import inf
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, Field

from gpufleet.adapter.caller import Caller
from gpufleet.clouds.kubernetes.api import Connection, Identity
from gpufleet.clouds.kubernetes.kubeconfig import (
    Context,
    Kubeconfig,
    Plugin,
    Server,
    User,
    local_kubeconfig,
    pod_context,
)
from gpufleet.clouds.kubernetes.permissions import DESCRIBE_CLUSTER
from gpufleet.clouds.kubernetes.source import KubernetesSource, region_and_name
from gpufleet.support.aws import aws_errors, bad_certificate, explain, is_refusal, own_client
from gpufleet.support.borrowed_tokens import output_of
from gpufleet.support.failures import BadCredentials, CloudError, Unavailable, error_for_status
from gpufleet.support.redaction import looks_secret, never_show
from gpufleet.support.secrets import read_file, shown_reference

# Files are read again this soon, since the kubelet and login tools rewrite them.
_FILE_SECONDS = 60
_EKS_TOKEN_SECONDS = 14 * 60
_USE_A_TOKEN = "Give it a service account's `token` and `certificate-authority-data`, or use `eks`."


class _Issued(BaseModel):
    """The `status` of an ExecCredential."""

    token: str = ""
    certificate: str = Field(default="", alias="clientCertificateData")
    key: str = Field(default="", alias="clientKeyData")
    expires_at: AwareDatetime | None = Field(default=None, alias="expirationTimestamp")


def sign_in(source: KubernetesSource, secret: str | None, caller: Caller) -> tuple[Connection, float]:
    """A connection, and for how many seconds it may be used."""
    if source.eks:
        context, seconds = _eks_context(source.eks, caller), _EKS_TOKEN_SECONDS
    else:
        context, seconds = _context(source, secret), _FILE_SECONDS
    server, user = context.server, context.user
    authority = _pem(server.certificate_authority_data, server.certificate_authority, context.server_folder)
    if user.impersonates:
        raise BadCredentials("the kubeconfig's user acts as another, which gpufleet does not do")
    token = _text_of(user.token_file, context.user_folder) if user.token_file else user.token.strip()
    identity = Identity(
        token,
        _pem(user.client_certificate_data, user.client_certificate, context.user_folder),
        _pem(user.client_key_data, user.client_key, context.user_folder),
    )
    lasts = float(seconds)
    if user.exec and not any(identity):
        identity, lasts = _from_plugin(user.exec, context, authority, caller.remaining)
    if not (identity.token or identity.certificate):
        raise BadCredentials("the kubeconfig's user has no token, client certificate or exec plugin")
    never_show(identity.token)
    return Connection(source.endpoint or server.server, server, authority, identity), lasts


def local_sources() -> list[dict[str, str]]:
    """The keys of a source for each context, the current one first; or for the cluster around this pod."""
    try:
        config = local_kubeconfig()
    except BadCredentials:
        return []  # It must not keep `init` from the clouds. A source that needs it reports this.
    if config is None:
        return [{"name": "local"}] if pod_context() else []
    sources: dict[str, dict[str, str]] = {}
    for context in sorted(config.contexts, key=lambda name: name != config.current):
        names = (context.rpartition("/")[2], context)
        plain = [re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-._")[:100] or "cluster" for name in names]
        name = next((each for each in plain if each not in sources), f"cluster-{len(sources) + 1}")
        if not looks_secret(context):
            sources[name] = {"name": name, "context": context}
    return list(sources.values())


def _context(source: KubernetesSource, secret: str | None) -> Context:
    if secret is not None and source.credentials:
        scheme, _, path = source.credentials.partition(":")
        folder = Path(path).parent if scheme == "file" else None
        return Kubeconfig([(secret, shown_reference(source.credentials), folder)]).context(source.context)
    if config := local_kubeconfig():
        return config.context(source.context)
    if not source.context and (context := pod_context()):
        return context
    raise BadCredentials(
        "there is no kubeconfig at ~/.kube/config",
        advice="Set KUBECONFIG, or this source's `credentials` or `eks`.",
    )


def _text_of(path: str, folder: Path | None) -> str:
    # Whoever can write the secret could otherwise have any local file sent to a server of their own.
    if folder is None:
        raise BadCredentials("a kubeconfig from a secret may not name a file", advice=_USE_A_TOKEN)
    return read_file(path, "kubeconfig's file", folder)


def _pem(data: str, path: str, folder: Path | None) -> str:
    if not data:
        return _text_of(path, folder) if path else ""
    try:
        return b64decode(data).decode()
    except ValueError:
        raise BadCredentials("a certificate or key in the kubeconfig is not PEM in base64") from None


def _from_plugin(plugin: Plugin, context: Context, authority: str, timeout: float) -> tuple[Identity, float]:
    if context.user_folder is None:
        raise BadCredentials("a kubeconfig from a secret may not run a command", advice=_USE_A_TOKEN)
    spec: dict[str, Any] = {"interactive": False}
    if plugin.wants_cluster:
        spec["cluster"] = context.server.model_dump(
            by_alias=True, exclude_defaults=True, exclude={"certificate_authority"}
        ) | ({"certificate-authority-data": b64encode(authority.encode()).decode()} if authority else {})
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": json.dumps(request)}
    program = str(context.user_folder / plugin.command) if "/" in plugin.command else plugin.command
    advice = "Run `kubectl get nodes` in this context to see why, and sign in again."
    output = output_of([program, *plugin.args], timeout, variables, advice)
    try:
        issued = _Issued.model_validate(json.loads(output)["status"])
    except (ValueError, KeyError, TypeError):
        raise BadCredentials(f"`{program}` printed no ExecCredential", advice=advice) from None
    seconds = issued.expires_at.timestamp() - time.time() if issued.expires_at else inf
    return Identity(issued.token, issued.certificate, issued.key), seconds


def _eks_context(arn: str, caller: Caller) -> Context:
    region, name = region_and_name(arn)

    def describe() -> Any:
        try:
            return own_client("eks", region, attempts=1).describe_cluster(name=name)["cluster"]
        except aws_errors() as error:
            raise _aws_failure(error) from None

    cluster = caller.call(DESCRIBE_CLUSTER, describe)
    if cluster["arn"] != arn:
        raise BadCredentials(
            f"the AWS identity leads to {cluster['arn']}",
            advice="`eks` reads a cluster in the identity's own account; for another, use a kubeconfig.",
        )
    if not cluster.get("endpoint"):
        raise Unavailable("the EKS cluster has no endpoint yet")
    authority = cluster.get("certificateAuthority", {}).get("data", "")
    server = Server(server=cluster["endpoint"], certificate_authority_data=authority)
    return Context(server, None, User(token=_eks_token(region, name)), None)


def _eks_token(region: str, cluster: str) -> str:
    """A presigned request, which the API server sends to STS to learn who signed it."""

    def name_the_cluster(request: Any, **_: Any) -> None:
        request.headers["x-k8s-aws-id"] = cluster

    sts = own_client("sts", region)
    sts.meta.events.register("before-sign.sts.GetCallerIdentity", name_the_cluster)
    url = sts.generate_presigned_url("get_caller_identity", ExpiresIn=60, HttpMethod="GET")
    return "k8s-aws-v1." + urlsafe_b64encode(url.encode()).decode().rstrip("=")


def _aws_failure(error: Any) -> CloudError:
    from botocore.exceptions import ConnectionError, HTTPClientError

    if is_refusal(error):
        is_unknown = re.search("Token|Signature|UnrecognizedClient", error.response["Error"].get("Code", ""))
        status = 401 if is_unknown else error.response["ResponseMetadata"]["HTTPStatusCode"]
        missing = {404: lambda cause: BadCredentials(cause, advice="Check `eks`, and the AWS account.")}
        return error_for_status(status, explain(error), missing)
    kind = Unavailable if isinstance(error, ConnectionError | HTTPClientError) else BadCredentials
    return bad_certificate(error) or kind(explain(error))
