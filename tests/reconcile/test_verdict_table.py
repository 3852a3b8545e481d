"""How outside evidence and the cloud's own word combine."""

from dataclasses import replace
from datetime import timedelta

import pytest

from gpufleet.model.evidence import Evidence
from tests.reconcile.scene import START, Scene, cluster, seen

FAILED, BACK = ["node.failed", "cluster.incident"], ["node.recovered", "cluster.incident_resolved"]
# A read comes every five minutes. `!7` brings word that a was faulty at minute 7, and `+7` healthy.
STORIES = {
    "the cloud still says ready": (["a", "a !7", "a"], FAILED),
    "the word is repeated": (["a", "a !7", "a !7", "a !12"], FAILED),
    "it is rebooted": (["a", "a !7", "a:provisioning", "a"], FAILED + BACK),
    "it is reported healthy": (["a", "a !7", "a +12"], FAILED + BACK),
    "the two words cross": (["a", "a +9", "a !7"], []),
    "it is replaced": (["a", "a !7", "a@x"], [*FAILED, "node.replaced", BACK[1]]),
    "a repeat comes after the reboot": (["a", "a !7", "a:provisioning", "a", "a !8"], FAILED + BACK),
    "the first word comes after the reboot": (
        ["a", "a:provisioning", "a", "a !7"],
        ["node.changed", FAILED[1], *BACK],
    ),
    "the first word comes after the replacement": (
        ["a", "a@x", "a@x !7"],
        ["node.replaced", FAILED[1], BACK[1]],
    ),
    "the word comes as the reboot ends": (
        ["a", "a:provisioning", "a !11"],
        ["node.changed", FAILED[1], *BACK],
    ),
    "it fails again": (["a", "a !7", "a:provisioning", "a", "a !22"], FAILED + BACK + FAILED),
    "the word comes before the machine is listed": (["", "!7", "a"], FAILED),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_events_of(story):
    reads, expected = STORIES[story]
    scene, names, evidence = Scene(), [], []
    for text in reads:
        nodes = " ".join(word for word in text.split() if word[0] not in "!+")
        for word in (word for word in text.split() if word[0] in "!+"):
            time = START + timedelta(minutes=int(word[1:]))
            evidence.append(Evidence("a", time, "Xid 79" if word[0] == "!" else None))
        commit = scene.sync(replace(seen(cluster(f"{nodes} b", 2)), evidence=evidence))
        names += [event.name for event in commit.events if event.name != "sync.baseline"]
    assert names == expected
