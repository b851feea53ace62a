"""What a plugin's consumer may ask of the runtime. Only the driver's thread uses it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future

from ackwire.errors import Permanent, VerbFailed, describe
from ackwire.model.delivery import Responder
from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.model.stream import Acks, Stream
from ackwire.plugin.doorbell import Doorbell
from ackwire.plugin.optional import Partition
from ackwire.runtime.dispatcher import Dispatcher
from ackwire.runtime.partitions import PartitionHooks

Report = Callable[[Exception, Message | None], None]

_HANDOVER_SECONDS = 0.00001
"""Lets a worker start, so that a lone message's call does not wait for the driver's next turn."""
_DRAIN_STEP_SECONDS = 0.002


class RuntimeLink:
    """Implements `Link`, and hands what the consumer has fetched to the dispatcher."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        doorbell: Doorbell,
        responder: Responder[Message],
        report: Report,
        max_message_bytes: int,
        partitions: PartitionHooks | None = None,
    ) -> None:
        self.doorbell = doorbell
        self.lost_a_stream = False
        """A message was lost on an ordered stream, which ended it behind the consumer's back."""
        self.send_answers: Callable[[], bool] = lambda: False
        """Set by the driver. It returns whether there is still a connection worth waiting on."""
        self._dispatcher = dispatcher
        self._responder = responder
        self._report = report
        self._partitions = partitions
        self._max_message_bytes = max_message_bytes
        self._postponed: dict[Message, tuple[float, bool]] = {}
        self._dismissed: dict[Message, Exception | None] = {}

    def admit(
        self, messages: list[Message], resumed: Mapping[Message, RetryState] | None = None
    ) -> None:
        """One fetch, with what the consumer has asked for its messages."""
        if not messages:
            return
        limit = self._max_message_bytes
        for message in messages:
            if len(message.body) > limit:
                reason = f"{len(message.body)} bytes is more than max_message_bytes ({limit})"
                self.dismiss(message, Permanent(reason))
        if not (self._dismissed or self._postponed or resumed):
            if self._dispatcher.admit(messages, self._responder) and len(messages) == 1:
                time.sleep(_HANDOVER_SECONDS)
            return
        dismissed, postponed = self._dismissed, self._postponed
        self._dismissed, self._postponed = {}, {}
        errors = {
            message: describe(error) if error else None for message, error in dismissed.items()
        }
        self._dispatcher.admit_with(messages, self._responder, errors, postponed, resumed)
        for message, error in dismissed.items():
            if error:
                self.report(error, message)

    def admit_as_done(self, messages: list[Message]) -> None:
        """These need only an ack, and no call."""
        self._dispatcher.admit_with(messages, self._responder, dict.fromkeys(messages), {})

    def report_unsent(self, messages: Sequence[Message]) -> None:
        if messages:
            reason = f"{len(messages)} answered, but the broker may not have heard: they can repeat"
            self.report(VerbFailed(reason), messages[0])

    # The protocol

    @property
    def window(self) -> int:
        with self._dispatcher.reading() as engine:
            return engine.prefetch.size

    @property
    def max_window(self) -> int:
        with self._dispatcher.reading() as engine:
            return engine.prefetch.ceiling

    @property
    def room_bytes(self) -> int:
        with self._dispatcher.reading() as engine:
            return engine.room_bytes

    @property
    def uncalled(self) -> int:
        with self._dispatcher.reading() as engine:
            return engine.uncalled

    def open_stream(self, acks: Acks, label: object = None, window: int | None = None) -> Stream:
        with self._dispatcher.changing() as (engine, _):
            engine.open_stream(stream := Stream(acks, label, window))
        return stream

    def retire(self, streams: Iterable[Stream], *, drain_seconds: float = 0.0) -> None:
        ending, deadline = set(streams), time.monotonic() + drain_seconds

        def calls_go_on() -> bool:
            with self._dispatcher.changing() as (engine, _):
                return engine.withhold(ending)

        if drain_seconds and ending:
            self._send_answers_while(calls_go_on, deadline)
            if hook := self._revoke(ending):
                self._send_answers_while(lambda: not hook.done(), deadline)
        with self._dispatcher.changing() as (engine, _):
            unsent = engine.retire(ending)
        self.report_unsent(unsent)
        self._revoke(ending)

    def _revoke(self, streams: Iterable[Stream]) -> Future[None] | None:
        return self._partitions.revoke(streams) if self._partitions else None

    def _send_answers_while(self, goes_on: Callable[[], bool], deadline: float) -> None:
        while True:
            unfinished = goes_on()
            if not (self.send_answers() and unfinished and time.monotonic() < deadline):
                return
            time.sleep(_DRAIN_STEP_SECONDS)

    def lose(self, messages: Iterable[Message]) -> None:
        lost = [message for message in messages if message.stream.live]
        with self._dispatcher.changing() as (engine, _):
            unsent = engine.lose(lost)
        self.lost_a_stream |= not all(message.stream.live for message in lost)
        self.report_unsent(unsent)

    def release_surplus(self, keep: int) -> None:
        with self._dispatcher.changing() as (engine, _):
            engine.release_surplus(keep)

    def assign(self, partitions: Mapping[Stream, Partition]) -> None:
        if self._partitions:
            self._partitions.assign(partitions)

    def set_full(self, stream: Stream, full: bool) -> None:
        with self._dispatcher.changing() as (engine, _):
            engine.set_full(stream, full)

    def postpone(self, message: Message, seconds: float, *, and_later: bool = False) -> None:
        self._postponed[message] = (seconds, and_later)

    def dismiss(self, message: Message, error: Exception | None = None) -> None:
        self._dismissed[message] = error

    def report(self, error: Exception, message: Message | None = None) -> None:
        self._report(error, message)
