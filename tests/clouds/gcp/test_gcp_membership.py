"""Which VMs are nodes. No real reply of the nodes API is public, so its replies here are synthetic."""

import pytest

from gpufleet_sim.http import Reply


def names(read):
    return sorted(node.name for node in read.nodes)


def vm(name, **fields):
    return {"id": "42", "name": name, "status": "RUNNING", "machineType": "n2-standard-2", **fields}


def test_vm_names_and_the_nodes_api_give_the_same_ids(world, google, watch, train):
    world.add_group(train, "login", 2, role="login", machine_type="n2-standard-4")
    by_api = watch().read()
    google.weather.inject("denied", "ListNodes")
    by_name = watch().read()
    assert len(by_api.nodes) == 5
    assert {(n.id, n.group, n.instance_id) for n in by_name.nodes} == {
        (n.id, n.group, n.instance_id) for n in by_api.nodes
    }
    assert (by_api.cluster.details.membership, by_name.cluster.details.membership) == (
        "nodes_api",
        "vm_names",
    )


@pytest.mark.parametrize("status", [403, 404, 501])
def test_a_project_that_always_refuses_the_nodes_api_syncs_without_warnings(google, watcher, train, status):
    google.replies["ListNodes"] = Reply({"error": {"code": status, "message": "no"}}, status)
    first = watcher.read()
    assert watcher.read() == first
    assert [node.state for node in first.nodes] == ["ready"] * 3
    assert watcher.caller.warnings == {}
    assert "ListNodes" in watcher.caller.failures


@pytest.mark.parametrize("fault", ["denied", "gone", "html", "empty"])
def test_a_nodes_api_that_stops_answering_is_a_warning_and_changes_nothing(
    world, google, watcher, train, fault
):
    world.fail(train.nodes[0])
    train.nodes[1].traits["vm_name"] = "named-otherwise"
    google.other_vms["us-central1-a"] = [vm("train-workers-77")]
    before = watcher.read()
    assert names(before) == ["named-otherwise", "train-workers-0", "train-workers-2"]
    google.weather.inject(fault, "ListNodes")
    for _ in range(2):
        after = watcher.read()
        assert (after.cluster, after.groups) == (before.cluster, before.groups)
        assert {n.id: n for n in after.nodes} == {n.id: n for n in before.nodes}
        assert list(watcher.caller.warnings) == ["ListNodes"]


def test_real_changes_still_show_while_the_nodes_api_is_down(world, google, watcher, train):
    world.fail(train.nodes[0])
    watcher.read()
    google.weather.inject("denied", "ListNodes")
    world.replace(train, train.nodes[0])
    world.resize(train, 4)
    train.nodes[1].state = "stopped"
    world.remove(train, train.nodes[2])
    assert {node.name: (node.state, node.pending) for node in watcher.read().nodes} == {
        "train-workers-0": ("ready", ("ListNodes",)),
        "train-workers-1": ("stopped", ()),
        "train-workers-3": ("ready", ("ListNodes",)),
    }


def test_a_nodes_api_that_lists_nothing_does_not_empty_the_cluster(google, watcher, train):
    before = watcher.read()
    google.replies["ListNodes"] = Reply({})
    assert watcher.read() == before


def test_other_vms_in_the_zone_are_not_nodes(google, watcher, train):
    google.weather.inject("denied", "ListNodes")
    google.other_vms["us-central1-a"] = [
        vm("train-workers-9", labels={"slurm_cluster_name": "toolkit"}),
        vm("train-workers-old"),
        vm("train-other-0"),
        vm("pretrain-workers-0"),
        vm("train-controller"),
    ]
    train.nodes[0].labels["slurm_cluster_name"] = "train"
    assert names(watcher.read()) == ["train-workers-0", "train-workers-1", "train-workers-2"]


def test_a_slot_with_no_vm_is_not_in_the_inventory(watcher, train):
    idle = watcher.read().nodes[1].id
    train.nodes[1].instance_id = None
    train.nodes[2].instance_id, train.nodes[2].state = None, "provisioning"
    read = watcher.read()
    assert names(read) == ["train-workers-0"]
    assert read.dead_nodes == {idle}


