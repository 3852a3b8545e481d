"""Oracle Cloud's Core Services, Kubernetes Engine and Identity APIs.

Cluster traits: `kind` (gpu_memory_cluster, compute_cluster, cluster_network or a machine kind), `parent` (the
SimCluster that also lists this one's nodes), `pooled` (an instance pool backs it), `autoscaled` (Karpenter
runs an `oke` one), and `cluster`, `pool` and `fabric`, whose fields replace those rendered.
A group's `pool` does so for its node pool. Reservation traits: `state`, and `configs` for further shapes.
Node traits: `state` (OCI's own word), `compartment`, `subnet`, `second_vnic`, `hidden_from` (the calls that
skip it), and `instance`, `host` and `event`, whose fields replace those rendered.
`happenings.py` sets these as real life does.
"""

from gpufleet_sim.oci.server import OciServer

SERVER = OciServer
