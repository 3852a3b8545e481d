"""The manual's examples run, and its links lead somewhere."""

import re
import tomllib
from pathlib import Path

import pytest

from gpufleet.config import Config, parse_config
from gpufleet_schemas import Cluster, Group, Node

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_configuration_page_has_every_key_and_valid_examples(tmp_path):
    page = ROOT / "docs/configuration.md"
    configs = [parse_config(tomllib.loads(text), tmp_path) for text in blocks(page, "toml")]
    assert len(configs[0].sources) == 4
    keys = {field.alias or name for name, field in Config.model_fields.items()}
    assert [key for key in keys if not re.search(rf"[`\[]{key}[`\].]", page.read_text())] == []


def test_the_records_page_has_every_field():
    text = (ROOT / "docs/records.md").read_text()
    assert [f for model in (Cluster, Group, Node) for f in model.model_fields if f"`{f}`" not in text] == []


def test_the_python_example_runs(harness_for, world, monkeypatch, capsys):
    world.fail(world.add_cluster("aws", "train", 2).nodes[0], "Xid 79")
    monkeypatch.chdir(harness_for("aws").folder)
    [example] = blocks(ROOT / "docs/commands.md", "python")
    exec(example, {})
    printed = capsys.readouterr().out
    assert "Xid 79 False" in printed and "[{'n': 2}]" in printed
