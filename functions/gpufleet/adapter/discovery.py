"""Lets discovery go on when one project, folder or cloud refuses."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gpufleet.adapter.caller import Caller
from gpufleet.model.scope import Scope
from gpufleet.support.failures import BadCredentials, CloudError, OutOfTime

T = TypeVar("T")

_NAMES_SHOWN = 5


class PartlyDiscovered(CloudError):
    """Some places could not be searched. `scopes` are those of all the others."""

    def __init__(self, failures: dict[str, CloudError], scopes: list[Scope]) -> None:
        place, *others = sorted(failures)
        first = failures[place]
        more = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
        also = f" (and {len(others)} more: {more})" if others else ""
        super().__init__(
            f"cannot search {place}{also}: {first.cause}",
            advice=f"{first.advice} The source's other scopes are synced.",
            operation=first.operation,
        )
        self.kind, self.scopes = first.kind, scopes  # type: ignore[misc]


class Search:
    """One discovery, which keeps the failure of each place until the end."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._failures: dict[str, CloudError] = {}

    def each(self, ask: Callable[[str], list[T]], places: Iterable[str]) -> list[T]:
        """All that is found in the places that answer."""

        def attempt(place: str) -> list[T]:
            try:
                return ask(place)
            except (BadCredentials, OutOfTime):
                raise  # These are not the fault of one place.
            except CloudError as error:
                self._failures[place] = error
                return []

        return [item for found in self._caller.map(attempt, places) for item in found]

    def whole(self, scopes: list[Scope]) -> list[Scope]:
        """The scopes if every place answered, and otherwise an error."""
        if not self._failures:
            return scopes
        raise PartlyDiscovered(self._failures, scopes) if scopes else self._failures[min(self._failures)]
