"""What really happens to a HyperPod cluster, step by step, as AWS and its operators describe it.

A GPU fault changes nothing in the API. The health agent sends an event; then, if the cluster recovers its own
nodes, the node is Pending until it runs again. Only a replacement or a patch that goes wrong shows Failure.
"""

from datetime import timedelta
from uuid import UUID

from gpufleet_sim.aws.render import Json, cluster_arn
from gpufleet_sim.world import SimCluster, SimNode, World

_RECOMMENDATION = "The node is being repaired. Wait for the repair to end."


class Life:
    """One cluster's steps. A node with no instance is listed only where there are logical ids."""

    def __init__(self, world: World, cluster: SimCluster) -> None:
        self.world, self.cluster = world, cluster

    def health_event(
        self, node: SimNode, status: str = "Unhealthy", action: str = "Replace", reason: str | None = None
    ) -> Json:
        """Synthetic, in the shape of a real one, whose reason and `EventTime` were null."""
        summary = {
            "HealthStatus": status,
            "HealthStatusReason": reason,
            "RepairAction": action,
            "Recommendation": _RECOMMENDATION if status == "Unhealthy" else None,
        }
        detail = {"InstanceId": node.instance_id, "HealthSummary": summary, "EventTime": None, "Tags": {}}
        names = {"ClusterArn": cluster_arn(self.cluster), "ClusterName": self.cluster.name}
        return {
            "version": "0",
            "id": str(UUID(int=self.world.random.getrandbits(128), version=4)),
            "detail-type": "SageMaker HyperPod Cluster Node Health Event",
            "source": "aws.sagemaker",
            "account": self.cluster.account,
            "time": self.world.now.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "region": self.cluster.region,
            "resources": [cluster_arn(self.cluster)],
            "detail": names | detail,
        }

    def turn_recovery_off(self) -> None:
        """A faulty node then stays Running until a person reboots or replaces it."""
        self.cluster.traits.setdefault("describe", {})["NodeRecovery"] = "None"

    def start_repair(self, node: SimNode) -> None:
        """A reboot and a replacement begin alike: Pending, on the same instance, with no message."""
        node.state, node.reason = "provisioning", None

    def release_instance(self, node: SimNode) -> None:
        """The node has no instance before a replacement's first attempt, and between attempts."""
        node.state, node.reason, node.instance_id = "provisioning", None, None

    def launch_instance(self, node: SimNode) -> None:
        self.world.replace(self.cluster, node, "provisioning")

    def fail_attempt(self, node: SimNode) -> None:
        """A replacement or a patch goes wrong."""
        self.world.fail(node, "The lifecycle script failed")

    def finish(self, node: SimNode) -> None:
        self.world.recover(node)

    def lose_instance(self, node: SimNode) -> None:
        node.state = "NotFound"

    def check_deeply(self, node: SimNode) -> None:
        node.state = "DeepHealthCheckInProgress"

    def patch(self, node: SimNode) -> None:
        self.set_update_status("InProgress")
        node.state, node.reason = "maintenance", None

    def set_update_status(self, status: str) -> None:
        for group in self.cluster.groups:
            group.traits.setdefault("describe", {})["SoftwareUpdateStatus"] = status

    def buy_plan(self, lasting: timedelta) -> None:
        for group in self.cluster.groups:
            group.purchase_option, group.traits["plan_ends_at"] = "reserved", self.world.now + lasting

    def shut_down(self, *nodes: SimNode) -> None:
        """A training plan's instances begin this half an hour before it ends."""
        for node in nodes:
            node.state = "terminating"

    def expire_plan(self) -> None:
        """The groups keep their target counts, and wait for instances that will not come."""
        for group in self.cluster.groups:
            group.traits["plan_status"] = "Expired"
        for node in self.cluster.nodes:
            self.release_instance(node)
