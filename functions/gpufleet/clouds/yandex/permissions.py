"""Every call made for Yandex Cloud, and the grants that allow them."""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.model.kinds import RESERVATION, UNCLUSTERED

GPU_CLUSTER, KUBERNETES, INSTANCE_GROUP = "gpu_cluster", "managed_kubernetes", "instance_group"
MACHINE_KINDS = (KUBERNETES, INSTANCE_GROUP, UNCLUSTERED)

# Not compute.viewer, which also shows instance metadata and serial output.
LIST_CLUSTERS = Operation("GpuClusterService.List", "compute.auditor")
LIST_MEMBERS = Operation("GpuClusterService.ListInstances", "compute.auditor")
LIST_INSTANCES = Operation("InstanceService.List", "compute.auditor")
GET_CLUSTER = Operation("GpuClusterService.Get", "compute.auditor", ("account",))
_OF_A_POOL = ("desired_nodes", "max_nodes", "state", "details")
LIST_GROUPS = Operation(
    "InstanceGroupService.List",
    "compute.auditor",
    _OF_A_POOL,
    blind_spot="instance groups and the sizes of node groups cannot be seen",
)
LIST_GROUP_MEMBERS = Operation(
    "InstanceGroupService.ListInstances",
    "compute.auditor",
    ("group", *_OF_A_POOL),
    blind_spot="the members of instance groups cannot be seen",
)
LIST_KUBERNETES = Operation(
    "ClusterService.List",
    "k8s.viewer",
    ("name", "description", "state", "native_state", "labels", "created_at"),
)
LIST_NODE_GROUPS = Operation("NodeGroupService.List", "k8s.viewer", ("name", "dynamic", "max_nodes"))
LIST_RESERVED_POOLS = Operation(
    "ReservedInstancePoolService.List",
    "compute.auditor",
    ("reservations",),
    blind_spot="reserved pools cannot be seen",
)
# Which role allows this is not known; it may need more than the one that the policy grants.
LIST_MAINTENANCES = Operation(
    "MaintenanceService.List", "compute.auditor", ("maintenance_at", "state", "state_reason")
)
LIST_CLOUDS = Operation("CloudService.List", "resource-manager.auditor", discovery=True)
LIST_FOLDERS = Operation("FolderService.List", "resource-manager.auditor", discovery=True)
CREATE_TOKEN = Operation("IamTokenService.Create", "an authorized key of the service account")
GET_AWS_TOKEN = Operation("GetWebIdentityToken", "sts:GetWebIdentityToken")
EXCHANGE_TOKEN = Operation("TokenExchange", "a federated credential of the service account")
OPERATIONS = (
    LIST_CLUSTERS,
    LIST_MEMBERS,
    LIST_INSTANCES,
    GET_CLUSTER,
    LIST_GROUPS,
    LIST_GROUP_MEMBERS,
    LIST_KUBERNETES,
    LIST_NODE_GROUPS,
    LIST_RESERVED_POOLS,
    LIST_MAINTENANCES,
    LIST_CLOUDS,
    LIST_FOLDERS,
    CREATE_TOKEN,
    GET_AWS_TOKEN,
    EXCHANGE_TOKEN,
)

AWS_TOKEN_SECONDS = 300

_FEDERATION = """\
# Keyless access. Run `aws iam enable-outbound-web-identity-federation` once, and set AWS_ISSUER to the
# URL that it prints and AWS_ROLE_ARN to the role of the function that syncs Yandex Cloud.
FEDERATION_ID=$(yc iam workload-identity oidc federation create --name gpufleet-{account} \\
  --issuer "${{AWS_ISSUER:?}}" --jwks-url "${{AWS_ISSUER:?}}/.well-known/jwks.json" \\
  --audiences {account} --format json | jq -r .id)
yc iam workload-identity federated-credential create --external-subject-id "${{AWS_ROLE_ARN:?}}" \\
  --federation-id "${{FEDERATION_ID:?}}" --service-account-id {account}"""


def operations_of(source: YandexSource, kinds: Set[str]) -> tuple[Operation, ...]:
    clusters, machines = GPU_CLUSTER in kinds, not kinds.isdisjoint(MACHINE_KINDS)
    made = {
        **dict.fromkeys((LIST_CLUSTERS, LIST_MEMBERS), clusters),
        **dict.fromkeys((LIST_INSTANCES, LIST_GROUP_MEMBERS), machines),
        **dict.fromkeys((LIST_GROUPS, LIST_MAINTENANCES), clusters or machines),
        GET_CLUSTER: clusters and machines,
        LIST_KUBERNETES: KUBERNETES in kinds,
        LIST_NODE_GROUPS: clusters or KUBERNETES in kinds,
        LIST_RESERVED_POOLS: RESERVATION in kinds,
        LIST_CLOUDS: source.lists_clouds,
        LIST_FOLDERS: source.discovers,
        CREATE_TOKEN: not source.service_account,
        GET_AWS_TOKEN: bool(source.service_account),
        EXCHANGE_TOKEN: bool(source.service_account),
    }
    return tuple(operation for operation in OPERATIONS if made.get(operation, True))


def role_statements(source: YandexSource) -> list[dict[str, Any]]:
    if not source.service_account:
        return []
    condition = {
        "ForAllValues:StringEquals": {"sts:IdentityTokenAudience": [source.service_account]},
        # ForAllValues alone also passes a request that has no audience.
        "Null": {"sts:IdentityTokenAudience": "false"},
        "NumericLessThanEquals": {"sts:DurationSeconds": AWS_TOKEN_SECONDS},
    }
    return [{"Effect": "Allow", "Action": [GET_AWS_TOKEN.grant], "Resource": "*", "Condition": condition}]


def policy(sources: Sequence[YandexSource], kinds_of: Callable[[YandexSource], Set[str]]) -> str:
    """A shell script of `yc` commands."""
    lines = (line for source in sources for line in _commands(source, kinds_of(source)))
    return "\n".join(dict.fromkeys(lines)) + "\n"


def _commands(source: YandexSource, kinds: Set[str]) -> Iterator[str]:
    subject = f'"serviceAccount:{source.service_account or "${SERVICE_ACCOUNT_ID:?}"}"'
    if not source.service_account:
        yield "# Set SERVICE_ACCOUNT_ID to the service account that gpufleet signs in as."
    if source.folders:
        yield f"# If a cluster has members in other folders, grant {LIST_MEMBERS.grant} there too."
    reading = [LIST_INSTANCES]
    if LIST_NODE_GROUPS in operations_of(source, kinds):
        yield f"# {LIST_NODE_GROUPS.grant} is optional: it gives Managed Kubernetes' names and autoscaling."
        reading.append(LIST_NODE_GROUPS)
    both = (*reading, LIST_FOLDERS)
    places: list[tuple[str, Sequence[Operation]]] = [
        *((f"resource-manager folder add-access-binding {id}", reading) for id in source.folders),
        *((f"resource-manager cloud add-access-binding {id}", both) for id in source.clouds),
    ]
    if source.organization:
        places.append((f"organization-manager organization add-access-binding {source.organization}", both))
    if source.discover:
        yield "# Set CLOUD_ID to each cloud that discovery should find, in turn."
        places.append(('resource-manager cloud add-access-binding "${CLOUD_ID:?}"', both))
    for place, operations in places:
        yield from (f"yc {place} --role {each.grant} --subject {subject}" for each in operations)
    if source.service_account:
        yield _FEDERATION.format(account=source.service_account)
