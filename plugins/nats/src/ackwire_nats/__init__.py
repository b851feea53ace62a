"""NATS JetStream for ackwire."""
