from datetime import UTC, datetime, timedelta

import pytest

DESCRIBE = "DescribeClusterNode"


def add_ultra_group(world, cluster):
    traits = {"ultra_servers": {"u-1": "OK", "u-2": "OK"}, "plan_ends_at": datetime(2027, 6, 1, tzinfo=UTC)}
    group = world.add_group(
        cluster, "ultra", 2, machine_type="ml.p6e-gb200.36xlarge", purchase_option="reserved", traits=traits
    )
    for node in group.nodes:
        node.traits["ultra_server"] = "u-1"
    return group


def test_reading_a_cluster_describes_no_node_and_leaves_new_ones_pending(world, server, aws):
    world.add_cluster("aws", "train", 2)
    nodes = aws.read(describe=False).nodes
    assert [(n.pending, n.private_ip, n.gpu_count) for n in nodes] == [((DESCRIBE,), None, 8)] * 2
    assert server.weather.calls[DESCRIBE] == 0


def test_a_steady_read_makes_four_calls_and_gives_the_same_records(world, server, aws):
    world.add_cluster("aws", "train", 100)
    first = aws.read(describe=False)
    server.weather.calls.clear()
    assert aws.read(describe=False) == first
    assert server.weather.calls == dict.fromkeys(
        ["ListClusters", "DescribeCluster", "ListClusterNodes", "ListTags"], 1
    )


def test_only_a_changed_node_is_pending_and_it_keeps_its_values_meanwhile(world, aws):
    sick, _ = world.add_cluster("aws", "train", 2).nodes
    aws.read()
    world.fail(sick)
    for _ in range(2):
        changed, same = aws.read(describe=False).nodes
        assert (changed.pending, changed.private_ip, changed.state) == (
            (DESCRIBE,),
            sick.private_ip,
            "failed",
        )
        assert same.pending == ()


def test_a_replacement_keeps_the_id_but_none_of_the_old_machines_values(world, aws):
    cluster = world.add_cluster("aws", "train", 1)
    (old,) = aws.read().nodes
    world.replace(cluster, cluster.nodes[0])
    (new,) = aws.read(describe=False).nodes
    assert (new.id, new.private_ip, new.zone, new.pending) == (old.id, None, None, (DESCRIBE,))
    assert new.instance_id != old.instance_id


def test_a_describe_changes_no_state_and_is_ignored_when_it_is_of_another_machine(world, aws):
    (node,) = world.add_cluster("aws", "train", 1).nodes
    (listed,) = aws.read(describe=False).nodes
    world.fail(node)
    assert aws.reader.describe_node(listed).state == "ready"
    node.traits["describe"] = {"InstanceId": "i-0000000000000000f"}
    assert aws.reader.describe_node(listed) == listed


def test_a_hostname_that_only_the_describe_gives_is_kept(world, aws):
    (node,) = world.add_cluster("aws", "train", 1).nodes
    node.traits["summary"] = {"PrivateDnsHostname": None}
    first = aws.read()
    assert first.nodes[0].hostname.startswith("ip-10-")
    assert aws.read(describe=False) == first


@pytest.mark.parametrize("blanks", [False, True])
def test_a_slot_with_no_instance_is_listed_never_described_and_steady(world, server, aws, blanks):
    cluster = world.add_cluster("aws", "train", 1)
    (slot,) = cluster.nodes
    slot.instance_id, slot.state = None, "provisioning"
    reads = []
    for launch in (1e9, 2e9):
        slot.traits["summary"] = {"InstanceId": "", "LaunchTime": launch} if blanks else {}
        reads.append(aws.read())
    (node,) = reads[0].nodes
    assert reads[0] == reads[1]
    assert (node.instance_id, node.launched_at, node.pending) == (None, None, ())
    assert aws.reader.describe_node(node) == node
    assert server.weather.calls[DESCRIBE] == 0

    slot.traits.clear()
    world.replace(cluster, slot)
    assert [(n.id, n.private_ip) for n in aws.read().nodes] == [(node.id, slot.private_ip)]


def test_an_older_cluster_is_not_asked_for_logical_ids_and_any_it_gives_are_ignored(world, aws):
    (node,) = world.add_cluster("aws", "old", 1, continuous=False).nodes
    node.traits["summary"] = {"NodeLogicalId": "one"}
    first = aws.read()
    node.traits["summary"] = {"NodeLogicalId": "another"}
    assert aws.read() == first
    assert first.nodes[0].id.endswith(node.instance_id)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_change_of_provisioning_mode_is_followed_in_the_same_read(world, aws, continuous):
    cluster = world.add_cluster("aws", "train", 1, continuous=not continuous)
    aws.read()
    cluster.traits["continuous"] = continuous
    (node,) = aws.read(describe=False).nodes
    assert bool(node.details.node_logical_id) == continuous
    assert node.private_ip == cluster.nodes[0].private_ip


