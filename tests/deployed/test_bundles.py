"""The arm64 bundles that `cdk deploy` would upload."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from gpufleet_sim.config_file import write_config
from tests.deployed.tools import CACHE, call_bundles, digests, run
from tests.infra.synth import BASE, EVERYTHING, ROOT

FUNCTIONS = {
    "AwsSync": "botocore/data/sagemaker",
    "GcpSync": "google/auth",
    "KubernetesSync": "botocore/data/eks",
    "OciSync": "oci",
    "YandexSync": "grpc",
    "Notify": "botocore/data/sns",
    "Compactor": "duckdb",
}
"""Each function, and a folder that no other needs."""
AARCH64 = (183).to_bytes(2, "little")


def config_in(folder, **changes):
    settings = BASE | EVERYTHING | changes
    return write_config(folder, settings.pop("source"), **settings)


@pytest.fixture(scope="module")
def stack(cdk, tmp_path_factory):
    return cdk.synth(config_in(tmp_path_factory.mktemp("arm64")))


def test_every_function_is_checked_here(stack):
    assert {stack.id("AWS::Lambda::Function", name) for name in FUNCTIONS} == set(
        stack.all("AWS::Lambda::Function")
    )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bundle_is_under_120_mb_and_holds_no_other_functions_library(stack, function):
    bundle = stack.bundle(function)
    assert sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file()) < 120e6
    assert [name for name, folder in FUNCTIONS.items() if (bundle / folder).exists()] == [function]
    assert not list(bundle.glob("gpufleet/clouds/*/bundle.*"))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bundle_has_arm64_binaries_and_bytecode_that_survives_zipping(stack, function):
    bundle = stack.bundle(function)
    assert {path.read_bytes()[18:20] for path in bundle.rglob("*.so")} == {AARCH64}
    tag = (
        stack.one("AWS::Lambda::Function", function)["Runtime"].replace("python", "cpython-").replace(".", "")
    )
    compiled = (path.parent / "__pycache__" / f"{path.stem}.{tag}.pyc" for path in bundle.rglob("*.py"))
    assert {path.read_bytes()[4] for path in compiled} == {0b01}  # hash-based and unchecked


def test_a_change_to_one_clouds_source_changes_one_file_of_one_function(cdk, stack, tmp_path):
    aws, *others = EVERYTHING["source"]
    changed = cdk.synth(config_in(tmp_path, source=[aws | {"regions": "us-west-2"}, *others]))
    assert [name for name in FUNCTIONS if changed.bundle(name).name != stack.bundle(name).name] == ["AwsSync"]
    before, after = (digests(each.bundle("AwsSync")) for each in (stack, changed))
    assert {name for name, _ in before.items() ^ after.items()} == {"gpufleet.json"}


def test_an_installed_wheel_builds_the_same_bytes_from_scratch(stack, tmp_path, installer_environment):
    uv_cache = run(find_uv_bin(), "cache", "dir", env=installer_environment | CACHE).strip()
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    elsewhere = {
        "PYTHONPATH": str(tmp_path / "site"),
        "XDG_CACHE_HOME": str(tmp_path),
        "UV_CACHE_DIR": uv_cache,
    }

    builder = call_bundles(
        f"write_code('oci', 'arm64', {tmp_path / 'bundle'!r})", installer_environment | elsewhere
    )

    assert Path(builder).is_relative_to(tmp_path)
    first, second = digests(stack.bundle("OciSync")), digests(tmp_path / "bundle")
    assert {name for name, _ in first.items() ^ second.items()} == {"gpufleet.json"}


def test_a_laptops_config_fails_cdk_synth_with_its_lines_and_no_traceback(cdk, tmp_path):
    config = write_config(tmp_path, [BASE["source"][0] | {"profile": "dev"}])
    command = [cdk.program, "synth", "--output", tmp_path / "cdk.out"]
    environment = cdk.environment | {"GPUFLEET_CONFIG": str(config)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(line in done.stderr for line in ('store = "s3://', 'bus = "gpufleet"', 'profile = "dev"'))


def test_a_missing_runtime_python_is_named(tmp_path):
    nowhere = {"PATH": str(tmp_path), "HOME": str(tmp_path), "UV_PYTHON_PREFERENCE": "only-managed"}
    done = subprocess.run(
        [sys.executable, "-m", "gpufleet_infra.runtime"], env=nowhere, capture_output=True, text=True
    )
    assert done.returncode == 1 and "uv python install 3.13" in done.stderr
