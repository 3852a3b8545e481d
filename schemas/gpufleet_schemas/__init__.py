"""Typed models of gpufleet's records and events. Needs pydantic alone."""

from gpufleet_schemas.events import Baseline, Change, Event, EventData, Incident, Replaced, parse_event
from gpufleet_schemas.records import Cluster, Group, Node, Record, Reservation

__all__ = [
    "Baseline",
    "Change",
    "Cluster",
    "Event",
    "EventData",
    "Group",
    "Incident",
    "Node",
    "Record",
    "Replaced",
    "Reservation",
    "parse_event",
]
