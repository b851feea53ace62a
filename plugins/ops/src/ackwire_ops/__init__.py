"""Runs ackwire in production. The entry points are `hooks` and `tracing`."""
