"""Reads the machines that no managed cluster holds.

Guarantee 2: if the listing lacks a known machine, it is made again, and whatever either saw is kept.
"""

from collections.abc import Callable, Sequence, Set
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
) -> MachinesRead:
    """`managed` has the instance ids of the managed clusters' nodes."""
    own = [held for held in previous.values() if held.cluster.kind in MACHINE_KINDS]
    machines = {each.instance_id: each for each in listing}

    def is_accounted_for(node: Packed[Node]) -> bool:
        return node.state == "terminating" or node.instance_id in machines or node.instance_id in managed

    # Guard: a missing machine is listed again.
    if not all(is_accounted_for(node) for held in own for node in held.nodes.values()):
        machines |= {each.instance_id: each for each in second_reader().list_machines()}
    dead = {id for id, each in machines.items() if each.dead}
    live = [each for id, each in machines.items() if id not in dead and id not in managed]
    known = Known(previous, elsewhere=elsewhere)
    clusters = reader.read_machines(live, known)
    gone = dead | known.left_to_others
    ended = {node.id for held in own for node in held.nodes.values() if node.instance_id in gone}
    # A cluster that is made from tags comes and goes with its nodes.
    emptied = {
        held.cluster.id for held in own if held.nodes and all(map(is_accounted_for, held.nodes.values()))
    }
    return MachinesRead(clusters, ended | emptied)
