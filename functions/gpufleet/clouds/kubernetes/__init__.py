"""Any Kubernetes cluster, through its Nodes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.clouds.kubernetes import permissions
from gpufleet.clouds.kubernetes.source import KubernetesSource
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet_schemas import Cluster, Node


class Kubernetes(Cloud[KubernetesSource]):
    name = "kubernetes"
    short_name = "k8s"
    title = "Kubernetes"
    other_names = ("k8s", "kube", "eks", "gke", "aks", "oke", "coreweave", "nebius", "lambda", "crusoe")
    example: ClassVar = {"name": "my-cluster"}
    source_model = KubernetesSource
    operations = permissions.OPERATIONS
    concurrency = 2
    traits = Traits(nodes_can_move=False, borrows_machines=True)
    may_be_private = True

    def connect(self, source: KubernetesSource, secret: str | None) -> Session:
        from gpufleet.clouds.kubernetes.reader import KubernetesSession

        return KubernetesSession(source, secret)

    def detect(self) -> dict[str, Any] | None:
        return next(iter(self.detect_all()), None)

    def detect_all(self) -> list[dict[str, Any]]:
        from gpufleet.clouds.kubernetes.auth import local_sources

        return [{"cloud": self.name, **keys} for keys in local_sources()]

    def policy(self, sources: Sequence[KubernetesSource]) -> str:
        return permissions.manifest(sources)

    def operations_of(self, source: KubernetesSource) -> tuple[Operation, ...]:
        return permissions.OPERATIONS if source.eks else permissions.READS

    def role_statements(self, source: KubernetesSource) -> list[dict[str, Any]]:
        return [permissions.eks_statement(source.eks)] if source.eks else []

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> None:
        return None


CLOUD = Kubernetes()
