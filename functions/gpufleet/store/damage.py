"""Guarantee 9: damage stays in its scope. The others are answered for, and the answer says so."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gpufleet.errors import PartialAnswerError, RefusedObjectError
from gpufleet.model.head import Head
from gpufleet.model.scope import Scope
from gpufleet.support.threads import run_each

S = TypeVar("S", bound=Scope | Head)
R = TypeVar("R")


class Damage:
    """What one question has met. A store that cannot be reached is no damage, and fails the question."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        """What is wrong, by scope."""

    def each(self, work: Callable[[S], R], scopes: Iterable[S], workers: int = 16) -> list[R]:
        """The results for the sound scopes, in order."""

        def attempt(scope: S) -> list[R]:
            try:
                return [work(scope)]
            except RefusedObjectError as error:
                self.found[scope.scope if isinstance(scope, Head) else str(scope)] = str(error)
                return []

        return [result for results in run_each(attempt, scopes, workers) for result in results]

    def checked(self, answer: R) -> R:
        """The answer, if it is whole."""
        if self.found:
            raise PartialAnswerError(self.found, answer)
        return answer
