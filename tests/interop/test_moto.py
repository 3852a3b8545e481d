"""EC2 and Auto Scaling as moto writes them, which owes nothing to gpufleet's simulator.

moto finds nothing by a wildcard type and lacks status filters, so it is asked without filters.
"""

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.aws.ec2 import is_accelerated
from gpufleet_sim.aws.errors import XML_TYPE
from gpufleet_sim.http import Reply
from tests.clouds.aws.conftest import CannedServer
from tests.support.harness import Harness


@pytest.fixture(scope="module")
def moto():
    """Its types and instances as boto3 reads them, and its replies by call."""
    replies = {}

    def keep(http_response, model, **_):
        replies[model.name] = Reply(http_response.content, headers=XML_TYPE)

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        ec2, scaling = (boto3.client(name, endpoint_url=url) for name in ("ec2", "autoscaling"))
        image = ec2.describe_images()["Images"][0]["ImageId"]
        data = {"ImageId": image, "InstanceType": "p5.48xlarge"}
        ec2.create_launch_template(LaunchTemplateName="gpu", LaunchTemplateData=data)
        tags = {"eks:cluster-name": "prod", "eks:nodegroup-name": "gpu"}
        scaling.create_auto_scaling_group(
            AutoScalingGroupName="eks-gpu",
            LaunchTemplate={"LaunchTemplateName": "gpu", "Version": "1"},
            MinSize=0,
            MaxSize=5,
            DesiredCapacity=2,
            AvailabilityZones=["us-east-1a"],
            Tags=[{"Key": key, "Value": value, "PropagateAtLaunch": True} for key, value in tags.items()],
        )
        spot = {"InstanceType": "g5.xlarge", "InstanceMarketOptions": {"MarketType": "spot"}}
        lone = ec2.run_instances(ImageId=image, MinCount=3, MaxCount=3, **spot)["Instances"]
        ec2.stop_instances(InstanceIds=[lone[0]["InstanceId"]])
        ec2.terminate_instances(InstanceIds=[lone[1]["InstanceId"]])
        types = ec2.get_paginator("describe_instance_types").paginate().build_full_result()["InstanceTypes"]
        for client in (ec2, scaling):
            client.meta.events.register("after-call", keep)
        instances = [
            each for launch in ec2.describe_instances()["Reservations"] for each in launch["Instances"]
        ]
        ec2.describe_instance_status()
        scaling.describe_auto_scaling_groups()
    finally:
        server.stop()
    return types, instances, replies


def test_motos_replies_are_read_as_boto3_reads_them(tmp_path, world, moto):
    _, instances, replies = moto
    with CannedServer(world) as server:
        server.canned = replies
        harness = Harness(tmp_path, server)
        result = harness.sync()
    assert (result.errors, result.warnings) == ((), ())
    nodes = harness.fleet.nodes()
    assert {
        (n.instance_id, n.machine_type, n.native_state, n.private_ip, n.zone, n.launched_at) for n in nodes
    } == {
        (
            *(each["InstanceId"], each["InstanceType"], each["State"]["Name"], each["PrivateIpAddress"]),
            *(each["Placement"]["AvailabilityZone"], each["LaunchTime"]),
        )
        for each in instances
        if each["State"]["Name"] != "terminated"
    }
    assert sorted(node.state for node in nodes) == ["ready", "ready", "ready", "stopped"]
    assert [
        (g.cluster_name, g.name, g.state, g.desired_nodes, g.purchase_option) for g in harness.fleet.groups()
    ] == [
        ("prod", "gpu", "ready", 2, "on_demand"),
        ("unclustered", "g5.xlarge", None, None, "spot"),
    ]


def test_the_catalogue_counts_as_motos_copy_of_awss_types_does(moto):
    counts = {}
    for each in moto[0]:
        devices = (
            each.get("GpuInfo", {}).get("Gpus")
            or each.get("NeuronInfo", {}).get("NeuronDevices")
            or each.get("InferenceAcceleratorInfo", {}).get("Accelerators")
        )
        if devices:
            assert is_accelerated(each["InstanceType"])
            counts[each["InstanceType"]] = devices[0]["Count"] or devices[0]["GpuPartitionSize"]
    assert len(counts) > 80
    assert {name: Catalogue("aws").gpus(name)["gpu_count"] for name in counts} == counts
