"""What lies inside what: instances in nested clusters, and compartments in a tenancy."""

from collections import defaultdict
from dataclasses import dataclass, field

from gpufleet.clouds.oci.normalize import Json, is_in_transit, tag
from gpufleet.support.failures import CloudError

MEMBER_TAG = "oci:compute:gpumemorycluster"


@dataclass
class InnerClusters:
    """The clusters inside one cluster, by OCID."""

    members: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    unread: dict[str, CloudError] = field(default_factory=dict)

    def may_own(self, instance: Json) -> bool:
        if instance["id"] in self.members:
            return True
        # The tag can be edited, so it counts only where the list that it points to was not read.
        named = tag(instance, MEMBER_TAG) or ""
        if named.startswith("ocid1.") and named not in self.read:
            return True
        return bool(self.read or self.unread) and is_in_transit(instance)


def compartment_paths(root: str, resources: list[Json]) -> dict[str, str]:
    """The root, which no listing shows, and each compartment under it, with paths such as `ml/training`."""
    children = defaultdict(list)
    for resource in resources:
        children[resource["compartmentId"]].append(resource)
    paths, waiting = {root: ""}, [root]
    while waiting:
        parent = waiting.pop()
        for resource in children.pop(parent, ()):
            paths[resource["id"]] = f"{paths[parent]}/{resource['name']}".lstrip("/")
            waiting.append(resource["id"])
    return paths
