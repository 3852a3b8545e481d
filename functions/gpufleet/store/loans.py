"""What Kubernetes scopes lend to a cloud's scope: their word on the health of the machines that it holds."""

from collections.abc import Mapping

from gpufleet.errors import StoreError
from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.evidence import Loan
from gpufleet.model.scope import Scope
from gpufleet.store.formats import decode
from gpufleet.store.layout import loans_key
from gpufleet.store.objects import Objects

_ATTEMPTS = 8


class _Loans(Versioned):
    loans: Mapping[str, Loan]


def read_loans(objects: Objects, holder: Scope) -> Mapping[str, Loan]:
    """By the scope that lends."""
    return _read(objects, loans_key(holder))[0]


def set_loan(objects: Objects, holder: Scope, lender: str, loan: Loan | None) -> None:
    """None withdraws it. Nothing is written if it stands so already."""
    key = loans_key(holder)
    for _ in range(_ATTEMPTS):
        found, version = _read(objects, key)
        loans = {name: each for name, each in {**found, lender: loan}.items() if each}
        if loans == found or objects.swap(
            key, _Loans(format=FORMAT, loans=loans).model_dump_json().encode(), version
        ):
            return
    raise StoreError(f"{objects.address(key)} refused {_ATTEMPTS} writes in a row")


def _read(objects: Objects, key: str) -> tuple[Mapping[str, Loan], str | None]:
    if stored := objects.get(key):
        return decode(_Loans, stored.body, objects.address(key)).loans, stored.version
    return {}, None
