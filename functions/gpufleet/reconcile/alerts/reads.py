"""`sync.stale`: one alert for each cause that keeps gpufleet from reading."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpufleet.model.head import OpenAlert, Reads, ReadStatus
from gpufleet.model.observation import Lockout
from gpufleet.reconcile.alerts.steps import Step, raised, resolved
from gpufleet.reconcile.events import Context
from gpufleet.support.values import counted, distinct

_MAX_NAMED = 3
_SEVERAL = ": clusters: "


def on_failed_reads(
    context: Context, open: Sequence[OpenAlert], reads: Reads, lockout: Lockout | None
) -> Iterator[Step]:
    run, scope = context.run, str(context.run.scope)
    of_scope = {scope: reads.listing}
    of_listings = {f"{scope}: {what}": status for what, status in reads.failed_listings.items()}
    statuses = of_scope | of_listings | dict(reads.clusters)
    still_open = []
    for alert in open:
        if any(_goes_on(context, alert, statuses.get(each)) for each in _subjects(alert)):
            still_open.append(alert)
            yield Step(alert)
        else:
            summary = f"Reads of {_name_of(context, alert)} no longer fail"
            yield resolved(context, alert, summary, context.cluster(alert.subject))
    # Guard: an alert is raised once.
    told = {subject for alert in still_open for subject in _subjects(alert)}
    for subject, status in (of_scope if reads.listing.error else of_listings).items():
        if subject not in told and status.is_overdue(run.time, run.interval):
            yield from _on_listing(context, subject, status, lockout)

    # While a listing fails, its one alert speaks for its clusters.
    spoken_for = {status.error for status in of_listings.values()}
    alike: dict[str | None, dict[str, ReadStatus]] = defaultdict(dict)
    for id, status in () if reads.listing.error else reads.clusters.items():
        if status.error and status.error not in spoken_for and id not in told:
            alike[status.cause][id] = status
    for clusters in alike.values():
        if any(status.is_overdue(run.time, run.interval) for status in clusters.values()):
            yield _on_clusters(context, clusters)


def is_of_several_clusters(subject: str) -> bool:
    return _SEVERAL in subject


def _subjects(alert: OpenAlert) -> Sequence[str]:
    return alert.covers or [alert.subject]


def _goes_on(context: Context, alert: OpenAlert, status: ReadStatus | None) -> bool:
    """A cluster that was read since, and has only just failed again, keeps no alert open."""
    if status is None or status.failing_since is None:
        return False
    return status.failing_since <= alert.raised_at or status.is_overdue(
        context.run.time, context.run.interval
    )


def _on_listing(
    context: Context, subject: str, status: ReadStatus, lockout: Lockout | None
) -> Iterator[Step]:
    name, data = subject, dict[str, Any](subject=subject, reason=status.error)
    if lockout:
        if lockout.is_spoken_for:
            return
        name = f"{_account(context)}, in any region"
        data |= {"clusters": lockout.clusters, "owners": lockout.owners}
    yield raised(context, "sync.stale", f"Cannot read {name}: {status.error}", None, "critical", **data)


def _on_clusters(context: Context, clusters: Mapping[str, ReadStatus]) -> Step:
    (id, first), names = next(iter(clusters.items())), distinct(each.name for each in clusters.values())
    # A cluster that has never been read has no record to take these from.
    data: dict[str, Any] = {"reason": first.error, "clusters": names}
    if len(clusters) == 1:
        data |= {"subject": id, "cluster_id": id, "cluster_name": first.name}
        summary = f"Cannot read cluster {first.name or id}: {first.error}"
        return raised(context, "sync.stale", summary, context.cluster(id), "critical", **data)
    scope, known = context.run.scope, (context.known[id] for id in clusters if id in context.known)
    data |= {
        "subject": f"{scope}{_SEVERAL}{first.cause}",
        "owners": distinct(record.owner for held in known for record in held),
    }
    summary = f"Cannot read {_listed(names, len(clusters))} in {scope}: {first.error}"
    return raised(context, "sync.stale", summary, None, "critical", clusters, **data)


def _account(context: Context) -> str:
    return f"{context.run.scope.cloud} account {context.run.scope.account}"


def _name_of(context: Context, alert: OpenAlert) -> str:
    if alert.summary.startswith(f"Cannot read {_account(context)}"):
        return _account(context)
    if alert.covers:
        return f"{_listed(alert.clusters, len(alert.covers))} in {context.run.scope}"
    is_cluster = not alert.subject.startswith(str(context.run.scope))
    return f"cluster {', '.join(alert.clusters) or alert.subject}" if is_cluster else alert.subject


def _listed(names: Sequence[str], count: int) -> str:
    shown = names[:_MAX_NAMED]
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return counted(count, "cluster") + (f" ({', '.join(shown)}{more})" if shown else "")
