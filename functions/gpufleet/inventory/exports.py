"""Nodes as targets for other tools."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from gpufleet.inventory.listing import NodeRow

_ADDRESS = re.compile(r"[A-Za-z0-9][A-Za-z0-9.:-]*")
_TEMPLATE = re.compile(r"\{[{%#]|#jinja2")
_NOT_IN_A_LABEL = re.compile(r"\W", re.ASCII)
_NOT_IN_A_GROUP = re.compile(r"\W")
_DIMENSIONS = {
    "cloud": "cloud",
    "cluster": "cluster_name",
    "group": "group",
    "gpu_model": "gpu_model",
    "owner": "owner",
}
_FACTS = ("id", "instance_id", "account", "region", "zone", "state", "machine_type", "gpu_count", "stale")


def prometheus_targets(nodes: Iterable[NodeRow], port: int) -> list[dict[str, Any]]:
    """File service discovery. What changes goes in `__meta_` labels, so that it starts no new series."""
    targets, reachable = [], _reachable(nodes)
    keys = _identifiers({(key,) for node, _ in reachable for key in node.labels}, _NOT_IN_A_LABEL)
    for node, address in reachable:
        labels = {name: getattr(node, field) for name, field in _DIMENSIONS.items()}
        labels |= {"region": node.region, "instance_id": node.instance_id}
        labels |= {f"__meta_gpufleet_{fact}": getattr(node, fact) for fact in _FACTS}
        labels |= {f"__meta_gpufleet_label_{keys[key,]}": value for key, value in node.labels.items()}
        targets.append(
            {
                "targets": [f"[{address}]:{port}" if ":" in address else f"{address}:{port}"],
                "labels": {name: _label(value) for name, value in labels.items() if value is not None},
            }
        )
    return targets


def ansible_inventory(nodes: Iterable[NodeRow]) -> dict[str, Any]:
    """A static inventory, in the JSON that Ansible's `yaml` plugin reads."""
    reachable = _reachable(nodes)
    uses = Counter(_host_name(node.name or address) for node, address in reachable)
    hosts: dict[str, Any] = {}
    groups: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for node, address in reachable:
        host = _host_name(node.name or address)
        host = host if uses[host] == 1 else _host_name(f"{host}-{node.instance_id or node.id}")
        facts = {name: getattr(node, field) for name, field in _DIMENSIONS.items()}
        for name, value in facts.items():
            if value:
                parts = (name, str(node.cluster_name), value) if name == "group" else (name, value)
                groups[parts][host] = None
        facts |= {fact: getattr(node, fact) for fact in _FACTS}
        hosts[host] = {"ansible_host": address} | {f"gpufleet_{k}": _untemplated(v) for k, v in facts.items()}
    names = _identifiers(groups, _NOT_IN_A_GROUP)
    children = {names[parts]: {"hosts": groups[parts]} for parts in sorted(groups, key=names.__getitem__)}
    return {"all": {"hosts": hosts, "children": children}}


def address_of(node: NodeRow) -> str | None:
    address = node.private_ip or node.hostname
    return address if address and _ADDRESS.fullmatch(address) else None


def _reachable(nodes: Iterable[NodeRow]) -> list[tuple[NodeRow, str]]:
    return [(node, address) for node in nodes if (address := address_of(node))]


def _label(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _identifiers(names: Iterable[tuple[str, ...]], refused: re.Pattern[str]) -> dict[tuple[str, ...], str]:
    """Each name's parts, joined and with `_` for what is refused. Names that become alike get a digest."""
    alike = defaultdict(list)
    for parts in names:
        alike[refused.sub("_", "_".join(parts))].append(parts)
    found = {}
    for plain, rivals in alike.items():
        unchanged = [parts for parts in rivals if "_".join(parts) == plain]
        for parts in rivals:
            digest = sha256(ascii(parts).encode()).hexdigest()[:8]
            found[parts] = plain if [parts] in (rivals, unchanged) else f"{plain}_{digest}"
    return found


def _host_name(text: str) -> str:
    """Ansible reads brackets as ranges and a colon as a port."""
    return re.sub(r"[^\w.-]", "_", text).lstrip("-.") or "node"


def _untemplated(value: Any) -> Any:
    """Ansible would run a template that it found in a cloud's text."""
    return {"__ansible_unsafe": value} if isinstance(value, str) and _TEMPLATE.search(value) else value
