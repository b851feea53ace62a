"""The optional parts of the plugin contract, one protocol for each ability.

`Broker`, `Consumer` and `Producer` inherit them, with the defaults of a broker that lacks the
ability. A plugin overrides the members of those that its broker has, and ignores the rest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from ackwire.errors import BrokerRefused, PublishError
from ackwire.model.message import Message
from ackwire.model.outgoing import Outgoing
from ackwire.model.stream import Stream
from ackwire.plugin.doorbell import Doorbell
from ackwire.plugin.letters import LetterReader
from ackwire.plugin.requester import Requester
from ackwire.plugin.subscription import Subscription
from ackwire.plugin.toolkit.fetching import Fetcher
from ackwire.plugin.url import Url

Purpose = Literal["publish", "dead_letter", "replay", "reply"]


@dataclass(frozen=True)
class Depth:
    """What waits at the broker, for status reports."""

    backlog: int | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """Anything else worth showing, as JSON values."""
    waiting: int | None = None
    """How many have been given back with a delay that is not over."""
    next_due: float | None = None
    """When the first of those is due, as Unix time."""


class Partition(NamedTuple):
    """As `on_assign` and `on_revoke` get it."""

    topic: str
    partition: int


class Begun(NamedTuple):
    """A publish that is on its way. Until it has ended, the producer gets no other call."""

    finish: Callable[[], Mapping[int, PublishError]]
    """The rest of `send`. It may wait, and is called on a thread."""
    descriptor: int | None = None
    """A non-blocking one that becomes readable when the broker answers."""
    confirmed: Callable[[], bool] = lambda: False
    """Asked once after that, and must not wait. True ends the publish without `finish`."""


# For a consumer


class Leasing(Protocol):
    """For a broker that takes a message back unless it hears of it in time."""

    lease: float | None = None
    """Seconds after which the broker takes a message back, unless it is renewed."""

    def renew(self, messages: Sequence[Message]) -> None:
        """Restart their leases. Pass any that turn out to be gone to `Link.lose`."""
        return


class Requeueing(Protocol):
    """For a broker that can hold a refused message back, or hand one to another consumer."""

    longest_delay: float = 0.0
    """The longest `Action.delay` that `apply` honours. The runtime waits out longer ones."""
    expecting: bool = False
    """True while the broker holds delayed work for us, so the subscriber is not idle."""
    releases_at_once: bool = False
    """Whether `RELEASE` frees a message for other consumers while this one stays connected."""


class BlockingPoll(Protocol):
    """For a client whose wait for messages cannot also wait for the doorbell."""

    interruptible: bool = True
    """Whether `poll` returns when the doorbell rings. If not, it gets short timeouts."""
    fetcher: Fetcher | None = None
    """For a wait that is long and cannot be broken off: the threads on which it is made.

    A stop waits for their calls to end, sends answers and renews leases meanwhile, and gives back
    what they bring.
    """


class AckBatching(Protocol):
    """For a broker on which it matters how long acks gather. For `ANY_ORDER` streams."""

    awaits_answers: bool = False
    """True while the broker sends nothing more without an answer, which then goes at once."""
    ack_batch: int = 1
    """Where each request costs: `ack` gets a multiple of this many, or waits for `ack_delay`."""
    ack_delay: float = 1.0
    """Seconds. They wait less if the lease is short, and not at all for `confirm` or at a stop."""

    def cannot_wait(self, acked: Sequence[Message]) -> bool:
        """Whether the broker holds other messages back until it has these waiting acks."""
        return False


class Browsing(Protocol):
    """For a consumer through which the core reads dead letters; see `Broker.open_letters`."""

    acks_copies: bool = False
    """Whether `ack` also takes a pickled copy of a message, as `LetterReader.removes_copies`."""
    most_letters_held: float = math.inf
    """For a broker whose acks slow down with what a connection holds. The core reads further
    dead letters on another connection, so the two must share the destination's messages."""


class DeliveryLimit(Protocol):
    """For a broker that gives up on a message that has come back too often."""

    delivery_limit: int | None = None
    """Deliveries after which the broker may drop a message; see `Message.delivery_count`.

    Halfway there the runtime swaps the message for a confirmed copy at the end of its source,
    unless the broker `fans_out`. One that still reaches its last delivery becomes a dead letter.
    """


class Checkpointing(Protocol):
    """For a log in which more than one position can be committed."""

    def finished_early(self, messages: Sequence[Message]) -> None:
        """These are done, but lie behind a gap in one `POSITION` stream. `ack` may omit them."""
        return


class Monitoring(Protocol):
    """For a broker that can tell operators how the subscription is doing."""

    stalled: str | None = None
    """Why no message can arrive although connected. It is reported, and unhealthy while set."""

    depth_interval: float = 2.0
    """The least seconds between two calls of `depth`. It may change at any time."""

    def depth(self) -> Depth:
        """Called after each `depth_interval`, and only if someone is watching."""
        return Depth()


# For a producer


class EagerSending(Protocol):
    """For a client that can write without waiting."""

    def begin(self, message: Outgoing) -> Begun | None:
        """Start to send one small message from an event loop, which spares it a thread switch.

        Must not wait. Return None, with nothing sent, to leave the message to `send`. After an
        error here or in `confirmed`, the message is sent again on a new producer.
        """
        return None


class Heartbeats(Protocol):
    """For a client that has no thread of its own to keep a connection open."""

    def keep_alive(self) -> None:
        """Called about twice a second while idle. Must not wait."""
        return


class DestinationCreation(Protocol):
    """For a broker on which a destination must exist before it stores anything."""

    def create(self, destination: str) -> None:
        """Make sure that this dead-letter destination exists and stores what is sent to it.

        Give a new one the replicas of `Broker.durable_as`, or else what the cluster can offer.
        """
        return


