"""Consuming from a durable consumer, by pull or by push. Acks are always explicit on the wire."""

import asyncio
import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from ackwire.broker import (
    Acks,
    Action,
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Consumer,
    Depth,
    Effect,
    Link,
    Message,
    Subscription,
)
from ackwire_nats.connection import TAKEN, Connection, api_result
from ackwire_nats.message import NatsMessage, metadata_of
from ackwire_nats.topology import SECOND, bind

# The server disconnects a client for which it has queued 64 MB.
_PULL_BYTES = 8 * 2**20
# The server loads all that is asked for at once, so large bodies flow better in small steps.
_ASKED_BYTES = 2**22
_LEAST_ASKED = 4
_LONGEST_PULL_SECONDS = 5.0
_MANY_ACKS = 50


class NatsConsumer(Consumer):
    longest_delay = float(2**31)

    def __init__(self, connection: Connection, subscription: Subscription, link: Link) -> None:
        self._connection, self._client, self._link = connection, connection.client, link
        self._stream = link.open_stream(Acks.ANY_ORDER)
        self._arrived: list[Message] = []
        self._outbox: list[tuple[bytes, Sequence[Message]]] = []
        self._last_delay_ends = 0.0
        self._stopped = False
        self._info = connection.run(bind(connection, subscription))
        self._config: dict[str, Any] = self._info["config"]
        self._path = f"{self._info['stream_name']}.{self._info['name']}"
        self.lease = min([self._config["ack_wait"], *self._config.get("backoff", ())]) / SECOND
        self._first_delivery = f"$JS.ACK.{self._path}.1."
        """How the reply subject of a first delivery starts, which spares parsing most of them."""
        connection.run(self._start())

    @abstractmethod
    def _address(self) -> tuple[str, str]:
        """The subject at which deliveries arrive, and the queue group."""

    @abstractmethod
    async def _ask(self, room: int) -> None:
        """Let the server know that there is room."""

    @abstractmethod
    def _on_status(self, status: Msg, headers: dict[str, str]) -> None:
        """The server said something of its own."""

    async def _start(self) -> None:
        self._connection.intercept(self._sort)
        self._subscription = await self._client.subscribe(
            *self._address(), cb=self._on_other, pending_msgs_limit=0, pending_bytes_limit=0
        )
        await self._connection.flush(self._connection.options.timeout)
        self._connection.check_permissions()
        self._watcher = asyncio.create_task(self._watch())

    def _sort(
        self,
        subject: str,
        reply: str,
        data: bytes,
        headers: dict[str, str] | None,
        _client: Client,
        _sid: int,
    ) -> Msg:
        # The reply subject tells what this is. A header named Status may be a publisher's own.
        if reply.startswith(self._first_delivery):
            redelivered = False
        elif reply.startswith("$JS.ACK."):
            try:
                redelivered = metadata_of(reply).num_delivered > 1
            except (errors.Error, ValueError, OverflowError, OSError):
                return TAKEN  # Somebody's publish, not JetStream's.
        else:
            return Msg(_client, subject, reply, data, headers, _sid=_sid)
        if not self._arrived:
            self._connection.wake()
        raw = reply, subject, headers
        self._arrived.append(NatsMessage(data, raw, self._stream, redelivered))
        return TAKEN

    async def _on_other(self, other: Msg) -> None:
        self._on_status(other, other.headers or {})

    async def _watch(self) -> None:
        """Notice a consumer that was deleted or replaced. The server does not always say so."""
        connection, request = self._connection, f"CONSUMER.INFO.{self._path}"
        subject, options = f"{connection.api_prefix}.{request}", connection.options
        while True:
            await asyncio.sleep(options.heartbeat)
            try:
                reply = await self._client.request(subject, b"", options.timeout)
                info = api_result(request, reply.data)
            except (errors.TimeoutError, ConnectionLost):
                continue  # A leader may be being elected. Silence is for the pings to judge.
            except (errors.Error, BrokerError) as error:
                connection.fail(ConnectionLost(f"the consumer {self._path} is gone: {error}"))
                return
            if _identity(info) != _identity(self._info):
                connection.fail(ConnectionLost(f"the consumer {self._path} was replaced"))
                return
            self._info = info

    def poll(self, room: int, timeout: float) -> list[Message]:
        self._connection.run(self._turn(room, timeout))
        self.expecting = time.monotonic() < self._last_delay_ends
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _turn(self, room: int, timeout: float) -> None:
        connection = self._connection
        connection.check()
        if not self._stopped and sum(len(messages) for _, messages in self._outbox) > _MANY_ACKS:
            await self._ask(room)
            await asyncio.sleep(0)  # The request leaves, and is served while we encode these.
        await self._send()
        # Last before the wait, or a status that came in that turn would wake nobody.
        if not self._stopped:
            await self._ask(room)
        if not self._arrived and timeout > 0 and not connection.denials:
            doorbell = self._link.doorbell.fileno()
            connection.loop.add_reader(doorbell, connection.wake)
            try:
                await connection.wait(timeout)
            finally:
                connection.loop.remove_reader(doorbell)
        # A denied ack has no reply of its own, and would lead to endless redelivery.
        connection.check_permissions()
        connection.check()

    def ack(self, messages: Sequence[Message], contiguous: bool) -> None:
        self._outbox.append((b"", messages))

    def apply(self, action: Action, messages: Sequence[Message]) -> None:
        word = b"+TERM" if action.effect is Effect.DISCARD else b"-NAK"
        if action.effect is Effect.REQUEUE and action.delay:
            word += b' {"delay":%d}' % (action.delay * SECOND)
            self._last_delay_ends = max(self._last_delay_ends, time.monotonic() + action.delay)
        self._outbox.append((word, messages))

    def renew(self, messages: Sequence[Message]) -> None:
        self._outbox.append((b"+WPI", messages))

    async def _send(self) -> None:
        self._connection.check()
        outbox, self._outbox = self._outbox, []
        publish = self._client.publish
        for word, messages in outbox:
            for message in messages:
                await publish(message.raw[0], word)

    def confirm(self, messages: Sequence[Message], timeout: float) -> None:
        self._connection.run(self._confirm(messages, timeout))

    async def _confirm(self, messages: Sequence[Message], timeout: float) -> None:
        await self._send()
        try:
            if messages:
                # A repeated ack is harmless, and the consumer works through its acks in order.
                await self._connection.request(messages[-1].raw[0], b"+ACK", timeout)
            else:
                await self._connection.flush(timeout)
        except errors.NoRespondersError as error:
            raise ConnectionLost(f"the consumer {self._path} is gone") from error
        except errors.TimeoutError as error:
            self._connection.check()
            raise BrokerError(f"NATS did not confirm within {timeout:g} s") from error
        self._connection.check_permissions()

    def stop(self) -> list[Message]:
        self._stopped = True
        self._connection.check()
        self._connection.run(self._drain())
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _drain(self) -> None:
        await self._send()
        await self._connection.until(self._subscription.drain())  # type: ignore[no-untyped-call]
        # This also clears our standing requests. A 2.9 server that finds one of them dead while
        # redelivering holds that message back for ack_wait, and repeats another.
        await self._connection.api(f"CONSUMER.INFO.{self._path}")

    def depth(self) -> Depth:
        info = self._info
        details = {"stream": info["stream_name"], "unacknowledged": info["num_ack_pending"]}
        return Depth(info["num_pending"], details)

    def close(self) -> None:
        self._connection.close()


