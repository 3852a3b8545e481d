"""The adapter and the simulator against things that neither wrote: OCI's models, docs and replies."""

import json
import re
import threading
from datetime import datetime

import oci
import pytest

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.last_known import Known
from gpufleet.clouds.oci import CLOUD
from gpufleet.clouds.oci.api import Clients
from gpufleet.clouds.oci.auth import load_profile
from gpufleet.clouds.oci.permissions import LIST_MEMORY_CLUSTERS
from gpufleet.clouds.oci.source import FIELDS, TAG_FIELDS
from gpufleet.support.failures import Denied, Malformed, Throttled, Unavailable
from gpufleet_sim.http import Reply
from gpufleet_sim.oci.clusters import id_of
from gpufleet_sim.oci.server import OciServer
from gpufleet_sim.world import CANARY
from tests.clouds.oci.watching import COMPARTMENT, Watcher

REPLY_MODELS = {
    "ListComputeGpuMemoryClusters": "ComputeGpuMemoryClusterCollection",
    "GetComputeGpuMemoryCluster": "ComputeGpuMemoryCluster",
    "ListComputeGpuMemoryClusterInstances": "ComputeGpuMemoryClusterInstanceCollection",
    "ListComputeClusters": "ComputeClusterCollection",
    "ListInstancesByComputeCluster": "list[Instance]",
    "ListClusterNetworks": "list[ClusterNetworkSummary]",
    "GetClusterNetwork": "ClusterNetwork",
    "ListClusterNetworkInstances": "list[InstanceSummary]",
    "ListInstances": "list[Instance]",
    "ListInstancePools": "list[InstancePoolSummary]",
    "ListInstancePoolInstances": "list[InstanceSummary]",
    "ListNodePools": "list[NodePoolSummary]",
    "ListClusters": "list[ClusterSummary]",
    "ListComputeHosts": "ComputeHostCollection",
    "ListComputeGpuMemoryFabrics": "ComputeGpuMemoryFabricCollection",
    "ListInstanceMaintenanceEvents": "list[InstanceMaintenanceEventSummary]",
    "ListVnicAttachments": "list[VnicAttachment]",
    "ListPrivateIps": "list[PrivateIp]",
    "ListComputeCapacityReservations": "list[ComputeCapacityReservationSummary]",
    "GetComputeCapacityReservation": "ComputeCapacityReservation",
    "ListCompartments": "list[Compartment]",
    "ListRegionSubscriptions": "list[RegionSubscription]",
}
PLAIN_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "object": object}


class Tapped(OciServer):
    """Records its replies, and gives canned ones for the calls that have them."""

    def __init__(self, world):
        super().__init__(world)
        self.replies, self.canned, self.call_of = [], {}, {}

    def admit(self, call, cluster=None):
        self.call_of[threading.get_ident()] = call

    def answer(self, request):
        reply = super().answer(request) if "page" not in request.query else None
        call = self.call_of[threading.get_ident()] if reply else request.query["page"]
        if call in self.canned:
            pages = self.canned[call]
            reply = pages[0] if reply else pages[1]
            reply.headers = {"opc-next-page": call} if reply is not pages[-1] else {}
        self.replies.append((call, reply.body))
        return reply


@pytest.fixture
def server(world):
    with Tapped(world) as server:
        yield server


def check(value, type_name):
    """Fails on a field, a type or an enum value that the SDK's model does not have."""
    if inner := re.fullmatch(r"list\[(.*)]|dict\(str, (.*)\)", type_name):
        assert isinstance(value, list if inner[1] else dict), type_name
        for item in value if inner[1] else value.values():
            check(item, inner[1] or inner[2])
    elif type_name == "datetime":
        assert datetime.fromisoformat(value).tzinfo
    elif type_name in PLAIN_TYPES:
        assert isinstance(value, PLAIN_TYPES[type_name])
    else:
        models = oci.core.models.core_type_mapping | oci.identity.models.identity_type_mapping
        model = (oci.container_engine.models.container_engine_type_mapping | models)[type_name]
        model = models[model.get_subtype(value)]() if hasattr(model, "get_subtype") else model()
        attributes = {wire: name for name, wire in model.attribute_map.items()}
        for wire, item in value.items():
            assert wire in attributes, f"{type_name}.{wire}"
            if item is not None:
                check(item, model.swagger_types[attributes[wire]])
                setattr(model, attributes[wire], item)
                assert getattr(model, attributes[wire]) != "UNKNOWN_ENUM_VALUE", f"{type_name}.{wire}"


