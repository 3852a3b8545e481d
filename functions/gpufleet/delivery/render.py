"""How an event reads in Slack and in e-mail. Text from a cloud or a user stays plain text. Pure."""

from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote

from gpufleet_schemas.events import RESOLUTIONS, Event, Incident

_SLACK_TEXT_CHARACTERS = 3000
_SUBJECT_CHARACTERS = 99
_VALUE_CHARACTERS = 500
_LINE_CHARACTERS = 160
_INCIDENTS_IN_SLACK = 10
_INCIDENTS_IN_EMAIL = 100


class Email(NamedTuple):
    subject: str
    body: str


def slack_message(event: Event) -> dict[str, Any]:
    """Only the console link is markup; all else is escaped and marked as plain text."""
    headline = _for_slack(_headline(event))
    paragraphs = [headline, *map(_for_slack, _paragraphs(event, _INCIDENTS_IN_SLACK))]
    blocks: list[dict[str, Any]] = [
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        for text in paragraphs
    ]
    if url := _console_url(event):
        link = f"<{escape(url)}|Open the console>"
        if len(link) <= _SLACK_TEXT_CHARACTERS:
            blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
    return {"text": headline, "mrkdwn": False, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


def email(event: Event) -> Email:
    headline = _headline(event)
    paragraphs = [headline, *_paragraphs(event, _INCIDENTS_IN_EMAIL), _console_url(event)]
    return Email(_line(f"gpufleet {headline}", _SUBJECT_CHARACTERS), "\n\n".join(filter(None, paragraphs)))


def _headline(event: Event) -> str:
    data = event.data
    label = "resolved" if event.name in RESOLUTIONS.values() else data.severity
    # A test event's summary is its own label, and must not read as critical or resolved.
    return _line(data.summary if data.test else f"[{label.upper()}] {data.summary}", _VALUE_CHARACTERS)


def _paragraphs(event: Event, most_incidents: int) -> list[str]:
    # One incident is told by the facts; the list is for several.
    incidents = event.data.incidents if len(event.data.incidents) > 1 else ()
    lines = [_incident_line(incident) for incident in incidents[:most_incidents]]
    if len(incidents) > most_incidents or (incidents and event.data.truncated):
        lines.append("and more: see `gpufleet report incidents`")
    return ["\n".join(part) for part in (_facts(event), lines) if part]


def _facts(event: Event) -> list[str]:
    data = event.data
    counts = None if data.group_desired is None else f"({data.group_ready} of {data.group_desired} ready)"
    gpus = f"{data.gpus_affected:,.10g}" if data.gpus_affected else None
    facts = {
        "Where": _joined(" ", data.cloud, data.account, data.region),
        "Cluster": data.cluster_name,
        "Group": _joined(" ", data.group, counts),
        "Owner": data.owner or _joined(", ", *data.owners),
        "Node": _joined(", ", data.instance_id, data.hostname, data.private_ip) or data.node_id,
        "Replaces": data.replaces and (data.replaces.instance_id or data.replaces.id),
        "GPUs": gpus and _joined(" ", gpus, data.gpu_model),
        "Event": f"{event.name} at {event.time:%Y-%m-%d %H:%M} UTC",
        "Alert": data.alert_id,
        "Reason": data.reason,
    }
    return [f"{name}: {_line(str(value), _VALUE_CHARACTERS)}" for name, value in facts.items() if value]


def _incident_line(incident: Incident) -> str:
    node = _joined(", ", incident.instance_id or incident.node_id, incident.hostname, incident.private_ip)
    if incident.repair_minutes is not None:
        outcome: str | None = f"back after {incident.repair_minutes:,.0f} min"
    else:
        ended = "over" if incident.kind == "found" else "no longer wanted"
        outcome = ended if incident.closed_at else incident.reason
    return _line(_joined(": ", f"- {node}", outcome), _LINE_CHARACTERS)


def _console_url(event: Event) -> str | None:
    url = event.data.console_url or ""
    return quote(url, safe=":/?#&=%+,;@~") if url.startswith("https://") else None


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


def _line(text: str, limit: int) -> str:
    """One printable line, so that no value can pass for another fact or for a mail header."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def _for_slack(text: str) -> str:
    escaped = escape(text, quote=False)
    if len(escaped) <= _SLACK_TEXT_CHARACTERS:
        return escaped
    cut = escaped[: _SLACK_TEXT_CHARACTERS - 3]
    inside_an_entity = cut.rfind("&") > cut.rfind(";")
    return f"{cut.rpartition('&')[0] if inside_an_entity else cut}..."
