"""Finds a tenancy's regions and compartments: all of them, or an error."""

from collections import defaultdict

from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.permissions import COMPARTMENTS, REGIONS
from gpufleet.clouds.oci.rows import Row
from gpufleet.clouds.oci.source import OciSource
from gpufleet.support.failures import Denied, Malformed

# Oracle's own; no policy can open it.
_LOCKED = "ManagedCompartmentForPaaS"


def regions(api: Api) -> tuple[str, ...]:
    ready = {row["regionName"] for row in api.subscriptions() if row["status"] == "READY"}
    if not ready:
        raise Malformed("the tenancy has no region, not even its home", operation=REGIONS.name)
    return tuple(sorted(ready))


def compartments(api: Api, source: OciSource) -> tuple[str, ...]:
    # OCI lists a subtree only from the root. ANY, since ACCESSIBLE hides a compartment whose grant was lost.
    rows = api.rows(
        COMPARTMENTS, compartment_id=api.tenancy, compartment_id_in_subtree=True, access_level="ANY"
    )
    paths = _paths(api.tenancy, rows)
    if missing := [root for root in source.compartments if root not in paths]:
        raise Denied(
            f"the tenancy {api.tenancy} has no compartment {missing[0]}",
            advice="Correct `compartments`, or use the credentials of its tenancy.",
            operation=COMPARTMENTS.name,
        )
    live = {row["id"] for row in rows if row["lifecycleState"] == "ACTIVE" and row["name"] != _LOCKED}
    below = {id for root in source.compartments for id in _paths(root, rows)} & {*live, api.tenancy}
    return tuple(sorted(id for id in below if source.admits(id, paths[id], paths[id].rpartition("/")[2])))


def _paths(root: str, rows: list[Row]) -> dict[str, str]:
    """The root, which no listing shows, and each compartment under it, with paths such as `ml/training`."""
    children = defaultdict(list)
    for row in rows:
        children[row["compartmentId"]].append(row)
    paths, waiting = {root: ""}, [root]
    while waiting:
        parent = waiting.pop()
        for row in children.pop(parent, ()):
            paths[row["id"]] = f"{paths[parent]}/{row['name']}".lstrip("/")
            waiting.append(row["id"])
    return paths
