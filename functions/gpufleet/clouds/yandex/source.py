"""The `[[source]]` table for Yandex Cloud."""

import re
from typing import Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import field_validator, model_validator

from gpufleet.adapter.source import Source
from gpufleet.model.scope import Scope
from gpufleet.support.config_table import Words
from gpufleet.support.http import checked_url
from gpufleet.support.redaction import shown
from gpufleet.support.values import did_you_mean

TOKEN_VARIABLE = "YC_IAM_TOKEN"
KEY_FILE_VARIABLE = "YC_SERVICE_ACCOUNT_KEY_FILE"
# In order of precedence.
LOGIN_VARIABLES = (TOKEN_VARIABLE, KEY_FILE_VARIABLE, "YC_TOKEN")
# IDs have 20 characters today. Another length passes if it has a digit, as few names do.
_ID = re.compile(r"[a-z0-9]{20}|(?=.*\d)[a-z0-9]{1,50}")


class Installation(NamedTuple):
    domain: str
    console: str
    region: str
    token_url: str | None


INSTALLATIONS = {
    "ru": Installation(
        "api.cloud.yandex.net",
        "https://console.yandex.cloud",
        "ru-central1",
        "https://auth.yandex.cloud/oauth/token",
    ),
    "kz": Installation("api.yandexcloud.kz", "https://kz.console.yandex.cloud", "kz1", None),
}


def _checked_id(text: str) -> str:
    if not _ID.fullmatch(text.lower()):
        # The text is not quoted, since a key may have been pasted here.
        raise ValueError("must be an ID (20 letters and digits, as the console shows it), not a name")
    return text.lower()


class YandexSource(Source):
    offers_vm_identity = True

    cloud: Literal["yandex"]
    folders: Words = ()
    """The IDs of folders to read."""
    clouds: Words = ()
    """Discover the folders of the clouds with these IDs."""
    organization: str | None = None
    """Discover the folders of every cloud in the organization with this ID."""
    discover: bool = False
    """Discover the folders of every cloud that the credentials can see."""
    installation: str = "ru"
    """`ru`, or `kz` for Kazakhstan, which has its own hosts, accounts and keys."""
    profile: str | None = None
    """A profile of `yc`. Default: its variables, else its active profile."""
    service_account: str | None = None
    """Keyless access: the ID of the service account that this process's AWS role is federated with."""
    token_url: str | None = None
    """Where keyless access trades its AWS token. With `endpoint`, the STS call goes to this host too."""

    @field_validator("folders", "clouds")
    @classmethod
    def _be_ids(cls, ids: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(_checked_id, ids)))

    @field_validator("organization", "service_account")
    @classmethod
    def _be_an_id(cls, text: str | None) -> str | None:
        return None if text is None else _checked_id(text)

    @field_validator("installation")
    @classmethod
    def _be_an_installation(cls, name: str) -> str:
        if name.lower() not in INSTALLATIONS:
            # Regions and zones start with their installation's name.
            raise ValueError(
                f"{shown(name)!r} is not an installation; {did_you_mean(name[:2], INSTALLATIONS)}"
            )
        return name.lower()

    @field_validator("token_url")
    @classmethod
    def _be_safe_for_tokens(cls, url: str | None) -> str | None:
        return None if url is None else checked_url(url)

    @field_validator("endpoint")
    @classmethod
    def _have_no_path(cls, url: str | None) -> str | None:
        if url and any(urlsplit(url)[2:]):
            raise ValueError('gRPC takes a host and port with no path, as in "https://host:443"')
        return url

    @model_validator(mode="after")
    def _have_something_to_read(self) -> Self:
        if not self.folders and not self.discovers:
            raise ValueError("nothing to read: set `folders`, `clouds`, `organization` or `discover = true`")
        if (self.include or self.exclude) and not self.discovers:
            raise ValueError(
                "`include` and `exclude` filter discovery: set `clouds`, `organization` or `discover = true`"
            )
        return self

    @model_validator(mode="after")
    def _have_one_identity(self) -> Self:
        if self.service_account and self.credentials:
            raise ValueError("set `service_account` (keyless access) or `credentials`, not both")
        if self.profile and (self.service_account or self.credentials):
            raise ValueError("`profile` is a login of its own: remove `service_account` and `credentials`")
        if self.token_url and not self.service_account:
            raise ValueError("`token_url` is for keyless access: set `service_account` too")
        if self.service_account and not self.exchange_url:
            raise ValueError(f"keyless access in the {self.installation} installation needs `token_url`")
        return self

    @property
    def lists_clouds(self) -> bool:
        return self.discover or self.organization is not None

    @property
    def discovers(self) -> bool:
        return self.lists_clouds or bool(self.clouds)

    @property
    def exchange_url(self) -> str | None:
        if self.token_url:
            return self.token_url
        return f"{self.endpoint}/oauth/token" if self.endpoint else INSTALLATIONS[self.installation].token_url

    def public_url(self, service: str) -> str:
        return f"https://{service}.{INSTALLATIONS[self.installation].domain}"

    def may_cover(self, scope: Scope) -> bool:
        return scope.cloud == self.cloud and (self.discovers or scope.account in self.folders)

    def deploy_problems(self) -> list[str]:
        if self.credentials or self.service_account:
            return super().deploy_problems()
        return [
            f"Lambda has no {TOKEN_VARIABLE} or {KEY_FILE_VARIABLE}: "
            'add service_account = "ID" for keyless access, or credentials = "secret:gpufleet/yandex"'
            + (", and remove `profile`" if self.profile else "")
        ]
