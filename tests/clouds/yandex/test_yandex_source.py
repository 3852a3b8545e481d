import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from pydantic import ValidationError

from gpufleet.clouds.yandex import CLOUD
from gpufleet.model.scope import Scope

DOCS = (Path(__file__).parents[3] / "docs/clouds/yandex.md").read_text(encoding="utf-8")


def source(**keys):
    return CLOUD.source_model.model_validate({"cloud": "yandex", "folders": ["b1gone"]} | keys)


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"folders": []}, "nothing to read"),
        ({"folders": ["default"]}, "not a name"),
        ({"clouds": ["b1g/../x"]}, "must be an ID"),
        ({"service_account": "aje1; reboot"}, "must be an ID"),
        ({"folder": "b1gone"}, "did you mean 'folders'"),
        ({"installation": "kz1-a"}, "did you mean 'kz'"),
        ({"installation": "ru-central1"}, "did you mean 'ru'"),
        ({"exclude": "test-*"}, "filter discovery"),
        ({"endpoint": "https://proxy.invalid/yandex"}, "no path"),
        ({"service_account": "aje1", "credentials": "env:KEY"}, "not both"),
        ({"service_account": "aje1", "installation": "kz"}, "needs `token_url`"),
        ({"service_account": "aje1", "token_url": "http://auth.invalid/token"}, "loopback only"),
        ({"token_url": "https://auth.invalid/token"}, "set `service_account`"),
    ],
)
def test_a_bad_source_names_the_cause(keys, says):
    with pytest.raises(ValidationError, match=says):
        source(**keys)


def test_a_source_survives_its_own_dump():
    first = source(folders=[" B1GONE", "b1gone"], installation="KZ", organization="bpf1", exclude="x*")
    assert first.folders == ("b1gone",)
    assert CLOUD.source_model.model_validate_json(first.model_dump_json(exclude_defaults=True)) == first


def test_a_source_covers_its_folders_or_whatever_it_may_discover():
    assert source().may_cover(Scope("yandex", "b1gone"))
    assert not source().may_cover(Scope("yandex", "b1gtwo"))
    assert source(discover=True).may_cover(Scope("yandex", "b1gtwo"))
    assert not source(discover=True).may_cover(Scope("gcp", "b1gtwo"))


def test_each_installation_has_its_own_hosts():
    assert source().public_url("compute") == "https://compute.api.cloud.yandex.net"
    assert source(installation="kz").public_url("iam") == "https://iam.api.yandexcloud.kz"


def test_an_endpoint_takes_the_token_exchange_too():
    keyless = source(service_account="aje1", endpoint="http://127.0.0.1:8000")
    assert keyless.exchange_url == "http://127.0.0.1:8000/oauth/token"


def test_lambda_needs_a_secret_or_keyless_access():
    assert "service_account" in source().deploy_problems()[0]
    assert "secret:" in source(credentials="env:KEY").deploy_problems()[0]
    assert source(credentials="secret:key").deploy_problems() == []
    assert source(service_account="aje1").deploy_problems() == []


def test_detection_follows_the_environment(monkeypatch, home):
    assert CLOUD.detect() is None
    monkeypatch.setenv("YC_IAM_TOKEN", "t1.a.b")
    assert CLOUD.detect() == {"cloud": "yandex", "discover": True}
    monkeypatch.setenv("YC_FOLDER_ID", "b1gone")
    assert CLOUD.detect() == {"cloud": "yandex", "folders": ["b1gone"]}


def test_a_source_declares_only_the_calls_it_makes():
    def extra(**keys):
        always = {each.name for each in CLOUD.operations if each.grant in ("compute.auditor", "k8s.viewer")}
        return {each.name for each in CLOUD.operations_of(source(**keys))} ^ always

    assert extra(clouds="b1g2") == {"IamTokenService.Create", "FolderService.List"}
    assert extra(service_account="aje1") == {"GetWebIdentityToken", "TokenExchange"}
    assert "CloudService.List" in extra(discover=True)


def test_the_role_may_get_a_token_for_one_audience_and_nothing_else():
    (statement,) = CLOUD.role_statements(source(service_account="aje1"))
    assert statement["Action"] == ["sts:GetWebIdentityToken"]
    assert statement["Condition"]["ForAllValues:StringEquals"] == {"sts:IdentityTokenAudience": ["aje1"]}
    assert CLOUD.role_statements(source()) == []


def test_the_policy_is_a_script_that_grants_only_roles_that_read():
    script = CLOUD.policy([source(), source(), source(folders=[], clouds="b1g2", service_account="aje1")])
    variables = "SERVICE_ACCOUNT_ID=aje9 AWS_ISSUER=https://issuer.invalid AWS_ROLE_ARN=arn:role"
    stand_ins = f'{variables}; yc() {{ echo "$*" >&2; }}; jq() {{ cat; echo fed1; }}\n'
    ran = subprocess.run(["sh", "-ec", stand_ins + script], capture_output=True, text=True, check=True)
    *grants, federation, credential = ran.stderr.splitlines()
    binding = "resource-manager {} add-access-binding {} --role {} --subject serviceAccount:{}"
    assert grants == [
        binding.format("folder", "b1gone", "compute.auditor", "aje9"),
        binding.format("folder", "b1gone", "k8s.viewer", "aje9"),
        binding.format("cloud", "b1g2", "compute.auditor", "aje1"),
        binding.format("cloud", "b1g2", "k8s.viewer", "aje1"),
        binding.format("cloud", "b1g2", "resource-manager.auditor", "aje1"),
    ]
    assert "--audiences aje1" in federation
    assert credential.endswith("arn:role --federation-id fed1 --service-account-id aje1")


def test_the_docs_have_valid_examples_and_name_every_key_and_call():
    examples = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)
    sources = [CLOUD.source_model(**table) for text in examples for table in tomllib.loads(text)["source"]]
    assert len(sources) == 3
    names = {*CLOUD.source_model.model_fields, *(each.name for each in CLOUD.operations)} - {"cloud"}
    assert {name for name in names if f"`{name}`" not in DOCS} == set()
