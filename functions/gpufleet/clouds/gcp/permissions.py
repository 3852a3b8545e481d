"""Every call made to Google, and the gcloud commands that allow them."""

from collections.abc import Sequence

from gpufleet.adapter.caller import Operation
from gpufleet.clouds.gcp.source import GcpSource

LIST_CLUSTERS = Operation("ListClusters", "hypercomputecluster.clusters.list")
LIST_INSTANCES = Operation("ListInstances", "compute.instances.list")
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
LIST_LOCATIONS = Operation("ListLocations", "hypercomputecluster.locations.list", discovery=True)
LIST_PROJECTS = Operation("ListProjects", "resourcemanager.projects.list", discovery=True)
LIST_FOLDERS = Operation("ListFolders", "resourcemanager.folders.list", discovery=True)

_SYNC = (LIST_CLUSTERS, LIST_INSTANCES, LIST_NODES, LIST_OPERATIONS, GET_RESERVATION, GET_MACHINE_TYPE)
OPERATIONS = (*_SYNC, LIST_LOCATIONS, LIST_PROJECTS, LIST_FOLDERS)


def operations_of(source: GcpSource) -> tuple[Operation, ...]:
    return OPERATIONS if source.parents else _project_operations(source)


def _project_operations(source: GcpSource) -> tuple[Operation, ...]:
    return _SYNC if source.regions else (*_SYNC, LIST_LOCATIONS)


def policy(sources: Sequence[GcpSource]) -> str:
    """A shell script. Every value in it has passed the source's validation, so none needs quoting."""
    commands = [command for source in sources for command in _commands(source)]
    return "\n".join(["#!/bin/sh", *dict.fromkeys(commands), ""])


def _commands(source: GcpSource) -> list[str]:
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
        operations = OPERATIONS if owner_kind == "organization" else _project_operations(source)
        role_flag = f'gpufleetReader --{owner_kind}="{owner}"'
        grants = ",".join(operation.grant for operation in operations if operation is not LIST_NODES)
        commands += [
            f"gcloud iam roles create {role_flag} --permissions={grants}",
            f"gcloud iam roles update {role_flag} --add-permissions={LIST_NODES.grant}"
            " || echo 'Google refused the nodes permission; gpufleet will match VM names.'",
            _binding(group, target, member, f"{owner_kind}s/{owner}/roles/gpufleetReader"),
        ]
    return commands


def _binding(group: str, target: str, member: str, role: str) -> str:
    return (
        f'gcloud {group} add-iam-policy-binding {target} --member="{member}" --role="{role}" --condition=None'
    )
