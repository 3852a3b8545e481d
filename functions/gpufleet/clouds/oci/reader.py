"""One look at one compartment in one region."""

from functools import partial
from itertools import islice

from gpufleet.adapter.caller import Caller, Shared
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import ClusterRead, Listed, Reader
from gpufleet.adapter.last_known import Known
from gpufleet.adapter.source import Source
from gpufleet.clouds.oci.api import Api
from gpufleet.clouds.oci.clusters import (
    cluster_record,
    filter_fields,
    group_id,
    group_record,
    holds_memory_clusters,
)
from gpufleet.clouds.oci.lookups import Lookups
from gpufleet.clouds.oci.nesting import Nesting
from gpufleet.clouds.oci.nodes import node_record
from gpufleet.clouds.oci.rows import COMPUTE_CLUSTER, KINDS, MEMORY_CLUSTER, Summary, is_dead, record_id
from gpufleet.clouds.oci.source import OciSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import Gone

# What a cluster's summary may lack, and its description has.
_DESCRIBED_FIELDS = ("compute_cluster_id", "instance_configuration_id", "gpu_memory_fabric_id", "size")


class OciReader(Reader):
    def __init__(self, api: Api, scope: Scope, calls: Caller, catalogue: Catalogue) -> None:
        self._api = api
        self._scope = scope
        self._calls = calls
        self._catalogue = catalogue
        self._described = Shared(calls)
        self._nesting = Nesting(api, calls, scope.account)
        self._lookups = Lookups(api, calls, scope.account)

    def list_clusters(self) -> list[Listed]:
        listings = self._calls.map(lambda kind: self._api.clusters(kind, self._scope.account), KINDS)
        return [
            Listed(record_id(row["id"]), row.get("displayName"), Summary(kind, row), is_dead(row))
            for kind, rows in zip(KINDS, listings, strict=True)
            for row in rows
        ]

    def selects(self, listed: Listed, source: Source) -> bool:
        assert isinstance(source, OciSource)
        kind, row = listed.raw
        fields = filter_fields(kind, row)
        failed = [filter for filter in source.all_filters if not filter.passes(fields)]
        undecided = all(f.name in _DESCRIBED_FIELDS and fields[f.name] is None for f in failed)
        if not failed or not undecided or kind == COMPUTE_CLUSTER:
            return not failed
        described = self._described.get(listed.id, partial(self._api.described, kind, row))
        return all(filter.passes(filter_fields(kind, described)) for filter in failed)

    def read_cluster(self, listed: Listed, known: Known) -> ClusterRead:
        kind, summary = listed.raw
        with_instances = kind != COMPUTE_CLUSTER
        known_nodes = list(islice(known.nodes(listed.id), 1))  # a cluster's nodes usually share a subnet
        if with_instances or known_nodes:  # a compute cluster often has no node of its own
            self._lookups.start(known_nodes, with_instances=with_instances)
        fabrics = self._lookups.fabrics() if kind == MEMORY_CLUSTER else None
        members = self._nesting.members(listed.raw)
        # After the members, so that nodes which a scale-down removed are never set against the old size.
        row = self._api.described(kind, summary)
        if is_dead(row):
            raise Gone("the cluster has been deleted")
        live = [member for member in members if not is_dead(member)]
        if live and (kind == COMPUTE_CLUSTER or holds_memory_clusters(row)):
            live = self._nesting.own_members(listed.raw, live, known)
        sightings = self._lookups.sightings(live, with_instances=with_instances) if live else []
        cluster = cluster_record(
            self._scope, kind, row, self._calls.result(fabrics) if fabrics else {}, known.cluster(listed.id)
        )
        fabric_id = row.get("gpuMemoryFabricId")
        nodes = [
            node_record(seen, cluster, fabric_id, known.node(record_id(seen.member["id"])), self._catalogue)
            for seen in sightings
        ]
        group = group_record(cluster, row, nodes, known.group(group_id(cluster)), self._catalogue)
        dead = frozenset(record_id(member["id"]) for member in members if is_dead(member))
        return ClusterRead(cluster, [group], nodes, dead)
