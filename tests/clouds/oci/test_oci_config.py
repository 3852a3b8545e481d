"""The source table, its filters and its policy."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from oci.regions import REGIONS
from pydantic import ValidationError

from gpufleet.clouds.oci import CLOUD
from gpufleet.model.scope import Scope
from gpufleet_sim.oci.clusters import TENANCY, id_of
from tests.clouds.oci.watching import COMPARTMENT, source_of


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"compartments": []}, "at least 1"),
        ({"compartments": ["training"]}, "starts with ocid1.compartment."),
        ({"compartments": ["ocid1.compartment.oc1..a/../b"]}, "not the OCID"),
        ({"compartments": ["ocid1.user.oc1..aaaa"]}, "not the OCID"),
        ({"regions": ["us-ashburn"]}, "did you mean 'us-ashburn-1'"),
        ({"regions": ["iad"]}, "did you mean 'us-ashburn-1'"),
        ({"regions": ["us-east-1"]}, "not an OCI region"),
        ({"regions": ["example.com/#"]}, "not an OCI region"),
        ({"regions": ["Uocm:PHX-AD-1"]}, "availability domain, not a region; did you mean 'us-phoenix-1'"),
        ({"regions": ["Uocm:EU-FRANKFURT-1-AD-2"]}, "did you mean 'eu-frankfurt-1'"),
        ({"availability_domain": "AD-1"}, "one reads Uocm:PHX-AD-1"),
        ({"cluster_id": "rack-1"}, "not the OCID"),
        ({"displayname": "x"}, "did you mean 'display_name'"),
        ({"exclude": "sandbox*"}, "subcompartments = true"),
        ({"filters": [{"name": "displayName", "values": ["x"]}]}, "did you mean 'display_name'"),
        ({"filters": [{"name": "freeform_tag.team", "values": ["x"]}]}, "did you mean 'freeform_tags.team'"),
        ({"filters": [{"name": "freeform_tags", "values": ["x"]}]}, "no filter is named"),
        ({"filters": [{"name": "id", "values": []}]}, "at least 1"),
        ({"filters": [{"name": "id", "values": ["("], "regex": True}]}, "not a regular expression"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(ValidationError) as raised:
        source_of(**keys)
    assert message in str(raised.value)


def test_every_region_of_the_sdk_and_a_newer_one_are_accepted_in_any_case():
    regions = (*REGIONS, "us-abilene-1", "us-phoenix-2", "ap-kulim-1", "eu-turku-1")
    assert source_of(regions=[region.upper() for region in regions]).regions == regions


def test_a_source_survives_its_own_dump():
    source = source_of(display_name="a", filters=[{"name": "id", "values": "x", "regex": True}], profile="P")
    assert type(source).model_validate_json(source.model_dump_json(exclude_defaults=True)) == source


def test_a_source_rules_out_only_the_scopes_that_it_cannot_have():
    other = Scope("oci", "ocid1.compartment.oc1..other", "us-ashburn-1")
    assert not source_of().may_cover(other)
    assert source_of(subcompartments=True).may_cover(other)
    assert not source_of(subcompartments=True, regions="us-phoenix-1").may_cover(other)


def test_lambda_needs_a_secret():
    assert source_of().deploy_problems() and source_of(credentials="env:KEY").deploy_problems()
    assert not source_of(credentials="secret:gpufleet/oci").deploy_problems()


def test_the_policy_is_read_only_and_asks_for_discovery_only_when_it_is_used():
    listed = CLOUD.policy([source_of(regions="us-ashburn-1")]).splitlines()
    assert f"Allow group gpufleet to read instances in compartment id {COMPARTMENT}" in listed
    assert "Allow group gpufleet to read compute-bare-metal-hosts in tenancy" in listed
    assert {line.split()[4] for line in listed} == {"read", "inspect"}
    whole = CLOUD.policy([source_of(compartments=TENANCY, subcompartments=True)]).splitlines()
    assert all(line.endswith(" in tenancy") for line in whole)
    assert {line.split()[5] for line in whole} - {line.split()[5] for line in listed} == {
        "compartments",
        "tenancies",
    }


def test_the_policy_of_a_vm_names_a_dynamic_group():
    keyed, vm = (CLOUD.policy([source_of(credentials=each)]) for each in ("env:KEY", "vm"))
    assert vm == keyed.replace("Allow group ", "Allow dynamic-group ") != keyed


def test_the_policy_grants_only_what_the_kinds_need():
    def granted(**keys):
        return {
            line.split()[5] for line in CLOUD.policy([source_of(regions="us-ashburn-1", **keys)]).splitlines()
        }

    assert granted(kinds=["reservation"]) == {"compute-capacity-reservations"}
    assert granted() - granted(display_name="rack") == {"compute-capacity-reservations", "clusters"}


def test_the_declarations_load_no_sdk():
    code = "import sys, gpufleet.clouds.oci; sys.exit(bool({'oci', 'urllib3'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_filters_choose_clusters_for_each_source_over_one_listing(world, watcher):
    outer = world.add_cluster("oci", "outer", kind="compute_cluster")
    train = world.add_cluster("oci", "train-1", 2, parent=outer, labels={"team": "ml"})
    train.traits["cluster"] = {"definedTags": {"Ops": {"Cost": "42"}}}
    world.add_cluster("oci", "pretrain", cluster={"availabilityDomain": "Simu:US-ASHBURN-AD-2"})
    world.add_cluster("oci", "network", 2, kind="cluster_network", labels={"team": "hpc"})
    reader = watcher.reader()
    listing = reader.list_clusters()

    def chosen(*filters, **keys):
        tables = [dict(zip(("name", "values", "regex"), filter, strict=False)) for filter in filters]
        return {
            listed.name for listed in listing if reader.selects(listed, source_of(filters=tables, **keys))
        }

    assert chosen() == {"outer", "train-1", "pretrain", "network"}
    assert chosen(availability_domain="Simu:US-ASHBURN-AD-1") == {"outer", "train-1", "network"}
    assert chosen(compute_cluster_id=id_of(outer)) == {"outer", "train-1"}
    assert chosen(cluster_id=id_of(train)) == {"train-1"}
    assert chosen(display_name="train") == chosen(display_name="TRAIN-1") == set()
    assert chosen(("display_name", "train", True)) == {"train-1", "pretrain"}
    assert chosen(("freeform_tags.team", ["ml", "hpc"])) == {"train-1", "network"}
    assert chosen(("size", "2"), ("state", "ACTIVE")) == {"train-1"}
    assert chosen(("defined_tags.Ops.Cost", "42")) == {"train-1"}
    assert chosen(("instance_configuration_id", f"sim{train.serial}$", True)) == {"train-1"}
    assert chosen(("kind", "cluster_network")) == {"network"}


def test_the_sources_in_the_docs_are_valid():
    page = (Path(__file__).parents[3] / "docs/clouds/oci.md").read_text()
    tables = tomllib.loads(page.split("```toml")[1].split("```")[0])["source"]
    assert [source_of(**table).discovers for table in tables] == [False, True]
