"""Finds and reads a kubeconfig as kubectl does. No error quotes any of it but a name."""

import os
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gpufleet.support.failures import BadCredentials
from gpufleet.support.pasted import unquoted
from gpufleet.support.redaction import shown, shown_path
from gpufleet.support.secrets import read_file
from gpufleet.support.values import did_you_mean

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class _Part(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, part: Any) -> Any:
        """kubectl writes `null` for an empty list."""
        return {k: v for k, v in part.items() if v is not None} if isinstance(part, dict) else part


class _Variable(_Part):
    name: str
    value: str = ""


class Plugin(_Part):
    command: str
    args: list[str] = []
    env: list[_Variable] = []
    api_version: str = Field(default="client.authentication.k8s.io/v1", alias="apiVersion")
    wants_cluster: bool = Field(default=False, alias="provideClusterInfo")


class Server(_Part):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    tls_server_name: str = ""
    proxy_url: str = ""


class User(_Part):
    token: str = ""
    token_file: str = Field(default="", alias="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: Plugin | None = None
    impersonates: str = Field(default="", alias="as")


class _Context(_Part):
    cluster: str = ""
    user: str = ""


class Entry(_Part):
    """An item of `clusters`, `users` or `contexts`."""

    name: str
    cluster: Server = Server()
    user: User = User()
    context: _Context = _Context()


class _File(_Part):
    clusters: list[Entry] = []
    users: list[Entry] = []
    contexts: list[Entry] = []
    current_context: str = ""


class Context(NamedTuple):
    """Each folder is that of the file which the part came from. None if it came from a secret."""

    server: Server
    server_folder: Path | None
    user: User
    user_folder: Path | None


class Kubeconfig:
    def __init__(self, texts: Iterable[tuple[str, str, Path | None]]) -> None:
        """Takes each file's text, its name for errors, and its folder. The first to set a name wins."""
        self._files = [(_parsed(text, origin), folder) for text, origin, folder in texts]
        self.current = next(filter(None, (file.current_context for file, _ in self._files)), None)
        self.contexts = list(dict.fromkeys(each.name for file, _ in self._files for each in file.contexts))

    def context(self, name: str | None) -> Context:
        name = name or self.current or (self.contexts[0] if len(self.contexts) == 1 else None)
        if not self.contexts:
            raise BadCredentials("the kubeconfig has no context")
        if name is None:
            raise BadCredentials(
                "the kubeconfig has no current context", advice="Set the source's `context`."
            )
        if name not in self.contexts:
            hint = did_you_mean(name, map(shown, self.contexts))
            raise BadCredentials(f"the kubeconfig has no context {shown(name)}; {hint}")
        names = self._find("contexts", name)[0].context
        server, server_folder = self._find("clusters", names.cluster)
        user, user_folder = self._find("users", names.user)
        return Context(server.cluster, server_folder, user.user, user_folder)

    def _find(self, kind: str, name: str) -> tuple[Entry, Path | None]:
        for file, folder in self._files:
            for entry in getattr(file, kind):
                if entry.name == name:
                    return entry, folder
        raise BadCredentials(
            f"the kubeconfig's context names {shown(name) if name else 'none'} of its {kind}"
        )


def local_kubeconfig() -> Kubeconfig | None:
    """The files of $KUBECONFIG, else ~/.kube/config if there is one."""
    if named := os.environ.get("KUBECONFIG"):
        paths = [path for path in named.split(os.pathsep) if path]
        # Like kubectl, this skips a missing file. If all are missing, reading the first says so.
        paths = list(filter(os.path.exists, paths)) or [named]
    else:
        paths = list(filter(os.path.exists, [os.path.expanduser("~/.kube/config")]))  # noqa: PTH111
    texts = [
        (read_file(path, "kubeconfig"), shown_path(path), Path(path).absolute().parent) for path in paths
    ]
    return Kubeconfig(texts) if texts else None


def pod_context() -> Context | None:
    """The service account of the pod that this runs in, if it does."""
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        return None
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    server = Server(server=url, certificate_authority="ca.crt")
    return Context(server, SERVICE_ACCOUNT, User(tokenFile="token"), SERVICE_ACCOUNT)


def _parsed(text: str, origin: str) -> _File:
    advice = "`kubectl config view --minify --flatten` prints one."
    text = unquoted(text)
    with suppress(ValueError):  # CI systems keep a kubeconfig in base64.
        text = b64decode("".join(text.split()), validate=True).decode()
    try:
        return _File.model_validate(yaml.safe_load(text) or {})
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        problem = f" (see {place})" if place else ""
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f" (line {mark.line + 1} is not valid YAML)" if mark else ""
    raise BadCredentials(f"{origin} is not a kubeconfig{problem}", advice=advice)
