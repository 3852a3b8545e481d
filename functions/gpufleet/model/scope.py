"""The unit of sync, failure and commit."""

from typing import NamedTuple
from urllib.parse import quote, unquote


class Scope(NamedTuple):
    cloud: str
    account: str
    """An account, compartment, folder or project."""
    region: str | None = None
    """None for a cloud whose listings span its regions."""

    def __str__(self) -> str:
        """The scope's name in events, messages and object keys."""
        return "/".join(quote(part, safe="") for part in self if part)

    @classmethod
    def parse(cls, name: str) -> "Scope":
        parts = name.split("/")
        if len(parts) not in (2, 3) or not all(part.strip(".") for part in parts):
            raise ValueError(f"{name!r} is not a scope; one reads CLOUD/ACCOUNT/REGION")
        return cls(*map(unquote, parts))
