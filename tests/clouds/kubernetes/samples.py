"""Patches that make a simulated Node like a real one, and what each captured Node must be read as."""

H100, GPU, TYPE = "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu", "node.kubernetes.io/instance-type"
NO_LABELS = dict.fromkeys((TYPE, *(f"{GPU}.{key}" for key in ("product", "count", "memory", "replicas"))))


def node(labels=None, capacity=None, allocatable=None, **more):
    """A patch that leaves the simulated Node with only these signs of GPUs."""
    capacity = {GPU: capacity} if isinstance(capacity, int) else capacity or {}
    allocatable = {GPU: allocatable} if isinstance(allocatable, int) else allocatable or capacity
    resources = {"capacity": capacity, "allocatable": allocatable}
    status = {key: {GPU: None} | {k: str(v) for k, v in each.items()} for key, each in resources.items()}
    return {"metadata": {"labels": NO_LABELS | (labels or {})}, "status": status, **more}


def gfd(product, count, **more):
    return {f"{GPU}.{key}": str(value) for key, value in {"product": product, "count": count, **more}.items()}


def showing(*conditions, labels=None, **more):
    split = (each.split("=") for each in (*conditions, "Ready=True"))
    status = {"conditions": [{"type": kind, "status": status} for kind, status in split]}
    return {"metadata": {"labels": labels or {}}, "status": status, **more}


CAPTURED = {
    "aks-v100": ("NVIDIA", "V100", 1, 16384),
    "amd-radeon": ("AMD", "RADEON 8060S GRAPHICS", 1, 65536),
    "coreweave-h100": ("NVIDIA", "H100", 8, 81920),
    "eks-karpenter-a100": ("NVIDIA", "A100", 8, 40960),
    "eks-karpenter-l4": ("NVIDIA", "L4", 1, 22888),
    "gke-l4": ("NVIDIA", "L4", 1, 24576),
    "h100-mig-single": ("NVIDIA", "H100", 1, 81920),
    "h100-one-gpu-lost": ("NVIDIA", None, 8, None),
    "onprem-h100": ("NVIDIA", "H100", 1, 81920),
    "rke2-vgpu-a16": ("NVIDIA", "A16", 0.25, 16384),
}


def gpus_of(node):
    return node.gpu_vendor, node.gpu_model, node.gpu_count, node.gpu_memory_mib
