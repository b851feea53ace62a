"""A subscriber in this process that records what happens to it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import ackwire
from ackwire import Message, Outgoing, Response
from ackwire.testing.conformance.client import Client
from ackwire.testing.declaration import acknowledges
from ackwire.testing.waiting import wait_until

if TYPE_CHECKING:
    from ackwire import Status

T = TypeVar("T")
NAME = "probe"


class Probe:
    """Subscribes to the client's source, and gets `messages` (bodies or `Outgoing`) sent there.

    `act` is called with each delivery. Other keywords are those of `Client.subscriber`. Leaving
    the block stops the subscriber, which must not have failed unless `may_fail` is set.
    """

    def __init__(
        self,
        client: Client,
        *messages: object,
        act: Callable[[Message], object] = lambda message: None,
        may_fail: bool = False,
        **keys: Any,
    ) -> None:
        self.calls: list[Message] = []
        self.ended: list[Message] = []
        """Those whose call returned."""
        self.errors: list[BaseException] = []
        self.responses: list[Response] = []
        self._client = client
        self._act = act
        self._may_fail = may_fail
        self._messages = [
            message if isinstance(message, Outgoing) else Outgoing(client.source, message)
            for message in messages
        ]
        if "forward" not in keys:
            keys.setdefault(
                "handler",
                SimpleNamespace(
                    on_message=self._on_message,
                    on_error=self._on_error,
                    on_response=self._on_response,
                ),
            )
        self._table = client.subscriber(**keys)

    def _on_message(self, message: Message) -> None:
        self.calls.append(message)
        self._act(message)
        self.ended.append(message)

    def _on_error(self, error: BaseException) -> None:
        self.errors.append(error)

    def _on_response(self, response: Response) -> None:
        self.responses.append(response)

    @property
    def bodies(self) -> list[bytes]:
        """Of every call so far."""
        return [message.body for message in self.calls]

    @property
    def status(self) -> "Status":
        return self.app.status()[NAME]

    def until(self, condition: Callable[[], T], what: str) -> T:
        def story() -> str:
            bodies = [body[:20] for body in self.bodies[-10:]]
            return f"{what}; {len(self.calls)} calls, the last {bodies}; {self.status}"

        def met() -> T:
            failed, value = self.app.failed, condition()
            assert value or not failed, f"the subscriber failed before {story()}"
            return value

        return wait_until(met, story, self._client.timeout)

    def until_ended(self, count: int) -> None:
        self.until(lambda: len(self.ended) >= count, f"{count} calls to end")

    def until_connected(self) -> None:
        self.until(lambda: self.status.connected, "a connection")

    def __enter__(self) -> Self:
        # A broker without acknowledgements keeps nothing for a subscriber that is not there.
        keeps = acknowledges(self._client.declared())
        if self._messages and keeps:
            self._client.send(self._messages)
        self._serving = ackwire.serve({"subscribers": {NAME: self._table}})
        self.app = self._serving.__enter__()
        if self._messages and not keeps:
            try:
                self.until_connected()
                self._client.send(self._messages)
            except BaseException:
                self._serving.__exit__(None, None, None)
                raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._serving.__exit__(None, None, None)
        assert kind or self._may_fail or not self.app.failed, self.status.failure
