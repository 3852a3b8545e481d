import pytest

from gpufleet.adapter.discovery import PartlyDiscovered
from gpufleet.support.failures import Denied
from gpufleet_sim.gcp.server import ORGANIZATION
from gpufleet_sim.http import Reply


@pytest.fixture
def discover(google, watch):
    google.parents = {
        "top-project": f"organizations/{ORGANIZATION}",
        "folders/1": f"organizations/{ORGANIZATION}",
        "research": "folders/1",
        "folders/2": "folders/1",
        "deep-sandbox": "folders/2",
        "elsewhere": "organizations/9",
    }
    return lambda **keys: [f"{s.account}/{s.region}" for s in watch(**{"projects": None} | keys).scopes()]


def test_an_organisation_is_walked_through_nested_folders_and_pages(google, discover):
    google.weather.page_size, google.weather.empty_pages = 1, True
    assert discover(organizations=int(ORGANIZATION), folders=["folders/2"]) == [
        "deep-sandbox/us-central1",
        "research/us-central1",
        "top-project/us-central1",
    ]


def test_include_and_exclude_match_ids_and_names(discover):
    assert discover(folders="1", exclude="*-sandbox") == ["research/us-central1"]
    assert discover(folders="1", include="Deep*") == ["deep-sandbox/us-central1"]


def test_without_regions_a_projects_locations_are_discovered(google, discover):
    names = ("us-east5", "global", "us-east5-a", "europe-west12")
    google.replies["ListLocations"] = Reply(
        {"locations": [{"name": f"projects/p/locations/{n}"} for n in names]}
    )
    assert discover(projects="research", regions=None) == ["research/europe-west12", "research/us-east5"]


def test_only_regions_in_use_become_scopes_and_need_no_cluster_director(world, google, discover):
    google.disabled = {project: project for project in ("research", "deep-sandbox")}
    place = {"account": "research", "kind": "unclustered"}
    world.add_cluster("gcp", "gpu", 1, region="us-east5", **place)
    world.add_cluster("gcp", "cpu", 1, region="us-west1", machine_type="n1-standard-4", **place)
    world.add_reservation("gcp", "idle", 1, account="research", region="europe-west4")
    assert discover(folders="1", regions=None) == ["research/europe-west4", "research/us-east5"]
    assert google.weather.calls.total() == 2 * 2 + 2 * 4
    assert discover(projects="deep-sandbox", regions=None) == ["deep-sandbox/us-central1"]
    google.unreachable = {"us-east4-a"}
    assert "deep-sandbox/us-east4" in discover(folders="1", regions=None)


def test_a_region_that_has_been_emptied_stays_a_scope(harness_for, world):
    world.add_cluster("gcp", "gpu", 1, region="us-east5", kind="unclustered")
    harness = harness_for("gcp")
    harness.configure({"regions": None})
    harness.events()
    world.clusters.clear()
    for _ in range(3):
        harness.events(minutes=61)
    assert harness.fleet.nodes() == []


def test_check_names_a_refusal_that_discovery_goes_on_without(harness_for):
    harness = harness_for("gcp")
    harness.configure({"regions": None})
    harness.weather.inject("denied", "ListLocations")
    assert harness.names() == ["sync.baseline"]
    [finding] = [each for each in harness.fleet.check() if each.result == "failed"]
    assert (finding.call, finding.fatal) == ("ListLocations", False)


def test_a_discovered_project_with_compute_engine_off_is_left_out(google, discover):
    google.compute_disabled["research"] = "research"
    assert discover(folders="1") == ["deep-sandbox/us-central1"]


def test_a_named_project_with_compute_engine_off_is_an_error(google, discover):
    google.compute_disabled["research"] = "research"
    with pytest.raises(Denied, match="Enable"):
        discover(projects="research", regions=None)


def test_an_api_disabled_in_the_callers_own_project_fails_discovery(google, discover):
    google.compute_disabled = {"research": "caller", "deep-sandbox": "caller"}
    with pytest.raises(Denied, match="Enable"):
        discover(folders="1")


@pytest.mark.parametrize(("call", "found"), [("ListProjects", 1), ("ListFolders", 2), ("SurveyInstances", 1)])
def test_a_partial_discovery_is_an_error(google, discover, call, found):
    google.weather.inject("denied", call, skip=1, times=1)
    with pytest.raises(PartlyDiscovered, match=rf"{call}: denied.*Grant `\w+\.\w+\.list`") as raised:
        discover(folders="1")
    assert len(raised.value.scopes) == found


def test_a_project_that_refuses_is_reported_and_the_others_are_synced(harness_for, world):
    for project in ("payroll", "training"):
        world.add_cluster("gcp", project, 1, account=project)
    harness = harness_for("gcp")
    harness.configure({"projects": None, "regions": None, "organizations": [ORGANIZATION]})
    closed, answer = {"payroll"}, harness.server.answer
    error = {"message": "Prohibited.", "details": [{"reason": "SECURITY_POLICY_VIOLATED"}]}
    harness.server.answer = lambda request: (
        Reply({"error": error}, 403) if closed & set(request.path.split("/")) else answer(request)
    )

    def errors(minutes=5):
        return {result.scope.split()[0]: " ".join(result.errors) for result in harness.sync_all(minutes)}

    for _ in range(2):
        found = errors()
        assert found.keys() == {"gcp", "gcp/training/us-central1"} and not found["gcp/training/us-central1"]
        assert "cannot search payroll" in found["gcp"] and "service perimeter" in found["gcp"]
    assert {"ListClusters"} <= {each.call for each in harness.fleet.check() if each.result == "ok"}
    closed.clear()
    assert errors() == {"gcp/payroll/us-central1": "", "gcp/training/us-central1": ""}
    closed.add("payroll")
    assert "service perimeter" in errors(minutes=61)["gcp/payroll/us-central1"]
    assert len(harness.fleet.nodes()) == 2
