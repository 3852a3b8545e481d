"""The stack that `cdk deploy` makes from a config file."""

from aws_cdk import CfnOutput, Stack
from constructs import Construct

from gpufleet.config import Config
from gpufleet_infra.fleet import GpuFleet

CONTEXT = {"@aws-cdk/core:validateAgainstDefaultRules": True}
"""The app's context. It is not in cdk.json, which an installed gpufleet does not have."""


class GpuFleetStack(Stack):
    def __init__(self, scope: Construct, config: Config) -> None:
        super().__init__(scope, config.deploy.name, description="gpufleet: an inventory of GPU clusters")
        self.fleet = GpuFleet(self, "Fleet", config=config)
        CfnOutput(self, "Dashboard", value=self.fleet.monitoring.dashboard.dashboard_name)
        CfnOutput(self, "AlarmTopic", value=self.fleet.alarms.topic.topic_arn)
        # What another account, Google or Yandex must be told to trust.
        for sync in self.fleet.syncs.values():
            CfnOutput(self, f"{sync.node.id}Role", value=sync.worker.role.role_arn)
