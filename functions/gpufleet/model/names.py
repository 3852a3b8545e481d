"""Names as people type them: globs, tags that were written by hand, and what other tools call a node."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import cached_property
from typing import Self

from gpufleet_schemas import Incident, Node

_GLOB = re.compile(r"[*?\[…]")
_WITH_DOMAIN = re.compile(r"([a-z][\w-]*\.)(?:[\w-]+\.)*[a-z]+")
_CASELESS = ("cloud", "region", "kind", "node", "state", "gpu_model")


class Patterns(frozenset[str]):
    """One filter's values. Each matches itself, and whatever it matches as a glob."""

    @classmethod
    def of(cls, filter: str, values: Iterable[str]) -> Self:
        """The values as this filter compares them."""
        if filter in _CASELESS:
            return cls(value.strip().lower() for value in values)
        return cls(map(str.strip, values) if filter == "owner" else values)

    @classmethod
    def typed(cls, filter: str, values: Iterable[str]) -> Self:
        """Like `of`, but a full hostname also finds a node whose cloud gives no domain."""
        own = cls.of(filter, values)
        hosts = map(_WITH_DOMAIN.fullmatch, own if filter == "node" else ())
        return cls([*own, *(host[1] for host in hosts if host)])

    @cached_property
    def globs(self) -> list[re.Pattern[str]]:
        # A name that a table has shortened can be pasted as it is.
        return [re.compile(translate(each.replace("…", "*"))) for each in self if _GLOB.search(each)]

    def allow(self, *values: str | None) -> bool:
        """Whether any of the values matches. A filter that was not given allows everything."""
        if not self or not self.isdisjoint(values):
            return True
        return any(glob.match(value) for glob in self.globs for value in values if value is not None)


def label_in(labels: Mapping[str, str], key: str) -> str | None:
    """Letter case in keys and spaces around keys and values are ignored. The exact key comes first."""
    if exact := labels.get(key, "").strip():
        return exact
    key = key.strip().lower()
    values = [value.strip() for each, value in labels.items() if each.strip().lower() == key]
    return next(filter(None, values), "") if values else None


def label_as_compared(key: str, value: str) -> str:
    return f"{key.strip().lower()}={value.strip()}"


def names_of(node: Node | Incident) -> list[str]:
    """Each name of a node, in lower case. `history.reports.dialect` has the same rule in SQL.

    One that ends in a dot stands for that host in any domain.
    """
    own = [node.id, node.alias_id, node.name] if isinstance(node, Node) else [node.node_id]
    names = [*own, node.instance_id, node.hostname, node.private_ip]
    host = node.hostname
    if node.hostname:  # Slurm prints it without its domain.
        names.append(node.hostname.partition(".")[0])
    if node.instance_id and node.instance_id.startswith("i-"):
        names.append(f"hyperpod-{node.instance_id}")  # Kubernetes' name for a HyperPod node.
        if node.private_ip:  # EC2's default hostname, which may not have been read.
            names.append(f"ip-{node.private_ip.replace('.', '-')}")
            host = host or names[-1]
    host = host or (node.name if isinstance(node, Node) else None)
    if host and "." not in host:
        names.append(f"{host}.")
    return [name.lower() for name in names if name]
