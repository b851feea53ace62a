"""The tests that every broker plugin must pass. They need pytest."""

from ackwire.testing.conformance.client import Client

__all__ = ["Client"]
