"""Reads the machines that no managed cluster holds.

Guarantee 2: if the listing lacks a known machine, it is made again, and whatever either saw is kept.
If a known pool is missing, the owners are read again.
"""

from collections.abc import Callable, Container, Sequence, Set
from functools import cache
from typing import NamedTuple

from gpufleet.adapter.interface import ClusterRead, Machine, Reader
from gpufleet.adapter.last_known import Elsewhere, Known
from gpufleet.model.kinds import MACHINE_KINDS
from gpufleet.model.snapshot import Packed, Snapshot
from gpufleet_schemas import Node


class MachinesRead(NamedTuple):
    clusters: Sequence[ClusterRead]
    dead: Set[str]
    """The nodes that are listed as deleted, and the clusters whose every node's going is accounted for."""


def read_machines(
    reader: Reader,
    listing: Sequence[Machine],
    second_reader: Callable[[], Reader],
    previous: Snapshot,
    managed: Set[str | None],
    elsewhere: Elsewhere | None,
    declared: Container[str],
) -> MachinesRead:
    """`managed` has the instance ids of the managed clusters' nodes. The config sizes `declared` groups."""
    own = [held for held in previous.values() if held.cluster.kind in MACHINE_KINDS]
    machines = {each.instance_id: each for each in listing}

    def is_listed(node: Packed[Node]) -> bool:
        return node.instance_id in machines or node.instance_id in managed

    def is_accounted_for(node: Packed[Node]) -> bool:
        return node.state == "terminating" or is_listed(node)

    list_again = cache(lambda: second_reader().list_machines())
    # Guard: a missing machine is listed again.
    if not all(is_listed(node) for held in own for node in held.nodes.values()):
        machines |= {each.instance_id: each for each in list_again()}
    dead = {id for id, each in machines.items() if each.dead}
    live = [each for id, each in machines.items() if id not in dead and id not in managed]
    known = Known(previous, elsewhere=elsewhere)
    clusters = reader.read_machines(live, known)
    sized = (g for held in own for g in held.groups.values() if g.desired_nodes is not None)
    pools = {group.id for group in sized if group.id not in declared}

    def missing_pools(reads: Sequence[ClusterRead]) -> int:
        return len(pools - {g.id for read in reads for g in read.groups if g.desired_nodes is not None})

    # Guard: a missing pool is listed again.
    if missing_pools(clusters):
        list_again()  # A reader knows owners only after its own listing.
        clusters = min(clusters, second_reader().read_machines(live, known), key=missing_pools)
    gone = dead | known.left_to_others
    ended = {node.id for held in own for node in held.nodes.values() if node.instance_id in gone}
    # A cluster that is made from tags comes and goes with its nodes.
    emptied = {
        held.cluster.id for held in own if held.nodes and all(map(is_accounted_for, held.nodes.values()))
    }
    return MachinesRead(clusters, ended | emptied)
