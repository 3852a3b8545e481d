"""The figures by brute force: hour by hour, from what each sync saw. It shares no logic with the SQL.

Filters are judged by the listings' own `Filter`, which the reports must agree with.
"""

import math
from collections import defaultdict
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple

from gpufleet.filters import Filter
from gpufleet.model.names import label_in
from gpufleet_schemas import Cluster, Group, Incident, Node
from tests.history.story import HOUR

PLACES_AND_TIMES = {"cloud", "account", "region", "cluster", "day", "week", "month"}
MEMBER_FILTERS = {"group", "node", "state", "gpu_model", "owner", "label"}


def known_at(site, time):
    return next((seen.records for seen in reversed(site.seen) if seen.time <= time), {})


def is_observed(site, cluster_id, time):
    """With no cluster, of the list of them. A read that proves a cluster gone is also its next read."""
    reads, present = [], False
    for seen in site.seen:
        is_read = cluster_id in seen.read if cluster_id else seen.listed is not None
        if is_read or (present and cluster_id not in seen.records):
            reads.append(seen)
        present = cluster_id in seen.records
    last = next((read for read in reversed(reads) if read.time <= time), None)
    if last is None:
        return False
    following = next((read for read in reads if read.time > time), None)
    interval = min(last.interval, (following or last).interval)
    in_time = following is not None and following.time - last.time <= 3 * interval
    return in_time or time < last.time + interval


def may_be_unseen(site, cluster_id, time):
    """Whether, from this time until the cluster was first listed, the list was never observed."""
    listed_at = next(seen.time for seen in site.seen if cluster_id in (seen.listed or ()))
    return not any(is_observed(site, None, each) for each in hours(time, listed_at))


