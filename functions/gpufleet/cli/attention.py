"""What in a status needs a person, as one line for each cause."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from gpufleet.cli.output import some_of
from gpufleet.inventory.alerts import AlertRow
from gpufleet.inventory.status import Broken, ScopeStatus, Short, Status, Upcoming
from gpufleet.model.kinds import UNCLUSTERED
from gpufleet.support.values import counted, distinct

T = TypeVar("T")

_MAX_NAMED = 2


class Line(NamedTuple):
    what: str
    time: datetime | None = None
    alerts: Sequence[AlertRow] = ()
    """The open alerts that it stands for."""
    is_critical: bool = False
    """Even without an alert that is."""
    gpus: float = 0

    @property
    def severity(self) -> str:
        is_critical = self.is_critical or any(alert.severity == "critical" for alert in self.alerts)
        return "critical" if is_critical else "warning"

    @property
    def text(self) -> str:
        names = distinct(alert.name + ", silenced" * alert.silenced for alert in self.alerts)
        return self.what + (f" [{'; '.join(names)}]" if names else "")


def lines_of(status: Status) -> tuple[list[Line], list[Line]]:
    """What is wrong now, worst first, and what is coming up, soonest first. Each open alert is in one."""
    coming = [_coming(each, status.alerts) for each in status.upcoming]
    wrong = [*_of_clusters(status), *_of_stale_scopes(status), *_of_the_setup(status)]
    told = {alert.alert_id for line in (*wrong, *coming) for alert in line.alerts}
    wrong += (
        Line(each.summary, each.raised_at, [each]) for each in status.alerts if each.alert_id not in told
    )
    wrong.sort(key=lambda line: (line.severity != "critical", -line.gpus, line.time or status.time))
    return wrong, coming


def _of_clusters(status: Status) -> Iterator[Line]:
    """A dead rack is its failed nodes, a short group and two alerts, which are all one line."""
    broken = _grouped(status.broken, lambda each: each.cluster_id)
    short = _grouped(status.short, lambda each: each.cluster_id)
    alerts = _grouped(status.alerts, lambda each: (each.name, each.subject))
    for id in {**broken, **short}:
        incidents = alerts["cluster.incident", id]
        about = [*incidents, *(alert for each in short[id] for alert in alerts["group.short", each.group_id])]
        members: list[Broken | Short] = [*broken[id], *short[id]]
        nodes = [each for each in broken[id] if each.record_type == "node"]
        parts = [f"failed{_because([each])}" for each in broken[id] if each.record_type == "cluster"]
        is_failed = bool(parts)
        if nodes:
            parts.append(_failed_nodes(nodes))
        elif incidents:  # Its nodes were lost without being seen to fail.
            told = (each.summary.removeprefix(f"Cluster {members[0].cluster_name} ") for each in incidents)
            parts += (each.removeprefix(f"({members[0].scope}) ") for each in told)
        parts += (
            f"{each.group} has {each.ready_nodes:,} of {each.desired_nodes:,} ready" for each in short[id]
        )
        name = _placed(members[0].cluster_name or id, members[0])
        times = [*(each.since for each in members), *(alert.raised_at for alert in about)]
        gpus = max(sum(each.gpus or 0 for each in part) for part in (nodes, short[id]))
        yield Line(
            f"{name}: {'; '.join(parts)}", min(filter(None, times), default=None), about, is_failed, gpus
        )


def _placed(name: str, about: Broken | Short | Upcoming) -> str:
    return f"{name} ({about.scope if name == UNCLUSTERED else about.cloud}{', stale' * about.stale})"


def _failed_nodes(nodes: Sequence[Broken]) -> str:
    if len(nodes) <= _MAX_NAMED:
        return f"{' and '.join(each.name or each.id for each in nodes)} failed{_because(nodes)}"
    gpus = sum(each.gpus or 0 for each in nodes)
    return f"{len(nodes):,} nodes{_with_gpus(gpus)} failed{_because(nodes)}"


def _with_gpus(gpus: float) -> str:
    return f" ({counted(gpus, 'GPU')})" if gpus else ""


def _because(broken: Sequence[Broken]) -> str:
    reasons = [reason for reason, _ in Counter(each.reason for each in broken if each.reason).most_common()]
    others = f" (and {counted(len(reasons) - 1, 'other reason')})" if len(reasons) > 1 else ""
    return f": {reasons[0]}{others}" if reasons else ""


def _of_stale_scopes(status: Status) -> Iterator[Line]:
    alerts = _grouped(status.alerts, lambda each: (each.name, each.scope))
    stale = _grouped((each for each in status.scopes if each.stale), lambda each: tuple(each.errors[:1]))
    for scopes in stale.values():
        gpus, first = sum(each.stale_gpus for each in scopes), scopes[0]
        name = f"{first.scope} is" if len(scopes) == 1 else f"{len(scopes):,} scopes are"
        why = first.errors[0] if first.errors else _why_stale(scopes)
        yield Line(
            f"{name} stale{_with_gpus(gpus)}: {why}",
            min((each.complete_at for each in scopes if each.complete_at), default=None),
            [alert for each in scopes for alert in alerts["sync.stale", each.scope]],
            gpus=gpus,
        )


def _why_stale(scopes: Sequence[ScopeStatus]) -> str:
    if any(each.overdue for each in scopes):
        return "not synced lately. Run `gpufleet sync`, or see why the schedule has stopped."
    return "the last read lacked some records, which are kept until their absence is confirmed."


def _of_the_setup(status: Status) -> Iterator[Line]:
    for spots in _grouped(status.blind_spots, lambda each: (each.what, each.operation, each.fix)).values():
        spot, where = spots[0], spots[0].scope if len(spots) == 1 else f"{len(spots):,} scopes"
        yield Line(f"Blind spot in {where}: {spot.what} without {spot.operation}. {spot.fix}")
    if unpublished := sum(each.unpublished for each in status.scopes):
        yield Line(f"{counted(unpublished, 'event')} unpublished. `gpufleet resend` says why.")
    for each in status.scopes:
        if not each.configured:
            yield Line(f"{each.scope} is not in this config. To end it: `gpufleet retire {each.scope}`")
    yield from (Line(f"In the config, {problem}") for problem in status.config_problems)


def _coming(due: Upcoming, alerts: Sequence[AlertRow]) -> Line:
    name = "maintenance.scheduled" if due.kind == "maintenance" else "capacity.expiring"
    what = {
        "reservation_ends": "the reservation ends for",
        "capacity_ends": f"the capacity of {due.group} ends for",
        "maintenance": "maintenance of",
    }[due.kind]
    where = _placed(due.reservation or due.cluster_name or due.subject, due)
    about = [alert for alert in alerts if alert.name == name and alert.subject in (due.subject, *due.covers)]
    size = counted(due.nodes, "node") + _with_gpus(due.gpus)
    users = f", used by {some_of(due.used_by)}" if due.used_by else ""
    return Line(f"{where}: {what} {size}{users}", due.due_at, about)


def _grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
