"""Names as people type them: tags that were written by hand, and what other tools call a node."""

from collections.abc import Mapping

from gpufleet_schemas import Incident, Node


def label_in(labels: Mapping[str, str], key: str) -> str | None:
    """Letter case in keys and spaces around keys and values are ignored. The exact key comes first."""
    if exact := labels.get(key, "").strip():
        return exact
    key = key.strip().lower()
    values = [value.strip() for each, value in labels.items() if each.strip().lower() == key]
    return next(filter(None, values), "") if values else None


def names_of(node: Node | Incident) -> list[str]:
    """Each name of a node, in lower case. `history.queries` has the same rule in SQL."""
    own = [node.id, node.alias_id, node.name] if isinstance(node, Node) else [node.node_id]
    names = [*own, node.instance_id, node.hostname, node.private_ip]
    if node.hostname:  # Slurm prints it without its domain.
        names.append(node.hostname.partition(".")[0])
    if node.instance_id and node.instance_id.startswith("i-"):
        names.append(f"hyperpod-{node.instance_id}")  # Kubernetes' name for a HyperPod node.
        if node.private_ip:  # EC2's default hostname, which may not have been read.
            names.append(f"ip-{node.private_ip.replace('.', '-')}")
    return [name.lower() for name in names if name]
