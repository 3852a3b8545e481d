from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from gpufleet.config.subscription import SEVERITIES
from gpufleet.delivery.filter import EventFilter, sample_event
from gpufleet_schemas.events import EVENT_NAMES, RESOLUTIONS

NOW = datetime(2027, 1, 1, tzinfo=UTC)
ALERTS_AND_RESOLUTIONS = {*RESOLUTIONS, *RESOLUTIONS.values()}


def some(*values):
    return st.lists(st.sampled_from(values), max_size=2)


filters = st.builds(
    EventFilter,
    events=some(*EVENT_NAMES, "alerts", "critical", "*", "node.*", "*.removed"),
    min_severity=st.sampled_from([None, *SEVERITIES]),
    clouds=some("aws", "yandex"),
    clusters=some("train", "tune"),
    owners=some("vision", "robots", "speech"),
)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({}, set(EVENT_NAMES)),
        (
            {"events": "*.removed"},
            {"cluster.removed", "group.removed", "node.removed", "reservation.removed"},
        ),
        (
            {"events": ["gpufleet.Node.Failed", "group.short"]},
            {"node.failed", "group.short", "group.restored"},
        ),
        ({"events": ["alerts", "critical"]}, ALERTS_AND_RESOLUTIONS | {"cluster.changed"}),
        (
            {"events": "critical"},
            {"cluster.changed", "group.short", "group.restored", "sync.stale", "sync.recovered"}
            | {"cluster.incident", "cluster.incident_resolved"},
        ),
        ({"events": "node.*", "min_severity": "warning", "clouds": "aws"}, {"node.failed"}),
        ({"events": "sync.*", "min_severity": "critical"}, {"sync.stale", "sync.recovered"}),
        (
            {"min_severity": "warning", "clusters": "tune", "clouds": ["yandex", "gcp"]},
            {"node.failed", "cluster.incident", "cluster.incident_resolved"}
            | {"maintenance.scheduled", "maintenance.resolved"},
        ),
        (
            {"events": "alerts", "min_severity": "warning", "owners": "vision"},
            {"cluster.incident", "cluster.incident_resolved"},
        ),
        ({"events": "*", "clouds": "oci"}, set()),
    ],
)
def test_the_bus_delivers_exactly_what_the_filter_matches(story, route, keys, names):
    wanted = EventFilter(**keys)
    # One of each kind that a filter can tell apart, which keeps the emulator quick.
    events = {(e.name, e.data.severity, e.data.clusters, e.data.owners): e for e in story.events}.values()
    matched = list(filter(wanted.matches, events))
    assert {event.name for event in matched} == names
    sample = sample_event(wanted, NOW)
    assert route(wanted.pattern(), [*events, sample]) == {event.id for event in [*matched, sample]}


@settings(deadline=None, database=None)
@given(wanted=filters)
def test_whoever_gets_an_alert_gets_its_resolution(story, wanted):
    matched = list(filter(wanted.matches, story.events))
    raised = {event.data.alert_id for event in matched if event.name in RESOLUTIONS}
    assert raised <= {event.data.alert_id for event in matched if event.name in RESOLUTIONS.values()}


@settings(deadline=None, database=None)
@given(wanted=filters)
def test_a_sample_matches_its_filter_and_passes_for_nothing_real(story, wanted):
    sample = sample_event(wanted, NOW)
    data = sample.data
    assert wanted.matches(sample)
    assert data.test and data.summary.startswith("TEST")
    assert (data.record, data.baseline, data.alert_id, data.incident_id) == (None, None, None, None)
    assert all(sample.source != real.source and sample.sequence < real.sequence for real in story.events)


def test_a_sample_is_no_alert_and_no_louder_than_it_must_be():
    sample = sample_event(EventFilter(events="cluster.incident"), NOW)
    assert (sample.name, sample.data.severity) == ("cluster.incident_resolved", "info")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"events": "node.faild"}, "did you mean 'node.failed'"),
        ({"events": "nodes.*"}, "unknown event 'nodes.*'"),
        ({"min_severity": "warn"}, "did you mean 'warning'"),
        ({"clouds": "yandx"}, "did you mean 'yandex'"),
        ({"cluster": "train"}, "did you mean 'clusters'"),
        ({"clusters": "train-*"}, "write whole names"),
        ({"owners": " "}, "write whole names"),
    ],
)
def test_what_would_silently_match_nothing_is_an_error(keys, message):
    with pytest.raises(ValidationError) as error:
        EventFilter(**keys)
    assert message in str(error.value)
