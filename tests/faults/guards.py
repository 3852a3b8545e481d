"""The statements that uphold the guarantees, and an edit that disables each.

The source marks each with a comment, `# Guard: NAME.`, on the line above it. The edits work on the syntax
tree, so a guard can be moved, renamed or reformatted without a change here.
"""

import ast
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).parents[2] / "functions" / "gpufleet"


def only_if(condition):
    def edit(statement):
        statement.test = ast.parse(condition, mode="eval").body
        return statement

    return edit


never, always = only_if("False"), only_if("True")


def skipped(statement):
    return ast.Pass()


def errors_ignored(statement):
    [attempt] = ast.parse("try: pass\nexcept Exception: pass").body
    attempt.body = [statement]
    return attempt


def without_last_argument(statement):
    call = next(node for node in ast.walk(statement) if isinstance(node, ast.Call))
    (call.keywords or call.args).pop()
    return statement


def giving(expression):
    """For a `return` or an assignment. In the expression, `IT` is the value that it had."""

    def edit(statement):
        text = expression.replace("IT", f"({ast.unparse(statement.value)})")
        statement.value = ast.parse(text, mode="eval").body
        return statement

    return edit


class Guard(NamedTuple):
    edit: Callable
    rules: tuple[str, ...]
    """The rules that reach it. With only these and `sync`, a machine catches it in seconds."""
    machine: str
    cloud: str


def by(edit, *rules, machine="Syncs", cloud="yandex"):
    return Guard(edit, rules, machine, cloud)


@cache
def marked():
    """The file of each guard that the source marks, and the line of its statement."""
    return {
        line.strip().removeprefix("# Guard: ").rstrip("."): (path, number)
        for path in SOURCE.rglob("*.py")
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 2)
        if line.strip().startswith("# Guard: ")
    }


def disabled(name):
    """The guard's file within the source, and its text without the guard."""
    path, line = marked()[name]

    class Disable(ast.NodeTransformer):
        def visit(self, node):
            is_guard = isinstance(node, ast.stmt) and node.lineno == line
            return GUARDS[name].edit(node) if is_guard else self.generic_visit(node)

    text = path.read_text(encoding="utf-8")
    edited = ast.unparse(ast.fix_missing_locations(Disable().visit(ast.parse(text))))
    assert edited != ast.unparse(ast.parse(text)), f"no statement follows the mark of {name!r}"
    return path.relative_to(SOURCE), edited


