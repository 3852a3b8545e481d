"""Machine types and GPUs, behind reservations and beyond the catalogue."""

import pytest


@pytest.fixture
def reserved(world):
    cluster = world.add_cluster("gcp", "train", 0)
    cluster.groups[0].purchase_option = "reserved"
    cluster.groups[0].traits["reservation"] = {"deleteAtTime": "2027-03-01T00:00:00-08:00"}
    return cluster


def machine(group):
    return group.machine_type, group.gpu_model, group.gpus_per_node


def test_a_reservation_gives_an_empty_nodeset_its_machine_type_and_end(watcher, reserved):
    read = watcher.read()
    assert machine(read.groups[0]) == ("a4-highgpu-8g", "B200", 8)
    assert read.groups[0].capacity_ends_at.isoformat() == "2027-03-01T08:00:00+00:00"
    assert read.cluster.zone == "us-central1-a"


def test_a_block_of_a_reservation_is_looked_up_as_the_reservation(watcher, reserved):
    block = "projects/simulated-project/zones/us-central1-a/reservations/train-workers/reservationBlocks/b1"
    config = {"config": {"newReservedInstances": {"reservation": block}}}
    reserved.traits["json"] = {"computeResources": {"workers": config}}
    assert watcher.read().groups[0].machine_type == "a4-highgpu-8g"


@pytest.mark.parametrize(("fault", "warnings"), [("gone", []), ("denied", ["GetReservation"])])
def test_a_reservation_that_stops_answering_keeps_its_values(google, watcher, reserved, fault, warnings):
    before = watcher.read()
    google.weather.inject(fault, "GetReservation")
    assert watcher.read() == before
    assert list(watcher.caller.warnings) == warnings


def test_behind_a_denied_reservation_the_machine_type_is_learned_from_vms(world, google, watcher, reserved):
    google.weather.inject("denied", "GetReservation")
    group = watcher.read().groups[0]
    assert (machine(group), group.pending) == ((None, None, None), ("GetReservation",))
    node = world.add_node(reserved, reserved.groups[0])
    learned = watcher.read().groups[0]
    assert machine(learned) == ("a4-highgpu-8g", "B200", 8)
    world.remove(reserved, node)
    assert watcher.read().groups[0] == learned
    assert watcher.caller.warnings == {}


def test_a_standard_vm_in_a_reserved_nodeset_is_reserved(world, watcher, reserved):
    world.add_node(reserved, reserved.groups[0]).traits["vm"] = {
        "scheduling": {"provisioningModel": "STANDARD"}
    }
    assert watcher.read().nodes[0].purchase_option == "reserved"


@pytest.mark.parametrize(
    ("machine_type", "attached", "expected"),
    [
        ("a4-highgpu-8g", None, ("B200", 8)),
        ("n1-standard-8", None, (None, 0)),
        ("n1-standard-8", ("nvidia-tesla-t4", 2), ("T4", 2)),
        ("g4-standard-12", ("nvidia-rtx-pro-6000", 1), ("RTX PRO 6000", 0.25)),
        ("ct6e-standard-4t", ("ct6e", 4), (None, None)),
        ("a9-future-8g", None, (None, None)),
    ],
)
def test_gpus_come_from_the_vm_or_the_catalogue(world, watcher, machine_type, attached, expected):
    cluster = world.add_cluster("gcp", "train", 1, machine_type=machine_type)
    listed = attached and [{"acceleratorType": attached[0], "acceleratorCount": attached[1]}]
    cluster.nodes[0].traits["vm"] = {"guestAccelerators": listed}
    read = watcher.read()
    assert (read.nodes[0].gpu_model, read.nodes[0].gpu_count) == expected
    assert machine(read.groups[0]) == (machine_type, *expected)
    assert watcher.caller.warnings == {}


def test_a_new_machine_type_is_looked_up_once_and_kept_when_that_fails(world, google, watcher):
    world.add_cluster("gcp", "train", 3, machine_type="a9-future-2g")
    built_in = {"guestAcceleratorType": "nvidia-gb300", "guestAcceleratorCount": 2}
    google.machine_types["a9-future-2g"] = {"accelerators": [built_in]}
    before = watcher.read()
    assert {(node.gpu_model, node.gpu_count) for node in before.nodes} == {("GB300", 2)}
    assert google.weather.calls["GetMachineType"] == 1
    google.weather.inject("denied", "GetMachineType")
    assert watcher.read() == before
    assert list(watcher.caller.warnings) == ["GetMachineType"]


def test_a_vms_hostname_reservation_and_time_limit_are_kept(watcher, train):
    train.nodes[0].traits["vm"] = {
        "hostname": "gpu0.example.internal",
        "scheduling": {"preemptible": True},
        "resourceStatus": {
            "scheduling": {"terminationTimestamp": "2027-01-07T16:00:00.000-08:00"},
            "reservationConsumptionInfo": {"consumedReservation": "projects/p/reservations/r"},
        },
    }
    node = watcher.read().nodes[0]
    assert (node.hostname, node.purchase_option) == ("gpu0.example.internal", "spot")
    assert node.details.reservation == "projects/p/reservations/r"
    assert node.details.termination_time.isoformat() == "2027-01-08T00:00:00+00:00"
