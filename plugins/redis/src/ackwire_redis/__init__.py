"""Redis Pub/Sub and Streams for ackwire."""
