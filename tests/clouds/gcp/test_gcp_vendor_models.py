"""The simulator and the adapter against Google's discovery documents, which lack the v1beta nodes API."""

import json
import re
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import count
from string import ascii_lowercase
from urllib.request import Request, urlopen

import pytest

from gpufleet.adapter.catalogue import Catalogue
from gpufleet.clouds.gcp import api as calls
from gpufleet.clouds.gcp import permissions as may
from gpufleet.clouds.gcp.api import _VM_FIELDS
from gpufleet_sim.gcp.mask import parse_mask
from gpufleet_sim.gcp.server import ORGANIZATION
from gpufleet_sim.http import Reply
from gpufleet_sim.world import CANARY

DIRECTOR, COMPUTE, RESOURCES = "hypercomputecluster.v1", "compute.v1", "cloudresourcemanager.v3"
GKE = "container.v1"
PROJECT = "projects/simulated-project"
ZONE = f"/compute/v1/{PROJECT}/zones/us-central1-a"
AGGREGATED = f"/compute/v1/{PROJECT}/aggregated"
TYPES = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int, "any": object}


@cache
def schemas(api):
    return json.loads(
        files("googleapiclient").joinpath(f"discovery_cache/documents/{api}.json").read_bytes()
    )["schemas"]


def resolved(api, schema):
    return schemas(api)[schema["$ref"]] if "$ref" in schema else schema


def check(api, schema, value):
    schema = resolved(api, schema)
    assert isinstance(value, TYPES[schema["type"]]), value
    assert value in schema.get("enum", [value])
    if schema.get("format") in ("int64", "uint64"):
        assert value.isdigit()
    if schema.get("format") == "google-datetime":
        assert datetime.fromisoformat(value).tzinfo
    if schema["type"] == "array":
        for item in value:
            check(api, schema["items"], item)
    if schema["type"] == "object":
        for name, item in value.items():
            check(api, schema.get("additionalProperties") or schema["properties"][name], item)


def get(google, path):
    method = "POST" if "listManagedInstances" in path else "GET"
    request = Request(
        google.endpoint + path, headers={"Authorization": f"Bearer {google.secret()}"}, method=method
    )
    with urlopen(request) as reply:
        return json.load(reply)


def test_the_simulators_replies_fit_googles_schemas(world, google, train):
    for option in ("spot", "reserved", "flex_start"):
        world.add_group(train, option[:4], 1, purchase_option=option)
    world.add_group(train, "login", 1, role="login")
    states = ("provisioning", "maintenance", "failed", "stopped", "terminating")
    for node, state in zip(train.nodes, states, strict=False):
        node.state, node.maintenance_at, node.dynamic, node.labels = state, world.now, True, {"a": "b"}
    google.parents["folders/1"] = organization = f"organizations/{ORGANIZATION}"
    google.machine_types["new"] = {}
    for api, schema, path in [
        (DIRECTOR, "ListClustersResponse", f"/v1/{PROJECT}/locations/us-central1/clusters"),
        (DIRECTOR, "ListOperationsResponse", f"/v1/{PROJECT}/locations/us-central1/operations"),
        (DIRECTOR, "ListLocationsResponse", f"/v1/{PROJECT}/locations"),
        (COMPUTE, "InstanceList", f"{ZONE}/instances"),
        (COMPUTE, "Reservation", f"{ZONE}/reservations/train-rese"),
        (COMPUTE, "MachineType", f"{ZONE}/machineTypes/new"),
        (RESOURCES, "ListProjectsResponse", f"/v3/projects?parent={organization}"),
        (RESOURCES, "ListFoldersResponse", f"/v3/folders?parent={organization}"),
    ]:
        body = get(google, path)
        assert body, path
        check(api, {"$ref": schema}, body)
    [operation] = get(google, f"/v1/{PROJECT}/locations/us-central1/operations")["operations"]
    del operation["metadata"]["@type"]
    check(DIRECTOR, {"$ref": "OperationMetadata"}, operation["metadata"])


