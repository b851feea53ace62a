"""Publishing, pipelined: each message's reply subject carries its position."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from nats.aio.msg import Msg

from ackwire.broker import Outgoing, Producer, PublishError
from ackwire_nats.connection import TAKEN, Connection
from ackwire_nats.headers import for_the_wire
from ackwire_nats.names import subject_fault
from ackwire_nats.topology import ensure_storage, find_stream

# A stream drops what overflows its intake queue, which holds 10,000 messages or 128 MB.
_MOST_UNCONFIRMED = 2000
_MOST_UNCONFIRMED_BYTES = 16 * 2**20
_destination_fault = lru_cache(256)(partial(subject_fault, wildcards=False))


class NatsProducer(Producer):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._client = connection, connection.client
        self._inbox = self._client.new_inbox()
        connection.intercept(self._sort)
        self._subscribed = False
        self._calls = 0
        self._stored: set[str] = set()
        """The subjects of the last call, which are known to have a stream."""
        self._unconfirmed: dict[str, int] = {}
        """Positions, by reply subject."""
        self._messages: Sequence[Outgoing] = ()
        self._refused: dict[int, PublishError] = {}

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        self._calls += 1
        self._messages, self._refused, self._unconfirmed = messages, {}, {}
        try:
            self._connection.run(self._send())
        finally:
            self._messages = ()
            self._connection.denials.clear()
        return self._refused

    async def _send(self) -> None:
        connection, client = self._connection, self._client
        connection.check()
        if not self._subscribed:
            await client.subscribe(f"{self._inbox}.>", cb=self._on_other_reply)
            await connection.flush(connection.options.timeout)
            connection.check_permissions()
            self._subscribed = True
        faults = await self._check_destinations()
        prefix, in_flight = f"{self._inbox}.{self._calls}.", 0
        for position, message in enumerate(self._messages):
            try:
                if fault := faults[message.destination]:
                    raise PublishError(f"cannot publish to {message.destination[:200]!r}: {fault}")
                headers, size = for_the_wire(message)
                size += len(message.body)
                # The server would disconnect, and nats-py does not count the headers.
                if size > (limit := client.max_payload):
                    raise PublishError(f"{size} bytes with headers pass max_payload, {limit}")
            except PublishError as error:
                self._refused[position] = error
                continue
            reply = f"{prefix}{position}"
            self._unconfirmed[reply] = position
            await client.publish(message.destination, message.body, reply, headers)
            in_flight += size
            if len(self._unconfirmed) >= _MOST_UNCONFIRMED or in_flight > _MOST_UNCONFIRMED_BYTES:
                await self._await_replies()
                in_flight = 0
        await self._await_replies()

    async def _check_destinations(self) -> dict[str, str | None]:
        subjects = {message.destination for message in self._messages}
        faults = {subject: _destination_fault(subject) for subject in subjects}
        if self._connection.options.create_stream:
            for subject in subjects - self._stored:
                if not faults[subject]:
                    await find_stream(self._connection, subject, create=True)
            self._stored = subjects
        return faults

    async def _await_replies(self) -> None:
        connection, timeout = self._connection, self._connection.options.timeout
        deadline = time.monotonic() + timeout
        while count := len(self._unconfirmed):
            await connection.wait(max(0.0, deadline - time.monotonic()))
            if connection.denials:
                self._refuse_denied()
                connection.denials.clear()
            if len(self._unconfirmed) < count:
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline:
                # This raises if the connection is at fault, and the messages are not.
                await connection.flush(timeout)
                for reply in list(self._unconfirmed):
                    self._refuse(reply, f"no stream confirmed it within {timeout:g} s")

    def _refuse_denied(self) -> None:
        for reply, position in list(self._unconfirmed.items()):
            if denial := self._connection.denials.get(self._messages[position].destination.lower()):
                self._refuse(reply, denial)

    def _refuse(self, reply: str, reason: str) -> None:
        position = self._unconfirmed.pop(reply)
        self._stored = set()
        subject = self._messages[position].destination
        self._refused[position] = PublishError(f"cannot publish to {subject}: {reason}")

    def _sort(self, subject: str, data: bytes, **rest: Any) -> Msg:
        if data.startswith(b'{"stream":') and self._unconfirmed.pop(subject, None) is not None:
            if not self._unconfirmed:
                self._connection.wake()
            return TAKEN
        return Msg(subject=subject, data=data, **rest)

    async def _on_other_reply(self, reply: Msg) -> None:
        if reply.subject not in self._unconfirmed:
            return
        if reply.data.startswith(b'{"error":'):
            self._refuse(reply.subject, json.loads(reply.data)["error"].get("description"))
        elif reply.headers and reply.headers.get("Status") == "503":
            self._refuse(reply.subject, "no stream stores that subject")
        if not self._unconfirmed:
            self._connection.wake()

    def create(self, destination: str) -> None:
        try:
            self._connection.run(ensure_storage(self._connection, destination))
        finally:
            self._connection.denials.clear()

    def keep_alive(self) -> None:
        self._connection.run(asyncio.sleep(0))
        self._connection.check()

    def close(self) -> None:
        self._connection.close()
