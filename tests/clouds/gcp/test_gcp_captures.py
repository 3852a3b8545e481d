"""Recorded replies, served to the adapter. No recorded VM is a cluster's, so they are renamed into one."""

import json

import pytest

from gpufleet.support.failures import Denied
from gpufleet_sim.http import Reply


@pytest.fixture
def capture(captures):
    return lambda name: json.loads((captures / "gcp" / f"{name}.json").read_text())


@pytest.fixture
def as_node(google, watcher, train):
    def read(vm):
        google.replies["ListInstances"] = Reply({"items": [vm | {"name": "train-workers-0"}]})
        [node] = watcher.read().nodes
        return node

    return read


@pytest.mark.parametrize(
    ("name", "state", "groups"),
    [
        (
            "cluster_v1_one_nodeset",
            "ready",
            [("nodeset1", 1, "n2-standard-4"), ("login", 1, "e2-standard-4")],
        ),
        ("cluster_v1_reconciling_no_nodesets", "provisioning", [("login", 1, "e2-standard-4")]),
        ("docs_cluster_v1_get", "ready", [("nodeset1", 4, "n2-standard-2"), ("login", 2, "n2-standard-2")]),
    ],
)
def test_recorded_clusters_are_read(google, watcher, capture, name, state, groups):
    google.replies["ListClusters"] = Reply({"clusters": [capture(name)]})
    read = watcher.read()
    assert (read.cluster.state, read.cluster.zone) == (state, "us-central1-a")
    assert [(group.name, group.desired_nodes, group.machine_type) for group in read.groups] == groups
    assert "echo hello" not in repr(read)


@pytest.mark.parametrize(
    ("name", "state", "launched"),
    [
        ("aggregated_2018_terminated", "stopped", "2018-11-08T09:53"),
        ("aggregated_2023_suspended", "stopped", "2023-08-26T13:20"),
        ("aggregated_2026_running", "ready", "2026-07-07T20:56"),
    ],
)
def test_recorded_vms_are_read(capture, as_node, name, state, launched):
    [vm] = [vm for zone in capture(name)["items"].values() for vm in zone.get("instances", ())]
    node = as_node(vm)
    assert (node.state, node.gpu_count, node.instance_id) == (state, 0, vm["id"])
    assert node.launched_at.isoformat().startswith(launched)
    assert node.private_ip == vm["networkInterfaces"][0]["networkIP"]


def test_a_recorded_gpu_vm_is_counted(capture, as_node):
    node = as_node(capture("instance_gpu_v100_gke"))
    assert (node.machine_type, node.gpu_model, node.gpu_count) == ("n1-standard-2", "V100", 1)


def test_the_documented_spelling_of_a_subblock_is_read(capture, as_node):
    vm = capture("docs_instances_topology")["items"][0]
    place, node = vm["resourceStatus"]["physicalHostTopology"], as_node(vm | {"id": "1"})
    assert (node.fabric_id, node.physical_host_id) == (place["subBlock"], place["host"])
    assert (node.details.topology.block, node.gpu_model) == (place["block"], "H200")


def test_a_recorded_reservation_gives_its_machine_type_and_gpus(world, google, watcher, capture):
    world.add_cluster("gcp", "train").groups[0].purchase_option = "reserved"
    google.replies["GetReservation"] = Reply(capture("reservation_gpu"))
    [group] = watcher.read().groups
    assert (group.machine_type, group.gpu_model, group.gpus_per_node) == ("n1-highmem-8", "V100", 1)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("error_403_compute_forbidden", "Grant `"),
        ("error_403_service_disabled_errorinfo", "Enable spanner.googleapis.com in project 123456789123"),
        ("error_403_service_disabled_legacy", "Enable the API in project 123456789123"),
        ("error_404_cluster", "Check the project"),
    ],
)
def test_recorded_errors_get_the_right_advice(google, watcher, capture, name, advice):
    google.replies["ListClusters"] = Reply(capture(name), capture(name)["error"]["code"])
    with pytest.raises(Denied, match=advice):
        watcher.read_all()
