"""Every call made to Google, and the gcloud commands that allow them."""

from collections.abc import Callable, Sequence, Set

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.gcp.source import GcpSource
from gpufleet.model.kinds import RESERVATION

DIRECTOR = "cluster_director"

LIST_CLUSTERS = Operation("ListClusters", "hypercomputecluster.clusters.list")
LIST_INSTANCES = Operation("ListInstances", "compute.instances.list")
SURVEY_INSTANCES = Operation("SurveyInstances", LIST_INSTANCES.grant)
LIST_NODES = Operation(
    "ListNodes",
    "hypercomputecluster.nodes.list",
    ("state", "native_state", "state_reason", "details.slot", "details.membership", "details.lookalike_vms"),
)
LIST_OPERATIONS = Operation("ListOperations", "hypercomputecluster.operations.list", ("state",))
GET_RESERVATION = Operation(
    "GetReservation",
    "compute.reservations.get",
    ("machine_type", "gpu_model", "gpus_per_node", "capacity_ends_at", "details.reservation"),
)
GET_MACHINE_TYPE = Operation(
    "GetMachineType", "compute.machineTypes.get", ("gpu_vendor", "gpu_model", "gpu_count", "gpu_memory_mib")
)
LIST_ORCHESTRATORS = Operation(
    "ListOrchestrators",
    LIST_CLUSTERS.grant,
    ("state", "desired_nodes"),
    blind_spot="which VMs belong to Cluster Director's clusters without Slurm cannot be seen",
)
_OF_POOLS = ("desired_nodes", "max_nodes", "dynamic", "state", "native_state", "state_reason", "created_at")
LIST_INSTANCE_GROUPS = Operation(
    "ListInstanceGroups",
    "compute.instanceGroupManagers.list",
    _OF_POOLS,
    blind_spot="the sizes of managed instance groups and GKE node pools cannot be seen",
)
LIST_GROUP_MEMBERS = Operation(
    "ListGroupMembers",
    LIST_INSTANCE_GROUPS.grant,
    _OF_POOLS,
    blind_spot="which VMs belong to managed instance groups cannot be seen",
)
LIST_GKE_CLUSTERS = Operation(
    "ListGkeClusters",
    "container.clusters.list",
    (*_OF_POOLS, "labels"),
    blind_spot="the sizes and states of GKE node pools cannot be seen",
)
LIST_RESERVATIONS = Operation(
    "ListReservations",
    "compute.reservations.list",
    ("reservations",),
    blind_spot="reservations cannot be seen",
)
LIST_FUTURE_RESERVATIONS = Operation(
    "ListFutureReservations",
    "compute.futureReservations.list",
    ("reservations",),
    blind_spot="future reservations cannot be seen",
)
LIST_LOCATIONS = Operation("ListLocations", "hypercomputecluster.locations.list", ("region",), discovery=True)
LIST_PROJECTS = Operation("ListProjects", "resourcemanager.projects.list", discovery=True)
LIST_FOLDERS = Operation("ListFolders", "resourcemanager.folders.list", discovery=True)

_CLUSTERS = (
    *(LIST_CLUSTERS, LIST_INSTANCES, SURVEY_INSTANCES, LIST_NODES, LIST_OPERATIONS),
    *(GET_RESERVATION, GET_MACHINE_TYPE, LIST_ORCHESTRATORS, LIST_GROUP_MEMBERS),
)
_OWNERS = (LIST_INSTANCE_GROUPS, LIST_GKE_CLUSTERS)
RESERVATIONS = (LIST_RESERVATIONS, LIST_FUTURE_RESERVATIONS)
OPERATIONS = (*_CLUSTERS, *_OWNERS, *RESERVATIONS, LIST_LOCATIONS, LIST_PROJECTS, LIST_FOLDERS)


def operations_of(source: GcpSource, kinds: Set[str], of_parents: bool = True) -> tuple[Operation, ...]:
    """Any kind of machine needs every owner's calls, since a machine is only what no earlier owner claims."""
    discovers_projects = of_parents and bool(source.parents)
    needed = (
        *_CLUSTERS * bool(kinds - {RESERVATION}),
        *_OWNERS * bool(kinds - {RESERVATION, DIRECTOR}),
        *RESERVATIONS * (RESERVATION in kinds),
        *(SURVEY_INSTANCES, LIST_LOCATIONS) * (discovers_projects or not source.regions),
        *(LIST_PROJECTS, LIST_FOLDERS) * discovers_projects,
    )
    return tuple(each for each in OPERATIONS if each in needed)


def policy(sources: Sequence[GcpSource], kinds_of: Callable[[GcpSource], Set[str]]) -> str:
    """A shell script. Every value in it has passed the source's validation, so none needs quoting."""
    commands = [command for source in sources for command in _commands(source, kinds_of(source))]
    return "\n".join(["#!/bin/sh", *dict.fromkeys(commands), ""])


def _commands(source: GcpSource, kinds: Set[str]) -> list[str]:
    member = "${MEMBER:?set it to serviceAccount:ADDRESS or user:ADDRESS}"
    commands = []
    if source.workload_identity_provider:
        pool = source.workload_identity_provider.partition("/providers/")[0]
        role = "arn:aws:sts::${AWS_ACCOUNT_ID:?}:assumed-role/${AWS_ROLE_NAME:?}"
        member = f"principalSet://iam.googleapis.com/{pool}/attribute.aws_role/{role}"
    if source.service_account:
        commands.append(
            _binding("iam service-accounts", source.service_account, member, "roles/iam.workloadIdentityUser")
        )
        member = f"serviceAccount:{source.service_account}"
    # A custom role belongs to a project or an organisation, never to a folder.
    targets = [
        *(("projects", project, "project", project) for project in source.projects),
        *(("organizations", number, "organization", number) for number in source.organizations),
        *(("resource-manager folders", n, "organization", "${ORGANIZATION_ID:?}") for n in source.folders),
    ]
    for group, target, owner_kind, owner in targets:
        operations = operations_of(source, kinds, of_parents=owner_kind == "organization")
        role_flag = f'gpufleetReader --{owner_kind}="{owner}"'
        grants = ",".join(dict.fromkeys(each.grant for each in operations if each is not LIST_NODES))
        add = f"gcloud iam roles update {role_flag} --add-permissions="
        commands.append(f"gcloud iam roles create {role_flag} --permissions={grants} || {add}{grants}")
        if LIST_NODES in operations:
            refused = "Google refused the nodes permission; gpufleet will match VM names."
            commands.append(f"{add}{LIST_NODES.grant} || echo '{refused}'")
        commands.append(_binding(group, target, member, f"{owner_kind}s/{owner}/roles/gpufleetReader"))
    return commands


def _binding(group: str, target: str, member: str, role: str) -> str:
    return (
        f'gcloud {group} add-iam-policy-binding {target} --member="{member}" --role="{role}" --condition=None'
    )