@pytest.fixture
def machines(world, google, train):
    for kind in google.machine_kinds:
        cluster = world.add_cluster(
            "gcp", kind.replace("_", ""), 6, kind=kind, autoscaled=True, zone="us-central1-a"
        )
        cluster.labels, cluster.groups[0].traits["upgrading"] = {"a": "b"}, True
        for node, state in zip(
            cluster.nodes, ("provisioning", "maintenance", "failed", "stopped", "terminating"), strict=False
        ):
            node.state = state
    world.add_reservation("gcp", "now", 8, used_by=cluster, ends_at=world.now + timedelta(days=9))
    world.add_reservation("gcp", "later", 8, starts_at=world.now + timedelta(days=1))
    google.unreachable.add("us-east5-a")


def aggregated(operation, schema):
    key, fields = calls._AGGREGATED[operation]
    return (
        COMPUTE,
        schema,
        f"{AGGREGATED}/{key}",
        f"unreachables,items/*/warning/code,items/*/{key}({fields})",
    )


@pytest.mark.parametrize(
    ("api", "schema", "path", "fields"),
    [
        (COMPUTE, "InstanceList", f"{ZONE}/instances", _VM_FIELDS),
        aggregated(may.SURVEY_INSTANCES, "InstanceAggregatedList"),
        aggregated(may.LIST_INSTANCE_GROUPS, "InstanceGroupManagerAggregatedList"),
        aggregated(may.LIST_RESERVATIONS, "ReservationAggregatedList"),
        aggregated(may.LIST_FUTURE_RESERVATIONS, "FutureReservationsAggregatedListResponse"),
        (
            COMPUTE,
            "InstanceGroupManagersListManagedInstancesResponse",
            f"{ZONE}/instanceGroupManagers/instancegroup/listManagedInstances",
            calls._MEMBER_FIELDS,
        ),
        (GKE, "ListClustersResponse", f"/v1/{PROJECT}/locations/-/clusters", calls._GKE_FIELDS),
    ],
    ids=lambda value: value.rpartition("/")[2][:24],
)
def test_a_listing_fits_its_schema_and_its_mask_keeps_secrets_at_google(
    google, machines, api, schema, path, fields
):
    def walk(schema, mask):
        for name, inner in mask.items():
            parent = resolved(api, schema)
            field = parent["additionalProperties"] if name == "*" else parent["properties"][name]
            walk(field.get("items", field), inner)

    walk({"$ref": schema}, parse_mask(fields))
    whole, cut = get(google, path), get(google, f"{path}?fields={fields}")
    check(api, {"$ref": schema}, whole)
    assert (CANARY in str(whole)) == ("Reservation" not in schema)
    assert "'name'" in str(cut) and CANARY not in str(cut)


def test_the_catalogue_knows_every_gpu_in_googles_models():
    names = set(
        schemas("aiplatform.v1")["GoogleCloudAiplatformV1MachineSpec"]["properties"]["acceleratorType"][
            "enum"
        ]
    )
    names |= {
        re.sub(r"NVIDIA_([KPTV]\d|A100$)", r"NVIDIA_TESLA_\1", metric.removesuffix("_GPUS")).replace(
            "H100", "H100_80GB"
        )
        for metric in schemas(COMPUTE)["Quota"]["properties"]["metric"]["enum"]
        if re.fullmatch(r"NVIDIA_\w+_GPUS", metric)
    }
    devices = [name.lower().replace("_", "-") for name in names if name.startswith("NVIDIA")]
    gpus = Catalogue("gcp").gpus
    assert len(devices) > 15
    assert [device for device in devices if not all(gpus("n1-standard-8", 1, device).values())] == []
    assert [gpus(f"g4-standard-{cpus}", 1)["gpu_count"] for cpus in (6, 12, 24, 48)] == [
        1 / 8,
        1 / 4,
        1 / 2,
        1,
    ]


