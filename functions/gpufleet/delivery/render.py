"""How events read to a person. Text from a cloud or a user stays plain text. Pure."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote

from gpufleet.support.values import counted
from gpufleet_schemas.events import RESOLUTIONS, Event, Incident

_SLACK_TEXT_CHARACTERS = 3000
_SLACK_MESSAGE_CHARACTERS = 12_000
# SNS takes 256 KB, and a character may need four bytes.
_EMAIL_CHARACTERS = 60_000
_SUBJECT_CHARACTERS = 99
_VALUE_CHARACTERS = 500
_LINE_CHARACTERS = 160
_URL_CHARACTERS = 2000
_WORST_FIRST = ("critical", "warning", "info", "resolved")
_MOODS = {"critical": "failure", "warning": "warning", "resolved": "success"}
# What starts a mention, tag, entity, link or emphasis in some chat. An underscore inside a word does not.
_MARKUP = re.compile(r"[<>@*`~|\\]|&(?=#?\w+;)|\](?=\()|(?<![^\W_])_|_(?![^\W_])")
_TO_FULL_WIDTH = 0xFEE0


class _Room(NamedTuple):
    """The most that a message shows."""

    events: int
    """Named by their summary."""
    detailed: int
    """Of those, told with their facts."""
    incidents: int
    """For each detailed event."""


_IN_CHAT = _Room(events=20, detailed=3, incidents=10)
_IN_EMAIL = _Room(events=200, detailed=20, incidents=100)


class Message(NamedTuple):
    subject: str
    body: str


class _Link(str):
    """A paragraph that is the address of a console."""


def slack_message(events: Sequence[Event]) -> dict[str, Any]:
    """Only console links are markup; all else is escaped and marked as plain text."""
    for paragraphs in _drafts(events, _IN_CHAT):
        texts = list(map(_slack_text, paragraphs))
        if sum(len(text["text"]) for text in texts) <= _SLACK_MESSAGE_CHARACTERS:
            break
    blocks = [{"type": "section", "text": text} for text in texts]
    plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    return {"text": texts[0]["text"], "blocks": blocks, **plain}


def email(events: Sequence[Event]) -> Message:
    bodies = ("\n\n".join(paragraphs) for paragraphs in _drafts(events, _IN_EMAIL))
    body = next(body for body in bodies if len(body) <= _EMAIL_CHARACTERS)
    return Message(line(f"gpufleet {body.splitlines()[0]}", _SUBJECT_CHARACTERS), body)


def chat_message(events: Sequence[Event], fits: Callable[[str, str], bool]) -> Message:
    """For a service whose markup is unknown, so whatever could be markup becomes its full-width twin."""
    for paragraphs in _drafts(events, _IN_CHAT):
        title, *rest = (text if isinstance(text, _Link) else _defused(text) for text in paragraphs)
        message = Message(line(title, _LINE_CHARACTERS), "\n\n".join(rest)) if rest else Message("", title)
        if fits(*message):
            return message
    cuts = (line(title, limit) for limit in range(len(title), 3, -1))
    return Message("", next((cut for cut in cuts if fits("", cut)), title))


def mood(events: Sequence[Event]) -> str:
    """Apprise's word for the worst of the events, which sets a message's colour."""
    return _MOODS.get(_label(min(events, key=_rank)), "info")


def is_resolution(event: Event) -> bool:
    """A test event may bear a resolution's name, but resolves nothing."""
    return event.name in RESOLUTIONS.values() and not event.data.test


def _drafts(events: Sequence[Event], room: _Room) -> Iterator[list[str]]:
    """Ever shorter ways to tell the events, as paragraphs. The first paragraph is the title."""
    events = sorted(events, key=_rank)
    title, headlines = _title(events), list(map(_headline, events[: room.events]))
    named = len(headlines)
    rooms = [room, room._replace(detailed=1), _Room(named, 1, 3), _Room(named, 1, 0)]
    for each in (*rooms, *(_Room(fewer, 0, 0) for fewer in range(named, 0, -1))):
        paragraphs = [title]
        for index, event in enumerate(events[: each.events]):
            if len(events) > 1:
                paragraphs.append(headlines[index])
            if index < each.detailed:
                url = console_url(event)
                paragraphs += [*details(event, each.incidents), *([_Link(url)] if url else [])]
        if left_out := events[each.events :]:
            paragraphs.append(f"and {len(left_out):,} more ({_tally(left_out)}): see gpufleet events")
        yield paragraphs
    yield [title]


