"""Kubernetes API servers, and the part of EKS that leads to one."""

from gpufleet_sim.kubernetes.server import KubernetesServer

SERVER = KubernetesServer
