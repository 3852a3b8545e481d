"""Whole, authenticated listings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpufleet.adapter.caller import Caller, Operation
from gpufleet.clouds.yandex.auth import Tokens
from gpufleet.clouds.yandex.source import YandexSource
from gpufleet.clouds.yandex.transport import Meanings, Rpc, Transport
from gpufleet.support.failures import BadCredentials, Denied, Malformed

PAGE_SIZE = 1000
# Never proof of a deletion: the ID may be mistyped, or belong to the other installation.
UNKNOWN_PARENT: Meanings = dict.fromkeys(
    ("NOT_FOUND", "INVALID_ARGUMENT"),
    partial(
        Denied, advice="Check the ID and `installation`. `gpufleet retire` ends a deleted folder's scope."
    ),
)


class Listing(NamedTuple):
    call: Operation
    rpc: Rpc
    request: Callable[..., Any]
    items: str
    """The reply's repeated field."""


class Api:
    def __init__(self, source: YandexSource, secret: str | None) -> None:
        self._transport = Transport(source)
        self._tokens = Tokens(source, secret, self._transport)

    def list(self, listing: Listing, calls: Caller, **parent: str) -> list[Any]:
        """Every item, or a `CloudError`. A token that is refused is replaced once, where it can be."""

        def pages(token: str) -> list[Any]:
            return calls.pages(listing.call, partial(self._page, listing, calls, parent, token))

        token = self._tokens.get(calls)
        try:
            return pages(token)
        except BadCredentials as error:
            if not self._tokens.drop(token):
                error.advice = (
                    "An IAM token lasts 12 hours at most: make a new one, or use an authorized key."
                )
                raise
        return pages(self._tokens.get(calls))

    def _page(
        self, listing: Listing, calls: Caller, parent: dict[str, str], token: str, page_token: str | None
    ) -> tuple[Any, str]:
        request = listing.request(**parent, page_size=PAGE_SIZE, page_token=page_token)
        reply = self._transport.send(listing.rpc, request, calls.timeout, token)
        items = getattr(reply, listing.items)
        if not all(item.id for item in items):
            raise Malformed(f"one of the reply's {listing.items} has no id")
        return items, reply.next_page_token
