"""EC2's owners, habits and grants, through the whole pipeline."""

import json
import threading
import time
from datetime import timedelta

import pytest

from gpufleet.clouds.aws import CLOUD
from gpufleet.clouds.aws.source import EC2_REGIONS, HYPERPOD_REGIONS
from gpufleet_sim.aws.errors import MACHINE_CALLS
from gpufleet_sim.world import CANARY
from tests.support.harness import Harness

ASG, P5 = "aws:autoscaling:groupName", "p5.48xlarge"


@pytest.fixture
def harness(tmp_path, server):
    return Harness(tmp_path, server)


@pytest.fixture
def eks(world, harness):
    cluster = world.add_cluster("aws", "prod", 4, kind="eks")
    harness.events()
    return cluster


def alerts(events):
    return [event.name for event in events if event.data.alert_id or event.data.severity != "info"]


def an_hour_of(harness):
    return [event for _ in range(6) for event in harness.events(minutes=10)]


OWNERS = [
    ({}, ("unclustered", "unclustered", P5, False)),
    ({ASG: "web"}, ("auto_scaling_group", "web", "default", False)),
    ({ASG: "ng", "eks:cluster-name": "a", "eks:nodegroup-name": "gpu"}, ("eks", "a", "gpu", False)),
    ({ASG: "own", "kubernetes.io/cluster/b": "owned"}, ("eks", "b", "own", False)),
    ({ASG: "own"}, ("eks", "b", "own", False)),
    ({"aws:eks:cluster-name": "c"}, ("eks", "c", P5, False)),
    ({"eks:eks-cluster-name": "a", "karpenter.sh/nodepool": "burst"}, ("eks", "a", "burst", True)),
    ({"eks:eks-cluster-name": "a", "eks:kubernetes-node-pool-name": "auto"}, ("eks", "a", "auto", True)),
    ({"aws:eks:cluster-name": "c", "ray-cluster-name": "r"}, ("eks", "c", P5, False)),
    (
        {"parallelcluster:cluster-name": "hpc", "parallelcluster:queue-name": "q"},
        ("parallelcluster", "hpc", "q", True),
    ),
    (
        {ASG: "login", "parallelcluster:cluster-name": "hpc", "parallelcluster:node-type": "LoginNode"},
        ("parallelcluster", "hpc", "LoginNode", True),
    ),
    ({"aws:pcs:cluster-id": "pcs_1", "aws:pcs:compute-node-group-id": "g"}, ("pcs", "pcs_1", "g", True)),
    ({"ray-cluster-name": "r"}, ("ray", "r", P5, True)),
    ({"ray-cluster-name": "sky-1a", "skypilot-cluster-name": "sky"}, ("ray", "sky", P5, True)),
]


def test_tags_give_each_instance_its_owner(world, harness):
    nodes = world.add_cluster("aws", "all", len(OWNERS), kind="unclustered").nodes
    for node, (tags, _) in zip(nodes, OWNERS, strict=True):
        node.traits["tags"] = tags | {"Name": "alice"}
    harness.events()
    kinds = {cluster.id: cluster.kind for cluster in harness.fleet.clusters()}
    by_id = {node.instance_id: node for node in harness.fleet.nodes()}
    found = [by_id[node.instance_id] for node in nodes]
    assert [(kinds[n.cluster_id], n.cluster_name, n.group, n.dynamic) for n in found] == [
        o for _, o in OWNERS
    ]
    assert [node.name for node in found[:2]] == ["alice", nodes[1].instance_id]
    assert [group.role for group in harness.fleet.groups(cluster="hpc")] == ["login", "compute"]


def test_hidden_fractional_and_unknown_types_are_seen_and_cpu_machines_are_not(world, harness):
    auto = world.add_cluster("aws", "auto", 1, kind="eks", launcher="auto_mode", machine_type="g6f.large")
    world.add_cluster("aws", "new", 1, kind="ray", machine_type="p9.48xlarge").nodes[0].traits[
        "interfaces"
    ] = 32
    world.add_cluster("aws", "web", 600, kind="auto_scaling_group", machine_type="m7i.large")
    harness.events()
    share, new = harness.fleet.nodes()
    assert (share.gpu_count, share.hostname, new.gpu_count) == (0.125, auto.nodes[0].instance_id, None)
    assert new.private_ip == world.clusters[1].nodes[0].private_ip and CANARY not in repr(new)
    calls = harness.weather.calls
    assert (calls["DescribeInstances"], calls["DescribeAutoScalingGroups"]) == (1, 0)


