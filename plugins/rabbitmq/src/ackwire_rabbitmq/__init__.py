"""RabbitMQ for ackwire."""
