"""The adapter and the simulator against botocore's model, the API reference and recorded replies."""

import json
import re
from datetime import UTC, datetime
from itertools import count

import boto3
import pytest
from botocore.validate import ParamValidator

from gpufleet.adapter.catalogue import Catalogue

CLUSTER_ARN = "arn:aws:sagemaker:us-east-1:111122223333:cluster/abcdefghijkl"
# Money stays out of events, counts in use follow training jobs, and durations follow from the times.
LEFT_OUT = {"CurrentCount", "UpfrontFee", "CurrencyCode", "AvailableInstanceCount", "InUseInstanceCount"}
LEFT_OUT |= {"DurationHours", "DurationMinutes"}


def filled(shape, serials):
    """A value of the shape with every member set, and no two leaves alike."""
    match shape.type_name:
        case "structure":
            return {name: filled(member, serials) for name, member in shape.members.items()}
        case "list":
            return [filled(shape.member, serials)]
        case "map":
            return {f"Key{next(serials)}": filled(shape.value, serials)}
        case "string":
            return f"Text{next(serials)}"
        case "timestamp":
            return 1.8e9 + next(serials)
        case "boolean":
            return True
    return next(serials)


def leaves(value, path=()):
    if isinstance(value, dict):
        return [leaf for key, item in value.items() for leaf in leaves(item, (*path, key))]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item, path)]
    return [(path, value.timestamp() if isinstance(value, datetime) else value)]


@pytest.fixture
def full_replies(sagemaker_model, server):
    serials = count(1000)

    def full(name):
        return filled(sagemaker_model.shape_for(name), serials)

    cluster = full("DescribeClusterResponse") | {
        "ClusterArn": CLUSTER_ARN,
        "NodeProvisioningMode": "Continuous",
    }
    summary = full("ClusterSummary")
    summary |= {name: cluster[name] for name in summary if name in cluster}
    (group,) = cluster["InstanceGroups"]
    group["InstanceType"] = group["InstanceRequirements"]["CurrentInstanceTypes"][0]
    node = full("ClusterNodeDetails") | {"InstanceGroupName": group["InstanceGroupName"]}
    node_summary = full("ClusterNodeSummary")
    node_summary |= {name: node[name] for name in node_summary if name in node}
    plan = full("TrainingPlanSummary") | {"TrainingPlanArn": group["TrainingPlanArn"]}
    plan["ReservedCapacitySummaries"][0] |= {"ReservedCapacityType": "UltraServer", "Status": "Active"}
    plan["ReservedCapacitySummaries"][0]["ReservedCapacityArn"] = CLUSTER_ARN.replace(
        "cluster", "reserved-capacity"
    )
    server.canned = {
        "ListClusters": {"ClusterSummaries": [summary]},
        "DescribeCluster": cluster,
        "ListClusterNodes": {"ClusterNodeSummaries": [node_summary]},
        "DescribeClusterNode": {"NodeDetails": node},
        "ListTags": {"Tags": [{"Key": "team", "Value": "team"}]},
        "ListTrainingPlans": {"TrainingPlanSummaries": [plan]},
        "ListUltraServersByReservedCapacity": {"UltraServers": [full("UltraServer")]},
    }
    return server.canned


def test_every_field_of_botocores_model_lands_in_a_record_except_those_left_out(full_replies, aws):
    read = aws.read()
    kept = {value for _, value in leaves([r.model_dump() for r in (read.cluster, *read.groups, *read.nodes)])}
    assert {path[-1] for path, value in leaves(full_replies) if value not in kept} == LEFT_OUT
    assert read.nodes[0].details.instance_storage_configs[0].ebs_volume_config.root_volume is True


def test_a_fully_described_node_keeps_every_value_when_its_summary_changes(full_replies, aws):
    (before,) = aws.read().nodes
    full_replies["ListClusterNodes"]["ClusterNodeSummaries"][0]["InstanceStatus"]["Status"] = "Rebooting"
    (after,) = aws.read(describe=False).nodes
    assert after == before.model_copy(
        update={"native_state": "Rebooting", "pending": ("DescribeClusterNode",)}
    )


def test_every_documented_field_is_among_those_filled(api_pages, full_replies):
    page = (api_pages / "aws-hyperpod-node.txt").read_text().partition("Request syntax")[0]
    documented = set(re.findall(r"^\s+(\w+) = ", page, re.MULTILINE))
    assert len(documented) > 20
    assert documented <= {name for path, _ in leaves(full_replies["DescribeClusterNode"]) for name in path}


def test_the_catalogue_has_every_accelerated_type_and_knows_the_rest_as_cpu(sagemaker_model):
    catalogue = Catalogue("aws")
    types = sagemaker_model.shape_for("ClusterInstanceType").enum
    assert len(types) > 200
    for machine_type in types:
        gpus = catalogue.gpus(machine_type)
        if re.match(r"ml\.(p|g|trn|inf|dl)", machine_type):
            assert all(gpus.values()), machine_type
        else:
            assert gpus["gpu_count"] == 0, machine_type
    assert catalogue.gpus("ml.trn9.48xlarge")["gpu_count"] is None


