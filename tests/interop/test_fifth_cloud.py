"""Follows docs/adding-a-cloud.md on a copy of the tree."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_fifth_cloud_is_found_and_passes_the_contract_suite_with_no_file_edited(tmp_path):
    for folder in ("functions", "infra", "make", "simulator", "tests", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("pyproject.toml", "Makefile"):
        shutil.copy(ROOT / file, tmp_path)
    shutil.copytree(ROOT / "examples/fifth_cloud/acme", tmp_path / "functions/gpufleet/clouds/acme")
    shutil.copy(ROOT / "examples/fifth_cloud/simulator.py", tmp_path / "simulator/gpufleet_sim/acme.py")
    (tmp_path / "docs/clouds/acme.md").write_text("ListClusters, ListMachines")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(("functions", "infra", "simulator"))}
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout[-5000:] + ran.stderr
        return ran.stdout

    run(sys.executable, "-m", "pytest", "-q", "tests/clouds/test_contract.py", "-k", "acme")
    assert "clouds/acme/bundle" in run("make", "--dry-run", "--old-file=.venv/installed", "deploy-pins")
    recipe = "from gpufleet_infra.recipes import RECIPES; print(RECIPES['acme'].pins)"
    assert run(sys.executable, "-c", recipe).endswith("clouds/acme/bundle.txt\n")
