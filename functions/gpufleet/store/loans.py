"""What Kubernetes scopes lend to a cloud's scope: their word on the health of the machines that it holds."""

from collections.abc import Mapping

from gpufleet.model.change_set import FORMAT, Versioned
from gpufleet.model.evidence import Loan
from gpufleet.model.scope import Scope
from gpufleet.store.documents import change_document, read_document
from gpufleet.store.layout import loans_key
from gpufleet.store.objects import Objects


class _Loans(Versioned):
    loans: Mapping[str, Loan]


def read_loans(objects: Objects, holder: Scope) -> Mapping[str, Loan]:
    """By the scope that lends."""
    return read_document(objects, loans_key(holder), _Loans(format=FORMAT, loans={})).loans


def set_loan(objects: Objects, holder: Scope, lender: str, loan: Loan | None) -> None:
    """None withdraws it. Nothing is written if it stands so already."""

    def with_loan(found: _Loans) -> _Loans:
        return _Loans(
            format=FORMAT, loans={name: each for name, each in {**found.loans, lender: loan}.items() if each}
        )

    change_document(objects, loans_key(holder), _Loans(format=FORMAT, loans={}), with_loan)