GUARDS = {
    "a failed listing proves nothing": by(
        without_last_argument, "sync_while_the_cloud_fails", cloud="kubernetes"
    ),
    "an unread cluster keeps its records": by(never, "sync_while_the_cloud_fails"),
    "a lost page fails its listing": by(
        giving("self.optional(operation, lambda: IT) or ([], None)"), "sync_while_the_cloud_fails"
    ),
    "a failed optional call keeps its values": by(always, "sync_while_optional_calls_fail", cloud="oci"),
    "a missing node is listed again": by(always, "sync_while_pages_shift"),
    "a missing cluster is listed again": by(always, "sync_while_pages_shift"),
    "a node that either read saw is kept": by(giving("{}"), "sync_while_pages_shift"),
    "a sudden vanishing is held": by(giving("{*previous, *nodes_by_id(previous)}"), "blink"),
    "a hold ends": by(giving("dict.fromkeys(ids, now)"), "lose_every_node_amid_frequent_syncs"),
    "the head swap is conditional": by(without_last_argument, "sync_overtaken_by_another"),
    "a first head is written only if absent": by(without_last_argument, "sync_overtaken_by_another"),
    "a loser does not swap again": by(
        only_if("current.head.run_id == head.run_id"), "sync_overtaken_by_another"
    ),
    "a sync builds on the head that it read before fetching": by(
        giving(
            "reconcile(self._run((start := self.ledger.head(run.scope)).head), start.head, "
            "self.ledger.snapshot(start.head), found)"
        ),
        "sync_overtaken_by_another",
    ),
    "a failed write stops the commit": by(errors_ignored, "sync_while_the_backplane_fails"),
    "only a winner publishes its events": by(giving("IT._replace(head=head)"), "sync_overtaken_by_another"),
    "a repeat keeps its id": by(
        giving("IT | {'Detail': json.dumps(json.loads(event) | {'id': __import__(\"uuid\").uuid4().hex})}"),
        "fail_node",
    ),
    "a refused entry stays unpublished": by(
        giving("{each.number for each, _ in codes}"), "bus_becomes", "fail_node"
    ),
    "a bus that was deleted meanwhile has dropped them": by(skipped, "bus_becomes", "fail_node"),
    "the cursor is moved on the latest head": by(
        giving("IT._replace(head=at.head)"), "sync_overtaken_by_another"
    ),
    "a scope's time never runs backwards": by(giving("now"), "clock_steps_back"),
    "an alert is raised once": by(giving("set()"), "sync_while_the_cloud_fails", "fail_node"),
    "an alert is resolved once": by(
        giving("IT._replace(open=None if alert.name == 'group.short' else alert)"),
        "lose_machines_of_a_pool",
        "time_passes",
        machine="Pools",
    ),
    "an unwanted node's incident ends": by(giving("set()"), "fail_node", "delete_cluster"),
    "a failed read starts each hold afresh": by(giving("last.missing"), "blink"),
    "a quarter of a group is held": by(never, "blink"),
    "a node that may be in an unread cluster is kept": by(
        giving("{}"), "move_node_into_an_unreadable_cluster"
    ),
    "an event that the cursor passes over is set aside": by(skipped, "bus_becomes", "fail_node"),
    "alerts go first": by(giving("deque(events)"), "sync_a_burst"),
    "a wrong leap is rewound": by(never, "sync_a_year_ahead", machine="Mishaps"),
    "an edited source remembers its scopes": by(giving("{}"), "edit_the_source", machine="TwoScopes"),
    "a sync whose settings differ from the stack's is refused": by(
        skipped, "stray_sync_with_other_settings", machine="Mishaps"
    ),
    "the shorter of two intervals applies": by(
        giving("timedelta(seconds=self.interval_seconds)"),
        "stray_sync_with_other_settings",
        machine="SyncsAndHistory",
    ),
    "a rewound commit is read with its corrected times": by(
        never, "sync_a_year_ahead", machine="SyncsAndHistory"
    ),
    "a listing proves absence only for its own clusters": by(never, "blink", cloud="oci"),
    "evidence that is older than the last word on its machine is ignored": by(
        giving("True"), "report_a_fault_after_its_repair", cloud="aws"
    ),
    "a subscription is enrolled before the commit": by(
        skipped, "sync_with_no_bus_while_the_store_fails", machine="Deliveries"
    ),
    "what a target has not taken is set aside": by(
        giving("set_aside(self.kept)"), "a_target_is_down_for_a_day", machine="Deliveries"
    ),
    "a refused event holds up no other": by(
        always, "a_target_always_refuses_what_a_failure_brings", machine="Deliveries"
    ),
    "a resolution never overtakes its alert": by(
        never, "a_target_always_refuses_what_a_failure_brings", machine="Deliveries"
    ),
    "a resolution goes only to whoever got its alert": by(
        always, "a_silence_begins_or_ends", "sync_with_no_bus", machine="Deliveries"
    ),
    "a silence holds an alert back": by(giving("False"), "a_silence_begins_or_ends", machine="Deliveries"),
    "a silenced alert is kept for later": by(skipped, "a_silence_begins_or_ends", machine="Deliveries"),
    "a subscription with another filter or target has its own cursor": by(
        giving("''"), "stray_sync_with_another_filter", machine="Deliveries"
    ),
    "a missing reservation is listed again": by(never, "reserve_capacity"),
    "an unread reservation is kept": by(never, "reserve_capacity"),
    "a missing machine is listed again": by(never, "sync_while_the_pages_of_machines_shift", machine="Pools"),
    "a missing pool is listed again": by(
        never, "sync_while_the_pages_of_pools_fail", machine="Pools", cloud="gcp"
    ),
    "a machine that another scope has is not lost": by(
        giving("{}"), "move_a_cluster_to_another_scope_and_back", machine="TwoScopes"
    ),
    "a gap is recorded": by(skipped, "hours_pass", machine="SyncsAndHistory"),
    "cleaning spares a sync in flight": by(
        giving("True"), "sync_overtaken_by_a_compaction", machine="SyncsAndHistory"
    ),
}
