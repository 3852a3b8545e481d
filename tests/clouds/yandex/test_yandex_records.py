import json
import re
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace

import pytest
from google.protobuf.json_format import ParseDict
from yandex.cloud.compute.v1.gpu_cluster_pb2 import GpuCluster
from yandex.cloud.compute.v1.instance_pb2 import Instance

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.yandex import CLOUD
from gpufleet.clouds.yandex.normalize import normalize
from gpufleet.model.scope import Scope

# Secrets, settings of the metadata service and serial port, and what repeats another field.
NOT_KEPT = re.compile(
    r"metadata|application|serial_port_settings|gpu_settings"
    r"|.*\.(ip_version|version_id|dns_zone_id|ttl|ptr)$"
)


def records(cluster=None, *members):
    known = SimpleNamespace(group=lambda id: None)
    return normalize("b1gfolder", cluster or GpuCluster(id="c1"), members, {}, {}, Catalogue("yandex"), known)


def node_of(**fields):
    return records(None, Instance(id="i1", **fields)).nodes[0]


def one_field_each(descriptor, serials):
    """For each leaf of a message: its path, and two sets of fields that differ only there."""
    for field in descriptor.fields:
        kind, repeated = field.message_type, field.is_repeated
        if kind and kind.GetOptions().map_entry:
            if kind.fields_by_name["value"].message_type is None:
                yield field.name, [{field.name: {"key": value}} for value in "ab"]
            continue
        if kind and kind.name in ("Timestamp", "Duration"):
            leaves = [("", [{"seconds": 60}, {"seconds": 120}])]
        elif kind:
            leaves = [(f".{path}", pair) for path, pair in one_field_each(kind, serials)]
        elif field.type == field.TYPE_STRING:
            leaves = [("", [f"text{next(serials)}", f"text{next(serials)}"])]
        else:
            leaves = [("", [False, True] if field.type == field.TYPE_BOOL else [1, 2])]
        for path, pair in leaves:
            yield field.name + path, [{field.name: [value] if repeated else value} for value in pair]


def test_every_field_of_a_gpu_cluster_reaches_its_record():
    dropped = [
        path
        for path, pair in one_field_each(GpuCluster.DESCRIPTOR, count())
        if len({records(GpuCluster(**{"id": "c1"} | each)).cluster.model_dump_json() for each in pair}) == 1
    ]
    assert dropped == ["folder_id"]  # `account` is the folder that was listed


def test_every_field_of_an_instance_reaches_its_record_unless_it_is_left_out_on_purpose():
    leaves = dict(one_field_each(Instance.DESCRIPTOR, count()))
    dropped = {
        path
        for path, pair in leaves.items()
        if len({records(None, Instance(**{"id": "i1"} | f)).nodes[0].model_dump_json() for f in pair}) == 1
    }
    assert len(leaves) > 80
    assert dropped == set(filter(NOT_KEPT.match, leaves))


def test_the_vendors_model_has_every_documented_field(api_pages):
    page = (api_pages / "yandex-gpu-cluster.txt").read_text(encoding="utf-8")
    fields = set(re.findall(r"^(\w+) : ", page.partition("A GPU cluster.")[2], re.MULTILINE))
    assert len(fields) == 9
    assert fields <= set(GpuCluster.DESCRIPTOR.fields_by_camelcase_name)


def test_the_captured_cluster_and_instance_become_records(captures):
    def load(name, message):
        return ParseDict(json.loads((captures / "yandex" / name).read_text()), message)

    raw, member = load("gpu_cluster_get.json", GpuCluster()), load("instance_cpu_full.json", Instance())
    read = records(raw, member)
    cluster, node = read.cluster, read.nodes[0]
    assert (cluster.id, cluster.state, cluster.region) == (f"yandex:{raw.id}", "ready", "ru-central1")
    assert (cluster.interconnect, cluster.description, cluster.details.subnets) == ("infiniband", None, None)
    assert cluster.created_at == datetime(2024, 2, 14, 15, 10, 21, tzinfo=UTC)
    assert (node.state, node.gpu_count, node.gpu_model, node.hostname) == ("ready", 0, None, member.fqdn)
    address = member.network_interfaces[0].primary_v4_address
    assert node.private_ip == address.address
    assert node.details.network_interfaces[0].public_ipv4_address == address.one_to_one_nat.address
    assert (node.details.memory_bytes, node.details.hardware_generation) == (2 << 30, 1)