def test_every_reply_of_the_simulator_fits_the_sdks_model(world, server):
    for kind in ("gpu_memory_cluster", "compute_cluster", "cluster_network"):
        for state in ("provisioning", "ready", "updating", "failed", "terminating"):
            world.add_cluster("oci", f"{kind}-{state}", kind=kind).state = state
        cluster = world.add_cluster("oci", kind, kind=kind)
        group = world.add_group(cluster, "spot", 0, purchase_option="spot")
        for state in ("provisioning", "ready", "maintenance", "failed", "stopped", "terminating"):
            world.add_node(cluster, group, state)
    for kind in server.machine_kinds:
        for state in ("provisioning", "ready", "updating", "failed", "terminating"):
            world.add_cluster("oci", f"{kind}-{state}", 1, kind=kind).state = state
    watcher = Watcher(server, regions=[], subcompartments=True)
    reads, reader = watcher.read(), watcher.reader()
    world.add_reservation("oci", "block", 2)
    reader.list_reservations(*CLOUD.reservation_operations)
    machines = reader.read_machines(reader.list_machines(), Known({}))
    assert CANARY not in repr([reads, machines]) and CANARY in repr(server.replies)
    assert not watcher.errors and not watcher.caller.warnings
    assert (
        {call for call, _ in server.replies} == {call.name for call in CLOUD.operations} == set(REPLY_MODELS)
    )
    for call, body in server.replies:
        check(body, REPLY_MODELS[call])


def test_every_field_of_a_memory_cluster_and_its_members_is_kept(world, server, watcher):
    def filled(model, **given):
        """Each field of the model with a value of its own, and the text by which to find that."""
        row, marks = {}, []
        for number, (name, type_name) in enumerate(model.swagger_types.items(), 1001):
            mark = f"{type(model).__name__}-{name}"
            if name in given:
                value, mark = given[name]
            else:
                value, mark = {
                    "str": (mark, mark),
                    "int": (number, f":{number},"),
                    "datetime": (f"{number}-01-01T00:00:00Z", f"{number}-01-01"),
                    "list[str]": ([mark], mark),
                    "dict(str, str)": ({"key": mark}, mark),
                    "dict(str, dict(str, object))": ({"space": {"key": mark}}, mark),
                }[type_name]
            row[model.attribute_map[name]] = value
            marks.append(mark)
        return row, marks

    models, rack = oci.core.models, world.add_cluster("oci", "rack")
    scale = {"isUpsizeEnabled": True, "isDownsizeEnabled": False, "targetSize": 77}
    cluster, cluster_marks = filled(
        models.ComputeGpuMemoryCluster(),
        id=(id_of(rack), id_of(rack)),
        compartment_id=(rack.account, rack.account),
        gpu_memory_cluster_scale_config=(scale, '77,"is_upsize_enabled":true,"is_downsize_enabled":false'),
    )
    member, member_marks = filled(
        models.ComputeGpuMemoryClusterInstanceSummary(), region=("iad", "us-ashburn-1")
    )
    server.canned["GetComputeGpuMemoryCluster"] = [Reply(cluster)]
    server.canned["ListComputeGpuMemoryClusterInstances"] = [Reply({"items": [member]})]
    read = watcher.read()["rack"]
    kept = read.cluster.model_dump_json() + read.groups[0].model_dump_json()
    assert [mark for mark in cluster_marks if mark not in kept] == []
    assert [mark for mark in member_marks if mark not in read.nodes[0].model_dump_json()] == []


def test_every_documented_field_is_in_that_model_and_can_be_filtered_on(api_pages):
    page = (api_pages / "oci-gpu-memory-clusters.txt").read_text()
    item = page.rpartition("CollectionItem\n\nAvailabilityDomain")[2].partition("ClustersFilter")[0]
    names = set(re.findall(r"^([a-z_]+) (?:str|Mapping)\b", item, re.MULTILINE))
    assert names == {*FIELDS, *TAG_FIELDS} - {"kind"}
    assert names - set(oci.core.models.ComputeGpuMemoryCluster().swagger_types) == {"state"}


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Reply({}), Malformed),
        (Reply({"items": None}), Malformed),
        (Reply({"items": [{}]}), Malformed),
        (Reply([CANARY]), Malformed),
        (Reply({"code": "InvalidParameter", "message": "no"}, 400), Malformed),
        (Reply(f"<html>{CANARY}</html>".encode(), 403), Denied),
        (Reply(f"<html>{CANARY}</html>".encode(), 502), Unavailable),
    ],
)
def test_an_odd_reply_is_an_error_that_does_not_quote_it(server, watcher, reply, kind):
    server.canned["ListClusterNetworks"] = [reply]
    with pytest.raises(kind) as raised:
        watcher.read()
    assert CANARY not in str(raised.value) and "[redacted]" not in str(raised.value)
    assert [call for call, _ in server.replies].count("ListClusterNetworks") == (
        3 if kind is Unavailable else 1
    )


