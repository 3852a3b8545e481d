"""Managed instance groups, and the GKE and Cluster Director clusters that are built on them, as JSON.

Traits read here:
- cluster: `autoscaled`; `regional`, for a plain group; `flex_groups`, which puts Slurm's nodes in managed
  groups; `selects`, the `existingInstances` entry of a Cluster Director cluster whose `orchestrator` is
  `computeEngine`, which without it has managed groups of its own.
- group: `upgrading`.
"""

from typing import NamedTuple

from gpufleet_sim.gcp import render
from gpufleet_sim.gcp.render import COMPUTE, Json, Placed, tidy
from gpufleet_sim.world import CANARY, SimCluster, SimGroup

_GKE_STATUSES = {
    "provisioning": "PROVISIONING",
    "ready": "RUNNING",
    "updating": "RECONCILING",
    "failed": "ERROR",
    "terminating": "STOPPING",
}


class ManagedGroup(NamedTuple):
    cluster: SimCluster
    groups: list[SimGroup]

    @property
    def name(self) -> str:
        is_plain = render.kind_of(self.cluster) == "instance_group"
        return render.base_name(self.cluster, self.groups[0]) + ("" if is_plain else "-grp")

    @property
    def place(self) -> str:
        traits = self.cluster.traits
        return f"regions/{self.cluster.region}" if traits.get("regional") else f"zones/{traits['zone']}"

    @property
    def path(self) -> str:
        return f"projects/{self.cluster.account}/{self.place}/instanceGroupManagers/{self.name}"

    @property
    def members(self) -> list[Placed]:
        return [Placed(self.cluster, group, node) for group in self.groups for node in group.nodes]


def managed_groups(cluster: SimCluster) -> list[ManagedGroup]:
    if render.kind_of(cluster) == "instance_group":
        return [ManagedGroup(cluster, cluster.groups)] if cluster.groups else []
    traits = cluster.traits
    has_them = traits.get("kind") == "gke" or traits.get("orchestrator") or traits.get("flex_groups")
    return [ManagedGroup(cluster, [group]) for group in cluster.groups if has_them]


def manager_json(managed: ManagedGroup) -> Json:
    cluster, url = managed.cluster, f"{COMPUTE}/{managed.path}"
    is_plain = render.kind_of(cluster) == "instance_group"
    is_rolling = is_plain and any(group.traits.get("upgrading") for group in managed.groups)
    status: Json = {"isStable": not is_rolling, "versionTarget": {"isReached": not is_rolling}}
    if is_plain and cluster.traits.get("autoscaled"):  # GKE's autoscaler is its own.
        status["autoscaler"] = url.replace("instanceGroupManagers", "autoscalers")
    return {
        "kind": "compute#instanceGroupManager",
        "name": managed.name,
        "selfLink": url,
        "creationTimestamp": render.compute_time(cluster.created_at),
        "baseInstanceName": render.base_name(cluster, managed.groups[0]),
        # Deleting a group first shrinks it to nothing.
        "targetSize": 0 if cluster.state == "terminating" else sum(g.desired for g in managed.groups),
        "updatePolicy": {"type": "PROACTIVE" if is_rolling else "OPPORTUNISTIC"},
        "status": status,
        "allInstancesConfig": {"properties": {"metadata": {"token": CANARY}}},
    }


def member_json(placed: Placed) -> Json:
    vm, node = render.vm_json(placed), placed.node
    action = {"provisioning": "CREATING", "terminating": "DELETING"}.get(node.state, "NONE")
    fields = {
        "name": vm["name"],
        "instance": f"{vm['zone']}/instances/{vm['name']}",
        "id": node.instance_id,
        "instanceStatus": node.instance_id and vm["status"],
        "currentAction": action if node.instance_id else "RECREATING",
        "preservedStateFromConfig": {"metadata": {"token": CANARY}},
    }
    return tidy(fields)


def gke_json(cluster: SimCluster) -> Json:
    pools = [_node_pool(managed) for managed in managed_groups(cluster)]
    is_upgrading = any(pool["status"] == "RECONCILING" for pool in pools)
    fields = {
        "name": cluster.name,
        "location": cluster.region,
        "status": "RECONCILING" if is_upgrading else _GKE_STATUSES[cluster.state],
        "statusMessage": cluster.reason,
        "createTime": cluster.created_at.isoformat(),
        "resourceLabels": cluster.labels,
        "nodePools": pools,
        "masterAuth": {"clientKey": CANARY},
    }
    return tidy(fields)


def _node_pool(managed: ManagedGroup) -> Json:
    cluster, [group] = managed
    attached = [
        each | {"acceleratorCount": str(each["acceleratorCount"])}
        for each in render.accelerators(group.machine_type)
    ]
    config = {
        "machineType": group.machine_type,
        "accelerators": attached,
        "spot": group.purchase_option == "spot",
        "metadata": {"token": CANARY},
    }
    fields = {
        "name": group.name,
        "status": "RECONCILING" if group.traits.get("upgrading") else "RUNNING",
        "config": tidy(config),
        "initialNodeCount": 1,
        "locations": [cluster.traits["zone"]],
        "autoscaling": cluster.traits.get("autoscaled") and {"enabled": True, "maxNodeCount": 100},
        "instanceGroupUrls": [f"{COMPUTE}/{managed.path}"],
    }
    return tidy(fields)


def beta_cluster_json(cluster: SimCluster) -> Json:
    """Only v1beta describes an orchestrator other than Slurm."""
    fields = render.cluster_json(cluster)
    if not cluster.traits.get("orchestrator"):
        return fields
    own = {
        each.groups[0].name: tidy(
            {
                "instanceGroupManager": each.path,
                "computeId": each.groups[0].name,
                "targetSize": each.groups[0].desired and str(each.groups[0].desired),
                "metadata": {"token": CANARY},
            }
        )
        for each in managed_groups(cluster)
    }
    selects = cluster.traits.get("selects")
    engine = {"existingInstances": {"existing": selects}} if selects else {"managedInstanceGroups": own}
    return fields | {"orchestrator": {"computeEngine": engine}}
