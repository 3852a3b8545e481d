"""What every `[[source]]` table has. Each cloud adds its own keys."""

from abc import abstractmethod
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import ClassVar

from pydantic import ValidationInfo, field_validator

from gpufleet.model.scope import Scope
from gpufleet.support.config_table import ConfigModel, Words, beside_config
from gpufleet.support.http import checked_url
from gpufleet.support.pasted import unquoted
from gpufleet.support.redaction import has_secret_form
from gpufleet.support.secrets import shown_reference

VM = "vm"
USE_THE_VM = f'To sign in as this VM, give the source `credentials = "{VM}"`.'


def _matches(globs: tuple[str, ...], names: tuple[str | None, ...]) -> bool:
    return any(fnmatchcase(name, glob) for name in names if name for glob in globs)


class Source(ConfigModel):
    offers_vm_identity: ClassVar[bool] = False

    cloud: str
    credentials: str | None = None
    """`secret:NAME` in Secrets Manager, `file:PATH`, `env:NAME`, or `vm` for the VM's own identity
    (not on AWS, whose default includes it). Default: the login of the cloud's CLI."""
    endpoint: str | None = None
    """One base URL for all of this source's calls."""
    include: Words = ()
    """Keep the discovered accounts, compartments, folders or projects whose id or name matches a glob."""
    exclude: Words = ()
    """Leave out the discovered ones whose id or name matches a glob."""
    kinds: Words = ()
    """Read only these kinds of cluster, and reservations only if `reservation` is among them."""

    @field_validator("credentials")
    @classmethod
    def _name_a_place(cls, reference: str | None, info: ValidationInfo) -> str | None:
        if reference is None:
            return None
        if cls.offers_vm_identity and reference.lower() == VM:
            return VM
        scheme, _, name = (part.strip() for part in reference.partition(":"))
        scheme, name = scheme.lower(), unquoted(name)
        if scheme not in ("file", "env", "secret") or not name or has_secret_form(name):
            vm = f"{VM}, " if cls.offers_vm_identity else ""
            raise ValueError(f"must say where the credentials are: {vm}secret:NAME, file:PATH or env:NAME")
        return f"file:{beside_config(name, info)}" if scheme == "file" else f"{scheme}:{name}"

    @field_validator("endpoint")
    @classmethod
    def _be_safe_for_credentials(cls, url: str | None) -> str | None:
        return url and checked_url(url)

    @property
    def uses_vm_identity(self) -> bool:
        return self.credentials == VM

    @property
    def fingerprint(self) -> str:
        """Names this source in the store and in queue messages."""
        return sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]

    @property
    def label(self) -> str:
        """Names this source to a person, while its scopes are not known."""
        lists = (value for key, value in self if isinstance(value, tuple) and key != "kinds")
        words = [word for value in lists for word in value if isinstance(word, str)]
        return f"{self.cloud} source ({', '.join(words[:4])})" if words else f"{self.cloud} source"

    @property
    def own_name(self) -> str | None:
        """The name that it gives its scope, where the cloud gives none. No other source may have it."""
        return None

    @property
    @abstractmethod
    def discovers(self) -> bool:
        """Whether its scopes are searched for, and so worth caching, rather than listed in the config."""

    @abstractmethod
    def may_cover(self, scope: Scope) -> bool:
        """False if the config alone shows that the scope is not this source's."""

    def sees_all_of(self, scope: Scope) -> bool:
        """False if another source that leads to the scope may list more of it, and so should be used."""
        return True

    @property
    def cluster_filters(self) -> tuple[str, ...]:
        """The conditions by which it leaves out some of a scope's clusters, as a person would read them."""
        return ()

    @property
    def narrowings(self) -> tuple[str, ...]:
        return (*self.cluster_filters, *[f"kind = {' or '.join(sorted(self.kinds))}"] * bool(self.kinds))

    def excludes(self, *names: str | None) -> bool:
        return _matches(self.exclude, names)

    def admits(self, *names: str | None) -> bool:
        """Whether `include` and `exclude` let through what discovery found under these ids and names."""
        return (not self.include or _matches(self.include, names)) and not self.excludes(*names)

    def deploy_problems(self) -> list[str]:
        """The lines to change before this source can run on Lambda."""
        if self.credentials and not self.credentials.startswith("secret:"):
            written = VM if self.uses_vm_identity else shown_reference(self.credentials)
            return [f'credentials = "{written}": write "secret:gpufleet/{self.cloud}" instead']
        return []