def test_nodes_past_the_static_count_are_dynamic(world, watcher, train):
    train.groups[0].traits["max_dynamic"] = 5
    world.add_node(train, train.groups[0])
    read = watcher.read()
    assert [node.dynamic for node in read.nodes] == [False, False, False, True]
    assert (read.groups[0].desired_nodes, read.groups[0].max_nodes) == (3, 8)


def test_a_node_being_scaled_away_stays_until_its_vm_is_gone(world, google, watcher, train):
    watcher.read()
    leaving = train.nodes[2]
    world.resize(train, 2)
    google.other_vms["us-central1-a"] = [vm("train-workers-2", id=leaving.instance_id, status="STOPPING")]
    read = watcher.read()
    assert [node.state for node in read.nodes] == ["ready", "ready", "terminating"]
    assert read.cluster.details.lookalike_vms == ()


def test_vms_of_a_removed_nodeset_keep_a_group_that_wants_none(google, watcher, train):
    google.weather.inject("denied", "ListNodes")
    watcher.read()
    train.traits["json"] = {"orchestrator": {"slurm": {"nodeSets": None}}, "computeResources": None}
    read = watcher.read()
    assert len(read.nodes) == 3
    assert [(group.name, group.desired_nodes) for group in read.groups] == [("workers", 0)]


def test_a_login_node_that_the_cluster_does_not_list_is_found_by_name(world, watcher, train):
    world.add_group(train, "login", 2, role="login", machine_type="n2-standard-4")
    train.traits["json"] = {"orchestrator": {"slurm": {"loginNodes": {"instances": None}}}}
    logins = [(n.name, n.group, n.gpu_count) for n in watcher.read().nodes if n.role == "login"]
    assert logins == [("train-login-001", "login", 0), ("train-login-002", "login", 0)]


def test_a_nodeset_named_login_stays_apart_from_the_login_nodes(world, watcher, train):
    world.add_group(train, "login", 1)
    world.add_group(train, "gateway", 1, role="login")
    groups = {node.name: node.group for node in watcher.read().nodes}
    assert (groups["train-login-0"], groups["train-login-001"]) == ("login", "login-nodes")


def test_a_cluster_that_has_no_slurm_and_no_description_has_unknown_nodes_rather_than_none(
    google, watcher, train
):
    train.traits["json"] = {"orchestrator": {"slurm": None, "computeEngine": {}}}
    google.weather.inject("denied", "ListNodes")
    read = watcher.read()
    assert (read.cluster.state, read.cluster.orchestrator) == ("unknown", "computeEngine")
    assert [(group.name, group.desired_nodes) for group in read.groups] == [("default", None)]
    google.weather.clear()
    assert len(watcher.read().nodes) == 3


def test_a_cluster_recreated_under_its_name_is_a_new_cluster(world, watcher, train):
    old = watcher.read()
    world.clusters.remove(train)
    world.add_cluster("gcp", "train", 3)
    new = watcher.read()
    assert new.cluster.id != old.cluster.id
    assert not {node.id for node in new.nodes} & {node.id for node in old.nodes}


def test_a_cluster_keeps_its_id_when_uid_appears_or_its_time_is_spelled_otherwise(watcher, train):
    train.traits["json"] = {"createTime": "2026-05-01T12:00:00.250Z"}
    before = watcher.read().cluster.id
    train.traits["json"] = {"createTime": "2026-05-01T17:30:00.250000+05:30", "uid": "3f2c"}
    after = watcher.read().cluster
    assert (after.id, after.details.uid) == (before, "3f2c")


def test_clusters_in_one_zone_share_one_listing_and_an_empty_scope_costs_one_call(world, google, watcher):
    assert watcher.read_all() == []
    assert google.weather.calls == {"ListClusters": 1}
    for name in ("a", "b", "c"):
        world.add_cluster("gcp", name, 200, zone="us-central1-a")
    assert [len(read.nodes) for read in watcher.read_all()] == [200] * 3
    # Two pages of GPU machines, and one of CPU machines.
    assert google.weather.calls == {"ListClusters": 2, "ListNodes": 3, "ListInstances": 2 + 1}