def test_every_instance_status_has_a_state_and_only_a_fault_is_failed():
    assert {name: node_of(status=name).state for name in Instance.Status.keys()} == {  # noqa: SIM118
        "STATUS_UNSPECIFIED": "unknown",
        **dict.fromkeys(("PROVISIONING", "STARTING"), "provisioning"),
        "RUNNING": "ready",
        **dict.fromkeys(("RESTARTING", "UPDATING"), "maintenance"),
        **dict.fromkeys(("STOPPING", "STOPPED"), "stopped"),
        **dict.fromkeys(("ERROR", "CRASHED"), "failed"),
        "DELETING": "terminating",
    }


def test_every_cluster_status_has_a_state():
    states = [records(GpuCluster(id="c1", status=n)).cluster.state for n in GpuCluster.Status.values()]
    assert states == ["unknown", "provisioning", "ready", "failed", "terminating"]


def test_an_enum_value_newer_than_the_sdk_is_kept_as_its_number():
    read = records(GpuCluster(id="c1", status=9, interconnect_type=7), Instance(id="i1", status=99))
    assert (read.cluster.state, read.cluster.native_state, read.cluster.interconnect) == ("unknown", "9", "7")
    assert (read.nodes[0].state, read.nodes[0].native_state) == ("unknown", "99")


def test_what_is_not_set_is_null():
    node = node_of()
    values = [*node.model_dump(exclude={"dynamic"}).values(), *node.details.model_dump().values()]
    assert "" not in values
    assert 0 not in values
    assert (node.gpu_count, node.launched_at, node.region) == (None, None, None)


@pytest.mark.parametrize(
    ("platform", "model", "memory"),
    [("gpu-standard-v3", "A100", 81920), ("gpu-standard-v4", None, 144384), ("gpu-standard-v9", None, None)],
)
def test_the_count_is_the_instances_and_an_unnamed_model_is_not_guessed(platform, model, memory):
    node = node_of(platform_id=platform, resources={"gpus": 4})
    assert (node.gpu_count, node.gpu_model, node.gpu_memory_mib) == (4, model, memory)


def test_purchase_options_come_from_scheduling_and_reservation():
    assert node_of().purchase_option == "on_demand"
    assert node_of(scheduling_policy={"preemptible": True}).purchase_option == "spot"
    assert node_of(reserved_instance_pool_id="pool").purchase_option == "reserved"


def test_the_order_of_an_instances_lists_changes_nothing():
    def listed(step):
        return node_of(
            secondary_disks=[{"disk_id": id} for id in "ab"[::step]],
            filesystems=[{"filesystem_id": id} for id in "ab"[::step]],
            local_disks=[{"device_name": id} for id in "ab"[::step]],
            placement_policy={
                "host_affinity_rules": [{"key": k, "values": list("xy"[::step])} for k in "ab"[::step]]
            },
            network_interfaces=[
                {
                    "index": n,
                    "primary_v4_address": {"address": f"10.0.0.{n}"},
                    "security_group_ids": list("ab"[::step]),
                }
                for n in ["10", "2"][::step]
            ],
        )

    assert listed(1).model_dump_json() == listed(-1).model_dump_json()
    assert listed(1).private_ip == "10.0.0.2"


def test_a_group_of_mixed_machines_has_no_one_type():
    members = [Instance(id=f"i{n}", platform_id=f"gpu-standard-v{n}", resources={"gpus": 8}) for n in (2, 3)]
    (group,) = records(None, *members).groups
    assert (group.id, group.desired_nodes) == ("yandex:c1/default", None)
    assert (group.machine_type, group.gpu_model, group.gpus_per_node) == (None, None, 8)


def test_console_links_lead_to_the_records_own_installation_and_folder():
    read = records(GpuCluster(id="c1", zone_id="kz1-a"), Instance(id="i/1", folder_id="ao7other"))
    scope, kazakh = Scope("yandex", "b1gfolder"), "https://kz.console.yandex.cloud/folders"
    assert CLOUD.console_url(scope, None, None) == "https://console.yandex.cloud/folders/b1gfolder/compute"
    assert CLOUD.console_url(scope, read.cluster, None) == f"{kazakh}/b1gfolder/compute/gpu-cluster/c1"
    assert CLOUD.console_url(scope, None, read.nodes[0]) == f"{kazakh}/ao7other/compute/instance/i%2F1"
