"""The handler behind `forward`."""

from typing import Any

from ackwire.broker import Broker
from ackwire.errors import BrokerRefused, ConfigError
from ackwire.message import Batch, Outgoing
from ackwire.publisher import Publisher
from ackwire.runtime.calls import Guilty, SubscriberFailure
from ackwire.subscriber import Subscriber


def forwarder(broker: Broker[Any], destination: str) -> type:
    class Forwarder:
        def __init__(self) -> None:
            self._publisher = Publisher(broker)

        def on_batch(self, messages: Batch, subscriber: Subscriber) -> None:
            copies = [subscriber.observed(Outgoing.copy_of(one, destination)) for one in messages]
            try:
                # A lost connection is `Unavailable`: it pauses, and uses no attempt.
                failures = self._publisher.send(copies)
            except (BrokerRefused, ConfigError) as error:
                raise SubscriberFailure from error
            if failures:
                errors = {messages[at]: error for at, error in failures.items()}
                raise Guilty(errors, others_done=True)

        def on_stop(self) -> None:
            self._publisher.close()

    return Forwarder