def test_a_tag_that_arrives_late_moves_the_node(world, harness):
    [node] = world.add_cluster("aws", "late", 1, kind="unclustered").nodes
    harness.events()
    node.traits["tags"] = {"aws:eks:cluster-name": "prod"}
    events = harness.events()
    assert [e.name for e in events if e.name.startswith("node.")] == ["node.changed"] and not alerts(events)


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ("system", "The system status check failed"),
        ("instance", "The instance status check failed"),
        ("performance", "The accelerator check failed (remediation: reboot)"),
    ],
)
def test_a_lasting_fault_and_its_replacement_are_one_incident(world, harness, eks, check, reason):
    node = eks.nodes[0]
    world.fail(node)
    node.traits |= {"check": check, "impaired_since": world.now}
    assert harness.names(minutes=1) == []
    failed, _ = harness.events()
    assert (failed.name, failed.data.record.state_reason) == ("node.failed", reason)
    assert failed.data.console_url.endswith(f"instanceId={node.instance_id}")
    node.state = "terminated"
    world.add_node(eks, eks.groups[0])
    assert alerts(harness.events()) == ["cluster.incident_resolved"]


def test_a_scheduled_event_is_maintenance_until_it_is_completed(world, harness, eks):
    eks.nodes[0].maintenance_at = world.now + timedelta(days=3)
    assert alerts(harness.events()) == ["maintenance.scheduled"]
    eks.nodes[0].traits["event"] = "[Completed] The instance is scheduled for a reboot"
    harness.events()
    assert {node.maintenance_at for node in harness.fleet.nodes()} == {None}


def test_a_stop_and_a_standby_are_no_incident(harness, eks):
    eks.nodes[0].state, eks.nodes[1].state = "stopped", "maintenance"
    assert alerts(harness.events()) == []
    assert sorted(node.state for node in harness.fleet.nodes()) == [
        "maintenance",
        "ready",
        "ready",
        "stopped",
    ]
    harness.weather.inject("denied", "DescribeAutoScalingGroups")
    assert harness.names() == []


@pytest.mark.parametrize("at_once", [1, 4])
def test_a_rolling_upgrade_is_no_incident_but_a_loss_after_it_is(world, harness, eks, at_once):
    [group], old, events = eks.groups, eks.nodes, []
    for node in old:
        node.traits["template_version"] = 1
    group.traits["template_version"] = 2
    for count, node in enumerate(old, 1):
        node.state = "terminated"
        world.add_node(eks, group)
        events += harness.events() if count % at_once == 0 else []
    assert alerts(events + harness.events() + harness.events()) == []
    eks.nodes[-1].state = "terminating"
    assert alerts(harness.events()) == ["node.changed", "cluster.incident"]


def test_a_size_counts_only_accelerated_instances(world, harness):
    mixed, weighted = (world.add_cluster("aws", name, 3, kind="auto_scaling_group") for name in "ab")
    mixed.nodes[0].traits["machine_type"] = "m7i.large"
    weighted.groups[0].traits["scaling_group"] = {"DesiredCapacityType": "vcpu", "DesiredCapacity": 576}
    harness.events()
    assert [group.desired_nodes for group in harness.fleet.groups()] == [2, None]
    mixed.groups[0].machine_type = "m7i.large"
    an_hour_of(harness)
    assert [cluster.name for cluster in harness.fleet.clusters()] == ["b"]


def test_a_group_that_empties_while_its_size_cannot_be_read_is_still_short(harness, eks):
    harness.weather.inject("denied", "DescribeAutoScalingGroups", times=1)
    for node in eks.nodes:
        node.state = "terminated"
    assert "group.short" in alerts(an_hour_of(harness))


@pytest.mark.parametrize(("early", "in_block"), [(30, 4), (60, 4), (30, 2)])
def test_a_capacity_block_that_ends_early_pages_nobody(world, harness, early, in_block):
    cluster, end = world.add_cluster("aws", "prod", 4, kind="eks"), world.now + timedelta(hours=3)
    block = world.add_reservation("aws", "block", in_block, ends_at=end, traits={"block": True})
    leaving = cluster.nodes[:in_block]
    for node in leaving:
        node.traits["reservation"] = block
    harness.events()
    assert [group.capacity_ends_at for group in harness.fleet.groups()] == [end]
    assert sum(bool(node.reservation_id) for node in harness.fleet.nodes()) == in_block
    world.now = end - timedelta(minutes=early)
    for node in leaving:
        node.state = "terminated"
    events = harness.events(minutes=0)
    # A group that has other capacity too is expected to be given a size that it can reach.
    cluster.groups[0].desired = 4 if in_block == 4 else 2
    assert set(alerts(events + an_hour_of(harness))) <= {"capacity.expiry_resolved"}


