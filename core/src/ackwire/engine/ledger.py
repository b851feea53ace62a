"""Knows every delivery that is held, and what may be said to the broker about it.

Each stream keeps its messages in order of arrival. Only the unbroken run of acknowledged ones at
its front may be acknowledged cumulatively, so nothing unhandled is ever covered.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import NamedTuple

from ackwire.engine.states import ACK, BUFFERED, LEAVE_UNANSWERED, LOSE, RETURN, UNANSWERED
from ackwire.model.delivery import Fetch, Responder
from ackwire.model.message import Message
from ackwire.model.retries import RetryState
from ackwire.model.stream import Acks, Stream
from ackwire.model.verbs import Action, Effect

RELEASE = Action(Effect.RELEASE)
arrival = attrgetter("_seq")
_ACK = dict(ACK)
_ORDERED = (Acks.IN_ORDER, Acks.POSITION)


@dataclass(slots=True)
class RetryChanges:
    """What the runtime carries out before it answers the broker, in this order."""

    saved: dict[Message, RetryState] = field(default_factory=dict)
    finished: list[Message] = field(default_factory=list)
    """What was saved about these is no longer needed."""
    returns: dict[Message, bool] = field(default_factory=dict)
    """Copies that came back, each with whether it is done with, or only released."""


class Due(NamedTuple):
    """What to tell the broker. The actions go first, or a cumulative ack would cover them."""

    actions: dict[Action, list[Message]]
    acks: list[tuple[list[Message], bool]]
    """Each of one stream, and with whether they are an unbroken run at its front."""
    early: list[list[Message]]
    """For each `POSITION` stream, those newly acknowledged behind a gap."""
    renewals: list[Message]
    retries: RetryChanges | None = None


class Disowned(NamedTuple):
    lost: list[Message]
    """The broker will deliver these again."""
    unsent: list[Message]
    """These were answered, and that answer will now never reach the broker."""


class Ledger:
    def __init__(self) -> None:
        self.streams: dict[Stream, None] = {}
        self.count = 0
        self.bytes = 0
        self.acked: list[Message] = []
        """Since the last `collect`, as are `actions`."""
        self.actions: list[tuple[Action, Message]] = []
        self._acked_on_receipt: dict[Message, None] = {}
        self._arrivals = 0

    def admit(self, messages: Sequence[Message], now: float, responder: Responder[Message]) -> int:
        """Record one fetch, and return its size in bytes."""
        seq, size = self._arrivals, 0
        fetch = Fetch(seq, seq + len(messages) - 1, now, responder)
        for message in messages:
            stream = message.stream
            message._state = BUFFERED
            message._at_most_once = stream._at_most_once
            message._history = None
            message._seq = seq
            message._fetch = fetch
            stream._held[message] = False
            seq += 1
            size += len(message.body)
        self._arrivals = seq
        self.count += len(messages)
        self.bytes += size
        return size

    def held(self) -> Iterator[Message]:
        for stream in self.streams:
            yield from stream._held
        yield from (one for one in self._acked_on_receipt if one not in one.stream._held)

    def oldest_arrival(self) -> float | None:
        """When the oldest message that is not done with was fetched."""
        fronts = [(one for one, done in s._held.items() if not done) for s in self.streams]
        firsts = [next(front, None) for front in (*fronts, iter(self._acked_on_receipt))]
        return min((one._fetch.at for one in firsts if one is not None), default=None)

    def leased(self) -> Iterator[Message]:
        """Those that the broker would deliver again, if it heard no more of them."""
        for stream in self.streams:
            if not stream._at_most_once:
                yield from (message for message, acked in stream._held.items() if not acked)

    @property
    def unanswered(self) -> int:
        return sum(len(stream._unanswered) for stream in self.streams)

    def ack(self, message: Message) -> None:
        message._state = _ACK[message._state]
        if message._at_most_once and message in self._acked_on_receipt:
            del self._acked_on_receipt[message]
            self._subtract([message])
        else:
            message.stream._held[message] = True
            self.acked.append(message)

    def ack_on_receipt(self, message: Message) -> None:
        """The broker forgets it now, so from here on only we have it, until `ack`."""
        message._at_most_once = message.stream._held[message] = True
        self.acked.append(message)
        self._acked_on_receipt[message] = None
        self.count += 1
        self.bytes += len(message.body)

    def give_back(self, message: Message, action: Action = RELEASE) -> None:
        message._state = RETURN[message._state]
        # On other streams it stays as a gap, and comes again in the next epoch.
        if message.stream.acks is Acks.ANY_ORDER:
            self.actions.append((action, message))

    def leave_unanswered(self, message: Message) -> None:
        message._state = LEAVE_UNANSWERED[message._state]
        insort(message.stream._unanswered, message, key=arrival)

    def exempt(self, message: Message) -> None:
        """No cumulative verb may cover this unanswered message any more."""
        unanswered = message.stream._unanswered
        at = bisect_left(unanswered, message._seq, key=arrival)
        if at < len(unanswered) and unanswered[at] is message:
            del unanswered[at]

    def collect(self) -> Due:
        """Hand over what is due, and forget those messages."""
        due = Due({}, [], [], [])
        for action, message in self.actions:
            due.actions.setdefault(action, []).append(message)
        for messages in due.actions.values():
            self._forget(messages)
        acked, self.acked, self.actions = self.acked, [], []
        for stream in {message.stream: None for message in acked}:
            held = stream._held
            run = list(takewhile(held.__getitem__, held))
            self._forget(run)
            if run and not stream._at_most_once:
                due.acks.append((run, True))
            if held and run != acked and stream.acks is not Acks.IN_ORDER:
                self._collect_behind_gap(stream, [one for one in acked if one in held], due)
        return due

    def _collect_behind_gap(self, stream: Stream, acked: list[Message], due: Due) -> None:
        if not acked:
            return
        if stream.acks is Acks.POSITION:
            due.early.append(acked)
            # Of a run of acknowledged ones, only the last can become the position.
            pairs = pairwise(stream._held.items())
            self._forget(
                [message for (message, done), (_, next_done) in pairs if done and next_done]
            )
            return
        self._forget(acked)
        if not stream._at_most_once:
            due.acks.append((acked, False))

    def retire(self, streams: Collection[Stream], also: Iterable[Message] = ()) -> Disowned:
        """End these epochs, and disown their messages and those in `also`."""
        held = (one for stream in streams for one in stream._held)
        gone = dict.fromkeys(one for one in (*also, *held) if not one.stream._at_most_once)
        unsent = [message for message in gone if message.stream._held[message]]
        unsent += [one for action, one in self.actions if one in gone and action is not RELEASE]
        self._forget(list(gone))
        self.acked = [message for message in self.acked if message not in gone]
        self.actions = [item for item in self.actions if item[1] not in gone]
        lost = [message for message in gone if not message._at_most_once]
        for message in lost:
            if message._state is UNANSWERED:
                self.exempt(message)
            message._state = LOSE[message._state]
        for stream in streams:
            stream.live = False
        # A stream without acks stays for as long as it holds messages: only we have those.
        self.streams = {stream: None for stream in self.streams if stream.live or stream._held}
        return Disowned(lost, unsent)

    def lose(self, messages: Iterable[Message]) -> Disowned:
        """Where acks go in order, a later one would cover these, so their whole epoch ends."""
        held = [message for message in messages if message in message.stream._held]
        return self.retire({one.stream for one in held if one.stream.acks in _ORDERED}, held)

    def _forget(self, messages: Sequence[Message]) -> None:
        for message in messages:
            del message.stream._held[message]
        self._subtract(messages)

    def _subtract(self, messages: Sequence[Message]) -> None:
        self.count -= len(messages)
        self.bytes = self.bytes - sum([len(one.body) for one in messages]) if self.count else 0
