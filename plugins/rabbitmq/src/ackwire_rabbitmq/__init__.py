"""RabbitMQ for ackwire, over AMQP 0-9-1."""

from ackwire_rabbitmq.broker import RabbitBroker
from ackwire_rabbitmq.verbs import RabbitCode

__all__ = ["RabbitBroker", "RabbitCode"]
