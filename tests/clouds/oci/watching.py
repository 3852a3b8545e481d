"""Drives the adapter alone, remembering each read's records for the next as the core does."""

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import FailedListing
from gpufleet.clouds.oci import CLOUD
from gpufleet.clouds.oci.source import OciSource
from gpufleet.support.failures import CloudError
from gpufleet_sim.world import habits_of

COMPARTMENT = habits_of("oci").account


def source_of(**keys):
    return OciSource.model_validate({"cloud": "oci", "compartments": [COMPARTMENT], **keys})


class Watcher:
    def __init__(self, server, secret=..., **keys):
        self.source = OciSource.model_validate(server.source() | keys)
        self.session = CLOUD.connect(self.source, server.secret() if secret is ... else secret)
        self.reads, self.errors = {}, {}

    def reader(self, seconds=10):
        self.caller = Caller(seconds)
        return self.session.reader(self.session.scopes(self.caller)[0], self.caller, Catalogue("oci"))

    def read(self):
        """Each cluster's last good read, by name. One at a time, so that tests can order the calls."""
        reader, reads, self.errors = self.reader(), {}, {}
        for listed in reader.list_clusters():
            if isinstance(listed, FailedListing):
                raise listed.error
            if listed.dead or not reader.selects(listed, self.source):
                continue
            try:
                reads[listed.name] = reader.read_cluster(listed, self)
            except CloudError as error:
                self.errors[listed.name] = error
        self.reads = {name: read for name, read in self.reads.items() if name in self.errors} | reads
        return self.reads

    def members(self):
        return {name: {node.instance_id for node in read.nodes} for name, read in self.read().items()}

    def only_node(self):
        (node,) = (node for read in self.read().values() for node in read.nodes)
        return node

    def cluster(self, id):
        return next((read.cluster for read in self.reads.values() if read.cluster.id == id), None)

    def group(self, id):
        return next((group for read in self.reads.values() for group in read.groups if group.id == id), None)

    def groups(self, cluster_id):
        return [
            group for read in self.reads.values() if read.cluster.id == cluster_id for group in read.groups
        ]

    def node(self, id, instance_id=None):
        return next((node for read in self.reads.values() for node in read.nodes if node.id == id), None)

    def nodes(self, cluster_id):
        return [node for read in self.reads.values() if read.cluster.id == cluster_id for node in read.nodes]


def ids(nodes):
    return {node.instance_id for node in nodes}
