"""How messages and their acknowledgements cross the wire. The session itself is always paho's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from paho.mqtt.client import Client

from ackwire_mqtt.message import Delivery
from ackwire_mqtt.wire import Wire


class Reason(Protocol):
    """A reason code of version 5."""

    @property
    def name(self) -> str: ...

    @property
    def value(self) -> int: ...


class Traffic(ABC):
    """It only reads and writes the wire's buffers."""

    def __init__(self, client: Client, wire: Wire) -> None:
        self.arrived: list[Delivery] = []
        self.on_answer: Callable[[int, Reason | None], None] = lambda *_: None
        """Gets the packet id of each publish above QoS 0, and any reason but plain success."""
        self._client = client
        self._wire = wire

    @abstractmethod
    def take_in(self) -> None:
        """Work through what the wire has received. `ValueError` if it cannot be decoded."""

    @abstractmethod
    def ack(self, packet_ids: Iterable[int]) -> None:
        """Acknowledge messages at QoS 1."""

    @abstractmethod
    def publish(
        self, topic: str, body: bytes, qos: int, retain: bool, properties: Mapping[str, Any]
    ) -> int:
        """Return the packet id."""

    def _let_paho_read(self) -> None:
        if error := self._client.loop_read():
            raise ValueError(error.name)
