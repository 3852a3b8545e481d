"""The kinds of cluster that gpufleet makes of a plain list of machines, in the order that they claim one."""

DEFAULT_GROUP = "default"
UNCLUSTERED = "unclustered"
MACHINE_KINDS = (
    *("eks", "gke", "oke", "managed_kubernetes"),
    *("parallelcluster", "pcs", "slurm", "ray"),
    *("auto_scaling_group", "instance_pool", "instance_group"),
    UNCLUSTERED,
)
"""Any other kind is a managed cluster: the cloud lists it, and its claim comes first."""
RESERVATION = "reservation"
"""No kind of cluster, but a source's `kinds` takes it too."""
