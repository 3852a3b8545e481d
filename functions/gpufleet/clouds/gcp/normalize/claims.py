"""Who claims a VM outside Cluster Director, and what GKE and the managed groups say of their sizes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.owners import Claim, Pool
from gpufleet.clouds.gcp.normalize import Json, accelerators, last, relative, zone_in
from gpufleet.clouds.gcp.normalize.nodes import Vm, gpus_of
from gpufleet.model.kinds import DEFAULT_GROUP

GKE, SLURM, INSTANCE_GROUP = "gke", "slurm", "instance_group"
_GKE_STATES = {
    "PROVISIONING": "provisioning",
    **dict.fromkeys(("RUNNING", "RUNNING_WITH_ERROR", "DEGRADED"), "ready"),
    "RECONCILING": "updating",
    "STOPPING": "terminating",
    "ERROR": "failed",
}

VmKey = tuple[str | None, str]
"""A VM's zone and name."""


def key_of(member: Json) -> VmKey:
    """Of a managed group's member."""
    return zone_in(member.get("instance")), member["name"]


def base_of(vm: Vm) -> str:
    """A managed group names a VM with its base name, a hyphen, and four random characters or a number."""
    return vm.name.rpartition("-")[0]


class ManagedGroup(NamedTuple):
    path: str
    base_name: str
    size: int
    is_autoscaled: bool
    is_rolling: bool
    created_at: str | None

    @property
    def location(self) -> str:
        """Its zone or its region."""
        return self.path.split("/")[3]

    @property
    def claim(self) -> Claim:
        name = last(self.path)
        return Claim(INSTANCE_GROUP, f"{self.location}/{name}", name, dynamic=self.is_autoscaled)

    def without(self, foreign: int) -> "ManagedGroup":
        """Less the VMs that have no GPU, or another owner."""
        return self._replace(size=max(0, self.size - foreign))

    @property
    def pool(self) -> Pool:
        group = {"desired_nodes": self.size, "state": "updating" if self.is_rolling else "ready"}
        return Pool(self.claim, group, {"created_at": self.created_at, "zone": zone_in(self.path)})


def to_managed_group(raw: Json) -> ManagedGroup:
    status = raw.get("status", {})
    # An opportunistic update replaces no VM by itself, and may never end.
    is_proactive = raw.get("updatePolicy", {}).get("type") == "PROACTIVE"
    return ManagedGroup(
        path=relative(raw["selfLink"]),
        base_name=re.sub(r"-#.*", "", raw.get("baseInstanceName", "")),
        size=raw.get("targetSize", 0),
        is_autoscaled=bool(status.get("autoscaler")),
        is_rolling=is_proactive and not status.get("versionTarget", {}).get("isReached", True),
        created_at=raw.get("creationTimestamp"),
    )


def may_be_gke(vm: Vm) -> bool:
    return "goog-gke-node" in vm.labels or "goog-k8s-cluster-name" in vm.labels or vm.name.startswith("gke-")


def claims_by_label(vm: Vm) -> Iterator[Claim]:
    labels = vm.labels
    if (name := labels.get("goog-k8s-cluster-name")) and (where := labels.get("goog-k8s-cluster-location")):
        yield Claim(GKE, f"{where}/{name}", name, labels.get("goog-k8s-node-pool-name") or DEFAULT_GROUP)
    if name := labels.get("slurm_cluster_name"):
        # Cluster Toolkit names a VM CLUSTER-NODESET-N, and allows no hyphen in a nodeset's name.
        nodeset = re.match(rf"{re.escape(name)}-([^-]+)", vm.name)
        yield Claim(SLURM, name, group=nodeset[1] if nodeset else DEFAULT_GROUP)


def gke_pools(
    clusters: Iterable[Json], managed: Mapping[str, ManagedGroup], catalogue: Catalogue
) -> Iterator[tuple[Pool, list[ManagedGroup], bool]]:
    """Each node pool, the managed groups behind it, and whether it is known to have GPUs."""
    for cluster in clusters:
        about = {
            "state": _GKE_STATES.get(cluster.get("status", ""), "unknown"),
            "native_state": cluster.get("status"),
            "state_reason": cluster.get("statusMessage"),
            "created_at": cluster.get("createTime"),
            "labels": cluster.get("resourceLabels", {}),
        }
        for pool in cluster.get("nodePools", ()):
            paths = list(map(relative, pool.get("instanceGroupUrls", ())))
            groups = [managed[path] for path in paths if path in managed]
            config, scaling = pool.get("config", {}), pool.get("autoscaling", {})
            gpus = gpus_of(
                catalogue, config.get("machineType", ""), *accelerators(config.get("accelerators"))
            )
            most = scaling.get("totalMaxNodeCount") or scaling.get("maxNodeCount", 0) * len(
                pool.get("locations", ())
            )
            fields = {
                "state": _GKE_STATES.get(pool.get("status", ""), "unknown"),
                # The pool itself says only how many nodes it began with.
                "desired_nodes": sum(group.size for group in groups) if len(groups) == len(paths) else None,
                "max_nodes": most if scaling.get("enabled") and most else None,
                "machine_type": config.get("machineType"),
                "gpu_model": gpus["gpu_model"],
                "gpus_per_node": gpus["gpu_count"],
            }
            dynamic = bool(scaling.get("enabled") or pool.get("queuedProvisioning", {}).get("enabled"))
            claim = Claim(
                GKE, f"{cluster['location']}/{cluster['name']}", cluster["name"], pool["name"], dynamic
            )
            yield Pool(claim, fields, about), groups, bool(gpus["gpu_count"])
