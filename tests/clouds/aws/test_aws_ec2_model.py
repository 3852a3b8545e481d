"""EC2's requests, the simulator's XML and the catalogue against botocore's models."""

import re
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import pytest
from botocore.serialize import create_serializer
from botocore.session import Session

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.ec2 import is_accelerated
from gpufleet.clouds.aws.source import EC2_REGIONS
from gpufleet_sim.aws.errors import EC2_CALLS, MACHINE_CALLS
from tests.support.harness import Harness


@pytest.fixture(scope="module")
def models():
    return {name: Session().get_service_model(name) for name in ("ec2", "autoscaling")}


def misfits(element, shape):
    """The elements that the shape lacks, and the values that it does not allow."""
    if shape.type_name == "list":
        name = shape.member.serialization.get("name", "member")
        return [bad for e in element for bad in (misfits(e, shape.member) if e.tag == name else [e.tag])]
    if shape.type_name == "structure":
        members = {member.serialization.get("name", name): member for name, member in shape.members.items()}
        return [bad for e in element for bad in (misfits(e, members[e.tag]) if e.tag in members else [e.tag])]
    allowed = getattr(shape, "enum", None)
    return [element.text] if len(element) or (allowed and element.text not in allowed) else []


def test_requests_and_the_simulators_replies_fit_the_models(tmp_path, world, server, models):
    cluster = world.add_cluster("aws", "prod", 8, kind="eks", labels={"team": "a"})
    states = [
        "ready",
        "provisioning",
        "maintenance",
        "terminating",
        "terminated",
        "stopped",
        "failed",
        "failed",
    ]
    for node, state in zip(cluster.nodes, states, strict=True):
        node.state, node.maintenance_at = state, world.now
    cluster.nodes[-1].traits["check"] = "performance"
    world.add_cluster("aws", "pool", 1, kind="auto_scaling_group").state = "terminating"
    world.add_cluster("aws", "auto", 1, kind="eks", launcher="auto_mode").groups[0].purchase_option = "spot"
    world.add_reservation("aws", "block", 8, used_by=cluster, ends_at=world.now, traits={"block": True})
    exchanges, answer = [], server.answer

    def record(request):
        exchanges.append((dict(parse_qsl(request.body.decode())), reply := answer(request)))
        return reply

    server.answer, server.weather.page_size = record, 5
    Harness(tmp_path, server).events()
    ours = [(sent, reply) for sent, reply in exchanges if sent.get("Action") in MACHINE_CALLS]
    assert {sent["Action"] for sent, _ in ours} == set(MACHINE_CALLS)
    for sent, reply in ours:
        model = models["ec2" if sent["Action"] in EC2_CALLS else "autoscaling"]
        operation = model.operation_model(sent["Action"])
        root = ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", reply.body))
        wrapper = operation.output_shape.serialization.get("resultWrapper", ".")
        assert misfits(root.find(wrapper), operation.output_shape) == []

        members = operation.input_shape.members
        full = {"NextToken": "a", "MaxResults": 5, "MaxRecords": 5, "IncludeManagedResources": True}
        full |= {"Filters": [{"Name": "a", "Values": ["b"]}], "AutoScalingGroupNames": ["a"]}
        params = {name: value for name, value in full.items() if name in members}
        expected = create_serializer(model.protocol).serialize_to_request(params, operation)["body"]
        assert {re.sub(r"\d+", "1", key) for key in sent} <= expected.keys()
        assert sent["Version"] == expected["Version"]
        if name := sent.get("Filter.1.Name"):
            assert f"<code>{name}</code>" in members["Filters"].documentation


@pytest.mark.parametrize("service", ["ec2", "autoscaling"])
@pytest.mark.parametrize("region", ["eu-west-3", "cn-north-1", "us-gov-west-1"])
def test_the_small_models_lead_to_botocores_own_endpoints(connect, service, region):
    ours = Api(connect(endpoint=None).source, on_refused=print)._client(service, region).meta
    theirs = Session().create_client(service, region).meta
    assert (ours.endpoint_url, ours.service_model.signing_name) == (theirs.endpoint_url, service)
    assert len(ours.service_model.operation_names) <= 3


def test_the_catalogue_has_every_accelerated_type(models):
    types, catalogue = models["ec2"].shape_for("InstanceType").enum, Catalogue("aws")
    # Every other family has only processors, FPGAs or video cards.
    others = re.compile(r"(a|c|cc|cr|d|f|h|hi|hpc|hs|i|im|is|m|r|t|u|vt|x|z)\d|mac|u-")
    accelerated = [name for name in types if not others.match(name)]
    assert accelerated == list(filter(is_accelerated, types)) and len(accelerated) > 100
    assert all(catalogue.gpus(name)["gpu_vendor"] for name in accelerated)
    assert [name for name in accelerated if not all(catalogue.gpus(name).values())] == [
        "p7-verarubin.88xlarge"
    ]


def test_the_regions_are_botocores():
    assert sorted(EC2_REGIONS) == Session().get_available_regions("ec2")
