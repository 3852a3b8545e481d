"""Reports are written in Athena's SQL. This is how DuckDB comes to run them, and how both compare names."""

import re
from collections.abc import Iterable
from fnmatch import translate

from gpufleet.errors import UsageError
from gpufleet.history.tables import text
from gpufleet.model.names import Patterns

MACROS = """
    CREATE MACRO element_at(items, key) AS items[key];
    CREATE MACRO array_min(items) AS list_min(items);
    CREATE MACRO sequence(first, last) AS generate_series(first, last);
    CREATE MACRO regexp_like(words, pattern) AS regexp_matches(words, pattern);
    CREATE MACRO with_timezone(time, zone) AS timezone(zone, time);
    CREATE MACRO at_timezone(time, zone) AS timezone(zone, time)"""
"""Athena's functions, for DuckDB."""

_RENAMED = {"transform(": "list_transform(", "max_by(": "arg_max_null(", "min_by(": "arg_min_null("}
_LITERAL_LAMBDA_OR_CALL = re.compile(r"'[^']*'|(?P<argument>\w+) -> |\w+\(")
_GLOB_PART = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)


def for_duckdb(sql: str) -> str:
    """No macro can stand in for a lambda. DuckDB's own `max_by` would pass over a null."""

    def translated(found: re.Match[str]) -> str:
        return f"lambda {found['argument']}: " if found["argument"] else _RENAMED.get(found[0], found[0])

    return _LITERAL_LAMBDA_OR_CALL.sub(translated, sql)


def encodable(words: str) -> str:
    """A command line can carry bytes that are not text."""
    if re.search("[\0\ud800-\udfff]", words):
        raise UsageError(f"{words!a} is not valid UTF-8 text")
    return words


def quoted(words: str) -> str:
    """A literal for what a person typed."""
    return text(encodable(words))


def listed(columns: Iterable[str]) -> str:
    """Each with a comma after it."""
    return "".join(f"{column}, " for column in columns)


def label_value(key: str) -> str:
    """`model.names.label_in`, of the column `labels`. `key` is SQL. Most rows stop at the first two tests."""
    alike = f"filter(map_keys(labels), k -> lower(trim(k)) = lower(trim({key})))"
    filled = f"array_min(filter({alike}, f -> trim(element_at(labels, f)) <> ''))"
    return f"""CASE WHEN trim(element_at(labels, {key})) <> '' THEN trim(element_at(labels, {key}))
        WHEN element_at({alike}, 1) IS NOT NULL THEN coalesce(trim(element_at(labels, {filled})), '') END"""


def node_names(id: str) -> list[str]:
    """`model.names.names_of`, of a row with a node's columns."""
    on_ec2 = "CASE WHEN starts_with(instance_id, 'i-') THEN {} END"
    names = [id, "alias_id", "name", "instance_id", "private_ip", "hostname", "split_part(hostname, '.', 1)"]
    by_address = on_ec2.format("'ip-' || replace(private_ip, '.', '-')")
    names += on_ec2.format("'hyperpod-' || instance_id"), by_address
    names.append(f"coalesce(hostname, {by_address}, name) || '.'")
    return [f"lower({name})" for name in names]


def matching(patterns: Patterns, *values: str) -> str:
    """`Patterns.allow`, for patterns that were given."""
    tests = [f"{value} IN ({', '.join(map(quoted, sorted(patterns)))})" for value in values]
    if patterns.globs:
        regex = "|".join("".join(map(_regex, _GLOB_PART.findall(each))) for each in sorted(patterns))
        whole = quoted(rf"(?s)\A(?:{regex})\z")
        tests += [f"regexp_like({value}, {whole})" for value in values]
    return f"coalesce({' OR '.join(tests)}, false)"


def _regex(part: str) -> str:
    """Of one character of a glob, or one set of them, in a form that both engines read alike."""
    if len(part) == 1:
        return {"*": ".*", "…": ".*", "?": "."}.get(part) or re.escape(part)
    inner = translate(part)[len("(?s:") : -len(r")\Z")]
    return r"[^\s\S]" if inner == "(?!)" else re.sub(r"(?<=[^\\])\[", r"\\[", inner)
