"""Tries every call that a sync makes, and commits nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.adapter.discovery import PartlyDiscovered
from gpufleet.adapter.source import Source
from gpufleet.clouds import cloud_named
from gpufleet.errors import BusError, StoreError
from gpufleet.model.head import BlindSpot, Head, Reads
from gpufleet.model.observation import Observation
from gpufleet.model.scope import Scope
from gpufleet.model.snapshot import PackedCluster
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.layout import DISCOVERY
from gpufleet.store.ledger import Ledger
from gpufleet.store.objects import Objects
from gpufleet.support.failures import CloudError, Denied, as_cloud_error
from gpufleet.support.secrets import read_secret
from gpufleet.support.threads import run_each
from gpufleet.sync.collect import Collector
from gpufleet.sync.describe import Describer
from gpufleet.sync.discover import Target
from gpufleet.sync.engine import Engine
from gpufleet.sync.observe import blind_spots

_PROBE_KEY = f"{DISCOVERY}check.json"


@dataclass(frozen=True)
class Finding:
    subject: str
    call: str
    result: Literal["ok", "failed", "not tried"]
    required: bool = True
    cause: str | None = None
    costs: tuple[str, ...] = ()
    """The fields that are lost while an optional call fails."""
    fix: str | None = None
    blind_spot: str | None = None
    """What cannot be seen without the call."""

    @property
    def fatal(self) -> bool:
        return self.required and self.result == "failed"


class _Failure(NamedTuple):
    where: str
    error: CloudError
    blind_spot: str | None = None
    fails_sync: bool = False


def check(
    engine: Engine,
    sources: tuple[Source, ...],
    config_problems: Callable[[list[PackedCluster]], Iterable[tuple[str, str]]],
) -> list[Finding]:
    """`config_problems` gets the clusters that were read, and says which tables name what is not there."""
    read: list[PackedCluster] = []
    findings = [f for found in run_each(partial(_check_source, engine, read), sources) for f in found]
    objects = engine.ledger.objects
    store = f"store {objects.address('')}"
    findings += [
        _attempt(store, "list and read", partial(_read_store, engine.ledger)),
        _attempt(store, "conditional write", partial(_probe_writes, objects)),
    ]
    if not any(each.fatal for each in findings):  # Otherwise a name may be in what could not be read.
        findings += (
            Finding(table, "names", "failed", False, cause) for table, cause in config_problems(read)
        )
    if bus := engine.bus:
        findings += [
            _attempt(f"bus {bus.name}", "DescribeEventBus", bus.verify),
            _attempt(f"bus {bus.name}", "PutEvents", bus.probe),
        ]
    return findings + _check_subscriptions(engine)


def _check_subscriptions(engine: Engine) -> list[Finding]:
    """It sends nothing; `events --send-test` does."""
    courier = engine.courier
    unserved = courier.unserved().items()
    findings = [Finding(f"subscription {name}", "delivery", "failed", cause=why) for name, why in unserved]
    for each in courier.subscriptions if courier.subscriptions and not courier.has_stack() else ():
        subject = f"subscription {each.name}"
        findings += [_attempt(subject, "read its secret", partial(read_secret, r)) for r in each.references]
    return findings


def _check_source(engine: Engine, read: list[PackedCluster], source: Source) -> list[Finding]:
    cloud, seconds = cloud_named(source.cloud), engine.settings.deadline.total_seconds()
    caller, answered = Caller(seconds, label=source.label), set[str]()
    failures: list[_Failure] = []
    try:
        scopes = caller.result(caller.start(lambda: engine.sessions.of(source).scopes(caller)))
    except Exception as error:
        scopes = error.scopes if isinstance(error, PartlyDiscovered) else []
        failures = [_Failure(source.label, as_cloud_error(error))]
    failures += [_Failure(source.label, caller.failures[name]) for name in list(caller.warnings)]
    unseen: list[Finding] = []
    for tried, errors, others in run_each(partial(_try_scope, engine, read, source), scopes):
        answered |= tried.answered
        failures += errors
        unseen += others
    declared = {call.name: call for call in cloud.operations_of(source)}
    return [*_findings(source.label, declared, answered | caller.answered, failures), *unseen]


def _try_scope(
    engine: Engine, read: list[PackedCluster], source: Source, scope: Scope
) -> tuple[Caller, list[_Failure], list[Finding]]:
    """The last are the blind spots that no failed call accounts for."""
    cloud, last = cloud_named(scope.cloud), _last_reads(engine, scope)
    caller = Caller(engine.settings.deadline.total_seconds(), cloud.concurrency, str(scope), engine.now())
    open_reader = engine.reader_of(Target(scope, (source,)), caller)
    found = Collector(open_reader, [source], caller, engine.settings, last).collect(dict)[1]
    read.extend(found.read.values())
    if cloud.node_operation:
        samples = (
            next((n for n in rows.nodes.values() if n.instance_id), None) for rows in found.read.values()
        )
        Describer(open_reader, cloud.node_operation, caller, engine.settings).describe(
            found.read, list(filter(None, samples))
        )
    errors = [found.error] if found.error else [unread.error for unread in found.unread.values()]
    if found.error:  # It names only the first of the listings that were refused.
        errors += [error for error in caller.failures.values() if isinstance(error, Denied)]
    of_calls, others = _blind_spots(engine, scope, found, caller, last)
    errors += [caller.failures[each.operation] for each in of_calls]
    optional = {call.name for call in cloud.operations if call.supplies}
    refused = {*caller.warnings, *(caller.failures.keys() - caller.answered)} & optional
    unseen = {each.name: each.blind_spot for each in cloud.operations} | {
        name: "; ".join(each.what for each in of_calls if each.operation == name)
        for name in {each.operation for each in of_calls}
    }
    errors += [caller.failures[name] for name in sorted(refused)]
    failures = [_Failure(str(scope), error, unseen.get(error.operation or "")) for error in errors]
    failures += (_Failure(str(scope), error, fails_sync=True) for error in found.failed_listings.values())
    finding = partial(Finding, str(scope), result="failed", required=False, cause="lacking")
    return caller, failures, [finding(each.operation, fix=each.fix, blind_spot=each.what) for each in others]


def _blind_spots(
    engine: Engine, scope: Scope, found: Observation, caller: Caller, last: Reads
) -> tuple[list[BlindSpot], list[BlindSpot]]:
    """Those that a failed call leaves, and the others."""
    spots: list[BlindSpot] = []
    with suppress(StoreError):  # The store's own findings report this.
        spots += () if found.error else blind_spots(engine.ledger, engine.settings, scope, found, caller)
    foreign = {each.blind_spot for each in found.foreign_clusters}
    of_calls = [each for each in spots if each.operation in caller.failures and each not in foreign]
    # Some show only beside the store's records, so the last sync's stand unless this read has settled them.
    tried, judged = {*caller.answered, *caller.failures}, {*spots, *foreign}
    spots += (each for each in last.blind_spots if each.operation not in tried and each not in judged)
    return of_calls, [each for each in spots if each not in of_calls]


def _last_reads(engine: Engine, scope: Scope) -> Reads:
    try:
        return engine.ledger.head(scope).head.reads
    except StoreError:
        return Reads()  # The store's own findings report this.


def _findings(
    label: str, declared: dict[str, Operation], answered: set[str], failures: list[_Failure]
) -> Iterator[Finding]:
    failed = {(each.where, each.error.operation or each.error.kind): each for each in failures}
    for name, call in declared.items():
        if all(name != failed_call for _, failed_call in failed):
            result: Literal["ok", "not tried"] = "ok" if name in answered else "not tried"
            yield Finding(label, name, result, call.required)
    for (where, name), (_, error, unseen, fails_sync) in failed.items():
        costs = declared[name].supplies if name in declared and not fails_sync else ()
        cause = f"{error.kind}: {error.cause}"
        yield Finding(where, name, "failed", not (costs or unseen), cause, costs, error.advice, unseen)


def _attempt(subject: str, call: str, work: Callable[[], object]) -> Finding:
    try:
        work()
    except (StoreError, BusError, CloudError) as error:
        return Finding(subject, call, "failed", cause=str(error))
    return Finding(subject, call, "ok")


def _read_store(ledger: Ledger) -> None:
    """What the next sync needs. `gpufleet repair` reads all the rest."""

    def read(head: Head) -> None:
        ledger.snapshot(head)
        next(ChainReader(ledger, head).newest_first(), None)

    damage = Damage()
    damage.checked(ledger.each_head(read, damage))


def _probe_writes(objects: Objects) -> None:
    """Some S3 look-alikes ignore write conditions, and overlapping syncs would then lose events."""
    objects.put(_PROBE_KEY, b"{}")
    if objects.swap(_PROBE_KEY, b"{}", None) or objects.swap(_PROBE_KEY, b"{}", '"stale"'):
        raise StoreError("the store ignores If-Match or If-None-Match, so it cannot commit safely.")
