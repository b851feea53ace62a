"""A durable queue for ackwire, on SQLite or PostgreSQL."""
