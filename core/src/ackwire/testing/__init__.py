"""For testing handlers without a server. Plugin authors want `ackwire.testing.conformance`."""

from ackwire.testing.harness import Harness
from ackwire.testing.store import Store
from ackwire.testing.waiting import wait_until

__all__ = ["Harness", "Store", "wait_until"]
