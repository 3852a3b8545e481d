"""Every call made for a Kubernetes cluster, and the RBAC manifest that allows them."""

import json
from collections.abc import Sequence
from typing import Any

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.kubernetes.source import KubernetesSource, region_and_name

GET_NAMESPACE = Operation("GetNamespace", "get namespaces/kube-system")
LIST_NODES = Operation("ListNodes", "list nodes")
DESCRIBE_CLUSTER = Operation("DescribeCluster", "eks:DescribeCluster")

READS = (GET_NAMESPACE, LIST_NODES)
OPERATIONS = (DESCRIBE_CLUSTER, *READS)

_ROLE = """\
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpufleet}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpufleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: gpufleet}
"""
_SERVICE_ACCOUNT = """\
  - {kind: ServiceAccount, name: gpufleet, namespace: gpufleet}
---
apiVersion: v1
kind: Namespace
metadata: {name: gpufleet}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpufleet, namespace: gpufleet}
"""
_LASTING_TOKEN = """\
---
# Kubernetes fills this with a token that does not expire, for the kubeconfig in your secret.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gpufleet
  namespace: gpufleet
  annotations: {kubernetes.io/service-account.name: gpufleet}
"""


def eks_statement(arn: str) -> dict[str, Any]:
    return {"Effect": "Allow", "Action": [DESCRIBE_CLUSTER.grant], "Resource": [arn]}


def manifest(sources: Sequence[KubernetesSource]) -> str:
    """For `kubectl apply -f -`, in each cluster."""
    parts = [*(_eks_steps(source.eks) for source in sources if source.eks), _ROLE]
    if not all(source.eks for source in sources):
        parts.append(_SERVICE_ACCOUNT)
    if any(source.credentials for source in sources):
        parts.append(_LASTING_TOKEN)
    return "".join(parts)


def _eks_steps(arn: str) -> str:
    region, name = region_and_name(arn)
    return (
        f"# On EKS, allow the IAM role {json.dumps(eks_statement(arn))}\n# and put it in the group:\n"
        f"#   aws eks create-access-entry --region {region} --cluster-name {name}"
        " --principal-arn ROLE --kubernetes-groups gpufleet\n"
    )
