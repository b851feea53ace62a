"""Apache Kafka for ackwire."""

from ackwire_kafka.broker import KafkaBroker, KafkaCode
from ackwire_kafka.options import KafkaOptions

__all__ = ["KafkaBroker", "KafkaCode", "KafkaOptions"]
