"""The exports, read by the real tools."""

import json
import sys

import pytest

from tests.interop.programs import PROMTOOL, TOOLS, run

TEMPLATE = "{{ 6 * 7 }}"


@pytest.fixture
def export(harness_for, world, tmp_path):
    world.add_cluster("aws", "train", 3, labels={"owner": TEMPLATE}).nodes[0].state = "terminating"
    world.add_cluster("oci", 'rack "a" [1:9]', 2).nodes[0].labels["cost.center/é"] = "a\nb"
    world.clusters[1].labels["team"] = "поиск"
    world.add_cluster("gcp", "tune", 1, labels={"team": "speech"})
    harness = harness_for("aws", "oci", "gcp")
    harness.events()

    def export(kind):
        run(
            sys.executable,
            "-m",
            "gpufleet",
            "export",
            kind,
            "-c",
            harness.path,
            "--file",
            tmp_path / "out.json",
        )
        return tmp_path / "out.json"

    return export


def test_prometheus_discovers_every_running_node(export, world, tmp_path):
    job = {"job_name": "gpus", "file_sd_configs": [{"files": [str(export("prometheus"))]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"scrape_configs": [job]}))
    run(PROMTOOL, "check", "config", config)
    targets = json.loads(run(PROMTOOL, "check", "service-discovery", "--timeout=8s", config, "gpus"))
    running = {f"{node.private_ip}:9400" for node in world.nodes() if node.state == "ready"}
    assert {target["labels"]["instance"] for target in targets} == running
    assert {target["labels"]["cluster"] for target in targets} == {cluster.name for cluster in world.clusters}


def test_ansible_groups_the_hosts_and_runs_no_template_from_a_label(export, world):
    inventory = export("ansible")
    listed = json.loads(run(TOOLS / "ansible/bin/ansible-inventory", "-i", inventory, "--list"))
    sizes = {name: len(group["hosts"]) for name, group in listed.items() if "hosts" in group}
    expected = {
        "cloud_aws": 2,
        "cluster_train": 2,
        "group_tune_workers": 1,
        "gpu_model_GB200": 2,
        "owner_speech": 1,
        "owner_поиск": 2,
    }
    assert expected.items() <= sizes.items() and len(listed["_meta"]["hostvars"]) == 5
    # `debug` runs on the controller, and the local connection keeps it there.
    debug = ["cloud_aws", "-c", "local", "-m", "debug", "-a", "msg={{ gpufleet_owner }}"]
    assert run(TOOLS / "ansible/bin/ansible", "-i", inventory, *debug).count(TEMPLATE) == 2