def test_only_not_found_among_botocores_statuses_is_unknown(world, aws, sagemaker_model):
    statuses = sagemaker_model.shape_for("ClusterInstanceStatus").enum
    cluster = world.add_cluster("aws", "train", len(statuses))
    for node, status in zip(cluster.nodes, statuses, strict=True):
        node.traits["status"] = status
    for status in sagemaker_model.shape_for("InstanceGroupStatus").enum:
        world.add_group(cluster, status, 0, traits={"describe": {"Status": status}})
    for status in sagemaker_model.shape_for("ClusterStatus").enum:
        cluster.traits["describe"] = {"ClusterStatus": status}
        read = aws.read(describe=False)
        assert "unknown" not in {record.state for record in (read.cluster, *read.groups)}
    assert [node.native_state for node in read.nodes if node.state == "unknown"] == ["NotFound"]


def enum_errors(shape, value):
    if shape.type_name == "structure":
        return [bad for name, item in value.items() for bad in enum_errors(shape.members[name], item)]
    if shape.type_name == "list":
        return [bad for item in value for bad in enum_errors(shape.member, item)]
    return [value] if getattr(shape, "enum", None) and value not in shape.enum else []


@pytest.mark.parametrize("traits", [{}, {"orchestrator": "eks"}, {"continuous": False}])
def test_the_simulators_replies_fit_botocores_shapes(world, server, aws, sagemaker_model, traits):
    cluster = world.add_cluster("aws", "train", 6, labels={"team": "a"}, **traits)
    states = ["ready", "provisioning", "failed", "maintenance", "terminating", "stopped"]
    for node, state in zip(cluster.nodes, states, strict=True):
        node.state, node.labels, node.traits = state, {"a": "b"}, {"ultra_server": "u-1"}
    world.add_group(cluster, "nova", 1, traits={"restricted": True})
    world.add_group(cluster, "mix", 1, purchase_option="spot", traits={"machine_types": ["ml.p5.48xlarge"]})
    world.add_group(cluster, "ultra", 1, purchase_option="reserved", traits={"ultra_servers": {"u-1": "OK"}})
    replies, answer = [], server.answer

    def record(request):
        reply = answer(request)
        replies.append((request.headers.get("X-Amz-Target", "").rpartition(".")[2], reply.body))
        return reply

    server.answer = record
    aws.read()
    assert len({call for call, _ in replies if call}) == 7
    for call, body in replies:
        if call:
            shape = sagemaker_model.operation_model(call).output_shape
            report = ParamValidator().validate(with_times(body), shape).generate_report()
            # The real service sends "" for an unset value, whatever the model's minimum length.
            assert [line for line in report.splitlines() if not re.search("length.*value: 0,", line)] == []
            assert enum_errors(shape, body) == []


def with_times(body):
    return json.loads(json.dumps(body), parse_float=lambda text: datetime.fromtimestamp(float(text), UTC))


def test_boto3_itself_reads_the_simulators_sts_organization_and_tags(world, server):
    world.add_cluster("aws", "train", labels={"team": "a"})
    sts, organizations, tagging = (
        boto3.client(name, endpoint_url=server.endpoint)
        for name in ("sts", "organizations", "resourcegroupstaggingapi")
    )
    assert sts.get_caller_identity()["Account"] == "111122223333"
    assert [account["Id"] for account in organizations.list_accounts()["Accounts"]] == ["111122223333"]
    (resource,) = tagging.get_resources()["ResourceTagMappingList"]
    assert resource["Tags"] == [{"Key": "team", "Value": "a"}]


@pytest.fixture
def capture(captures):
    return lambda name: json.loads((captures / "aws" / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("name", "state", "tags", "labels"),
    [
        ("creating", "provisioning", "empty", {}),
        ("inservice", "ready", "one", {"Owner": "c7n"}),
        ("deleting", "terminating", "empty", {}),
    ],
)
def test_recorded_slurm_clusters_are_read(server, aws, capture, name, state, tags, labels):
    described = capture(f"describe_cluster_slurm_{name}")
    server.canned = {
        "ListClusters": {"ClusterSummaries": [{"ClusterArn": described["ClusterArn"]}]},
        "DescribeCluster": described,
        "ListClusterNodes": capture("list_cluster_nodes_first_node"),
        "ListTags": capture(f"list_tags_{tags}"),
    }
    read = aws.read(describe=False)
    assert (read.cluster.state, read.cluster.orchestrator, read.cluster.labels) == (state, "slurm", labels)
    assert [(g.desired_nodes, g.state, g.gpus_per_node) for g in read.groups[1:]] == [(1, None, 0)]
    (node,) = read.nodes
    assert (node.state, node.state_reason, node.gpu_count) == ("ready", None, 0)
    assert node.launched_at == datetime(2023, 11, 26, 23, 28, 20, 665000, UTC)


def test_recorded_listings_give_five_distinct_clusters(server, aws, capture):
    pages = [capture(f"list_clusters_{name}") for name in ("creating", "inservice")]
    pages += [{"ClusterSummaries": [capture(f"cluster_summary_{n}")]} for n in (2024, 2025, "workshop_table")]
    found = set()
    for page in pages:
        server.canned["ListClusters"] = page
        found |= {listed.id for listed in aws.list_clusters()}
    assert len(found) == 5
