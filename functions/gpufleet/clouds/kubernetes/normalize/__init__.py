"""Turns Nodes into records. It does no I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead
from gpufleet.adapter.last_known import Known, if_same, last_value, shared_or_last
from gpufleet.clouds.kubernetes.api import Metadata, RawNode
from gpufleet.clouds.kubernetes.normalize.gpus import devices_of, first_label
from gpufleet.clouds.kubernetes.normalize.health import Case, Judge, maintenance_at, ready_condition
from gpufleet.clouds.kubernetes.source import KubernetesSource
from gpufleet.model.kinds import DEFAULT_GROUP
from gpufleet.support.values import only
from gpufleet_schemas import Cluster, Group, Node
from gpufleet_schemas.details.kubernetes import KubernetesCluster, KubernetesGroup, KubernetesNode

_KIND = "kubernetes"
_KARPENTER_POOL = "karpenter.sh/nodepool"
_POOLS = (
    "sagemaker.amazonaws.com/instance-group-name",
    _KARPENTER_POOL,
    "eks.amazonaws.com/nodegroup",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "oke.oraclecloud.com/pool.name",
    "yandex.cloud/node-group-id",
    "compute.coreweave.com/node-pool",
    "nebius.com/node-group-id",
    "crusoe.ai/nodepool.name",
)
_PURCHASE_OPTIONS = {
    ("karpenter.sh/capacity-type", "spot"): "spot",
    ("karpenter.sh/capacity-type", "on-demand"): "on_demand",
    ("karpenter.sh/capacity-type", "reserved"): "reserved",
    ("eks.amazonaws.com/capacityType", "SPOT"): "spot",
    ("eks.amazonaws.com/capacityType", "ON_DEMAND"): "on_demand",
    ("eks.amazonaws.com/capacityType", "CAPACITY_BLOCK"): "reserved",
    ("cloud.google.com/gke-spot", "true"): "spot",
    ("cloud.google.com/gke-preemptible", "true"): "spot",
    ("cloud.google.com/gke-flex-start", "true"): "flex_start",
    ("kubernetes.azure.com/scalesetpriority", "spot"): "spot",
    ("yandex.cloud/preemptible", "true"): "spot",
}
_FABRICS = ("nvidia.com/gpu.clique", "topology.k8s.aws/network-node-layer-3")
_NATIVE_STATES = {"True": "Ready", "False": "NotReady", "Unknown": "Unknown"}
# These give their own name as every node's type, and its name as its id.
_DISTRIBUTIONS = ("rke2", "k3s", "kind")
_MACHINE_IDS = {
    "aws": re.compile(r"aws://.*[/-](i-[0-9a-f]+)"),
    "oci": re.compile(r"(?:oci://)?(ocid1\.instance\..+)"),
    "yandex": re.compile(r"yandex://(?:.*/)?(.+)"),
}
_SHARED_FIELDS = ("region", "machine_type", "gpu_model", "gpus_per_node", "purchase_option")


class Seen(NamedTuple):
    node: Node
    provider: str | None
    no_gpus_since: datetime | None


def cluster_id(source: KubernetesSource) -> str:
    """It has the name and not the cluster's own id, so that a change of that id can be noticed."""
    return f"{source.cloud}:{source.name}"