def hours(since, until):
    return [since + HOUR * n for n in range((until - since) // HOUR)]


def is_held(node):
    return node.state in ("ready", "maintenance", "failed") or (
        node.state == "provisioning" and node.instance_id
    )


def is_open(incident, time, now):
    return incident.opened_at <= time < (incident.closed_at or now)


def exact(number):
    return Fraction(f"{number:.8f}")


class Hour(NamedTuple):
    """One hour of a cluster, as it was last known, or before its first read, first known."""

    site: object
    time: object
    cluster: Cluster
    observed: bool
    groups: list
    nodes: list
    outages: list
    """Each open incident, with the node that was lost."""


class Oracle:
    def __init__(self, story, since, until, by=(), **filters):
        self.story, self.settings, self.by, self.now = story, story.settings, by, story.now
        self.since, self.until, self.wanted = since, until, Filter.of(filters)
        self.filters, self.hours, self.unread = filters, [], []
        self.began = min(
            seen.time for site in story.sites for seen in site.seen if seen.records or seen.reservations
        )
        self.times = hours(since, min(until, story.now)) if until > self.began else []
        for site in story.sites:
            self.look_at(site)

    def look_at(self, site):
        first_known = {}
        for seen in site.seen:
            first_known |= {id: seen.time for id in seen.read if id not in first_known}
        for time in self.times:
            for id, first in first_known.items():
                records = known_at(site, max(time, first))
                if (cluster := records.get(id)) is None or (
                    time < first
                    and not ((cluster.created_at or time) <= time and may_be_unseen(site, id, time))
                ):
                    continue
                cluster = self.corrected(cluster)
                inside = [
                    self.corrected(r, cluster) for r in records.values() if dict(r).get("cluster_id") == id
                ]
                outages = [
                    (each, self.lost_node(site, each, cluster))
                    for each in site.incidents.values()
                    if each.cluster_id == id and time >= first and is_open(each, time, self.now)
                ]
                groups, nodes = ([r for r in inside if isinstance(r, model)] for model in (Group, Node))
                self.hours.append(
                    Hour(site, time, cluster, is_observed(site, id, time), groups, nodes, outages)
                )
            listed = next(seen.listed for seen in reversed(site.seen) if seen.listed is not None)
            for id in listed - first_known.keys():
                if time >= self.began and may_be_unseen(site, id, time) and self.may_want(site.records[id]):
                    self.unread.append((time, site.records[id]))

    def may_want(self, cluster):
        """All that is known of a cluster that has never been read is its place and its name."""
        known = {key: self.filters[key] for key in self.filters.keys() & PLACES_AND_TIMES}
        return Filter.of(known).allows_cluster(cluster)

    def corrected(self, record, cluster=None):
        """As a sync with today's config would have recorded it."""
        fields = {}
        if not isinstance(record, Group):
            fields["owner"] = self.settings.owner_in(record.labels) or (cluster and cluster.owner)
        if machine := self.settings.machine_types.get(getattr(record, "machine_type", None)):
            count = "gpu_count" if isinstance(record, Node) else "gpus_per_node"
            fields |= {count: machine.gpu_count, "gpu_model": machine.gpu_model}
        return record.model_copy(update=fields)

    def lost_node(self, site, incident: Incident, cluster):
        place = site.opened_in[incident.incident_id]
        was, now = (site.seen[n].records.get(incident.node_id) for n in (max(0, place - 1), place))
        lost = now if now and (was or now).instance_id == now.instance_id else was
        fields = {"state": (now or was).state, "instance_id": incident.instance_id}
        return self.corrected(lost.model_copy(update=fields), cluster)

    def key(self, time, cluster, member=None):
        day = time.astimezone(self.settings.zone).date()
        values = dict(cluster) | {"cluster": cluster.name, "day": str(day), "month": str(day)[:7]}
        values["week"] = str(day - timedelta(days=day.weekday()))
        if member:
            values |= {
                name: getattr(member, name) for name in ("gpu_model", "machine_type", "purchase_option")
            }
            values["group"] = member.name
        if isinstance(member, Node):
            values |= {"group": member.group, "node": member.id, "owner": member.owner}
            values["zone"] = member.zone or cluster.zone
        for name in self.by:
            if name.startswith("label:"):
                found = (label_in(getattr(each, "labels", {}), name[6:]) for each in (member, cluster))
                values[name] = next((value for value in found if value is not None), None)
        return tuple(values.get(name) for name in self.by)

    def wants(self, hour, group):
        is_over = group.state == "terminating" or (group.capacity_ends_at or self.now) <= hour.time
        is_wanted = hour.cluster.state not in ("provisioning", "terminating") and not is_over
        return is_wanted * (group.desired_nodes or 0)

    def rate(self, time, cloud, model, option):
        fitting = [
            (
                rate.cloud is not None,
                rate.purchase_option is not None,
                rate.period(self.settings.zone)[0],
                rate,
            )
            for rate in self.settings.rates
            if (rate.gpu_model, rate.cloud or cloud, rate.purchase_option or option) == (model, cloud, option)
            and rate.period(self.settings.zone)[0] <= time < rate.period(self.settings.zone)[1]
        ]
        return exact(max(fitting)[-1].per_gpu_hour) if fitting else None

    def totals(self, count):
        """Each row's sums by its key. `count(hour, add)` calls `add(member, **amounts)` for what counts."""
        sums = defaultdict(lambda: defaultdict(int))
        for hour in self.hours:

            def add(member, hour=hour, **amounts):
                row = sums[self.key(hour.time, hour.cluster, member)]
                row["seen" if hour.observed else "unseen"] += 1
                row["known"] += hour.time >= self.began
                for name, amount in amounts.items():
                    row[name] += amount

            count(hour, add)
            is_whole = PLACES_AND_TIMES.union(["kind"]).issuperset(self.by)
            if (
                is_whole
                and not MEMBER_FILTERS & self.filters.keys()
                and self.wanted.allows_cluster(hour.cluster)
            ):
                add(None)
        if not self.by:
            sums[()]["known"] += bool(self.until > self.began and self.since <= self.now)
        return sums

    def rows(self, sums, figures):
        """Each row by its key. `figures(sums)` gives those of a row that has any."""
        told = [name in PLACES_AND_TIMES for name in self.by]
        unread = {
            tuple(v if t else None for v, t in zip(self.key(*each), told, strict=True))
            for each in self.unread
        }
        rows = {}
        for key in {*sums, *(unread if "cluster" in self.by or all(told) else ())}:
            row = sums[key]
            lacks = tuple(value if t else None for value, t in zip(key, told, strict=True)) in unread
            gpu_hours = row["held"] + row["estimated"]
            coverage = (
                row["held"] / gpu_hours if gpu_hours else 1 if row["seen"] and not row["unseen"] else None
            )
            values = figures(row)
            if not (row["known"] and (row["seen"] or row["unseen"] or not lacks)):
                values = {
                    n: v if n.startswith("estimated") and row["unseen"] else None for n, v in values.items()
                }
            rows[key] = values | {"coverage": None if lacks else coverage}
        return rows

    def gpu_hours(self):
        def count(hour, add):
            held = {node.id: node for node in hour.nodes if is_held(node)}
            for node in held.values():
                if node.gpu_count != 0 and self.wanted.allows(node, hour.cluster):
                    gpus, prefix = node.gpu_count or 0, "" if hour.observed else "estimated_"
                    rate = self.rate(hour.time, node.cloud, node.gpu_model, node.purchase_option)
                    amounts = {
                        "uncounted": not gpus,
                        "unpriced": gpus * (rate is None),
                        "cost": exact(gpus) * (rate or 0),
                    }
                    add(node, **{prefix + name: amount for name, amount in amounts.items()})
                    add(node, **self.held(hour, gpus), expected=gpus * hour.observed)
                    add(node, ready=gpus * (hour.observed and node.state == "ready"))
            awaited = [
                lost.model_copy(update={"state": None})
                for incident, lost in hour.outages
                if held.keys().isdisjoint({lost.id, *hour.site.successors[incident.incident_id]})
            ]
            for lost in awaited:
                if lost.gpu_count and self.wanted.allows(lost, hour.cluster):
                    add(lost, expected=lost.gpu_count * hour.observed)
            for group in hour.groups:
                more = self.wants(hour, group) - sum(
                    n.group == group.name for n in [*held.values(), *awaited]
                )
                if more > 0 and group.gpus_per_node and self.wanted.allows(group, hour.cluster):
                    add(group, expected=more * group.gpus_per_node * hour.observed)

        def figures(row):
            def counted(name, total="held", uncounted="uncounted"):
                return row[name] if row[total] or not row[uncounted] else None

            return {
                "held_gpu_hours": counted("held"),
                "ready_gpu_hours": counted("ready"),
                "expected_gpu_hours": counted("expected"),
                "availability": row["ready"] / row["expected"] if row["expected"] else None,
                "uncounted_node_hours": row["uncounted"],
                "estimated_gpu_hours": counted("estimated", "estimated", "estimated_uncounted"),
                "unpriced_gpu_hours": counted("unpriced"),
                "priced_cost": row["cost"],
                **{
                    f"{prefix}cost": None
                    if row[f"{prefix}unpriced"] or row[f"{prefix}uncounted"]
                    else row[f"{prefix}cost"]
                    for prefix in ("", "estimated_")
                },
            }

        return self.rows(self.totals(count), figures)

    def held(self, hour, gpus):
        return {"held" if hour.observed else "estimated": gpus}

    def shortfall(self):
        def count(hour, add):
            for group in hour.groups:
                nodes = [node for node in hour.nodes if node.group == group.name]
                if self.wanted.allows(group, hour.cluster, nodes):
                    missing = max(0, self.wants(hour, group) - sum(node.state == "ready" for node in nodes))
                    add(group, **self.held(hour, sum(node.gpu_count or 0 for node in nodes if is_held(node))))
                    if group.desired_nodes is not None and group.gpus_per_node is not None:
                        add(group, sized=1, short=missing * group.gpus_per_node * hour.observed)

        return self.rows(
            self.totals(count), lambda r: {"shortfall_gpu_hours": r["short"] if r["sized"] else None}
        )

    def reliability(self):
        def count(hour, add):
            for node in hour.nodes:
                if is_held(node) and node.gpu_count and self.wanted.allows(node, hour.cluster):
                    add(node, **self.held(hour, node.gpu_count), up=hour.observed and node.state == "ready")

        def figures(row):
            incidents, days = row["opened"] or [], row["up"] / 24
            repairs = sorted(each.repair_minutes for each in incidents if each.repair_minutes is not None)
            ranks = (math.ceil(Fraction(percent, 100) * len(repairs)) for percent in (50, 90))
            median, p90 = (repairs[rank - 1] if repairs else None for rank in ranks)
            return {
                "incidents": len(incidents),
                "ready_node_days": days,
                "incidents_per_1000_node_days": 1000 * len(incidents) / days if days else None,
                "repair_minutes_median": median,
                "repair_minutes_p90": p90,
            }

        sums = self.totals(count)
        for key, incident, lost, times in self.outages():
            if times[0] == incident.opened_at and lost.gpu_count and incident.kind != "found":
                sums[key] |= {"opened": [*(sums[key]["opened"] or []), incident], "seen": 1, "known": 1}
        return self.rows(sums, figures)

    def outages(self):
        """Each wanted incident in each period that it overlaps: the key at its start there, and its hours."""
        periods = [n for n, name in enumerate(self.by) if name in ("day", "week", "month")]
        for site in self.story.sites:
            for incident in site.incidents.values():
                times = hours(incident.opened_at, incident.closed_at or self.now) or [incident.opened_at]
                by_period = defaultdict(list)
                for time in (time for time in times if self.since <= time < self.until):
                    cluster = self.corrected(
                        known_at(site, time).get(incident.cluster_id) or self.gone(site, incident)
                    )
                    lost = self.lost_node(site, incident, cluster)
                    key = self.key(time, cluster, lost)
                    by_period[tuple(key[n] for n in periods)].append((time, key, lost, cluster))
                for each in by_period.values():
                    _, key, lost, cluster = each[0]
                    if self.wanted.allows(lost, cluster):
                        yield key, incident, lost, [time for time, *_ in each]

    def gone(self, site, incident):
        """Only what the incident says is known of a cluster that went in the moment that it opened."""
        names = {"id": incident.cluster_id, "name": incident.cluster_name}
        return Cluster.model_construct(**site.scope._asdict(), **names, kind=None, native_id=None)

    def incidents(self):
        sites, rows = {id: site for site in self.story.sites for id in site.incidents}, {}
        for key, incident, lost, times in self.outages():
            site = sites[incident.incident_id]
            down = sum(
                is_open(incident, t, self.now) and is_observed(site, lost.cluster_id, t) for t in times
            )
            rows[*key, incident.incident_id] = None if lost.gpu_count is None else lost.gpu_count * down
        return rows

    def repeat_offenders(self):
        lost, by_node = self.incidents(), defaultdict(list)
        for key, incident, _, times in self.outages():
            if times[0] == incident.opened_at:
                by_node[*key, incident.node_id].append(lost[*key, incident.incident_id])
        return {
            key: {"incidents": len(each), "lost_gpu_hours": None if None in each else sum(each)}
            for key, each in by_node.items()
            if len(each) > 1
        }

    def reservations(self):
        """By key and id. Each must be listed before its start, and read whenever its scope is."""
        sums = defaultdict(lambda: defaultdict(int))
        for site, time in ((site, time) for site in self.story.sites for time in self.times):
            seen = next((seen for seen in reversed(site.seen) if seen.time <= time), None)
            for each in seen.reservations.values() if seen else ():
                each = each.model_copy(update={"owner": self.settings.owner_in(each.labels)})
                is_paid = each.state != "ended" and each.starts_at <= time < (each.ends_at or self.now)
                if is_paid and self.wanted.allows_reservation(each, {}):
                    fields = dict(each) | {"purchase_option": "reserved", "group": None}
                    row = sums[*self.key(time, each, Node.model_construct(**fields)), each.id]
                    observed = is_observed(site, None, time)
                    idle = observed * each.gpus_per_node * max(0, each.reserved_nodes - each.used_nodes)
                    row["reserved" if observed else "unseen"] += each.gpus_per_node * each.reserved_nodes
                    row["unused"] += idle
                    row["cost"] += idle * self.rate(time, each.cloud, each.gpu_model, "reserved")
        return {
            key: {
                "reserved_gpu_hours": row["reserved"],
                "used_gpu_hours": row["reserved"] - row["unused"],
                "unused_gpu_hours": row["unused"],
                "unused_cost": row["cost"],
                "coverage": row["reserved"] / (row["reserved"] + row["unseen"]),
            }
            for key, row in sums.items()
        }

    def sla(self):
        """The rows by key and line, and each node's line: the first node of those that it succeeds."""
        lines, joins, sums = {}, {}, defaultdict(lambda: defaultdict(int))
        for site in self.story.sites:
            for incident in sorted(site.incidents.values(), key=lambda each: each.opened_at):
                line = lines.setdefault(incident.node_id, incident.node_id)
                for id in site.successors[incident.incident_id] - lines.keys():
                    lines[id], joins[id] = line, incident.closed_at or self.now
        for hour in self.hours:
            down = {lost.id for _, lost in hour.outages}
            up = [
                n
                for n in hour.nodes
                if is_held(n) and n.id not in down and joins.get(n.id, hour.time) <= hour.time
            ]
            for node in [*up, *(lost for _, lost in hour.outages)]:
                if node.gpu_count != 0 and self.wanted.allows(node, hour.cluster):
                    row = sums[*self.key(hour.time, hour.cluster, node), lines.get(node.id, node.id)]
                    row["expected" if hour.observed else "unseen"] += 1
                    row["down"] += hour.observed and node.id in down
        rows = {
            key: {
                "expected_hours": row["expected"],
                "down_hours": row["down"],
                "uptime": 1 - row["down"] / row["expected"] if row["expected"] else None,
                "coverage": row["expected"] / (row["expected"] + row["unseen"]),
            }
            for key, row in sums.items()
        }
        return rows, lines
