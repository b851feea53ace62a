"""Redis Pub/Sub and Streams for ackwire."""

from ackwire_redis.broker import RedisBroker

__all__ = ["RedisBroker"]