def test_plans_and_blocks_are_reservations_and_a_shared_one_is_its_owners(world, harness):
    hyperpod, guests = world.add_cluster("aws", "train", 2), world.add_cluster("aws", "guests", 1, kind="ray")
    hyperpod.groups[0].purchase_option, hyperpod.groups[0].desired = "reserved", 3
    lent = {"shared_with": [guests.account]}
    world.add_reservation("aws", "lent", 2, used_by=guests, account="444455556666", traits=lent)
    world.add_reservation("aws", "next", 4, starts_at=world.now + timedelta(days=9), traits={"block": True})
    world.add_reservation("aws", "web", 9, machine_type="m7i.large")
    harness.events()
    [head] = harness.fleet.ledger.heads()
    block, plan = sorted(head.known_reservations.values(), key=lambda each: each.kind)
    assert [(each.kind, each.state, each.reserved_nodes, each.used_nodes) for each in (block, plan)] == [
        ("capacity_block", "scheduled", 4, 0),
        ("training_plan", "active", 3, 2),
    ]
    assert {node.reservation_id for node in harness.fleet.nodes(cluster="train")} == {plan.id}
    assert harness.fleet.nodes(cluster="guests")[0].reservation_id.startswith(
        "aws:444455556666:us-east-1:cr-"
    )
    assert (
        harness.weather.calls["ListTrainingPlans"]
        == harness.weather.calls["DescribeCapacityReservations"]
        == 1
    )
    harness.weather.inject("denied", "DescribeCapacityReservations")
    assert harness.names() == []


def test_no_more_than_four_calls_run_at_once(world, server, harness):
    world.add_reservation("aws", "held", 2, used_by=world.add_cluster("aws", "prod", 2, kind="eks"))
    running, seen = set(), []

    def linger(call):
        if call in MACHINE_CALLS:
            running.add(threading.current_thread())
            seen.append(len(running))
            time.sleep(0.05)
            running.remove(threading.current_thread())

    server.weather.before_call = linger
    harness.events()
    assert 1 < max(seen) <= 4


def test_the_released_grants_sync_as_before_and_name_what_they_hide(world, server, harness):
    world.add_cluster("aws", "train", 2)
    world.add_cluster("aws", "paris", 2, kind="eks", region="eu-west-3")
    server.closed_regions = {
        each: "forbidden" for each in EC2_REGIONS if each not in ("us-east-1", "eu-west-3")
    }
    server.ungranted = set(MACHINE_CALLS)
    harness.configure({"kinds": ["hyperpod"]})
    assert [result.warnings for result in harness.sync_all()] == [()]
    harness.configure({"kinds": None, "regions": "all"})
    results = harness.sync_all()
    assert [(result.ok, result.nodes) for result in sorted(results, key=lambda r: r.scope)] == [
        (True, 0),
        (True, 2),
    ]
    assert {event.name for result in results for event in result.events} <= {"sync.baseline"}
    for result in results:
        assert any("blind spot" in each and "`ec2:DescribeInstances`" in each for each in result.warnings)
        assert "Encoded" not in repr(result.warnings)
    server.ungranted.clear()
    events = harness.events(minutes=60)
    assert {(e.name.partition(".")[2], e.data.cause) for e in events} == {("added", "config")}


def test_hyperpod_is_asked_outside_its_regions_only_where_one_is_named(world, server, harness, connect):
    assert connect(regions="all").list_clusters(region="eu-west-3") == [] and not server.weather.calls
    world.add_cluster("aws", "new", 1, region="eu-west-3")
    server.closed_regions = dict.fromkeys(HYPERPOD_REGIONS[1:] + EC2_REGIONS[20:], "forbidden")
    harness.sources.append(harness.sources[0] | {"regions": ["eu-west-3"]})
    harness.configure({"regions": "all"})
    harness.events()
    assert [cluster.name for cluster in harness.fleet.clusters()] == ["new"]
    server.closed_regions = {"ap-northeast-3": "unsupported"}
    assert connect(regions=["ap-northeast-3"]).list_clusters(region="ap-northeast-3") == []


@pytest.mark.parametrize(
    ("kinds", "services"),
    [
        ([], {"sagemaker", "ec2", "autoscaling"}),
        (["hyperpod"], {"sagemaker"}),
        (["eks"], {"ec2", "autoscaling"}),
    ],
)
def test_the_policy_and_the_member_role_follow_kinds(kinds, services):
    table = {"cloud": "aws", "regions": "all", "kinds": kinds}
    statements = json.loads(CLOUD.policy([CLOUD.source_model.model_validate(table)]))["Statement"]
    actions = {action for each in statements for action in each["Action"]}
    assert {action.partition(":")[0] for action in actions} == services
    source = CLOUD.source_model.model_validate(table | {"organization": True, "role": "read"})
    template = CLOUD.member_template([source], "sync")
    assert [action for action in actions if action not in template] == []
