"""A `Fleet` on a config file, against simulated clouds, with the world's clock."""

from datetime import timedelta

from gpufleet import Fleet
from gpufleet.clouds import cloud_names
from gpufleet_sim.config_file import source_table, write_config
from gpufleet_sim.world import habits_of


class Harness:
    def __init__(self, folder, *servers, **settings):
        self.folder, self.servers, self.settings = folder, servers, settings
        self.server, self.world, self.weather = servers[0], servers[0].world, servers[0].weather
        self.sources = [source_table(server, folder) for server in servers]
        self.configure()

    def configure(self, source=None, **settings):
        """Rewrite the config and load it anew. `source` updates the first source; None drops a key."""
        self.sources[0] = without_none(self.sources[0] | (source or {}))
        self.settings = without_none(self.settings | settings)
        self.path = write_config(self.folder, self.sources, **self.settings)
        self.fleet = self.another_fleet()

    def another_fleet(self):
        return Fleet.load(self.path, clock=self.world.clock)

    def sync_all(self, minutes=5):
        self.world.now += timedelta(minutes=minutes)
        return self.fleet.sync()

    def sync(self, minutes=5):
        """Let time pass, sync the one scope, and return its result."""
        [result] = self.sync_all(minutes)
        return result

    def events(self, minutes=5):
        """The events of a sync that must succeed."""
        results = self.sync_all(minutes)
        assert [error for result in results for error in result.errors] == []
        return [event for result in results for event in result.events]

    def names(self, minutes=5):
        return [event.name for event in self.events(minutes)]


def clouds_with_several_clusters():
    """Those whose scopes list clusters, which can therefore be deleted, or hold up one another."""
    return [cloud for cloud in cloud_names() if not habits_of(cloud).is_one_cluster]


def fixed_size(cloud):
    """The traits of a cluster that still wants a node that leaves, as a GPU memory cluster does not."""
    return {"kind": "cluster_network"} if cloud == "oci" else {}


def without_none(table):
    return {key: value for key, value in table.items() if value is not None}
