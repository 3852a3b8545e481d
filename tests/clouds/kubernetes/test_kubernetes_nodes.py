"""What one Node is read as: its GPUs, its machine and its state."""

import json
from datetime import timedelta

import pytest

from gpufleet_sim.kubernetes.render import node_json
from tests.clouds.kubernetes.samples import CAPTURED, GPU, H100, TYPE, gfd, gpus_of, node, showing


@pytest.fixture
def read(harness_for, world):
    """Syncs a Node for each patch, an hour after they joined. Returns the records by the patches' keys."""

    def read(patches, source=None, **settings):
        cluster = world.add_cluster("kubernetes", "train", len(patches))
        for each, patch in zip(cluster.nodes, patches.values(), strict=True):
            each.traits["node"] = patch
        harness = harness_for("kubernetes", **settings)
        harness.configure(source)
        harness.events(minutes=60)
        records = {record.private_ip: record for record in harness.fleet.nodes()}
        return {key: records.get(each.private_ip) for key, each in zip(patches, cluster.nodes, strict=True)}

    return read


GKE, MIG = "cloud.google.com/gke-", "nvidia.com/mig-1g.10gb"
GPUS = {
    "time-sliced": (node(gfd(f"{H100}-SHARED", 8, replicas=4), 32), "H100", 8, "ready"),
    "time-sliced, one dead": (node(gfd(f"{H100}-SHARED", 8, replicas=4), 32, 28), "H100", 8, "failed"),
    "time-sliced, one not found": (node(gfd(H100, 8, replicas=4), 28), "H100", 8, "failed"),
    "about to be time-sliced": (node(gfd(H100, 8, replicas=4), 8), "H100", 8, "ready"),
    "MPS, renamed": (node(gfd(H100, 2, replicas=10), {GPU: 0, f"{GPU}.shared": 20}), "H100", 2, "ready"),
    "MIG in sevenths": (node(gfd(f"{H100}-MIG-1g.10gb", 56), 56), "H100", 8, "ready"),
    "MIG in quarters": (node(gfd(f"{H100}-MIG-1g.20gb", 32), 32), "H100", 8, "ready"),
    "MIG, one dead": (node(gfd("NVIDIA-A100-SXM4-40GB-MIG-3g.20gb", 16), 16, 14), "A100", 8, "failed"),
    "MIG on a small card": (node(gfd("NVIDIA-A30-MIG-2g.12gb", 4), 4), "A30", 2, "ready"),
    "MIG, shared": (node(gfd("NVIDIA-H200-MIG-1g.18gb-SHARED", 14, replicas=2), 28), "H200", 2, "ready"),
    "MIG mixed": (node(gfd(H100, 8, replicas=0), {GPU: 6, MIG: 14}), "H100", 8, "ready"),
    "MIG mixed, unlabelled": (node({}, {MIG: 14}), None, None, "ready"),
    "GKE, shared": (
        node({f"{GKE}accelerator": "nvidia-tesla-t4", f"{GKE}max-shared-clients-per-gpu": "3"}, 6),
        *("T4", 2, "ready"),
    ),
    "GKE, partitioned": (
        node({f"{GKE}accelerator": "nvidia-tesla-a100", f"{GKE}gpu-partition-size": "1g.5gb"}, 14),
        *("A100", 2, "ready"),
    ),
    "EKS, one not found": (node({TYPE: "p5.48xlarge"}, 7), "H100", 8, "failed"),
    "HyperPod": (node({TYPE: "ml.p5.48xlarge"}, 8), "H100", 8, "ready"),
    "OKE": (node({TYPE: "BM.GPU.H100.8"}, 8), "H100", 8, "ready"),
    "a share of a GPU": (node({TYPE: "g4-standard-12"}, 1), "RTX PRO 6000", 0.25, "ready"),
    "Neuron": (
        node({TYPE: "trn1.32xlarge"}, {"aws.amazon.com/neuron": 16, "aws.amazon.com/neuroncore": 32}),
        *("Trainium", 16, "ready"),
    ),
    "Nebius": (
        node({"nebius.com/gpu-name": "H200", "nebius.com/resource-preset": "8gpu-128vcpu-1600gb"}, 7),
        *("H200", 8, "failed"),
    ),
    "Crusoe": (node({"crusoe.ai/instance.class": "l40s-48gb", TYPE: "l40s-48gb.10x"}), "L40S", 10, "ready"),
    "AMD": (
        node({"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}, {"amd.com/gpu": 8}, {"amd.com/gpu": 7}),
        *("MI300X", 8, "failed"),
    ),
    "a desktop card": (node(gfd("NVIDIA-GeForce-RTX-4090", 2), 2), "RTX 4090", 2, "ready"),
    "dynamic allocation": (node(gfd(H100, 4)), "H100", 4, "ready"),
    "the config's type": (node({TYPE: "ours"}, 3), "L4", 4, "failed"),
}
CPUS = {
    "plain": node(),
    "once had a plugin": node({TYPE: "m5.large"}, {GPU: 0}),
    "Crusoe": node({"crusoe.ai/instance.class": "c1a", TYPE: "c1a.8x"}),
}


def test_gpus_are_counted_as_physical_devices(read):
    types = {"ours": {"gpu_model": "L4", "gpu_count": 4}}
    found = read({name: case[0] for name, case in GPUS.items()}, machine_types=types)
    assert {name: (n.gpu_model, n.gpu_count, n.state) for name, n in found.items()} == {
        name: case[1:] for name, case in GPUS.items()
    }
    assert all(each.gpu_vendor for each in found.values())


def test_nodes_with_no_accelerator_are_left_out(read):
    assert read(CPUS) == dict.fromkeys(CPUS)


def test_the_captured_nodes(read, captures, world):
    sample = world.add_cluster("kubernetes", "sample", 1)
    world.clusters.clear()
    usual = node_json(sample, sample.groups[0], sample.nodes[0], world.now, world.now)["metadata"]["labels"]
    patches = {}
    for file in (captures / "kubernetes").glob("*.json"):
        raw = json.loads(file.read_text())
        labels, status = dict.fromkeys(usual) | raw["metadata"]["labels"], raw["status"]
        patches[file.stem] = node(labels, status.get("capacity"), status.get("allocatable"), spec=raw["spec"])
    found = read(patches)
    assert {name: gpus_of(each) for name, each in found.items()} == CAPTURED
    assert [name for name, each in found.items() if each.state != "ready"] == ["h100-one-gpu-lost"]
    eks, aks = found["eks-karpenter-a100"], found["aks-v100"]
    assert (eks.group, eks.purchase_option, eks.dynamic, eks.zone) == ("gpu", "spot", True, "ap-northeast-2b")
    assert (aks.group, aks.zone, found["rke2-vgpu-a16"].machine_type) == ("gpunp", None, None)


HYPERPOD, CORDON = "sagemaker.amazonaws.com/", {"unschedulable": True}
UNSCHEDULABLE = {f"{HYPERPOD}node-health-status": "UnschedulablePendingReplacement"}
STATES = [
    (showing("EtcdIsVoter=True", "KernelReady=True", "GpuXid=Unknown"), "ready", None),
    (showing("Ready=False"), "failed", "Ready is False"),
    (showing("AcceleratedHardwareReady=False"), "failed", "AcceleratedHardwareReady is False"),
    (showing("GpuMemWatch=True", spec=CORDON), "failed", "GpuMemWatch"),
    (showing("Ready=Unknown", spec=CORDON), "maintenance", "cordoned"),
    (showing(labels=UNSCHEDULABLE | {f"{HYPERPOD}fault-types": "Gpu"}), "failed", "fault-types=Gpu"),
    (
        showing(labels=UNSCHEDULABLE | {f"{HYPERPOD}deep-health-check-status": "InProgress"}),
        "maintenance",
        "deep",
    ),
    (showing(labels={"node.coreweave.cloud/state": "production"}), "ready", None),
    (showing(labels={"node.coreweave.cloud/state": "production-reboot"}), "maintenance", "reboot"),
    (showing(labels={"node.coreweave.cloud/state": "production-reboot-fail"}), "failed", "reboot-fail"),
    (showing(labels={"cloud.google.com/health-check-status": "warning"}), "ready", None),
    (showing("VMEventScheduled=True"), "ready", "VMEventScheduled"),
    (showing("VMEventScheduled=True", "Ready=Unknown"), "maintenance", "VMEventScheduled"),
    (
        showing("GpuXid=True", spec={"taints": [{"key": "karpenter.sh/disrupted"}]}),
        "terminating",
        "disrupted",
    ),
    (showing(spec={"taints": [{"key": "DeletionCandidateOfClusterAutoscaler"}]}), "ready", None),
    ({"metadata": {"deletionTimestamp": "2027-01-01T00:30:00Z"}}, "terminating", None),
    (showing("BurnInFailed=True"), "failed", "BurnInFailed"),
    (showing("FabricReady=False"), "failed", "FabricReady is False"),
    (showing("FabricReady=True", labels={"example.com/health": "good"}), "ready", None),
    (showing(labels={"example.com/health": "bad-link"}), "failed", "example.com/health=bad-link"),
]


def test_states(read):
    added = {"fault_conditions": ["BurnIn*", "FabricReady=False"], "fault_labels": "example.com/health=bad*"}
    found = read(dict(enumerate(patch for patch, _, _ in STATES)), added)
    for record, (patch, state, words) in zip(found.values(), STATES, strict=True):
        assert record.state == state, patch
        assert words in record.state_reason if words else record.state_reason is None, patch


def test_only_the_users_labels_are_copied_and_a_date_is_read(read, world):
    due = world.now + timedelta(days=3)
    labels = {"team": "speech", "example.com/rack": "r1", "feature.node.kubernetes.io/cpu-model.id": "1"}
    dated = labels | {"cloud.google.com/scheduled-maintenance-time": f"{due.timestamp():.0f}"}
    [record] = read({0: showing(labels=dated)}, {"node_labels": "example.com/*"}).values()
    assert (record.labels, record.owner) == ({"team": "speech", "example.com/rack": "r1"}, "speech")
    assert (record.state, record.maintenance_at) == ("ready", due)


def test_a_machine_has_its_providers_id_and_never_a_name(read):
    ids = {
        "aws:///us-east-1a/i-0abc": "i-0abc",
        "aws:///use1-az4/sagemaker/cluster/hyperpod-ab12-i-0def": "i-0def",
        "oci://ocid1.instance.oc1.iad.aaaa": "ocid1.instance.oc1.iad.aaaa",
        "nebius://computeinstance-e00": "computeinstance-e00",
        "gce://project/us-central1-a/vm-1": "board-4",
        "rke2://gpu-1": "board-5",
        "": "board-6",
    }
    patches = {
        id: {"spec": {"providerID": id}, "status": {"nodeInfo": {"systemUUID": f"board-{number}"}}}
        for number, id in enumerate(ids)
    }
    assert {id: record.instance_id for id, record in read(patches).items()} == ids


def test_a_machine_with_two_nodes_is_counted_once(read):
    same = {"spec": {"providerID": "aws:///us-east-1a/i-0abc"}}
    found = read({"new": same, "old": same | {"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}}})
    assert (found["new"].instance_id, found["old"]) == ("i-0abc", None)


@pytest.mark.parametrize("cloud", ["aws", "gcp", "oci", "yandex"])
def test_a_clouds_machine_has_the_id_and_the_gpus_that_its_cloud_gives(harness_for, world, cloud):
    world.add_cluster("kubernetes", "train", on=(under := world.add_cluster(cloud, "under", 2)))
    harness = harness_for("kubernetes", cloud)
    ours, theirs = harness.sources

    def seen_by(source):
        harness.sources = [source]
        harness.configure(store=source["cloud"])
        harness.events()
        return {(each.instance_id, each.state, *gpus_of(each)) for each in harness.fleet.nodes()}

    assert seen_by(ours) == (records := seen_by(theirs)) and len(records) == len(under.nodes)
