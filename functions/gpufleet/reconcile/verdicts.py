"""Lays outside evidence over what the cloud's API says.

A reported fault makes its machine `failed` until the machine has been rebooted, has left its node, or is
reported healthy. Evidence counts by its own time, so a repeat or a late arrival changes nothing.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from datetime import datetime, timedelta

from gpufleet.model.clock import Leap
from gpufleet.model.evidence import KEPT_FOR, Evidence, Loan, Verdict
from gpufleet.model.head import Health
from gpufleet.model.observation import Run
from gpufleet.model.snapshot import Packed, Snapshot, packed, with_nodes
from gpufleet_schemas import Incident, Node

Verdicts = Mapping[str, Verdict]
"""By instance id."""

# Where a cluster reboots its own nodes, one that is ready this long after asking was rebooted unseen.
_LONGEST_REBOOT = timedelta(minutes=30)
_SEEN_BY = " (seen by "


def news_in(evidence: Iterable[Evidence], verdicts: Verdicts, now: datetime) -> list[Evidence]:
    """What the verdicts have yet to take in, oldest first."""

    def is_news(each: Evidence) -> bool:
        known = verdicts.get(each.instance_id)
        # Guard: evidence that is older than the last word on its machine is ignored.
        return (known is None or each.time > known.time) and now - each.time < KEPT_FOR

    return sorted(filter(is_news, evidence), key=lambda each: each.time)


def taken_in(last: Health, news: Iterable[Evidence]) -> Verdicts:
    result, down = dict(last.verdicts), {each.instance_id for each in last.incidents}
    for each in news:
        known = result.get(each.instance_id)
        is_in_repair = known.is_in_repair if known and known.fault else each.instance_id in down
        result[each.instance_id] = Verdict(each.time, each.fault, each.asks_reboot, is_in_repair)
    return result


def reviewed(
    run: Run, verdicts: Verdicts, snapshot: Snapshot, observed: Set[str], leap: Leap | None
) -> Verdicts:
    """The verdicts once the cloud has said how their machines are. `snapshot` has none laid over it yet."""
    nodes = {node.instance_id: node for node in _judged(snapshot, verdicts)}
    # A verdict that a wrong clock let expire would let its evidence in again.
    result, trusted_time = {}, leap.start if leap and leap.start else run.time
    for machine, verdict in verdicts.items():
        node = nodes.get(machine)
        if node is None or verdict.fault is None:
            if trusted_time - verdict.time < KEPT_FOR:
                result[machine] = verdict
        elif node.cluster_id not in observed:
            result[machine] = verdict
        elif node.state != "ready":
            result[machine] = replace(verdict, is_in_repair=True)
        else:
            is_mended = verdict.is_in_repair or _was_rebooted_unseen(run, verdict, node, snapshot)
            result[machine] = Verdict(max(run.time, verdict.time)) if is_mended else verdict
    return result


def with_repairs(verdicts: Verdicts, incidents: Iterable[Incident], now: datetime) -> Verdicts:
    """Notes the machines that are back, so that a late report of the same fault opens no second incident."""
    repaired = (each for each in incidents if each.closed_at and not each.replacement_node_id)
    back = {each.instance_id: verdicts.get(each.instance_id) for each in repaired if each.instance_id}
    ended = (machine for machine, last in back.items() if last is None or not (last.fault or last.time > now))
    return {**verdicts, **dict.fromkeys(ended, Verdict(now))}


def with_faults(snapshot: Snapshot, verdicts: Verdicts) -> Snapshot:
    failed = [
        packed(node.record().model_copy(update={"state": "failed", "state_reason": fault}))
        for node in _judged(snapshot, verdicts)
        if node.state not in ("terminating", "stopped") and (fault := verdicts[node.instance_id or ""].fault)
    ]
    return with_nodes(snapshot, failed) if failed else snapshot


def with_loans(read: Snapshot, loans: Mapping[str, Loan]) -> Snapshot:
    """A node that its cloud calls ready is as Kubernetes sees it. What the cloud says otherwise stands."""
    lent = {id: (lender, each) for lender, loan in loans.items() for id, each in loan.unwell.items()}
    changed = []
    for node in (node for held in read.values() for node in held.nodes.values()):
        # An adapter whose health call fails keeps the last state, which may have been a loan.
        was_lent = node.state in ("failed", "maintenance") and _is_lent(node)
        if was_lent or (node.state == "ready" and node.instance_id in lent):
            update: dict[str, str | None] = {"state": "ready", "state_reason": None}
            if node.instance_id in lent:
                lender, (state, reason) = lent[node.instance_id]
                update = {"state": state, "state_reason": f"{reason or state}{_SEEN_BY}{lender})"}
            changed.append(packed(node.record().model_copy(update=update)))
    return with_nodes(read, changed) if changed else read


def _is_lent(node: Packed[Node]) -> bool:
    return _SEEN_BY.encode() in node.line and _SEEN_BY in (node.record().state_reason or "")


def _judged(snapshot: Snapshot, verdicts: Verdicts) -> Iterable[Packed[Node]]:
    clusters = snapshot.values() if verdicts else ()
    return (node for held in clusters for node in held.nodes.values() if node.instance_id in verdicts)


def _was_rebooted_unseen(run: Run, verdict: Verdict, node: Packed[Node], snapshot: Snapshot) -> bool:
    launched_at = node.record().launched_at
    if launched_at and launched_at > verdict.time:
        return True
    is_overdue = verdict.asks_reboot and run.time - verdict.time >= _LONGEST_REBOOT
    return is_overdue and run.traits.repairs_itself(snapshot[node.cluster_id].cluster.record())
