"""What AWS says beyond the shared columns. SageMaker HyperPod's fields have its own names, in snake case."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from gpufleet_schemas.base import Model, Names, Text, Time, by_key
from gpufleet_schemas.details.aws_settings import (
    AwsAutoPatch,
    AwsAutoScaling,
    AwsDeployment,
    AwsEnvironment,
    AwsInstanceRequirements,
    AwsInstanceTypeCount,
    AwsKubernetes,
    AwsLifeCycle,
    AwsNetworkInterface,
    AwsOrchestrator,
    AwsRestrictedGroups,
    AwsScheduledUpdate,
    AwsSlurmGroup,
    AwsStorage,
    AwsTieredStorage,
    AwsVpc,
    Unordered,
)


class AwsReservedCapacity(Model):
    reserved_capacity_arn: Text = None
    reserved_capacity_type: Text = None
    status: Text = None
    instance_type: Text = None
    total_instance_count: int | None = None
    ultra_server_type: Text = None
    ultra_server_count: int | None = None
    availability_zone: Text = None
    availability_zone_id: Text = None
    start_time: Time | None = None
    end_time: Time | None = None


class AwsTrainingPlan(Model):
    """Without its fee, or the counts in use, which follow training jobs."""

    training_plan_name: Text = None
    status: Text = None
    status_message: Text = None
    start_time: Time | None = None
    total_instance_count: int | None = None
    total_ultra_server_count: int | None = None
    target_resources: Names = ()
    reserved_capacity_summaries: Unordered[AwsReservedCapacity] = ()


class AwsUltraServer(Model):
    ultra_server_id: Text = None
    """The `fabric_id` of its nodes."""
    ultra_server_type: Text = None
    availability_zone: Text = None
    instance_type: Text = None
    health_status: Text = None
    total_instance_count: int | None = None
    unhealthy_instance_count: int | None = None
    configured_spare_instance_count: int | None = None
    available_spare_instance_count: int | None = None


class AwsCluster(Model):
    cloud: Literal["aws"] = "aws"
    orchestrator: AwsOrchestrator | None = None
    node_provisioning_mode: Text = None
    """`Continuous` where nodes have logical ids."""
    node_recovery: Text = None
    auto_scaling: AwsAutoScaling | None = None
    cluster_role: Text = None
    vpc_config: AwsVpc | None = None
    tiered_storage_config: AwsTieredStorage | None = None
    restricted_instance_groups_config: AwsRestrictedGroups | None = None
    training_plan_arns: Names = ()
    image_version_status: Text = None


class AwsGroup(Model):
    cloud: Literal["aws"] = "aws"
    status: Text = None
    restricted: bool = False
    min_count: int | None = None
    target_state_count: int | None = None
    """Counts an image roll-out; not a size."""
    active_operations: Annotated[dict[str, int], AfterValidator(by_key)] = Field(default_factory=dict)
    instance_requirements: AwsInstanceRequirements | None = None
    instance_type_details: Unordered[AwsInstanceTypeCount] = ()
    execution_role: Text = None
    threads_per_core: int | None = None
    life_cycle_config: AwsLifeCycle | None = None
    instance_storage_configs: Unordered[AwsStorage] = ()
    override_vpc_config: AwsVpc | None = None
    network_interface: AwsNetworkInterface | None = None
    on_start_deep_health_checks: Names = ()
    kubernetes_config: AwsKubernetes | None = None
    slurm_config: AwsSlurmGroup | None = None
    environment_config: AwsEnvironment | None = None
    current_image_id: Text = None
    desired_image_id: Text = None
    current_image_release_version: Text = None
    desired_image_release_version: Text = None
    image_version_status: Text = None
    software_update_status: Text = None
    active_software_update_config: AwsDeployment | None = None
    scheduled_update_config: AwsScheduledUpdate | None = None
    auto_patch_config: AwsAutoPatch | None = None
    training_plan_arn: Text = None
    training_plan_status: Text = None
    training_plan: AwsTrainingPlan | None = None
    ultra_servers: Unordered[AwsUltraServer] = ()
    """Those of the group's training plan."""
    auto_scaling_groups: Names = ()
    """On EC2, the names of those that give it its size."""
    launch_template_versions: Names = ()
    """Those that its Auto Scaling groups and their instances name, as `ID:VERSION`."""
    capacity_blocks: Names = ()
    """The reservation ids of those that its nodes run in, or last ran in."""


class AwsNode(Model):
    cloud: Literal["aws"] = "aws"
    node_logical_id: Text = None
    status_message: Text = None
    """It can outlive the failure that it tells of."""
    last_software_update_time: Time | None = None
    current_image_release_version: Text = None
    image_version_status: Text = None
    ultra_server_type: Text = None
    availability_zone_id: Text = None
    private_primary_ipv6: Text = None
    capacity_type: Text = None
    """On EC2, the instance's lifecycle, such as `capacity-block`."""
    impairment: Text = None
    """The status check that an EC2 instance fails."""
    in_standby: bool | None = None
    """Null outside an Auto Scaling group."""
    threads_per_core: int | None = None
    desired_image_id: Text = None
    desired_image_release_version: Text = None
    life_cycle_config: AwsLifeCycle | None = None
    instance_storage_configs: Unordered[AwsStorage] = ()
    override_vpc_config: AwsVpc | None = None
    network_interface: AwsNetworkInterface | None = None
    kubernetes_config: AwsKubernetes | None = None
