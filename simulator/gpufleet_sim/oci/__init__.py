"""Oracle Cloud's Core Services and Identity APIs.

Cluster traits: `kind` (gpu_memory_cluster, compute_cluster or cluster_network), `parent` (the SimCluster
that also lists this one's nodes), and `cluster`, `pool` and `fabric`, whose fields replace those rendered.
Node traits: `state` (OCI's own word), `compartment`, `subnet`, `second_vnic`, `hidden_from` (the calls that
skip it), and `instance`, `host` and `event`, whose fields replace those rendered.
`happenings.py` sets these as real life does.
"""

from gpufleet_sim.oci.server import OciServer

SERVER = OciServer