def test_a_scale_down_between_two_calls_is_read_with_its_new_target(world, server, aws):
    cluster = world.add_cluster("aws", "train", 2)
    aws.read()
    cluster.nodes[1].state = "terminating"
    server.weather.calls.clear()

    def lag_once(call):
        if call == "DescribeCluster" and server.weather.calls[call]:
            cluster.groups[0].desired = 1

    server.weather.before_call = lag_once
    assert aws.read().groups[0].desired_nodes == 1


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ("DeepHealthCheckInProgress", "maintenance"),
        ("DetachInProgress", "maintenance"),
        ("AttachInProgress", "maintenance"),
        ("NotFound", "unknown"),
        ("Hibernating", "unknown"),
    ],
)
def test_rare_and_future_statuses_are_never_failures(world, aws, status, state):
    world.add_cluster("aws", "train", 1).nodes[0].traits["status"] = status
    assert [(n.state, n.native_state) for n in aws.read().nodes] == [(state, status)]


def test_an_old_failure_message_is_not_a_ready_nodes_reason(world, aws):
    world.add_cluster("aws", "train", 1).nodes[0].reason = "Xid 79"
    (node,) = aws.read().nodes
    assert (node.state_reason, node.details.status_message) == (None, "Xid 79")


def test_slurm_roles_spot_and_restricted_groups_reach_their_nodes(world, aws):
    cluster = world.add_cluster("aws", "train", 0)
    world.add_group(cluster, "head", 1, machine_type="ml.m5.xlarge", role="controller")
    world.add_group(cluster, "cheap", 1, purchase_option="spot")
    world.add_group(cluster, "nova", 1, traits={"restricted": True})
    read = aws.read()
    assert {g.name: (g.desired_nodes, g.details.restricted) for g in read.groups} == {
        "workers": (0, False),
        "head": (1, False),
        "cheap": (1, False),
        "nova": (1, True),
    }
    assert [(n.role, n.purchase_option, n.gpu_count) for n in read.nodes] == [
        ("controller", "on_demand", 0),
        ("compute", "spot", 8),
        (None, "on_demand", 8),
    ]


def test_eks_nodes_carry_their_kubernetes_labels_unrenamed(world, aws):
    world.add_cluster("aws", "train", 1, orchestrator="eks").nodes[0].labels = {"myTeam": "Vision"}
    read = aws.read()
    assert (read.cluster.orchestrator, read.nodes[0].role) == ("eks", "compute")
    assert (
        read.nodes[0].labels == read.nodes[0].details.kubernetes_config.desired_labels == {"myTeam": "Vision"}
    )


def test_a_flexible_group_counts_each_node_by_its_own_type(world, aws):
    group = world.add_cluster("aws", "train", 2).groups[0]
    group.traits["machine_types"] = ["ml.p5.48xlarge", "ml.p5.4xlarge"]
    group.nodes[1].traits["machine_type"] = "ml.p5.4xlarge"
    read = aws.read()
    assert [(g.machine_type, g.gpu_model, g.gpus_per_node) for g in read.groups] == [(None, "H100", None)]
    assert [node.gpu_count for node in read.nodes] == [8, 1]


def test_a_node_that_outlives_its_group_gets_one_with_no_desired_size(world, aws):
    world.add_cluster("aws", "train", 1, describe={"InstanceGroups": []})
    assert [(g.name, g.desired_nodes) for g in aws.read().groups] == [("workers", None)]


def test_a_plans_end_and_its_ultra_servers_health_change_the_group_and_no_node(world, aws):
    group = add_ultra_group(world, world.add_cluster("aws", "train", 0))
    before = aws.read()
    group.traits["ultra_servers"]["u-1"] = "Impaired"
    group.traits["plan_ends_at"] += timedelta(days=1)
    after = aws.read()
    record = after.groups[0]
    assert record.capacity_ends_at == datetime(2027, 6, 2, tzinfo=UTC)
    assert [(s.ultra_server_id, s.health_status) for s in record.details.ultra_servers] == [
        ("u-1", "Impaired"),
        ("u-2", "OK"),
    ]
    assert after.nodes == before.nodes
    assert {(n.fabric_id, n.purchase_option, n.gpu_model) for n in after.nodes} == {
        ("u-1", "reserved", "GB200")
    }


@pytest.mark.parametrize("call", ["ListTags", "ListTrainingPlans", "ListUltraServersByReservedCapacity"])
def test_a_denied_optional_call_is_pending_at_first_and_later_changes_nothing(world, server, aws, call):
    add_ultra_group(world, world.add_cluster("aws", "train", 0, labels={"team": "a"}))
    server.weather.inject("denied", call, times=1)
    read = aws.read()
    assert call in read.cluster.pending + read.groups[0].pending
    whole = aws.read()
    assert whole.cluster.pending == whole.groups[0].pending == ()
    server.weather.inject("denied", call)
    assert aws.read() == whole
    assert list(aws.caller.warnings) == [call]


def test_the_end_of_one_plan_is_not_kept_for_another(world, server, aws):
    group = add_ultra_group(world, world.add_cluster("aws", "train", 0))
    aws.read()
    group.traits["describe"] = {
        "TrainingPlanArn": "arn:aws:sagemaker:us-east-1:111122223333:training-plan/new"
    }
    server.weather.inject("denied", "ListTrainingPlans")
    assert aws.read().groups[0].capacity_ends_at is None


def test_a_reused_name_is_another_cluster(world, aws):
    world.add_cluster("aws", "train")
    first = aws.read().cluster.id
    world.clusters.clear()
    world.add_cluster("aws", "train")
    assert aws.read().cluster.id != first