# For a broker


class DeadLetterStore(Protocol):
    """How it keeps dead letters. `__init__` may set the attributes from the options."""

    stores: bool = True
    """Whether it can keep dead letters. If not, they go to a file."""
    rejects: bool = False
    """Whether `DISCARD` leads to dead-lettering of the broker's own, for `retry.then`."""
    durable_as: tuple[str, ...] = ()
    """Set by the core: the sources on this broker whose dead letters it stores."""

    def dead_letter_destination(self, group: str, given: str | None) -> str:
        """Name the destination. Refuse a given one that cannot store."""
        return given or f"{group}.dead"

    def open_letters(self, destination: str, group: str) -> LetterReader | None:
        """Connect for reading dead letters. With None, the core subscribes to them instead."""
        return None


class Routing(Protocol):
    """Which subscribers get what is published, where a source is more than one queue."""

    url: Url
    many_sources: bool = False
    """Whether `source` may be a list."""
    fans_out: bool = False
    """Whether other groups also get what is published to a source."""
    shares_work: bool = True
    """Whether processes with the same configuration split the messages between them."""
    for_target: bool = False
    """Set by the core: the options were written for a `dead_letter` or `forward` table."""

    def use_sources(self, sources: tuple[str, ...]) -> None:
        """Learn the subscriber's sources, before anything else is read or called.

        Its verbs, order and dead-letter name may depend on them. A publisher has no sources.
        """
        return

    def identity(self) -> object:
        """Equal for two URLs of this plugin that reach the same messages, however spelt."""
        local = {"127.0.0.1": "localhost", "::1": "localhost"}
        servers = frozenset((local.get(host, host), port) for host, port in self.url.addresses())
        return servers, self.url.path.strip("/")

    def matches(self, source: str, destination: str) -> bool:
        """Whether a subscriber of `source` gets what is published to `destination`."""
        return source == destination

    def derive(self, purpose: Purpose) -> Any:
        """The broker through which a subscriber publishes, if its options would not suit.

        `publish` is the handler's own; `dead_letter` must store, and is read back;
        `replay` must reach `Message.source`; `reply` must reach `Message.reply_to`,
        and is asked for only if `cannot_reply` is None.
        """
        return self

    def check_beside(self, subscription: Subscription, other: Any, theirs: Subscription) -> None:
        """Refuse a clash with another subscriber in the same file. `other` is of this class."""
        return


class RequestReply(Protocol):
    """For a broker on which a requester can have an address of its own for replies.

    Its producer then also takes messages whose `role` is `reply`.
    """

    cannot_reply: str | None = "its plugin does not offer it"
    """Why it has no request and reply with these options. None means that it has."""

    def requester(self, doorbell: Doorbell) -> Requester:
        """Connect and open an address for replies, in bounded time."""
        raise BrokerRefused(self.cannot_reply)


class Defaults(Protocol):
    """Where the core's defaults do not suit the broker."""

    default_ports: ClassVar[Mapping[str, int]] = {}
    """By scheme, for `Url.addresses`."""
    keeps_order: Literal["total", "key", "none"] = "total"
    """Which messages of a source arrive in the order of their publishing, barring refusals."""
    order_by: str = "none"
    concurrency: int = 1
    max_message_bytes: int = 128 * 2**20
    native_properties: frozenset[str] = frozenset()
    """The standard properties for which it has fields. The others travel as headers."""
    publish_keywords: frozenset[str] = frozenset()
    """Those of `Outgoing.keywords` that its producer honours. The core refuses the others."""
    max_publish_delay: float = float("inf")
    """With `delay` and `at` among those: the most seconds that `Outgoing.delay_from` may give."""
    has_partitions: bool = False
    """Whether its consumer calls `Link.assign`, so that a handler may have `on_assign`."""
    reports_outages: bool = True
    """Whether a lost connection reaches `on_error` and the error log, or the debug log alone."""
    own_backlog: bool = False
    """Whether `Depth.backlog` is this process's share alone, as with assigned partitions."""
    starter_options: ClassVar[tuple[tuple[str, str | int | bool], ...]] = ()
    """What `ackwire init` must write in `options` for a first run on an empty broker."""


# Offered to a consumer by its link


class Scheduling(Protocol):
    """For a plugin that decides by itself which messages run, and when."""

    @property
    def max_window(self) -> int:
        """The most that `window` could grow to, with bodies like the recent ones."""

    @property
    def room_bytes(self) -> int:
        """What is left of the byte budget. At 0 or below, `room` is 0 too."""

    @property
    def uncalled(self) -> int:
        """Messages whose first handler call has not ended yet. Costs a scan of the window."""

    def assign(self, partitions: Mapping[Stream, Partition]) -> None:
        """These new streams are partitions that the group has given us.

        The handler's `on_assign` runs before their first call. Its `on_revoke` runs when they are
        retired: within `drain_seconds` if those are given, so that its verbs still count.
        """

    def postpone(self, message: Message, seconds: float, *, and_later: bool = False) -> None:
        """Hold back a message that this `poll` will return, or that and all behind it."""

    def dismiss(self, message: Message, error: Exception | None = None) -> None:
        """Keep a message that this `poll` will return from the handler.

        With an error it becomes a dead letter; without one it is acknowledged in its turn.
        """

    def release_surplus(self, keep: int) -> None:
        """`RELEASE` all but the first `keep` that wait for a call, unless that breaks an order.

        For a broker that sends more than the window, once another process has room.
        """

    def set_full(self, stream: Stream, full: bool) -> None:
        """The broker seems to have stopped an `IN_ORDER` stream short of its `window`.

        While that lasts, its oldest message does not wait for a retry.
        """
