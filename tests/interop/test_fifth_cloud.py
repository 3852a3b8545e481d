"""Follows docs/adding-a-cloud.md on a copy of the tree."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]


def test_a_fifth_cloud_passes_the_contract_suite_with_no_change_to_the_core(tmp_path):
    for folder in ("functions", "simulator", "tests", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    guide = (ROOT / "docs/adding-a-cloud.md").read_text()
    snippets = {language: dedent(code) for language, code in re.findall(r"```(\w+)\n(.*?) *```", guide, re.S)}
    additions = {
        "functions/gpufleet/clouds/acme/__init__.py": (ROOT / "examples/fifth_cloud/adapter.py").read_text(),
        "functions/gpufleet/adapter/gpus.toml": snippets["toml"],
        "simulator/gpufleet_sim/acme.py": (ROOT / "examples/fifth_cloud/simulator.py").read_text(),
        "simulator/gpufleet_sim/world.py": snippets["python"],
        "docs/clouds/acme.md": "ListClusters, ListMachines",
    }
    for name, text in additions.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(text)
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/clouds/test_contract.py", "-k", "acme"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}/functions:{tmp_path}/simulator"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-5000:]
