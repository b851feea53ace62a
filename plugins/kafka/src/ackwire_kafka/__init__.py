"""Apache Kafka for ackwire."""