@pytest.fixture
def captured(captures):
    return lambda name: json.loads((captures / "oci" / f"{name}.json").read_text())


def test_captured_instances_become_nodes(world, server, watcher, captures):
    world.add_cluster("oci", "c", kind="compute_cluster")
    files = [*captures.glob("oci/list_instances_*"), *captures.glob("oci/get_instance_*")]
    assert files
    for file in files:
        body = json.loads(file.read_text())
        rows = body if isinstance(body, list) else [body]
        server.canned["ListInstancesByComputeCluster"] = [Reply(rows)]
        read = watcher.read()["c"]
        live = {row["id"]: row["lifecycleState"] for row in rows if row["lifecycleState"] != "TERMINATED"}
        assert {node.instance_id: node.native_state for node in read.nodes} == live
        assert len(read.dead_nodes) == len(rows) - len(live)
        for node in read.nodes:
            assert (node.region, node.gpu_count) == ("us-ashburn-1", 0) and node.state != "unknown"
        assert "REDACTED" not in repr(read) and not watcher.errors


def test_a_captured_pool_member_is_ready(world, server, watcher, captured):
    world.add_cluster("oci", "n", kind="cluster_network")
    server.canned["ListClusterNetworkInstances"] = [Reply(captured("list_instance_pool_instances"))]
    node = watcher.only_node()
    assert (node.state, node.native_state, node.machine_type) == ("ready", "Running", "VM.Standard2.1")


@pytest.mark.parametrize("name", ["list_vnic_attachments_page1", "list_vnic_attachments_attaching"])
def test_a_captured_attachment_leads_to_the_address(world, server, watcher, captured, name):
    (attachment,), address = captured(name), captured("get_vnic")["privateIp"]
    world.add_cluster("oci", "rack", 1).nodes[0].instance_id = attachment["instanceId"]
    row = {"id": "ip", "vnicId": attachment["vnicId"], "isPrimary": True, "ipAddress": address}
    server.canned["ListVnicAttachments"] = [
        Reply([attachment]),
        Reply(captured("list_vnic_attachments_page2_empty")),
    ]
    server.canned["ListPrivateIps"] = [Reply([row, row | {"isPrimary": False, "ipAddress": "10.9.9.9"}])]
    assert watcher.only_node().private_ip == address


def test_captured_compartments_and_regions_become_scopes(server, captured):
    rows, regions = captured("list_compartments_subtree_page1"), captured("list_region_subscriptions")
    (tenancy,) = {row["compartmentId"] for row in rows if ".tenancy." in row["compartmentId"]}
    server.canned["ListCompartments"] = [
        Reply(rows),
        Reply(captured("list_compartments_subtree_page2_empty")),
    ]
    server.canned["ListRegionSubscriptions"] = [Reply(regions)]
    secret = json.dumps(json.loads(server.secret()) | {"tenancy": tenancy})
    watcher = Watcher(server, secret, compartments=tenancy, subcompartments=True, regions=[])
    scopes = watcher.session.scopes(Caller(10))
    active = {row["id"] for row in rows if row["lifecycleState"] == "ACTIVE"}
    assert {scope.account for scope in scopes} == {tenancy, *active}
    assert {scope.region for scope in scopes} == {row["regionName"] for row in regions}


def test_a_captured_404_is_a_denial(server, watcher, captured):
    server.canned["ListClusterNetworks"] = [Reply(captured("error_404_not_authorized_or_not_found"), 404)]
    with pytest.raises(Denied, match="NotAuthorizedOrNotFound"):
        watcher.read()


def test_a_captured_429_is_a_throttle_that_the_sdk_does_not_retry(server, captured):
    server.canned["ListComputeGpuMemoryClusters"] = [Reply(captured("error_429_too_many_requests"), 429)]
    clients = Clients(load_profile(server.secret(), None), server.endpoint, 1)
    with pytest.raises(Throttled, match="TooManyRequests"):
        clients.send(LIST_MEMORY_CLUSTERS, "us-ashburn-1", compartment_id=COMPARTMENT)
    assert len(server.replies) == 1
