"""The figures by brute force: hour by hour, from what each sync saw. It shares no logic with the SQL."""

import math
from collections import defaultdict
from fractions import Fraction

from gpufleet_schemas import Cluster, Group, Node
from tests.history.story import HOUR

OF_A_CLUSTER = {"cloud", "account", "region", "cluster", "day"}


def known_at(site, time):
    return next((seen.records for seen in reversed(site.seen) if seen.time <= time), {})


def is_observed(site, cluster_id, time):
    """A read that proves a cluster gone is also its next read."""
    reads, present = [], False
    for seen in site.seen:
        if cluster_id in seen.read or (present and cluster_id not in seen.records):
            reads.append(seen)
        present = cluster_id in seen.records
    last = [read for read in reads if read.time <= time][-1]
    following = next((read for read in reads if read.time > time), None)
    interval = min(last.interval, (following or last).interval)
    in_time = following is not None and following.time - last.time <= 3 * interval
    return in_time or time < last.time + interval


def key_of(by, time, cluster, member=None):
    labels = cluster.labels | getattr(member, "labels", {})
    values = dict(cluster) | {f"label:{key}": value for key, value in labels.items()}
    values |= {"cluster": cluster.name, "day": str(time.date())}
    if member:
        values["group"] = member.name if isinstance(member, Group) else member.group
        values |= {"gpu_model": member.gpu_model, "owner": getattr(member, "owner", cluster.owner)}
    return tuple(values.get(name) for name in by)


def hours(since, until):
    return [since + HOUR * n for n in range((until - since) // HOUR)]


def is_held(node):
    return node.state in ("ready", "maintenance", "failed") or (
        node.state == "provisioning" and node.instance_id
    )


class Oracle:
    def __init__(self, story, since, until, by):
        self.by, self.now = by, story.now
        self.sums = defaultdict(lambda: defaultdict(float))
        self.clusters = {name: defaultdict(set) for name in ("gpu-hours", "shortfall", "reliability")}
        self.watched, self.repairs, self.lost = defaultdict(list), defaultdict(list), {}
        times = hours(since, min(until, story.now))
        days = {time.date() for time in times for site in story.sites if known_at(site, time)}
        for site in story.sites:
            baseline = next((seen for seen in site.seen if seen.records), None)
            for time in times:
                before = baseline and time < baseline.time and ("day" not in by or time.date() in days)
                records = baseline.records if before else known_at(site, time)
                for cluster in (record for record in records.values() if isinstance(record, Cluster)):
                    observed = not before and is_observed(site, cluster.id, time)
                    members = [r for r in records.values() if getattr(r, "cluster_id", None) == cluster.id]
                    self.count_hour(time, cluster, [] if before else members, observed)
            for incident in site.incidents.values():
                if since <= incident.opened_at < until:
                    self.count_incident(site, incident)

    def touch(self, report, key, time, cluster):
        self.clusters[report][key].add((cluster.id, time.date() if "day" in self.by else None))
        return self.sums[key]

    def count_hour(self, time, cluster, members, observed):
        self.watched[cluster.id, time.date() if "day" in self.by else None].append(observed)
        for report in self.clusters if OF_A_CLUSTER.issuperset(self.by) else ():
            self.touch(report, key_of(self.by, time, cluster), time, cluster)
        ready = [member for member in members if isinstance(member, Node) and member.state == "ready"]
        for member in members:
            key = key_of(self.by, time, cluster, member)
            if isinstance(member, Group):
                sums = self.touch("shortfall", key, time, cluster)
                if member.desired_nodes is not None and member.gpus_per_node is not None:
                    is_over = member.state == "terminating" or (member.capacity_ends_at or self.now) <= time
                    wants = cluster.state not in ("provisioning", "terminating") and not is_over
                    missing = wants * member.desired_nodes - sum(node.group == member.name for node in ready)
                    sums["short"] += observed * max(0, missing) * member.gpus_per_node
            elif is_held(member) and member.gpu_count != 0:
                sums = self.touch("gpu-hours", key, time, cluster)
                sums["held"] += observed * (member.gpu_count or 0)
                sums["uncounted"] += observed * (member.gpu_count is None)
                if member in ready and member.gpu_count:
                    sums["ready"] += observed * member.gpu_count
                    self.touch("reliability", key, time, cluster)["node_hours"] += observed

    def count_incident(self, site, incident):
        time, cluster_id = incident.opened_at, incident.cluster_id
        down = sum(is_observed(site, cluster_id, t) for t in hours(time, incident.closed_at or self.now))
        self.lost[incident.incident_id] = None if incident.gpu_count is None else incident.gpu_count * down
        if incident.gpu_count and incident.kind != "found":
            place = site.opened_in[incident.incident_id]
            was, now = (site.seen[n].records.get(incident.node_id) for n in (place - 1, place))
            labels = (now if now and now.instance_id == was.instance_id else was).labels  # the lost machine's
            cluster = known_at(site, time).get(cluster_id)
            cluster = cluster or next(s.records[cluster_id] for s in site.seen if cluster_id in s.records)
            node = Node(**dict(incident), id="lost", cloud="", account="", state="", labels=labels)
            key = key_of(self.by, time, cluster, node)
            self.touch("reliability", key, time, cluster)
            self.repairs[key].append(incident.repair_minutes)

    def report(self, name):
        """Each row's values by its key."""
        clusters = self.clusters[name] if self.by else {(): self.clusters[name][()]}
        figures = {"gpu-hours": self.gpu_hours, "shortfall": self.shortfall, "reliability": self.reliability}
        rows = {}
        for key, touched in clusters.items():
            watched = [observed for cluster in touched for observed in self.watched[cluster]]
            rows[key] = [*figures[name](key), sum(watched) / len(watched) if watched else None]
            if name == "gpu-hours":
                rows[key].append(self.sums[key]["uncounted"])
        return rows

    def gpu_hours(self, key):
        held, ready, uncounted = (self.sums[key][name] for name in ("held", "ready", "uncounted"))
        return [None] * 3 if uncounted and not held else [held, ready, ready / held if held else None]

    def shortfall(self, key):
        return [self.sums[key].get("short")]

    def reliability(self, key):
        days, incidents = self.sums[key]["node_hours"] / 24, len(self.repairs[key])
        repairs = sorted(minutes for minutes in self.repairs[key] if minutes is not None)
        ranks = (math.ceil(Fraction(percent, 100) * len(repairs)) for percent in (50, 90))
        percentiles = [repairs[rank - 1] if repairs else None for rank in ranks]
        return [incidents, days, 1000 * incidents / days if days else None, *percentiles]
