"""Guarantee 8: verifies a store and mends it. Nothing is destroyed, and a newer format is never touched."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from gpufleet.config import Config
from gpufleet.errors import DamageError, NewerFormatError, PartialAnswerError
from gpufleet.history.tables import TABLES
from gpufleet.history.tables.compactor import rebuild_tables
from gpufleet.history.tables.database import open_database
from gpufleet.history.tables.manifest import KEY, Manifest, load_manifest
from gpufleet.history.tables.merge import ALWAYS_CURRENT
from gpufleet.history.tables.uncompacted import horizon_of
from gpufleet.model.change_set import FORMAT
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.repair.cursors import mend_cursors, mend_silences
from gpufleet.repair.draft import Draft, Fault, OvertakenError
from gpufleet.repair.head import mend_scope
from gpufleet.store.chain import ChainReader
from gpufleet.store.damage import Damage
from gpufleet.store.evidence import read_evidence
from gpufleet.store.formats import decode
from gpufleet.store.layout import DISCOVERY, evidence_key, loans_key, sequence_of
from gpufleet.store.ledger import Ledger
from gpufleet.store.loans import read_loans
from gpufleet.support.threads import run_each
from gpufleet.support.times import days_between
from gpufleet.sync.discover import Discovery

__all__ = ["Fault", "repair"]

_ATTEMPTS = 3
_PARALLEL_SCOPES = 4


def repair(ledger: Ledger, config: Config, now: datetime, *, apply: bool) -> list[Fault]:
    """Without `apply`, nothing is written."""
    return _Repair(ledger, config, now, apply).run()


class _Repair:
    def __init__(self, ledger: Ledger, config: Config, now: datetime, apply: bool) -> None:
        self._ledger, self._config, self._now, self._apply = ledger, config, now, apply
        self._manifest = Manifest(format=FORMAT)
        self._has_new_history = False

    def run(self) -> list[Fault]:
        with suppress(DamageError, NewerFormatError):  # Verifying the tables reports it.
            self._manifest = load_manifest(self._ledger.objects)[0]
        listed = self._ledger.scopes()
        scopes = sorted([*listed, *self._ledger.headless_scopes(listed)], key=str)
        found = run_each(lambda s: self._drafted(str(s), partial(self._scope, s)), scopes, _PARALLEL_SCOPES)
        faults = [fault for each in found for fault in each] + self._drafted("discovery", self._discovery)
        faults += self._drafted("silences", partial(mend_silences, self._now))
        tables = self._drafted("tables", self._tables)
        if self._apply and any(fault.mended for fault in tables):
            try:
                rebuild_tables(self._ledger, self._now)
            except PartialAnswerError as error:
                remedy = f"run this again once {', '.join(error.damaged)} can be read"
                tables = [replace(fault, remedy=remedy, mended=False) for fault in tables]
        return faults + tables

    def _drafted(
        self, subject: str, work: Callable[[Ledger], list[Fault]], tries: int = _ATTEMPTS
    ) -> list[Fault]:
        draft = Draft(self._ledger.objects, self._now)
        try:
            faults = work(Ledger(draft))
            if self._apply:
                draft.apply()
        except NewerFormatError as error:
            return [Fault(subject, str(error), "none; it is left as it is")]
        except OvertakenError as error:
            return (
                self._drafted(subject, work, tries - 1) if tries > 1 else [Fault(subject, str(error), "none")]
            )
        return [replace(fault, mended=self._apply) for fault in faults]

    def _scope(self, scope: Scope, draft: Ledger) -> list[Fault]:
        faults = []
        for read, key, lost in (
            (read_evidence, evidence_key(scope), "evidence that no sync had read"),
            (read_loans, loans_key(scope), "what Kubernetes said of its machines, until that is next read"),
        ):
            try:
                read(draft.objects, scope)
            except DamageError as error:
                draft.objects.delete([key])
                faults.append(Fault(str(scope), error.problem, "move it aside", lost))
        of_chain, has_new_history = mend_scope(draft, scope, self._config, self._manifest, self._now)
        if has_new_history and str(scope) in self._manifest.compacted_through:
            self._has_new_history = True
        return of_chain + faults + mend_cursors(draft, scope)

    def _discovery(self, draft: Ledger) -> list[Fault]:
        faults = []
        for key in (e.key for e in draft.objects.entries(DISCOVERY) if e.key.count("/") > 1):
            try:
                if key.endswith(".json") and (stored := draft.objects.get(key)):
                    decode(Discovery, stored.body, draft.objects.address(key))
            except DamageError as error:
                draft.objects.delete([key])
                lost = "any scope that its source no longer leads to is no longer synced"
                faults.append(Fault("discovery", error.problem, "let the next sync make it again", lost))
        return faults

    def _tables(self, draft: Ledger) -> list[Fault]:
        problems: dict[str, str] = {}
        try:
            manifest = load_manifest(draft.objects)[0]
        except DamageError as error:
            problems[KEY] = error.problem
        else:
            problems |= self._unreadable_tables(manifest)
        draft.objects.delete([key for key in problems if key == KEY or draft.objects.get(key)])
        found = list(problems.values())
        if not found and (self._has_new_history or self._has_other_history(manifest)):
            found.append("they do not match the change sets")
        return [Fault("tables", problem, "rebuild the tables from the change sets") for problem in found]

    def _unreadable_tables(self, manifest: Manifest) -> dict[str, str]:
        if not (manifest.first_day and manifest.last_day):
            return {}
        days, problems = days_between(manifest.first_day, manifest.last_day), {}
        for table in (t for t in TABLES.values() if manifest.has_current or t not in ALWAYS_CURRENT):
            for key in [table.key(day) for day in days] if table.daily else [table.key()]:
                try:
                    with open_database(self._ledger.objects) as database:
                        columns = ", ".join(f'max(hash("{name}"))' for name in table.columns)
                        database.rows(f"SELECT {columns} FROM {database.parquet([key], settled=True)}")
                except DamageError:
                    problems[key] = f"{self._ledger.objects.address(key)} is corrupt or missing"
        return problems

    def _has_other_history(self, manifest: Manifest) -> bool:
        """As after a head was put back from a backup, or a scope's objects were all moved away."""
        damage = Damage()
        heads = self._ledger.sound_heads(damage)
        through = manifest.without_wrong_times(heads, horizon_of(heads, self._now)).compacted_through
        if through.keys() - {head.scope for head in heads} - damage.found.keys():
            return True

        def is_other(head: Head) -> bool:
            reached = head.chain.change_set
            for each in ChainReader(self._ledger, head).newest_first(after=sequence_of(through[head.scope])):
                reached = each.header.parent
            return reached != through[head.scope]

        return any(damage.each(is_other, (head for head in heads if head.scope in through)))
