"""The `subscriber` argument of every hook."""

import copy
import logging
from collections.abc import Awaitable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from ackwire.contract import Code
from ackwire.message import Outgoing
from ackwire.outcomes import Failures
from ackwire.publisher import Publisher
from ackwire.publishing import Publishing

if TYPE_CHECKING:
    from ackwire.plan import Plan
    from ackwire.runtime.responder import Responder


class BrokerInfo(NamedTuple):
    name: str
    verbs: tuple[str, ...]
    """Those of this subscriber's mode and options."""


class State(dict[str, Any]):
    """The default `subscriber.state`: `state.db` and `state["db"]` are the same."""

    def __init__(self) -> None:
        super().__init__()
        self.__dict__ = self


class Subscriber(Publishing):
    """It publishes to its own broker, on a connection apart from the one that consumes."""

    def __init__(
        self,
        plan: "Plan",
        state: object,
        responder: "Responder",
        publisher: Publisher,
        observers: pluggy.PluginManager,
        log: logging.LoggerAdapter[logging.Logger],
    ) -> None:
        self.name = plan.name
        self.group = plan.subscription.group
        self.params: Mapping[str, Any] = copy.copy(plan.config.params)
        self.broker = BrokerInfo(plan.broker.name, tuple(plan.vocabulary.verbs))
        self.state: Any = State() if state is None else state
        self.is_async = plan.handler.is_async
        self.log = log
        """A logger that names this subscriber."""
        self._responder = responder
        self._publisher = publisher
        hook = observers.hook.before_publish
        self._before_publish = hook if hook.get_hookimpls() else None

    def respond(self, verb: str, *params: object) -> Code:
        """`*ACK` or `*NACK` in `on_start`; after that, a stop."""
        return self._responder.respond_as_subscriber(verb, params)

    def stop(self) -> Code:
        return self.respond("*STOP")

    def observed(self, outgoing: Outgoing) -> Outgoing:
        """Let extensions add their headers, such as a trace's."""
        if self._before_publish:
            self._before_publish(outgoing=outgoing, subscriber=self)
        return outgoing

    def send(self, messages: Sequence[Outgoing]) -> Failures:
        return self._publisher.send([*map(self.observed, messages)])

    def asend(self, messages: Sequence[Outgoing]) -> Awaitable[Failures]:
        return self._publisher.asend([*map(self.observed, messages)])
