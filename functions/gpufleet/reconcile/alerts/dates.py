"""`capacity.expiring` and `maintenance.scheduled`: warnings of what is to come."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from gpufleet.model.head import OpenAlert
from gpufleet.model.snapshot import Packed, PackedCluster, groups_by_id
from gpufleet.reconcile.alerts.steps import Step, in_words, raised, resolved
from gpufleet.reconcile.events import Context, reservation_in_words
from gpufleet.reconcile.groups import group_of, is_staying
from gpufleet.support.values import counted, distinct, only
from gpufleet_schemas import Group, Node, Reservation


def on_capacity_ends(context: Context, open: Sequence[OpenAlert]) -> Iterator[Step]:
    """A date that moves resolves the alert, and the new one is warned of in its turn.

    A reservation and the groups that end with it have one alert: its own, unless one of theirs came first.
    """
    run, groups, told = context.run, groups_by_id(context.current), set()
    for alert in open:
        step = _review_capacity(context, alert, groups)
        told |= {alert.subject} if step.open else set()
        yield step

    def is_near(time: datetime) -> bool:
        return time - run.time <= run.warn_before

    ending = {id: g for id, g in groups.items() if g.capacity_ends_at and is_near(g.capacity_ends_at)}
    spoken_for = set[str]()
    for id, reservation in context.reservations.items():
        alike = {
            key: g for key, g in ending.items() if context.current[g.cluster_id].ends_with(g, reservation)
        }
        spoken_for |= alike.keys()
        ends_at = reservation.ends_at
        if ends_at and reservation.state != "ended" and told.isdisjoint({id, *alike}):
            # A group may end a little before its reservation, and the one warning goes by the first of them.
            first = min([ends_at, *(group.capacity_ends_at or ends_at for group in alike.values())])
            if is_near(first) and first > run.time:
                yield _raise_for_reservation(context, reservation, ends_at, list(alike.values()))
    for id, packed in ending.items():
        ends_at, held = packed.capacity_ends_at, context.current[packed.cluster_id]
        if ends_at and id not in told | spoken_for and not held.is_ending(packed.name or "", run.time):
            group = packed.record()
            summary = f"{_capacity_in_words(group)} ends on {in_words(ends_at)}"
            yield raised(context, "capacity.expiring", summary, group, "warning", due_at=ends_at)


def _review_capacity(context: Context, alert: OpenAlert, groups: Mapping[str, Packed[Group]]) -> Step:
    id, reservation = alert.subject, context.reservations.get(alert.subject)
    ends_at = reservation.ends_at if reservation else groups[id].capacity_ends_at if id in groups else None
    is_over = ends_at and alert.raised_at + context.waited(alert.raised_at) >= ends_at
    is_over = is_over or (reservation is not None and reservation.state == "ended")
    if ends_at and ends_at == alert.due_at and not is_over:
        return Step(alert)
    subject = reservation or context.previous_reservations.get(id)
    record = subject or (groups.get(id) or groups_by_id(context.previous)[id]).record()
    if is_over:
        outcome = "has ended"
    elif ends_at:
        outcome = f"now ends on {in_words(ends_at)}"
    else:
        outcome = "no longer has an end" if reservation else "is gone" if subject else "is no longer in use"
    return resolved(context, alert, f"{_capacity_in_words(record)} {outcome}", record, due_at=ends_at)


def _capacity_in_words(record: Group | Reservation) -> str:
    if isinstance(record, Reservation):
        return reservation_in_words(record)
    return f"The capacity of group {record.name} of {record.cluster_name}"


def _raise_for_reservation(
    context: Context, reservation: Reservation, ends_at: datetime, alike: Sequence[Packed[Group]]
) -> Step:
    nodes = [node for node in context.users_of(reservation) if node.id in context.nodes]
    places = {*map(group_of, nodes), *((group.cluster_id, group.name or "") for group in alike)}
    users = [(context.current[id], name) for id, name in sorted(places)]
    names = distinct(f"{name} of {held.cluster.name or held.cluster.id}" for held, name in users)
    summary = f"{reservation_in_words(reservation)} ends on {in_words(ends_at)}"
    summary += f"; it is used by {', '.join(names)}" if names else ""
    owners = [reservation.owner, *(held.cluster.owner for held, _ in users)]
    owners += (node.owner for held, name in users for node in held.nodes.values() if node.group == name)
    data = {
        "due_at": ends_at,
        "clusters": distinct(held.cluster.name for held, _ in users),
        "owners": distinct(owners),
        "group": only(distinct(name for _, name in users)),
    }
    covers = (held.groups[name].id for held, name in users if name in held.groups)
    return raised(context, "capacity.expiring", summary, reservation, "warning", covers, **data)


def on_maintenance(context: Context, open: Sequence[OpenAlert]) -> Iterator[Step]:
    """One alert for a cluster. It gives way to another once the next day is one that it did not name."""
    told = set()
    for alert in open:
        dates = [time for time, _ in _scheduled(context.current.get(alert.subject))]
        coming = next((time for time in dates if time > context.run.time), None)
        if dates and (coming is None or str(coming.date()) in alert.covers):
            told.add(alert.subject)
            yield Step(alert)
        else:
            name = context.known[alert.subject].cluster.name or alert.subject
            outcome = "has new dates" if dates else "is over or called off"
            summary = f"The maintenance of cluster {context.cluster_in_words(name)} {outcome}"
            yield resolved(context, alert, summary, context.cluster(alert.subject))
    for id, held in context.current.items():
        if id not in told and (due := [each for each in _scheduled(held) if each[0] > context.run.time]):
            yield _raise_maintenance(context, held, due)


def _scheduled(held: PackedCluster | None) -> list[tuple[datetime, Packed[Node]]]:
    nodes = held.nodes.values() if held else ()
    due = ((node.maintenance_at, node) for node in nodes if node.maintenance_at and is_staying(node))
    return sorted(due, key=lambda each: each[0])


def _raise_maintenance(
    context: Context, held: PackedCluster, due: Sequence[tuple[datetime, Packed[Node]]]
) -> Step:
    first, last, gpus = due[0][0], due[-1][0], sum(node.gpu_count or 0 for _, node in due)
    when = f"on {in_words(first)}" if first == last else f"from {in_words(first)} to {in_words(last)}"
    summary = (
        f"Cluster {context.cluster_in_words(held.cluster.name or held.cluster.id)} has maintenance of "
        f"{counted(len(due), 'node')} ({counted(gpus, 'GPU')}) {when}"
    )
    owners = distinct([held.cluster.owner, *(node.owner for _, node in due)])
    days = distinct(str(time.date()) for time, _ in due)
    data = {"due_at": first, "gpus_affected": gpus, "owners": owners}
    return raised(
        context, "maintenance.scheduled", summary, context.cluster(held.cluster.id), "warning", days, **data
    )