class Normalizer:
    def __init__(self, source: KubernetesSource, known: Known, catalogue: Catalogue, now: datetime) -> None:
        self._source, self._known, self._catalogue = source, known, catalogue
        self._id, self._judge = cluster_id(source), Judge(source, now)
        self._last = known.cluster(self._id)
        self._no_gpus_since: Mapping[str, datetime] = last_value(self._last, "details.no_gpus_since") or {}

    def node(self, raw: RawNode) -> Seen | None:
        """None for a node with no accelerator."""
        about, labels = raw.metadata, raw.metadata.labels
        id = f"{self._id}:{about.uid}"
        last = if_same(self._known.node(id), "details.uid", about.uid)
        machine_type = labels.get("node.kubernetes.io/instance-type")
        machine_type = None if machine_type in _DISTRIBUTIONS else machine_type
        devices = devices_of(raw, machine_type, last, self._catalogue)
        if devices is None:
            return None
        option = next((o for (key, value), o in _PURCHASE_OPTIONS.items() if labels.get(key) == value), None)
        is_spot = option in ("spot", "flex_start")
        verdict = self._judge.verdict(Case(raw, devices, is_spot, last, self._no_gpus_since.get(about.name)))
        provider, instance_id = _machine(raw)
        # A node that is starting may yet be given its provider's id, which would read as another machine.
        if verdict.state != "provisioning":
            instance_id = instance_id or raw.status.node_info.system_uuid or about.uid
        ready, zone = ready_condition(raw), labels.get("topology.kubernetes.io/zone")
        node = Node(
            id=id,
            cloud=self._source.cloud,
            account=self._source.name,
            region=labels.get("topology.kubernetes.io/region"),
            zone=None if zone == "0" else zone,  # That is Azure's word for no zone.
            name=about.name,
            hostname=labels.get("kubernetes.io/hostname") or about.name,
            cluster_id=self._id,
            cluster_name=self._source.name,
            group=first_label(labels, _POOLS) or DEFAULT_GROUP,
            role="compute",
            instance_id=instance_id or last_value(last, "instance_id"),
            state=verdict.state,
            native_state=_NATIVE_STATES.get(ready.status) if ready else None,
            state_reason=verdict.reason,
            machine_type=machine_type,
            **devices.gpus,
            private_ip=next((a.address for a in raw.status.addresses if a.type == "InternalIP"), None),
            purchase_option=option,
            dynamic=_KARPENTER_POOL in labels,
            fabric_id=first_label(labels, _FABRICS) or last_value(last, "fabric_id"),
            maintenance_at=maintenance_at(raw),
            labels={key: value for key, value in labels.items() if self._is_copied(key)},
            launched_at=about.creation_timestamp,
            details=KubernetesNode(
                uid=about.uid,
                provider_id=raw.spec.provider_id,
                kubelet_version=raw.status.node_info.kubelet_version,
                unschedulable=raw.spec.unschedulable,
            ),
        )
        return Seen(node, provider, verdict.no_gpus_since)

    def cluster(self, namespace: Metadata, listing: Iterable[Seen]) -> ClusterRead:
        seen = _each_machine_once(listing)
        nodes = [each.node for each in seen]
        cluster = Cluster(
            id=self._id,
            cloud=self._source.cloud,
            account=self._source.name,
            region=only(node.region for node in nodes) if nodes else last_value(self._last, "region"),
            name=self._source.name,
            kind=_KIND,
            native_id=namespace.uid,
            state="ready",
            orchestrator="kubernetes",
            labels=self._source.labels,
            created_at=namespace.creation_timestamp,
            details=KubernetesCluster(
                no_gpus_since={
                    each.node.name or "": each.no_gpus_since for each in seen if each.no_gpus_since
                }
            ),
        )
        providers = {each.node.id: each.provider for each in seen if each.provider}
        return ClusterRead(cluster, list(self._groups(nodes)), nodes, providers=providers)

    def _is_copied(self, key: str) -> bool:
        """A label with no prefix is the user's own. Agents have prefixes, and some rewrite theirs often."""
        return "/" not in key or any(fnmatchcase(key, glob) for glob in self._source.node_labels)

    def _groups(self, nodes: Sequence[Node]) -> Iterator[Group]:
        pools: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            pools[node.group].append(node)
        # Kubernetes has no record of a pool. One that has just emptied stays, or its loss would pass for
        # its deletion, and so does one whose size the config declares.
        for held in self._known.clusters_of([_KIND]):
            for name, group in held.groups.items():
                if not nodes or group.desired_nodes or self._known.staying(self._id, name):
                    pools.setdefault(name, [])
        for name, members in pools.items():
            id = f"{self._id}/{name}"
            last = self._known.group(id)
            yield Group(
                id=id,
                cloud=self._source.cloud,
                account=self._source.name,
                name=name,
                cluster_id=self._id,
                cluster_name=self._source.name,
                role="compute",
                dynamic=bool(shared_or_last(members, last, "dynamic")),
                details=KubernetesGroup(),
                **{field: shared_or_last(members, last, field) for field in _SHARED_FIELDS},
            )


def _machine(raw: RawNode) -> tuple[str | None, str | None]:
    """The cloud whose machine it is, if gpufleet reads that cloud, and the id that its provider gives it."""
    provider_id = raw.spec.provider_id
    for cloud, form in _MACHINE_IDS.items():
        if found := form.fullmatch(provider_id):
            return cloud, found[1]
    scheme, _, rest = provider_id.rpartition("://")
    if scheme == "gce":  # It has the VM's name, which the next VM takes too.
        return "gcp", raw.metadata.annotations.google_instance_id or None
    return None, None if scheme in _DISTRIBUTIONS else rest or None


def _each_machine_once(listing: Iterable[Seen]) -> list[Seen]:
    """A machine that joins again under another name leaves its old Node behind."""
    oldest_first = sorted(listing, key=lambda each: (each.node.launched_at, each.node.id))
    return list(
        {(each.provider and each.node.instance_id) or each.node.id: each for each in oldest_first}.values()
    )