class PullConsumer(NatsConsumer):
    """Keeps requests standing at the server for as many messages as there is room for."""

    _asked = 0
    _body_bytes = 1
    _all_expired_at = 0.0

    def _address(self) -> tuple[str, str]:
        return self._client.new_inbox(), ""

    async def _ask(self, room: int) -> None:
        now, config = time.monotonic(), self._config
        # The server forgets a request without a word when its leader changes.
        if now > self._all_expired_at:
            self._asked = 0
        fitting = max(_LEAST_ASKED, _ASKED_BYTES // self._body_bytes)
        wanted = min(room - len(self._arrived), fitting) - self._asked
        if wanted < max(1, self._asked):
            return
        expires = min(round(_LONGEST_PULL_SECONDS * SECOND), config.get("max_expires") or 2**63)
        request = {
            "batch": min(wanted, config.get("max_batch") or wanted),
            "max_bytes": config.get("max_bytes") or _PULL_BYTES + self._client.max_payload,
            "expires": expires,
        }
        self._asked += request["batch"]
        self._all_expired_at = now + expires / SECOND + 1
        subject = f"{self._connection.api_prefix}.CONSUMER.MSG.NEXT.{self._path}"
        await self._client.publish(
            subject, json.dumps(request).encode(), self._subscription.subject
        )

    def poll(self, room: int, timeout: float) -> list[Message]:
        arrived = super().poll(room, timeout)
        self._asked = max(0, self._asked - len(arrived))
        if arrived:
            self._body_bytes = len(arrived[-1].body) + 1
        return arrived

    def _on_status(self, status: Msg, headers: dict[str, str]) -> None:
        code, text = headers.get("Status"), headers.get("Description", "")
        if unserved := headers.get("Nats-Pending-Messages"):
            self._asked = max(0, self._asked - int(unserved))
            self._connection.wake()
        elif code == "503" or "Deleted" in text:
            self._connection.fail(ConnectionLost(f"the consumer {self._path} is gone"))
        elif code == "400":
            self._connection.fail(BrokerRefused(f"the consumer {self._path} refused: {text}"))
        elif text.startswith("Exceeded"):
            self._link.report(BrokerError(f"the consumer {self._path} refused for now: {text}"))


class PushConsumer(NatsConsumer):
    """The consumer's `max_ack_pending` limits the count, and flow control the bytes."""

    _resume_subject: str | None = None

    def _address(self) -> tuple[str, str]:
        group = self._config.get("deliver_group", "")
        if self._info.get("push_bound") and not group:
            raise ConnectionLost(f"the consumer {self._path} is in use, and has no deliver group")
        return self._config["deliver_subject"], group

    async def _ask(self, room: int) -> None:
        if self._resume_subject and self._link.room_bytes > 0:
            subject, self._resume_subject = self._resume_subject, None
            await self._client.publish(subject)

    def _on_status(self, status: Msg, headers: dict[str, str]) -> None:
        # Heartbeats repeat a flow control request that went to a process which has since died.
        if subject := status.reply or headers.get("Nats-Consumer-Stalled"):
            self._resume_subject = subject
            self._connection.wake()


def _identity(info: dict[str, Any]) -> tuple[object, ...]:
    return info["created"], info["config"]["ack_wait"], info["config"].get("deliver_subject")
