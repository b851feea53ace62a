"""STOMP 1.1 and 1.2 for ackwire."""

from ackwire_stomp.broker import StompBroker

__all__ = ["StompBroker"]