def test_the_filter_leaves_out_no_type_that_may_have_a_gpu():
    gpus, is_left_out = Catalogue("gcp").gpus, re.compile(calls._CPU_TYPES.strip('"')).fullmatch
    families = [
        f"{letter}{number}{tail}"
        for letter in ascii_lowercase
        for number in range(1, 10)
        for tail in ("", "d", "x")
    ]
    for machine_type in (f"{family}-standard-8" for family in (*families, "ct6e", "tpu7x", "custom")):
        is_cpu = gpus(machine_type)["gpu_count"] == 0
        assert bool(is_left_out(f"zones/us-central1-a/machineTypes/{machine_type}")) == is_cpu, machine_type


def filled(schema, serials, path=""):
    """A value with every field set, each leaf to a value of its own where its type allows."""
    schema, serial = resolved(DIRECTOR, schema), next(serials)
    if schema["type"] == "array":
        return [filled(schema["items"], serials, path)]
    if "additionalProperties" in schema:
        return {f"key_{serial}Id": filled(schema["additionalProperties"], serials, path)}
    if schema["type"] == "object":
        return {name: filled(field, serials, name) for name, field in schema["properties"].items()}
    by_format = {"int64": str(serial), "google-datetime": f"{serial}-01-01T00:00:00Z"}
    return schema["type"] == "boolean" or by_format.get(schema.get("format"), f"{path}{serial}x")


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [(path, value)]
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in pairs for leaf in leaves(item, (*path, key))]


@pytest.fixture
def full_cluster():
    return filled({"$ref": "Cluster"}, count(3000))


def test_every_field_of_a_cluster_is_kept_and_scripts_only_as_digests(google, watcher, full_cluster):
    def records():
        google.replies["ListClusters"] = Reply({"clusters": [full_cluster]})
        read = watcher.read()
        return "".join(record.model_dump_json() for record in (read.cluster, *read.groups))

    text = records()
    assert len(leaves(full_cluster)) > 70
    for (*parents, name), value in leaves(full_cluster):
        holder = full_cluster
        for key in parents:
            holder = holder[key]
        if value is True:
            holder[name] = False
            assert records() != text, name
            holder[name] = True
        elif "Script" in value:
            assert value not in text
            assert sha256(value.encode()).hexdigest() in text
        else:
            assert re.search(rf'[":]{value}[",}}]', text), (*parents, name)
    assert set(re.findall(r"key_\d+Id", json.dumps(full_cluster))) == set(re.findall(r"key_\d+Id", text))


def test_the_filled_cluster_has_every_documented_field(api_pages, full_cluster):
    on_page = set(re.findall(r'^ +"(\w+)":', (api_pages / "gcp-cluster-director.txt").read_text(), re.M))
    assert len(on_page) > 60
    assert on_page <= {key for path, _ in leaves(full_cluster) for key in path}


def test_the_order_of_a_clusters_lists_changes_no_record(world, google, watcher, train):
    def reversed_all(value):
        if isinstance(value, dict):
            return {key: reversed_all(item) for key, item in reversed(value.items())}
        return [reversed_all(item) for item in reversed(value)] if isinstance(value, list) else value

    def records():
        read = watcher.read()
        return sorted(record.model_dump_json() for record in (read.cluster, *read.groups, *read.nodes))

    world.add_group(train, "second", 1)
    mounts = [{"id": name, "localMount": f"/{name}"} for name in "ab"]
    world.add_group(train, "login", 2, role="login")
    slurm = {"prologBashScripts": ["a", "b"], "loginNodes": {"storageConfigs": mounts}}
    train.traits["json"] = {"labels": {"a": "1", "b": "2"}, "orchestrator": {"slurm": slurm}}
    before = records()
    listing = get(google, f"/v1/{PROJECT}/locations/us-central1/clusters")
    google.replies["ListClusters"] = Reply(reversed_all(listing))
    assert records() == before
