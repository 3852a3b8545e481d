"""A source's keys and clients, and the search for its accounts and regions."""

from gpufleet.adapter.caller import Caller
from gpufleet.adapter.catalogue import Catalogue
from gpufleet.adapter.interface import Reader, Session
from gpufleet.clouds.aws.api import Json, page_of, paged
from gpufleet.clouds.aws.auth import Auth
from gpufleet.clouds.aws.failures import ClosedRegion
from gpufleet.clouds.aws.fetch import SageMaker
from gpufleet.clouds.aws.permissions import LIST_ACCOUNTS, LIST_CLUSTERS
from gpufleet.clouds.aws.reader import HyperPodReader
from gpufleet.clouds.aws.regions import HYPERPOD_REGIONS
from gpufleet.clouds.aws.source import AwsSource
from gpufleet.model.scope import Scope
from gpufleet.support.failures import CloudError


class AwsSession(Session):
    def __init__(self, source: AwsSource, secret: str | None) -> None:
        self._source = source
        self._auth = Auth(source, secret)

    def scopes(self, calls: Caller) -> list[Scope]:
        accounts = self._accounts(calls)
        if self._source.all_regions:
            regions = calls.map(lambda account: self._open_regions(account, calls), accounts)
        else:
            regions = [self._source.regions] * len(accounts)
        return [
            Scope("aws", account, region)
            for account, its_regions in zip(accounts, regions, strict=True)
            for region in its_regions
        ]

    def reader(self, scope: Scope, calls: Caller, catalogue: Catalogue) -> Reader:
        sagemaker = SageMaker(self._auth, scope.account, str(scope.region), calls)
        return HyperPodReader(sagemaker, scope, calls, catalogue)

    def _accounts(self, calls: Caller) -> list[str]:
        source, auth = self._source, self._auth
        if not source.organization:
            return list(source.named_accounts) or [auth.account_of(auth.own_keys(), calls)]
        keys = auth.assume(source.organization_role, calls) if source.organization_role else auth.own_keys()

        def page(token: str | None) -> tuple[list[Json], str | None]:
            return page_of(auth.send(LIST_ACCOUNTS, source.home_region, keys, paged(token, 20)), "Accounts")

        return sorted(
            {
                account["Id"]
                for account in calls.pages(LIST_ACCOUNTS, page)
                # An account that is about to close still runs its clusters.
                if account.get("State", account.get("Status"))
                not in ("SUSPENDED", "CLOSED", "PENDING_ACTIVATION")
                and source.admits(account["Id"], account.get("Name"))
            }
        )

    def _open_regions(self, account: str, calls: Caller) -> tuple[str, ...]:
        """HyperPod's regions, less those that AWS says are closed to the account.

        Any other failure leaves a region in, so that its own sync reports the cause and the others go on.
        """
        try:
            keys = self._auth.keys_for(account, calls)
        except CloudError:
            return HYPERPOD_REGIONS

        def ask(region: str) -> bool:
            try:
                self._auth.send(LIST_CLUSTERS, region, keys, paged(None, 1))
            except ClosedRegion:
                return False
            return True

        def is_open(region: str) -> bool | None:
            try:
                return calls.call(LIST_CLUSTERS, lambda: ask(region))
            except CloudError:
                return None

        answers = dict(zip(HYPERPOD_REGIONS, calls.map(is_open, HYPERPOD_REGIONS), strict=True))
        if not any(answers.values()):
            return HYPERPOD_REGIONS  # the fault lies with the keys or the account, and must not pass unseen
        return tuple(region for region, answer in answers.items() if answer is not False)
