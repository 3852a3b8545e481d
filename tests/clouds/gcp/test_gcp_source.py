import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from gpufleet.clouds.gcp import CLOUD
from gpufleet.model.scope import Scope
from gpufleet_sim.gcp.tokens import PROVIDER, SERVICE_ACCOUNT


def source(**keys):
    return CLOUD.source_model.model_validate({"cloud": "gcp", "projects": ["my-project"]} | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"regions": "us-central1-a"}, "is a zone, not a region; did you mean 'us-central1'"),
        ({"regions": "us-east-1"}, "did you mean 'us-east1'"),
        ({"regions": "iowa"}, "one reads us-central1"),
        ({"projects": "My Project"}, "not a project id"),
        ({"projects": "a/../b"}, "not a project id"),
        ({"projects": []}, "nothing to read"),
        ({"folders": "research"}, "not a numeric id"),
        ({"exclude": "x"}, "filter what"),
        ({"workload_identity_provider": "gpufleet"}, "must read projects/NUMBER"),
        ({"workload_identity_provider": PROVIDER, "credentials": "env:X"}, "not both"),
        ({"service_account": SERVICE_ACCOUNT}, "needs `workload_identity_provider`"),
    ],
)
def test_a_near_miss_is_explained(keys, message):
    with pytest.raises(ValidationError, match=message):
        source(**keys)


def test_values_are_taken_as_people_copy_them_and_survive_a_round_trip():
    written = source(
        projects=["projects/My-Project", "example.com:legacy"],
        regions=["US-Central1", "europe-west42", "antarctica-south1", "us-midwest1"],
        folders=[123, "folders/456"],
        workload_identity_provider=f"//iam.googleapis.com/{PROVIDER}",
    )
    assert (written.projects[0], written.regions[0]) == ("my-project", "us-central1")
    assert (written.folders, written.workload_identity_provider) == (("123", "456"), PROVIDER)
    assert CLOUD.source_model.model_validate_json(written.model_dump_json(exclude_defaults=True)) == written


def test_a_source_covers_only_what_its_config_allows():
    named = source(regions="us-east5")
    assert not named.discovers
    assert named.may_cover(Scope("gcp", "my-project", "us-east5"))
    assert not named.may_cover(Scope("gcp", "my-project", "us-east1"))
    assert not named.may_cover(Scope("gcp", "other", "us-east5"))
    assert source(folders="1").may_cover(Scope("gcp", "other", "us-east1"))


def test_lambda_needs_a_secret_or_federation():
    assert "workload_identity_provider" in source().deploy_problems()[0]
    assert source(credentials="env:KEY").deploy_problems()
    assert source(credentials="secret:gpufleet/gcp").deploy_problems() == []
    assert source(workload_identity_provider=PROVIDER).deploy_problems() == []


@pytest.mark.parametrize(
    "keys",
    [
        {"regions": "us-east5"},
        {},
        {"folders": "1"},
        {"organizations": "2"},
        {"regions": "us-east5", "kinds": "gke"},
    ],
)
def test_the_policy_grants_exactly_the_calls_of_the_source(keys):
    script = CLOUD.policy([source(**keys)])
    assert [call for call in CLOUD.operations if call.grant in script] == list(
        CLOUD.operations_of(source(**keys))
    )


def test_the_policy_is_a_script_that_binds_the_federated_role_and_the_service_account():
    script = CLOUD.policy([source(workload_identity_provider=PROVIDER, service_account=SERVICE_ACCOUNT)])
    run = subprocess.run(
        ["/bin/sh", "-c", f'gcloud() {{ echo "$@"; }}\n{script}'],
        env={"AWS_ACCOUNT_ID": "111122223333", "AWS_ROLE_NAME": "sync"},
        capture_output=True,
        text=True,
        check=True,
    )
    trust, *_, grant = run.stdout.splitlines()
    assert "Pools/gpufleet/attribute.aws_role/arn:aws:sts::111122223333:assumed-role/sync " in trust
    assert f"my-project --member=serviceAccount:{SERVICE_ACCOUNT} --role=projects/my-project/roles/" in grant


def test_a_nodes_console_page_is_its_vms(watcher, train):
    read = watcher.read()
    assert CLOUD.console_url(watcher.scopes()[0], read.cluster, read.nodes[0]).endswith(
        "/zones/us-central1-a/instances/train-workers-0?project=simulated-project"
    )


def test_a_cluster_has_its_own_console_page(watcher, train):
    assert CLOUD.console_url(watcher.scopes()[0], watcher.read().cluster, None).endswith(
        "/cluster-director/clusters/details/us-central1/train/overview?project=simulated-project"
    )


def test_loading_the_declarations_imports_no_client_library():
    code = "import sys, gpufleet.clouds.gcp; print({'requests', 'google.auth', 'boto3'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_docs_list_every_call_with_its_grant():
    lines = (Path(__file__).parents[3] / "docs/clouds/gcp.md").read_text().splitlines()
    for call in CLOUD.operations:
        assert any(f"`{call.name}`" in line and f"`{call.grant}`" in line for line in lines), call.name
