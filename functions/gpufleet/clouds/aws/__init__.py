"""AWS: SageMaker HyperPod, and the accelerated instances of EC2."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from gpufleet.adapter.caller import Operation
from gpufleet.adapter.interface import Cloud, Session
from gpufleet.clouds.aws import permissions
from gpufleet.clouds.aws.source import EC2_KINDS, HYPERPOD, AwsSource, is_hyperpod_node
from gpufleet.errors import ConfigError
from gpufleet.model.evidence import Evidence
from gpufleet.model.observation import Traits
from gpufleet.model.scope import Scope
from gpufleet.support.aws import aws_errors, explain
from gpufleet.support.redaction import shown
from gpufleet_schemas import Cluster, Node

# These come before AWS_PROFILE, but would lose to a `profile` in the config.
_BEFORE_THE_PROFILE = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")
_CREDENTIAL_VARIABLES = (
    *_BEFORE_THE_PROFILE,
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_PAGES = {
    "eks": "eks/home{region}#/clusters/{id}",
    "auto_scaling_group": "ec2/home{region}#AutoScalingGroupDetails:id={id}",
}


def _recovers_its_nodes(cluster: Cluster) -> bool:
    return getattr(cluster.details, "node_recovery", None) == "Automatic"


class Aws(Cloud[AwsSource]):
    name = "aws"
    title = "AWS"
    other_names = ("amazon", "ec2", "eks", "hyperpod", "sagemaker")
    example: ClassVar = {"regions": ["us-east-1"]}
    source_model = AwsSource
    operations = permissions.OPERATIONS
    concurrency = 48
    traits = Traits(
        lists_managed_machines=False,
        rolling_kinds=("eks", "auto_scaling_group"),
        not_found_states=("NotFound",),
        sign_in_operations=(permissions.ASSUME_ROLE.name,),
        takes_evidence=True,
        repairs_itself=_recovers_its_nodes,
    )
    kinds = (HYPERPOD,)
    clusters_in_words = "HyperPod clusters"
    machine_kinds = EC2_KINDS
    reservation_operations = (permissions.DESCRIBE_RESERVATIONS, permissions.LIST_PLANS)
    node_operation = permissions.DESCRIBE_NODE

    def connect(self, source: AwsSource, secret: str | None) -> Session:
        from gpufleet.clouds.aws.reader import AwsSession

        return AwsSession(source, secret)

    def detect(self) -> dict[str, Any] | None:
        from gpufleet.support.aws_login import LoginSession

        session = LoginSession()
        try:
            profiles = session.full_config["profiles"]
        except aws_errors() as error:
            raise ConfigError(f"cannot read the AWS configuration: {explain(error)}") from None
        profile = session.profile
        if not (profile or "default" in profiles or any(map(os.environ.get, _CREDENTIAL_VARIABLES))):
            return None
        region = (
            os.environ.get("AWS_REGION")
            or os.environ.get("AWS_DEFAULT_REGION")
            or profiles.get(profile or "default", {}).get("region")
        )
        table = {"cloud": self.name, "regions": [shown(region or "all")]}
        if any(map(os.environ.get, _BEFORE_THE_PROFILE)):
            return table
        # A profile that does not exist may be a pasted secret. Left out, it still fails the sync.
        if profile and (profile in profiles or shown(profile) == profile):
            return table | {"profile": profile}
        return table

    def policy(self, sources: Sequence[AwsSource]) -> str:
        return permissions.policy(sources)

    def member_template(self, sources: Sequence[AwsSource], caller_role: str) -> str:
        from gpufleet.clouds.aws.stackset import member_template

        return member_template(sources, caller_role)

    def console_url(self, scope: Scope, cluster: Cluster | None, node: Node | None) -> str:
        console, region = f"https://{scope.region}.console.aws.amazon.com", f"?region={scope.region}"
        if node and not is_hyperpod_node(node):
            return f"{console}/ec2/home{region}#InstanceDetails:instanceId={node.instance_id}"
        if cluster and cluster.kind != HYPERPOD:
            page = _PAGES.get(cluster.kind, "ec2/home{region}#Instances:")
            return f"{console}/" + page.format(region=region, id=quote(cluster.native_id, safe=""))
        # A HyperPod node has no page of its own; its cluster's page lists it.
        name = cluster.name if cluster else node.cluster_name if node else None
        home = f"{console}/sagemaker/home{region}"
        return f"{home}#/cluster-management" + (f"/{quote(name, safe='')}" if name else "")

    def evidence_in(self, event: dict[str, Any]) -> list[Evidence]:
        from gpufleet.clouds.aws.health import evidence_in

        return evidence_in(event)

    def operations_of(self, source: AwsSource) -> tuple[Operation, ...]:
        return permissions.operations_of(source)

    def role_statements(self, source: AwsSource) -> list[dict[str, Any]]:
        return [] if source.credentials else permissions.caller_statements(source)


CLOUD = Aws()
