"""Follows docs/deploy.md from a wheel, in a folder that holds nothing but the config."""

import os
import re
import subprocess
import sys

from uv import find_uv_bin

from gpufleet_sim.config_file import write_config
from tests.deployed.tools import CACHE, run
from tests.infra.synth import BASE, ROOT, Synthesized


def test_an_installed_gpufleet_synthesizes_its_stack_with_no_checkout(cdk, tmp_path, installer_environment):
    def uv(*arguments):
        run(find_uv_bin(), "--quiet", *arguments, env=installer_environment, cwd=tmp_path)

    uv("build", ROOT, "--out-dir", "dist")
    [wheel] = tmp_path.glob("dist/*.whl")
    uv("venv", "--python", sys.executable, "env")
    uv("pip", "install", "--python", "env", wheel)
    bare = subprocess.run(
        [tmp_path / "env/bin/python", "-m", "gpufleet_infra"], capture_output=True, text=True
    )
    assert bare.returncode == 1 and "[deploy]" in bare.stderr and "Traceback" not in bare.stderr
    uv("pip", "install", "--python", "env", f"{wheel}[deploy]")

    folder = tmp_path / "fleet"
    folder.mkdir()
    write_config(folder, BASE["source"], store=BASE["store"], bus=BASE["bus"])
    [cdk_json] = re.findall(r"echo '(.*)' > cdk.json", (ROOT / "docs/deploy.md").read_text())
    (folder / "cdk.json").write_text(cdk_json)
    activated = {"PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}
    # The bundles' packages are installed for real, which needs the machine's own proxy settings.
    installer = {name: value for name, value in installer_environment.items() if not name.startswith("AWS_")}
    environment = os.environ | installer | CACHE | activated | {"CDK_HOME": str(tmp_path / "home")}
    run(cdk.program, "synth", "--quiet", env=environment, cwd=folder)

    stack = Synthesized(folder / "cdk.out")
    assert stack.config("AwsSync")["store"] == BASE["store"]
    for function, library in (("AwsSync", "botocore/data/sagemaker"), ("Compactor", "duckdb")):
        assert (stack.bundle(function) / library).is_dir()
        assert (stack.bundle(function) / "gpufleet/handlers/sync.py").is_file()
    assert not stack.all("AWS::CDK::Metadata")
