"""Which node is which."""

import pytest

from gpufleet.reconcile.identity import keep_first_ids
from tests.reconcile.scene import cluster, snapshot

# Successive reads, each giving the nodes of the clusters c and d; then what must come of the last.
READS = {
    "the same id is the same node": ([("a", ""), ("a@x", "")], ["c/a@x"]),
    "the same machine keeps its first id": ([("a@m", ""), ("b@m", "")], ["c/a@m as b"]),
    "it keeps it in another cluster": ([("a@m", ""), ("", "b@m")], ["d/a@m as b"]),
    "an alias outlives its machine": ([("a@m", ""), ("b@m", ""), ("b@n", "")], ["c/a@n as b"]),
    "an id is matched before a machine": ([("a@m", ""), ("a@n b@m", "")], ["c/a@n", "c/b@m"]),
    "slots with no machine are not alike": ([("a@-", ""), ("b@-", "")], ["c/b@None"]),
    "listed twice, it stays where it was": ([("", "a"), ("a", "a")], ["d/a@a"]),
    "listed twice under two ids": ([("a@m", ""), ("a@m", "b@m")], ["c/a@m"]),
    "a new node listed twice counts once": ([("", ""), ("a", "a")], ["c/a@a"]),
}


@pytest.mark.parametrize("case", READS)
def test_identity(case):
    reads, expected = READS[case]
    known = {}
    for in_c, in_d in reads:
        known = keep_first_ids(known, snapshot(cluster(in_c), cluster(in_d, id="d")))
    assert [
        f"{id}/{node.id}@{node.instance_id}" + (f" as {node.alias_id}" if node.alias_id else "")
        for id, held in known.items()
        for node in held.nodes.values()
    ] == expected