def _title(events: Sequence[Event]) -> str:
    worst = events[0]
    if len(events) == 1:
        return _headline(worst)
    total = counted(len(events), "event")
    return line(f"[{_label(worst).upper()}] {total} in {worst.source}: {_tally(events)}")


def _tally(events: Sequence[Event]) -> str:
    return ", ".join(f"{number:,} {label}" for label, number in Counter(map(_label, events)).items())


def _label(event: Event) -> str:
    return "resolved" if is_resolution(event) else event.data.severity


def _rank(event: Event) -> tuple[int, float]:
    label = _label(event)
    return _WORST_FIRST.index(label) if label in _WORST_FIRST else 0, -(event.data.gpus_affected or 0)


def _headline(event: Event) -> str:
    data = event.data
    # A test event's summary is its own label, and must not read as critical.
    return line(data.summary if data.test else f"[{_label(event).upper()}] {data.summary}")


def details(event: Event, most_incidents: int) -> list[str]:
    """A paragraph of facts, and one of incidents."""
    known = [f"{name}: {value}" for name, value in facts(event).items()]
    return ["\n".join(part) for part in (known, incident_lines(event, most_incidents)) if part]


def incident_lines(event: Event, most: int) -> list[str]:
    # One incident is told by the facts; the list is for several.
    incidents = event.data.incidents if len(event.data.incidents) > 1 else ()
    lines = [_incident_line(incident) for incident in incidents[:most]]
    if len(incidents) > most or (incidents and event.data.truncated):
        lines.append("and more: see gpufleet report incidents")
    return lines


def facts(event: Event) -> dict[str, str]:
    data = event.data
    counts = None if data.group_desired is None else f"({data.group_ready} of {data.group_desired} ready)"
    gpus = f"{data.gpus_affected:,.10g}" if data.gpus_affected else None
    known = {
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
    return {name: line(str(value)) for name, value in known.items() if value}


def _incident_line(incident: Incident) -> str:
    node = _joined(", ", incident.instance_id or incident.node_id, incident.hostname, incident.private_ip)
    if incident.repair_minutes is not None:
        outcome: str | None = f"back after {incident.repair_minutes:,.0f} min"
    else:
        ended = "over" if incident.kind == "found" else "no longer wanted"
        outcome = ended if incident.closed_at else incident.reason
    return line(_joined(": ", f"- {node}", outcome), _LINE_CHARACTERS)


def console_url(event: Event) -> str | None:
    url = event.data.console_url or ""
    quoted = quote(url, safe=":/?#&=%+,;@~")
    return quoted if url.startswith("https://") and len(quoted) <= _URL_CHARACTERS else None


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


def line(text: str, limit: int = _VALUE_CHARACTERS) -> str:
    """One printable line, so that no value can pass for another fact or for a mail header."""
    printable = text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
    plain = " ".join(printable.split())
    return plain if len(plain) <= limit else f"{plain[: limit - 3]}..."


def _defused(text: str) -> str:
    return _MARKUP.sub(lambda sign: chr(ord(sign[0]) + _TO_FULL_WIDTH), text)


def _slack_text(paragraph: str) -> dict[str, Any]:
    link = f"<{escape(paragraph)}|Open the console>"
    if isinstance(paragraph, _Link) and len(link) <= _SLACK_TEXT_CHARACTERS:
        return {"type": "mrkdwn", "text": link, "verbatim": True}
    return {"type": "plain_text", "text": _for_slack(paragraph), "emoji": False}


def _for_slack(text: str) -> str:
    escaped = escape(text, quote=False)
    if len(escaped) <= _SLACK_TEXT_CHARACTERS:
        return escaped
    cut = escaped[: _SLACK_TEXT_CHARACTERS - 3]
    inside_an_entity = cut.rfind("&") > cut.rfind(";")
    return f"{cut.rpartition('&')[0] if inside_an_entity else cut}..."
