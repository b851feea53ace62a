"""For testing handlers without a server. Plugin authors want `ackwire.testing.conformance`."""

from ackwire.testing.waiting import wait_until

__all__ = ["wait_until"]
